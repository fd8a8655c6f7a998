//! Starts socket and disk operations and waits for them: on io_uring, or else with `poll` and threads.

pub(crate) mod blocking;
mod operation;
mod poller;
mod polling;
mod ring;
mod threads;

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;

pub(crate) use self::operation::{FileOp, SocketOp, Token};
use self::operation::{OperationKind, Operations};
use self::poller::Poller;
use self::polling::PollBudget;
pub(crate) use self::polling::Queues;
use self::ring::Uring;
use self::threads::Threads;
use crate::mailbox::Bell;
use crate::memory::Span;

/// What the system call returned.
pub(crate) type Outcome = Result<usize, Errno>;

enum Waiter {
    Ring(Box<Uring>),
    Poller(Poller),
}

/// It keeps each operation's descriptor and memory for as long as the kernel may use them.
pub(crate) struct Driver {
    waiter: Waiter,
    threads: Threads,
    operations: Operations,
    /// Operations that have ended, by their keys.
    reaped: Vec<(usize, Outcome)>,
    bell: Bell,
    budget: PollBudget,
    /// File operations that have not ended.
    on_disk: usize,
}

impl Driver {
    /// Must be called on the thread that will use it. [`wait`](Self::wait) reports each ring of `bell`.
    pub(crate) fn new(bell: Bell) -> io::Result<Self> {
        let waiter = Uring::new().map_or_else(
            |cause| {
                static NOTICE: Once = Once::new();
                NOTICE.call_once(|| {
                    log::warn!(
                        "io_uring is not available ({cause}); falling back to poll and threads, which \
                         cost more CPU. Allow the io_uring system calls to avoid that."
                    );
                });
                Waiter::Poller(Poller::default())
            },
            |ring| Waiter::Ring(Box::new(ring)),
        );
        let mut driver = Self {
            waiter,
            threads: Threads::new(bell.clone())?,
            operations: Operations::default(),
            reaped: Vec::new(),
            bell,
            budget: PollBudget::default(),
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

    pub(crate) fn on_disk(&self) -> usize {
        self.on_disk
    }

    pub(crate) fn tokens_on_disk(&self) -> Vec<Token> {
        self.operations.on_files().collect()
    }

    /// [`wait`](Self::wait) reports its end. A receive takes one span, and a send any number.
    pub(crate) fn start_socket(
        &mut self,
        token: Token,
        socket: &Arc<OwnedFd>,
        op: SocketOp,
        memory: impl IntoIterator<Item = Span>,
    ) {
        let key = self.operations.insert(token, Some(socket.clone()), OperationKind::Socket(op), memory);
        match &mut self.waiter {
            Waiter::Ring(ring) => ring.start(key, &self.operations[key]),
            Waiter::Poller(poller) => poller.start(key, &self.operations),
        }
    }

    pub(crate) fn start_file(&mut self, token: Token, file: &Arc<File>, op: FileOp, memory: &[Span]) {
        self.on_disk += 1;
        let key = self.operations.insert(
            token,
            Some(file.clone()),
            OperationKind::File(op),
            memory.iter().cloned(),
        );
        match &mut self.waiter {
            Waiter::Ring(ring) if ring::can_do(op) => ring.start(key, &self.operations[key]),
            _ => self.threads.start(key, Arc::clone(file), op, memory.to_vec()),
        }
    }

    /// Ends the front ends' socket operations soon, with `CANCELED` if they have done nothing.
    pub(crate) fn cancel_socket_operations(&mut self) {
        for key in self.operations.on_clients_sockets() {
            match &mut self.waiter {
                Waiter::Ring(ring) => ring.cancel(key),
                Waiter::Poller(poller) => poller.cancel(key),
            }
        }
    }

    /// Names the memory that most transfers use, for the kernel to pin once. It must never be released.
    pub(crate) fn pin_when_used(&mut self, memory: Span) {
        if let Waiter::Ring(ring) = &mut self.waiter {
            ring.pin_when_used(memory);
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

    /// Sends a command of its own to a device's driver. The device is not kept open.
    ///
    /// # Safety
    /// Until it ends, the command lets the kernel touch no memory but `buffer`, which the driver keeps.
    pub(crate) unsafe fn start_command(
        &mut self,
        token: Token,
        device: BorrowedFd,
        op: u32,
        command: [u8; 16],
        buffer: Span,
    ) {
        let Waiter::Ring(ring) = &mut self.waiter else { unreachable!("only a ring takes commands") };
        let key = self.operations.insert(
            token,
            None,
            OperationKind::Command(device.as_raw_fd(), op, command),
            [buffer],
        );
        ring.start(key, &self.operations[key]);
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
            Waiter::Ring(ring) => ring.wait(timeout, self.on_disk > 0, &mut self.reaped),
            Waiter::Poller(poller) => poller.wait(timeout, &self.operations, &mut self.reaped),
        }
        if self.reaped.iter().any(|&(key, _)| self.operations[key].token == Token::Bell) {
            self.bell.silence();
            self.watch_bell();
            self.threads.collect(&mut self.reaped);
        }
        for (key, outcome) in self.reaped.drain(..) {
            self.on_disk -= usize::from(matches!(self.operations[key].kind, OperationKind::File(_)));
            ended.push((self.operations.remove(key), outcome));
        }
    }

    fn watch_bell(&mut self) {
        self.start_socket(Token::Bell, &self.bell.descriptor(), SocketOp::Poll(PollFlags::IN), []);
    }
}

impl Drop for Driver {
    /// The kernel may use an operation's memory until the process ends.
    fn drop(&mut self) {
        if self.operations.have_memory() {
            std::mem::forget(std::mem::take(&mut self.operations));
            // A ring with a block device's tags must close after its thread has gone. Otherwise Linux may hand the
            // thread a request that it never takes back, and the device hangs for good.
            std::mem::forget(std::mem::replace(&mut self.waiter, Waiter::Poller(Poller::default())));
        }
    }
}

/// The outcome of a call into libc.
fn outcome(returned: isize) -> Outcome {
    usize::try_from(returned)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}
