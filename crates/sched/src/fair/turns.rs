//! Giving the disk to one tenant: to measure its solo speed, or because mixing is slower.

use super::Fair;
use super::flow::Lane;
use super::probes::Backlog;
use crate::Op;
use crate::Ticket;
use crate::rounds::{Switching, Tally};
use crate::tenant::{HUNG_NS, Tenant};
use crate::time::MILLISECOND;
use crate::tree::Charge;
use crate::turn::{Purpose, Stage, Turn, reveals};

/// Only this many of a tenant's requests are sorted at once.
const MOST_SORTED: usize = 256;
/// A disk seeks if a request takes this long, and serves one at a time if a deep queue needs this part of
/// the unloaded latency for each.
const SEEK_NS: f64 = MILLISECOND as f64;
const SERIAL: f64 = 0.45;
/// Large requests gain nothing from a queue longer than this, and it would only make the turn overrun.
const LARGE_UNITS: f64 = 200_000.0;
const LARGE_WINDOW_UNITS: f64 = 4e6;
const LARGE_COMMANDS: u32 = 4;
const LARGE_WINDOW_NS: f64 = 30.0 * MILLISECOND as f64;
/// Unless they are scattered: then a disk gains from having a choice, and from spreading them over its lanes.
const SCATTERED_WINDOWS: f64 = 4.0;
/// At most this many times a pause is taken for the way to the client and back.
const WAY_PER_PAUSE: f64 = 1.4;
/// What the last turn left in the disk's cache is not held against mixing for this long.
const SETTLING_NS: u64 = 60 * MILLISECOND;
/// With more tenants than this, turns are too short for their order to matter.
const MOST_RIVALS: usize = 64;
/// A tenant on its floor has this many turns in a round, so that the floor holds over shorter times.
const FLOOR_TURNS: f64 = 4.0;
/// Each other tenant's turn and the floor's turn after it then keep to this beat, so that every second holds
/// equally many. On a disk that seeks, the other's turn lasts this many seeks instead.
const FLOOR_BEAT_NS: u64 = 200 * MILLISECOND;
const SEEKS_PER_TURN: f64 = 40.0;

impl Fair {
    pub(super) fn next_in_turn(&mut self, now: u64) -> Option<(Ticket, Op)> {
        loop {
            let Some(turn) = &mut self.turn else {
                if !self.governor.takes_turns() {
                    return self.next_in_order(now);
                }
                let group = self.pick(now)?;
                let group = self.longest_waiting(now, group);
                let is_new_round =
                    self.governor.rounds.began.is_none_or(|began| self.tenants[group].last_turn > began);
                // Within a round, mixing would cost some of them their turns.
                if (is_new_round || self.limits.floored)
                    && self.governor.is_spell_over(now, self.profiles.changed)
                {
                    self.resume_mixing(now);
                    continue;
                }
                if is_new_round {
                    let switching = switching(&self.listed, &self.tenants);
                    self.governor.rounds.begin_round(now, self.limits.floored, switching);
                }
                self.start_slice(now, group, self.slice_ns(now, group));
                continue;
            };
            let (group, tenant) = (turn.tenant, &mut self.tenants[turn.tenant]);
            let hung = now >= turn.since.max(turn.last_end) + HUNG_NS;
            match turn.stage {
                Stage::Opening => {
                    // A disk that reorders could pass over earlier commands for as long as the turn lasts.
                    let awaited_from = turn.awaited_from();
                    let count = || {
                        self.flights.iter().filter(|flight| flight.is_out_since(awaited_from)).count() as u32
                    };
                    let count = || if self.in_flight == 0 { 0 } else { count() };
                    let (_, earlier) = *turn.earlier.get_or_insert_with(|| (self.dispatches, count()));
                    if earlier > 0 && !hung {
                        return None;
                    }
                    self.open_turn(now, group);
                }
                Stage::Running => match self.run_turn(now, group) {
                    Step::Go(dispatch) => return Some(dispatch),
                    Step::Wait if !hung => return None,
                    Step::Wait | Step::End => {
                        self.turn.iter_mut().for_each(|turn| turn.enter(now, Stage::Closing))
                    }
                },
                Stage::Closing if tenant.in_flight > 0 && !hung => return None,
                Stage::Closing => self.end_turn(now),
            }
        }
    }

    pub(super) fn resume_mixing(&mut self, now: u64) {
        self.governor.end_spell();
        if !matches!(self.backlog, Backlog::Clear) {
            self.profiles.discard();
        }
        // All begin level. Mixing would otherwise be judged on a few laggards, while the rest waited.
        (self.disturbed_until, self.tree.round_ns) = (now + SETTLING_NS, 0);
        for &group in &self.listed {
            self.tree.forgive(now, self.tenants[group].node);
        }
    }

