//! What the driver can be asked to do, and the table of what it has under way.

use std::ops::Index;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;

use libc::{iovec, msghdr};
use rustix::event::PollFlags;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::memory::Span;
use crate::request::Front;

/// Says whose operation has ended. Keys are not reused while an operation names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Bell,
    Command(usize),
    Extents(usize),
    Front(Front, usize),
}

/// Waits for a peer. Shutting the socket down ends it.
#[derive(Clone, Copy)]
pub(crate) enum SocketOp {
    Receive,
    Send,
    /// Ends with the events that happened, of these or of hang-up and error.
    Poll(PollFlags),
}

#[derive(Clone, Copy)]
pub(crate) enum FileOp {
    Read {
        offset: u64,
    },
    Write {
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
    /// Fills its one span with the extents from `offset` on, and ends with their number: at least one.
    Extents {
        offset: u64,
        len: u32,
    },
}

#[derive(Clone, Copy)]
pub(super) enum OperationKind {
    Socket(SocketOp),
    File(FileOp),
    Command(RawFd, u32, [u8; 16]),
}

type Descriptor = Arc<dyn AsFd>;

/// What the kernel reads of it lies on the heap, so it may move.
pub(super) struct Operation {
    pub token: Token,
    pub kind: OperationKind,
    descriptor: Option<Descriptor>,
    spans: Vec<Span>,
    pub vectors: Vec<iovec>,
    /// Names the vectors.
    pub message: Box<msghdr>,
}

impl Operation {
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_deref().expect("only a command has none").as_fd()
    }
}

/// Unlike a slab it keeps vacant entries, so that an operation needs no allocation.
#[derive(Default)]
pub(super) struct Operations {
    all: Vec<Operation>,
    vacant: Vec<usize>,
}

impl Operations {
    pub(super) fn insert(
        &mut self,
        token: Token,
        descriptor: Option<Descriptor>,
        kind: OperationKind,
        memory: impl IntoIterator<Item = Span>,
    ) -> usize {
        let key = self.vacant.pop().unwrap_or_else(|| {
            // SAFETY: all zeroes are an empty message, which names no memory.
            let (message, (spans, vectors)) = (Box::new(unsafe { std::mem::zeroed() }), Default::default());
            self.all.push(Operation { token, kind, descriptor: None, spans, vectors, message });
            self.all.len() - 1
        });
        let operation = &mut self.all[key];
        (operation.token, operation.kind, operation.descriptor) = (token, kind, descriptor);
        operation.spans.extend(memory);
        operation.vectors.extend(operation.spans.iter().map(Span::vector));
        operation.message.msg_iov = operation.vectors.as_mut_ptr();
        operation.message.msg_iovlen = operation.vectors.len() as _;
        key
    }

    /// Only once the kernel has reported its end.
    pub(super) fn remove(&mut self, key: usize) -> Token {
        let operation = &mut self.all[key];
        operation.descriptor = None;
        operation.spans.clear();
        operation.vectors.clear();
        self.vacant.push(key);
        operation.token
    }

    pub(super) fn on_clients_sockets(&self) -> impl Iterator<Item = usize> {
        let is_one = |it: &Operation| it.descriptor.is_some() && matches!(it.token, Token::Front(..));
        (0..self.all.len()).filter(move |&key| is_one(&self.all[key]))
    }

    pub(super) fn on_files(&self) -> impl Iterator<Item = Token> {
        let is_one = |it: &&Operation| it.descriptor.is_some() && matches!(it.kind, OperationKind::File(_));
        self.all.iter().filter(is_one).map(|operation| operation.token)
    }

    pub(super) fn have_memory(&self) -> bool {
        self.all.iter().any(|operation| !operation.spans.is_empty())
    }
}

impl Index<usize> for Operations {
    type Output = Operation;

    fn index(&self, key: usize) -> &Operation {
        &self.all[key]
    }
}
