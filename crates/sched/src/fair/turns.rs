//! Giving the disk to one tenant: to measure its solo speed, or because mixing is slower.

use super::Fair;
use super::flow::Lane;
use crate::profiles::Sample;
use crate::queue::Taken;
use crate::tenant::HUNG_NS;
use crate::time::{MILLISECOND, SECOND};
use crate::turn::{Purpose, Stage, Turn};
use crate::{Op, Ticket};

/// How long a probe runs on a slow disk, and the same once a floor or a latency target would suffer.
const PROBE_NS: u64 = 120 * MILLISECOND;
const GUARDED_PROBE_NS: u64 = 50 * MILLISECOND;
/// Then routine probes are also put off by this, since feedback keeps those promises without them.
const GUARDED_DELAY_NS: u64 = 30 * SECOND;
/// A probe that failed is tried again after this many times its length, which counts as at least this.
const RETRY_SPACING: u64 = 20;
const LEAST_LENGTH_NS: u64 = 10 * MILLISECOND;
/// A profile's first samples are taken without delay, and with nobody breaking in.
const EARLY_SAMPLES: u32 = 2;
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
/// Samples of writes wait no longer for a read to show what they left in the disk's cache.
const UNSETTLED_NS: f64 = 3.0 * SECOND as f64;
/// A tenant on its floor has this many turns in a round, so that the floor holds over shorter times.
const FLOOR_TURNS: f64 = 4.0;

/// One read, to show what a writer has left in the disk.
const WITNESS: Purpose = Purpose::Probe { longest_ns: 0, exclusive: true };

impl Fair {
    pub(super) fn next_in_turn(&mut self, now: u64) -> Option<(Ticket, Op)> {
        loop {
            let Some(turn) = &mut self.turn else {
                if !self.governor.takes_turns() {
                    return self.next_in_order(now);
                }
                let group = self.pick(now)?;
                self.turn =
                    Some(self.due_probe(now).unwrap_or_else(|| Turn::new(now, group, self.slice(group))));
                continue;
            };
            let (group, tenant) = (turn.tenant, &mut self.tenants[turn.tenant]);
            let hung = now >= turn.since.max(self.last_event) + HUNG_NS;
            match turn.stage {
                Stage::Opening if self.in_flight > 0 && turn.is_probe() && now < turn.since + HUNG_NS => {
                    return None;
                }
                Stage::Opening => self.open_turn(now, group),

                Stage::Running => match self.run_turn(now, group) {
                    Step::Go(dispatch) => return Some(dispatch),
                    Step::Wait => return None,
                    Step::End => self.turn.iter_mut().for_each(|turn| turn.enter(now, Stage::Closing)),
                },
                Stage::Closing if tenant.in_flight > 0 && !hung => return None,
                Stage::Closing => self.end_turn(now),
            }
        }
    }

    fn open_turn(&mut self, now: u64, group: usize) {
        let in_order = self.seeks_in_order(group);
        let (tenant, Some(turn)) = (&mut self.tenants[group], &mut self.turn) else { return };
        let fitting = match turn.purpose {
            Purpose::Slice { solo_ns } => (solo_ns / tenant.command_ns.max(1.0)) as usize,
            Purpose::Probe { .. } => MOST_SORTED,
        };
        tenant.queue.sort(fitting.saturating_add(1).min(MOST_SORTED));
        let shape = tenant.observer.shape.unwrap_or_default();
        turn.pauses_are_work = tenant.pauses_are_work();
        turn.hides_work = shape.hides_work();
        turn.follows_writes = self.costs.is_shadowed(now) && !turn.hides_work;
        turn.drains_slowly = shape.is_deep() && !in_order;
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
        let solo_ns = (ended.spent_ns * ratio).min(self.limits.round_ns);
        (lead_ns as f64 <= 2.0 * self.limits.round_ns)
            .then(|| Turn::new(now, group, Purpose::Slice { solo_ns }))
    }

