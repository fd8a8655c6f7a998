//! The path of a request through the scheduler's parts. The crate's opening comment explains them as a whole.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::admit::{Caps, Window};
use crate::control::Guard;
use crate::decision::Log;
use crate::flights::{Flight, Flights, Permit};
use crate::groups::{Groups, check};
use crate::model::{Access, Command, Model};
use crate::order::{Next, Order, State};
use crate::planner::Planner;
use crate::probe::{Prober, Step};
use crate::queue::Taken;
use crate::tenant::{Tenant, Tenants};
use crate::tuning::{PERIOD, PRESENT, RATE_SPAN, REVIEW, REVIEW_PER_TENANT, SMOOTHING};
use crate::units::{Clock, SoloTime, Time};
use crate::{
    Decision, DiskStatus, Dispatch, Error, GroupId, GroupSettings, GroupStatus, Hold, Instant, Op, Part,
    Reason, Request, Schedule, Ticket,
};

const MOST_QUEUED: usize = 1 << 20;

/// Shares a disk by weights, floors, caps, latency targets and priorities, and learns the disk from the
/// timing of the requests that pass through it.
///
/// It holds at most 1,048,576 waiting requests. Once its queues have grown to their working size, it
/// allocates only when groups change or a new kind of load appears.
#[derive(Debug, Default)]
pub struct Fair {
    clock: Clock,
    groups: Groups,
    tenants: Tenants,
    model: Model,
    planner: Planner,
    prober: Prober,
    order: Order,
    /// Tenants that may go ahead of the order. Test: all targets.
    express: VecDeque<usize>,
    caps: Caps,
    window: Window,
    flights: Flights,
    log: Log,
    parts: Vec<Part>,
    queued: usize,
    recent: Recent,
}

/// What happened last, and what is to happen next.
#[derive(Debug, Default)]
struct Recent {
    /// Whose command ended last.
    ended: Option<usize>,
    /// Why the last poll that left requests waiting did, and when.
    held: (Reason, Time),
    next_review: Time,
    wake: Time,
}

fn id(group: usize) -> GroupId {
    GroupId(group as u32)
}

impl Fair {
    /// A scheduler with no groups, which knows nothing of its disk.
    pub fn new() -> Self {
        Self::default()
    }

    #[cold]
    fn review(&mut self, now: Time) {
        let Tenants { all, active } = &mut self.tenants;
        active.retain(|&index| {
            if all[index].has_left(now) {
                all[index].presence.state = State::Away;
                self.order.update(now, index, State::Away);
            }
            self.caps.seat(index, self.groups.path(index));
            all[index].state() != State::Away
        });
        let before = self.planner.plan.quantum;
        self.planner.overrun = self.order.overrun();
        self.planner.review(now, &mut self.groups, &mut self.tenants, &mut self.caps, &mut self.model);
        let plan = self.planner.plan;
        self.window.room = plan.limits.room;
        self.order.plan(
            plan.quantum,
            plan.seeks,
            self.tenants.iter().map(|(index, it)| (index, it.plan.terms)),
        );
        if (plan.quantum - before).max(before - plan.quantum) > before * SMOOTHING {
            self.log.note(|| (self.clock.instant(now), Decision::Round(plan.quantum.into())));
        }
        if self.tenants.active.len() > 1 {
            self.prober.consider(now, &self.tenants, &mut self.model, &plan);
        }
        (0..self.tenants.active.len()).for_each(|place| self.offer_express(self.tenants.active[place]));
        self.recent.next_review = now + REVIEW + REVIEW_PER_TENANT * self.tenants.active.len() as f64;
    }

    /// Brings the next review forward, as far as keeps reviews cheap.
    fn hasten_review(&mut self) {
        let soonest = self.planner.reviewed + REVIEW_PER_TENANT * self.tenants.active.len() as f64;
        self.recent.next_review = self.recent.next_review.min(soonest);
    }

    #[cold]
    fn activate(&mut self, now: Time, index: usize) {
        self.tenants.active.push(index);
        let (tenant, part) = (&mut self.tenants.all[index], 1.0 / self.tenants.active.len() as f64);
        tenant.join(now, part, self.groups.target(index), &self.model.costs);
        self.order.join(index, tenant.plan.terms);
        self.caps.seat(index, self.groups.path(index));
        self.hasten_review();
    }

