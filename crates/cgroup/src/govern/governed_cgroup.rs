//! One cgroup that is counted and limited, and the limits that it was given.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use iofair_disk::DeviceNumber;

use super::branch::Branch;
use super::cgroup_tree::CgroupTree;
use super::ruling::Ruling;
use crate::kernel::process::is_dying;
use crate::kernel::{
    Cgroup, Claims, Folder, Record, UnwrittenBytes, Version, is_gone, limit_lines, processes,
};
use crate::traffic::{Flow, Limits, Traffic};

/// Only so many of a cgroup's processes are asked whether they have been killed.
const MAX_PROCESSES_ASKED: usize = 64;

/// What a cgroup has on one disk while iofair limits it there.
pub struct Applied {
    /// Its own limits, which are on record, and stay in force where they are tighter.
    original: Limits,
    pub planned: Limits,
    /// The same, with room for data that has been paid for.
    ours: Limits,
    in_force: Limits,
    pub written_at: Instant,
}

pub struct GovernedCgroup {
    pub folder: Folder,
    pub ruling: Ruling,
    pub applied: BTreeMap<DeviceNumber, Applied>,
    /// No other daemon may limit it. An outsider is claimed only while it is limited.
    pub is_claimed: bool,
    /// A process in it has been killed and cannot go, for this many looks in a row.
    dying_looks: u8,
    /// `None` for the kernel's root, whose tasks are held instead, and on v2 without the controller.
    cgroup: Option<Cgroup>,
    pub is_root: bool,
    version: Version,
    /// v2 makes `io.max` anew when the controller is switched off and on.
    limit_inode: Option<u64>,
    totals: BTreeMap<DeviceNumber, Traffic>,
}

impl GovernedCgroup {
    /// Its I/O counts from now on, or if `is_newborn` from its birth.
    pub fn open(tree: &CgroupTree, branch: &Branch, is_newborn: bool) -> io::Result<GovernedCgroup> {
        let (folder, version) = (&branch.folder, tree.rules.hierarchy.version);
        let is_root = tree.kernel_root == Some(folder.inode);
        let cgroup = match (!is_root).then(|| Cgroup::open(folder.handle(), version)).transpose() {
            // To switch the controller on would be a change.
            Err(_) if !branch.ruling.is_enforced && tree.rules.has_watched() && folder.is_there() => None,
            opened => opened?,
        };
        let mut opened = GovernedCgroup {
            folder: folder.clone(),
            ruling: Ruling::default(),
            applied: BTreeMap::new(),
            is_claimed: false,
            dying_looks: 0,
            cgroup,
            is_root,
            version,
            limit_inode: limit_inode(folder, version),
            totals: BTreeMap::new(),
        };
        if !is_newborn {
            opened.new_traffic()?;
        }
        Ok(opened)
    }

    /// Takes over its present name and rules.
    pub fn follow(&mut self, branch: &Branch, claims: &Claims) {
        if self.cgroup.as_ref().is_some_and(|cgroup| cgroup.path() != branch.folder.handle()) {
            let Ok(cgroup) = Cgroup::open(branch.folder.handle(), self.version) else { return };
            self.cgroup = Some(cgroup);
        }
        self.folder.clone_from(&branch.folder);
        self.ruling.clone_from(&branch.ruling);
        self.update_claim(claims);
    }

    fn update_claim(&mut self, claims: &Claims) {
        if self.ruling.is_enforced || !self.applied.is_empty() {
            self.is_claimed = self.is_claimed || claims.take(&self.folder).is_ok();
        } else if std::mem::take(&mut self.is_claimed) {
            claims.release(&self.folder);
        }
    }

    /// Only its processes' counters show what it does.
    pub fn lacks_counters(&self) -> bool {
        self.cgroup.is_none() && !self.is_root
    }

    /// Its data that is on its way to a disk. Only v2 tells.
    pub fn writeback_bytes(&self) -> u64 {
        UnwrittenBytes::of(self.folder.handle()).writeback
    }

    /// Whether it still has the controller that it had.
    pub fn is_there(&self) -> bool {
        limit_inode(&self.folder, self.version) == self.limit_inode
    }

    /// Its I/O on each disk since the last call.
    pub fn new_traffic(&mut self) -> io::Result<Vec<(DeviceNumber, Traffic)>> {
        let cgroup = self.cgroup.as_mut().filter(|_| self.folder.is_in_reach());
        let Some(totals) = cgroup.map(Cgroup::new_traffic).transpose()?.flatten() else {
            return Ok(Vec::new());
        };
        let before = std::mem::replace(&mut self.totals, totals);
        let grown = self
            .totals
            .iter()
            .map(|(disk, total)| (*disk, total.since(&before.get(disk).copied().unwrap_or_default())));
        Ok(grown.filter(|(_, traffic)| !traffic.is_empty()).collect())
    }