    fn slice(&self, group: usize) -> Purpose {
        let tenant = &self.tenants[group];
        let part = if tenant.leeway < 1.0 {
            (tenant.share / tenant.leeway).min(1.0) / FLOOR_TURNS
        } else {
            tenant.share
        };
        let part = (part / self.limits.hungry_share).min(1.0);
        Purpose::Slice { solo_ns: self.limits.round_ns * part }
    }

    fn run_turn(&mut self, now: u64, group: usize) -> Step {
        let (tenant, slice) = (&self.tenants[group], self.slice(group));
        let Some(turn) = &mut self.turn else { return Step::End };
        let lane = if turn.is_probe() { Lane::Probe } else { Lane::Slice };
        if lane == Lane::Slice && !self.governor.takes_turns() {
            return Step::End;
        }
        if turn.spent_ns > 0.0 && turn.is_spent(now, tenant.observer.depth()) {
            if lane == Lane::Probe || self.queued > tenant.queue.len() {
                return Step::End;
            }
            // Nobody else waits, so there is no need to empty the disk.
            (turn.purpose, turn.spent_ns, turn.since) = (slice, 0.0, now);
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
        let is_full = match tenant.ns_per_unit {
            Some(_) => commands * tenant.command_ns >= LARGE_WINDOW_NS,
            None => commands * units >= LARGE_WINDOW_UNITS,
        };
        if is_large && tenant.in_flight >= LARGE_COMMANDS && is_full {
            return Step::Wait;
        }
        // A light tenant with no target may not cost small requests the deep queue that they need.
        if lane == Lane::Slice
            && (self.limits.stated || self.limits.guarded && is_large)
            && !self.has_room(now)
        {
            self.turn.iter_mut().for_each(|turn| turn.spoiled |= self.in_flight == 0);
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

                Step::Go(dispatch)
            }
            None => Step::End,
        }
    }

    /// Notes the end of a command that belongs to the turn.
    pub(super) fn measure(&mut self, now: u64, taken: &Taken, latency_ns: f64, unloaded_ns: f64) {
        let Some(turn) = &mut self.turn else { return };
        let tenant = &self.tenants[turn.tenant];
        // Only a read shows that the earlier turns' work has left the disk.
        let may_start = taken.op == Op::Read
            || tenant.observer.shape.is_none_or(|shape| shape.writes + shape.dataless > 0.8);
        if !turn.on_complete(now, tenant.idle_ns, taken.units, taken.ended, may_start) {
            return;
        }
        self.costs.restart(now);
        let after_writes = self.profiles.unsettled_ns() > 0.0;
        if taken.op == Op::Read && after_writes {
            // The read waited for what the writers had left in the cache. A last write's worth of that
            // balances the first write, which their samples left out.
            let write_ns = self.listed.iter().map(|&group| &self.tenants[group]);
            let write_ns =
                write_ns.filter(|tenant| tenant.observer.shape.is_some_and(|shape| shape.hides_work()));
            let write_ns = write_ns.map(|tenant| tenant.command_ns).fold(0.0, f64::max);
            self.profiles.settle(now, (latency_ns - unloaded_ns.max(tenant.command_ns) - write_ns).max(0.0));
        }
    }

