//! Socket operations without io_uring.

use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::{Outcome, SocketOp, Token, outcome};

struct Waiting {
    token: Token,
    socket: RawFd,
    op: SocketOp,
}

impl Waiting {
    fn events(&self) -> PollFlags {
        match self.op {
            SocketOp::Receive { .. } => PollFlags::IN,
            SocketOp::Send(_) => PollFlags::OUT,
            SocketOp::Poll(events) => events,
        }
    }

    /// `None` if it has to wait longer.
    fn attempt(&self, happened: PollFlags) -> Option<(Token, Outcome)> {
        let happened = happened & (self.events() | PollFlags::HUP | PollFlags::ERR);
        if happened.is_empty() {
            return None;
        }
        // SAFETY: the caller of `Poller::start` lends the memory until the token is reported.
        let result = outcome(unsafe {
            match self.op {
                SocketOp::Receive { into, len } => {
                    libc::recv(self.socket, into.cast(), len, libc::MSG_DONTWAIT)
                }
                SocketOp::Send(message) => {
                    libc::sendmsg(self.socket, message, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL)
                }
                SocketOp::Poll(_) => happened.bits() as isize,
            }
        });
        (!matches!(result, Err(Errno::AGAIN | Errno::INTR))).then_some((self.token, result))
    }
}

#[derive(Default)]
pub(super) struct Poller {
    /// Sorted by socket.
    waiting: Vec<Waiting>,
    /// One for each socket, because `poll` takes no more entries than a process may have descriptors.
    polled: Vec<PollFd<'static>>,
    ended: Vec<(Token, Outcome)>,
}

impl Poller {
    /// # Safety
    /// The descriptor and the memory belong to the poller until `wait` reports `token`.
    pub(super) unsafe fn start(&mut self, token: Token, socket: RawFd, op: SocketOp) {
        let waiting = Waiting { token, socket, op };
        // A send usually has room, so it is tried at once.
        match waiting.attempt(PollFlags::OUT) {
            Some(ended) => self.ended.push(ended),
            None => self.waiting.insert(self.waiting.partition_point(|other| other.socket < socket), waiting),
        }
    }

    pub(super) fn wait(&mut self, timeout: Option<Duration>, ended: &mut Vec<(Token, Outcome)>) {
        ended.append(&mut self.ended);
        let timeout = if ended.is_empty() { timeout } else { Some(Duration::ZERO) };
        self.polled.clear();
        self.polled.extend(self.waiting.chunk_by(|a, b| a.socket == b.socket).map(|same| {
            // SAFETY: the descriptor stays open until its tokens are reported, and is not used after that.
            let socket = unsafe { BorrowedFd::borrow_raw(same[0].socket) };
            PollFd::from_borrowed_fd(socket, same.iter().map(Waiting::events).collect())
        }));
        if poll(&mut self.polled, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref())
            .is_err()
        {
            return;
        }
        let mut polled = self.polled.iter().map(PollFd::revents);
        let mut current = (-1, PollFlags::empty());
        self.waiting.retain(|waiting| {
            if current.0 != waiting.socket {
                current = (waiting.socket, polled.next().unwrap_or(PollFlags::empty()));
            }
            let result = waiting.attempt(current.1);
            ended.extend(result);
            result.is_none()
        });
    }
}
