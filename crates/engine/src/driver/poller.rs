//! Socket operations without io_uring.

use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::operation::{Operation, OperationKind, Operations};
use super::{Outcome, SocketOp, outcome};

#[derive(Default)]
pub(super) struct Poller {
    /// Keys, sorted by their sockets.
    waiting: Vec<usize>,
    ended: Vec<(usize, Outcome)>,
}

impl Poller {
    pub(super) fn start(&mut self, key: usize, operations: &Operations) {
        let socket = |key: usize| operations[key].descriptor().as_raw_fd();
        // A send usually has room, so it is tried at once.
        match attempt(&operations[key], PollFlags::OUT) {
            Some(outcome) => self.ended.push((key, outcome)),
            None => {
                self.waiting.insert(self.waiting.partition_point(|&other| socket(other) < socket(key)), key)
            }
        }
    }

    pub(super) fn cancel(&mut self, key: usize) {
        let cancelled = self.waiting.extract_if(.., |other| *other == key);
        self.ended.extend(cancelled.map(|key| (key, Err(Errno::CANCELED))));
    }

    pub(super) fn wait(
        &mut self,
        timeout: Option<Duration>,
        operations: &Operations,
        ended: &mut Vec<(usize, Outcome)>,
    ) {
        ended.append(&mut self.ended);
        let timeout = if ended.is_empty() { timeout } else { Some(Duration::ZERO) };
        let socket = |key: usize| operations[key].descriptor();
        // One for each socket, because `poll` takes no more entries than a process may have descriptors.
        let by_socket = self.waiting.chunk_by(|&a, &b| socket(a).as_raw_fd() == socket(b).as_raw_fd());
        let entry = |same: &[usize]| {
            PollFd::from_borrowed_fd(
                socket(same[0]),
                same.iter().map(|&key| events(&operations[key])).collect(),
            )
        };
        let mut polled: Vec<_> = by_socket.map(entry).collect();
        if poll(&mut polled, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()).is_err() {
            return;
        }
        let mut polled = polled.iter().map(PollFd::revents);
        let mut current = (-1, PollFlags::empty());
        self.waiting.retain(|&key| {
            if current.0 != socket(key).as_raw_fd() {
                current = (socket(key).as_raw_fd(), polled.next().unwrap_or(PollFlags::empty()));
            }
            attempt(&operations[key], current.1).map(|outcome| ended.push((key, outcome))).is_none()
        });
    }
}

fn events(operation: &Operation) -> PollFlags {
    match operation.kind {
        OperationKind::Socket(SocketOp::Poll(events)) => events,
        OperationKind::Socket(SocketOp::Send) => PollFlags::OUT,
        _ => PollFlags::IN,
    }
}

/// `None` if it has to wait longer.
fn attempt(operation: &Operation, happened: PollFlags) -> Option<Outcome> {
    let happened = happened & (events(operation) | PollFlags::HUP | PollFlags::ERR);
    if happened.is_empty() {
        return None;
    }
    let (socket, mut message) = (operation.descriptor().as_raw_fd(), *operation.message);
    // SAFETY: the operation owns the memory that its message names, and is borrowed for the call.
    let result = outcome(unsafe {
        match operation.kind {
            OperationKind::Socket(SocketOp::Receive) => {
                libc::recvmsg(socket, &mut message, libc::MSG_DONTWAIT)
            }
            OperationKind::Socket(SocketOp::Send) => {
                libc::sendmsg(socket, &message, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL)
            }
            _ => happened.bits() as isize,
        }
    });
    (!matches!(result, Err(Errno::AGAIN | Errno::INTR))).then_some(result)
}
