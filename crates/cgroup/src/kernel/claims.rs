//! Keeps two daemons off one cgroup. Each would take the other's limits for the cgroup's own, and leave them behind.
//!
//! A claim is a lock on one byte of an empty file, at the cgroup's inode number. A lock on the cgroup itself would
//! be open to its tenant.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use iofair_link::Passed;
use serde::{Deserialize, Serialize};

use super::Folder;
use super::record::make_private;

/// One daemon's. Its processes share them, so they outlast an agent that is killed.
#[derive(Serialize, Deserialize)]
pub struct Claims(Passed<File>);

impl Claims {
    pub fn open(records: &Path) -> io::Result<Claims> {
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(false).mode(0o600);
        let file = make_private(records).and_then(|()| options.open(records.join("claims")));
        let named = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot claim cgroups in {}: {error}", records.display()))
        };
        Ok(Claims(Passed(file.map_err(named)?)))
    }

    pub fn share(&self) -> io::Result<Claims> {
        self.0.0.try_clone().map(|file| Claims(Passed(file)))
    }

    pub(crate) fn is_free(&self, cgroup: &Folder) -> bool {
        !self.control(libc::F_OFD_GETLK, libc::F_WRLCK, cgroup.inode, 1).is_ok_and(|it| it != libc::F_UNLCK)
    }

    /// Fails only if another daemon has it.
    pub(crate) fn take(&self, cgroup: &Folder) -> io::Result<()> {
        match self.control(libc::F_OFD_SETLK, libc::F_WRLCK, cgroup.inode, 1) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(io::Error::other("another iofair daemon governs it"))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn release(&self, cgroup: &Folder) {
        let _ = self.control(libc::F_OFD_SETLK, libc::F_UNLCK, cgroup.inode, 1);
    }

    pub(crate) fn release_all_but(&self, inodes: &BTreeSet<u64>) {
        let mut start = 0;
        for &inode in inodes {
            if inode > start {
                let _ = self.control(libc::F_OFD_SETLK, libc::F_UNLCK, start, inode - start);
            }
            start = inode + 1;
        }
        // No length means all the rest.
        let _ = self.control(libc::F_OFD_SETLK, libc::F_UNLCK, start, 0);
    }

    /// Returns the kind of lock that the kernel has answered with.
    fn control(&self, command: i32, kind: i32, start: u64, length: u64) -> io::Result<i32> {
        // SAFETY: the struct is plain integers, ours, and outlives the call.
        let (status, lock) = unsafe {
            let (l_type, l_start, l_len) = (kind as _, start as _, length as _);
            let mut lock = libc::flock { l_type, l_start, l_len, ..std::mem::zeroed() };
            (libc::fcntl(self.0.0.as_raw_fd(), command, &raw mut lock), lock)
        };
        if status == 0 { Ok(lock.l_type.into()) } else { Err(io::Error::last_os_error()) }
    }
}
