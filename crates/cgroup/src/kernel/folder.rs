//! A way to a cgroup that holds whatever its name and depth, and after it is renamed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustix::fs::{Mode, OFlags};

use super::kernel_file::may_stay_open;

/// The kernel sets no bound on a cgroup's path, but takes only 4,096 bytes in one call.
const LONGEST_PATH_BYTES: usize = 1024;
const FLAGS: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

#[derive(Clone)]
pub struct Folder {
    /// Where it was found, for people to read. A very long one has `…` for its middle.
    pub path: PathBuf,
    /// Its identity: the kernel never gives the number to another cgroup.
    pub inode: u64,
    /// The folder at which `handle` starts: this one, or while descriptors are scarce one above it.
    anchor: Arc<OwnedFd>,
    is_anchor: bool,
    handle: PathBuf,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Folder> {
        Folder::anchored(rustix::fs::open(path, FLAGS, Mode::empty())?, path.into())
    }

    fn anchored(file: OwnedFd, path: PathBuf) -> io::Result<Folder> {
        let (inode, handle) = (rustix::fs::fstat(&file)?.st_ino, iofair_disk::descriptor_path(&file));
        Ok(Folder { path, inode, anchor: Arc::new(file), is_anchor: true, handle })
    }

    pub fn child(&self, name: &OsStr) -> io::Result<Folder> {
        let own = (!self.is_anchor).then(|| Folder::open(&self.handle)).transpose()?;
        let file = rustix::fs::openat(&own.as_ref().unwrap_or(self).anchor, name, FLAGS, Mode::empty())?;
        let child = Folder::anchored(file, shortened(&self.path, name))?;
        let handle = self.handle.join(name);
        if may_stay_open(&child.anchor) || handle.as_os_str().len() > LONGEST_PATH_BYTES {
            return Ok(child);
        }
        Ok(Folder { anchor: Arc::clone(&self.anchor), is_anchor: false, handle, ..child })
    }

    /// For a cgroup that has been found again: keeps the descriptor that it has.
    pub fn or_earlier(self, earlier: &Folder) -> Folder {
        if earlier.is_anchor { Folder { path: self.path, ..earlier.clone() } } else { self }
    }

    /// A short path to it, which is good in this process while this value or a clone lives.
    pub fn handle(&self) -> &Path {
        &self.handle
    }

    /// Whether the handle still leads to it. Without a descriptor of its own, a rename ends that.
    pub fn is_in_reach(&self) -> bool {
        self.is_anchor || self.handle.metadata().is_ok_and(|found| found.ino() == self.inode)
    }

    pub fn is_there(&self) -> bool {
        self.is_in_reach() && is_cgroup(&self.handle)
    }

    /// Those of its children, in order.
    pub fn names(&self) -> Vec<OsString> {
        let entries = fs::read_dir(&self.handle).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let mut names: Vec<_> = folders.map(|entry| entry.file_name()).collect();
        names.sort();
        names
    }

    /// Searches the whole tree in which `former_path` lay for the cgroups with these numbers.
    pub fn find(former_path: &Path, inodes: &BTreeSet<u64>) -> BTreeMap<u64, Folder> {
        let top = former_path.ancestors().filter(|path| is_cgroup(path)).last();
        let mut waiting = Vec::from_iter(top.and_then(|top| Folder::open(top).ok()));
        let mut found = BTreeMap::new();
        while let Some(folder) = waiting.pop().filter(|_| found.len() < inodes.len()) {
            waiting.extend(folder.names().iter().filter_map(|name| folder.child(name).ok()));
            if inodes.contains(&folder.inode) {
                found.insert(folder.inode, folder);
            }
        }
        found
    }
}

fn is_cgroup(path: &Path) -> bool {
    path.join("cgroup.procs").exists()
}

/// Whole paths would take memory by the square of the depth.
fn shortened(parent: &Path, name: &OsStr) -> PathBuf {
    let path = parent.join(name);
    if path.as_os_str().len() <= LONGEST_PATH_BYTES {
        return path;
    }
    let start = parent.ancestors().find(|it| it.as_os_str().len() < LONGEST_PATH_BYTES / 4);
    let name: String = name.to_string_lossy().chars().take(LONGEST_PATH_BYTES / 8).collect();
    let start: PathBuf = start.unwrap_or(parent).iter().take_while(|part| *part != "…").collect();
    start.join("…").join(name)
}
