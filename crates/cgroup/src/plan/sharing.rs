//! Keeps shares, floors and latency targets on one disk: probes, then paces or takes turns.

use super::level::{Active, LOWEST_FOR_LATENCY, Level, modest_work};
use super::probe::{Probe, trickle};
use super::turns::Turns;
use super::{Id, Latency, Load, Member, Solo};
use crate::traffic::{DiskSample, Flow, Speed};

/// Probes may take this long in a row, and then this part of the time.
const PROBE_BUDGET_SECONDS: f64 = 6.0;
const PROBE_PART: f64 = 0.08;
/// This much of the budget is kept for newcomers, and not spent on confirming results.
const PROBE_RESERVE_SECONDS: f64 = 3.5;
/// A newcomer's kind of requests takes this long to show.
const WARM_SECONDS: f64 = 0.25;
/// Turns do a second's worth of solo work in each second. Mixing must do clearly less to be given up.
const POOR_MIXING: f64 = 0.85;
/// The limit during a turn, over the speed alone.
const TURN_SPEED: f64 = 1.25;
const TURNS_SECONDS: f64 = 60.0;
/// Each member waits for a whole round, which would be too long with more of them.
const MAX_TURN_TAKERS: usize = 16;

#[derive(Debug)]
pub struct Sharing {
    pub latency: Latency,
    level: Level,
    /// Those that the level limits.
    held: Vec<Id>,
    probe: Option<Probe>,
    probe_budget_seconds: f64,
    turns: Option<Turns>,
    /// The solo time that mixing got done in a second, and for how long that has been poor.
    mixing: f64,
    poor_seconds: f64,
    alone_seconds: f64,
    /// For how long somebody has been behind although others are held back.
    behind_seconds: f64,
}

impl Default for Sharing {
    fn default() -> Sharing {
        Sharing {
            latency: Latency::default(),
            level: Level::default(),
            held: Vec::new(),
            probe: None,
            probe_budget_seconds: PROBE_BUDGET_SECONDS,
            turns: None,
            mixing: 1.0,
            poor_seconds: 0.0,
            alone_seconds: 0.0,
            behind_seconds: 0.0,
        }
    }
}

impl Sharing {
    pub fn is_probing(&self) -> bool {
        self.probe.is_some()
    }

    pub fn is_taking_turns(&self) -> bool {
        self.turns.is_some()
    }

    /// Whether a member shows no I/O only because it, or the disk, waits for another's turn to end.
    pub fn makes_wait(&self, id: Id, member: &Member) -> bool {
        self.turns.as_ref().is_some_and(|turns| {
            member.allowed_work.is_some() && (turns.current != Some(id) || turns.has_backlog())
        })
    }

    pub fn level(&self) -> Option<f64> {
        self.level.value
    }

    /// Sets each member's `allowed_work`.
    pub fn step(&mut self, seconds: f64, disk: &DiskSample, load: &Load, members: &mut Active) {
        let refill = if members.len() < 2 || !is_contended(load) { 0.5 } else { PROBE_PART };
        self.probe_budget_seconds = (self.probe_budget_seconds + refill * seconds).min(PROBE_BUDGET_SECONDS);
        if members.len() < 2 {
            return self.step_alone(seconds, load, members);
        }
        self.alone_seconds = 0.0;
        let best_work = load.best_work();
        if let Some(turns) = &mut self.turns {
            turns.account(seconds, members);
        } else if self.level.value.is_some() {
            self.level.settle(seconds, members, best_work, &self.held);
        }
        if self.probe.is_some() {
            self.follow_probe(seconds, disk, members);
            if self.probe.is_none() && self.turns.is_none() {
                // The others must not be let loose for a step before the result is acted on.
                self.pace(0.0, load, members);
            }
        } else if let Some(turns) = &mut self.turns {
            turns.follow(seconds, members, disk.in_flight == 0);
            self.review_turns(members);
        } else {
            self.pace(seconds, load, members);
        }
        if self.level.value.is_some() && members.iter().any(|(_, member)| member.wanted_floor_work() > 0.0) {
            assume_writers_fill_the_disk(load, members);
        }
        if self.probe.is_none() {
            self.probe = self.next_probe(disk, load, members);
        }
        let crowd = members.len();
        // Floors hold through a probe, unless it is to settle which of them the disk can meet.
        let is_probed = |id: &Id| self.probe.as_ref().is_some_and(|probe| probe.member == *id);
        let floors =
            if members.iter().any(|(id, it)| is_probed(id) && it.due.floor_work > 0.0) { 0.0 } else { 1.1 };
        for (id, member) in members {
            let turn = self.turns.as_ref().and_then(|turns| turns.current);
            member.allowed_work = match (&self.probe, turn) {
                (Some(probe), _) if probe.member == *id => None,
                (Some(_), _) => {
                    trickle(member, &load.speed, crowd).map(|it| it.max(floors * member.due.floor_work))
                }
                // A deep queue would otherwise put several turns' worth on the disk at once.
                (None, Some(turn)) if turn == *id => {
                    member.solo.as_ref().filter(|solo| solo.is_deep).map(|solo| TURN_SPEED * solo.work)
                }
                (None, Some(_)) => trickle(member, &load.speed, crowd),
                (None, None) if self.held.contains(id) => {
                    self.level.allowance(member, best_work).map(|work| work * member.repayment())
                }
                (None, None) => None,
            };
        }
    }

