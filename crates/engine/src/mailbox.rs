//! A bounded channel to a thread that waits on descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use rustix::event::{EventfdFlags, eventfd};

/// A sender waits while this many messages are unread.
const CAPACITY: usize = 1024;

/// A descriptor that is readable from `ring` until `silence`.
#[derive(Clone)]
pub struct Bell(Arc<OwnedFd>);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    pub(crate) fn descriptor(&self) -> Arc<OwnedFd> {
        Arc::clone(&self.0)
    }

    pub fn ring(&self) {
        // It fails only when the count is at its limit, and then it rings already.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Returns whether it was ringing.
    pub fn silence(&self) -> bool {
        rustix::io::read(self, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(crate) struct Mailbox<T> {
    sender: SyncSender<T>,
    bell: Bell,
}

impl<T> Mailbox<T> {
    /// The receiver silences the bell before it reads.
    pub(crate) fn new(bell: Bell) -> (Self, Receiver<T>) {
        let (sender, receiver) = sync_channel(CAPACITY);
        (Self { sender, bell }, receiver)
    }

    /// Drops the message if the thread has ended.
    pub(crate) fn send(&self, message: T) {
        if self.sender.send(message).is_ok() {
            self.bell.ring();
        }
    }

    /// Sends a question that carries the way back. The answer can be awaited later.
    pub(crate) fn ask<A>(&self, question: impl FnOnce(SyncSender<A>) -> T) -> Receiver<A> {
        let (reply, answer) = sync_channel(1);
        self.send(question(reply));
        answer
    }

    /// The same, but the question is dropped if the thread is far behind.
    pub(crate) fn try_ask<A>(&self, question: impl FnOnce(SyncSender<A>) -> T) -> Receiver<A> {
        let (reply, answer) = sync_channel(1);
        let _ = self.sender.try_send(question(reply));
        self.bell.ring();
        answer
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), bell: self.bell.clone() }
    }
}
