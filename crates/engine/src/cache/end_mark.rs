//! Has the kernel note when this process has really ended, which is long after a kill if a write of its is stuck.
//!
//! A mark is a System V memory segment that is never touched. The kernel stamps it when the last thread has gone,
//! whoever is left to watch, and like a cache file it lasts until the machine stops.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::process::geteuid;

/// Tells a mark from another program's segment.
const BYTES: usize = 1;
/// The stamp is in whole seconds, by a clock that lags that of files by a tick.
const ROUNDING: Duration = Duration::from_millis(1020);

/// Dropping it removes the mark.
pub(super) struct EndMark {
    key: libc::key_t,
    address: usize,
}

impl EndMark {
    /// The [`word`](Self::word) that stands for no mark.
    pub(super) const NONE: u64 = 0;

    /// `None` where the kernel has no such segments to give.
    pub(super) fn new() -> Option<Self> {
        let key = (RandomState::new().hash_one(()) >> 33) as libc::key_t | 1;
        // SAFETY: the call takes no memory.
        let id = unsafe { libc::shmget(key, BYTES, libc::IPC_CREAT | libc::IPC_EXCL | 0o600) };
        (id >= 0).then_some(())?;
        // SAFETY: the kernel picks a free address. The mark owns the mapping until it is dropped, and never reads it.
        let address = unsafe { libc::shmat(id, std::ptr::null(), libc::SHM_RDONLY) }.addr();
        Some(Self { key, address }).filter(|_| address != usize::MAX)
    }

    /// Names it in a cache file.
    pub(super) fn word(&self) -> u64 {
        self.key as u64
    }

    /// A time by which the process that made a mark had ended.
    pub(super) fn time_of(word: u64) -> Option<SystemTime> {
        let (_, status) = find(word)?;
        let stamp = UNIX_EPOCH + Duration::from_secs(status.shm_dtime.try_into().ok()?);
        Some(if status.shm_nattch > 0 { SystemTime::now() } else { stamp } + ROUNDING)
    }

    pub(super) fn remove(word: u64) {
        if let Some((id, _)) = find(word) {
            // SAFETY: this command takes no memory.
            unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
        }
    }
}

impl Drop for EndMark {
    fn drop(&mut self) {
        Self::remove(self.word());
        // SAFETY: the mapping is this mark's until now, and nothing points into it.
        unsafe { libc::shmdt(std::ptr::without_provenance(self.address)) };
    }
}

fn find(word: u64) -> Option<(libc::c_int, libc::shmid_ds)> {
    let key = libc::key_t::try_from(word).ok().filter(|_| word != EndMark::NONE)?;
    // SAFETY: the status is plain integers, and a local that outlives the call that fills it.
    unsafe {
        let (id, mut status) = (libc::shmget(key, 0, 0), std::mem::zeroed::<libc::shmid_ds>());
        let is_found = libc::shmctl(id, libc::IPC_STAT, &raw mut status) == 0;
        (is_found && status.shm_segsz == BYTES && status.shm_perm.cuid == geteuid().as_raw())
            .then_some((id, status))
    }
}
