//! Starts socket and disk operations and waits for them: on io_uring, or else with `poll` and threads.

mod blocking;
mod poller;
mod polling;
mod ring;
mod workers;

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Once;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

pub(crate) use self::blocking::Extent;
use self::poller::Poller;
use self::polling::Budget;
pub(crate) use self::polling::Queues;
use self::ring::Ring;
use self::workers::Workers;
use crate::mailbox::Bell;

/// Says whose operation has ended. Keys are not reused while an operation names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Bell,
    Command(usize),
    Extents(usize),
    Receive(usize),
    Send(usize),
    Hangup(usize),
    /// Any of the vhost-user sockets and kicks.
    Vhost,
    Ublk(usize),
}

impl Token {
    fn pack(self) -> u64 {
        let (kind, key) = match self {
            Self::Bell => (0, 0),
            Self::Command(key) => (1, key),
            Self::Extents(key) => (2, key),
            Self::Receive(key) => (3, key),
            Self::Send(key) => (4, key),
            Self::Hangup(key) => (5, key),
            Self::Vhost => (6, 0),
            Self::Ublk(key) => (7, key),
        };
        (key as u64) << 8 | kind
    }

    fn unpack(packed: u64) -> Self {
        let key = (packed >> 8) as usize;
        match packed & 0xff {
            1 => Self::Command(key),
            2 => Self::Extents(key),
            3 => Self::Receive(key),
            4 => Self::Send(key),
            5 => Self::Hangup(key),
            6 => Self::Vhost,
            7 => Self::Ublk(key),
            _ => Self::Bell,
        }
    }
}

/// Waits for a peer. Shutting the socket down ends it, so it never needs cancelling.
#[derive(Clone, Copy)]
pub(crate) enum SocketOp {
    Receive {
        into: *mut u8,
        len: usize,
    },
    Send(*const libc::msghdr),
    /// Ends with the events that happened, of these or of hang-up and error.
    Poll(PollFlags),
}

#[derive(Clone, Copy)]
pub(crate) enum FileOp {
    Read {
        vectors: *const libc::iovec,
        count: usize,
        offset: u64,
    },
    Write {
        vectors: *const libc::iovec,
        count: usize,
        offset: u64,
    },
    Sync,
    /// Only ends, with this error.
    Fail(Errno),
    Fallocate {
        mode: FallocateFlags,
        offset: u64,
        len: u64,
    },
    /// Trims a block device.
    Discard {
        offset: u64,
        len: u64,
    },
    /// Ends with the number of extents found from `offset` on: at least one.
    Extents {
        into: *mut Extent,
        capacity: usize,
        offset: u64,
        len: u32,
    },
}

/// What the system call returned.
pub(crate) type Outcome = Result<usize, Errno>;

enum Waiter {
    Ring(Box<Ring>),
    Poller(Poller),
}

pub(crate) struct Driver {
    waiter: Waiter,
    workers: Workers,
    bell: Bell,
    budget: Budget,
    /// File operations that have not ended.
    on_disk: usize,
}

impl Driver {
    /// Must be called on the thread that will use it. [`wait`](Self::wait) reports each ring of `bell`.
    pub(crate) fn new(bell: Bell) -> io::Result<Self> {
        let waiter = Ring::new().map_or_else(
            |cause| {
                static NOTICE: Once = Once::new();
                NOTICE.call_once(|| {
                    log::warn!(
                        "io_uring is not available ({cause}); falling back to poll and worker threads, which \
                         cost more CPU. Allow the io_uring system calls to avoid that."
                    );
                });
                Waiter::Poller(Poller::default())
            },
            |ring| Waiter::Ring(Box::new(ring)),
        );
        let mut driver = Self {
            waiter,
            workers: Workers::new(bell.clone())?,
            bell,
            budget: Budget::default(),
            on_disk: 0,
        };
        driver.watch_bell();
        Ok(driver)
    }

