//! Operations on io_uring: a batch is submitted and awaited in one system call.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use io_uring::squeue::Entry;
use io_uring::types::{Fd, FsyncFlags, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, opcode};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

use super::operation::{Operation, OperationKind};
use super::{FileOp, Outcome, SocketOp};
use crate::memory::Span;

/// A full submission queue is submitted early. The kernel keeps completions that do not fit.
const SUBMISSIONS: u32 = 512;
const COMPLETIONS: u32 = 4096;
/// Linux shows the disk nothing of a batch until it has prepared all of it. With small ones, the two work at once.
const DISK_BATCH: usize = 8;
/// In place of a key: nobody waits for it.
const UNNAMED: u64 = u64::MAX;

pub(super) struct Uring {
    ring: IoUring,
    defers_work: bool,
    /// Memory that is worth registering, and whether it is, once a transfer has used it.
    pinnable: Option<Span>,
    is_registered: Option<bool>,
    /// Completions taken early, to make room.
    ended: Vec<(usize, Outcome)>,
}

impl Uring {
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
        Ok(Self { ring, defers_work, pinnable: None, is_registered: None, ended: Vec::new() })
    }

    pub(super) fn defers_work(&self) -> bool {
        self.defers_work
    }

    pub(super) fn pin_when_used(&mut self, memory: Span) {
        self.pinnable = Some(memory);
    }

    /// A transfer that lies within the registered memory needs no pinning of its own.
    fn is_pinned(&mut self, vectors: &[libc::iovec]) -> bool {
        let (Some(pinnable), [vector]) = (&self.pinnable, vectors) else { return false };
        let skip = vector.iov_base.addr().checked_sub(pinnable.address());
        let register = || {
            // Without the privilege it would use up locked memory that the user's other rings need. Older kernels,
            // which do not defer work, first wait for every operation to end.
            let is_free = capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
            // SAFETY: `pinnable` keeps the span mapped until the ring has closed, and the kernel touches it only for our
            // transfers.
            is_free
                && self.defers_work
                && unsafe { self.ring.submitter().register_buffers(&[pinnable.vector()]) }.is_ok()
        };
        skip.is_some_and(|skip| skip + vector.iov_len <= pinnable.len())
            && *self.is_registered.get_or_insert_with(register)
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

    /// The caller keeps the operation until `wait` reports its key.
    pub(super) fn start(&mut self, key: usize, operation: &Operation) {
        let entry = match operation.kind {
            OperationKind::Socket(op) => socket_entry(op, operation),
            OperationKind::File(op) => file_entry(op, operation, self.is_pinned(&operation.vectors)),
            OperationKind::Command(device, op, command) => {
                opcode::UringCmd16::new(Fd(device), op).cmd(command).build()
            }
        };
        self.push(&entry.user_data(key as u64));
        if matches!(operation.kind, OperationKind::File(_)) && self.ring.submission().len() >= DISK_BATCH {
            self.submit();
        }
    }

    pub(super) fn cancel(&mut self, key: usize) {
        self.push(&opcode::AsyncCancel::new(key as u64).build().user_data(UNNAMED));
    }

    fn push(&mut self, entry: &Entry) {
        // SAFETY: the entry names only what its operation owns, which the driver keeps until it is reported.
        while unsafe { self.ring.submission().push(entry) }.is_err() {
            check(self.ring.submit());
            reap(&mut self.ring, &mut self.ended);
        }
    }

    /// Linux counts any wait on a ring as iowait, even one for sockets alone. Since 6.15 it can be told not to.
    pub(super) fn wait(
        &mut self,
        timeout: Option<Duration>,
        for_disk: bool,
        ended: &mut Vec<(usize, Outcome)>,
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
        // SAFETY: this call lends no memory. The driver keeps what the submitted entries name until they are reported.
        unsafe {
            submitter.enter::<libc::sigset_t>(submissions.len() as u32, 0, EnterFlags::GETEVENTS.bits(), None)
        }
    }
}

fn reap(ring: &mut IoUring, ended: &mut Vec<(usize, Outcome)>) {
    ended.extend(ring.completion().filter(|entry| entry.user_data() != UNNAMED).map(|entry| {
        let outcome = usize::try_from(entry.result()).map_err(|_| Errno::from_raw_os_error(-entry.result()));
        (entry.user_data() as usize, outcome)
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

fn socket_entry(op: SocketOp, operation: &Operation) -> Entry {
    let (socket, flags) = (Fd(operation.descriptor().as_raw_fd()), libc::MSG_NOSIGNAL);
    match (op, &operation.vectors[..]) {
        (SocketOp::Poll(events), _) => opcode::PollAdd::new(socket, events.bits().into()).build(),
        (SocketOp::Receive, into) => {
            opcode::Recv::new(socket, into[0].iov_base.cast(), into[0].iov_len as u32).build()
        }
        (SocketOp::Send, [from]) => {
            opcode::Send::new(socket, from.iov_base.cast(), from.iov_len as u32).flags(flags).build()
        }
        (SocketOp::Send, _) => opcode::SendMsg::new(socket, &*operation.message).flags(flags as u32).build(),
    }
}

pub(super) fn can_do(op: FileOp) -> bool {
    !matches!(op, FileOp::Fail(_) | FileOp::Discard { .. } | FileOp::Extents { .. })
}

fn file_entry(op: FileOp, operation: &Operation, is_pinned: bool) -> Entry {
    let (file, vectors) = (Fd(operation.descriptor().as_raw_fd()), &operation.vectors);
    let (list, count) = (vectors.as_ptr(), vectors.len() as u32);
    let (start, len) =
        vectors.first().map_or_else(Default::default, |it| (it.iov_base.cast::<u8>(), it.iov_len as u32));
    match op {
        FileOp::Read { offset } if is_pinned => {
            opcode::ReadFixed::new(file, start, len, 0).offset(offset).build()
        }
        FileOp::Write { offset } if is_pinned => {
            opcode::WriteFixed::new(file, start, len, 0).offset(offset).build()
        }
        FileOp::Read { offset } => opcode::Readv::new(file, list, count).offset(offset).build(),
        FileOp::Write { offset } => opcode::Writev::new(file, list, count).offset(offset).build(),
        FileOp::Sync => opcode::Fsync::new(file).flags(FsyncFlags::DATASYNC).build(),
        FileOp::Fallocate { mode, offset, len } => {
            opcode::Fallocate::new(file, len).offset(offset).mode(mode.bits() as i32).build()
        }
        FileOp::Fail(_) | FileOp::Discard { .. } | FileOp::Extents { .. } => {
            unreachable!("the threads do those")
        }
    }
}
