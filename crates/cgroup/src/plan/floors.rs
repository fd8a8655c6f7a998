//! Makes sure of floors, whatever pacing or turns have left them short.
//!
//! A floor is a rate in real time, so it needs no model of the disk: a member that has fallen behind is
//! *rescued*. It gets the disk until it has caught up, however long the others' requests take to drain.

use super::{Active, Debt, Id, Member};

/// A rescue starts at this debt, and ends this far ahead. Each costs a drain of the disk's queue.
const RESCUE_SECONDS: f64 = 0.6;
const LEAD_SECONDS: f64 = 0.25;
/// After this long it also ends once the debt is small, lest the others wait for a member that gains slowly.
const LONG_RESCUE_SECONDS: f64 = 2.0;
/// A debt that grows through this range shows that the disk cannot meet the floors, and shrinks them all.
const SHRINK_SECONDS: (f64, f64) = (1.8, 3.3);

#[derive(Debug, Default)]
pub struct Floors {
    pub rescued: Option<Id>,
    rescue_seconds: f64,
}

impl Floors {
    /// Sets each member's `floor_goal_work`, and keeps count. Without contention, a member that does little
    /// has only itself to blame.
    pub fn settle(&self, seconds: f64, members: &mut Active, is_contended: bool) {
        let worst = members.iter().map(|(_, member)| member.floor_debt.seconds()).fold(0.0, f64::max);
        let scale = ((SHRINK_SECONDS.1 - worst) / (SHRINK_SECONDS.1 - SHRINK_SECONDS.0)).clamp(0.01, 1.0);
        for (_, member) in members {
            let goal = scale * member.wanted_floor_work();
            member.floor_goal_work = goal;
            if goal > 0.0 && (is_contended || self.rescued.is_some()) {
                let (done, grain) = member.step_in_seconds_of(goal);
                member.floor_debt.settle(seconds, done, grain, (-1.5 * LEAD_SECONDS, SHRINK_SECONDS.1));
            } else {
                member.floor_debt = Debt::default();
            }
        }
    }

    /// Starts and ends rescues. Returns whether one has just started.
    pub fn follow(&mut self, seconds: f64, members: &Active) -> bool {
        let debts = members.iter().filter(|(_, member)| member.floor_goal_work > 0.0);
        let debts = debts.map(|(id, member)| (*id, member.floor_debt.seconds()));
        self.rescue_seconds = if self.rescued.is_some() { self.rescue_seconds + seconds } else { 0.0 };
        let enough = if self.is_long() { RESCUE_SECONDS / 2.0 } else { -LEAD_SECONDS };
        let current = debts.clone().find(|&(id, debt)| Some(id) == self.rescued && debt > enough);
        let to_beat = current.map_or(0.0, |(_, debt)| debt.max(0.0)) + RESCUE_SECONDS;
        let worst = debts.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|&(_, debt)| debt > to_beat);
        let before = std::mem::replace(&mut self.rescued, worst.or(current).map(|(id, _)| id));
        before.is_none() && self.rescued.is_some()
    }

    pub fn is_long(&self) -> bool {
        self.rescue_seconds > LONG_RESCUE_SECONDS
    }
}

/// Whether a member would soon have to be rescued.
pub fn is_near_rescue(member: &Member) -> bool {
    member.floor_debt.seconds() > RESCUE_SECONDS / 2.0
}
