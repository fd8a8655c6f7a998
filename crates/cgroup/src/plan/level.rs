//! Paces those that are ahead, for as long as somebody is behind.
//!
//! One number steers a disk: the level. At level 1 a cgroup may use just its portion of the disk's time, at
//! level 2 twice that. The level falls while a promise is missed and rises otherwise, until it binds nobody.

use super::tree::LEAST_PART;
use super::{Id, Member};

/// How fast the level's logarithm moves, a second, for each unit of error. Near a full disk a victim's speed
/// changes some four times as much as the level, and shows half a second late.
const GAIN: f64 = 0.45;
/// An error that keeps its sign for this long is no swing of the loop, so the gain starts to grow.
const PATIENCE_SECONDS: f64 = 1.5;
/// Shares alone take the level no lower: if that is not enough, turns are better.
const LOWEST_FOR_SHARES: f64 = 0.85;
/// A latency target takes at most three quarters of anybody's share.
pub const LOWEST_FOR_LATENCY: f64 = 0.25;

pub type Active<'a> = [(Id, &'a mut Member)];

#[derive(Debug)]
pub struct Level {
    /// `None` while nobody is held back.
    pub value: Option<f64>,
    /// The part of their floors that members are held to: under 1 when the disk cannot meet them.
    floor_scale: f64,
    /// Positive while the level has been rising, negative while it has been falling.
    trend_seconds: f64,
}

impl Default for Level {
    fn default() -> Level {
        Level { value: None, floor_scale: 1.0, trend_seconds: 0.0 }
    }
}

/// The work of a member at level 1. Until it has been probed, it is taken to fill the disk as well as
/// anybody.
fn unit_work(member: &Member, best_work: f64) -> f64 {
    let full_work = member.solo.as_ref().map_or(best_work, |solo| solo.work / solo.usage);
    (member.due.share.max(member.due.portion) * full_work).max(1.0)
}

/// A latency target holds for a member that does no more work than this: about its floor or share.
pub fn modest_work(member: &Member, best_work: f64) -> f64 {
    1.2 * member.due.floor_work.max(member.due.share * best_work)
}

/// The level that leaves a member the time for its floor, if mixing is as good as taking turns.
fn level_for_floor(member: &Member) -> f64 {
    let needed = member.solo.as_ref().map_or(0.0, |solo| member.wanted_floor_work() / solo.work * solo.usage);
    ((1.0 - needed) / (1.0 - member.due.portion).max(LEAST_PART)).max(0.1)
}

impl Level {
    pub fn at(value: f64) -> Level {
        Level { value: Some(value), ..Level::default() }
    }

    /// What a member should get at least, by its share and by its floor.
    fn goals(&self, member: &Member) -> [f64; 2] {
        let share = member.promised_work().unwrap_or(0.0) * self.value.unwrap_or(1.0).min(1.0);
        [share, member.wanted_floor_work() * self.floor_scale]
    }

    /// A member's speed over its goal.
    pub fn attainment(&self, member: &Member) -> f64 {
        member.work() / self.goals(member).into_iter().fold(1e-9, f64::max)
    }

    pub fn misses_floor(&self, member: &Member) -> bool {
        member.work() < 0.9 * self.goals(member)[1] * member.repayment()
    }

    pub fn allowance(&self, member: &Member, best_work: f64) -> Option<f64> {
        let for_latency =
            if member.due.latency_seconds.is_some() { modest_work(member, best_work) } else { 0.0 };
        let least = for_latency.max(1.1 * self.floor_scale * member.due.floor_work);
        Some((self.value? * unit_work(member, best_work)).max(least))
    }

    /// Keeps count of what each member is owed, during probes too.
    pub fn settle(&self, seconds: f64, members: &mut Active, best_work: f64, held: &[Id]) {
        for (id, member) in members {
            match self.allowance(member, best_work).filter(|_| held.contains(id)) {
                Some(allowance) => member.settle(seconds, allowance, true),
                None => member.settle(seconds, self.goals(member).into_iter().fold(0.0, f64::max), false),
            }
        }
    }

