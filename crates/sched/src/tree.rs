//! Who is next: hierarchical start-time fair queueing, with caps and a gate.
//!
//! Each node has a `start`, which a dispatch moves on by its solo time over the node's share, and the
//! sibling with the lowest goes first. That orders only those who have something queued. A tenant
//! whose requests are all inside the disk needs more, so it stays on as a *holder*: no sibling starts
//! past its `gate`, and only its own dispatches move the gate. Its round trips thus clock the others'
//! work into the disk, work that hides in a write cache included, with no need to know the disk's speed.

use alloc::boxed::Box;
use alloc::vec::Vec;

use crate::caps::Caps;
use crate::heap::{Heap, Places};
use crate::queue::Taken;
use crate::request::Side;
use crate::time::MILLISECOND;

pub(crate) const ROOT: usize = 0;
/// How far siblings may drift apart. It rides out a client's wait for a CPU, and bounds idling's credit.
const SLACK_NS: u64 = 10 * MILLISECOND;
/// What a node was given with a large share keeps it waiting no longer than this once its share is small.
const LONGEST_GROWN_LEAD_NS: u64 = 500 * MILLISECOND;
/// One dispatch moves a node no further, and clocks are wound back at 2^10 times this, so none overflows.
const LONGEST_STRIDE_NS: f64 = (1u64 << 40) as f64;

/// A group's node.
pub(crate) const fn node_of(group: usize) -> usize {
    2 * group + 1
}

/// The node for the group's own requests, once it has had children.
pub(crate) const fn inner_node_of(group: usize) -> usize {
    2 * group + 2
}

pub(crate) const fn group_of(node: usize) -> usize {
    (node - 1) / 2
}

/// A node's record of waiting for its caps.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Throttling {
    since: Option<u64>,
    ended_ns: u64,
    last: [Option<u64>; 2],
    pub requests: u64,
    /// The latest request of each side has not waited yet.
    uncounted: [bool; 2],
}

impl Throttling {
    pub fn total_ns(&self, now: u64) -> u64 {
        self.ended_ns + self.since.map_or(0, |since| now.saturating_sub(since))
    }

