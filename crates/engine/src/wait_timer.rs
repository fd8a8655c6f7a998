//! Tells a disk that does not answer from one that is only busy.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use iofair_sched::Instant;

use crate::clock;
use crate::mailbox::Bell;

/// Once it is armed, it becomes readable when any thread begins to wait for a disk.
pub struct WaitAlarm {
    bell: Bell,
    is_armed: AtomicBool,
}

impl WaitAlarm {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { bell: Bell::new()?, is_armed: AtomicBool::new(false) })
    }

    /// A wait that began before this does not ring it, so look once more afterwards.
    pub fn arm(&self) {
        self.bell.silence();
        self.is_armed.store(true, SeqCst);
    }
}

impl AsFd for WaitAlarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

/// How long one thread has waited for its disk with no answer.
pub struct WaitTimer {
    /// Since when it has waited for its disk with no answer, or zero.
    waiting_since_ns: AtomicU64,
    alarm: Arc<WaitAlarm>,
}

impl WaitTimer {
    pub(crate) fn new(alarm: &Arc<WaitAlarm>) -> Arc<Self> {
        Arc::new(Self { waiting_since_ns: AtomicU64::new(0), alarm: Arc::clone(alarm) })
    }

    /// Times calls that may wait for the disk.
    pub fn during<T>(&self, calls: impl FnOnce() -> T) -> T {
        self.note_progress();
        let result = calls();
        self.note(clock::now(), false, false);
        result
    }

    /// One of those calls has returned, so the wait counts from now.
    pub fn note_progress(&self) {
        self.note(clock::now(), true, true);
    }

    pub(crate) fn note(&self, now: Instant, is_waiting: bool, was_answered: bool) {
        match (is_waiting, self.waiting_since_ns.load(Relaxed)) {
            (false, _) => self.waiting_since_ns.store(0, Relaxed),
            (true, 0) => {
                self.waiting_since_ns.store(now.as_nanos().max(1), SeqCst);
                if self.alarm.is_armed.load(SeqCst) && self.alarm.is_armed.swap(false, SeqCst) {
                    self.alarm.bell.ring();
                }
            }
            (true, _) if was_answered => self.waiting_since_ns.store(now.as_nanos(), Relaxed),
            (true, _) => {}
        }
    }

    pub(crate) fn waited(&self) -> Option<Duration> {
        let since = self.waiting_since_ns.load(SeqCst);
        (since > 0).then(|| clock::now().since(Instant::from_nanos(since)))
    }
}
