//! Measuring solo speeds: when, and what each turn shows.
//!
//! A disk answers writes before it has stored them, and only a read or a flush shows how much is left. So
//! a writer's probe has five steps: a *witness* clears the way; a *hop* of a few writes and its witness show
//! what a visit to the writer costs; then come the probe itself and its witness.

use super::Fair;
use crate::profiles::{Sample, Witness};
use crate::queue::Taken;
use crate::tenant::Tenant;
use crate::time::{MILLISECOND, SECOND};
use crate::turn::{Purpose, Turn, reveals};

/// How long a probe runs on a slow disk, and the same once a floor or a latency target would suffer.
const PROBE_NS: u64 = 120 * MILLISECOND;
const GUARDED_PROBE_NS: u64 = 50 * MILLISECOND;
/// Then routine probes are also put off by this, since feedback keeps those promises without them.
const GUARDED_DELAY_NS: u64 = 30 * SECOND;
/// A probe that failed is tried again after this many times its length, which counts as at least this.
const RETRY_SPACING: u64 = 20;
const LEAST_LENGTH_NS: u64 = 10 * MILLISECOND;
/// Probes of different profiles are no further apart than this many times their length.
const MOST_SPACING: u64 = 40;
/// New kinds of load are probed at once, but in the long run for no more than this part of the time, after a
/// first allowance of this long.
const URGENT_PART: u64 = 25;
const URGENT_NS: u64 = 3 * SECOND;
/// Samples of writes wait no longer for a witness.
const UNSETTLED_NS: f64 = 3.0 * SECOND as f64;

/// The lowest is probed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Due {
    /// New profiles by their samples, and readers first, since writers need them as witnesses.
    urgency: (u32, bool),
    since: u64,
}

/// What is left of a writer's probe.
#[derive(Clone, Copy, Debug)]
pub(super) struct Agenda {
    pub writer: usize,
    probe: Purpose,
    next: Item,
    retried: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Item {
    Clear,
    Hop,
    WitnessHop,
    Probe,
    WitnessProbe,
}

/// What the last turn may have left in the disk's cache.
#[derive(Clone, Copy, Debug)]
pub(super) enum Backlog {
    Unknown,
    Clear,
    /// A hop of this profile.
    Hop(usize, Sample),
    /// The writes of the turns whose samples are unsettled.
    Turns,
}

impl Fair {
    /// When a tenant's profile is to be measured next, unless it wants too little.
    fn probe_due(&self, now: u64, tenant: &Tenant) -> Option<Due> {
        let profile = &self.profiles.all[tenant.profile.filter(|_| tenant.hungry && !tenant.light)?];
        let is_new = profile.is_new();
        let delay_ns = if is_new {
            0
        } else if self.limits.guarded || self.limits.floored {
            GUARDED_DELAY_NS
        } else {
            // Probes must not give a small share much more than it is.
            let earning_ns = ((profile.length_ns as f64 / tenant.share) as u64).min(GUARDED_DELAY_NS);
            // Turns measure too, unless they are too short or somebody keeps breaking into them.
            let round_ns = if self.governor.takes_turns() { self.governor.rounds.length_ns() } else { 0.0 };
            earning_ns.max(2 * round_ns as u64)
        };
        let due = profile.due + delay_ns;
        let due = if !self.limits.stated && !self.limits.floored && tenant.pauses_are_due(now) {
            due.min(now)
        } else {
            due
        };
        let is_affordable = self.urgent_clock <= now + URGENT_PART * URGENT_NS;
        let earliest = if is_new && is_affordable { self.disturbed_until } else { self.next_probe };
        let urgency = if is_new { (profile.samples, tenant.hides_work()) } else { (u32::MAX, false) };
        (due <= now && now >= earliest).then_some(Due { urgency, since: due })
    }

    /// While tenants mix: a probe of the one whose profile has been due the longest.
    pub(super) fn start_due_probe(&mut self, now: u64) {
        let due = |&group: &usize| {
            let tenant = &self.tenants[group];
            // Of those with one profile, the tenant that would owe the least for it.
            let burden = ((tenant.owes_ns + MILLISECOND as f64) / tenant.share) as u64;
            Some((self.probe_due(now, tenant)?, burden, group))
        };
        if let Some((.., group)) = self.listed.iter().filter_map(due).min() {
            self.backlog = Backlog::Unknown;
            self.start_probe(now, group, 0.0);
        }
    }

    /// While tenants take turns: this one's slice, as a probe if one is due.
    pub(super) fn start_slice(&mut self, now: u64, group: usize, solo_ns: f64) {
        match self.probe_due(now, &self.tenants[group]) {
            Some(_) => self.start_probe(now, group, solo_ns),
            None => self.turn = Some(Turn::new(now, group, Purpose::Slice { solo_ns })),
        }
    }

