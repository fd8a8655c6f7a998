//! Descriptors that a VM's process has a hold on.
//!
//! Closing one can take for ever: it may be a file of a stalled FUSE server, a socket that lingers, or a socket
//! with one of those in its queue. So each volume has them closed on a thread of its own.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use super::Violation;
use super::eventfd::EventFd;

/// While more wait, the volume takes no connection and no message. An ordinary VM never gets near it.
const MAX_WAITING: usize = 4096;

#[derive(Default)]
struct CloseQueue {
    files: Vec<OwnedFd>,
    has_thread: bool,
}

#[derive(Clone, Default)]
pub(super) struct Closer(Arc<Mutex<CloseQueue>>);

impl Closer {
    pub(super) fn adopt(&self, file: impl Into<OwnedFd>) -> PeerFd {
        PeerFd { file: Some(file.into()), closer: self.clone() }
    }

    pub(super) fn check(&self) -> Result<(), Violation> {
        super::require(
            self.queue().files.len() <= MAX_WAITING,
            "a descriptor that a VM has passed does not close; end that VM's process",
        )
    }

    pub(super) fn is_busy(&self) -> bool {
        self.queue().has_thread
    }

    fn close(&self, file: OwnedFd) {
        let mut queue = self.queue();
        queue.files.push(file);
        if !queue.has_thread {
            let closer = self.clone();
            // If there is no thread to be had, the next descriptor tries again.
            let started = thread::Builder::new().name("iofair-close".into()).spawn(move || closer.run());
            queue.has_thread = started.is_ok();
        }
    }

    fn run(&self) {
        let next = || {
            let mut queue = self.queue();
            queue.has_thread = !queue.files.is_empty();
            queue.files.pop()
        };
        std::iter::from_fn(next).for_each(drop);
    }

    fn queue(&self) -> MutexGuard<'_, CloseQueue> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct PeerFd {
    file: Option<OwnedFd>,
    closer: Closer,
}

impl PeerFd {
    pub(super) fn into_eventfd(mut self) -> Result<EventFd, Violation> {
        EventFd::new(self.file.take().expect("it has its file until it goes")).map_err(|file| {
            self.file = Some(file);
            Violation::Rule("a queue's notifications need an eventfd")
        })
    }
}

impl AsFd for PeerFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_ref().expect("it has its file until it goes").as_fd()
    }
}

impl Drop for PeerFd {
    fn drop(&mut self) {
        if let Some(file) = self.file.take() {
            self.closer.close(file);
        }
    }
}
