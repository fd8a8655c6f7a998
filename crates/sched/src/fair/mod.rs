//! The scheduler that iofair serves with. `docs/algorithm.md` explains it as a whole.
//!
//! `flow` is the path of a request, `turns` gives the disk to one tenant at a time, `probes` learns from
//! those turns, and `report` answers for it all. A hundred times a second, `review` looks at what each
//! tenant did, `mixing` chooses the way of sharing, and `division` sets the shares and limits.

mod division;
mod flow;
mod mixing;
mod probes;
mod report;
mod review;
mod turns;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;

use self::flow::{Flight, Limits};
use self::probes::{Agenda, Backlog};
use crate::caps::Caps;
use crate::costs::Costs;
use crate::floor::Floor;
use crate::governor::Governor;
use crate::latency::Pacer;
use crate::profiles::Profiles;
use crate::saved;
use crate::shares::Shares;
use crate::tenant::Tenant;
use crate::tree::{ROOT, Tree, inner_node_of, node_of};
use crate::turn::Turn;
use crate::watermark::Watermarks;
use crate::{
    DiskStatus, Dispatch, Error, GroupId, GroupSettings, GroupStatus, Instant, Part, Rates, Request,
    Schedule, Ticket,
};

const MOST_QUEUED: usize = 1 << 20;

/// Shares a disk by weights, floors, caps, latency targets and priorities, and learns the disk from the
/// timing of the requests that pass through it.
///
/// It holds at most 1,048,576 waiting requests. Once its queues have grown to their working size, it
/// allocates only when groups change or a new kind of load appears.
#[derive(Debug)]
pub struct Fair {
    tree: Tree,
    shares: Shares,
    /// By group.
    tenants: Vec<Tenant>,
    free_groups: Vec<usize>,
    /// The tenants that are active, or whose guards still count.
    listed: Vec<usize>,
    /// Tenants that may go ahead of the order.
    express: VecDeque<usize>,
    express_clock: u64,
    /// The tenant that went last in the order, and the solo time that it may still add.
    batch: Option<(usize, f64)>,
    flights: Vec<Flight>,
    free_flights: Vec<usize>,
    parts: Vec<Part>,
    queued: usize,
    in_flight: u32,
    dispatches: u32,
    in_flight_ns: f64,
    costs: Costs,
    profiles: Profiles,
    governor: Governor,
    turn: Option<Turn>,
    agenda: Option<Agenda>,
    backlog: Backlog,
    probe_began: u64,
    next_probe: u64,
    /// Runs ahead by the time that new kinds of load have been probed for.
    urgent_clock: u64,
    /// Latency up to this moment is a probe's doing.
    disturbed_until: u64,
    limits: Limits,
    pacer: Pacer,
    watermarks: Watermarks,
    last_review: u64,
    next_review: u64,
    /// Shares must be divided again before the next dispatch.
    stale: bool,
    /// When the last poll asked to be called again.
    wake: u64,
    last_event: u64,
    busy: f64,
    /// When a dispatch last waited for another tenant's sake while the disk had room.
    last_yielded: Option<u64>,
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
            tree: Tree::new(),
            shares: Shares::new(),
            tenants: Vec::new(),
            free_groups: Vec::new(),
            listed: Vec::new(),
            express: VecDeque::new(),
            express_clock: 0,
            batch: None,
            flights: Vec::new(),
            free_flights: Vec::new(),
            parts: Vec::with_capacity(Dispatch::MAX_PARTS),
            queued: 0,
            in_flight: 0,
            dispatches: 0,
            in_flight_ns: 0.0,
            costs: Costs::new(),
            profiles: Profiles::default(),
            governor: Governor::default(),
            turn: None,
            agenda: None,
            backlog: Backlog::Unknown,
            probe_began: 0,
            next_probe: 0,
            urgent_clock: 0,
            disturbed_until: 0,
            limits: Limits::NONE,
            pacer: Pacer::default(),
            watermarks: Watermarks::default(),
            last_review: 0,
            next_review: 0,
            stale: false,
            wake: 0,
            last_event: 0,
            busy: 0.0,
            last_yielded: None,
        }
    }

    #[inline]
    fn find(&self, group: GroupId) -> Result<usize, Error> {
        let index = group.0 as usize;
        self.tenants
            .get(index)
            .filter(|tenant| tenant.node != ROOT)
            .map(|_| index)
            .ok_or(Error::UnknownGroup(group))
    }

    fn attach(&mut self, node: usize, parent: usize) {
        self.tree.attach(node, parent);
        self.shares.reset(node);
    }

    /// Moves a group's own requests to a child of their own, if they are not there yet.
    fn make_room_for_children(&mut self, now: u64, group: usize) {
        let (node, inner) = (node_of(group), inner_node_of(group));
        if self.tenants[group].node == node {
            self.attach(inner, node);
            self.tenants[group].node = inner;
            if self.tenants[group].active {
                self.shares.activate(&mut self.tree, inner);
            }
            self.sync(now, group);
        }
    }
}