    fn start_probe(&mut self, now: u64, group: usize, solo_ns: f64) {
        let Some(profile) = self.tenants[group].profile else { return };
        let is_new = self.profiles.all[profile].is_new();
        let is_gentle = (self.limits.guarded || self.limits.floored) && !is_new;
        let longest_ns = if is_gentle { GUARDED_PROBE_NS } else { PROBE_NS };
        let exclusive = is_new || self.governor.takes_turns();
        // A load can look different with the disk to itself, so a probe counts for the profile that asked for it.
        let profile = Some(profile).filter(|_| self.tenants[group].observer.is_settled());
        let probe = Purpose::Probe { profile, longest_ns, exclusive, solo_ns };
        self.probe_began = now;
        if !self.tenants[group].hides_work() {
            self.turn = Some(Turn::new(now, group, probe));
            return;
        }
        let next = if is_gentle { Item::Probe } else { Item::Clear };
        self.agenda = Some(Agenda { writer: group, probe, next, retried: false });
        self.follow_agenda(now);
    }

    fn is_cache_clear(&self, now: u64) -> bool {
        matches!(self.backlog, Backlog::Clear) || !self.costs.is_shadowed(now)
    }

    /// Unless a turn is on, starts the next step of a writer's probe.
    pub(super) fn follow_agenda(&mut self, now: u64) {
        while self.turn.is_none()
            && let Some(agenda) = self.agenda.take()
        {
            let own = |purpose| Turn::new(now, agenda.writer, purpose);
            let can_hop = || self.is_cache_clear(now) && self.witness(now).is_some();
            let (turn, next) = match agenda.next {
                Item::Clear => (self.witness(now).filter(|_| !self.is_cache_clear(now)), Some(Item::Hop)),
                Item::Hop if can_hop() => (Some(own(Purpose::Hop)), Some(Item::WitnessHop)),
                Item::Hop => (None, Some(Item::Probe)),
                Item::WitnessHop => (self.witness(now), Some(Item::Probe)),
                Item::Probe => (Some(own(agenda.probe)), Some(Item::WitnessProbe)),
                Item::WitnessProbe => (self.witness(now), None),
            };
            if turn.is_none() && next.is_none() {
                self.profiles.settle(now, 0.0);
            }
            (self.turn, self.agenda) = (turn, next.map(|next| Agenda { next, ..agenda }));
        }
    }

    /// A turn for the tenant that can soonest show what writes have left in the disk.
    fn witness(&self, now: u64) -> Option<Turn> {
        let fitness = |&group: &usize| {
            let tenant = &self.tenants[group];
            let is_there = tenant.queue.len() > 0 || tenant.holds(now);
            let shape = tenant.observer.shape.unwrap_or_default();
            (is_there && tenant.observer.reveals() && !tenant.throttled).then_some((
                shape.writes > 0.0,
                shape.units as u64 >> 12,
                group,
            ))
        };
        let (.., group) = self.listed.iter().filter_map(fitness).min()?;
        Some(Turn::new(now, group, Purpose::Witness))
    }

    /// Notes the end of a command that belongs to the turn.
    pub(super) fn measure(&mut self, now: u64, taken: &Taken, solo_ns: f64) {
        let Some(turn) = &mut self.turn else { return };
        let tenant = &self.tenants[turn.tenant];
        let is_revealing = reveals(taken.op) && !turn.hides_work;
        let may_start = is_revealing || turn.hides_work || !tenant.observer.reveals();
        turn.done_ns += if tenant.ns_per_unit.is_some() { solo_ns } else { 0.0 };
        if turn.on_complete(now, tenant.idle_ns, taken.units, taken.ended, may_start) {
            self.costs.restart(now);
            turn.began_whole = taken.started > 0;
            if let (true, Backlog::Turns, Some(profile)) = (turn.hides_work, self.backlog, tenant.profile) {
                self.profiles.on_relay(
                    profile,
                    taken.units,
                    (now - turn.opened) as f64,
                    3.0 * self.governor.rounds.seek_ns,
                );
            }
        }
        if !is_revealing {
            return;
        }
        // The writers' turn ended with their last reply, so the rest of the wait is their hidden work.
        let hidden_ns = (now - turn.opened) as f64 - turn.done_ns;
        let is_probe = turn.purpose == Purpose::Witness && self.agenda.is_none();
        let witness = match tenant.ns_per_unit.and(tenant.observer.shape) {
            None => Witness::Unmeasured,
            Some(shape) if shape.is_random() => Witness::Random,
            Some(_) => Witness::Sequential,
        };
        match core::mem::replace(&mut self.backlog, Backlog::Clear) {
            Backlog::Hop(profile, sample) => self.profiles.all[profile].on_hop(sample, hidden_ns, witness),
            Backlog::Turns => self.profiles.settle_writes(now, hidden_ns, witness, is_probe),
            Backlog::Unknown | Backlog::Clear => {}
        }
    }