    pub fn start_counting(&mut self, disk: DeviceNumber) -> bool {
        self.is_claimed && self.cgroup.as_mut().is_some_and(|it| it.start_counting(disk).is_ok())
    }

    /// What it does not get to stays as it was, so the plan asks again.
    pub fn limit(
        &mut self,
        disk: DeviceNumber,
        planned: Limits,
        ours: Limits,
        record: &mut Record,
        claims: &Claims,
    ) -> io::Result<()> {
        let is_lifted = planned == Limits::default();
        if is_lifted && !self.applied.contains_key(&disk)
            || self.cgroup.is_none()
            || !self.folder.is_in_reach()
        {
            return Ok(());
        } else if !self.is_claimed {
            claims.take(&self.folder)?;
            self.is_claimed = true;
        }
        let written = self.write(disk, planned, ours, record);
        let has_gone = written.as_ref().is_err_and(is_gone) && self.folder.is_in_reach();
        if (has_gone || is_lifted && written.is_ok()) && self.applied.remove(&disk).is_some() {
            record.forget_limits(&self.folder, disk);
        }
        self.update_claim(claims);
        written.or_else(|error| if is_gone(&error) { Ok(()) } else { Err(error) })
    }

    fn write(
        &mut self,
        disk: DeviceNumber,
        planned: Limits,
        ours: Limits,
        record: &mut Record,
    ) -> io::Result<()> {
        let Some(cgroup) = &mut self.cgroup else { return Ok(()) };
        let applied = match self.applied.entry(disk) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let original = cgroup.limits(disk, &Flow::ALL)?;
                record
                    .note_limits(&self.folder, disk, limit_lines(self.version, disk, &original, &Flow::ALL))
                    .inspect_err(|_| record.forget_limits(&self.folder, disk))?;
                let (planned, ours) = Default::default();
                entry.insert(Applied {
                    original,
                    planned,
                    ours,
                    in_force: original,
                    written_at: Instant::now(),
                })
            }
        };
        let wanted = ours.tightest(&applied.original);
        if let Err(error) = cgroup.set_limits(disk, &applied.in_force, &wanted) {
            applied.in_force = cgroup.limits(disk, &Flow::ALL).unwrap_or(applied.in_force);
            return Err(error);
        }
        *applied = Applied { planned, ours, in_force: wanted, written_at: Instant::now(), ..*applied };
        Ok(())
    }

    /// What cannot be put back now stays on record.
    pub fn give_back(&mut self, record: &mut Record, claims: &Claims) {
        let is_there = self.folder.is_there() && self.is_there();
        for disk in self.applied.keys().copied().collect::<Vec<_>>() {
            if !is_there || self.write(disk, Limits::default(), Limits::default(), record).is_ok() {
                record.forget_limits(&self.folder, disk);
            }
        }
        if self.is_claimed {
            claims.release(&self.folder);
        }
    }

    /// Answers somebody else's write to its limits, as systemd makes when it reloads.
    pub fn verify(&mut self, record: &mut Record) -> io::Result<()> {
        let Some(cgroup) = self.cgroup.as_mut().filter(|_| self.folder.is_in_reach()) else { return Ok(()) };
        for (&disk, applied) in &mut self.applied {
            let found = cgroup.limits(disk, &Flow::ALL)?;
            // A limit that does not weaken ours, or replaces a tighter one of its own, is its own from now on.
            let mut original = applied.original;
            for flow in Flow::ALL.into_iter().filter(|&flow| found[flow] != applied.in_force[flow]) {
                let is_tighter = |limit: Option<u64>| {
                    applied.ours[flow].is_none_or(|ours| limit.is_some_and(|theirs| theirs < ours))
                };
                if is_tighter(found[flow]) || is_tighter(applied.original[flow]) {
                    original[flow] = found[flow];
                }
            }
            if original != std::mem::replace(&mut applied.original, original) {
                record.note_limits(
                    &self.folder,
                    disk,
                    limit_lines(self.version, disk, &original, &Flow::ALL),
                )?;
            }
            applied.in_force = applied.ours.tightest(&original);
            if found != applied.in_force {
                let path = &self.folder.path;
                log::warn!("the limits of {path:?} on {disk} were changed by somebody else; restored");
                cgroup.set_limits(disk, &found, &applied.in_force)?;
            }
        }
        Ok(())
    }

    /// Whether a killed process has now been seen twice. Only once: it may be stuck for another reason.
    pub fn has_newly_dying(&mut self) -> bool {
        let is_dying = processes(self.folder.handle()).into_iter().take(MAX_PROCESSES_ASKED).any(is_dying);
        self.dying_looks = if is_dying { self.dying_looks.saturating_add(1) } else { 0 };
        self.dying_looks == 2
    }
}

fn limit_inode(folder: &Folder, version: Version) -> Option<u64> {
    let file = (version == Version::V2).then(|| folder.handle().join("io.max"))?;
    Some(file.metadata().ok()?.ino())
}
