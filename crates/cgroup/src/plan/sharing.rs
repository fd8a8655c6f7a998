//! Keeps shares, floors and latency targets on one disk.
//!
//! Members are paced, or take turns where pacing fails. Either is interrupted while one member has the disk
//! for a probe, or to catch up with its floor.

use super::floors::Floors;
use super::level::{LOWEST_FOR_LATENCY, Level, TURN_YIELD, level_of_turns, modest_work};
use super::probing::Probing;
use super::tree::LEAST_PART;
use super::turns::{SHORTEST_TURN_SECONDS, Turns, limit_in_turn, solo_seconds, takes_turns};
use super::{Active, Id, Latency, Load, Member, Solo};
use crate::traffic::{DiskSample, Flow, Speed, recency};

/// Mixing is tried again after this long. Turns that did worse are not tried for a quarter of it.
const TURNS_SECONDS: f64 = 60.0;
/// Pacing has failed when somebody is this far behind, after the level has been low for twice as long.
const FAILURE_SECONDS: f64 = 0.22;
/// Each member waits for a whole round, which would be too long with more of them.
const MAX_TURN_TAKERS: usize = 16;
/// A slice of the kernel's, and the shortest step while the disk changes hands.
pub const STEP_SECONDS: (f64, f64) = (0.025, 0.1);

/// What pacing has lately got done at a low level, in the time that the work would have taken alone.
#[derive(Debug, Default)]
struct Mixing {
    seconds: f64,
    solo_seconds: f64,
}

impl Mixing {
    fn add(&mut self, seconds: f64, solo_seconds: f64) {
        let kept = 1.0 - recency(seconds, 1.5);
        *self = Mixing {
            seconds: kept * self.seconds + seconds,
            solo_seconds: kept * self.solo_seconds + solo_seconds,
        };
    }

    /// About 1 if it is as good as taking turns. `None` until there is enough to go by.
    fn efficiency(&self) -> Option<f64> {
        (self.seconds > 2.0 * FAILURE_SECONDS).then(|| self.solo_seconds / self.seconds)
    }
}

#[derive(Debug, Default)]
pub struct Sharing {
    pub latency: Latency,
    /// How soon the next step is wanted, if that is sooner than usual.
    pub step_seconds: Option<f64>,
    level: Level,
    floors: Floors,
    probing: Probing,
    turns: Option<Turns>,
    /// Those that were there when turns began.
    founders: Vec<Id>,
    mixing: Mixing,
    /// Turns are not tried for this long.
    barred_seconds: f64,
    alone_seconds: f64,
}

impl Sharing {
    pub fn is_probing(&self) -> bool {
        self.probing.owner().is_some()
    }

    pub fn is_taking_turns(&self) -> bool {
        self.turns.is_some()
    }

    /// Whether the disk goes to one member at a time.
    pub fn is_switching(&self) -> bool {
        self.is_taking_turns() || self.owner().is_some()
    }

    fn owner(&self) -> Option<Id> {
        self.probing.owner().or(self.floors.rescued).or_else(|| self.turns.as_ref()?.owner())
    }

    /// Whether a member shows no I/O only because it waits for another's turn to end.
    pub fn makes_wait(&self, id: Id, member: &Member) -> bool {
        self.is_switching()
            && self.owner() != Some(id)
            && member.allowed_work.is_some()
            && !self.floors.is_long()
    }

    pub fn level(&self) -> Option<f64> {
        self.level.value
    }

    /// Sets each member's `allowed_work`.
    pub fn step(&mut self, seconds: f64, disk: &DiskSample, load: &Load, members: &mut Active) {
        self.probing.refill(seconds, members.len() >= 2 && (load.is_contended() || self.is_switching()));
        self.barred_seconds -= seconds;
        if members.len() < 2 {
            return self.step_alone(seconds, disk, load, members);
        }
        self.alone_seconds = 0.0;
        let best_work = load.best_work();
        // The part of this step that counts for pacing or for the current turn.
        let own_seconds = if self.is_probing() || self.floors.rescued.is_some() { 0.0 } else { seconds };
        self.floors.settle(seconds, members, load.is_contended() || self.level.value.is_some());
        if let Some(turns) = &mut self.turns {
            turns.account(seconds, members);
        } else if own_seconds > 0.0 {
            self.level.settle(seconds, members, best_work);
            let done: f64 = members.iter().map(|(_, member)| solo_seconds(member)).sum();
            if self.level.is_low(members) {
                self.mixing.add(seconds, done);
            } else {
                self.mixing = Mixing::default();
            }
        }
        let change = self.probing.follow(seconds, disk, load, members, &self.floors);
        let is_outdated = |level: f64| change < 0.4 && level <= 1.0 || change > 1.5 && level > 1.0;
        if self.level.value.is_some_and(is_outdated) {
            self.mix_again(load, members);
        }
        if !self.is_probing() {
            self.follow(seconds, own_seconds, disk, load, members);
        }
        self.probing.watch(self.owner(), disk, load, members);
        self.step_seconds = self.is_switching().then(|| self.next_look(members));
        let allowed: Vec<_> =
            members.iter().map(|(id, it)| self.allowed_work(*id, it, load, members)).collect();
        members.iter_mut().zip(allowed).for_each(|((_, member), allowed)| member.allowed_work = allowed);
    }

