//! The path of a request: its arrival, its dispatch and its end.

use super::Fair;
use crate::costs::Class;
use crate::queue::Taken;
use crate::tenant::{ACTIVE_NS, HUNG_NS};
use crate::time::{MILLISECOND, nanos};
use crate::tree::{Charge, group_of};
use crate::turn::{Stage, Turn};
use crate::{Op, Request, Ticket};

/// A tenant may go ahead of the order with as much as its share earns in this time.
pub(super) const EXPRESS_BURST_NS: u64 = 100 * MILLISECOND;
/// A shallow one with a target may use more, to catch up after a probe.
const CATCH_UP_NS: u64 = 1_000 * MILLISECOND;
/// It also counts as within its share up to this many times that, since its solo speed is known only roughly.
const TARGET_MARGIN: f64 = 1.3;
/// All of them together leave the rest of the disk to the order, so that nobody starves.
const EXPRESS_PART: f64 = 0.9;
/// No command keeps the others waiting for longer, since one slow flush says little of the next.
const LONGEST_LOAD_NS: f64 = 80.0 * MILLISECOND as f64;
/// With more tenants than this, each sends up to this much solo time at once.
pub(super) const CROWD: usize = 32;
const BATCH_NS: f64 = 0.15 * MILLISECOND as f64;
/// What a probe gave a tenant is charged later, as this part on top of each charge.
const INSTALMENT: f64 = 0.04;

/// Bounds on the commands that go in order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The disk is full when it holds both this much device time and this many commands.
    pub window_ns: f64,
    pub window_commands: u32,
    /// A light tenant or a latency target set them.
    pub guarded: bool,
    pub stated: bool,
    /// An active group has a floor.
    pub floored: bool,
    /// The part of the time that the floors would need in turns.
    pub floors_need: f64,
    /// The shares of the hungry tenants together.
    pub hungry_share: f64,
}

impl Limits {
    pub const NONE: Self = Self {
        window_ns: f64::INFINITY,
        window_commands: 0,
        guarded: false,
        stated: false,
        floored: false,
        floors_need: 0.0,
        hungry_share: 1.0,
    };
}

/// Why a tenant may dispatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    Order,
    Express,
    Slice,
    Probe,
}

/// A command in the disk.
#[derive(Clone, Copy, Debug)]
pub(super) struct Flight {
    /// Tells a stale ticket from the slot's present one. Odd while in use.
    generation: u32,
    /// `None` once the group is removed.
    tenant: Option<u32>,
    lane: Lane,
    taken: Taken,
    class: Class,
    dispatched: u64,
    /// Counts dispatches.
    number: u32,
    ahead: u32,
    solo_ns: f64,
    device_ns: f64,
}

impl Flight {
    /// Whether it is in the disk, and went there at or after `moment`.
    pub fn is_out_since(&self, moment: u64) -> bool {
        self.generation % 2 == 1 && self.dispatched >= moment
    }

    pub fn disown(&mut self, group: usize) {
        self.tenant.take_if(|tenant| *tenant as usize == group);
    }
}

impl Fair {
    /// Tells the tree what a tenant now has queued.
    #[inline]
    pub(super) fn sync(&mut self, now: u64, group: usize) {
        let tenant = &self.tenants[group];
        self.tree.update(now, tenant.node, tenant.queue.waits(), tenant.holds(now));
    }

    #[inline]
    pub(super) fn arrive(&mut self, now: u64, group: usize, request: Request) {
        if now >= self.next_review {
            self.review(now);
        }
        if !self.tenants[group].active {
            self.activate(now, group);
        }
        if self.turn.is_some() && self.tenants[group].is_idle() {
            self.charge_pause(now, group);
        }
        let tenant = &mut self.tenants[group];
        let is_first = !tenant.queue.waits()[request.op.side() as usize];
        tenant.on_arrival(now, request);
        self.queued += 1;
        self.offer_express(group);
        if is_first {
            self.sync(now, group);
        }
    }

    /// A tenant may go ahead of the order if it is light, has a latency target, would lose part of its cap
    /// by waiting for a turn, or is starving.
    #[inline]
    pub(super) fn is_express(&self, group: usize) -> bool {
        let tenant = &self.tenants[group];
        let capped = tenant.throttled && (self.turn.is_some() || self.governor.takes_turns());
        tenant.light || tenant.guard.stated_ns.is_some() || capped || tenant.starved_ns > 0.0
    }

