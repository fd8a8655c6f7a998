//! The tree of groups, and how an amount is divided down it.

use std::collections::BTreeMap;

use iofair_sched::{GroupSettings, Priority, Rates};

/// Names a node for as long as it exists.
pub type Id = u32;

/// However priorities are set, a claim keeps this part of what its weight alone would give it.
pub const LEAST_PART: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Group,
    /// A cgroup that can be counted and limited.
    Member,
    /// The same, but in no rule: it is promised nothing, and held back only for floors and latency targets.
    Outsider,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub parent: Option<Id>,
    pub role: Role,
    pub settings: GroupSettings,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree(pub BTreeMap<Id, Node>);

/// The least and the most that somebody is to get.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    pub least: f64,
    pub most: f64,
}

impl Claim {
    pub fn up_to(most: f64) -> Claim {
        Claim { least: 0.0, most }
    }
}

impl Tree {
    /// A node and those above it.
    pub fn lineage(&self, id: Id) -> impl Iterator<Item = (Id, &Node)> {
        let find = |id: Id| Some((id, self.0.get(&id)?));
        std::iter::successors(find(id), move |(_, node)| find(node.parent?))
    }

    /// Whether it comes under a floor or a latency target, for which outsiders are held back too.
    pub fn is_guard(&self, id: Id) -> bool {
        self.lineage(id).any(|(_, it)| it.settings.latency.is_some() || it.settings.min != Rates::default())
    }

    /// Divides `total` among members below `top`, by priority and weight at each level. What one does not
    /// claim goes to its siblings first. The result has the groups in between too.
    pub fn apportion(&self, top: Option<Id>, total: f64, members: &[(Id, Claim)]) -> BTreeMap<Id, f64> {
        let mut families = BTreeMap::<Option<Id>, BTreeMap<Id, Claim>>::new();
        for (member, claim) in members {
            for (id, node) in self.lineage(*member).take_while(|(id, _)| Some(*id) != top) {
                let sum = families.entry(node.parent).or_default().entry(id).or_default();
                sum.least += claim.least.min(claim.most);
                sum.most += claim.most;
            }
        }
        let (mut amounts, mut pending) = (BTreeMap::new(), vec![(top, total)]);
        while let Some((parent, total)) = pending.pop() {
            let Some(family) = families.get(&parent) else { continue };
            let settings = |id| &self.0[id].settings;
            let weights: f64 = family.keys().map(|id| f64::from(settings(id).weight)).sum();
            let ranked = family.iter().map(|(id, claim)| {
                let weight = f64::from(settings(id).weight);
                let least = claim.least.max(LEAST_PART * total * weight / weights).min(claim.most);
                let rank = match settings(id).priority {
                    Priority::Realtime => 1e8,
                    Priority::Idle => 1e-8,
                    _ => 1.0,
                };
                (weight * rank, Claim { least, most: claim.most })
            });
            for (&id, amount) in family.keys().zip(divide(total, &ranked.collect::<Vec<_>>())) {
                amounts.insert(id, amount);
                pending.push((Some(id), amount));
            }
        }
        amounts
    }
}

/// Gives each weight the same multiple, within its claim. If `total` is short, the least amounts shrink.
pub fn divide(total: f64, claims: &[(f64, Claim)]) -> Vec<f64> {
    if let [(_, only)] = claims {
        return vec![total.min(only.most)];
    }
    let at = |level: f64| claims.iter().map(move |(weight, it)| (level * weight).max(it.least).min(it.most));
    let (mut low, mut high) = (total * 1e-18, total * 1e9);
    for _ in 0..28 {
        let middle = (low * high).sqrt();
        if at(middle).sum::<f64>() > total { high = middle } else { low = middle }
    }
    let scale = (total / at(low).sum::<f64>()).min(1.0);
    at(low).map(|amount| amount * scale).collect()
}
