//! The plan for one disk: from what its cgroups did, the limits that they get.

use std::collections::{BTreeMap, BTreeSet};

use super::cap_table::CapTable;
use super::latency::Latency;
use super::member::observe;
use super::promises::Promises;
use super::sharing::{Sharing, Terms};
use super::{Member, Members, Observed};
use crate::load::Load;
use crate::traffic::{DiskSample, Limits};
use crate::tree::{Id, Tree};

/// A disk stays guarded this long after a member with a floor or a latency target was active.
const GUARD_SECONDS: f64 = 3.0;

#[derive(Default)]
pub struct DiskPlan {
    pub load: Load,
    /// The active ones only, so that the others cost nothing.
    pub members: Members,
    pub caps: CapTable,
    pub promises: Promises,
    pub sharing: Sharing,
    pub latency: Latency,
    /// Those whose limits may have changed, for the writer to take.
    pub changed: BTreeSet<Id>,
    tree: Tree,
    guarded_seconds: f64,
}

impl DiskPlan {
    pub fn set_tree(&mut self, tree: Tree) {
        self.caps.renew(&tree);
        self.members.retain(|id, _| tree.0.contains_key(id));
        self.sharing.states.retain(|id, _| tree.0.contains_key(id));
        self.sharing.states.iter_mut().filter(|it| !tree.may_be_slowed(*it.0)).for_each(|it| it.1.release());
        self.changed = tree.members().collect();
        self.tree = tree;
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Takes in what the disk and its members did in the last `seconds`, and how long test reads took.
    pub fn step(&mut self, seconds: f64, disk: &DiskSample, seen: &BTreeMap<Id, Observed>, reads: &[f64]) {
        self.load.update(seconds, disk);
        for (id, _) in seen.iter().filter(|(id, it)| !it.traffic.is_empty() && self.tree.0.contains_key(id)) {
            self.members.entry(*id).or_default();
        }
        self.changed.extend(self.members.keys().chain(self.sharing.states.keys()));
        observe(&mut self.members, seconds, disk, &self.load, seen);
        self.members.retain(|_, member| member.is_active());
        self.changed.extend(self.caps.step(seconds, &self.tree, &self.load, &mut self.members));

        let has_guard = self.members.keys().any(|id| self.tree.is_guard(*id));
        self.guarded_seconds = if has_guard { GUARD_SECONDS } else { self.guarded_seconds - seconds };
        self.sharing.measure(seconds, disk, &self.load, &self.members);
        let takes_part = |id| self.tree.is_member(id) || self.is_guarded() && self.tree.may_be_slowed(id);
        let sharers = self.members.iter().filter(|(id, _)| takes_part(**id));
        let sharers = Vec::from_iter(sharers.map(|(id, it)| (*id, it, self.sharing.states[id].progress)));
        self.promises.review(seconds, &self.tree, &sharers);
        self.latency.step(seconds, disk, reads, &self.tree, &self.members);
        let terms = Terms { tree: &self.tree, promises: &self.promises, paced: self.latency.paced };
        self.sharing.steer(seconds, terms, &self.load, &mut self.members);
        let states = self.sharing.states.iter();
        let stand = states.map(|(id, it)| (id, it.progress, it.sensitivity(), it.dirtying_rate));
        log::trace!("{:.2?}, pace {:.2?}", Vec::from_iter(stand), self.latency.paced);
    }

    pub fn below(&self, group: Id) -> impl Iterator<Item = (Id, &Member)> + Clone {
        self.members.iter().map(|(id, it)| (*id, it)).filter(move |(id, _)| self.tree.is_below(*id, group))
    }

    /// Whether a member with a floor or a latency target has lately been active.
    pub fn is_guarded(&self) -> bool {
        self.guarded_seconds > 0.0
    }

    pub fn lags(&self) -> bool {
        self.members.values().any(Member::lags)
    }

    pub fn limits(&self, id: Id) -> Limits {
        let ration = self.sharing.states.get(&id).and_then(|it| it.ration);
        self.caps(id).tightest(&ration.map(|it| Limits::of(&it)).unwrap_or_default())
    }

    /// Its limits without those for the sake of sharing.
    pub fn caps(&self, id: Id) -> Limits {
        let active = self.members.get(&id).and_then(|it| it.cap);
        Limits::of(&active.unwrap_or_else(|| self.caps.of_idle(&self.tree, id)))
    }

    /// The bytes a second that it may dirty, while that is slowed for another's sake.
    pub fn dirtying_rate(&self, id: Id) -> Option<f64> {
        self.sharing.states.get(&id)?.dirtying_rate
    }
}
