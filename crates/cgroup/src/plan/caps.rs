//! Turns caps into limits for each cgroup and direction, which is all that the kernel takes.
//!
//! A cap on a sum is divided by weight among those that press against it. The others get what they use,
//! and room to grow.

use std::collections::BTreeMap;

use super::member::UNLIMITED;
use super::tree::divide;
use super::{Boost, Claim, Id, Load, Member, Node, Tree};
use crate::traffic::{Bound, Flow, Speed, recency};

/// v1 counts requests that still wait for the limit, so this much debt is only apparent.
const TOLERATED_SECONDS: f64 = 0.3;
const MAX_DEBT_SECONDS: f64 = 5.0;

struct Cap {
    bound: Bound,
    burst_seconds: f64,
    credit: f64,
    /// A task that reads and writes in turn waits for both limits, so together they may exceed the cap.
    stretch: f64,
    given: BTreeMap<Id, Speed>,
}

/// The caps of one group on one disk.
pub struct Caps {
    node: Node,
    caps: Vec<Cap>,
    boost: Boost,
    pub members: Vec<Id>,
}

impl Caps {
    /// Keeps what `earlier` has saved up or owes, if the caps are the same.
    pub fn new(node: &Node, earlier: Option<Caps>) -> Option<Caps> {
        let key = |Node { settings: it, .. }: &Node| (it.max, it.burst, it.burst_max, it.watermark);
        if let Some(earlier) = earlier.filter(|earlier| key(&earlier.node) == key(node)) {
            return Some(Caps { members: Vec::new(), ..earlier });
        }
        // The ceiling of a burst is one more cap, which saves nothing up.
        let ceilings = Bound::of_total(node.settings.burst_max).into_iter().map(|bound| Cap::new(bound, 0.0));
        let cap = |bound| Cap::new(bound, node.settings.burst.as_secs_f64());
        let caps: Vec<_> = ceilings.chain(Bound::all(&node.settings.max).into_iter().map(cap)).collect();
        (!caps.is_empty()).then(|| Caps {
            node: node.clone(),
            caps,
            boost: Boost::default(),
            members: Vec::new(),
        })
    }

    pub fn clear(members: &mut BTreeMap<Id, Member>) {
        members.values_mut().for_each(|member| member.cap = UNLIMITED);
    }

    /// Whether its members are together using up a cap.
    pub fn is_reached(&self, members: &BTreeMap<Id, Member>) -> bool {
        self.usage(members) >= 0.75 * self.boost.factor()
    }

    fn usage(&self, members: &BTreeMap<Id, Member>) -> f64 {
        let mut speed = Speed::default();
        self.members.iter().for_each(|id| speed += members[id].speed);
        self.caps.iter().map(|cap| speed.sum(cap.bound.flows) / cap.bound.per_second).fold(0.0, f64::max)
    }

    /// Lowers each member's `cap` to its part of these. Groups further down must have had their turn.
    pub fn apply(
        &mut self,
        seconds: f64,
        id: Id,
        tree: &Tree,
        load: &Load,
        members: &mut BTreeMap<Id, Member>,
    ) {
        let settings = self.node.settings;
        let active: Vec<Id> = self.members.iter().copied().filter(|id| members[id].is_active()).collect();
        if settings.watermark > 0.0 {
            let work = active.iter().map(|id| members[id].work()).sum();
            self.boost.update(seconds, settings.watermark, load, self.usage(members), work);
        }
        for cap in &mut self.caps {
            let active: Vec<_> = active.iter().map(|id| (*id, &members[id])).collect();
            let rate = cap.bound.per_second * self.boost.factor();
            let total = cap.budget(seconds, rate, &active);
            cap.given = cap.divide(total, id, tree, &active);
            for id in &self.members {
                let Some(member) = members.get_mut(id) else { continue };
                for &flow in cap.bound.flows {
                    let given = cap.given.get(id).map_or(total.max(rate), |given| given[flow]);
                    member.cap[flow] = member.cap[flow].min(given);
                }
            }
        }
    }
}

