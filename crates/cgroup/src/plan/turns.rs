//! Gives members the disk one at a time, where mixing them is slower than that.
//!
//! Each round credits a member with its part of the round, in the time that its work would take it alone.
//! Its turn lasts until that is spent, so work that spills into the next turn is still paid for.

use std::collections::BTreeMap;

use super::{Active, Id, Load, Member};
use crate::traffic::Flow;

/// Changing turns costs a disk some 10 ms.
pub const SHORTEST_TURN_SECONDS: f64 = 0.11;
const ROUND_SECONDS: (f64, f64) = (0.4, 1.5);
/// A member that shows no I/O for this long on an idle disk has nothing to do.
const IDLE_SECONDS: f64 = 0.08;
/// Nobody's turn goes on while the disk has more than this to do.
const BACKLOG_SECONDS: f64 = 0.15;
/// The limit during a turn, over the speed alone.
const TURN_SPEED: f64 = 1.25;
/// A shallow reader is slowed by the others' trickle and by our own steps, also while it is measured. So its
/// speed alone is a little more than it seems.
const SHALLOW_MARGIN: f64 = 1.05;
/// The kernel hands out this much of a limit at once.
const SLICE_SECONDS: f64 = 0.1;
/// Once a member's turns add up to this, they are held against its estimated speed.
const REVIEW_SECONDS: f64 = 0.8;

#[derive(Debug, Default)]
struct Seat {
    credit_seconds: f64,
    /// How long its turns have taken since the last review, and should have taken.
    took_seconds: f64,
    worth_seconds: f64,
}

#[derive(Debug, Default)]
pub struct Turns {
    current: Option<Id>,
    /// The disk has enough to do. Whatever came now would wait, and spill into later turns.
    is_draining: bool,
    seats: BTreeMap<Id, Seat>,
    /// Those yet to go in this round, last first.
    waiting: Vec<Id>,
    /// Time left before the current turn is cut short, and for which the disk has been idle in it.
    turn_seconds: f64,
    idle_seconds: f64,
    pub seconds: f64,
    /// The time that all the work done so far would have taken its owners alone.
    pub solo_seconds: f64,
}

/// The others are light, or would gain nothing by a turn.
pub fn takes_turns(member: &Member) -> bool {
    member.solo.as_ref().is_none_or(|solo| solo.gains && !solo.is_light())
}

/// The time that a member's latest work would have taken it alone.
pub fn solo_seconds(member: &Member) -> f64 {
    if takes_turns(member) { member.fresh.per(1.0).total_work() / member.solo_work() } else { 0.0 }
}

/// A member's limit in its own turn. A deep queue would otherwise put several turns' worth on the disk at
/// once. A lump must pass without a wait.
pub fn limit_in_turn(member: &Member) -> Option<f64> {
    let is_deep = member.sure_solo().is_none_or(|solo| solo.is_deep) || member.is_lumpy();
    is_deep.then(|| (TURN_SPEED * member.solo_work()).max(1.15 * member.lump_work / SLICE_SECONDS))
}

impl Turns {
    pub fn owner(&self) -> Option<Id> {
        self.current.filter(|_| !self.is_draining)
    }

    /// Charges a step's work, during probes and rescues too.
    pub fn account(&mut self, seconds: f64, members: &Active) {
        self.seconds += seconds;
        for (id, member) in members {
            self.solo_seconds += solo_seconds(member);
            self.seats.entry(*id).or_default().credit_seconds -= solo_seconds(member);
        }
    }

