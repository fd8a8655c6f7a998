//! Slows those who take more than their share of a disk, for as long as somebody else would lack theirs.
//!
//! Others cannot cost a member more than the disk's time that they take, nor more than the time that it waits.
//! While that bound leaves everybody their share, nothing is limited. Otherwise the others are held to their
//! shares, and what the member gains by that shows how much more they can be given.

use std::collections::BTreeMap;

use iofair_sched::internal::{SLOWEST_PACE, SURPRISE};

use super::promises::Promises;
use super::tree::Demand;
use super::window::{Price, Response, STALL_NOISE, Trial, Window};
use super::{Id, Load, Member, Members, Role, Tree};
use crate::traffic::{DiskSample, Flow, Speed};

/// Limits begin once somebody is this far behind so much of their due.
const BEHIND_SECONDS: f64 = 0.5;
const TOLERANCE: f64 = 0.95;
/// Speeds alone are estimates, so a member is left more than its due. For that, the others keep this much of theirs.
const MARGIN: f64 = 1.15;
const KEPT: (f64, f64) = (0.93, 1.0);
/// For a floor or a latency target they keep this much. The kernel's rounding must not take it below a quarter.
const LEAST_PART: f64 = SLOWEST_PACE * 1.1;
/// Limits rise by at most so many disks a second, and go when they add up to `FREE` disks.
const RISE: f64 = 1.0;
const FREE: f64 = 1.5;
/// A member that uses this much of its limit wants more. One that has not for so long loses the limit.
const PRESSING: f64 = 0.7;
const LINGER_SECONDS: f64 = 10.0;
/// A response is trusted for this long after it was measured.
const TRUST_SECONDS: f64 = 30.0;
/// Disks and loads change, so limits are now and then lifted to twice the disk. That takes this long, and may
/// cost a member this part of its time.
const TEST_SECONDS: f64 = 0.6;
const LIFT_PART: f64 = 0.01;
const SHORTEST_SPELL_SECONDS: f64 = 4.0;
const WINDOW_SECONDS: f64 = 3.0;
/// A member may make up for this much of its limit that it did not get to use, at up to half as much again.
const CREDIT_SECONDS: f64 = 3.0;

/// A limit admits a lump of write-back whole, and only a limit on requests spreads its pieces out.
const SPREAD: f64 = 1.5;

/// Write-back that waits for a limit holds up the journal, and so everybody's commits. So a writer that is slowed where
/// it dirties has a wider limit, and at first none, to be rid of what it had dirty.
const BACKSTOP: f64 = 1.5;
const DRAIN_SECONDS: f64 = 3.0;

/// How a member stands. It outlasts the member's pauses.
#[derive(Debug, Default)]
pub struct Standing {
    /// Its speed as a part of its speed alone, at the least.
    pub progress: f64,
    /// The part of the disk's time that it may use.
    pub allowed: Option<f64>,
    /// The same in bytes and requests, as of when it was last active.
    pub ration: Option<Speed>,
    pub dirtying_rate: Option<f64>,
    behind_seconds: f64,
    /// The latest, and how long ago it was measured.
    response: Option<(Response, f64)>,
    /// The bound on its sensitivity that its waits gave while nobody was limited.
    bound: Option<f64>,
    /// Since it last used up its limit, and last was active.
    slack_seconds: f64,
    away_seconds: f64,
    is_pressing: bool,
    credit_seconds: f64,
    /// For how much of the time with this limit its buffered writes have been slowed where they are made.
    held_seconds: f64,
}

impl Standing {
    /// Whether what it dirtied before it was slowed is passing its limit, as write-back does on v1.
    fn is_flooding(&self, own: f64, member: &Member) -> bool {
        self.allowed.is_some_and(|allowed| own > 2.0 * allowed)
            && member.backlog_bytes() > member.served.bytes() / 2.0
    }

    fn sensitivity(&self) -> f64 {
        self.response.map_or(self.bound.unwrap_or(1.0), |(it, _)| it.sensitivity).max(1e-3)
    }
}

#[derive(Debug, Default)]
pub struct Sharing {
    pub standings: BTreeMap<Id, Standing>,
    /// The disk's time that is divided among the members, while any is limited.
    whole: Option<f64>,
    price: Price,
    trial: Trial,
    /// Since limits began or were last lifted. Negative during a lift.
    spell_seconds: f64,
    is_dipping: bool,
    /// The most that the limits were last found to do for a member.
    benefit: Option<f64>,
}