impl Cap {
    fn new(bound: Bound, burst_seconds: f64) -> Cap {
        let credit = bound.per_second * burst_seconds;
        Cap { bound, burst_seconds, credit, stretch: 1.0, given: BTreeMap::new() }
    }

    fn flows_in_use(&self, member: &Member) -> impl Iterator<Item = Flow> {
        let least = 0.02 * member.mix.sum(self.bound.flows);
        self.bound.flows.iter().copied().filter(move |&flow| member.mix[flow] > least)
    }

    /// What may be spent in the next second.
    fn budget(&mut self, seconds: f64, rate: f64, active: &[(Id, &Member)]) -> f64 {
        let sum =
            |speed: fn(&Member) -> Speed| active.iter().map(|(_, it)| speed(it).sum(self.bound.flows)).sum();
        let (spent, speed): (f64, f64) = (sum(|member| member.fresh.per(1.0)), sum(|member| member.mix));
        let depth = rate * self.burst_seconds.max(TOLERATED_SECONDS);
        self.credit = (self.credit + rate * seconds - spent).clamp(-rate * MAX_DEBT_SECONDS, depth);
        let ways: usize = active.iter().map(|(_, member)| self.flows_in_use(member).count()).sum();
        if ways <= 1 && self.burst_seconds == 0.0 {
            // The kernel keeps this cap exactly.
            (self.credit, self.stretch) = (self.credit.max(0.0), 1.0);
            return rate;
        }
        let is_starved =
            ways > active.len() && speed > 0.4 * rate && self.credit > 0.5 * rate * TOLERATED_SECONDS;
        let goal = if is_starved {
            2.0
        } else if self.credit < 0.0 {
            1.0
        } else {
            self.stretch
        };
        self.stretch += (goal - self.stretch) * recency(seconds, 1.5);
        let credit_seconds = self.credit / rate;
        if self.burst_seconds > 0.0 && credit_seconds > 0.0 {
            // Saved credit is let out over a few steps, so that little more than it can be spent.
            return rate + self.credit / TOLERATED_SECONDS;
        }
        rate * self.stretch * (1.0 + (credit_seconds + TOLERATED_SECONDS).min(0.0) / 2.0).max(0.3)
    }

    fn divide(&self, total: f64, id: Id, tree: &Tree, active: &[(Id, &Member)]) -> BTreeMap<Id, Speed> {
        let flows = self.bound.flows;
        let want = |id: Id, member: &Member, flow: Flow| {
            let given = self.given.get(&id).map_or(0.0, |given| given[flow]);
            let speed = member.speed[flow].max(member.mix[flow]);
            if speed > 0.7 * given { total.min(member.cap[flow]) } else { speed }
        };
        let claim = |&(id, member): &(Id, &Member)| {
            let most = self.flows_in_use(member).map(|flow| want(id, member, flow)).sum();
            (id, Claim { least: member.due.floor_work * member.per_work(flows), most })
        };
        let amounts = tree.apportion(Some(id), total, &active.iter().map(claim).collect::<Vec<_>>());
        let spare = total - active.iter().map(|(id, _)| amounts[id]).sum::<f64>();
        let shares = active.iter().map(|&(id, _)| (id, Claim::up_to(total))).collect::<Vec<_>>();
        let shares = tree.apportion(Some(id), total, &shares);
        let one_way = total / self.stretch;
        let part = |&(id, member): &(Id, &Member)| {
            let used: Vec<_> = self.flows_in_use(member).collect();
            let claims: Vec<_> =
                used.iter().map(|&flow| (1.0, Claim::up_to(want(id, member, flow)))).collect();
            let parts = divide(amounts[&id], &claims);
            let mut given = Speed::from_fn(|_| (amounts[&id] + spare).max(shares[&id]).min(one_way));
            for ((&flow, part), (_, claim)) in used.iter().zip(parts).zip(claims) {
                let room = if part < 0.99 * claim.most { part } else { (2.0 * part).min(given[flow]) };
                given[flow] = room.max(part + spare).min(one_way);
            }
            (id, given)
        };
        active.iter().map(part).collect()
    }
}