    /// A member that has the disk to itself needs no probe.
    fn step_alone(&mut self, seconds: f64, load: &Load, members: &mut Active) {
        (self.level, self.probe, self.turns) = (Level::default(), None, None);
        self.held.clear();
        self.poor_seconds = 0.0;
        self.alone_seconds = if members.is_empty() { 0.0 } else { self.alone_seconds + seconds };
        for (_, member) in members {
            member.allowed_work = None;
            let is_steady = (member.work() / member.mix.total_work()).ln().abs() < 0.1;
            let is_most = member.speed.bytes() > 0.8 * load.speed.bytes();
            if self.alone_seconds > 1.5 && is_steady && is_most {
                let work = member.work() * (load.speed.bytes() / member.speed.bytes()).min(1.0);
                member.solo =
                    Some(Solo::new(member, work, load.occupied.min(load.depth()), member.mix.requests()));
            }
        }
    }

    fn follow_probe(&mut self, seconds: f64, disk: &DiskSample, members: &mut Active) {
        let Some(mut probe) = self.probe.take() else { return };
        // A long queue has to drain whether or not anybody is probed.
        self.probe_budget_seconds -= if probe.waited_seconds < 0.5 { seconds } else { seconds / 4.0 };
        let mut others = Speed::default();
        members.iter().filter(|(id, _)| *id != probe.member).for_each(|(_, it)| others += it.fresh.per(1.0));
        let Some((_, member)) = members.iter_mut().find(|(id, _)| *id == probe.member) else { return };
        match probe.follow(seconds, disk, member, &others) {
            None => self.probe = Some(probe),
            Some(solo) => {
                log::debug!("member {} alone: {solo:.2?}", probe.member);
                // Others may have been held back for a promise that it no longer wants.
                let has_shrunk = member
                    .solo
                    .as_ref()
                    .is_some_and(|old| old.gains && (solo.work < 0.7 * old.work || !solo.gains));
                if has_shrunk && self.level.value.is_some_and(|level| level < 1.0) {
                    self.level = Level::at(1.0);
                }
                member.solo = Some(solo.clone());
                let mut alike: Vec<_> = members
                    .iter_mut()
                    .filter_map(|(_, it)| it.solo.as_mut())
                    .filter(|it| it.is_like(&solo))
                    .collect();
                let mean = alike.iter().map(|it| it.work).sum::<f64>() / alike.len() as f64;
                alike.iter_mut().for_each(|it| it.work = mean);
                (self.behind_seconds, self.poor_seconds) = (0.0, self.poor_seconds.min(0.0));
            }
        }
    }

    fn pace(&mut self, seconds: f64, load: &Load, members: &mut Active) {
        let best_work = load.best_work();
        for (_, member) in members.iter_mut() {
            let work = member.mix.total_work().min(load.speed.total_work());
            if let Some(solo) = member.solo.take_if(|solo| work * solo.confidence() > 1.25 * solo.work) {
                let mut solo = solo.doubted_if(true);
                solo.work = work;
                member.solo = Some(solo);
            }
        }
        // A target holds for a member that stays within its floor or share.
        let is_modest = |it: &Member| it.work() <= modest_work(it, best_work);
        let targets =
            members.iter().filter(|(_, it)| is_modest(it)).filter_map(|(_, it)| it.due.latency_seconds);
        let is_tightest = self.level.value.is_some_and(|level| level <= 1.01 * LOWEST_FOR_LATENCY);
        let latency = self.latency.attainment(seconds, targets.reduce(f64::min), is_tightest);
        if self.level.value.is_some() || is_contended(load) {
            self.level.steer(seconds, members, best_work, latency, &mut self.held);
        }
        let Some(level) = self.level.value else { return };
        let worst = members.iter().map(|(_, it)| self.level.attainment(it)).fold(f64::INFINITY, f64::min);
        self.behind_seconds = if worst < 0.85 { self.behind_seconds + seconds } else { 0.0 };
        let solo_time = |it: &Member| it.solo.as_ref().map(|solo| it.work() / solo.work * solo.usage);
        self.mixing = members.iter().map(|(_, member)| solo_time(member)).sum::<Option<f64>>().unwrap_or(1.0);
        let may_wait = members.len() <= MAX_TURN_TAKERS
            && members.iter().all(|(_, it)| it.due.latency_seconds.is_none());
        let is_poor = may_wait && self.mixing < POOR_MIXING && level < 1.0 && is_contended(load);
        self.poor_seconds =
            if is_poor || self.poor_seconds < 0.0 { self.poor_seconds + seconds } else { 0.0 };
        if self.poor_seconds > 0.7 {
            log::debug!("taking turns, as mixing does {:.2} of a second's work", self.mixing);
            self.turns = Some(Turns::default());
        }
    }