    #[inline]
    pub(super) fn offer_express(&mut self, group: usize) {
        if self.is_express(group) && !core::mem::replace(&mut self.tenants[group].in_express, true) {
            self.express.push_back(group);
        }
    }

    #[inline]
    pub(super) fn next_dispatch(&mut self, now: u64) -> Option<(Ticket, Op)> {
        if self.queued == 0 {
            return None;
        }
        if now >= self.next_review {
            self.review(now);
        } else if self.stale {
            self.divide_if_cheap(now);
        }
        while let Some(node) = self.tree.fire_timer(now) {
            self.offer_express(group_of(node));
        }
        // Reviews free whatever an expired hold or a stretched cap has left waiting.
        self.wake = self.next_review.max(now + ACTIVE_NS / 4);
        while let Some(&group) = self.express.front()
            && !self.turn.as_ref().is_some_and(Turn::is_exclusive)
        {
            let tenant = &self.tenants[group];
            let catches_up = tenant.guard.stated_ns.is_some() && !tenant.is_bulk();
            let burst_ns = if catches_up { CATCH_UP_NS } else { EXPRESS_BURST_NS };
            let within_share =
                tenant.express_clock <= now + burst_ns && self.express_clock <= now + EXPRESS_BURST_NS;
            let has_turn =
                self.turn.as_ref().is_some_and(|turn| turn.tenant == group && turn.stage != Stage::Opening);
            if (within_share || self.tenants[group].starved_ns > 0.0)
                && !has_turn
                && self.is_express(group)
                && let Some(dispatch) = self.dispatch(now, group, Lane::Express)
            {
                return Some(dispatch);
            }
            let tenant = &mut self.tenants[group];
            if !within_share && tenant.queue.len() > 0 {
                tenant.guard.on_excess(now);
            }
            tenant.in_express = false;
            self.express.pop_front();
        }
        if self.turn.is_some() || self.governor.takes_turns() {
            return self.next_in_turn(now);
        }
        self.next_in_order(now)
    }

    #[inline]
    pub(super) fn next_in_order(&mut self, now: u64) -> Option<(Ticket, Op)> {
        if !self.has_room(now) {
            return None;
        }
        // In a crowd, a few quick requests of one tenant go together, so that their replies can too.
        if let Some((group, left_ns)) = self.batch.take()
            && self
                .tenants
                .get(group)
                .is_some_and(|tenant| tenant.queue.len() > 0 && tenant.command_ns <= left_ns)
            && let Some(dispatch) = self.dispatch(now, group, Lane::Order)
        {
            self.batch = Some((group, left_ns - self.tenants[group].command_ns.max(BATCH_NS / 16.0)));
            return Some(dispatch);
        }
        let group = self.pick(now)?;
        self.batch = (self.listed.len() > CROWD).then_some((group, BATCH_NS));
        self.dispatch(now, group, Lane::Order)
    }

    /// Whether the window and the pace let another command go.
    #[inline]
    pub(super) fn has_room(&mut self, now: u64) -> bool {
        if self.in_flight_ns >= self.limits.window_ns && self.in_flight >= self.limits.window_commands {
            return false;
        }
        if now < self.pacer.next {
            (self.wake, self.pacer.held) = (self.wake.min(self.pacer.next), true);
            self.last_yielded = Some(now);
        }
        now >= self.pacer.next
    }

    /// The tenant that is next in the order, once those who are no longer awaited have let go.
    #[inline]
    pub(super) fn pick(&mut self, now: u64) -> Option<usize> {
        loop {
            if let Some(leaf) = self.tree.pick(now) {
                return Some(group_of(leaf));
            }
            let group = group_of(self.tree.first_holder()?);
            let holder = &self.tenants[group];
            if holder.holds(now) {
                self.wake = self.wake.min(holder.awaited_until);
                if !holder.is_bulk() {
                    self.last_yielded = Some(now);
                }
                return None;
            }
            self.sync(now, group);
        }
    }

