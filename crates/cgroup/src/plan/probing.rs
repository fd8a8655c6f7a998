//! Decides whose speed alone to measure and when, and takes in the results.

use super::floors::{Floors, is_near_rescue};
use super::level::Level;
use super::probe::{Finding, Probe};
use super::solo::are_alike;
use super::{Active, Debt, Id, Load, Member, Solo};
use crate::traffic::{DiskSample, Speed};

/// Probes may take this long in a row, and then this part of the time.
const BUDGET_SECONDS: f64 = 6.0;
const PART: f64 = 0.08;
/// This much of the budget is kept for newcomers, and not spent on confirming results.
const RESERVE_SECONDS: f64 = 3.5;
/// A newcomer's kind of requests takes this long to show.
const WARM_SECONDS: f64 = 0.25;
const BULK_PROBE_SECONDS: f64 = 10.0;

#[derive(Debug)]
pub struct Probing {
    probe: Option<Probe>,
    /// The probe takes the disk, rather than watching a member that has it anyway.
    is_exclusive: bool,
    /// Those that behaved like the probed member when it began.
    twins: Vec<Id>,
    /// The latest result showed no gain.
    has_failed: bool,
    budget_seconds: f64,
    /// For how long somebody has been behind although others are held back.
    pub behind_seconds: f64,
}

impl Default for Probing {
    fn default() -> Probing {
        let (twins, budget_seconds) = (Vec::new(), BUDGET_SECONDS);
        Probing {
            probe: None,
            is_exclusive: false,
            has_failed: false,
            twins,
            budget_seconds,
            behind_seconds: 0.0,
        }
    }
}

impl Probing {
    /// The member that has the disk for the sake of a probe.
    pub fn owner(&self) -> Option<Id> {
        self.probe.as_ref().filter(|_| self.is_exclusive).map(|probe| probe.member)
    }

    pub fn step_seconds(&self) -> f64 {
        self.probe.as_ref().map_or(f64::INFINITY, Probe::step_seconds)
    }

    pub fn refill(&mut self, seconds: f64, is_contended: bool) {
        let part = if is_contended { PART } else { 0.5 };
        self.budget_seconds = (self.budget_seconds + part * seconds).min(BUDGET_SECONDS);
    }

    /// Measures a member that has the disk for another reason, which costs nothing.
    pub fn watch(&mut self, owner: Option<Id>, disk: &DiskSample, load: &Load, members: &Active) {
        if self.probe.as_ref().map(|probe| probe.member) != owner {
            let member = members.iter().find(|(id, _)| Some(*id) == owner);
            self.probe =
                member.map(|(id, it)| Probe::new(*id, it.mix.total_work().min(it.work()), disk, load));
            (self.is_exclusive, self.has_failed) = (false, false);
            self.twins.clear();
        }
    }

    /// Returns the factor by which a result has changed what somebody is known to want.
    pub fn follow(
        &mut self,
        seconds: f64,
        disk: &DiskSample,
        load: &Load,
        members: &mut Active,
        floors: &Floors,
    ) -> f64 {
        let Some(mut probe) = self.probe.take() else { return 1.0 };
        if self.is_exclusive {
            // A long queue has to drain whether or not anybody is probed.
            self.budget_seconds -= if probe.waited_seconds < 0.5 { seconds } else { seconds / 4.0 };
        }
        let (id, mut others) = (probe.member, Speed::default());
        members.iter().filter(|(other, _)| *other != id).for_each(|(_, it)| others += it.fresh.per(1.0));
        let Some((_, member)) = members.iter_mut().find(|(other, _)| *other == id) else { return 1.0 };
        let finding = probe.follow(seconds, disk, load, member, &others);
        self.probe = (finding.is_none() || !self.is_exclusive).then_some(probe);
        let Some(Finding { mut solo, had_company }) = finding else { return 1.0 };
        log::debug!("member {id} alone: {solo:.2?}");
        let had_failed = std::mem::replace(&mut self.has_failed, !solo.gains);
        if !self.is_exclusive && is_hasty(&solo, member, floors, had_failed) {
            return 1.0;
        }
        let old_work = member.sure_solo().map_or(0.0, |old| old.work);
        if had_company && solo.gains && member.solo.as_ref().is_some_and(|old| !old.is_doubted()) {
            solo.work = solo.work.max(old_work);
        }
        let change =
            if old_work == 0.0 { 1.0 } else { f64::from(u8::from(solo.gains)) * solo.work / old_work };
        let solo = solo.after(member.solo.as_ref());
        let wanted_before = member.wanted_floor_work();
        member.solo = Some(solo.clone());
        if member.wanted_floor_work() < 0.8 * wanted_before {
            member.floor_debt = Debt::default();
        }
        self.share_with_twins(&solo, members);
        self.behind_seconds = 0.0;
        change
    }