    /// Whether a request of this side has waited at or after `moment`.
    pub fn happened_since(&self, side: Side, moment: u64) -> bool {
        self.last[side as usize].is_some_and(|last| last >= moment)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Node {
    pub parent: usize,
    pub has_children: bool,
    pub caps: Option<Box<Caps>>,
    pub throttling: Throttling,
    /// The leaf below it that has the least to spare. Its gate opens at that leaf's pace.
    pub pressed: usize,
    /// Its share of the disk, and one over that.
    share: f64,
    stride: f64,
    start: u64,
    gate: u64,
    /// The latest start among the children that were picked.
    clock: u64,
    /// Siblings with equal starts would pass a gate in one burst. Each waits for this too, which moves on
    /// at the pace of all of them together.
    spacing: u64,
    ready: [Heap; 2],
    holders: Heap,
    /// Of a leaf: which sides have requests queued.
    waits: [bool; 2],
    /// Of a leaf: it has nothing queued, but is expected to.
    holds: bool,
}

/// What a dispatch, or a pause between two, is worth.
#[derive(Clone, Copy)]
pub(crate) struct Charge {
    /// Solo time that sends the tenant back in the order.
    pub order_ns: f64,
    /// Solo time by which its gate opens.
    pub gate_ns: f64,
    /// Scales the slack by which the gate may lead.
    pub leeway: f64,
}

impl Charge {
    /// Gates play no part in a turn.
    pub fn in_turn(order_ns: f64) -> Self {
        Self { order_ns, gate_ns: 0.0, leeway: 0.0 }
    }
}

#[derive(Debug)]
pub(crate) struct Tree {
    pub nodes: Vec<Node>,
    /// The length of a round while groups take turns, or zero. A group that has to wait for its turn, or
    /// misses it, keeps this much of its caps and its share.
    pub round_ns: u64,
    ready_places: [Places; 2],
    holder_places: Places,
    timers: Heap,
    timer_places: Places,
}

impl Tree {
    pub fn new() -> Self {
        Self {
            nodes: alloc::vec![Node { has_children: true, share: 1.0, ..Node::default() }],
            round_ns: 0,
            ready_places: Default::default(),
            holder_places: Places::default(),
            timers: Heap::default(),
            timer_places: Places::default(),
        }
    }

    /// Makes `index` a new leaf under `parent`.
    pub fn attach(&mut self, index: usize, parent: usize) {
        self.nodes.resize_with(self.nodes.len().max(index + 1), Node::default);
        for places in self.ready_places.iter_mut().chain([&mut self.holder_places, &mut self.timer_places]) {
            places.make_room(self.nodes.len());
        }
        self.nodes[index] = Node { parent, share: 1.0, stride: 1.0, ..Node::default() };
        self.nodes[parent].has_children = true;
    }

    /// `index` and the nodes above it, without the root.
    pub fn path(&self, index: usize) -> impl Iterator<Item = usize> {
        core::iter::successors(Some(index), |&index| Some(self.nodes[index].parent))
            .take_while(|&index| index != ROOT)
    }

    /// Lines up a node that has been away: just ahead of its siblings, unless it left in debt.
    pub fn admit(&mut self, index: usize, share: f64) {
        let clock = self.nodes[self.nodes[index].parent].clock;
        let node = &mut self.nodes[index];
        node.start = node.start.clamp(clock.saturating_sub(SLACK_NS), clock + 100 * SLACK_NS);
        node.gate = node.start.max(clock) + SLACK_NS;
        (node.share, node.stride) = (share, 1.0 / share);
    }

    /// Changes a node's share. What it is ahead by is kept in solo time.
    pub fn set_share(&mut self, now: u64, index: usize, share: f64) {
        let clock = self.nodes[self.nodes[index].parent].clock;
        let node = &mut self.nodes[index];
        let change = 1.0 / (share * node.stride);
        (node.share, node.stride) = (share, 1.0 / share);
        if !(0.99..1.01).contains(&change) && node.start > clock {
            let lead = node.start - clock;
            let start = clock + ((lead as f64 * change) as u64).min(lead.max(LONGEST_GROWN_LEAD_NS));
            node.gate = start + node.gate.saturating_sub(node.start);
            node.start = start;
            self.refresh(now, index);
        }
    }

    /// Winds back the clocks of those `active` nodes' parents that have run far.
    pub fn wind_back(&mut self, now: u64, active: impl Iterator<Item = usize>) {
        const FAR: u64 = 1 << 50;
        for index in active {
            let parent = self.nodes[index].parent;
            if self.nodes[parent].clock > 2 * FAR {
                let by = core::mem::replace(&mut self.nodes[parent].clock, FAR) - FAR;
                self.nodes[parent].spacing = 0;
                for child in 1..self.nodes.len() {
                    let node = &mut self.nodes[child];
                    if node.parent == parent {
                        (node.start, node.gate) =
                            (node.start.saturating_sub(by), node.gate.saturating_sub(by));
                        self.refresh(now, child);
                    }
                }
            }
        }
    }

    /// Says what a leaf has queued, and whether it holds its gate. It must follow every charge.
    #[inline]
    pub fn update(&mut self, now: u64, leaf: usize, waits: [bool; 2], holds: bool) {
        let node = &mut self.nodes[leaf];
        (node.waits, node.holds) = (waits, holds);
        self.refresh(now, leaf);
    }

    /// Brings the heaps from `index` up to the root in line with the node's state.
    pub fn refresh(&mut self, now: u64, mut index: usize) {
        while index != ROOT {
            let parent = self.nodes[index].parent;
            let earliest = self.nodes[parent].clock.saturating_sub(SLACK_NS + 2 * self.round_ns);
            let node = &mut self.nodes[index];
            let (mut ready, mut holds) = (node.waits, node.holds);
            if node.has_children {
                ready = [0, 1].map(|side| node.first_ready(side).is_some());
                holds = !node.holders.is_empty();
            }
            if node.caps.is_some() || node.throttling.since.is_some() {
                let timer = node.apply_caps(now, &mut ready);
                holds &= timer.is_none();
                self.timers.set(&mut self.timer_places, index, timer);
            }
            node.start = node.start.max(earliest);
            let (start, gate) = (node.start, node.gate);
            let above = &mut self.nodes[parent];
            for (side, heap) in above.ready.iter_mut().enumerate() {
                heap.set(&mut self.ready_places[side], index, ready[side].then_some(start));
            }
            above.holders.set(&mut self.holder_places, index, (holds && ready == [false; 2]).then_some(gate));
            index = parent;
        }
    }

    /// When the next cap opens.
    pub fn next_timer(&self) -> Option<u64> {
        self.timers.first().map(|(due, _)| due)
    }

    /// Reopens a node whose cap's time has come.
    #[inline]
    pub fn fire_timer(&mut self, now: u64) -> Option<usize> {
        let (_, index) = self.timers.first().filter(|&(due, _)| due <= now)?;
        self.refresh(now, index);
        Some(index)
    }

    /// The leaf that is next, if caps and gates let any go.
    #[inline]
    pub fn pick(&mut self, now: u64) -> Option<usize> {
        let (mut index, mut open) = (ROOT, [true; 2]);
        loop {
            let node = &mut self.nodes[index];
            if !node.has_children {
                return Some(index);
            }
            if let Some(caps) = &node.caps {
                open = Side::BOTH.map(|side| open[side as usize] && caps.opens_at(side) <= now);
            }
            let first = |side: usize| node.first_ready(side).filter(|_| open[side]);
            let (start, child) = match (first(0), first(1)) {
                (Some(read), Some(write)) => read.min(write),
                (read, write) => read.or(write)?,
            };
            node.clock = node.clock.max(start);
            index = child;
        }
    }

    /// How far a leaf, or a node above it, is ahead of its siblings. Negative if all are behind.
    pub fn lead_ns(&self, leaf: usize) -> i64 {
        let lead =
            |index: usize| self.nodes[index].start as i64 - self.nodes[self.nodes[index].parent].clock as i64;
        self.path(leaf).map(lead).max().unwrap_or(0)
    }

    /// Bounds a node's lead.
    pub fn limit_lead(&mut self, now: u64, index: usize, most_ns: u64) {
        let latest = self.nodes[self.nodes[index].parent].clock + most_ns;
        let node = &mut self.nodes[index];
        if node.start > latest {
            (node.gate, node.start) = (node.gate.saturating_sub(node.start - latest), latest);
            self.refresh(now, index);
        }
    }

    /// Takes back a charge in a turn.
    pub fn refund(&mut self, now: u64, leaf: usize, solo_ns: f64) {
        let mut index = leaf;
        while index != ROOT {
            let node = &mut self.nodes[index];
            node.start = node.start.saturating_sub((solo_ns * node.stride).min(LONGEST_STRIDE_NS) as u64);
            (node.gate, index) = (node.start, node.parent);
        }
        self.refresh(now, leaf);
    }

    /// Takes away the lead of a leaf and the nodes above it.
    pub fn forgive(&mut self, now: u64, leaf: usize) {
        let mut index = leaf;
        while index != ROOT {
            let parent = self.nodes[index].parent;
            self.nodes[index].start = self.nodes[index].start.min(self.nodes[parent].clock);
            self.nodes[index].gate = self.nodes[index].start;
            self.nodes[parent].spacing = self.nodes[parent].spacing.min(self.nodes[parent].clock);
            index = parent;
        }
        self.refresh(now, leaf);
    }

    /// The leaf whose gate is the lowest.
    pub fn first_holder(&self) -> Option<usize> {
        let mut index = ROOT;
        while self.nodes[index].has_children {
            index = self.nodes[index].holders.first()?.1;
        }
        Some(index)
    }

    /// For each side, the most bytes that the caps over a leaf let go now. Zero if one is closed,
    /// and `None` if there are no caps.
    #[inline]
    pub fn allowance(&self, now: u64, mut index: usize) -> Option<[u64; 2]> {
        let mut allowance = None;
        while index != ROOT {
            let node = &self.nodes[index];
            if let Some(caps) = &node.caps {
                let bytes = allowance.get_or_insert([u64::MAX; 2]);
                for side in Side::BOTH {
                    let step = if caps.opens_at(side) <= now { caps.step_bytes(side).max(1) } else { 0 };
                    bytes[side as usize] = bytes[side as usize].min(step);
                }
            }
            index = node.parent;
        }
        allowance
    }

    /// Pays the caps over a leaf. A request counts as throttled once, whichever of its pieces waits.
    #[inline]
    pub fn pay_caps(&mut self, now: u64, mut index: usize, taken: &Taken) {
        let (side, amounts, arrived) =
            (taken.op.side(), [taken.bytes(), taken.started.into()], taken.arrived);
        while index != ROOT {
            let node = &mut self.nodes[index];
            if let Some(caps) = &mut node.caps {
                caps.charge(now, side, amounts, self.round_ns);
                let throttling = &mut node.throttling;
                let waited = throttling.happened_since(side, arrived) && arrived < now;
                let uncounted = &mut throttling.uncounted[side as usize];
                let requests = if taken.started > 0 { amounts[1] } else { u64::from(*uncounted) };
                throttling.requests += if waited { requests } else { 0 };
                *uncounted = requests > 0 && !waited;
            }
            index = node.parent;
        }
    }

    #[inline]
    pub fn charge(&mut self, leaf: usize, charge: Charge) {
        let (mut index, opening_ns) = (leaf, charge.gate_ns * self.nodes[leaf].stride);
        while index != ROOT {
            let parent = self.nodes[index].parent;
            let clock = self.nodes[parent].clock;
            let node = &mut self.nodes[index];
            let stride = |ns: f64| ns.min(LONGEST_STRIDE_NS) as i64 as u64;
            if index == leaf || node.pressed == leaf {
                let lead = (SLACK_NS as f64 * charge.leeway) as i64 as u64;
                node.gate = node.gate.max(clock).min(clock + lead) + stride(opening_ns);
            }
            let before = node.start;
            node.start += stride(charge.order_ns * node.stride);
            node.gate = node.gate.max(node.start);
            let after = node.start;
            if let Some((_, holder)) = self.nodes[parent].holders.first().filter(|first| first.1 != index) {
                let rest = (self.nodes[parent].share - self.nodes[holder].share).max(self.nodes[index].share);
                let spacing = &mut self.nodes[parent].spacing;
                let next =
                    (*spacing).max(before) + (charge.order_ns / rest).min(LONGEST_STRIDE_NS) as i64 as u64;
                *spacing = next.min(after);
            }
            index = parent;
        }
    }
}

impl Node {
    #[inline]
    fn first_ready(&self, side: usize) -> Option<(u64, usize)> {
        let first = self.ready[side].first()?;
        let start = if first.0 < self.clock { first.0 } else { first.0.max(self.spacing) };
        self.holders.first().is_none_or(|(gate, _)| start <= gate).then_some(first)
    }

    /// Takes the sides that caps hold back out of `ready`, and returns when the first of them opens.
    fn apply_caps(&mut self, now: u64, ready: &mut [bool; 2]) -> Option<u64> {
        let mut timer: Option<u64> = None;
        for side in Side::BOTH {
            let opens = self.caps.as_ref().map_or(0, |caps| caps.opens_at(side));
            let last = &mut self.throttling.last[side as usize];
            if ready[side as usize] && opens > now {
                ready[side as usize] = false;
                timer = Some(timer.map_or(opens, |other| other.min(opens)));
                *last = Some(opens);
            } else {
                *last = last.map(|last| last.min(now));
            }
        }
        self.throttling.ended_ns = self.throttling.total_ns(now);
        self.throttling.since = timer.map(|_| now);
        timer
    }
}
