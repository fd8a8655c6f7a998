//! Operations on io_uring: a whole batch is submitted and awaited in one system call.

use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::time::Duration;

use io_uring::squeue::Entry;
use io_uring::types::{Fd, FsyncFlags, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, opcode};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

use super::{FileOp, Outcome, SocketOp, Token};

/// A full submission queue is submitted early. The kernel keeps completions that do not fit.
const SUBMISSIONS: u32 = 512;
const COMPLETIONS: u32 = 4096;

pub(super) struct Ring {
    ring: IoUring,
    defers_work: bool,
    /// Memory that is worth registering, and whether it is, once a transfer has used it.
    favourite: Range<*mut u8>,
    is_registered: Option<bool>,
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
        Ok(Self {
            ring,
            defers_work,
            favourite: null_mut()..null_mut(),
            is_registered: None,
            ended: Vec::new(),
        })
    }

    pub(super) fn defers_work(&self) -> bool {
        self.defers_work
    }

    /// # Safety
    /// The same pages stay behind these addresses for as long as any transfer uses them.
    pub(super) unsafe fn favour(&mut self, memory: Range<*mut u8>) {
        self.favourite = memory;
    }

    /// A transfer that lies within the favourite memory needs no pinning of its own.
    ///
    /// # Safety
    /// The operation's vectors are on loan.
    pub(super) unsafe fn registered_entry(&mut self, file: RawFd, op: FileOp) -> Option<Entry> {
        let (FileOp::Read { vectors, count: 1, offset } | FileOp::Write { vectors, count: 1, offset }) = op
        else {
            return None;
        };
        // SAFETY: the caller lends the vector.
        let (start, len) = unsafe { ((*vectors).iov_base.cast::<u8>(), (*vectors).iov_len) };
        if start < self.favourite.start || start.wrapping_add(len) > self.favourite.end {
            return None;
        }
        let is_registered = self.is_registered.unwrap_or_else(|| self.register());
        self.is_registered = Some(is_registered);
        is_registered.then(|| match op {
            FileOp::Read { .. } => {
                opcode::ReadFixed::new(Fd(file), start, len as u32, 0).offset(offset).build()
            }
            _ => opcode::WriteFixed::new(Fd(file), start, len as u32, 0).offset(offset).build(),
        })
    }

    fn register(&self) -> bool {
        // Without the privilege it would use up locked memory that the user's other rings need. Older kernels,
        // which do not defer work, first wait for every operation to end.
        let is_free = capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
        let Range { start, end } = self.favourite;
        let memory = libc::iovec { iov_base: start.cast(), iov_len: end.addr() - start.addr() };
        // SAFETY: the caller of `favour` keeps the pages, and the kernel touches them only for our transfers.
        is_free && self.defers_work && unsafe { self.ring.submitter().register_buffers(&[memory]) }.is_ok()
    }

    pub(super) fn submit(&mut self) {
        check(self.ring.submit());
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

    /// Linux counts any wait on a ring as iowait, even one for sockets alone. Since 6.15 it can be told not to.
    pub(super) fn wait(
        &mut self,
        timeout: Option<Duration>,
        for_disk: bool,
        ended: &mut Vec<(Token, Outcome)>,
    ) {
        ended.append(&mut self.ended);
        let timeout = if ended.is_empty() { timeout } else { Some(Duration::ZERO) };
        let mut flags = EnterFlags::empty();
        flags.set(EnterFlags::NO_IOWAIT, !for_disk && self.ring.params().is_feature_no_iowait());
        let sleep = |args: SubmitArgs| self.ring.submitter().submit_with_args_and_flags(1, &args, flags);
        check(match timeout {
            Some(Duration::ZERO) => self.peek(),
            Some(timeout) => sleep(SubmitArgs::new().timespec(&Timespec::from(timeout))),
            None => sleep(SubmitArgs::new()),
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
