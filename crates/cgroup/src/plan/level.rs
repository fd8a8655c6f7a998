//! Paces those that are ahead, for as long as somebody is behind.
//!
//! One number steers a disk: the level. At level 1 a cgroup may use just its portion of the disk's time, at
//! level 2 twice that. The level falls while a promise is missed and rises otherwise, until it binds nobody.

use super::tree::LEAST_PART;
use super::{Active, Debt, Member};

/// How fast the level's logarithm moves, a second, for each unit of error. Near a full disk a victim's speed
/// changes some four times as much as the level, and shows half a second late.
const GAIN: f64 = 0.45;
/// An error that keeps its sign for this long is no swing of the loop, so the gain starts to grow.
const PATIENCE_SECONDS: f64 = 1.5;
/// Turns make about this much of the disk's time. Pacing the others below it would cost them more.
pub const TURN_YIELD: f64 = 0.93;
/// A latency target takes at most three quarters of anybody's share, probes included.
pub const LOWEST_FOR_LATENCY: f64 = 0.27;
/// Speeds alone are estimates. So above level 1, where mixing does more than the shares add up to, this part
/// of the surplus raises everybody's goal, up to the margin.
const SURPLUS_PART: f64 = 0.4;
const MARGIN: f64 = 1.15;
/// A member is freed when it has left this much of its allowance unused, and held when that is spent.
const UNUSED_SECONDS: (f64, f64) = (-0.8, 0.6);

#[derive(Debug, Default)]
pub struct Level {
    /// `None` while nobody is held back.
    pub value: Option<f64>,
    /// Positive while the level has been rising, negative while it has been falling.
    trend_seconds: f64,
}

/// The work of a member at level 1.
fn unit_work(member: &Member) -> f64 {
    let full_work = member.solo_work() / member.sure_solo().map_or(1.0, |solo| solo.usage);
    (member.due.part() * full_work).max(1.0)
}

/// A latency target holds for a member that does no more work than this: about its floor or share.
pub fn modest_work(member: &Member, best_work: f64) -> f64 {
    1.2 * member.due.floor_work.max(member.due.share * best_work)
}

/// The level that the others would have if the floors were met by taking turns.
pub fn level_of_turns(members: &Active) -> f64 {
    let (mut needed, mut parts) = (0.0, 0.0);
    for (_, member) in members {
        let Some(solo) = member.sure_solo() else { continue };
        if member.floor_goal_work > member.due.part() * solo.work && !solo.is_light() {
            needed += member.floor_goal_work / solo.work;
            parts += member.due.part();
        }
    }
    ((1.0 - needed) / f64::max(1.0 - parts, LEAST_PART)).clamp(0.1, 1.0)
}

/// Whether it is only its limit that keeps a member from doing more.
fn is_pressing(member: &Member) -> bool {
    member.is_held && member.unused.seconds() < 0.15
}

/// A member's speed over a goal, raised by what it is owed.
fn attained(member: &Member, goal_work: f64, debt: Debt) -> f64 {
    // Between two lumps its speed says nothing, and only the debt does.
    let is_lumpy = member.grain_work() > 0.35 * goal_work;
    let work = if is_lumpy { member.mix.total_work().max(goal_work) } else { member.work() };
    if goal_work > 0.0 { work / (goal_work * debt.repayment().max(1.0)) } else { f64::INFINITY }
}

impl Level {
    fn share_goal_work(&self, member: &Member) -> f64 {
        let level = self.value.unwrap_or(1.0);
        member
            .promised_work(level.min(1.0 + SURPLUS_PART * (level - 1.0).max(0.0)).min(MARGIN))
            .unwrap_or(0.0)
    }

    /// A member's speed over the greater of its share and its floor.
    pub fn attainment(&self, member: &Member) -> f64 {
        let by = |goal| attained(member, goal, Debt::default());
        by(self.share_goal_work(member)).min(by(member.floor_goal_work))
    }

    pub fn allowance(&self, member: &Member, best_work: f64) -> Option<f64> {
        let for_latency =
            if member.due.latency_seconds.is_some() { modest_work(member, best_work) } else { 0.0 };
        let for_floor =
            if member.sure_solo().is_some() { member.floor_goal_work } else { member.due.floor_work };
        Some((self.value? * unit_work(member)).max(for_latency).max(1.1 * for_floor))
    }

