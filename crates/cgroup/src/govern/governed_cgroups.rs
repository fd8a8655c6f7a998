//! All the cgroups that are counted and limited, and what it takes to give them back as they were.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use iofair_disk::DeviceNumber;

use super::branch::Branch;
use super::cgroup_tree::CgroupTree;
use super::governed_cgroup::GovernedCgroup;
use super::{Selection, health};
use crate::kernel::{Claims, Record, Version, has_word, is_gone};
use crate::traffic::Limits;
use crate::tree::Id;

/// A cgroup is read at every step until it has been idle this long, and then only in sweeps.
const ACTIVE: Duration = Duration::from_secs(3);
/// A request may wait this long for a low limit.
const RECENT: Duration = Duration::from_secs(60);
const MAX_COMPLAINTS: usize = 1000;

pub struct GovernedCgroups {
    all: BTreeMap<Id, GovernedCgroup>,
    /// By inode.
    ids: BTreeMap<u64, Id>,
    last_id: Id,
    /// Of the recent ones, so that the idle ones cost nothing.
    active_at: BTreeMap<Id, Instant>,
    /// Each is logged once.
    complaints: BTreeSet<String>,
    /// `None` only while it is dropped.
    record: Option<Record>,
    claims: Claims,
}

impl GovernedCgroups {
    pub fn new(record: Record, claims: Claims) -> GovernedCgroups {
        let (all, ids, active_at, complaints) = Default::default();
        GovernedCgroups { all, ids, last_id: 0, active_at, complaints, record: Some(record), claims }
    }

    /// Groups draw on the same ids.
    pub fn new_id(&mut self) -> Id {
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }

    pub fn id_of(&self, inode: u64) -> Option<Id> {
        self.ids.get(&inode).copied()
    }

    pub fn get(&self, id: Id) -> Option<&GovernedCgroup> {
        self.all.get(&id)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut GovernedCgroup> {
        self.all.get_mut(&id)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Id, &GovernedCgroup)> {
        self.all.iter().map(|(id, cgroup)| (*id, cgroup))
    }

    pub fn note_active(&mut self, id: Id, now: Instant) {
        self.active_at.insert(id, now);
    }

    pub fn active(&self, now: Instant) -> Vec<Id> {
        self.active_at.iter().filter(|(_, at)| now - **at < ACTIVE).map(|(id, _)| *id).collect()
    }

    /// Those that are limited, and may still have a request waiting.
    pub fn recently_limited(&mut self, now: Instant) -> Vec<Id> {
        self.active_at.retain(|_, at| now - *at < RECENT);
        self.active_at
            .keys()
            .copied()
            .filter(|id| self.get(*id).is_some_and(|it| !it.applied.is_empty()))
            .collect()
    }

    /// All the I/O of one that `is_newborn` counts.
    pub fn add(&mut self, tree: &CgroupTree, branch: &Branch, is_newborn: bool) -> Option<Id> {
        health::note_progress();
        let (folder, is_matched) = (&branch.folder, !branch.ruling.matches.is_empty());
        let opened = GovernedCgroup::open(tree, branch, is_newborn);
        if let Some(error) = opened.as_ref().err().filter(|_| is_matched && folder.is_there()) {
            self.complain("cannot govern", &folder.path, error);
        }
        let (mut cgroup, id) = (opened.ok()?, self.new_id());
        cgroup.follow(branch, &self.claims);
        self.all.insert(id, cgroup);
        self.ids.insert(folder.inode, id);
        Some(id)
    }

    /// Gives it back its own limits, if it is still there.
    pub fn remove(&mut self, id: Id) {
        health::note_progress();
        let Some((mut cgroup, record)) = self.all.remove(&id).zip(self.record.as_mut()) else { return };
        cgroup.give_back(record, &self.claims);
        self.ids.remove(&cgroup.folder.inode);
        self.active_at.remove(&id);
    }

    /// Keeps those of the selection, and those in `lingering`. `born` are the inodes that are new since the last.
    pub fn renew(
        &mut self,
        tree: &CgroupTree,
        selection: &Selection,
        born: &BTreeSet<u64>,
        lingering: &[Id],
    ) {
        self.enable_controllers(tree, selection);
        let (wanted, is_v2) =
            (BTreeSet::from_iter(&selection.cgroups), tree.rules.hierarchy.version == Version::V2);
        let is_stale =
            |cgroup: &GovernedCgroup| !wanted.contains(&cgroup.folder.inode) || is_v2 && !cgroup.is_there();
        let stale = self.iter().filter(|(id, cgroup)| is_stale(cgroup) && !lingering.contains(id));
        stale.map(|(id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.remove(id));
        for branch in selection.cgroups.iter().map(|inode| &tree.branches[inode]) {
            match self.id_of(branch.folder.inode).and_then(|id| self.all.get_mut(&id)) {
                Some(cgroup) => cgroup.follow(branch, &self.claims),
                None => drop(self.add(tree, branch, born.contains(&branch.folder.inode))),
            }
        }
    }

    /// The kernel charges buffered writes to a cgroup only if it has the memory controller too.
    fn enable_controllers(&mut self, tree: &CgroupTree, selection: &Selection) {
        for parent in selection.parents.iter().map(|inode| &tree.branches[inode].folder) {
            health::note_progress();
            for controller in ["io", "memory"] {
                let is_offered = has_word(&parent.handle().join("cgroup.controllers"), controller);
                let record = self.record.as_mut().filter(|_| is_offered);
                let enabled = record.map_or(Ok(()), |record| record.enable_below(parent, controller));
                if let Some(error) = enabled.err().filter(|error| !is_gone(error)) {
                    self.complain(
                        &format!("cannot enable the {controller} controller below"),
                        &parent.path,
                        &error,
                    );
                }
            }
        }
    }

    /// For new rules: lets go of what an earlier agent or a refused change has claimed, and complains anew.
    pub fn start_afresh(&mut self) {
        self.complaints.clear();
        let claimed = self.all.values().filter(|cgroup| cgroup.is_claimed);
        self.claims.release_all_but(&claimed.map(|cgroup| cgroup.folder.inode).collect());
    }

    /// Puts `ours` in force on a disk, for the sake of `planned`. No limits give it back its own.
    pub fn limit(&mut self, id: Id, disk: DeviceNumber, planned: Limits, ours: Limits) {
        health::note_progress();
        let Some((cgroup, record)) = self.all.get_mut(&id).zip(self.record.as_mut()) else { return };
        if let Err(error) = cgroup.limit(disk, planned, ours, record, &self.claims) {
            let path = cgroup.folder.path.clone();
            self.complain("cannot limit", &path, &error);
        }
    }

    pub fn verify(&mut self, inode: u64) {
        health::note_progress();
        let cgroup = self.id_of(inode).and_then(|id| self.all.get_mut(&id));
        // It may have vanished, and a limit that cannot be written was complained of before.
        let _ = cgroup.zip(self.record.as_mut()).map(|(cgroup, record)| cgroup.verify(record));
    }

    fn complain(&mut self, what: &str, path: &Path, error: &io::Error) {
        let complaint = format!("{what} {path:?}: {error}");
        if self.complaints.len() < MAX_COMPLAINTS && self.complaints.insert(complaint.clone()) {
            log::warn!("{complaint}");
        }
    }
}

impl Drop for GovernedCgroups {
    fn drop(&mut self) {
        // The record needs descriptors to find its cgroups, and no other daemon may come before it is done.
        self.all.clear();
        self.record = None;
        self.claims.release_all_but(&BTreeSet::new());
    }
}