    /// Tells the order what a tenant is doing now.
    #[inline(always)]
    fn sync(&mut self, now: Time, index: usize) {
        let tenant = &mut self.tenants.all[index];
        let is_ready = match tenant.queue.waits() {
            waits if self.caps.covers(index) => self.caps.ask(now, index, waits) != [0; 2],
            waits => waits != [false; 2],
        };
        self.order.update(now, index, tenant.settle(now, is_ready));
        self.offer_express(index);
    }

    fn offer_express(&mut self, index: usize) {
        let tenant = &mut self.tenants.all[index];
        if tenant.may_go_first() && !core::mem::replace(&mut tenant.is_express, true) {
            self.express.push_back(index);
        }
    }

    /// The tenant that may send a command now, and the size to cut it to.
    #[inline(always)]
    fn choose(&mut self, now: Time) -> Option<(usize, Permit, Option<u64>)> {
        while let Some(index) = self.express.pop_front() {
            let tenant = &mut self.tenants.all[index];
            tenant.is_express = false;
            // A burst of bulk work must not fill the disk ahead of everybody. Test: a reader among bulk writers.
            let fits = !tenant.shape().is_bulk() && !tenant.queue.trims() || !self.window.is_full();
            // A hungry tenant cannot afford two seeks a request (test: a busy group with a target), and must
            // not shut the others out (test: the property that nobody gets under a hundredth).
            let is_due =
                !tenant.plan.is_hungry || !self.planner.plan.seeks && self.order.lead(index) < RATE_SPAN;
            // Only a latency target may break into a probe that times replies.
            let is_open = tenant.guard.is_some() || self.prober.access() != Access::Probe;
            if fits && is_due && is_open && tenant.may_go_first() && !self.prober.claims(now, index) {
                return Some((index, Permit::Express, tenant.plan.piece));
            }
        }
        if let Some(probed) = self.prober.tenant() {
            self.planner.switches = None;
            let hides_writes = self.model.meter.hides_writes(now);
            match self.prober.step(now, &self.tenants, hides_writes, self.window.commands())? {
                Step::Send(index, piece) => return Some((index, Permit::Probe, piece)),
                Step::Wait(until) => return self.hold(now, Reason::Probe(id(probed)), until),
                Step::Done(took) => {
                    self.order.resume(now);
                    self.log.note(|| {
                        (self.clock.instant(now), Decision::Probed { group: id(probed), took: took.into() })
                    });
                }
            }
        }
        if now < self.window.opens_at() {
            if !self.window.is_full() {
                self.model.costs.on_paced();
            }
            return self.hold(now, Reason::Pace, self.window.opens_at());
        }
        let is_awaited = |owner: &Tenant| {
            owner.presence.in_disk != [0; 2] && (self.planner.plan.seeks || owner.queue.len() == 0)
        };
        let index = match self.order.next(now, |owner| is_awaited(&self.tenants.all[owner])) {
            Next::Tenant(index) => index,
            Next::Held { by, until } => {
                let reason = if self.order.owner() == Some(by) { Reason::Turn } else { Reason::Share };
                return self.hold(now, reason(id(by)), until);
            }
            Next::Nobody => return None,
        };
        // A probe takes the place of a turn, or of its beginning.
        let is_start = self.order.owner().is_none() || self.model.meter.sender() != Some(index);
        if is_start && self.prober.begin(now, index) {
            return self.choose(now);
        }
        // A tenant with the disk to itself may fill it, but not with work whose length has no bound.
        let tenant = &self.tenants.all[index];
        let is_free = self.access(index, Permit::Order) != Access::Shared
            && !self.planner.plan.limits.is_guarded
            && !tenant.queue.trims();
        if self.window.is_full() && !is_free {
            return self.hold(now, Reason::Order, Time::FOREVER);
        }
        Some((index, Permit::Order, tenant.plan.piece))
    }

    fn access(&self, index: usize, permit: Permit) -> Access {
        let has_turn = self.order.owner() == Some(index);
        match permit {
            Permit::Probe => self.prober.access(),
            _ if self.window.room.pace.is_some() => Access::Shared,
            _ if has_turn && !self.planner.plan.seeks => Access::Turn,
            _ if has_turn || self.tenants.active.len() == 1 => Access::Alone,
            _ => Access::Shared,
        }
    }