    /// Replicas of one job need only one probe, and equal estimates keep them equal.
    fn share_with_twins(&self, solo: &Solo, members: &mut Active) {
        for (id, member) in members.iter_mut().filter(|_| solo.gains) {
            let fits = member.solo.as_ref().is_none_or(|own| own.is_doubted() || own.is_like(solo));
            if fits && self.twins.contains(id) {
                member.solo = Some(solo.lent_to(member));
            }
        }
        let solos = members.iter_mut().filter_map(|(_, member)| member.solo.as_mut());
        let mut alike: Vec<_> = solos.filter(|it| it.gains && it.is_like(solo)).collect();
        let mean = alike.iter().map(|it| it.work).sum::<f64>() / alike.len() as f64;
        alike.iter_mut().for_each(|it| it.work = mean);
    }

    /// Of those whose speed alone is in doubt and matters, probes the one that seems worst off.
    pub fn start_if_due(
        &mut self,
        disk: &DiskSample,
        load: &Load,
        members: &Active,
        level: &Level,
        in_turns: bool,
    ) {
        let is_engaged = level.value.is_some();
        let is_warm = |member: &Member| member.active_seconds >= WARM_SECONDS;
        let is_contest = members.iter().filter(|(_, it)| is_warm(it)).count() >= 2
            && (is_engaged || load.is_contended())
            && (disk.in_flight > 0 || !disk.traffic.is_empty());
        if self.budget_seconds <= 0.0 || !is_contest {
            return;
        }
        // An estimate that is in doubt cannot show that a member is well off.
        let standing = |member: &Member| {
            let by_floor = member.work() / member.due.floor_work.max(1e-9);
            (member.work() / (member.due.share * load.best_work())).min(by_floor * by_floor)
        };
        let matters =
            |it: &Member| is_engaged || (!it.due.is_outsider && !it.is_at_cap() && standing(it) < 1.0);
        let has_floor_first = members.iter().any(|(_, member)| is_near_rescue(member));
        let has_floors = members.iter().any(|(_, member)| member.due.floor_work > 0.0);
        let is_due = |member: &Member| match &member.solo {
            _ if !is_warm(member) || has_floor_first && member.due.floor_work == 0.0 => false,
            // Its probe would take a floor from its owner for a second, to find that it fills the disk.
            None if has_floors && member.due.floor_work == 0.0 && member.is_bulk_writer() => {
                !in_turns && !member.is_lumpy() && member.active_seconds > BULK_PROBE_SECONDS
            }
            None => matters(member),
            Some(solo) if solo.is_doubted() => matters(member),
            // Turns check the estimates themselves.
            Some(_) if in_turns => false,
            Some(solo) if !member.is_held && level.attainment(member) < 0.85 => {
                solo.is_stale(false) || (self.behind_seconds > 1.5 && solo.age_seconds > 3.0)
            }
            Some(solo) => {
                let is_close = is_engaged || level.attainment(member) < 1.3 || !solo.gains;
                solo.is_stale(member.is_held)
                    && self.budget_seconds > RESERVE_SECONDS
                    && is_close
                    && matters(member)
            }
        };
        let due = members.iter().filter(|(_, member)| is_due(member));
        let Some((id, member)) = due.min_by(|a, b| standing(a.1).total_cmp(&standing(b.1))) else { return };
        // While queues fill, more is asked for than the disk does.
        let asked: f64 = members.iter().map(|(_, member)| member.work()).sum();
        let work_before = member.work().min(member.mix.total_work()) * (load.best_work() / asked).min(1.0);
        (self.probe, self.is_exclusive) = (Some(Probe::new(*id, work_before, disk, load)), true);
        let twins = members.iter().filter(|(_, other)| is_warm(other) && are_twins(member, other, in_turns));
        self.twins = twins.map(|(id, _)| *id).collect();
    }
}

/// Whether a poor result of a turn or a rescue may soon mend by itself.
fn is_hasty(solo: &Solo, member: &Member, floors: &Floors, had_failed: bool) -> bool {
    if !solo.gains {
        // A turn ends anyway when its owner pauses.
        return floors.rescued.is_none() || !had_failed;
    }
    // Writers whose data has just gone out make more, and may take its CPU until they wait again.
    let is_dip = solo.work < 0.8 * member.solo_work() && solo.work > 0.5 * member.floor_goal_work;
    is_dip
        && member.floor_goal_work >= member.due.floor_work
        && member.floor_goal_work > 0.0
        && !floors.is_long()
}

/// Members that got the same speed from the same kind of requests keep about as many of them queued. Bulk
/// writers fill a disk at any depth.
fn are_twins(one: &Member, other: &Member, in_turns: bool) -> bool {
    let is_as_fast = !in_turns && (one.work() / other.work()).ln().abs() < 0.5;
    are_alike(&one.mix, &other.mix) && (is_as_fast || one.is_bulk_writer() && other.is_bulk_writer())
}
