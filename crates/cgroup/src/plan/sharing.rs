//! Slows those who take more than their share of a disk, for as long as somebody else would lack theirs.
//!
//! Others cannot cost a member more than the disk's time that they take, nor more than the time that it waits.
//! While that bound leaves everybody their share, nothing is limited. Otherwise the others are held to their
//! shares, and what the member gains by that shows how much more they can be given.

use std::collections::BTreeMap;

use iofair_sched::internal::{SLOWEST_PACE, Share};

use super::promises::{LEAST_PART, Promises};
use super::share_state::{BEHIND_SECONDS, ShareState};
use super::trial::Trial;
use super::window::Window;
use super::{Member, Members};
use crate::load::Load;
use crate::price::Price;
use crate::traffic::DiskSample;
use crate::tree::{Demand, Id, Tree};

/// So much of its due counts as all of it.
const TOLERANCE: f64 = 0.95;
/// Speeds alone are estimates, so a member is left this many times its share before others get more than theirs.
const MARGIN: f64 = 1.15;
/// Limits rise by at most one disk a second, and go when they add up to so many.
const FREE: f64 = 1.5;
/// In a lift the limits add up to so many disks: fewer for buffered writes, which would be in the way long after.
const LIFTED: [f64; 2] = [2.0, 1.2];
/// Reads lose about one write's time to each batch of writes. Writes as slow as this go in two slices of five,
/// and a held writer's in passes. Both keep this much of their share, so that they bear half of what is still lost.
const SLOW_WRITE_SECONDS: f64 = 0.005;
const BATCH_PART: f64 = 0.91;
/// A batch goes so many times as fast as the mean, until it is so far ahead of it.
const BATCH_SWING: f64 = 2.1;
const LEAD_SECONDS: f64 = 0.15;

#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub tree: &'a Tree,
    pub promises: &'a Promises,
    /// A member with a latency target, and the pace that it needs.
    pub paced: Option<(Id, f64)>,
}

/// A member that others are slowed for.
#[derive(Clone, Copy)]
struct Need {
    id: Id,
    due: f64,
    /// The part of the disk's time that it can spare them, and that it takes itself.
    room: f64,
    own: f64,
}

#[derive(Debug, Default)]
pub struct Sharing {
    pub states: BTreeMap<Id, ShareState>,
    /// The disk's time that is divided among the members, while any is limited.
    whole: Option<f64>,
    price: Price,
    trial: Trial,
    /// How far the batches of slow writes are ahead of their mean rate, in seconds of it.
    swing_seconds: f64,
    is_in_batch: bool,
}

impl Sharing {
    pub fn is_limiting(&self) -> bool {
        self.whole.is_some()
    }

    /// Finds each member's progress.
    pub fn measure(&mut self, seconds: f64, disk: &DiskSample, load: &Load, members: &Members) {
        if self.is_limiting() {
            let is_limited = |id: &Id| self.states.get(id).is_some_and(|it| it.allowed.is_some());
            self.price = self.trial.note(seconds, disk, members, is_limited).unwrap_or(self.price);
        } else {
            if self.states.values().all(|it| it.behind_seconds == 0.0) {
                self.trial.free = Window::default();
            }
            self.trial.free.note(seconds, disk, members, 2.0 * BEHIND_SECONDS);
            self.price =
                Price::new(load.occupied.min(1.0), &load.speed, &members.values().map(|it| it.served).sum());
        }
        self.states.retain(|id, it| it.age(seconds) || members.contains_key(id));
        for (&id, member) in members {
            let others = self.price.of_others(load.speed.total_work(), &member.served);
            let it = self.states.entry(id).or_default();
            if self.whole.is_none() || it.bound.is_none() && member.active_seconds > BEHIND_SECONDS {
                it.bound = Some((member.waiting() / others.max(1e-3)).min(1.0));
            }
            let response = self.trial.response(id, &self.price).filter(|_| it.allowed.is_none());
            response.inspect(|response| it.learn(*response, self.trial.has_dipped()));
            self.trial.is_stale |= it.outgrow(member, others) && self.whole.is_some();
            it.measure(seconds, member, &self.price, others);
        }
    }