    /// Sends the tenant's next command, if it has one that its caps allow.
    #[inline]
    pub(super) fn dispatch(&mut self, now: u64, group: usize, lane: Lane) -> Option<(Ticket, Op)> {
        let tenant = &mut self.tenants[group];
        let capped = self.tree.allowance(now, tenant.node);
        // A cap holds give or take one request, so its requests are not merged.
        let mergeable = if capped.is_some() { 0 } else { tenant.outstanding };
        let mut allowance = capped.unwrap_or([u64::MAX; 2]);
        if lane == Lane::Order || lane != Lane::Probe && (self.limits.guarded || self.limits.floored) {
            allowance = allowance.map(|bytes| bytes.min(tenant.piece_bytes));
        }
        let taken = tenant.queue.take(allowance, mergeable, &mut self.parts)?;
        let class = Class::of(taken.op, taken.len, taken.sequential);
        let device_ns = self.costs.device_ns(class);
        let solo_ns = match tenant.ns_per_unit {
            Some(ns_per_unit)
                if taken.op.moves_data()
                    || taken.op == Op::Flush
                        && tenant.observer.shape.is_some_and(|shape| shape.dataless > 0.1) =>
            {
                ns_per_unit * taken.units as i64 as f64
            }
            // A rare flush may have been missing from the measurement, and trims and zeroing vary too much.
            Some(ns_per_unit) => device_ns.max(ns_per_unit * taken.units as f64),
            None => device_ns.max(self.costs.unloaded_ns(class) / tenant.observer.depth()),
        };
        tenant.in_flight += 1;
        tenant.sides_in_flight[taken.op.side() as usize] += 1;
        tenant.command_ns = solo_ns;
        tenant.starved_ns -= solo_ns;
        tenant.usage.waited |= taken.arrived < now;
        tenant.awaited_until = now + HUNG_NS;
        self.tree.pay_caps(now, tenant.node, &taken);
        self.charge(now, group, lane, solo_ns, device_ns);
        self.sync(now, group);

        let (tenant, ahead) = (Some(group as u32), self.in_flight);
        let mut flight = Flight {
            generation: 1,
            tenant,
            lane,
            taken,
            class,
            dispatched: now,
            number: self.dispatches,
            ahead,
            solo_ns,
            device_ns,
        };
        let slot = self.free_flights.pop().unwrap_or(self.flights.len());
        if let Some(old) = self.flights.get_mut(slot) {
            flight.generation = old.generation.wrapping_add(1);
            *old = flight;
        } else {
            self.flights.push(flight);
        }
        self.queued -= taken.ended as usize;
        self.in_flight += 1;
        self.dispatches = self.dispatches.wrapping_add(1);
        self.in_flight_ns += device_ns;
        self.costs.on_dispatch(now);
        if self.governor.on_dispatch(group) && lane == Lane::Express {
            self.turn.iter_mut().for_each(|turn| turn.break_ins += 1);
        }
        Some((Ticket(u64::from(flight.generation) << 32 | slot as u64), taken.op))
    }

    #[inline]
    fn charge(&mut self, now: u64, group: usize, lane: Lane, solo_ns: f64, device_ns: f64) {
        let tenant = &mut self.tenants[group];
        let discount = tenant.leeway.min(1.0);
        // A bulk load's solo time is its device time, and better measured.
        let load_ns =
            if tenant.is_bulk() && tenant.ns_per_unit.is_some() { solo_ns } else { device_ns.min(solo_ns) };
        let load_ns = load_ns.min(LONGEST_LOAD_NS);
        let charge = match lane {
            Lane::Order => {
                self.pacer.charge(now, load_ns);
                let instalment_ns = tenant.owes_ns.min(solo_ns * INSTALMENT);
                tenant.owes_ns -= instalment_ns;
                let due_ns = solo_ns + instalment_ns;
                Charge {
                    order_ns: due_ns * discount,
                    gate_ns: due_ns * tenant.leeway,
                    leeway: tenant.leeway.max(1.0),
                }
            }
            Lane::Express => {
                // Breaking into a turn costs a switch there and one back.
                let in_turns = self.governor.takes_turns();
                let order_ns =
                    discount * (solo_ns + if in_turns { self.governor.rounds.break_in_ns } else { 0.0 });
                let is_favoured = tenant.guard.stated_ns.is_some() && !tenant.is_bulk();
                let share = tenant.share * if is_favoured { TARGET_MARGIN } else { 1.0 };
                let earned_ns = (order_ns / share).min(1e15) as u64;
                tenant.express_clock = tenant.express_clock.max(now) + earned_ns;
                self.express_clock = self.express_clock.max(now) + (load_ns / EXPRESS_PART) as u64;
                if let Some(turn) = &mut self.turn {
                    turn.others_ns += device_ns;
                    turn.used_ns += device_ns.min(solo_ns);
                }
                // The others stop once they have put about its target's worth of work in behind it.
                let target_ns = tenant.guard.target_ns() * tenant.share / self.limits.hungry_share;
                let gate_ns = if tenant.content { target_ns } else { solo_ns * tenant.leeway };
                Charge {
                    order_ns,
                    gate_ns,
                    leeway: if tenant.content { 0.0 } else { tenant.leeway.max(1.0) },
                }
            }
            Lane::Probe if !self.governor.takes_turns() => return,
            Lane::Slice | Lane::Probe => {
                self.pacer.charge(now, load_ns);
                Charge::in_turn(solo_ns * discount)
            }
        };
        self.tree.charge(tenant.node, charge);
    }