    /// `latency` is the tightest target over the latency that is seen. `held` are those with a limit.
    pub fn steer(
        &mut self,
        seconds: f64,
        members: &mut Active,
        best_work: f64,
        latency: f64,
        held: &mut Vec<Id>,
    ) {
        held.retain(|id| members.iter().any(|(active, _)| active == id));
        let worst = |goal: usize, repaid: bool| {
            let free = members.iter().filter(|(id, _)| !held.contains(id));
            let factor = |member: &Member| if repaid { member.repayment() } else { 1.0 };
            free.map(|(_, it)| it.work() / (self.goals(it)[goal] * factor(it))).fold(f64::INFINITY, f64::min)
        };
        let highest = members.iter().map(|(_, it)| it.work() / unit_work(it, best_work)).fold(1.0, f64::max);
        let safe = members.iter().map(|(_, member)| level_for_floor(member)).fold(1.0, f64::min);
        let level = match self.value {
            Some(level) => {
                let causes = [
                    (worst(0, true), LOWEST_FOR_SHARES),
                    (worst(1, true), LEAST_PART),
                    (latency, LOWEST_FOR_LATENCY),
                ];
                // A floor that is missed by far cannot wait for the loop.
                let most =
                    if worst(1, false) < 0.4 && self.floor_scale == 1.0 { safe } else { 1.15 * highest };
                self.moved(seconds, level.min(most), causes)
            }
            None => match worst(0, false).min(worst(1, false)).min(latency) {
                0.95.. => return,
                attained => {
                    self.trend_seconds = 0.0;
                    members.iter_mut().for_each(|(_, member)| member.owed_seconds = 0.0);
                    safe + (highest - safe) * attained.powi(3)
                }
            },
        };
        self.value = Some(level);
        self.choose(seconds, members, best_work, held);
        if held.is_empty() && self.trend_seconds > 0.5 {
            *self = Level::default();
        }
    }

    /// Each cause is an attainment, and the lowest level that it may ask for.
    fn moved(&mut self, seconds: f64, level: f64, causes: [(f64, f64); 3]) -> f64 {
        let in_play = causes.into_iter().filter(|&(_, lowest)| level >= lowest);
        let (attained, lowest) =
            in_play.fold((f64::INFINITY, LEAST_PART), |worst, it| if it.0 < worst.0 { it } else { worst });
        let error = if attained.is_finite() { attained.ln().clamp(-0.7, 0.4) } else { 1.0 };
        let trend =
            if error * self.trend_seconds > 0.0 && error.abs() > 0.04 { self.trend_seconds } else { 0.0 };
        self.trend_seconds = trend + seconds.copysign(error);
        let haste = (1.0 + 2.0 * (self.trend_seconds.abs() - PATIENCE_SECONDS)).clamp(1.0, 10.0);
        let factor = (GAIN * haste * error * seconds).exp();
        if self.floor_scale < 1.0 || (level <= LEAST_PART && error < 0.0) {
            self.floor_scale = (self.floor_scale * factor).clamp(LEAST_PART, 1.0);
            return level;
        }
        (level * factor).max(lowest)
    }

    /// Limits those that exceed their allowance, and frees those that do not reach it.
    fn choose(&self, seconds: f64, members: &mut Active, best_work: f64, held: &mut Vec<Id>) {
        let excess =
            |member: &Member| member.work() / self.allowance(member, best_work).unwrap_or(f64::INFINITY);
        let insiders = members.iter().filter(|(_, member)| !member.due.is_outsider);
        // The worst off stays free to take up what the others leave, and to show whether that is enough.
        let has_free = insiders.clone().any(|(id, member)| !held.contains(id) && excess(member) <= 1.05);
        let last = insiders.min_by(|a, b| {
            let rank = |(id, member): &&(Id, &mut Member)| {
                excess(member) + f64::from(u8::from(held.contains(id))) * 1e3
            };
            rank(a).total_cmp(&rank(b))
        });
        let spared = last.filter(|(_, member)| !has_free && excess(member) < 1.25).map(|(id, _)| *id);
        for (id, member) in members {
            let excess = excess(member);
            member.slack_seconds =
                if excess < 0.75 && !member.may_be_waiting() { member.slack_seconds + seconds } else { 0.0 };
            let was_held = held.contains(id);
            let is_held =
                Some(*id) != spared && if was_held { member.slack_seconds < 1.0 } else { excess > 1.05 };
            if is_held != was_held {
                member.owed_seconds = 0.0;
                held.retain(|other| other != id);
                held.extend(is_held.then_some(*id));
            }
        }
    }
}