    /// Sets each member's `ration`.
    pub fn steer(&mut self, seconds: f64, terms: Terms, load: &Load, members: &mut Members) {
        let (need, Terms { promises, paced, .. }) = (self.tightest_need(seconds, terms, members), terms);
        let is_behind = paced.is_some() || self.states.values().any(ShareState::is_behind);
        let was_limiting = self.is_limiting();
        if is_behind && !was_limiting {
            self.price = self.trial.free.price();
        }
        let most = self.whole.map(|whole| whole + seconds).or(is_behind.then_some(f64::INFINITY));
        let whole = most.map(|most| need.map_or(most, |it| most.min(it.room + it.due)));
        self.whole = whole.filter(|whole| whole - need.map_or(0.0, |it| it.due) < FREE);
        match self.whole {
            Some(whole) => self.divide(whole, need, terms, members),
            None => self.states.values_mut().for_each(ShareState::release),
        }
        self.whole = self.whole.filter(|_| self.states.values().any(|it| it.allowed.is_some()));
        if was_limiting && !self.is_limiting() {
            self.trial = Trial::default();
        }
        let present = || members.keys().map(|id| &self.states[id]);
        let responses = present().filter_map(|it| it.response).filter(|(_, age)| *age == 0.0);
        // Floors and latency targets are steered by their own results, and a lift would break them.
        let is_steered = paced.is_some() || !promises.floors.is_empty() && !self.trial.is_stale;
        let lags = members.values().any(Member::lags);
        let lift = LIFTED[usize::from(lags)] / present().filter_map(|it| it.allowed).sum::<f64>();
        let may_lift = !is_steered && present().any(|it| it.is_pressing && it.slack_seconds == 0.0);
        let benefit = responses.map(|(it, _)| it.benefit).reduce(f64::max);
        let factor = self.whole.map_or(1.0, |_| self.trial.factor(seconds, benefit, may_lift, lags));
        self.is_in_batch = self.swing_seconds < if self.is_in_batch { LEAD_SECONDS } else { 0.0 };
        let swing = if self.is_in_batch { BATCH_SWING } else { LEAST_PART };
        self.swing_seconds += (swing - 1.0) * seconds.min(LEAD_SECONDS);
        for (id, member) in members {
            let Some(it) = self.states.get_mut(id) else { continue };
            if let Some(allowed) = it.allowed.filter(|_| promises.shares.contains_key(id)) {
                let repayment = it.repayment(member, paced.is_some());
                let swing = if paced.is_none() && is_batched(member, &self.price) { swing } else { 1.0 };
                let part = allowed * if factor.is_finite() { factor * repayment * swing } else { lift };
                it.ration([part, promises.least(*id)], member, &self.price, load);
            }
            member.ration = it.ration;
        }
    }

    /// Notes who is behind, and finds the member that can spare least.
    fn tightest_need(&mut self, seconds: f64, terms: Terms, members: &Members) -> Option<Need> {
        let Terms { tree, promises, paced } = terms;
        let mut needs = Vec::new();
        for (&id, it) in &mut self.states {
            let member = members.get(&id).filter(|it| tree.is_member(id) && !it.is_at_cap());
            let share = promises.shares.get(&id).filter(|_| !it.is_pressing);
            let Some((member, &Share { nominal, due, .. })) = member.zip(share) else {
                it.behind_seconds = 0.0;
                continue;
            };
            let lack = (1.0 - it.progress / (TOLERANCE * due)).max(-1.0);
            it.behind_seconds = (it.behind_seconds + lack * seconds).clamp(0.0, BEHIND_SECONDS);
            let goal = (MARGIN * nominal).min((1.0 + nominal) / 2.0).max(due);
            let mut room = ((1.0 - goal) / it.sensitivity()).max(1.0 - due);
            if let Some((_, pace)) = paced.filter(|(paced, _)| *paced == id) {
                // The slowest pace leaves the others that part of their shares.
                room = room.min(pace * (1.0 - due * (1.0 - pace) / (1.0 - SLOWEST_PACE)));
            }
            needs.push(Need { id, due, room, own: self.price.of(&member.served) });
        }
        needs.into_iter().min_by(|a, b| (a.room + a.own).total_cmp(&(b.room + b.own)))
    }

    fn divide(&mut self, whole: f64, need: Option<Need>, terms: Terms, members: &Members) {
        let Terms { tree, promises, .. } = terms;
        let mut demand = Demand { floors: promises.needs(whole), ..Demand::default() };
        for (id, member) in members.iter().filter(|(id, _)| promises.shares.contains_key(id)) {
            let used = self.price.of(&member.served) / whole;
            demand.appetites.insert(*id, if self.states[id].is_pressing { f64::INFINITY } else { used });
        }
        // The time that is left free for it is its own, however little it does in it.
        demand.appetites.extend(need.map(|it| (it.id, it.due / whole)));
        let (shares, is_other) = (tree.divide(None, &demand), |id: &Id| need.is_none_or(|it| it.id != *id));
        let others = demand.appetites.iter().filter(|(id, _)| is_other(id));
        let taken: f64 = others.map(|(id, appetite)| shares[id].offered.min(*appetite)).sum();
        let scale = whole.min((whole - need.map_or(0.0, |it| it.due)) / taken);
        for (id, it) in self.states.iter_mut().filter(|(id, _)| members.contains_key(id)) {
            // A floor asks for what it loses by itself.
            let is_batched = members[id].is_held || is_batched(&members[id], &self.price);
            let kept = if is_batched && promises.floors.is_empty() { BATCH_PART } else { 1.0 };
            let allowed = shares.get(id).map(|share| (share.offered * scale * kept).max(promises.least(*id)));
            let is_over =
                |allowed: &f64| is_other(id) && demand.appetites[id] * whole * TOLERANCE * kept > *allowed;
            let allowed = allowed.filter(|_| tree.may_be_slowed(*id));
            it.allowed = allowed.filter(|allowed| it.allowed.is_some() || is_over(allowed));
            if it.allowed.is_none() {
                it.release();
            }
        }
    }
}

fn is_batched(member: &Member, price: &Price) -> bool {
    member.is_streaming_writes() && price.of_requests(1, member.request_bytes(1), 1.0) > SLOW_WRITE_SECONDS
}
