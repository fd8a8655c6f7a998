//! What the governor's thread shows of itself, so that another can tell when it is stuck.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

static PROGRESS: AtomicU64 = AtomicU64::new(0);

/// Every loop over cgroups calls it, so that much work is not taken for none.
pub(super) fn note_progress() {
    PROGRESS.fetch_add(1, Relaxed);
}

#[derive(Default)]
pub struct Health {
    /// Some limits are for the sake of sharing, and do harm if they stay as they are.
    pub is_sharing: AtomicBool,
    /// A cgroup of some group has lately done I/O.
    pub is_busy: AtomicBool,
    /// Set by the heartbeat while no supervisor would lift the limits if this process failed. Then only caps are set.
    pub is_unsupervised: AtomicBool,
}

impl Health {
    /// It grows at least ten times a second.
    pub fn progress(&self) -> u64 {
        PROGRESS.load(Relaxed)
    }
}