    fn end_turn(&mut self, now: u64) {
        let Some(turn) = self.turn.take() else { return };
        let tenant = &mut self.tenants[turn.tenant];
        if turn.hides_work || turn.others_ns > 0.0 {
            self.costs.restart(now);
        } else {
            self.costs.learn(now, tenant.is_bulk());
        }
        if let Some(index) = tenant.profile.filter(|_| turn.purpose != WITNESS) {
            let (profile, length_ns) = (&mut self.profiles.all[index], now.saturating_sub(turn.opened));
            let is_routine = profile.samples >= EARLY_SAMPLES;
            profile.length_ns = length_ns.clamp(LEAST_LENGTH_NS, PROBE_NS);
            if turn.is_probe() {
                profile.due = now + profile.length_ns * RETRY_SPACING;
                self.next_probe = now + length_ns * profile.spacing().min(RETRY_SPACING);
                self.disturbed_until = now + length_ns / if turn.hides_work { 2 } else { 4 };
                if is_routine && !self.governor.takes_turns() {
                    tenant.owes_ns = (tenant.owes_ns + turn.spent_ns).min(PROBE_NS as f64);
                }
            }
            // Those who broke in may have cost far more than they seemed to, as seeks do.
            let is_clean = |sample: &Sample| {
                turn.others_ns == 0.0
                    || profile.ns_per_unit.is_some_and(|ns| sample.busy_ns < 1.1 * ns * sample.units)
            };
            if let Some(sample) = turn.sample().filter(is_clean) {
                if turn.is_probe() {
                    profile.in_order_ns_per_unit = turn.was_in_order().then(|| sample.busy_ns / sample.units);
                }
                let solo_ns = profile.ns_per_unit.map_or(sample.busy_ns, |ns| ns * sample.units);
                tenant.on_pauses_alone(now, turn.paused_ns(), solo_ns);
                self.profiles.record(index, sample);
            }
        }
        self.sync(now, turn.tenant);
        let in_turns = self.governor.takes_turns();

        if turn.is_probe()
            && turn.hides_work
            && let Some(reader) = self.waiting_reader()
        {
            self.turn = Some(Turn::new(now, reader, WITNESS));
        } else if !turn.hides_work || !in_turns || self.profiles.unsettled_ns() > UNSETTLED_NS {
            if turn.hides_work && self.waiting_reader().is_some() {
                self.profiles.discard();
            }
            self.profiles.settle(now, 0.0);
        }
        if in_turns && self.turn.is_none() {
            self.turn = self.turn_for_floor(now, &turn);
        }
    }

    /// A tenant that reads, whose next request can show what writes have left in the disk.
    fn waiting_reader(&self) -> Option<usize> {
        self.listed.iter().copied().find(|&group| {
            let tenant = &self.tenants[group];
            let reads = tenant.observer.shape.is_some_and(|shape| shape.writes < 0.5);
            reads && !tenant.throttled && tenant.queue.waits()[0]
        })
    }

    /// A probe of the hungry tenant whose profile has been due the longest.
    pub(super) fn due_probe(&self, now: u64) -> Option<Turn> {
        let (guarded, in_turns) = (self.limits.guarded || self.limits.floored, self.governor.takes_turns());
        // Turns measure too, unless somebody keeps breaking into them.
        let delay_ns = if guarded {
            GUARDED_DELAY_NS
        } else if in_turns {
            3 * self.limits.round_ns as u64
        } else {
            0
        };
        let due = |&group: &usize| {
            let tenant = &self.tenants[group];
            let profile = &self.profiles.all[tenant.profile.filter(|_| tenant.hungry)?];
            // Probes must not give a small share much more than it is.
            let earning_ns = ((profile.length_ns as f64 / tenant.share) as u64).min(GUARDED_DELAY_NS);
            let is_new = profile.samples < EARLY_SAMPLES;
            let due = profile.due + if is_new { 0 } else { delay_ns.max(earning_ns) };
            let due = if !self.limits.stated && tenant.pauses_are_due(now) { due.min(now) } else { due };
            // Of those with one profile, the tenant that would owe the least for it.
            let burden = ((tenant.owes_ns + MILLISECOND as f64) / tenant.share) as u64;
            (due <= now && (now >= self.next_probe || is_new && now >= self.disturbed_until)).then_some((
                profile.samples.min(EARLY_SAMPLES),
                due,
                burden,
                group,
            ))
        };
        let (samples, .., group) = self.listed.iter().filter_map(due).min()?;
        let longest_ns = if guarded && samples >= EARLY_SAMPLES { GUARDED_PROBE_NS } else { PROBE_NS };
        let exclusive = samples < EARLY_SAMPLES || in_turns;
        Some(Turn::new(now, group, Purpose::Probe { longest_ns, exclusive }))
    }
}

enum Step {
    Go((Ticket, Op)),
    Wait,
    End,
}
