//! Turns caps into limits for each cgroup and direction, which is all that the kernel takes.
//!
//! A cap on a sum is divided by weight among those that press against it. The others get what they use,
//! and room to grow.

use std::collections::BTreeMap;

use iofair_sched::GroupSettings;

use super::Member;
use crate::traffic::{Bound, Flow, PerFlow, Speed, recency};
use crate::tree::{Demand, Id, Tree};

/// v1 counts requests that still wait for the limit, so this much debt is only apparent.
const TOLERATED_SECONDS: f64 = 0.3;
const MAX_DEBT_SECONDS: f64 = 5.0;

struct Cap {
    bound: Bound,
    burst_seconds: f64,
    credit: f64,
    /// A task that reads and writes in turn waits for both limits, so together they may exceed the cap.
    overlap: f64,
    /// The limits of the active members, and of any other.
    given: BTreeMap<Id, Speed>,
    open: f64,
}

/// The caps of one group on one disk.
pub struct Caps {
    pub settings: GroupSettings,
    /// The watermark's factor on them.
    pub stretch: f64,
    caps: Vec<Cap>,
}

impl Caps {
    /// Keeps what `earlier` has saved up or owes, if the caps are the same.
    pub fn new(settings: GroupSettings, earlier: Option<Caps>) -> Option<Caps> {
        let key = |it: &GroupSettings| (it.max, it.burst, it.burst_max, it.watermark);
        if let Some(earlier) = earlier.filter(|earlier| key(&earlier.settings) == key(&settings)) {
            return Some(earlier);
        }
        // The ceiling of a burst is one more cap, which saves nothing up.
        let ceilings = Bound::of_total(settings.burst_max).into_iter().map(|bound| Cap::new(bound, 0.0));
        let cap = |bound| Cap::new(bound, settings.burst.as_secs_f64());
        let caps: Vec<_> = ceilings.chain(Bound::all(&settings.max).into_iter().map(cap)).collect();
        (!caps.is_empty()).then_some(Caps { settings, stretch: 1.0, caps })
    }

    /// Whether these members are together using up a cap.
    pub fn is_reached<'a>(&self, members: impl Iterator<Item = (Id, &'a Member)>) -> bool {
        let speed: Speed = members.map(|(_, it)| it.mix).sum();
        self.caps.iter().any(|cap| speed.sum(cap.bound.flows) >= 0.7 * self.stretch * cap.bound.per_second)
    }

    /// Whether steps would change nothing while its members do nothing.
    pub fn is_at_rest(&self) -> bool {
        self.stretch == 1.0
            && self.caps.iter().all(|it| it.given.is_empty() && it.credit >= it.depth(it.bound.per_second))
    }

    /// Divides them among the group's active members, whose `cap` has the groups further down in it already.
    pub fn step(&mut self, seconds: f64, id: Id, tree: &Tree, active: &[(Id, &Member)]) {
        for cap in &mut self.caps {
            let rate = cap.bound.per_second * self.stretch;
            cap.spend(seconds, rate, active);
            let total = cap.budget(rate);
            (cap.given, cap.open) = (cap.divide(total, id, tree, active), total.max(rate));
        }
    }

    /// Lowers a member's rates to its part. With `None`, it is one that has been doing nothing.
    pub fn lower(&self, member: Option<Id>, mut rates: Speed) -> Speed {
        for cap in &self.caps {
            let given = member.and_then(|id| cap.given.get(&id)).copied().unwrap_or(PerFlow([cap.open; 4]));
            cap.bound.flows.iter().for_each(|&flow| rates[flow] = rates[flow].min(given[flow]));
        }
        rates
    }
}

impl Cap {
    fn new(bound: Bound, burst_seconds: f64) -> Cap {
        let credit = bound.per_second * burst_seconds;
        let mut cap = Cap { bound, burst_seconds, credit, overlap: 1.0, given: BTreeMap::new(), open: 0.0 };
        cap.open = cap.budget(bound.per_second);
        cap
    }

    fn depth(&self, rate: f64) -> f64 {
        rate * self.burst_seconds.max(TOLERATED_SECONDS)
    }

