//! The record of what iofair changed, written before each change so that any later iofair can undo it.
//!
//! A record is a file of JSON lines: a [`Header`], then one [`Change`] a line. Its owner holds a lock on
//! it for life, so a record that can be locked was left by a process that died.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use iofair_disk::DeviceNumber;
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use super::hierarchy::has_word;
use super::{children, is_gone, processes, write_setting};

const VERSION: u32 = 1;
const EXTENSION: &str = "undo";
const ORPHAN_PATIENCE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(5);

#[derive(Serialize, Deserialize, PartialEq)]
struct Header {
    version: u32,
    /// Kernel settings end with the boot, even if the folder does not.
    boot: String,
}

impl Header {
    fn current() -> Header {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Header { version: VERSION, boot: boot.trim().into() }
    }
}

/// The variants are in the order in which they are undone.
#[derive(Serialize, Deserialize, Clone, PartialEq)]
#[serde(tag = "change", rename_all = "kebab-case")]
enum Change {
    /// Writing `old` undoes it. `inode` tells the cgroup from a later one of the same name.
    Set {
        cgroup: PathBuf,
        inode: u64,
        file: String,
        old: String,
    },
    /// Its processes go back to `home`, or else to its parent.
    Created {
        cgroup: PathBuf,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        home: Option<PathBuf>,
    },
    Enabled {
        cgroup: PathBuf,
        controller: String,
    },
    /// A cgroup made so that its parent could be emptied, as v2 demands before a controller is enabled.
    Refuge {
        cgroup: PathBuf,
    },
}

impl Change {
    fn cgroup(&self) -> &Path {
        let (Change::Set { cgroup, .. }
        | Change::Created { cgroup, .. }
        | Change::Enabled { cgroup, .. }
        | Change::Refuge { cgroup }) = self;
        cgroup
    }

    fn order(&self) -> u8 {
        match self {
            Change::Set { .. } => 0,
            Change::Created { .. } => 1,
            Change::Enabled { .. } => 2,
            Change::Refuge { .. } => 3,
        }
    }

    fn is_moot(&self) -> bool {
        let found = fs::metadata(self.cgroup()).ok().map(|folder| folder.ino());
        match self {
            Change::Set { inode, .. } => found != Some(*inode),
            _ => found.is_none(),
        }
    }

    fn undo(&self) -> io::Result<()> {
        match self {
            Change::Set { cgroup, file, old, .. } => write_setting(&cgroup.join(file), old),
            Change::Enabled { cgroup, controller } if is_relied_on(cgroup, controller) => {
                log::info!(
                    "{controller} stays enabled below {}, where somebody has set limits",
                    cgroup.display()
                );
                Ok(())
            }
            Change::Enabled { cgroup, controller } => {
                write_setting(&cgroup.join("cgroup.subtree_control"), &format!("-{controller}"))
            }
            Change::Created { cgroup, home: Some(home) } if home.exists() => dissolve(cgroup, home),
            Change::Created { cgroup, .. } | Change::Refuge { cgroup } => {
                dissolve(cgroup, cgroup.parent().unwrap_or(cgroup))
            }
        }
    }
}

/// Whether a child has a setting that switching the controller off would wipe.
fn is_relied_on(cgroup: &Path, controller: &str) -> bool {
    const DEFAULTS: [(&str, &str); 9] = [
        ("memory.max", "max"),
        ("memory.high", "max"),
        ("memory.swap.max", "max"),
        ("memory.low", "0"),
        ("memory.min", "0"),
        ("io.max", ""),
        ("io.latency", ""),
        ("io.weight", "default 100"),
        ("io.bfq.weight", "default 100"),
    ];
    let is_set = |child: &PathBuf| {
        let mut files = DEFAULTS.iter().filter(|(file, _)| file.starts_with(controller));
        files.any(|(file, default)| {
            fs::read_to_string(child.join(file)).is_ok_and(|text| text.trim() != *default)
        })
    };
    children(cgroup).iter().any(is_set)
}

/// Removes a cgroup and those below it, and moves their processes to `home`.
fn dissolve(cgroup: &Path, home: &Path) -> io::Result<()> {
    children(cgroup).iter().try_for_each(|child| dissolve(child, home))?;
    // A process can fork while it is being moved, and one that is exiting cannot be moved.
    for _ in 0..200 {
        for pid in processes(cgroup) {
            let _ = write_setting(&home.join("cgroup.procs"), &pid.to_string());
        }
        match fs::remove_dir(cgroup) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                std::thread::sleep(RETRY_PAUSE);
            }
            done => return done,
        }
    }
    fs::remove_dir(cgroup)
}

