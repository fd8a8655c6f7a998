//! Operations on io_uring: a whole batch is submitted and awaited in one system call.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use io_uring::squeue::Entry;
use io_uring::types::{Fd, FsyncFlags, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, opcode};
use rustix::io::Errno;

use super::{FileOp, Outcome, SocketOp, Token};

/// A full submission queue is submitted early. The kernel keeps completions that do not fit.
const SUBMISSIONS: u32 = 512;
const COMPLETIONS: u32 = 4096;

pub(super) struct Ring {
    ring: IoUring,
    defers_work: bool,
    /// Completions taken early, to make room.
    ended: Vec<(Token, Outcome)>,
}

impl Ring {
    pub(super) fn new() -> io::Result<Self> {
        let mut plain = IoUring::builder();
        plain.setup_cqsize(COMPLETIONS);
        // Since Linux 6.1, completions can wait for this thread to ask, instead of interrupting it.
        let deferring =
            plain.clone().setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag().build(SUBMISSIONS);
        let defers_work = deferring.is_ok();
        let ring = deferring.or_else(|_| plain.build(SUBMISSIONS))?;
        if !ring.params().is_feature_ext_arg() {
            return Err(io::Error::other("it needs Linux 5.11 or later"));
        }
        // A filter may let a ring be made, and still forbid its use.
        ring.submit()?;
        Ok(Self { ring, defers_work, ended: Vec::new() })
    }

    pub(super) fn defers_work(&self) -> bool {
        self.defers_work
    }

    pub(super) fn is_settled(&mut self) -> bool {
        let (_, submissions, completions) = self.ring.split();
        submissions.is_empty()
            && !submissions.cq_overflow()
            && completions.is_empty()
            && self.ended.is_empty()
    }

    /// # Safety
    /// What the entry names belongs to the kernel until `wait` reports `token`.
    pub(super) unsafe fn push(&mut self, entry: Entry, token: Token) {
        let entry = entry.user_data(token.pack());
        // SAFETY: the caller lends the memory until the token is reported.
        while unsafe { self.ring.submission().push(&entry) }.is_err() {
            check(self.ring.submit());
            reap(&mut self.ring, &mut self.ended);
        }
    }

    pub(super) fn wait(&mut self, timeout: Option<Duration>, ended: &mut Vec<(Token, Outcome)>) {
        ended.append(&mut self.ended);
        let timeout = if ended.is_empty() { timeout } else { Some(Duration::ZERO) };
        check(match timeout {
            Some(Duration::ZERO) => self.peek(),
            Some(timeout) => self
                .ring
                .submitter()
                .submit_with_args(1, &SubmitArgs::new().timespec(&Timespec::from(timeout))),
            None => self.ring.submit_and_wait(1),
        });
        reap(&mut self.ring, ended);
    }

    /// Submits and collects without waiting, and with no system call if there is nothing to do.
    fn peek(&mut self) -> io::Result<usize> {
        let (submitter, submissions, _) = self.ring.split();
        if submissions.is_empty() && !submissions.taskrun() && !submissions.cq_overflow() {
            return Ok(0);
        }
        // SAFETY: no argument is lent.
        unsafe {
            submitter.enter::<libc::sigset_t>(submissions.len() as u32, 0, EnterFlags::GETEVENTS.bits(), None)
        }
    }
}

fn reap(ring: &mut IoUring, ended: &mut Vec<(Token, Outcome)>) {
    ended.extend(ring.completion().map(|entry| {
        let outcome = usize::try_from(entry.result()).map_err(|_| Errno::from_raw_os_error(-entry.result()));
        (Token::unpack(entry.user_data()), outcome)
    }));
}

/// Entries that the kernel could not take stay queued for the next call.
fn check(entered: io::Result<usize>) {
    if let Err(error) = entered {
        let passing = [Errno::TIME, Errno::INTR, Errno::BUSY, Errno::AGAIN, Errno::NOMEM];
        // Ending the program lets clients reconnect to a new one; carrying on would leave them hanging.
        assert!(
            Errno::from_io_error(&error).is_some_and(|errno| passing.contains(&errno)),
            "io_uring: {error}"
        );
    }
}

pub(super) fn socket_entry(socket: RawFd, op: SocketOp) -> Entry {
    let socket = Fd(socket);
    match op {
        SocketOp::Receive { into, len } => opcode::Recv::new(socket, into, len as u32).build(),
        SocketOp::Send(message) => {
            opcode::SendMsg::new(socket, message).flags(libc::MSG_NOSIGNAL as u32).build()
        }
        SocketOp::Poll(events) => opcode::PollAdd::new(socket, events.bits().into()).build(),
    }
}

pub(super) fn command_entry(device: RawFd, op: u32, command: [u8; 16]) -> Entry {
    opcode::UringCmd16::new(Fd(device), op).cmd(command).build()
}

/// `None` for what io_uring cannot do.
pub(super) fn file_entry(file: RawFd, op: FileOp) -> Option<Entry> {
    let file = Fd(file);
    Some(match op {
        FileOp::Read { vectors, count, offset } => {
            opcode::Readv::new(file, vectors, count as u32).offset(offset).build()
        }
        FileOp::Write { vectors, count, offset } => {
            opcode::Writev::new(file, vectors, count as u32).offset(offset).build()
        }
        FileOp::Sync => opcode::Fsync::new(file).flags(FsyncFlags::DATASYNC).build(),
        FileOp::Fallocate { mode, offset, len } => {
            opcode::Fallocate::new(file, len).offset(offset).mode(mode.bits() as i32).build()
        }
        FileOp::Fail(_) | FileOp::Discard { .. } | FileOp::Extents { .. } => return None,
    })
}
