//! The tree of groups, and how the scheduler's `control` divides a whole down it.

use std::collections::BTreeMap;
use std::time::Duration;

use iofair_sched::internal::{Claim, Divider, Share};
use iofair_sched::{GroupSettings, Priority, Rates};

/// Names a node for as long as it exists.
pub type Id = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Group,
    /// A cgroup that can be counted and limited.
    Member,
    /// The same, but in no rule: it is promised nothing, and held back only for floors and latency targets.
    Outsider,
    /// A member that has its promises, and is never slowed.
    Protected,
    /// A cgroup that is only counted: it is never slowed, and nobody is for its sake.
    Bystander,
}

impl Role {
    pub fn may_be_slowed(self) -> bool {
        matches!(self, Role::Member | Role::Outsider)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub parent: Option<Id>,
    pub role: Role,
    pub settings: GroupSettings,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree(pub BTreeMap<Id, Node>);

/// What is asked of a whole, in parts of it.
#[derive(Default)]
pub struct Demand {
    /// The most that each member would use.
    pub appetites: BTreeMap<Id, f64>,
    /// What the floors of groups need.
    pub floors: BTreeMap<Id, f64>,
    /// `realtime` counts as no more than `best-effort`.
    pub is_flat: bool,
}

/// Whether they have a floor or a latency target, for which outsiders are held back too.
pub fn guards(settings: &GroupSettings) -> bool {
    settings.latency.is_some() || settings.min != Rates::default()
}

impl Tree {
    /// A node and those above it.
    pub fn lineage(&self, id: Id) -> impl Iterator<Item = (Id, &Node)> {
        let find = |id: Id| Some((id, self.0.get(&id)?));
        std::iter::successors(find(id), move |(_, node)| find(node.parent?))
    }

    pub fn members(&self) -> impl Iterator<Item = Id> {
        self.0.iter().filter(|(_, node)| node.role != Role::Group).map(|(id, _)| *id)
    }

    pub fn is_below(&self, id: Id, group: Id) -> bool {
        self.lineage(id).any(|(above, _)| above == group)
    }

    pub fn is_guard(&self, id: Id) -> bool {
        self.is_member(id) && self.lineage(id).any(|(_, it)| guards(&it.settings))
    }

    pub fn is_member(&self, id: Id) -> bool {
        self.0.get(&id).is_some_and(|it| matches!(it.role, Role::Member | Role::Protected))
    }

    pub fn may_be_slowed(&self, id: Id) -> bool {
        self.0.get(&id).is_some_and(|it| it.role.may_be_slowed())
    }

    /// A cgroup's lineage, as far as its caps apply to it.
    pub fn capping(&self, id: Id) -> impl Iterator<Item = Id> {
        let applies = self.may_be_slowed(id);
        self.lineage(id).map(|(group, _)| group).filter(move |_| applies)
    }

    /// The tightest that a member has.
    pub fn latency_target(&self, id: Id) -> Option<Duration> {
        self.lineage(id).filter_map(|(_, node)| node.settings.latency).min().filter(|_| self.is_member(id))
    }

    /// Whether the policy puts one member before another, when the two have the disk to themselves.
    pub fn outranks(&self, one: Id, other: Id) -> bool {
        if self.is_guard(one) != self.is_guard(other) {
            return self.is_guard(one);
        }
        let appetites = [one, other].map(|it| (it, f64::INFINITY)).into();
        let shares = self.divide(None, &Demand { appetites, ..Demand::default() });
        shares[&one].nominal > 1.01 * shares[&other].nominal
    }

    /// The parts of the members below `top`, and of the groups in between.
    pub fn divide(&self, top: Option<Id>, demand: &Demand) -> BTreeMap<Id, Share> {
        let (mut places, mut claims) = (BTreeMap::new(), Vec::new());
        for &member in demand.appetites.keys() {
            let line =
                self.lineage(member).take_while(|(id, _)| Some(*id) != top && !places.contains_key(id));
            for (id, Node { parent, settings, .. }) in line.collect::<Vec<_>>().into_iter().rev() {
                claims.push(Claim {
                    parent: parent.and_then(|parent| places.get(&parent).copied()),
                    weight: settings.weight.into(),
                    priority: match settings.priority {
                        Priority::Realtime if demand.is_flat => Priority::BestEffort,
                        priority => priority,
                    },
                    floor: demand.floors.get(&id).copied().unwrap_or(0.0),
                    appetite: demand.appetites.get(&id).copied().unwrap_or(f64::INFINITY),
                });
                places.insert(id, claims.len() - 1);
            }
        }
        let mut divider = Divider::default();
        let shares = divider.divide(&claims, 1.0);
        places.into_iter().map(|(id, place)| (id, shares[place])).collect()
    }
}