    fn hold<T>(&mut self, now: Time, reason: Reason, until: Time) -> Option<T> {
        (self.recent.held, self.recent.wake) = ((reason, now), self.recent.wake.min(until));
        None
    }

    /// Takes a tenant's next command from its queue, if its caps still allow one.
    #[inline(always)]
    fn take(&mut self, now: Time, index: usize, piece: Option<u64>) -> Option<Taken> {
        let (tenant, costs, is_capped) =
            (&mut self.tenants.all[index], &self.model.costs, self.caps.covers(index));
        let allowed = if is_capped { self.caps.ask(now, index, tenant.queue.waits()) } else { [u64::MAX; 2] };
        if self.order.owner() == Some(index) {
            tenant.queue.sort();
        }
        let longest = self.planner.plan.limits.command;
        tenant.queue.take(
            allowed.map(|bytes| piece.map_or(bytes, |piece| bytes.min(piece))),
            |op| costs.thrifty_bytes(op, costs.fitting_bytes(op, Dispatch::MAX_BYTES, longest)),
            // A cap holds give or take one request, so its requests are not merged.
            if is_capped { 0 } else { tenant.presence.outstanding as usize },
            &mut self.parts,
        )
    }

    /// Charges a command to its tenant's account, place and caps.
    fn charge(&mut self, now: Time, index: usize, permit: Permit, taken: &Taken, work: SoloTime) {
        let tenant = &mut self.tenants.all[index];
        // Breaking into a turn costs a switch there and one back. Test: seed 230.
        let is_detour = permit == Permit::Express && self.model.meter.sender() != Some(index);
        tenant.account.spend(work + self.planner.plan.switch.alone() * if is_detour { 2.0 } else { 0.0 });
        let is_in_order = match permit {
            Permit::Order => true,
            Permit::Express => tenant.plan.is_hungry,
            Permit::Probe => self.order.has_turn_left(index),
        };
        self.order.charge(index, work, is_in_order);
        tenant.charged = is_in_order.then_some(*taken).or(tenant.charged);
        if permit == Permit::Probe {
            self.prober.on_dispatch(work);
        }
        self.caps.pay(now, index, taken, work.at_share(tenant.plan.terms.share));
    }

    #[inline(always)]
    fn dispatch(&mut self, now: Time, index: usize, permit: Permit, taken: Taken) -> Ticket {
        let price = self.tenants.all[index].load.price(&self.model.costs, &taken);
        self.charge(now, index, permit, &taken, price.work);
        let cap = self.caps.holder_since(index, taken.arrived);
        if taken.arrived < now {
            self.log.note(|| {
                let (latest, waited) = (self.recent.held, (now - taken.arrived).into());
                let reason = if latest.1 >= taken.arrived { latest.0 } else { Reason::Order };
                let reason = cap.map(id).map_or(reason, Reason::Cap);
                (self.clock.instant(now), Decision::Held { group: id(index), waited, reason })
            });
        }
        let access = if cap.is_some() { Access::Shared } else { self.access(index, permit) };
        let command = Command { taken, access, dispatched: now, ahead: self.window.commands() };
        let (tenant, ahead) = (&mut self.tenants.all[index], self.window.work());
        let marks = self.model.meter.on_dispatch(&command, index, &tenant.load, &mut self.model.costs);
        tenant.on_dispatch(&command);
        self.window.on_dispatch(now, price.device, permit == Permit::Order);
        self.queued -= taken.ended as usize;
        self.sync(now, index);
        self.flights.insert(Flight { tenant: Some(index), permit, command, marks, price, ahead })
    }

