//! One change to a cgroup, and how it is undone.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::RETRY_PAUSE;
use crate::kernel::{Folder, children, is_gone, processes, write_setting};

/// Where there is an `inode`, that is the cgroup, and the path only says where to look first.
#[derive(Serialize, Deserialize, Clone, PartialEq)]
#[serde(tag = "change", rename_all = "kebab-case")]
pub enum Change {
    /// Writing `old` undoes it.
    Set {
        #[serde(with = "any_path")]
        cgroup: PathBuf,
        inode: u64,
        file: String,
        old: String,
    },
    /// Takes back the earlier `Set`s of a cgroup on one disk.
    Unset { inode: u64, disk: String },
    /// Its processes go back to `home`, or else to its parent.
    Created {
        #[serde(with = "any_path")]
        cgroup: PathBuf,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        home: Option<AnyPath>,
    },
    Enabled {
        #[serde(with = "any_path")]
        cgroup: PathBuf,
        #[serde(default)]
        inode: Option<u64>,
        controller: String,
    },
    /// A cgroup made so that its parent could be emptied, as v2 demands before a controller is enabled.
    #[serde(rename = "refuge")]
    Aside {
        #[serde(with = "any_path")]
        cgroup: PathBuf,
    },
}

#[derive(Serialize, Deserialize, Clone, PartialEq)]
pub struct AnyPath(#[serde(with = "any_path")] pub PathBuf);

/// Text where it can be, and otherwise a list of bytes.
mod any_path {
    pub use iofair_link::path::deserialize;

    pub fn serialize<S: serde::Serializer>(path: &std::path::Path, to: S) -> Result<S::Ok, S::Error> {
        match path.to_str() {
            Some(text) => to.serialize_str(text),
            None => iofair_link::path::serialize(path, to),
        }
    }
}

impl Change {
    fn cgroup(&self) -> (&Path, Option<u64>) {
        match self {
            Change::Set { cgroup, inode, .. } => (cgroup, Some(*inode)),
            Change::Enabled { cgroup, inode, .. } => (cgroup, *inode),
            Change::Created { cgroup, .. } | Change::Aside { cgroup } => (cgroup, None),
            Change::Unset { .. } => (Path::new(""), None),
        }
    }

    /// They are undone in this order.
    fn order(&self) -> u8 {
        match self {
            Change::Set { .. } | Change::Unset { .. } => 0,
            Change::Created { .. } => 1,
            Change::Enabled { .. } => 2,
            Change::Aside { .. } => 3,
        }
    }

    fn is_in_place(&self) -> bool {
        let (path, inode) = self.cgroup();
        path.metadata().is_ok_and(|found| inode.is_none_or(|inode| inode == found.ino()))
    }

    /// `cgroup` is where its cgroup is now.
    fn undo(&self, cgroup: &Path) -> io::Result<()> {
        match self {
            Change::Set { file, old, .. } => write_setting(&cgroup.join(file), old),
            Change::Unset { .. } => Ok(()),
            Change::Enabled { cgroup: shown, controller, .. } if is_relied_on(cgroup, controller) => {
                log::info!(
                    "{controller} stays enabled below {}, where somebody has set limits",
                    shown.display()
                );
                Ok(())
            }
            Change::Enabled { controller, .. } => {
                write_setting(&cgroup.join("cgroup.subtree_control"), &format!("-{controller}"))
            }
            Change::Created { home: Some(AnyPath(home)), .. } if home.exists() => dissolve(cgroup, home),
            Change::Created { .. } | Change::Aside { .. } => {
                dissolve(cgroup, cgroup.parent().unwrap_or(cgroup))
            }
        }
    }
}

/// How many changes were undone, and how many could not be.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Restored {
    pub undone: usize,
    /// Each has been logged, and stays on record.
    pub failed: usize,
}

/// The changes that stand.
#[derive(Default)]
pub struct Changes {
    /// By cgroup and disk.
    settings: BTreeMap<(u64, String), Vec<Change>>,
    /// The oldest first.
    pub others: Vec<Change>,
}

impl Changes {
    pub fn add(&mut self, change: Change) {
        let list = match &change {
            Change::Set { inode, old, .. } => {
                self.settings.entry((*inode, old.split(' ').next().unwrap_or_default().into())).or_default()
            }
            Change::Unset { inode, disk } => return drop(self.settings.remove(&(*inode, disk.clone()))),
            _ => &mut self.others,
        };
        if !list.contains(&change) {
            list.push(change);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Change> {
        self.settings.values().flatten().chain(&self.others)
    }

    /// Drops those about cgroups that have gone, but for settings, which their maker takes back.
    pub fn weed(&mut self) {
        let moved = find_moved(&self.others);
        self.others.retain(|it| it.is_in_place() || it.cgroup().1.is_some_and(|it| moved.contains_key(&it)));
    }

    /// Keeps those that failed, and those that a `live` change still builds on.
    pub fn undo(&mut self, live: &[Change], restored: &mut Restored) {
        let Changes { settings, others } = std::mem::take(self);
        let mut changes: Vec<_> = settings.into_values().flatten().chain(others).rev().collect();
        changes.sort_by_key(Change::order);
        let moved = find_moved(&changes);
        changes.retain(|change| {
            let foundation = match change {
                Change::Enabled { cgroup, .. } => Some(cgroup.as_path()),
                Change::Aside { cgroup } => cgroup.parent(),
                _ => None,
            };
            if foundation.is_some_and(|folder| live.iter().any(|other| other.cgroup().0.starts_with(folder)))
            {
                return true;
            }
            let (path, inode) = change.cgroup();
            let found = inode.and_then(|inode| moved.get(&inode)).map(Folder::handle);
            let Some(cgroup) = found.or_else(|| change.is_in_place().then_some(path)) else { return false };
            match change.undo(cgroup) {
                Ok(()) => restored.undone += 1,
                Err(error) if is_gone(&error) => {}
                // Somebody else has enabled the controller further down, and now relies on it.
                Err(error) if error.raw_os_error() == Some(libc::EBUSY) && change.order() == 2 => {}
                Err(error) => {
                    log::warn!("cannot restore {}: {error}", path.display());
                    restored.failed += 1;
                    return true;
                }
            }
            false
        });
        changes.into_iter().rev().for_each(|change| self.add(change));
    }
}

/// The cgroups that their paths do not lead to: they have been renamed, or lie too deep.
fn find_moved(changes: &[Change]) -> BTreeMap<u64, Folder> {
    let strayed = changes.iter().filter(|change| !change.is_in_place()).map(Change::cgroup);
    let strayed: Vec<_> = strayed.filter_map(|(path, inode)| Some((path, inode?))).collect();
    let inodes: BTreeSet<_> = strayed.iter().map(|(_, inode)| *inode).collect();
    // A machine has one tree with the I/O controller.
    strayed.first().map(|(path, _)| Folder::find(path, &inodes)).unwrap_or_default()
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