    fn follow(
        &mut self,
        seconds: f64,
        own_seconds: f64,
        disk: &DiskSample,
        load: &Load,
        members: &mut Active,
    ) {
        if self.floors.follow(seconds, members) && self.turns.is_none() {
            self.level.give_way(members);
        }
        match &mut self.turns {
            Some(_) if self.floors.rescued.is_some() => {}
            Some(turns) => {
                if own_seconds > 0.0 {
                    turns.follow(own_seconds, members, load, disk.in_flight);
                }
                self.level.value = Some(level_of_turns(members));
                self.review_turns(load, members);
            }
            None => self.pace(own_seconds, disk, load, members),
        }
        if self.floors.rescued.is_none() {
            self.probing.start_if_due(disk, load, members, &self.level, self.turns.is_some());
        }
    }

    fn next_look(&self, members: &Active) -> f64 {
        let turns = self.turns.as_ref().filter(|_| !self.is_probing() && self.floors.rescued.is_none());
        let seconds = match turns {
            // The probe that watches a turn is not worth a look of its own.
            Some(turns) => turns.step_seconds(members),
            None if self.is_probing() => self.probing.step_seconds(),
            None => STEP_SECONDS.1,
        };
        seconds.clamp(STEP_SECONDS.0, STEP_SECONDS.1)
    }

    fn allowed_work(&self, id: Id, member: &Member, load: &Load, members: &Active) -> Option<f64> {
        let paced = || {
            let allowance = self.level.allowance(member, load.best_work())?;
            Some(allowance * member.unused.repayment())
        };
        if !self.is_switching() {
            return paced().filter(|_| member.is_held);
        }
        let is_turn = !self.is_probing() && self.floors.rescued.is_none();
        if self.owner() == Some(id) {
            return limit_in_turn(member).filter(|_| is_turn);
        }
        let trickle = trickle(member, &load.speed, members.len())?;
        if is_turn && !takes_turns(member) {
            return paced();
        }
        let owner = members.iter().find(|(other, _)| Some(*other) == self.owner()).map(|(_, it)| &**it);
        let floor_work = if self.floors.rescued.is_some() && !self.is_probing() {
            let least =
                if self.floors.is_long() { LEAST_PART * member.due.share * load.best_work() } else { 0.0 };
            least.max(1.05 * member.floor_goal_work * member.floor_debt.repayment().min(1.2))
        } else if self.turns.is_none() {
            // Floors hold through a probe that only confirms a result.
            let is_confirming = owner.is_some_and(|it| it.sure_solo().is_some_and(|solo| !solo.is_doubted()));
            if is_confirming { 1.1 * member.floor_goal_work } else { 0.0 }
        } else {
            // One request at a time takes nothing from a lump, and fills the gaps between two.
            let is_shallow = member.sure_solo().is_some_and(|solo| !solo.is_deep) && !member.is_bulk_writer();
            if is_turn && is_shallow && member.floor_goal_work > 0.0 && is_lumpy(load, members) {
                return None;
            }
            0.0
        };
        Some(trickle.max(floor_work))
    }

    /// A member that has the disk to itself needs no probe.
    fn step_alone(&mut self, seconds: f64, disk: &DiskSample, load: &Load, members: &mut Active) {
        (self.level, self.floors, self.turns, self.step_seconds) = Default::default();
        self.probing.watch(None, disk, load, members);
        self.barred_seconds = 0.0;
        self.alone_seconds = if members.is_empty() { 0.0 } else { self.alone_seconds + seconds };
        for (_, member) in members {
            member.release();
            let is_steady = (member.work() / member.mix.total_work()).ln().abs() < 0.1;
            let is_most = member.speed.bytes() > 0.8 * load.speed.bytes();
            if self.alone_seconds > 1.5 && is_steady && is_most {
                let work = member.work() * (load.speed.bytes() / member.speed.bytes()).min(1.0);
                let mut solo =
                    Solo::new(member, work, load.occupied.min(load.depth()), member.mix.requests());
                solo.is_deep = load.is_deep();
                member.solo = Some(solo);
            }
        }
    }