    /// Learns from a turn that has ended.
    pub(super) fn learn_from(&mut self, now: u64, turn: &Turn) {
        if turn.hides_work || turn.others_ns > 0.0 {
            self.costs.restart(now);
        } else {
            self.costs.learn(now, self.tenants[turn.tenant].is_bulk());
        }
        let profile = match self.agenda.map_or(turn.purpose, |agenda| agenda.probe) {
            Purpose::Probe { profile: Some(profile), .. } => Some(profile),
            _ => self.tenants[turn.tenant].profile,
        };
        match (turn.purpose, profile) {
            _ if turn.spent_ns == 0.0 && !turn.is_probe() => {}
            (Purpose::Hop, Some(profile)) if turn.began_whole => {
                self.backlog = turn.sample().map_or(Backlog::Unknown, |sample| Backlog::Hop(profile, sample));
            }
            (Purpose::Hop, _) if turn.spent_ns > 0.0 => {
                // That was the rest of a request that had been cut. The next is whole.
                self.backlog = Backlog::Unknown;
                self.agenda.iter_mut().filter(|agenda| !agenda.retried).for_each(|agenda| {
                    (agenda.next, agenda.retried) = (Item::Clear, true);
                });
            }
            (Purpose::Probe { .. } | Purpose::Slice { .. }, Some(profile)) => self.record(now, turn, profile),
            _ => {}
        }
        if matches!(self.backlog, Backlog::Turns | Backlog::Hop(..)) && !turn.hides_work {
            // It neither read nor flushed, so the moment to see the backlog has passed.
            self.backlog = Backlog::Unknown;
            self.profiles.discard();
        }
        let shape = self.tenants[turn.tenant].observer.shape.unwrap_or_default();
        if !turn.hides_work && turn.purpose != Purpose::Witness && shape.writes > 2.0 * shape.dataless + 0.1 {
            // It has left writes of its own.
            self.backlog = Backlog::Unknown;
        }
        if !turn.hides_work || self.profiles.unsettled_ns() > UNSETTLED_NS {
            self.profiles.settle(now, 0.0);
        }
    }

    fn record(&mut self, now: u64, turn: &Turn, index: usize) {
        let began_clear =
            !turn.hides_work || turn.began_clear || turn.is_probe() || self.witness(now).is_none();
        let (tenant, profile) = (&mut self.tenants[turn.tenant], &mut self.profiles.all[index]);
        let length_ns = now.saturating_sub(if turn.is_probe() { self.probe_began } else { turn.opened });
        // A turn stays open for as long as the disk is idle.
        let length_ns = length_ns.min(SECOND);
        profile.length_ns =
            length_ns.clamp(LEAST_LENGTH_NS, if turn.is_probe() { 4 * PROBE_NS } else { PROBE_NS });
        if turn.is_probe() {
            profile.due = now + profile.length_ns.min(PROBE_NS) * RETRY_SPACING;
            self.next_probe = now + length_ns * profile.spacing().clamp(RETRY_SPACING, MOST_SPACING);
            self.disturbed_until = now + length_ns.min(PROBE_NS) / if turn.hides_work { 2 } else { 4 };
            if profile.is_new() {
                self.urgent_clock = self.urgent_clock.max(now) + URGENT_PART * length_ns;
            } else if !self.governor.takes_turns() {
                tenant.owes_ns = (tenant.owes_ns + turn.spent_ns).min(4.0 * PROBE_NS as f64);
            }
        }
        // Those who broke in may have cost far more than they seemed to, as seeks do.
        let sample = turn.sample().filter(|sample| {
            turn.others_ns == 0.0
                || profile.ns_per_unit.is_some_and(|ns| sample.busy_ns < 1.1 * ns * sample.units)
        });
        let has_failed =
            turn.is_probe() && sample.is_none() && core::mem::replace(&mut profile.has_failed, true);
        let sample =
            sample.or_else(|| turn.rough_sample(now).filter(|_| has_failed && profile.ns_per_unit.is_none()));
        if let Some(sample) = sample {
            if turn.is_probe() {
                profile.in_order_ns_per_unit = turn.was_in_order().then(|| sample.busy_ns / sample.units);
            }
            let solo_ns = profile.ns_per_unit.map_or(sample.busy_ns, |ns| ns * sample.units);
            if solo_ns > 0.0 {
                tenant.on_pauses_alone(now, turn.paused_ns(), solo_ns);
            }
        }
        if turn.hides_work {
            self.backlog = Backlog::Turns;
        }
        match sample.filter(|_| began_clear) {
            Some(sample) => self.profiles.record(index, sample),
            None if turn.hides_work => self.profiles.taint(),
            None => {}
        }
    }

    /// Whether the disk's cache holds no writes but those of the turns that are being sampled.
    pub(super) fn is_backlog_known(&self, now: u64) -> bool {
        self.is_cache_clear(now) || matches!(self.backlog, Backlog::Turns)
    }
}