    /// Of the tenants that are about as far behind as `first`, the one whose last turn was longest ago.
    /// They then keep their order from round to round, and each one's turns are evenly spaced.
    fn longest_waiting(&self, now: u64, first: usize) -> usize {
        // A floor has just lost by mixing.
        let is_on_floor = |&group: &usize| self.tenants[group].leeway < 1.0 && !self.tenants[group].is_idle();
        if self.governor.rounds.began.is_none()
            && let Some(group) = self.listed.iter().copied().find(is_on_floor)
        {
            return group;
        }
        let lead_ns = |group: usize| self.tree.lead_ns(self.tenants[group].node);
        let latest_ns = lead_ns(first) + (self.governor.rounds.length_ns() / 3.0) as i64;
        let is_rival = |&group: &usize| {
            let tenant = &self.tenants[group];
            tenant.last_turn < self.tenants[first].last_turn
                && tenant.queue.len() > 0
                && lead_ns(group) <= latest_ns
                && self.tree.allowance(now, tenant.node).is_none_or(|bytes| !bytes.contains(&0))
        };
        let rivals = self.listed.iter().copied().take(MOST_RIVALS).filter(is_rival);
        rivals.min_by_key(|&group| self.tenants[group].last_turn).unwrap_or(first)
    }

    fn open_turn(&mut self, now: u64, group: usize) {
        let (in_order, is_known) = (self.seeks_in_order(group), self.is_backlog_known(now));
        let (tenant, Some(turn)) = (&mut self.tenants[group], &mut self.turn) else { return };
        let fitting = match turn.purpose {
            Purpose::Slice { solo_ns } => (solo_ns / tenant.command_ns.max(1.0)) as usize,
            Purpose::Probe { .. } => MOST_SORTED,
            Purpose::Hop | Purpose::Witness => 0,
        };
        tenant.queue.sort(fitting.saturating_add(1).min(MOST_SORTED));
        let shape = tenant.observer.shape.unwrap_or_default();
        turn.is_measured = tenant.ns_per_unit.is_some();
        turn.late_ns = tenant.profile.map_or(0.0, |profile| self.profiles.all[profile].late_ns);
        turn.pauses_are_work = tenant.pauses_are_work();
        (turn.hides_work, turn.began_clear) = (shape.hides_work(), is_known);
        if self.costs.is_shadowed(now) && !turn.hides_work {
            turn.warm_up(shape.depth, tenant.ns_per_unit.is_some() && tenant.request_ns() < SEEK_NS / 2.0);
        }
        turn.drains_slowly = shape.is_deep() && shape.is_random() && !in_order;
        turn.enter(now, Stage::Running);
    }

    /// By the order alone, a tenant on its floor would wait for all the others in a row. So it has its
    /// part of each turn of theirs straight after it.
    fn turn_for_floor(&self, now: u64, ended: &Turn) -> Option<Turn> {
        let is_on_floor = |group: usize| self.tenants[group].leeway < 1.0;
        if ended.is_probe() || is_on_floor(ended.tenant) || !self.limits.floored {
            return None;
        }
        let waiting = self
            .listed
            .iter()
            .copied()
            .filter(|&group| is_on_floor(group) && self.tenants[group].queue.len() > 0);
        let (lead_ns, group) =
            waiting.map(|group| (self.tree.lead_ns(self.tenants[group].node), group)).min()?;
        let tenant = &self.tenants[group];
        let ratio = tenant.share / tenant.leeway / (self.limits.hungry_share - tenant.share).max(1e-6);
        // Its turns shrink while it is far ahead in the order. Missing one would cost it its floor for a second.
        let round_ns = self.governor.rounds.length_ns();
        let part = (2.0 - lead_ns as f64 / round_ns).min(1.0);
        let solo_ns = (ended.spent_ns * ratio * part).min(round_ns);
        (part > 0.0).then(|| Turn::new(now, group, Purpose::Slice { solo_ns }))
    }