    fn pace(&mut self, seconds: f64, disk: &DiskSample, load: &Load, members: &mut Active) {
        let best_work = load.best_work();
        for (_, member) in members.iter_mut() {
            let work = member.mix.total_work().min(load.speed.total_work());
            // One step can show that a shallow reader has deepened its queue, before a limit hides that.
            let is_burst = member.fresh[Flow::Reads] > 50 && member.fresh[Flow::Writes] == 0;
            let burst_work =
                if is_burst { member.fresh.per(seconds.max(STEP_SECONDS.1)).total_work() } else { 0.0 };
            member.solo = member.solo.take().map(|solo| {
                let has_deepened = !solo.is_deep && burst_work > 1.8 * solo.work;
                solo.doubted_if(has_deepened)
            });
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
        let may_take_turns = self.barred_seconds <= 0.0 && can_take_turns(members);
        if self.level.value.is_some() || load.is_contended() {
            self.level.steer(seconds, members, best_work, latency, may_take_turns);
        }
        if self.level.value.is_none() {
            return members.iter_mut().for_each(|(_, member)| member.is_held = false);
        }
        let is_behind = members.iter().any(|(_, it)| !it.is_held && self.level.attainment(it) < 0.85);
        self.probing.behind_seconds = if is_behind { self.probing.behind_seconds + seconds } else { 0.0 };
        let is_lumpy = is_lumpy(load, members);
        let debts = members.iter().map(|(_, it)| it.share_debt.seconds().max(it.floor_debt.seconds()));
        let debt_seconds = debts.fold(0.0, f64::max);
        // Turns make everybody wait, so a near miss has to last.
        let enough = TURN_YIELD + if debt_seconds > 2.5 * FAILURE_SECONDS { 0.02 } else { -0.05 };
        let is_poor = load.is_contended() && self.mixing.efficiency().is_some_and(|it| it < enough);
        // No level helps against lumps that outlast a turn.
        if may_take_turns && (is_lumpy || is_poor) && debt_seconds > FAILURE_SECONDS {
            log::debug!("taking turns, as mixing does {:.2?} of a second's work", self.mixing.efficiency());
            self.level.value = Some(level_of_turns(members));
            self.founders = members.iter().filter(|(_, it)| takes_turns(it)).map(|(id, _)| *id).collect();
            self.turns.insert(Turns::default()).follow(0.0, members, load, disk.in_flight);
        }
    }

    /// Goes back to mixing if turns are no better, if the work has changed, and now and then to compare.
    fn review_turns(&mut self, load: &Load, members: &mut Active) {
        let Some(turns) = &self.turns else { return };
        let (is_settled, done) = (turns.seconds > 3.0, turns.solo_seconds / turns.seconds);
        let is_lumpy = is_lumpy(load, members);
        let is_worse = is_settled
            && !is_lumpy
            && self.mixing.efficiency().is_some_and(|it| done < 0.9 * it.min(TURN_YIELD));
        let has_left = |id: &Id| members.iter().all(|(other, _)| other != id);
        // Writeback comes and goes.
        let has_changed = is_settled && !is_lumpy && self.founders.iter().any(has_left);
        let is_over = turns.seconds > TURNS_SECONDS || turns.seconds > 1.0 && load.occupied < 0.1;
        if is_worse || has_changed || is_over || !can_take_turns(members) {
            log::debug!("mixing again; turns did {done:.2}");
            self.barred_seconds = if is_worse { TURNS_SECONDS / 4.0 } else { 0.0 };
            self.mix_again(load, members);
        }
    }

    fn mix_again(&mut self, load: &Load, members: &mut Active) {
        (self.turns, self.mixing) = Default::default();
        self.level.engage(level_of_turns(members), members, load.best_work());
    }
}

fn can_take_turns(members: &Active) -> bool {
    members.len() <= MAX_TURN_TAKERS && members.iter().all(|(_, it)| it.due.latency_seconds.is_none())
}

/// Whether somebody's writes pass their limit in pieces that take the disk as long as a turn.
fn is_lumpy(load: &Load, members: &Active) -> bool {
    members.iter().any(|(_, member)| {
        member.is_lumpy() && member.lump_work > SHORTEST_TURN_SECONDS * load.best_write_work()
    })
}

/// The work left to a member while another has the disk. If iofair is killed just then, it crawls on.
fn trickle(member: &Member, disk: &Speed, crowd: usize) -> Option<f64> {
    let is_small = |flows: &[Flow]| member.mix.sum(flows) < 0.03 * disk.sum(flows);
    let is_light = match &member.solo {
        Some(solo) => solo.is_light(),
        None => is_small(&Flow::BYTES) && is_small(&Flow::REQUESTS) && !member.is_bulk_writer(),
    };
    let work = member.sure_solo().map_or(disk.total_work().min(8.0 * member.mix.total_work()), |it| it.work);
    // On a rotating disk each stray request costs two seeks, however small a part of the work it is.
    let most = member.request_work() * (0.002 * disk.requests()).max(0.4);
    (!is_light && member.due.latency_seconds.is_none()).then(|| most.min(0.03 * work / crowd.max(3) as f64))
}