    /// Keeps count of each member's share and allowance, for a step in which all shared the disk.
    pub fn settle(&self, seconds: f64, members: &mut Active, best_work: f64) {
        for (_, member) in members {
            let goal = self.share_goal_work(member);
            if goal > 0.0 {
                let (done, grain) = member.step_in_seconds_of(goal);
                member.share_debt.settle(seconds, done, grain, (0.0, UNUSED_SECONDS.1));
            } else {
                member.share_debt = Debt::default();
            }
            if let Some(allowance) = self.allowance(member, best_work) {
                let (done, grain) = member.step_in_seconds_of(allowance);
                member.unused.settle(seconds, done, grain, UNUSED_SECONDS);
                let part = if member.is_held { 0.95 } else { 0.5 };
                member.is_held = member.unused.seconds() < part * UNUSED_SECONDS.1;
            }
        }
    }

    /// `latency` is the tightest target over the latency that is seen.
    pub fn steer(
        &mut self,
        seconds: f64,
        members: &mut Active,
        best_work: f64,
        latency: f64,
        may_take_turns: bool,
    ) {
        let worst = |of: &dyn Fn(&Member) -> f64| {
            let victims = members.iter().filter(|(_, member)| !is_pressing(member));
            victims.map(|(_, member)| of(member)).fold(f64::INFINITY, f64::min)
        };
        let shares = worst(&|it| attained(it, self.share_goal_work(it), it.share_debt));
        let floors = worst(&|it| attained(it, it.floor_goal_work, it.floor_debt));
        let used = |member: &Member| member.work().max(member.mix.total_work()) / unit_work(member);
        let takers = members.iter().filter(|(_, member)| member.work() > 1.2 * member.floor_goal_work);
        let highest = takers.map(|(_, member)| used(member)).fold(1.0, f64::max);
        let safe = level_of_turns(members);
        let Some(level) = self.value else {
            if let attained @ ..0.95 = shares.min(floors).min(latency) {
                self.engage(safe + (highest - safe) * attained.powi(3), members, best_work);
            }
            return;
        };
        let lowest_for_floors = if may_take_turns { TURN_YIELD * safe } else { LEAST_PART };
        let causes =
            [(shares, TURN_YIELD * safe), (floors, lowest_for_floors), (latency, LOWEST_FOR_LATENCY)];
        self.value = Some(self.moved(seconds, level.min(1.15 * highest), causes));
        for (_, member) in
            members.iter_mut().filter(|(_, member)| !member.is_held && shares.min(floors) < 0.85)
        {
            // What it left unused under a higher level is no licence to go on.
            if self.allowance(member, best_work).is_some_and(|it| member.work() > 1.1 * it) {
                (member.is_held, member.unused) = (true, Debt::default());
            }
        }
        if members.iter().all(|(_, member)| !member.is_held) && self.trend_seconds > 0.5 {
            *self = Level::default();
        }
    }

    pub fn engage(&mut self, level: f64, members: &mut Active, best_work: f64) {
        *self = Level { value: Some(level), trend_seconds: 0.0 };
        for (_, member) in members {
            // A writer's next lump may be just about to come.
            member.is_held = self.allowance(member, best_work).is_some_and(|it| member.work() > it)
                || member.is_bulk_writer() && member.floor_goal_work == 0.0;
            member.unused = Debt::of(if member.is_held { 0.0 } else { UNUSED_SECONDS.1 });
            member.share_debt = Debt::default();
        }
    }

    /// A floor has had to be rescued, so the level was too high.
    pub fn give_way(&mut self, members: &Active) {
        let least = |level: f64| level.min(TURN_YIELD * level_of_turns(members));
        self.value = self.value.map(|level| (0.85 * level).max(least(level)));
    }

    /// Whether the others have little more than turns would give them.
    pub fn is_low(&self, members: &Active) -> bool {
        self.value.is_some_and(|level| level <= 1.1 * level_of_turns(members))
    }

    /// Each cause is an attainment, and the lowest level that it may ask for.
    fn moved(&mut self, seconds: f64, level: f64, causes: [(f64, f64); 3]) -> f64 {
        // One that is missed below its lowest level lets the level rise to there, but no further.
        let ceiling =
            causes.iter().filter(|it| it.0 < 1.0).map(|it| it.1.max(level)).fold(f64::INFINITY, f64::min);
        let in_play = causes.into_iter().filter(|&(_, lowest)| level >= lowest);
        let (attained, lowest) =
            in_play.fold((f64::INFINITY, LEAST_PART), |worst, it| if it.0 < worst.0 { it } else { worst });
        let error = attained.ln().clamp(-0.7, 0.5);
        let trend =
            if error * self.trend_seconds > 0.0 && error.abs() > 0.04 { self.trend_seconds } else { 0.0 };
        self.trend_seconds = trend + seconds.copysign(error);
        let haste = (1.0 + 2.0 * (self.trend_seconds.abs() - PATIENCE_SECONDS)).clamp(1.0, 10.0);
        (level * (GAIN * haste * error * seconds).exp()).min(ceiling).max(lowest)
    }
}
