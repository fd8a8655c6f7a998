//! Hierarchical fair queueing on estimated device time, under caps and a bound on work in flight.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::time::Duration;

use crate::caps::Caps;
use crate::heap::{Heap, Places};
use crate::request::Side;
use crate::time::MICROSECOND;
use crate::*;

const ROOT: usize = 0;
const MAX_QUEUED: usize = 1 << 20;
const REQUEST_NS: u64 = 20 * MICROSECOND;
const IN_FLIGHT_NS: u64 = 64 * REQUEST_NS;

#[derive(Debug, Default)]
struct Node {
    live: bool,
    parent: usize,
    children: usize,
    weight: u64,
    caps: Option<Caps>,
    queues: [VecDeque<Request>; 2],
    ready: [Heap; 2],
    start: u64,
    own_start: u64,
    clock: u64,
    last_side: usize,
    throttled_since: Option<u64>,
    throttled_ns: u64,
    throttled_requests: u64,
}

/// The scheduler that iofair serves with.
#[derive(Debug)]
pub struct Fair {
    nodes: Vec<Node>,
    places: [Places; 2],
    timers: Heap,
    timer_places: Places,
    queued: usize,
    in_flight: usize,
    in_flight_ns: u64,
    part: [Part; 1],
}

impl Default for Fair {
    fn default() -> Self {
        Self::new()
    }
}

impl Fair {
    /// A scheduler with no groups, which knows nothing of its disk.
    pub fn new() -> Self {
        Self {
            nodes: alloc::vec![Node::default()],
            places: Default::default(),
            timers: Heap::default(),
            timer_places: Places::default(),
            queued: 0,
            in_flight: 0,
            in_flight_ns: 0,
            part: [Part::new(0, 0, 0)],
        }
    }

    fn find(&self, group: GroupId) -> Result<usize, Error> {
        let index = group.0 as usize + 1;
        self.nodes.get(index).filter(|node| node.live).map(|_| index).ok_or(Error::UnknownGroup(group))
    }

    /// Brings the heaps from `index` up to the root in line with its queues and caps.
    fn refresh(&mut self, now: u64, mut index: usize) {
        while index != ROOT {
            let parent = self.nodes[index].parent;
            let floor = self.nodes[parent].clock.saturating_sub(IN_FLIGHT_NS * 10);
            let mut timer: Option<u64> = None;
            for side in Side::BOTH {
                let node = &mut self.nodes[index];
                node.start = node.start.max(floor);
                let waits = !node.queues[side as usize].is_empty() || !node.ready[side as usize].is_empty();
                let opens = node.caps.as_ref().map_or(0, |caps| caps.opens_at(side));
                if waits && opens > now {
                    timer = Some(timer.map_or(opens, |other| other.min(opens)));
                }
                let key = (waits && opens <= now).then_some(node.start);
                self.nodes[parent].ready[side as usize].set(&mut self.places[side as usize], index, key);
            }
            let node = &mut self.nodes[index];
            node.throttled_ns += node.throttled_since.map_or(0, |since| now.saturating_sub(since));
            node.throttled_since = timer.map(|_| now);
            self.timers.set(&mut self.timer_places, index, timer);
            index = parent;
        }
    }

    fn pick(&mut self, now: u64) -> Option<(usize, Side, u64)> {
        let (mut index, mut open, mut step) = (ROOT, [true; 2], Dispatch::MAX_BYTES);
        loop {
            let node = &mut self.nodes[index];
            if let Some(caps) = &node.caps {
                open = Side::BOTH.map(|side| open[side as usize] && caps.opens_at(side) <= now);
                step = step.min(caps.step_bytes(Side::Read)).min(caps.step_bytes(Side::Write));
            }
            let child = (0..2).filter(|&side| open[side]).filter_map(|side| node.ready[side].first()).min();
            let sides = [1 - node.last_side, node.last_side];
            let own = sides.into_iter().find(|&side| open[side] && !node.queues[side].is_empty());
            node.own_start = node.own_start.max(node.clock);
            if let Some(side) = own.filter(|_| child.is_none_or(|(start, _)| node.own_start <= start)) {
                (node.clock, node.last_side) = (node.own_start, side);
                return Some((index, Side::BOTH[side], (step / 4096).max(1) * 4096));
            }
            let (start, child) = child?;
            node.clock = node.clock.max(start);
            index = child;
        }
    }
}

fn check(settings: &GroupSettings) -> Result<(), Error> {
    let mut supported = GroupSettings::default();
    (supported.weight, supported.max, supported.burst) = (settings.weight, settings.max, settings.burst);
    if !(1..=10_000).contains(&settings.weight) {
        Err(Error::Setting("weight must be from 1 to 10000"))
    } else if *settings != supported {
        Err(Error::Setting("watermark, min, latency and priority are not supported by this version"))
    } else {
        Ok(())
    }
}