impl Sharing {
    /// Finds each member's progress.
    pub fn measure(&mut self, seconds: f64, disk: &DiskSample, load: &Load, members: &Members) {
        if self.whole.is_none() {
            if self.standings.values().all(|it| it.behind_seconds <= 0.0) {
                self.trial.free = Window::default();
            }
            self.trial.free.note(seconds, disk, members, WINDOW_SECONDS / 3.0);
            self.price =
                Price::new(load.occupied.min(1.0), &load.speed, &members.values().map(|it| it.served).sum());
        } else if self.is_dipping {
            self.trial.low.note(seconds, disk, members, f64::INFINITY);
        } else {
            self.trial.held.note(seconds, disk, members, WINDOW_SECONDS);
            let taken = |window: &Window| self.price.of(&window.speed(|id| self.is_limited(id)));
            // What was queued before a limit came, or passes in a lift, shows more of the disk's speed.
            if self.spell_seconds < 0.0 || taken(&self.trial.held) > TOLERANCE * taken(&self.trial.free) {
                let held = std::mem::take(&mut self.trial.held);
                self.trial.free.add(&held, 1.0);
                self.price = self.trial.free.price();
            }
        }
        self.standings.retain(|id, it| {
            it.response = it.response.map(|(it, age)| (it, age + seconds)).filter(|it| it.1 < TRUST_SECONDS);
            it.away_seconds = if members.contains_key(id) { 0.0 } else { it.away_seconds + seconds };
            it.slack_seconds += seconds;
            it.held_seconds = if it.allowed.is_some() { it.held_seconds } else { 0.0 };
            it.allowed = it.allowed.filter(|_| it.slack_seconds < LINGER_SECONDS);
            it.away_seconds == 0.0 || it.allowed.is_some() || it.response.is_some()
        });
        for (id, member) in members {
            let it = self.standings.entry(*id).or_default();
            let (own, others) = (
                self.price.of(&member.served),
                self.price.of_others(load.speed.total_work(), &member.served),
            );
            if self.whole.is_none() || it.bound.is_none() {
                it.bound = (member.active_seconds > BEHIND_SECONDS || self.whole.is_none())
                    .then(|| (member.waiting() / others.max(1e-3)).min(1.0));
            }
            let response = self.trial.response(*id, &self.price).filter(|_| it.allowed.is_none());
            it.response = response.map(|it| (it, 0.0)).or(it.response);
            let is_outgrown =
                |it: &Response| it.sensitivity < KEPT.0 && member.mix.total_work() > SURPRISE * it.alone;
            if it.response.take_if(|(it, _)| is_outgrown(it)).is_some() {
                // It is doing something else now.
                self.trial.forget(*id);
            }
            if it.allowed.is_none_or(|allowed| own.max(self.price.of(&member.speed)) > PRESSING * allowed) {
                it.slack_seconds = 0.0;
            }
            it.is_pressing =
                it.allowed.is_some() && it.slack_seconds < BEHIND_SECONDS + member.limit_wait_seconds();
            let used_seconds =
                it.allowed.map_or(f64::INFINITY, |allowed| self.price.of(&member.fresh) / allowed);
            let unused_seconds = if it.is_flooding(own, member) { 0.0 } else { seconds - used_seconds };
            it.credit_seconds = (it.credit_seconds + unused_seconds).clamp(-BEHIND_SECONDS, CREDIT_SECONDS);
            it.progress = if it.is_pressing { own } else { own.max(1.0 - it.sensitivity() * others) };
        }
    }

    fn is_limited(&self, id: &Id) -> bool {
        self.standings.get(id).is_some_and(|it| it.allowed.is_some())
    }

