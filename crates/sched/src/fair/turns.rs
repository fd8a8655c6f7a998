//! Giving the disk to one tenant: to measure its solo speed, or because mixing is slower.

use super::Fair;
use super::flow::Lane;
use crate::queue::Taken;
use crate::tenant::HUNG_NS;
use crate::time::{MILLISECOND, SECOND};
use crate::turn::{Purpose, Stage, Turn};
use crate::{Op, Ticket};

/// How long a probe runs on a slow disk, and the same once a floor or a latency target would suffer.
const PROBE_NS: u64 = 120 * MILLISECOND;
const GUARDED_PROBE_NS: u64 = 30 * MILLISECOND;
/// A profile is measured again after this many times the probe's length: soon at first, then rarely.
const EARLY_PROBE_SPACING: u64 = 4;
const PROBE_SPACING: u64 = 80;
const EARLY_SAMPLES: u32 = 2;
/// Only this many of a tenant's requests are sorted at once.
const MOST_SORTED: usize = 256;
/// Samples of writes wait no longer for a read to show what they left in the disk's cache.
const UNSETTLED_NS: f64 = 3.0 * SECOND as f64;
/// A tenant on its floor has this many turns in a round, so that the floor holds over shorter times.
const FLOOR_TURNS: f64 = 4.0;

