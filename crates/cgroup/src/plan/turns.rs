//! Gives members the disk one at a time, where mixing them is slower than that.
//!
//! Each round credits a member with its part of the round, in the time that its work would take it alone.
//! Its turn lasts until that is spent, so work that spills into the next turn is still paid for.

use std::collections::BTreeMap;

use super::level::Active;
use super::tree::LEAST_PART;
use super::{Id, Member};
use crate::traffic::Flow;

/// Changing turns costs a disk some 10 ms.
const SHORTEST_TURN_SECONDS: f64 = 0.11;
const ROUND_SECONDS: (f64, f64) = (0.4, 1.5);
/// A member that shows no I/O for this long on an idle disk has nothing to do.
const IDLE_SECONDS: f64 = 0.08;

#[derive(Debug, Default)]
pub struct Turns {
    pub current: Option<Id>,
    credit_seconds: BTreeMap<Id, f64>,
    /// Those yet to go in this round, last first.
    waiting: Vec<Id>,
    /// Time left before the current turn is cut short.
    turn_seconds: f64,
    /// The time that the disk still needs for what has been asked of it.
    backlog_seconds: f64,
    pub seconds: f64,
    /// The time that all the work done so far would have taken its owners alone.
    pub solo_seconds: f64,
}

impl Turns {
    pub fn follow(&mut self, seconds: f64, members: &mut Active, is_disk_idle: bool) {
        self.turn_seconds -= seconds;
        if is_disk_idle {
            self.backlog_seconds = 0.0;
        }
        let current = members.iter_mut().find(|(id, _)| Some(*id) == self.current);
        let goes_on = current.is_some_and(|(id, member)| {
            let is_idle = is_disk_idle && member.idle_seconds > IDLE_SECONDS;
            // It has had its chance, so this counts for the time that it will wait.
            member.idle_seconds += if is_idle { ROUND_SECONDS.0 } else { 0.0 };
            self.credit_seconds.get(id).is_some_and(|credit| *credit > seconds / 2.0)
                && self.turn_seconds > 0.0
                && !is_idle
        });
        if !goes_on {
            self.advance(members);
        }
    }

    pub fn has_backlog(&self) -> bool {
        self.backlog_seconds > SHORTEST_TURN_SECONDS
    }

    /// Charges a step's work, during probes too.
    pub fn account(&mut self, seconds: f64, members: &Active) {
        self.seconds += seconds;
        let floors: f64 = members.iter().filter_map(|(_, member)| floor(member)).sum();
        // It also fades, lest a low estimate of somebody's speed pile up.
        self.backlog_seconds = (self.backlog_seconds * (1.0 - 0.1 * seconds) - seconds).max(0.0);
        for (id, member) in members {
            let Some(solo) = &member.solo else { continue };
            let solo_seconds = member.fresh.per(1.0).total_work() / solo.work;
            self.backlog_seconds += solo_seconds * solo.usage;
            self.solo_seconds += solo_seconds * solo.usage;
            let credit = self.credit_seconds.entry(*id).or_default();
            // A floor is a rate in real time, whatever the changes of turn cost.
            let earned = floor(member).unwrap_or(0.0) * seconds / floors.max(1.0);
            *credit = (*credit + earned - solo_seconds).min(2.0 * ROUND_SECONDS.1);
        }
    }

    /// A member that is so far short of its floor that it goes next.
    pub fn overdue(&self, members: &Active) -> Option<Id> {
        let is_owed = |id| self.credit_seconds.get(id).is_some_and(|credit| *credit > ROUND_SECONDS.0);
        members.iter().find(|(id, member)| floor(member).is_some() && is_owed(id)).map(|(id, _)| *id)
    }

    fn advance(&mut self, members: &Active) {
        self.waiting.extend(self.overdue(members).filter(|id| Some(*id) != self.current));
        for _ in 0..20 {
            while let Some(id) = self.waiting.pop() {
                let credit = self.credit_seconds.get(&id).copied().unwrap_or(0.0);
                if credit > 0.01 && members.iter().any(|(active, _)| *active == id) {
                    (self.current, self.turn_seconds) =
                        (Some(id), 2.0 * credit + 0.25 + self.backlog_seconds);
                    return;
                }
            }
            self.start_round(members);
        }
        self.current = None;
    }

    fn start_round(&mut self, members: &Active) {
        let mut takers: Vec<_> =
            members.iter().filter(|(_, it)| !it.solo.as_ref().is_some_and(|it| it.is_light())).collect();
        // Readers follow readers, so that they have to wait for writes to drain only once.
        takers.sort_by_key(|(_, member)| member.per_work(&[Flow::WriteBytes]) > 0.1);
        let smallest = takers.iter().map(|(_, member)| member.due.portion).fold(1.0, f64::min);
        let round = (SHORTEST_TURN_SECONDS / smallest).clamp(ROUND_SECONDS.0, ROUND_SECONDS.1);
        let floored = takers.iter().filter_map(|(_, member)| Some((floor(member)?, member.due.portion)));
        let (floors, portions) = floored.fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let left = ((1.0 - floors) / f64::max(1.0 - portions, 1e-3)).clamp(LEAST_PART, 1.0);
        let credit = |(id, member): &&(Id, &mut Member)| {
            let (kept, due) =
                (self.credit_seconds.get(id).copied().unwrap_or(0.0), member.due.portion * left * round);
            (
                *id,
                if floor(member).is_some() { kept.max(-round) } else { kept.clamp(-2.0 * round, due) + due },
            )
        };
        self.credit_seconds = takers.iter().map(credit).collect();
        self.waiting = takers.iter().rev().map(|(id, _)| *id).collect();
    }
}

/// The part of the time that a member needs for its floor, if its share is not sure to cover that.
fn floor(member: &Member) -> Option<f64> {
    // It is always owed a little while it waits, so it aims a little higher.
    let needed = 1.05 * member.wanted_floor_work() / member.solo.as_ref()?.work;
    (needed > 0.75 * member.due.portion).then(|| needed.max(0.95 * member.due.portion))
}
