//! Keeps other programs off an image, in the way that QEMU does.
//!
//! QEMU (`block/file-posix.c`) takes shared open-file-description locks on single bytes: byte 100 + n to
//! say that it uses permission n, and byte 200 + n to say that nobody else may. It then looks for anyone
//! holding the opposite byte. Taking before looking means that of two racing openers at least one fails.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use iofair_link::Passed;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::direct;
use crate::footprint::Identity;

const USES: i64 = 100;
const FORBIDS: i64 = 200;
const READING: i64 = 0;
const WRITING: i64 = 1;
const RESIZING: i64 = 3;

/// Our own byte, held through each descriptor that writes. The kernel keeps such a descriptor, and so the
/// lock, until its last request has ended, which with io_uring can be after the process has died.
const MAY_BE_WRITING: i64 = 300;
/// Our own too. Two daemons that both hold it let each other in.
const SHARES: i64 = 301;

/// What this process needs of one file or device, beyond reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LockNeeds {
    pub writes: bool,
    /// Nobody else may write or resize it.
    pub guards: bool,
    /// The kernel may not mount it or build on it. Only one opener can have this.
    pub claims: bool,
    #[serde(default)]
    pub shares: bool,
}

impl LockNeeds {
    pub fn and(self, other: Self) -> Self {
        Self {
            writes: self.writes || other.writes,
            guards: self.guards || other.guards,
            claims: self.claims || other.claims,
            shares: self.shares || other.shares,
        }
    }

    /// Each lock byte, the byte that conflicts with it, and whether it is wanted.
    fn bytes(self) -> [(i64, i64, bool); 4] {
        [
            (USES + READING, FORBIDS + READING, true),
            (USES + WRITING, FORBIDS + WRITING, self.writes),
            (FORBIDS + WRITING, USES + WRITING, self.guards),
            (FORBIDS + RESIZING, USES + RESIZING, self.guards),
        ]
    }
}

pub(crate) enum LockError {
    /// Another process holds a conflicting lock.
    Locked,
    /// The device is mounted, or open exclusively.
    Claimed,
    /// The disk has not finished the requests of an iofair that was killed.
    StillWritten,
    /// The filesystem keeps no locks.
    Unsupported(io::Error),
    Failed(io::Error),
}

/// The one lock of this process on a file or device, so that its own volumes never conflict.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Lock {
    #[serde(with = "iofair_link::owned")]
    file: File,
    identity: Identity,
    claim: Option<Passed<File>>,
    /// It came from another process that may still use it, so dropping it must leave the file locked.
    #[serde(skip, default = "yes")]
    pub is_lent: bool,
    /// What it was last lowered to, unless it was raised since.
    #[serde(skip)]
    settled: Option<LockNeeds>,
    /// A name that it had lately.
    #[serde(with = "iofair_link::path")]
    pub path: PathBuf,
}

fn yes() -> bool {
    true
}

impl Lock {
    /// Locks nothing yet.
    pub fn open(path: &Path, identity: &Identity) -> io::Result<Self> {
        let file = direct::open(path, identity, OFlags::RDONLY)?;
        Ok(Self {
            file,
            identity: identity.clone(),
            claim: None,
            is_lent: false,
            settled: None,
            path: path.into(),
        })
    }

    /// Adds to what is held. After a refusal, `lower` takes back whatever was added.
    pub fn raise(&mut self, hold: LockNeeds) -> Result<(), LockError> {
        self.settled = None;
        if hold.claims && self.claim.is_none() {
            self.claim = Some(Passed(self.claim()?));
        }
        let wanted = || hold.bytes().into_iter().filter(|&(.., wanted)| wanted);
        let refusal = |error: io::Error| match error.raw_os_error() {
            Some(libc::EAGAIN | libc::EACCES) => LockError::Locked,
            _ => LockError::Unsupported(error),
        };
        for (byte, ..) in wanted() {
            lock_byte(&self.file, libc::F_OFD_SETLK, libc::F_RDLCK, byte).map_err(refusal)?;
        }
        if hold.shares && is_held_elsewhere(&self.file, SHARES).map_err(refusal)? {
            return Ok(());
        }
        for (_, opposite, _) in wanted() {
            if is_held_elsewhere(&self.file, opposite).map_err(refusal)? {
                return Err(LockError::Locked);
            }
        }
        Ok(())
    }

    /// Gives up all but `hold`. Only now is a file offered for sharing, as whoever serves it has the access lock.
    pub fn lower(&mut self, hold: LockNeeds) {
        if self.settled.replace(hold) == Some(hold) {
            return;
        }
        self.claim.take_if(|_| !hold.claims);
        let offer = if hold.shares { libc::F_RDLCK } else { libc::F_UNLCK };
        let _ = lock_byte(&self.file, libc::F_OFD_SETLK, offer, SHARES);
        for (byte, ..) in hold.bytes().into_iter().filter(|&(.., wanted)| !wanted) {
            // This fails only where locking failed too.
            let _ = lock_byte(&self.file, libc::F_OFD_SETLK, libc::F_UNLCK, byte);
        }
    }

    /// Fails if someone else has claimed the device, but leaves it free for other readers.
    pub fn expect_unclaimed(&self) -> Result<(), LockError> {
        if self.claim.is_none() { self.claim().map(drop) } else { Ok(()) }
    }

    /// Fails while a write of a dead process can land on newer data. We must have no writer open.
    pub fn expect_no_writes(&self) -> Result<(), LockError> {
        match is_held_elsewhere(&self.file, MAY_BE_WRITING) {
            Ok(true) => Err(LockError::StillWritten),
            _ => Ok(()),
        }
    }

    /// Whether another daemon shares the file. The access lock then keeps its writes apart from ours.
    pub fn is_shared(&self) -> bool {
        is_held_elsewhere(&self.file, SHARES).unwrap_or(false)
    }

    fn claim(&self) -> Result<File, LockError> {
        direct::open(&self.path, &self.identity, OFlags::RDONLY | OFlags::EXCL).map_err(|error| {
            if error.kind() == io::ErrorKind::ResourceBusy {
                LockError::Claimed
            } else {
                LockError::Failed(error)
            }
        })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is just starting still shares the descriptor.
        if !self.is_lent {
            self.lower(LockNeeds::default());
        }
    }
}

/// Has [`Lock::expect_no_writes`] fail for as long as this descriptor exists.
pub(crate) fn mark_writer(file: &File) {
    // Where this fails, locking has failed too, and was reported.
    let _ = lock_byte(file, libc::F_OFD_SETLK, libc::F_RDLCK, MAY_BE_WRITING);
}

pub(crate) fn is_held_elsewhere(file: &File, byte: i64) -> io::Result<bool> {
    lock_byte(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte).map(|kind| kind != libc::F_UNLCK)
}

/// Sets or tests the lock on one byte, and returns the lock type that the kernel leaves in the request.
pub(crate) fn lock_byte(
    file: &File,
    command: libc::c_int,
    kind: libc::c_int,
    byte: i64,
) -> io::Result<libc::c_int> {
    // SAFETY: `flock` is plain integers, for which zero is valid.
    let mut request: libc::flock = unsafe { std::mem::zeroed() };
    request.l_type = kind as _;
    request.l_whence = libc::SEEK_SET as _;
    request.l_start = byte as _;
    request.l_len = 1;
    // SAFETY: `request` is ours and outlives the call, and `file` keeps the descriptor open.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut request) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(request.l_type.into()),
    }
}