impl Schedule for Fair {
    fn add_group(
        &mut self,
        now: Instant,
        parent: Option<GroupId>,
        settings: &GroupSettings,
    ) -> Result<GroupId, Error> {
        check(settings)?;
        let parent = parent.map_or(Ok(ROOT), |parent| self.find(parent))?;
        let index = (1..self.nodes.len()).find(|&index| !self.nodes[index].live).unwrap_or_else(|| {
            self.nodes.push(Node::default());
            self.nodes.len() - 1
        });
        for places in self.places.iter_mut().chain([&mut self.timer_places]) {
            places.make_room(self.nodes.len());
        }
        self.nodes[parent].children += 1;
        self.nodes[index] = Node { live: true, parent, ..Node::default() };
        let group = GroupId(index as u32 - 1);
        self.reconfigure(now, group, settings).map(|()| group)
    }

    fn reconfigure(&mut self, now: Instant, group: GroupId, settings: &GroupSettings) -> Result<(), Error> {
        check(settings)?;
        let index = self.find(group)?;
        let node = &mut self.nodes[index];
        node.weight = settings.weight.into();
        node.caps = Caps::new(settings, node.caps.as_ref(), now.as_nanos());
        self.refresh(now.as_nanos(), index);
        Ok(())
    }

    fn remove_group(&mut self, _: Instant, group: GroupId) -> Result<(), Error> {
        let index = self.find(group)?;
        let node = &mut self.nodes[index];
        if node.children > 0 || node.queues.iter().any(|queue| !queue.is_empty()) {
            return Err(Error::GroupInUse(group));
        }
        node.live = false;
        let parent = node.parent;
        self.nodes[parent].children -= 1;
        Ok(())
    }

    fn enqueue(&mut self, now: Instant, request: Request) -> Result<(), Error> {
        let index = self.find(request.group)?;
        if self.queued == MAX_QUEUED {
            return Err(Error::Full);
        }
        self.queued += 1;
        self.nodes[index].queues[request.op.side() as usize].push_back(request);
        self.refresh(now.as_nanos(), index);
        let node = &mut self.nodes[index];
        node.throttled_requests += u64::from(node.throttled_since.is_some() && !request.continues);
        Ok(())
    }

    fn withdraw(&mut self, now: Instant, group: GroupId, take: &mut dyn FnMut(&Request) -> bool) {
        let Ok(index) = self.find(group) else { return };
        for queue in &mut self.nodes[index].queues {
            self.queued -= queue.len();
            queue.retain(|request| !take(request));
            self.queued += queue.len();
        }
        self.refresh(now.as_nanos(), index);
    }

    fn poll(&mut self, now: Instant) -> Option<Dispatch<'_>> {
        let now = now.as_nanos();
        while let Some((_, index)) = self.timers.first().filter(|&(due, _)| due <= now) {
            self.refresh(now, index);
        }
        if self.in_flight_ns >= IN_FLIGHT_NS && self.in_flight >= 4 {
            return None;
        }
        let (leaf, side, step) = self.pick(now)?;
        let queue = &mut self.nodes[leaf].queues[side as usize];
        let request = queue.pop_front()?;
        let bytes = if request.op.moves_data() { request.len.min(step) } else { 0 };
        let len = if request.op.moves_data() { bytes } else { request.len };
        if len < request.len {
            let offset = request.offset.wrapping_add(len);
            queue.push_front(Request { offset, len: request.len - len, continues: true, ..request });
        } else {
            self.queued -= 1;
        }
        let cost_ns = REQUEST_NS + bytes / 4;
        self.nodes[leaf].own_start += cost_ns;
        let mut index = leaf;
        while index != ROOT {
            let node = &mut self.nodes[index];
            node.start += cost_ns * 100 / node.weight;
            if let Some(caps) = &mut node.caps {
                caps.charge(now, side, bytes, u64::from(!request.continues));
            }
            index = node.parent;
        }
        self.refresh(now, leaf);
        self.in_flight += 1;
        self.in_flight_ns += cost_ns;
        self.part = [Part::new(request.tag, request.offset, len)];
        Some(Dispatch::new(Ticket(cost_ns), request.op, &self.part))
    }

    fn complete(&mut self, _: Instant, ticket: Ticket) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.in_flight_ns = self.in_flight_ns.saturating_sub(ticket.0);
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| Instant::from_nanos(due))
    }

    fn group_status(&self, now: Instant, group: GroupId) -> Option<GroupStatus> {
        let node = &self.nodes[self.find(group).ok()?];
        let waits = (0..2).any(|side| !node.queues[side].is_empty() || !node.ready[side].is_empty());
        let running_ns = node.throttled_since.map(|since| now.as_nanos().saturating_sub(since));
        Some(GroupStatus {
            hold: running_ns.map_or(if waits { Hold::Share } else { Hold::Nothing }, |_| Hold::Cap),
            throttled_requests: node.throttled_requests,
            throttled_time: Duration::from_nanos(node.throttled_ns + running_ns.unwrap_or(0)),
            ..GroupStatus::default()
        })
    }

    fn disk_status(&self, _: Instant) -> DiskStatus {
        DiskStatus { in_flight: self.in_flight, ..DiskStatus::default() }
    }
}