impl Fair {
    pub(super) fn next_in_turn(&mut self, now: u64) -> Option<(Ticket, Op)> {
        loop {
            let Some(turn) = &mut self.turn else {
                if !self.governor.takes_turns() {
                    return self.next_in_order(now);
                }
                let group = self.pick(now)?;
                self.turn = Some(Turn::new(now, group, self.slice(group)));
                continue;
            };
            let (group, tenant) = (turn.tenant, &mut self.tenants[turn.tenant]);
            let hung = now >= turn.since.max(self.last_event) + HUNG_NS;
            match turn.stage {
                Stage::Opening if self.in_flight > 0 && turn.is_probe() && now < turn.since + HUNG_NS => {
                    return None;
                }
                Stage::Opening => {
                    let fitting = match turn.purpose {
                        Purpose::Slice { solo_ns } => (solo_ns / tenant.command_ns.max(1.0)) as usize,
                        Purpose::Probe { .. } => MOST_SORTED,
                    };
                    tenant.queue.sort(fitting.saturating_add(1).min(MOST_SORTED));
                    turn.enter(now, Stage::Running);
                }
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

    fn slice(&self, group: usize) -> Purpose {
        let tenant = &self.tenants[group];
        let part = if tenant.leeway < 1.0 {
            (tenant.share / tenant.leeway).min(1.0) / FLOOR_TURNS
        } else {
            tenant.share
        };
        let part = (part / self.limits.hungry_share).min(1.0);
        Purpose::Slice { solo_ns: self.governor.round_ns(self.listed.len()) * part }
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
            self.turn = Some(Turn::new(now, group, slice));
            return self.dispatch_in_turn(now, group, lane);
        }
        if tenant.queue.len() == 0 {
            self.wake = self.wake.min(tenant.awaited_until.max(now + 1));
            return if tenant.holds(now) { Step::Wait } else { Step::End };
        }
        if lane == Lane::Slice && self.limits.guarded && !self.has_room(now) {
            self.turn.iter_mut().for_each(|turn| turn.spoiled |= self.in_flight == 0);
            return Step::Wait;
        }
        self.dispatch_in_turn(now, group, lane)
    }

    fn dispatch_in_turn(&mut self, now: u64, group: usize, lane: Lane) -> Step {
        let dispatch = self.dispatch(now, group, lane);
        let (tenant, Some(turn)) = (&self.tenants[group], &mut self.turn) else { return Step::End };
        match dispatch {
            Some(dispatch) => {
                turn.spent_ns += tenant.command_ns.max(1.0);
                turn.wrote |= dispatch.1 != Op::Read;
                Step::Go(dispatch)
            }
            None => Step::End,
        }
    }

    /// Notes the end of a command that belongs to the turn.
    pub(super) fn measure(&mut self, now: u64, taken: &Taken, latency_ns: f64, unloaded_ns: f64) {
        let Some(turn) = &mut self.turn else { return };
        if !turn.on_complete(now, self.tenants[turn.tenant].idle_ns, taken.units, taken.ended) {
            return;
        }
        self.costs.restart(now);
        let after_writes = self.profiles.unsettled_ns() > 0.0;
        if taken.op == Op::Read && after_writes {
            // The read waited for what the writers had left in the cache. A last write's worth of that
            // balances the first write, which their samples left out.
            let write_ns = self.listed.iter().map(|&group| &self.tenants[group]);
            let write_ns =
                write_ns.filter(|tenant| tenant.observer.shape.is_some_and(|shape| shape.writes > 0.5));
            let write_ns = write_ns.map(|tenant| tenant.command_ns).fold(0.0, f64::max);
            self.profiles.settle((latency_ns - unloaded_ns - write_ns).max(0.0));
        } else {
            self.governor.on_switch(latency_ns);
        }
    }

    fn end_turn(&mut self, now: u64) {
        let Some(turn) = self.turn.take() else { return };
        let tenant = &mut self.tenants[turn.tenant];
        if let (Some(profile), Some(sample)) = (tenant.profile, turn.sample()) {
            self.profiles.record(profile, sample);
        }
        if turn.wrote {
            self.costs.restart(now);
        } else {
            self.costs.learn(now);
        }
        if let Some(profile) = tenant.profile.map(|profile| &mut self.profiles.all[profile]) {
            let length_ns = now - turn.opened;
            let early = profile.samples + 1 < EARLY_SAMPLES;
            let spacing = if early && turn.sample().is_some() { EARLY_PROBE_SPACING } else { PROBE_SPACING };
            profile.due = now + length_ns.min(PROBE_NS) * spacing;
            if turn.is_probe() {
                let is_routine = profile.samples >= EARLY_SAMPLES;
                self.next_probe = now + length_ns * if is_routine { PROBE_SPACING / 4 } else { 1 };
                self.disturbed_until = now + length_ns / 2;
                if is_routine {
                    tenant.owes_ns = (tenant.owes_ns + turn.spent_ns).min(PROBE_NS as f64);
                }
            }
        }
        self.sync(now, turn.tenant);
        let in_turns = self.governor.takes_turns();
        if let Purpose::Probe { longest_ns } = turn.purpose
            && turn.wrote
            && let Some(reader) = self.waiting_reader()
        {
            self.turn = Some(Turn::new(now, reader, Purpose::Probe { longest_ns }));
        } else if !turn.wrote || !in_turns || self.profiles.unsettled_ns() > UNSETTLED_NS {
            self.profiles.settle(0.0);
        }
    }

    /// A tenant that only reads, whose next request can show what writes have left in the disk.
    fn waiting_reader(&self) -> Option<usize> {
        self.listed.iter().copied().find(|&group| {
            let tenant = &self.tenants[group];
            let only_reads = tenant.observer.shape.is_some_and(|shape| shape.writes == 0.0);
            only_reads && tenant.hungry && tenant.queue.waits() == [true, false]
        })
    }

    /// Starts a probe of the hungry tenant whose profile has been due the longest. `guarded` says that a
    /// floor or a latency target is at stake.
    pub(super) fn probe_if_due(&mut self, now: u64, guarded: bool) {
        let due = |&group: &usize| {
            let tenant = &self.tenants[group];
            let profile = &self.profiles.all[tenant.profile.filter(|_| tenant.hungry)?];
            let is_new = profile.samples < EARLY_SAMPLES;
            let due = profile.due + if guarded && !is_new { 10 * SECOND } else { 0 };
            // Of those with one profile, the tenant that would owe the least for it.
            let burden = ((tenant.owes_ns + MILLISECOND as f64) / tenant.share) as u64;
            (due <= now && (now >= self.next_probe || is_new && now >= self.disturbed_until)).then_some((
                profile.samples.min(EARLY_SAMPLES),
                due,
                burden,
                group,
            ))
        };
        if let Some((samples, .., group)) = self.listed.iter().filter_map(due).min() {
            let longest_ns = if guarded && samples > 0 { GUARDED_PROBE_NS } else { PROBE_NS };
            self.turn = Some(Turn::new(now, group, Purpose::Probe { longest_ns }));
        }
    }
}

enum Step {
    Go((Ticket, Op)),
    Wait,
    End,
}