    /// Sets each member's `ration`. `paced` is a member with a latency target, and the pace that it needs.
    pub fn steer(
        &mut self,
        seconds: f64,
        tree: &Tree,
        promises: &Promises,
        paced: Option<(Id, f64)>,
        members: &mut Members,
    ) {
        match self.room(seconds, tree, promises, paced, members) {
            Some((whole, protected)) => self.divide(whole, protected, tree, promises, members),
            None => self.standings.values_mut().for_each(|it| it.allowed = None),
        }
        if self.standings.values().all(|it| it.allowed.is_none()) && self.whole.take().is_some() {
            (self.trial, self.spell_seconds, self.benefit) = Default::default();
        }
        let factor = self.test(seconds, paced.is_some(), members);
        for (id, it) in &mut self.standings {
            (it.ration, it.dirtying_rate) = (it.allowed.and(it.ration), it.allowed.and(it.dirtying_rate));
            if let Some(member) = members.get_mut(id) {
                let repayment = 1.0 + it.credit_seconds.max(0.0) / CREDIT_SECONDS / 2.0;
                let is_flooding = it.is_flooding(self.price.of(&member.served), member);
                let factor = if is_flooding && factor <= 1.0 {
                    0.0
                } else {
                    factor * if paced.is_some() { 1.0 } else { repayment }
                };
                let least = promises.flat.get(id).map_or(0.0, |share| LEAST_PART * share.nominal);
                it.ration = it
                    .allowed
                    .map(|allowed| ration((allowed * factor).clamp(least, 2.0), least, member, &self.price));
                it.dirtying_rate = it.ration.map(|rates| rates[Flow::WriteBytes]);
                if let Some(rates) = it.ration.as_mut().filter(|_| member.is_held) {
                    it.held_seconds += seconds;
                    let room = if it.held_seconds < DRAIN_SECONDS { f64::INFINITY } else { BACKSTOP };
                    [Flow::WriteBytes, Flow::Writes].into_iter().for_each(|flow| rates[flow] *= room);
                }
                member.ration = it.ration;
            }
        }
    }

    /// How much of the disk's time there is to divide, and the member that sets that with its part of it.
    fn room(
        &mut self,
        seconds: f64,
        tree: &Tree,
        promises: &Promises,
        paced: Option<(Id, f64)>,
        members: &Members,
    ) -> Option<(f64, Option<(Id, f64)>)> {
        let (mut needs, mut is_behind) = (Vec::new(), paced.is_some());
        for (&id, it) in self.standings.iter_mut() {
            let promised = members.get(&id).zip(promises.shares.get(&id)).filter(|(member, _)| {
                tree.0[&id].role == Role::Member && !member.is_at_cap() && !it.is_pressing
            });
            let Some((member, share)) = promised else {
                it.behind_seconds = 0.0;
                continue;
            };
            let lack = 1.0 - it.progress / (TOLERANCE * share.due);
            it.behind_seconds = (it.behind_seconds + lack.max(-1.0) * seconds).clamp(0.0, BEHIND_SECONDS);
            is_behind |= it.behind_seconds >= BEHIND_SECONDS;
            let rest = 1.0 - share.due;
            let goal = (MARGIN * share.nominal).min(0.5 + share.nominal / 2.0).max(share.due);
            // Where mixing costs the disk time, both sides bear that.
            let kept = (1.0 / (share.due + it.sensitivity() * rest)).clamp(KEPT.0, KEPT.1);
            let mut room = ((1.0 - goal) / it.sensitivity()).max(kept * rest);
            if let Some((_, pace)) = paced.filter(|(paced, _)| *paced == id) {
                room = room.min(pace * (1.0 - share.due * (1.0 - pace) / (1.0 - SLOWEST_PACE)));
            }
            needs.push((room + self.price.of(&member.served), room, id, share.due));
        }
        if self.whole.is_none() && is_behind {
            self.price = self.trial.free.price();
        }
        let most = self.whole.map(|whole| whole + RISE * seconds).or(is_behind.then_some(f64::INFINITY))?;
        let tightest = needs.into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
        let whole = tightest.map_or(most, |(_, room, _, due)| most.min(room + due));
        let protected = tightest.map(|(_, _, id, due)| (id, due));
        (whole - protected.map_or(0.0, |(_, due)| due) < FREE).then_some((whole, protected))
    }