    pub fn follow(&mut self, seconds: f64, members: &mut Active, load: &Load, in_flight: u64) {
        let current = members.iter_mut().find(|(id, _)| Some(*id) == self.current);
        let Some((id, member)) = current else { return self.advance(members) };
        let seat = self.seats.entry(*id).or_default();
        seat.review(seconds, member);
        let backlog_seconds = if is_writer(member) {
            load.backlog_bytes / load.best_write_work()
        } else {
            in_flight as f64 * member.request_work() / member.solo_work()
        };
        // A lump that waits would have passed at once.
        let has_room = in_flight == 0 || member.is_lumpy() && backlog_seconds < BACKLOG_SECONDS;
        let is_quiet = has_room && member.fresh.is_empty() && !self.is_draining;
        self.idle_seconds = if is_quiet { self.idle_seconds + seconds } else { 0.0 };
        self.turn_seconds -= seconds;
        let is_idle = self.idle_seconds > if member.is_lumpy() { IDLE_SECONDS / 2.0 } else { IDLE_SECONDS };
        if is_idle {
            // It has had its chance, so this counts for the time that it will wait.
            member.idle_seconds += ROUND_SECONDS.0;
        }
        let is_over = is_idle || seat.credit_seconds < 0.012 || self.turn_seconds <= 0.0;
        // A queue that does not drain is somebody else's.
        let is_full = backlog_seconds > BACKLOG_SECONDS && self.turn_seconds > -ROUND_SECONDS.1;
        self.is_draining = is_full && (is_over || member.is_lumpy());
        if is_over && !is_full {
            self.advance(members);
        }
    }

    /// When the current turn may be over.
    pub fn step_seconds(&self, members: &Active) -> f64 {
        let owner = members.iter().find(|(id, _)| Some(*id) == self.owner());
        owner.and_then(|(id, member)| Some((self.seats.get(id)?, member))).map_or(0.0, |(seat, member)| {
            // A cache takes the first writes at once.
            let part = if is_writer(member) { 0.4 } else { 1.0 };
            if member.is_lumpy() { 0.0 } else { seat.credit_seconds * part }
        })
    }

    fn advance(&mut self, members: &Active) {
        (self.current, self.is_draining, self.idle_seconds) = (None, false, 0.0);
        for _ in 0..20 {
            while let Some(id) = self.waiting.pop() {
                let credit = self.seats.get(&id).map_or(0.0, |seat| seat.credit_seconds);
                if credit > 0.02 && members.iter().any(|(active, _)| *active == id) {
                    (self.current, self.turn_seconds) = (Some(id), 2.0 * credit + 0.25 + BACKLOG_SECONDS);
                    return;
                }
            }
            self.start_round(members);
        }
    }

    fn start_round(&mut self, members: &Active) {
        let mut takers: Vec<_> = members.iter().filter(|(_, member)| takes_turns(member)).collect();
        // Readers follow readers, so that they have to wait for writes to drain only once.
        takers.sort_by_key(|(_, member)| is_writer(member));
        let parts = || takers.iter().map(|(_, member)| part(member));
        let (sum, smallest) = (parts().sum::<f64>().max(1e-9), parts().fold(1.0, f64::min));
        let round = (SHORTEST_TURN_SECONDS * sum / smallest).clamp(ROUND_SECONDS.0, ROUND_SECONDS.1);
        self.seats.retain(|id, _| takers.iter().any(|(taker, _)| taker == id));
        for (id, member) in &takers {
            let (seat, due) = (self.seats.entry(*id).or_default(), part(member) / sum * round);
            seat.credit_seconds = seat.credit_seconds.clamp(-round, due.max(0.02)) + due;
        }
        self.waiting = takers.iter().rev().map(|(id, _)| *id).collect();
    }
}

impl Seat {
    /// Short turns measure a speed badly, as queues and caches blur their ends, but they show a gross error.
    fn review(&mut self, seconds: f64, member: &mut Member) {
        self.took_seconds += seconds;
        self.worth_seconds += solo_seconds(member);
        if self.took_seconds.max(self.worth_seconds) > REVIEW_SECONDS {
            let is_wrong = !(0.35..4.0).contains(&(self.worth_seconds / self.took_seconds));
            member.solo = member.solo.take().map(|solo| solo.doubted_if(is_wrong && !member.is_lumpy()));
            (self.took_seconds, self.worth_seconds) = (0.0, 0.0);
        }
    }
}

fn part(member: &Member) -> f64 {
    let is_sensitive = !is_writer(member) && member.sure_solo().is_some_and(|solo| !solo.is_deep);
    member.due.part() * if is_sensitive { SHALLOW_MARGIN } else { 1.0 }
}

fn is_writer(member: &Member) -> bool {
    member.per_work(&[Flow::WriteBytes]) > 0.1
}