    fn flows_in_use(&self, member: &Member) -> impl Iterator<Item = Flow> {
        let least = 0.02 * member.mix.sum(self.bound.flows);
        self.bound.flows.iter().copied().filter(move |&flow| member.mix[flow] > least)
    }

    fn spend(&mut self, seconds: f64, rate: f64, active: &[(Id, &Member)]) {
        let spent: f64 = active.iter().map(|(_, it)| it.fresh.sum(self.bound.flows)).sum();
        let speed: f64 = active.iter().map(|(_, it)| it.mix.sum(self.bound.flows)).sum();
        self.credit =
            (self.credit + rate * seconds - spent).clamp(-rate * MAX_DEBT_SECONDS, self.depth(rate));
        let ways: usize = active.iter().map(|(_, member)| self.flows_in_use(member).count()).sum();
        if ways <= 1 && self.burst_seconds == 0.0 {
            // The kernel keeps this cap exactly.
            (self.credit, self.overlap) = (self.credit.max(0.0), 1.0);
        } else if self.credit < 0.0 {
            self.overlap += (1.0 - self.overlap) * recency(seconds, 1.5);
        } else if ways > active.len() && speed > 0.4 * rate && self.credit > 0.5 * rate * TOLERATED_SECONDS {
            self.overlap += (2.0 - self.overlap) * recency(seconds, 1.5);
        }
    }

    /// What may be spent in the next second.
    fn budget(&self, rate: f64) -> f64 {
        if self.burst_seconds > 0.0 && self.credit > 0.0 {
            // Saved credit is let out over a few steps, so that little more than it can be spent.
            return rate + self.credit / TOLERATED_SECONDS;
        }
        rate * self.overlap * (1.0 + (self.credit / rate + TOLERATED_SECONDS).min(0.0) / 2.0).max(0.3)
    }

    fn divide(&self, total: f64, id: Id, tree: &Tree, active: &[(Id, &Member)]) -> BTreeMap<Id, Speed> {
        let want = |id: Id, member: &Member, flow: Flow| {
            let given = self.given.get(&id).map_or(0.0, |given| given[flow]);
            let speed = member.speed[flow].max(member.mix[flow]);
            if speed > 0.7 * given { member.cap.map_or(total, |cap| total.min(cap[flow])) } else { speed }
        };
        let wanted = |id: Id, member: &Member| {
            self.flows_in_use(member).map(|flow| want(id, member, flow)).sum::<f64>()
        };
        let floor = |settings: &GroupSettings| {
            let inside = |it: &Bound| it.flows.iter().all(|flow| self.bound.flows.contains(flow));
            let floors = Bound::all(&settings.min).into_iter().filter(inside);
            floors.map(|it| it.per_second / total).fold(0.0, f64::max)
        };
        let groups = active.iter().flat_map(|(id, _)| tree.lineage(*id));
        let floors = groups.map(|(id, node)| (id, floor(&node.settings))).collect();
        let appetites = active.iter().map(|&(id, member)| (id, wanted(id, member) / total)).collect();
        let demand = Demand { appetites, floors, is_flat: false };
        let shares = tree.divide(Some(id), &demand);
        let amount = |id: &Id| total * shares[id].offered.min(demand.appetites[id]);
        let spare = (total - active.iter().map(|(id, _)| amount(id)).sum::<f64>()).max(0.0);
        let one_way = total / self.overlap;
        let part = |&(id, member): &(Id, &Member)| {
            let amount = amount(&id);
            let mut given = Speed::from_fn(|_| (amount + spare).max(total * shares[&id].due).min(one_way));
            for flow in self.flows_in_use(member) {
                let own = want(id, member, flow);
                // Each direction gets half, and what the other leaves.
                let part = own.min((amount - (wanted(id, member) - own)).max(amount / 2.0));
                let room = if part < 0.99 * own { part } else { (2.0 * part).min(given[flow]) };
                given[flow] = room.max(part + spare).min(one_way);
            }
            (id, given)
        };
        active.iter().map(part).collect()
    }
}