    fn slice_ns(&self, now: u64, group: usize) -> f64 {
        let tenant = &self.tenants[group];
        let part = if tenant.leeway < 1.0 {
            (tenant.share / tenant.leeway).min(1.0) / FLOOR_TURNS
        } else {
            tenant.share
        };
        let solo_ns = self.governor.rounds.solo_ns * (part / self.limits.hungry_share).min(1.0);
        let until_beat_ns = FLOOR_BEAT_NS / 2 + FLOOR_BEAT_NS - (now + FLOOR_BEAT_NS / 2) % FLOOR_BEAT_NS;
        let seeking_ns = SEEKS_PER_TURN * self.governor.rounds.seek_ns;
        let longest_ns = if seeking_ns > FLOOR_BEAT_NS as f64 / 2.0 {
            seeking_ns
        } else {
            until_beat_ns as f64 * (0.9 - self.limits.floors_need).max(0.1)
        };
        let solo_ns = if self.limits.floored { solo_ns.min(longest_ns) } else { solo_ns };
        // A client that came back too late for the rest of its last turn has it now. A floor has its own feedback.
        let longest_ns = if self.limits.floored { solo_ns } else { 2.0 * solo_ns };
        (solo_ns - tenant.overran_ns).clamp(solo_ns / 2.0, longest_ns)
    }

    fn run_turn(&mut self, now: u64, group: usize) -> Step {
        let (tenant, solo_ns) = (&self.tenants[group], self.slice_ns(now, group));
        let Some(turn) = &mut self.turn else { return Step::End };
        let lane = if turn.is_probe() { Lane::Probe } else { Lane::Slice };
        if lane == Lane::Slice && !self.governor.takes_turns() {
            return Step::End;
        }
        if turn.spent_ns > 0.0 && turn.is_spent(now, tenant.observer.depth()) {
            if lane == Lane::Probe || self.queued > tenant.queue.len() || self.in_flight > tenant.in_flight {
                return Step::End;
            }
            // Nobody else waits, so there is no need to empty the disk.
            (turn.purpose, turn.spent_ns, turn.used_ns) = (Purpose::Slice { solo_ns }, 0.0, 0.0);
            (turn.since, turn.opened) = (now, now);
            self.governor.rounds.add(Tally { is_disturbed: true, ..Tally::default() });
        }
        if turn.purpose == Purpose::Witness && tenant.in_flight > 0 {
            return Step::Wait;
        }
        if tenant.queue.len() == 0 {
            self.wake = self.wake.min(tenant.awaited_until.max(now + 1));
            return if tenant.holds(now) { Step::Wait } else { Step::End };
        }
        if lane == Lane::Slice && self.seeks_in_order(group) && !self.gather(group) {
            return Step::Wait;
        }
        let tenant = &self.tenants[group];
        let units = tenant.observer.shape.map_or(0.0, |shape| shape.units);
        let (is_large, commands) = (units >= LARGE_UNITS, f64::from(tenant.in_flight));
        let is_scattered =
            tenant.observer.shape.is_some_and(|shape| shape.is_random()) && !self.limits.guarded;
        let windows = if is_scattered { SCATTERED_WINDOWS } else { 1.0 };
        let is_full = match tenant.ns_per_unit {
            Some(_) => commands * tenant.command_ns >= windows * LARGE_WINDOW_NS,
            None => commands * units >= windows * LARGE_WINDOW_UNITS,
        };
        if is_large && tenant.in_flight >= LARGE_COMMANDS && is_full {
            return Step::Wait;
        }
        // A light tenant with no target may not cost small requests the deep queue that they need.
        if lane == Lane::Slice
            && (self.limits.stated || self.limits.guarded && is_large)
            && !self.has_room(now)
        {
            if let Some(turn) = self.turn.as_mut().filter(|_| self.in_flight == 0) {
                (turn.spoiled, turn.was_paced) = (true, true);
            }
            return Step::Wait;
        }
        self.dispatch_in_turn(now, group, lane)
    }

    /// Whether to let requests gather, so as to sort them. That pays where they jump about, are slow, and
    /// gain nothing from a deep queue in the disk: on one that seeks and does not sort for itself.
    fn seeks_in_order(&self, group: usize) -> bool {
        let tenant = &self.tenants[group];
        let serial_ns = (SERIAL * self.costs.random_latency_ns()).max(SEEK_NS);
        let probed = tenant.profile.and_then(|profile| self.profiles.all[profile].in_order_ns_per_unit);
        tenant.observer.shape.zip(probed).is_some_and(|(shape, ns_per_unit)| {
            shape.is_random() && shape.is_deep() && ns_per_unit * shape.units >= serial_ns
        })
    }

    /// Sorts a new batch once the last has nearly left the disk. Returns whether there is one to send.
    fn gather(&mut self, group: usize) -> bool {
        let tenant = &mut self.tenants[group];
        if !tenant.queue.has_sorted() && tenant.in_flight <= 2 {
            tenant.queue.sort(MOST_SORTED);
        }
        tenant.queue.has_sorted()
    }