/// The changes of this process. Dropping it undoes them.
pub struct Record {
    folder: PathBuf,
    path: PathBuf,
    file: Option<File>,
    changes: Vec<Change>,
    /// The number of changes at which those of vanished cgroups are next weeded out.
    weed_at: usize,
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
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(named)?;
        if let undone @ 1.. = restore(folder).map_err(named)?.undone {
            log::info!("undid {undone} cgroup changes left by an iofair that was killed");
        }
        let born = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let path = folder.join(format!("{born}-{owner}.{EXTENSION}"));
        let file = Some(save(&path, &[]).map_err(named)?);
        Ok(Record { folder: folder.into(), path, file, changes: Vec::new(), weed_at: 256 })
    }

    /// Notes the line that restores a control file. Call it before the first write.
    pub fn note_setting(&mut self, cgroup: &Path, file: &str, old: String) -> io::Result<()> {
        let inode = fs::metadata(cgroup)?.ino();
        self.note(Change::Set { cgroup: cgroup.into(), inode, file: file.into(), old })
    }

    /// Takes back the notes about one disk.
    pub fn forget_settings(&mut self, folder: &Path, disk: DeviceNumber) -> io::Result<()> {
        let start = format!("{disk} ");
        self.changes.retain(|it| !matches!(it, Change::Set { cgroup, old, .. } if cgroup == folder && old.starts_with(&start)));
        self.file = Some(save(&self.path, &self.changes)?);
        Ok(())
    }

    /// Makes a cgroup for processes that come from `home`.
    pub fn create_cgroup(&mut self, cgroup: &Path, home: &Path) -> io::Result<()> {
        let home = (cgroup.parent() != Some(home)).then(|| home.into());
        self.note(Change::Created { cgroup: cgroup.into(), home })?;
        fs::create_dir(cgroup)
    }

    /// Moves processes into a new child of their cgroup.
    pub fn take_refuge(&mut self, cgroup: &Path, pids: &[i32]) -> io::Result<()> {
        self.note(Change::Refuge { cgroup: cgroup.into() })?;
        fs::create_dir(cgroup)?;
        pids.iter().try_for_each(|pid| write_setting(&cgroup.join("cgroup.procs"), &pid.to_string()))
    }

    /// Gives the children of a v2 cgroup a controller, unless they have it.
    pub fn enable(&mut self, cgroup: &Path, controller: &str) -> io::Result<()> {
        let control = cgroup.join("cgroup.subtree_control");
        if has_word(&control, controller) {
            return Ok(());
        }
        let change = Change::Enabled { cgroup: cgroup.into(), controller: controller.into() };
        self.note(change.clone())?;
        write_setting(&control, &format!("+{controller}")).inspect_err(|_| {
            self.changes.retain(|each| *each != change);
            self.file = save(&self.path, &self.changes).ok().or(self.file.take());
        })
    }

    fn note(&mut self, change: Change) -> io::Result<()> {
        if self.changes.contains(&change) {
            return Ok(());
        }
        if self.changes.len() >= self.weed_at {
            self.changes.retain(|change| !change.is_moot());
            self.weed_at = 2 * self.changes.len() + 256;
            self.file = Some(save(&self.path, &self.changes)?);
        }
        if let Some(file) = &mut self.file {
            file.write_all(&line(&change)?)?;
        }
        self.changes.push(change);
        Ok(())
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.file = None;
        let restored = if self.path.exists() {
            restore(&self.folder).map(drop)
        } else {
            // Somebody has emptied the folder, but we still remember.
            undo_all(&mut self.changes, &[], &mut Restored::default());
            Ok(())
        };
        if let Err(error) = restored {
            log::error!("cannot restore the settings in {}: {error}", self.path.display());
        }
    }
}

fn line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(value)?;
    bytes.push(b'\n');
    Ok(bytes)
}

/// Replaces a record in one step, and returns it locked.
fn save(path: &Path, changes: &[Change]) -> io::Result<File> {
    let draft = path.with_extension("new");
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    flock(&file, FlockOperation::LockExclusive)?;
    file.write_all(&line(&Header::current())?)?;
    changes.iter().try_for_each(|change| file.write_all(&line(change)?))?;
    fs::rename(draft, path)?;
    Ok(file)
}

