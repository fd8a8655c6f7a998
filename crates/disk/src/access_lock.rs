//! The right to use an image that two daemons have open. They pass it by file locks, which shared storage carries.

use std::fs::File;
use std::io;

use crate::lock::{is_held_elsewhere, lock_byte};

const HAS_ACCESS: i64 = 302;
const WANTS_ACCESS: i64 = 303;

/// The lock belongs to the descriptor, which must be open for writing. A killed process keeps it until its last write.
pub struct AccessLock<'a>(pub &'a File);

impl AccessLock<'_> {
    /// Returns whether it is ours now. Otherwise the other daemon is asked for it, if it `is_needed`.
    pub fn take(&self, is_needed: bool) -> io::Result<bool> {
        let is_taken = match lock_byte(self.0, libc::F_OFD_SETLK, libc::F_WRLCK, HAS_ACCESS) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => false,
            outcome => outcome.map(|_| true)?,
        };
        let wish = if is_needed && !is_taken { libc::F_RDLCK } else { libc::F_UNLCK };
        lock_byte(self.0, libc::F_OFD_SETLK, wish, WANTS_ACCESS).map(|_| is_taken)
    }

    /// Whether the other daemon has asked for the lock.
    pub fn is_wanted(&self) -> io::Result<bool> {
        is_held_elsewhere(self.0, WANTS_ACCESS)
    }

    pub fn give_up(&self) -> io::Result<()> {
        lock_byte(self.0, libc::F_OFD_SETLK, libc::F_UNLCK, HAS_ACCESS).map(drop)
    }
}