    /// Ends a command. Its timing counts only if it `succeeded`.
    fn land(&mut self, now: Time, ticket: Ticket, succeeded: bool) {
        let Some(flight) = self.flights.remove(ticket) else { return };
        let (Flight { command, marks, price, .. }, Model { costs, profiles, meter }) =
            (flight, &mut self.model);
        let had_writes = meter.hides_writes(command.dispatched);
        let is_switch = core::mem::replace(&mut self.recent.ended, flight.tenant) != flight.tenant;
        self.planner.switches.iter_mut().for_each(|switches| *switches += f64::from(is_switch));
        self.window.on_complete(price.device);
        let owner = flight.tenant.filter(|_| succeeded).map(|index| &self.tenants.all[index]);
        let owner = owner.map(|it| (&it.load, it.presence.worked(now)));
        meter.on_end(now, (&command, &marks), owner, (costs, profiles));
        let Some(index) = flight.tenant else { return };
        let tenant = &mut self.tenants.all[index];
        tenant.on_end(now, &command, price, costs);
        if tenant.plan.goes_first && succeeded && command.taken.ended > 0 {
            self.time_reply(now, index, &flight, had_writes);
        }
        self.sync(now, index);
    }

    /// Steers by the latency of a tenant that goes first, and holds it against the targets over it.
    fn time_reply(&mut self, now: Time, index: usize, flight: &Flight, had_writes: bool) {
        let (tenant, Command { taken, dispatched, .. }) = (&mut self.tenants.all[index], flight.command);
        let (is_express, shape) = (flight.permit == Permit::Express, *tenant.shape());
        let Some(guard) = &mut tenant.guard else {
            if is_express && had_writes && taken.op.reveals() && tenant.plan.is_light && !shape.is_bulk() {
                let due =
                    dispatched + (flight.ahead + flight.price.device).wall() + self.planner.plan.switch * 2.0;
                let guard = self.planner.implied.get_or_insert_with(Guard::implied);
                guard.on_reply(now, Op::Read, due, Time::ZERO);
            }
            return;
        };
        if is_express && self.prober.is_over_since(taken.arrived) {
            let alone =
                if tenant.load.is_measured() { flight.price.work.wall() * shape.depth } else { Time::ZERO };
            guard.on_reply(now, taken.op, taken.arrived, self.model.costs.latency(taken.class).0.max(alone));
        }
        self.groups.on_reply(now, index, taken.ended.into(), now - taken.arrived);
    }

    fn is_idle(&self, now: Time) -> bool {
        self.queued == 0 && self.window.commands() == 0 && now >= self.model.meter.ended() + PERIOD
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
        let index = self.groups.add(parent.map(|parent| self.groups.find(parent)).transpose()?);
        let count = self.tenants.all.len().max(index + 1);
        self.tenants.all.resize_with(count, Tenant::default);
        self.order.make_room(count);
        self.caps.make_room(count);
        self.reconfigure(now, id(index), settings).map(|()| id(index))
    }

    fn reconfigure(&mut self, now: Instant, group: GroupId, settings: &GroupSettings) -> Result<(), Error> {
        check(settings)?;
        let index = self.groups.find(group)?;
        self.groups.configure(index, settings);
        self.caps.configure(self.clock.start(now), index, settings);
        self.recent.next_review = Time::ZERO;
        Ok(())
    }

    fn remove_group(&mut self, now: Instant, group: GroupId) -> Result<(), Error> {
        let (now, index) = (self.clock.start(now), self.groups.find(group)?);
        if self.groups.has_children(index) || self.tenants.all[index].queue.len() > 0 {
            return Err(Error::GroupInUse(group));
        }
        if core::mem::take(&mut self.tenants.all[index]).state() != State::Away {
            self.tenants.active.retain(|&other| other != index);
            self.order.update(now, index, State::Away);
            self.flights.disown(index);
            self.hasten_review();
        }
        self.express.retain(|&other| other != index);
        self.prober.cancel(index);
        self.caps.remove(index);
        self.groups.remove(index);
        Ok(())
    }

    fn enqueue(&mut self, now: Instant, request: Request) -> Result<(), Error> {
        let (now, index) = (self.clock.start(now), self.groups.find(request.group)?);
        if self.queued == MOST_QUEUED {
            return Err(Error::Full);
        }
        if now >= self.recent.next_review {
            self.review(now);
        }
        let tenant = &mut self.tenants.all[index];
        let is_first = !tenant.queue.waits()[request.op.side() as usize];
        tenant.on_arrival(now, request);
        if tenant.state() == State::Away {
            self.activate(now, index);
        }
        self.queued += 1;
        if is_first {
            self.sync(now, index);
        }
        Ok(())
    }