/// A last line that was cut short is skipped: its change had not been made yet.
fn load(text: &str) -> Result<Vec<Change>, String> {
    let mut lines = text.lines();
    match serde_json::from_str::<Header>(lines.next().unwrap_or_default()) {
        Ok(header) if header.version != VERSION => Err(format!(
            "it has version {}; run `iofair restore` of the release that wrote it",
            header.version
        )),
        Ok(header) if header != Header::current() => Ok(Vec::new()),
        Ok(_) => Ok(lines.filter_map(|line| serde_json::from_str(line).ok()).collect()),
        Err(error) => Err(format!("{error}; remove it")),
    }
}

/// What [`restore`] did.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Restored {
    pub undone: usize,
    /// Each has been logged, and stays on record.
    pub failed: usize,
}

/// Undoes the changes of every iofair that no longer runs.
pub fn restore(folder: &Path) -> io::Result<Restored> {
    let mut restored = Restored::default();
    let guard =
        match OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY).open(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(restored),
            opened => opened?,
        };
    // Records name files to write to, so nobody else may be able to plant one.
    let owner = guard.metadata()?;
    if owner.uid() != rustix::process::geteuid().as_raw() || owner.mode() & 0o022 != 0 {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "the folder is not private to this user",
        ));
    }
    let began = Instant::now();
    flock(&guard, FlockOperation::LockExclusive)?;
    while records_in(folder)?.iter().any(|path| is_ending(path)) && began.elapsed() < ORPHAN_PATIENCE {
        flock(&guard, FlockOperation::Unlock)?;
        std::thread::sleep(RETRY_PAUSE);
        flock(&guard, FlockOperation::LockExclusive)?;
    }
    let (mut live, mut dead) = (Vec::new(), Vec::new());
    for path in records_in(folder)?.into_iter().rev() {
        let file = File::open(&path)?;
        let is_free = flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok();
        // Its owner lets go of a record only to replace it.
        let is_dead = is_free && file.metadata()?.nlink() > 0;
        match load(&String::from_utf8_lossy(&fs::read(&path)?)) {
            Ok(changes) if is_dead => dead.push((path, changes)),
            Ok(changes) => live.extend(changes),
            Err(why) if is_dead => {
                log::warn!("cannot restore the settings in {}: {why}", path.display());
                restored.failed += 1;
            }
            Err(_) => {}
        }
    }
    for (path, mut changes) in dead {
        undo_all(&mut changes, &live, &mut restored);
        if changes.is_empty() { fs::remove_file(path)? } else { drop(save(&path, &changes)?) }
    }
    Ok(restored)
}

/// The oldest first.
fn records_in(folder: &Path) -> io::Result<BTreeSet<PathBuf>> {
    let entries = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    Ok(entries.filter(|path| path.extension().is_some_and(|is| is == EXTENSION)).collect())
}

/// Whether it is still held for another process that has lost its parent, and so is about to undo it, or that
/// has just died. The lock outlasts a process's first thread.
fn is_ending(record: &Path) -> bool {
    let name = record.file_stem().unwrap_or_default().to_string_lossy();
    let [_, owner, parent] = name.split('-').collect::<Vec<_>>()[..] else { return false };
    let status = fs::read_to_string(format!("/proc/{owner}/status")).unwrap_or_default();
    let lives_on = status.contains(&format!("PPid:\t{parent}\n")) && !status.contains("(zombie)");
    let is_held = |file: File| flock(file, FlockOperation::NonBlockingLockExclusive).is_err();
    owner != std::process::id().to_string() && !lives_on && File::open(record).is_ok_and(is_held)
}

/// Leaves in `changes` those that failed, and those that a `live` change still builds on.
fn undo_all(changes: &mut Vec<Change>, live: &[Change], restored: &mut Restored) {
    changes.reverse();
    changes.sort_by_key(Change::order);
    changes.retain(|change| {
        let foundation = match change {
            Change::Enabled { cgroup, .. } => Some(cgroup.as_path()),
            Change::Refuge { cgroup } => cgroup.parent(),
            _ => None,
        };
        if foundation.is_some_and(|folder| live.iter().any(|other| other.cgroup().starts_with(folder))) {
            return true;
        }
        match if change.is_moot() { return false } else { change.undo() } {
            Ok(()) => restored.undone += 1,
            Err(error) if is_gone(&error) => {}
            // Somebody else has enabled the controller further down, and now relies on it.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) && change.order() == 2 => {}
            Err(error) => {
                log::warn!("cannot restore {}: {error}", change.cgroup().display());
                restored.failed += 1;
                return true;
            }
        }
        false
    });
    changes.reverse();
}

#[cfg(test)]
mod tests;