fn check(settings: &GroupSettings) -> Result<(), Error> {
    if !(1..=10_000).contains(&settings.weight) {
        Err(Error::Setting("weight must be from 1 to 10000"))
    } else if !(0.0..=1.0).contains(&settings.watermark) {
        Err(Error::Setting("watermark must be from 0% to 100%"))
    } else if settings.latency.is_some_and(|latency| latency.is_zero()) {
        Err(Error::Setting("latency must be above zero"))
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
        let parent = parent.map(|parent| self.find(parent)).transpose()?;
        if let Some(parent) = parent {
            self.make_room_for_children(now.as_nanos(), parent);
        }
        let group = self.free_groups.pop().unwrap_or_else(|| {
            self.tenants.push(Tenant::default());
            self.tenants.len() - 1
        });
        let above = parent.map_or(ROOT, node_of);
        self.tenants[group] = Tenant::new(node_of(group));
        self.attach(node_of(group), above);
        self.shares.standings[above].children += 1;
        let group = GroupId(group as u32);
        self.reconfigure(now, group, settings).map(|()| group)
    }

    fn reconfigure(&mut self, now: Instant, group: GroupId, settings: &GroupSettings) -> Result<(), Error> {
        check(settings)?;
        let (now, node) = (now.as_nanos(), node_of(self.find(group)?));
        let standing = &mut self.shares.standings[node];
        if standing.settings.min != settings.min {
            standing.floor = (settings.min != Rates::default()).then(|| Box::new(Floor::new()));
        }
        if settings.latency.is_some() {
            standing.record.get_or_insert_default();
        }
        standing.settings = *settings;
        let caps = &mut self.tree.nodes[node].caps;
        *caps = Caps::new(settings, caps.as_deref(), now).map(Box::new);
        self.tree.refresh(now, node);
        self.stale = true;
        Ok(())
    }

    fn remove_group(&mut self, now: Instant, id: GroupId) -> Result<(), Error> {
        let (now, group) = (now.as_nanos(), self.find(id)?);
        if self.shares.standings[node_of(group)].children > 0 || self.tenants[group].queue.len() > 0 {
            return Err(Error::GroupInUse(id));
        }
        self.tree.update(now, self.tenants[group].node, [false; 2], false);
        self.tenants[group] = Tenant::default();
        self.flights.iter_mut().for_each(|flight| flight.disown(group));
        self.agenda.take_if(|agenda| agenda.writer == group);
        if self.turn.take_if(|turn| turn.tenant == group).is_some() {
            (self.agenda, self.backlog) = (None, Backlog::Unknown);
            self.profiles.discard();
        }
        self.listed.retain(|&other| other != group);
        self.express.retain(|&other| other != group);
        self.drop_inactive_nodes();
        self.shares.standings[self.tree.nodes[node_of(group)].parent].children -= 1;
        self.free_groups.push(group);
        self.stale = true;
        Ok(())
    }

    #[inline]
    fn enqueue(&mut self, now: Instant, request: Request) -> Result<(), Error> {
        let group = self.find(request.group)?;
        if self.queued == MOST_QUEUED {
            return Err(Error::Full);
        }
        self.arrive(now.as_nanos(), group, request);
        Ok(())
    }

    fn withdraw(&mut self, now: Instant, group: GroupId, take: &mut dyn FnMut(&Request) -> bool) {
        let Ok(group) = self.find(group) else { return };
        let (now, tenant) = (now.as_nanos(), &mut self.tenants[group]);
        let before = tenant.queue.len();
        tenant.queue.withdraw(take);
        let withdrawn = before - tenant.queue.len();
        self.queued -= withdrawn;
        tenant.outstanding -= withdrawn;
        if withdrawn > 0 && tenant.is_idle() {
            tenant.on_idle(now, 0.0);
        }
        self.sync(now, group);
    }

    #[inline]
    fn poll(&mut self, now: Instant) -> Option<Dispatch<'_>> {
        let (ticket, op) = self.next_dispatch(now.as_nanos())?;
        Some(Dispatch::new(ticket, op, &self.parts))
    }

    #[inline]
    fn complete(&mut self, now: Instant, ticket: Ticket) {
        self.land(now.as_nanos(), ticket, true);
    }

    fn abandon(&mut self, now: Instant, ticket: Ticket) {
        self.land(now.as_nanos(), ticket, false);
    }

    fn next_deadline(&self) -> Option<Instant> {
        let due = self.wake.min(self.tree.next_timer().unwrap_or(u64::MAX));
        (self.queued > 0).then_some(Instant::from_nanos(due))
    }

    fn group_status(&self, now: Instant, group: GroupId) -> Option<GroupStatus> {
        Some(self.report_group(now.as_nanos(), node_of(self.find(group).ok()?)))
    }

    fn disk_status(&self, now: Instant) -> DiskStatus {
        self.report_disk(now.as_nanos())
    }

    fn save(&self) -> Vec<u8> {
        saved::encode(self.costs.save().chain(self.profiles.save()))
    }

    fn load(&mut self, now: Instant, saved: &[u8]) -> bool {
        let numbers = saved::decode(saved)
            .filter(|_| self.flights.is_empty() && self.profiles.all.is_empty())
            .unwrap_or_default();
        let Some((costs, rest)) = Costs::load(&numbers) else { return false };
        (self.costs, self.profiles) = (costs, Profiles::load(now.as_nanos(), rest));
        true
    }
}
