//! One cgroup that is counted and limited, and the limits that it was given.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use iofair_disk::DeviceNumber;

use super::Match;
use crate::kernel::{Cgroup, Record, Version, is_root, limit_lines, processes};
use crate::tasks::is_dying;
use crate::traffic::{Flow, Limits, Traffic};

/// Only so many of a cgroup's processes are asked whether they have been killed.
const MAX_PROCESSES_ASKED: usize = 64;

/// What a cgroup has on one disk while iofair limits it there.
pub struct Applied {
    /// Its own limits, which stay in force where they are tighter.
    original: Limits,
    pub planned: Limits,
    /// The same, with room for data that has been paid for.
    ours: Limits,
    pub written_at: Instant,
}

pub struct Unit {
    pub path: PathBuf,
    /// Best first. Empty for an outsider.
    pub matches: Vec<Match>,
    pub applied: BTreeMap<DeviceNumber, Applied>,
    pub active_at: Option<Instant>,
    /// A process in it has been killed and cannot go, for this many looks in a row.
    pub dying_looks: u8,
    /// `None` for the kernel's root, whose tasks are held instead.
    cgroup: Option<Cgroup>,
    version: Version,
    inode: u64,
    totals: BTreeMap<DeviceNumber, Traffic>,
    /// The old limits that are on record.
    recorded: BTreeMap<DeviceNumber, Limits>,
}

impl Unit {
    /// Its I/O counts from now on, or if `is_newborn` from its birth.
    pub fn open(path: &Path, version: Version, is_newborn: bool) -> io::Result<Unit> {
        let is_root = is_root(path);
        let mut unit = Unit {
            path: path.into(),
            matches: Vec::new(),
            applied: BTreeMap::new(),
            active_at: None,
            dying_looks: 0,
            cgroup: (!is_root).then(|| Cgroup::open(path, version)).transpose()?,
            version,
            inode: if is_root { path.metadata() } else { limit_file(path, version).metadata() }?.ino(),
            totals: BTreeMap::new(),
            recorded: BTreeMap::new(),
        };
        if !is_newborn {
            unit.new_traffic()?;
        }
        Ok(unit)
    }

    pub fn is_root(&self) -> bool {
        self.cgroup.is_none()
    }

    /// Whether its path still names it, and it still has the controller.
    pub fn is_there(&self) -> bool {
        let file = if self.is_root() { self.path.clone() } else { limit_file(&self.path, self.version) };
        file.metadata().is_ok_and(|file| file.ino() == self.inode)
    }

    /// Its I/O on each disk since the last call.
    pub fn new_traffic(&mut self) -> io::Result<Vec<(DeviceNumber, Traffic)>> {
        let Some(totals) = self.cgroup.as_mut().map(Cgroup::new_traffic).transpose()?.flatten() else {
            return Ok(Vec::new());
        };
        let before = std::mem::replace(&mut self.totals, totals);
        let grown = self
            .totals
            .iter()
            .map(|(disk, total)| (*disk, total.since(&before.get(disk).copied().unwrap_or_default())));
        Ok(grown.filter(|(_, traffic)| !traffic.is_empty()).collect())
    }

    pub fn start_counting(&mut self, disk: DeviceNumber) -> io::Result<()> {
        self.cgroup.as_mut().map_or(Err(io::ErrorKind::Unsupported.into()), |it| it.start_counting(disk))
    }

    /// Puts `ours` in force on a disk, for the sake of `planned`. No limits give it back its own.
    pub fn limit(
        &mut self,
        disk: DeviceNumber,
        planned: Limits,
        ours: Limits,
        record: &mut Record,
    ) -> io::Result<()> {
        let Some(cgroup) = &mut self.cgroup else { return Ok(()) };
        let (original, in_force) = match self.applied.get(&disk) {
            Some(applied) => (applied.original, applied.ours.tightest(&applied.original)),
            None => {
                let original = cgroup.limits(disk, &Flow::ALL)?;
                if self.recorded.insert(disk, original).is_some_and(|earlier| earlier != original) {
                    record.forget_settings(&self.path, disk)?;
                }
                for (file, line) in limit_lines(self.version, disk, &original, &Flow::ALL) {
                    record.note_setting(&self.path, file, line)?;
                }
                (original, original)
            }
        };
        self.applied.insert(disk, Applied { original, planned, ours, written_at: Instant::now() });
        cgroup.set_limits(disk, &in_force, &ours.tightest(&original))?;
        if planned == Limits::default() {
            self.applied.remove(&disk);
        }
        Ok(())
    }

    /// Answers somebody else's write to its limits, as systemd makes when it reloads.
    pub fn verify(&mut self, record: &mut Record) -> io::Result<()> {
        let Some(cgroup) = &mut self.cgroup else { return Ok(()) };
        for (&disk, applied) in &mut self.applied {
            let (found, wanted) =
                (cgroup.limits(disk, &Flow::ALL)?, applied.ours.tightest(&applied.original));
            // A limit that does not weaken ours, or replaces a tighter one of its own, is its own from now on.
            let mut original = applied.original;
            for flow in Flow::ALL.into_iter().filter(|&flow| found[flow] != wanted[flow]) {
                let is_tighter = |limit: Option<u64>| {
                    applied.ours[flow].is_none_or(|ours| limit.is_some_and(|theirs| theirs < ours))
                };
                if is_tighter(found[flow]) || is_tighter(applied.original[flow]) {
                    original[flow] = found[flow];
                }
            }
            if original != std::mem::replace(&mut applied.original, original) {
                record.forget_settings(&self.path, disk)?;
                self.recorded.insert(disk, original);
                for (file, line) in limit_lines(self.version, disk, &original, &Flow::ALL) {
                    record.note_setting(&self.path, file, line)?;
                }
            }
            let wanted = applied.ours.tightest(&original);
            if found != wanted {
                log::warn!(
                    "the limits of {} on {disk} were changed by somebody else; restored",
                    self.path.display()
                );
                cgroup.set_limits(disk, &found, &wanted)?;
            }
        }
        // Limits that were changed while it had its own are not ours to put back.
        for (disk, original) in self.recorded.clone() {
            if !self.applied.contains_key(&disk) && cgroup.limits(disk, &Flow::ALL)? != original {
                record.forget_settings(&self.path, disk)?;
                self.recorded.remove(&disk);
            }
        }
        Ok(())
    }

    pub fn look_for_dying(&mut self) {
        let is_dying = processes(&self.path).into_iter().take(MAX_PROCESSES_ASKED).any(is_dying);
        self.dying_looks = if is_dying { self.dying_looks.saturating_add(1) } else { 0 };
    }
}

/// v2 makes it anew when the controller is switched off and on.
fn limit_file(cgroup: &Path, version: Version) -> PathBuf {
    cgroup.join(if version == Version::V1 { "blkio.throttle.read_bps_device" } else { "io.max" })
}