    fn dispatch_in_turn(&mut self, now: u64, group: usize, lane: Lane) -> Step {
        let dispatch = self.dispatch(now, group, lane);
        let (tenant, Some(turn)) = (&self.tenants[group], &mut self.turn) else { return Step::End };
        match dispatch {
            Some(dispatch) => {
                turn.spent_ns += tenant.command_ns.max(1.0);
                turn.commands += 1;
                turn.has_asked |= reveals(dispatch.1);
                Step::Go(dispatch)
            }
            None => Step::End,
        }
    }

    /// Charges the tenant of a turn for a pause that it has just ended.
    pub(super) fn charge_pause(&mut self, now: u64, group: usize) {
        let is_running = |turn: &&mut Turn| turn.tenant == group && turn.stage == Stage::Running;
        let (tenant, Some(turn)) = (&self.tenants[group], self.turn.as_mut().filter(is_running)) else {
            return;
        };
        if self.governor.takes_turns() && !tenant.pauses_are_work() {
            let paused_ns = now.saturating_sub(tenant.last_event.max(turn.since)) as f64;
            // The way also shows in the time of its commands, so more than the pause may be let off.
            let own_ns = paused_ns - tenant.overhead_ns().min(WAY_PER_PAUSE * paused_ns);
            turn.spent_ns += own_ns;
            turn.used_ns += paused_ns - own_ns;
            let (node, charge_ns) = (tenant.node, own_ns * tenant.leeway.min(1.0));
            if charge_ns < 0.0 {
                self.tree.refund(now, node, -charge_ns);
            } else {
                self.tree.charge(node, Charge::in_turn(charge_ns));
            }
        }
    }

    fn end_turn(&mut self, now: u64) {
        let Some(turn) = self.turn.take() else { return };
        self.learn_from(now, &turn);
        self.sync(now, turn.tenant);
        if self.governor.takes_turns() {
            self.count_turn(now, &turn);
        }
        self.follow_agenda(now);
        if self.governor.takes_turns() && self.turn.is_none() {
            self.turn = self.turn_for_floor(now, &turn);
        }
    }

    /// Carries over what a turn overran, and adds it to the round.
    fn count_turn(&mut self, now: u64, turn: &Turn) {
        let tenant = &mut self.tenants[turn.tenant];
        self.governor.rounds.add(Tally {
            spent_ns: turn.spent_ns,
            used_ns: turn.used_ns,
            turns: 1,
            break_ins: turn.break_ins,
            is_disturbed: turn.is_probe() || turn.was_paced,
        });
        let (Purpose::Slice { solo_ns } | Purpose::Probe { solo_ns, .. }) = turn.purpose else { return };
        (tenant.overran_ns, tenant.last_turn) = (turn.spent_ns - solo_ns, now);
        if turn.is_probe() {
            // It would wait for seconds to make up for the rest of a probe, so that is not charged.
            let overran_ns = tenant.overran_ns.max(0.0);
            tenant.overran_ns -= overran_ns;
            self.tree.refund(now, tenant.node, overran_ns * tenant.leeway.min(1.0));
        }
    }
}

/// What the hungry tenants' loads say of the cost of a round's switches.
pub(super) fn switching(listed: &[usize], tenants: &[Tenant]) -> Switching {
    let hungry = listed.iter().map(|&group| &tenants[group]).filter(|tenant| tenant.hungry);
    let random_ns = |tenant: &Tenant| {
        let shape = tenant
            .observer
            .shape
            .filter(|shape| shape.is_random() && shape.depth < 1.5 && shape.writes == 0.0);
        Some(shape?.units * tenant.ns_per_unit?)
    };
    hungry.fold(Switching::default(), |all, tenant| Switching {
        tenants: all.tenants + 1.0,
        request_ns: all.request_ns.max(tenant.request_ns()),
        random_ns: all.random_ns.into_iter().chain(random_ns(tenant)).reduce(f64::min),
        has_delicate: all.has_delicate
            || tenant.observer.shape.is_none_or(|shape| shape.writes > 0.0 || !shape.is_deep()),
        has_heavy: all.has_heavy
            || tenant.is_bulk()
            || tenant.observer.shape.is_some_and(|shape| shape.writes > 0.0),
        queues_ns: all.queues_ns + tenant.request_ns() * tenant.observer.depth(),
    })
}

enum Step {
    Go((Ticket, Op)),
    Wait,
    End,
}