    /// Goes back to mixing if turns are no better, if the work has changed, and now and then to compare.
    fn review_turns(&mut self, members: &mut Active) {
        let Some(turns) = &self.turns else { return };
        let is_worse = turns.seconds > 3.0 && turns.solo_seconds / turns.seconds < self.mixing;
        let has_target = members.iter().any(|(_, member)| member.due.latency_seconds.is_some());
        if is_worse || has_target || turns.seconds > TURNS_SECONDS || members.len() > MAX_TURN_TAKERS {
            log::debug!("mixing again; turns did {:.2}", turns.solo_seconds / turns.seconds);
            self.poor_seconds = if is_worse { -TURNS_SECONDS / 4.0 } else { 0.0 };
            self.turns = None;
        }
    }

    /// Of those whose speed alone is in doubt and matters, the one that seems worst off.
    fn next_probe(&self, disk: &DiskSample, load: &Load, members: &Active) -> Option<Probe> {
        let is_engaged = self.level.value.is_some();
        let is_warm = members.iter().filter(|(_, it)| it.active_seconds >= WARM_SECONDS).count() >= 2;
        if self.probe_budget_seconds <= 0.0 || !is_warm || !(is_engaged || is_contended(load)) {
            return None;
        }
        // An estimate that is in doubt cannot show that a member is well off.
        let standing = |member: &Member| {
            let by_floor = member.work() / member.due.floor_work.max(1e-9);
            (member.work() / (member.due.share * load.best_work())).min(by_floor * by_floor)
        };
        let matters =
            |it: &Member| is_engaged || (!it.due.is_outsider && !it.is_at_cap() && standing(it) < 1.0);
        let has_floor_first =
            self.turns.is_none() && members.iter().any(|(_, it)| self.level.misses_floor(it));
        let is_due = |member: &Member| match &member.solo {
            _ if member.active_seconds < WARM_SECONDS => false,
            _ if has_floor_first && member.due.floor_work == 0.0 => false,
            None => matters(member),
            Some(solo) if solo.is_doubted() => matters(member),
            Some(_) if self.turns.as_ref().is_some_and(|turns| turns.overdue(members).is_some()) => false,
            Some(solo) if self.turns.is_none() && self.level.attainment(member) < 0.85 => {
                solo.is_stale(false) || (self.behind_seconds > 1.5 && solo.age_seconds > 3.0)
            }
            Some(solo) => {
                let is_held = member.allowed_work.is_some() || self.turns.is_some();
                let is_close = is_engaged || self.level.attainment(member) < 1.3 || !solo.gains;
                solo.is_stale(is_held)
                    && self.probe_budget_seconds > PROBE_RESERVE_SECONDS
                    && is_close
                    && matters(member)
            }
        };
        let due = members.iter().filter(|(_, member)| is_due(member));
        let (id, member) = due.min_by(|a, b| standing(a.1).total_cmp(&standing(b.1)))?;
        // While queues fill, more is asked for than the disk does.
        let asked: f64 = members.iter().map(|(_, member)| member.work()).sum();
        Some(Probe::new(
            *id,
            member.work() * (load.best_work() / asked).min(1.0),
            disk.in_flight,
            load.speed[Flow::Writes] > 1.0,
        ))
    }
}

fn assume_writers_fill_the_disk(load: &Load, members: &mut Active) {
    for (_, member) in members.iter_mut().filter(|(_, member)| member.due.floor_work == 0.0) {
        let is_heavy = member.per_work(&[Flow::WriteBytes]) > 0.8
            && member.mix.total_work() > 0.03 * load.best_write_work();
        if is_heavy && member.solo.as_ref().is_none_or(Solo::is_doubted) {
            member.solo = Some(Solo::of_writer(member, load.best_write_work()));
        }
    }
}

/// Whether requests meet each other on the disk often enough to matter.
fn is_contended(load: &Load) -> bool {
    load.occupied > 0.5
}
