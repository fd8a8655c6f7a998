//! What the policy gives each active member, as a part of its speed alone.

use std::collections::BTreeMap;

use iofair_sched::Rates;
use iofair_sched::internal::{Floor, SLOWEST_PACE, Share, Time, Usage, Want};

use super::Member;
use crate::traffic::Flow;
use crate::tree::{Demand, Id, Tree};

/// A member that waits for less of its time asks for no more than it gets.
const HUNGRY: f64 = 0.5;
/// The least of its share that a member keeps, whatever others need. Rounding must leave a quarter.
pub const LEAST_PART: f64 = SLOWEST_PACE * 1.1;
/// A new limit takes about this long to show in a floor.
const LAG: Time = Time::millis(250.0);

#[derive(Debug, Default)]
pub struct Promises {
    /// Of the members that take part in sharing, and of the groups above them.
    pub shares: BTreeMap<Id, Share>,
    /// The same by weights alone, with no floors and no `realtime`.
    flat: BTreeMap<Id, Share>,
    pub floors: BTreeMap<Id, Floor>,
}

impl Promises {
    /// Each member comes with the part of its speed alone that it has just had.
    pub fn review(&mut self, seconds: f64, tree: &Tree, members: &[(Id, &Member, f64)]) {
        let (elapsed, mut tallies) = (Time::seconds(seconds), BTreeMap::<Id, (Usage, Want)>::new());
        for &(id, member, progress) in members {
            let is_hungry = member.waiting() > HUNGRY && !member.is_at_cap();
            for (group, _) in tree.lineage(id).filter(|(_, node)| node.settings.min != Rates::default()) {
                let (usage, want) = tallies.entry(group).or_default();
                want.progress += elapsed * if is_hungry { progress } else { 0.0 };
                for (side, (bytes, requests)) in Flow::SIDES.into_iter().enumerate() {
                    usage.bytes[side] += member.done[bytes];
                    usage.requests[side] += member.done[requests];
                    want.waits[side] |= is_hungry && member.waits_for(side);
                }
            }
        }
        self.floors.retain(|group, _| tallies.contains_key(group));
        for (group, (usage, want)) in tallies {
            let rates = &tree.0[&group].settings.min;
            self.floors.entry(group).or_default().review(elapsed, LAG, rates, &usage, want);
        }
        // A higher class that wants little must leave the rest to the weights below it.
        let appetite = |it: &Member| if it.waiting() > HUNGRY { f64::INFINITY } else { it.waiting() };
        let appetites = members.iter().map(|(id, member, _)| (*id, appetite(member))).collect();
        let demand = Demand { appetites, floors: self.needs(1.0), is_flat: false };
        self.shares = tree.divide(None, &demand);
        self.flat = tree.divide(None, &Demand { is_flat: true, ..demand });
    }

    pub fn least(&self, id: Id) -> f64 {
        LEAST_PART * self.flat[&id].nominal
    }

    /// What the floors need, in parts of `whole`.
    pub fn needs(&self, whole: f64) -> BTreeMap<Id, f64> {
        self.floors.iter().map(|(group, floor)| (*group, floor.need() / whole)).collect()
    }
}