    fn divide(
        &mut self,
        whole: f64,
        protected: Option<(Id, f64)>,
        tree: &Tree,
        promises: &Promises,
        members: &Members,
    ) {
        let sharers = || members.iter().filter(|(id, _)| promises.shares.contains_key(id));
        let mut demand = Demand { floors: promises.needs(whole), ..Demand::default() };
        for (id, member) in sharers() {
            let used =
                if self.standings[id].is_pressing { f64::INFINITY } else { self.price.of(&member.served) };
            demand.appetites.insert(*id, used / whole);
        }
        // The time that is left free for it is its own, however little it does in it.
        let others = protected.map_or(whole, |(_, due)| whole - due);
        demand.appetites.extend(protected.map(|(id, due)| (id, due / whole)));
        let shares = tree.divide(None, &demand);
        let taken = |id: &Id| shares[id].offered.min(demand.appetites[id]) * whole;
        let is_other = |id: &&Id| protected.is_none_or(|(protected, _)| protected != **id);
        let scale = (others / demand.appetites.keys().filter(is_other).map(taken).sum::<f64>()).min(1.0);
        for (id, it) in self.standings.iter_mut().filter(|(id, _)| members.contains_key(id)) {
            let Some(share) = shares.get(id) else {
                it.allowed = None;
                continue;
            };
            let allowed = (share.offered * whole * scale).max(LEAST_PART * promises.flat[id].nominal);
            if it.allowed.is_some() || is_other(&id) && demand.appetites[id] * whole * TOLERANCE > allowed {
                it.allowed = Some(allowed);
            }
        }
        self.whole = Some(whole);
    }

    /// Puts the limits to the test, and returns a factor on them. Once they are known to help, they dip, which shows
    /// how much is left to gain. The less they help, the sooner they are lifted.
    fn test(&mut self, seconds: f64, is_paced: bool, members: &Members) -> f64 {
        let present = || self.standings.iter().filter(|(id, _)| members.contains_key(id)).map(|(_, it)| it);
        let responses = present().filter_map(|it| it.response).filter(|(_, age)| *age == 0.0);
        let benefit = responses.map(|(it, _)| it.benefit).reduce(f64::max);
        self.benefit = benefit.or(self.benefit);
        let spell_seconds =
            (TEST_SECONDS / LIFT_PART * self.benefit.unwrap_or(1.0)).max(SHORTEST_SPELL_SECONDS);
        let is_pressed = present().any(|it| it.is_pressing && it.slack_seconds == 0.0);
        self.spell_seconds += if self.whole.is_some() { seconds } else { 0.0 };
        if is_pressed && !is_paced && self.spell_seconds > spell_seconds {
            (self.trial, self.spell_seconds) = (Trial::default(), -TEST_SECONDS);
        }
        let is_wanted = self.trial.low.seconds > 0.0 || benefit.is_some_and(|it| it > STALL_NOISE);
        self.is_dipping = is_wanted && self.trial.low.seconds < TEST_SECONDS;
        if self.spell_seconds < 0.0 {
            f64::INFINITY
        } else if self.is_dipping {
            0.5
        } else {
            1.0
        }
    }
}

/// The rates at which a member's kind of requests take `allowed` of the disk's time.
fn ration(allowed: f64, least: f64, member: &Member, price: &Price) -> Speed {
    let mut rates = super::member::UNLIMITED;
    for (side, (bytes, _)) in Flow::SIDES.into_iter().enumerate() {
        let (other_bytes, other_requests) = Flow::SIDES[1 - side];
        let other = price.of_side(1 - side, member.mix[other_bytes], member.mix[other_requests]);
        let size = member.request_bytes(side);
        rates[bytes] =
            (allowed - other).max(allowed / 2.0).max(least) * size / price.of_side(side, size, 1.0);
    }
    if member.is_bulk_writer() {
        rates[Flow::Writes] = (SPREAD * rates[Flow::WriteBytes] / member.request_bytes(1)).ceil();
    }
    rates
}

impl std::fmt::Display for Sharing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "whole {:.2?}, {:.1} MB/s", self.whole, 1e-6 / self.price.of_side(0, 1.0, 0.0))?;
        self.standings.iter().try_for_each(|(id, it)| {
            let (progress, sensitivity, allowed) = (it.progress, it.sensitivity(), it.allowed);
            let ration = it.ration.map(|it| it.0.map(|rate| rate.min(1e10).round()));
            write!(f, "; {id} has {progress:.2} by {sensitivity:.2} of {allowed:.2?} {ration:?}")
        })
    }
}
