//! The record of what iofair changed, written before each change so that any later iofair can undo it.

mod change;
mod file;
mod restore;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use iofair_disk::DeviceNumber;

pub use self::change::Restored;
use self::change::{AnyPath, Change, Changes};
pub(super) use self::file::make_private;
use self::file::{EXTENSION, RecordFile};
pub use self::restore::{restore, restore_killed};
use super::{Folder, has_word, write_setting};

const RETRY_PAUSE: Duration = Duration::from_millis(5);
/// The file is written anew, without what no longer stands, when it has doubled and grown by this much.
const SLACK_LINES: usize = 256;

/// The changes of this process. Dropping it undoes them.
pub struct Record {
    folder: PathBuf,
    name: PathBuf,
    file: Option<RecordFile>,
    changes: Changes,
    /// The file's length at which it is next written anew. Zero after a write that failed.
    rewrite_at: usize,
}

impl Record {
    /// Undoes what dead processes left in `folder`, and starts a record there.
    pub fn start(folder: &Path) -> io::Result<Record> {
        Self::start_as(folder, std::process::id().to_string())
    }

    /// For a process that undoes its changes as soon as its parent is gone. Others then wait for that.
    pub fn start_for_parent(folder: &Path) -> io::Result<Record> {
        Self::start_as(folder, format!("{}-{}", std::process::id(), std::os::unix::process::parent_id()))
    }

    fn start_as(folder: &Path, owner: String) -> io::Result<Record> {
        let named = |error: io::Error| {
            let message = format!("cannot record old settings in {}: {error}", folder.display());
            io::Error::new(error.kind(), message)
        };
        make_private(folder).map_err(named)?;
        if let undone @ 1.. = restore(folder).map_err(named)?.undone {
            log::info!("undid {undone} cgroup changes left by an iofair that was killed");
        }
        let born = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let (name, changes) = (PathBuf::from(format!("{born}-{owner}.{EXTENSION}")), Changes::default());
        let file = Some(RecordFile::save(folder, &name, &changes).map_err(named)?);
        Ok(Record { folder: folder.into(), name, file, changes, rewrite_at: SLACK_LINES })
    }

    /// Notes the line that restores a control file. Call it before the first write.
    pub fn note_setting(&mut self, cgroup: &Path, file: &str, old: String) -> io::Result<()> {
        self.note(vec![setting(&Folder::open(cgroup)?, (file, old))])
    }

    /// Notes the files and lines that restore a cgroup's limits on a disk, in place of any earlier ones.
    pub fn note_limits(
        &mut self,
        cgroup: &Folder,
        disk: DeviceNumber,
        old: Vec<(&str, String)>,
    ) -> io::Result<()> {
        let unset = Change::Unset { inode: cgroup.inode, disk: disk.to_string() };
        self.note([unset].into_iter().chain(old.into_iter().map(|line| setting(cgroup, line))).collect())
    }

    /// For limits that have been put back, or whose cgroup has gone.
    pub fn forget_limits(&mut self, cgroup: &Folder, disk: DeviceNumber) {
        // The next write makes up for one that fails.
        let _ = self.note_limits(cgroup, disk, Vec::new());
    }

    /// Makes a cgroup for processes that come from `home`.
    pub fn create_cgroup(&mut self, cgroup: &Path, home: &Path) -> io::Result<()> {
        let home = (cgroup.parent() != Some(home)).then(|| AnyPath(home.into()));
        self.note(vec![Change::Created { cgroup: cgroup.into(), home }])?;
        fs::create_dir(cgroup)
    }

    /// Moves processes into a new child of their cgroup.
    pub fn move_aside(&mut self, cgroup: &Path, pids: &[i32]) -> io::Result<()> {
        self.note(vec![Change::Aside { cgroup: cgroup.into() }])?;
        fs::create_dir(cgroup)?;
        pids.iter().try_for_each(|pid| write_setting(&cgroup.join("cgroup.procs"), &pid.to_string()))
    }

    /// Gives the children of a v2 cgroup a controller, unless they have it.
    pub fn enable(&mut self, cgroup: &Path, controller: &str) -> io::Result<()> {
        self.enable_below(&Folder::open(cgroup)?, controller)
    }

    pub fn enable_below(&mut self, cgroup: &Folder, controller: &str) -> io::Result<()> {
        let control = cgroup.handle().join("cgroup.subtree_control");
        if has_word(&control, controller) {
            return Ok(());
        }
        let (cgroup, inode) = (cgroup.path.clone(), Some(cgroup.inode));
        let change = Change::Enabled { cgroup, inode, controller: controller.into() };
        let noted = self.note(vec![change.clone()]);
        noted.and_then(|()| write_setting(&control, &format!("+{controller}"))).inspect_err(|_| {
            self.changes.others.retain(|each| *each != change);
            let _ = self.rewrite();
        })
    }

    /// After an error they must not be made, as nothing would undo them after a kill.
    fn note(&mut self, changes: Vec<Change>) -> io::Result<()> {
        let file = self.file.as_mut().filter(|file| file.lines < self.rewrite_at);
        let is_written = file.is_some_and(|file| file.append(&changes).is_ok());
        if !is_written {
            self.changes.weed();
        }
        changes.into_iter().for_each(|change| self.changes.add(change));
        if is_written { Ok(()) } else { self.rewrite() }
    }

    fn rewrite(&mut self) -> io::Result<()> {
        self.rewrite_at = 0;
        let file = RecordFile::save(&self.folder, &self.name, &self.changes).map_err(|error| {
            io::Error::other(format!("cannot record old settings in {}: {error}", self.folder.display()))
        })?;
        (self.rewrite_at, self.file) = (2 * file.lines + SLACK_LINES, Some(file));
        Ok(())
    }
}

fn setting(cgroup: &Folder, (file, old): (&str, String)) -> Change {
    Change::Set { cgroup: cgroup.path.clone(), inode: cgroup.inode, file: file.into(), old }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Some(file) = self.file.take() else { return };
        if self.rewrite_at == 0 || !file.path.exists() {
            // The file is behind, or somebody has emptied the folder, but we still remember.
            self.changes.undo(&[], &mut Restored::default());
            let _ = fs::remove_file(&file.path);
            return;
        }
        drop(file);
        if let Err(error) = restore(&self.folder) {
            log::error!("cannot restore the settings in {}: {error}", self.folder.display());
        }
    }
}

#[cfg(test)]
mod tests;