    pub(crate) fn name(&self) -> &'static str {
        match self.waiter {
            Waiter::Ring(_) => "io_uring",
            Waiter::Poller(_) => "threads",
        }
    }

    /// # Safety
    /// The descriptor and the memory that `op` names belong to the driver until `wait` reports `token`.
    pub(crate) unsafe fn start_socket(&mut self, token: Token, socket: RawFd, op: SocketOp) {
        match &mut self.waiter {
            // SAFETY: the caller lends the memory until the token is reported.
            Waiter::Ring(ring) => unsafe { ring.push(ring::socket_entry(socket, op), token) },
            // SAFETY: as above.
            Waiter::Poller(poller) => unsafe { poller.start(token, socket, op) },
        }
    }

    /// # Safety
    /// As for [`start_socket`](Self::start_socket).
    pub(crate) unsafe fn start_file(&mut self, token: Token, file: RawFd, op: FileOp) {
        self.on_disk += 1;
        // SAFETY: the caller lends the memory until the token is reported.
        unsafe {
            if let Waiter::Ring(ring) = &mut self.waiter
                && let Some(entry) = ring.registered_entry(file, op).or_else(|| ring::file_entry(file, op))
            {
                return ring.push(entry, token);
            }
            self.workers.start(token, file, op)
        }
    }

    /// Names the memory that most transfers use, for the kernel to pin once.
    ///
    /// # Safety
    /// The same pages stay behind these addresses for as long as any transfer uses them.
    pub(crate) unsafe fn favour(&mut self, memory: Range<*mut u8>) {
        if let Waiter::Ring(ring) = &mut self.waiter {
            // SAFETY: the caller keeps the pages.
            unsafe { ring.favour(memory) };
        }
    }

    /// Hands what was started to the kernel now, so that it is not merged with what follows.
    pub(crate) fn end_batch(&mut self) {
        if let Waiter::Ring(ring) = &mut self.waiter {
            ring.submit();
        }
    }

    /// Whether [`start_command`](Self::start_command) works.
    pub(crate) fn takes_commands(&self) -> bool {
        matches!(&self.waiter, Waiter::Ring(ring) if ring.defers_work())
    }

    /// Sends a command of its own to a device's driver.
    ///
    /// # Safety
    /// As for [`start_socket`](Self::start_socket).
    pub(crate) unsafe fn start_command(&mut self, token: Token, device: RawFd, op: u32, command: [u8; 16]) {
        let Waiter::Ring(ring) = &mut self.waiter else { unreachable!("only a ring takes commands") };
        // SAFETY: the caller lends the memory until the token is reported.
        unsafe { ring.push(ring::command_entry(device, op, command), token) };
    }

    /// Whether the kernel has taken all that was started, and all that it has ended was reported.
    pub(crate) fn is_settled(&mut self) -> bool {
        match &mut self.waiter {
            Waiter::Ring(ring) => ring.is_settled(),
            Waiter::Poller(_) => true,
        }
    }

    /// Like [`wait`](Self::wait), but also ends when `queues` have work, and polls first if that has been paying.
    pub(crate) fn poll_or_wait(
        &mut self,
        mut timeout: Option<Duration>,
        queues: &mut impl Queues,
        ended: &mut Vec<(Token, Outcome)>,
    ) {
        let may_sleep = timeout != Some(Duration::ZERO) && !queues.have_work();
        // Without a ring, each look would be a system call.
        let may_poll = may_sleep && matches!(self.waiter, Waiter::Ring(_));
        if let Some(window) = may_poll.then(|| self.budget.allow(self.on_disk, queues.are_polled())).flatten()
        {
            let start = Instant::now();
            let found_work =
                self.poll(start + timeout.map_or(window, |timeout| timeout.min(window)), queues, ended);
            self.budget.on_outcome(found_work);
            if found_work {
                return;
            }
            timeout = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        }
        self.wait(if may_sleep && queues.stop_polling() { timeout } else { Some(Duration::ZERO) }, ended);
    }

    /// Returns whether work came before `end`.
    fn poll(&mut self, end: Instant, queues: &impl Queues, ended: &mut Vec<(Token, Outcome)>) -> bool {
        loop {
            self.wait(Some(Duration::ZERO), ended);
            if !ended.is_empty() || queues.have_work() {
                return true;
            }
            if Instant::now() >= end {
                return false;
            }
            std::hint::spin_loop();
        }
    }

    /// Submits what was started, and waits until something has ended or `timeout` has passed.
    pub(crate) fn wait(&mut self, timeout: Option<Duration>, ended: &mut Vec<(Token, Outcome)>) {
        match &mut self.waiter {
            Waiter::Ring(ring) => ring.wait(timeout, self.on_disk > 0, ended),
            Waiter::Poller(poller) => poller.wait(timeout, ended),
        }
        if ended.iter().any(|(token, _)| *token == Token::Bell) {
            self.bell.silence();
            self.watch_bell();
            self.workers.collect(ended);
        }
        self.on_disk -=
            ended.iter().filter(|(token, _)| matches!(token, Token::Command(_) | Token::Extents(_))).count();
    }

    fn watch_bell(&mut self) {
        // SAFETY: no memory is lent, and the driver owns the descriptor.
        unsafe {
            self.start_socket(Token::Bell, self.bell.as_fd().as_raw_fd(), SocketOp::Poll(PollFlags::IN))
        };
    }
}

/// The outcome of a call into libc.
fn outcome(returned: isize) -> Outcome {
    usize::try_from(returned)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}