    /// Ends a command. Its timing counts only if it `succeeded`.
    #[inline]
    pub(super) fn land(&mut self, now: u64, Ticket(ticket): Ticket, succeeded: bool) {
        let (slot, generation) = (ticket as u32 as usize, (ticket >> 32) as u32);
        let is_current = |flight: &&mut Flight| flight.generation == generation && generation % 2 == 1;
        let Some(stored) = self.flights.get_mut(slot).filter(is_current) else { return };
        stored.generation = generation.wrapping_add(1);
        let flight = *stored;
        self.free_flights.push(slot);
        self.in_flight -= 1;
        self.in_flight_ns -= flight.device_ns;
        self.last_event = now;
        if self.in_flight == 0 {
            self.in_flight_ns = 0.0;
            self.costs.on_idle(now);
        }
        let latency_ns = now.saturating_sub(flight.dispatched);
        if succeeded {
            self.costs.on_complete(now, flight.class, latency_ns, flight.ahead);
        }
        self.turn.iter_mut().for_each(|turn| turn.note_end(now, flight.number, flight.dispatched));
        let Some(group) = flight.tenant.map(|group| group as usize) else { return };
        let (tenant, taken) = (&mut self.tenants[group], &flight.taken);
        let side = taken.op.side() as usize;
        tenant.in_flight -= 1;
        tenant.outstanding -= taken.ended as usize;
        tenant.sides_in_flight[side] -= 1;
        tenant.usage.solo_ns += flight.solo_ns;
        tenant.usage.device_ns += self.costs.device_ns(flight.class);
        tenant.usage.bytes[side] += taken.bytes();
        tenant.usage.requests[side] += u64::from(taken.started);
        tenant.last_event = now;
        if succeeded && taken.ended > 0 && (flight.lane == Lane::Express || tenant.guard.stated_ns.is_some())
        {
            self.time_reply(now, group, &flight);
        }
        if let Some(turn) = self.turn.as_mut().filter(|turn| turn.tenant == group) {
            turn.spoiled |= !succeeded;
            turn.note_order(now, flight.number);
            if matches!(flight.lane, Lane::Slice | Lane::Probe) && turn.stage != Stage::Opening {
                self.measure(now, taken, flight.solo_ns);
            }
        }
        if self.tenants[group].is_idle() {
            self.await_next(now, group, flight.lane);
        }
    }

    /// Keeps the gate for a tenant that is expected back. Its pause is progress too, so the gate opens by it.
    #[inline]
    fn await_next(&mut self, now: u64, group: usize, lane: Lane) {
        let stake_ns = match (lane, &self.turn) {
            (Lane::Slice | Lane::Probe, Some(turn)) => {
                self.governor.rounds.seek_ns.max(self.governor.rounds.break_in_ns / 2.0) + turn.patience_ns()
            }
            _ => 0.0,
        };
        let tenant = &mut self.tenants[group];
        let pause_ns = tenant.on_idle(now, stake_ns);
        if matches!(lane, Lane::Order | Lane::Express) {
            let gate_ns = pause_ns * tenant.leeway;
            self.tree.charge(tenant.node, Charge { order_ns: 0.0, gate_ns, leeway: f64::from(u16::MAX) });
        }
        self.sync(now, group);
    }

    /// Holds a request's latency against the targets over it.
    fn time_reply(&mut self, now: u64, group: usize, flight: &Flight) {
        let (tenant, taken) = (&mut self.tenants[group], &flight.taken);
        let probing = self.turn.as_ref().is_some_and(|turn| turn.is_probe());
        if flight.lane == Lane::Express && !probing && taken.arrived >= self.disturbed_until {
            tenant.guard.on_reply(now, taken.op, taken.arrived, self.costs.unloaded_ns(flight.class));
        }
        for node in self.tree.path(tenant.node) {
            let standing = &mut self.shares.standings[node];
            if let (Some(target), Some(record)) = (standing.settings.latency, &mut standing.record) {
                record.add(now, taken.ended.into(), now.saturating_sub(taken.arrived) > nanos(target));
            }
        }
    }
}