    fn withdraw(&mut self, now: Instant, group: GroupId, take: &mut dyn FnMut(&Request) -> bool) {
        let Ok(index) = self.groups.find(group) else { return };
        let (now, withdrawn) = (self.clock.start(now), self.tenants.all[index].withdraw(take));
        if withdrawn > 0 {
            self.queued -= withdrawn;
            self.sync(now, index);
        }
    }

    fn poll(&mut self, now: Instant) -> Option<Dispatch<'_>> {
        if self.queued == 0 {
            return None;
        }
        let now = self.clock.read(now);
        if now >= self.recent.next_review {
            self.review(now);
        }
        self.recent.wake = self.recent.next_review;
        loop {
            while let Some(index) = self.caps.call(now) {
                self.sync(now, index);
            }
            let (index, permit, piece) = self.choose(now)?;
            if let Some(taken) = self.take(now, index, piece) {
                return Some(Dispatch::new(self.dispatch(now, index, permit, taken), taken.op, &self.parts));
            }
            self.sync(now, index);
        }
    }

    fn complete(&mut self, now: Instant, ticket: Ticket) {
        self.land(self.clock.read(now), ticket, true);
    }

    fn abandon(&mut self, now: Instant, ticket: Ticket) {
        self.land(self.clock.read(now), ticket, false);
    }

    fn next_deadline(&self) -> Option<Instant> {
        (self.queued > 0).then(|| self.clock.instant(self.recent.wake.min(self.caps.next_call())))
    }

    fn group_status(&self, now: Instant, group: GroupId) -> Option<GroupStatus> {
        let (now, index) = (self.clock.read(now), self.groups.find(group).ok()?);
        let (group, lately) = (&self.groups.all[index], now - PRESENT);
        let is_active = group.track_record.is_reviewed_since(self.planner.reviewed) && !self.is_idle(now);
        let (has_waited, (reason, at)) = (group.track_record.has_waited(now), self.recent.held);
        // Bulk loads that wait for each other only share a full disk.
        let is_for_other = |reason| match reason {
            Reason::Share(other) => !self.tenants.all[other.0 as usize].shape().is_bulk(),
            reason => reason == Reason::Pace,
        };
        let hold = match self.groups.path(index).find(|&group| self.caps.has_held_since(group, lately)) {
            _ if !is_active => Hold::Nothing,
            Some(capped) if capped == index => Hold::Cap,
            _ if !has_waited => Hold::Nothing,
            Some(_) => Hold::ParentCap,
            None if at >= lately && is_for_other(reason) => Hold::OtherPromise,
            None => Hold::Share,
        };
        let (throttled_requests, throttled_time) = self.caps.held(now, index);
        let status = group.track_record.report(now, is_active, self.tenants.active.len() < 2 && !has_waited);
        Some(GroupStatus {
            hold,
            throttled_requests,
            throttled_time: throttled_time.into(),
            floor_scale: group.floor.as_ref().map(|floor| if is_active { floor.scale() } else { 1.0 }),
            latency_met: status.latency_met.filter(|_| group.settings.latency.is_some()),
            ..status
        })
    }

    fn disk_status(&self, now: Instant) -> DiskStatus {
        let (now, in_flight) = (self.clock.read(now), self.window.commands() as usize);
        // Reviews stop on an idle disk.
        let quiet = if in_flight > 0 { Time::ZERO } else { now - self.model.meter.ended() };
        DiskStatus {
            in_flight,
            busy: self.planner.plan.busy.min(1.0) * (1.0 - quiet / RATE_SPAN).clamp(0.0, 1.0),
            taking_turns: self.planner.plan.quantum > Time::ZERO && !self.is_idle(now),
            read: self.model.learned(now, Op::Read),
            write: self.model.learned(now, Op::Write),
        }
    }

    fn keep_decisions(&mut self, keep: bool) {
        self.log.keep(keep);
    }

    fn take_decision(&mut self) -> Option<(Instant, Decision)> {
        self.log.take()
    }

    fn save(&self) -> Vec<u8> {
        self.model.save()
    }

    fn load(&mut self, now: Instant, saved: &[u8]) -> bool {
        let model = Model::load(self.clock.start(now), saved)
            .filter(|_| self.queued == 0 && self.model.meter.sender().is_none());
        model.map(|model| self.model = model).is_some()
    }
}
