//! Replies that wait to be sent, in order.

use std::ptr;

use iofair_nbd::Reply;
use libc::{iovec, msghdr};

use super::pieces::{Pieces, Queue};
use crate::memory::Holder;

const REPLIES_PER_SEND: usize = 32;

/// What the kernel reads during a send. Pieces move in memory, so it has copies of their headers.
struct Batch {
    message: msghdr,
    vectors: [iovec; 2 * REPLIES_PER_SEND],
    headers: [Reply; REPLIES_PER_SEND],
}

pub(super) struct Outbox {
    queue: Queue,
    /// Of the first reply.
    sent_bytes: usize,
    batch: Box<Batch>,
}

impl Outbox {
    pub(super) fn new() -> Self {
        let batch = Batch {
            // SAFETY: all zeroes are an empty message, which names no memory.
            message: unsafe { std::mem::zeroed() },
            vectors: [iovec { iov_base: ptr::null_mut(), iov_len: 0 }; 2 * REPLIES_PER_SEND],
            headers: Default::default(),
        };
        Self { queue: Queue::default(), sent_bytes: 0, batch: Box::new(batch) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Queues `reply`, followed by the first `len` bytes of the piece's data.
    pub(super) fn push(&mut self, key: usize, reply: Reply, len: usize, pieces: &mut Pieces) {
        (pieces.all[key].reply, pieces.all[key].len) = (reply, len);
        self.queue.push(key, pieces);
    }

    /// The message for the next send. It stays valid until [`sent`](Self::sent) or [`clear`](Self::clear).
    pub(super) fn message(&mut self, pieces: &Pieces) -> *const msghdr {
        let Batch { message, vectors, headers } = &mut *self.batch;
        let (mut count, mut skip) = (0, self.sent_bytes);
        for (piece, header) in self.queue.iter(pieces).zip(headers) {
            *header = piece.reply;
            let header = header.as_bytes();
            for (start, len) in [(header.as_ptr().cast_mut(), header.len()), (piece.data, piece.len)] {
                if len > skip {
                    vectors[count] = iovec { iov_base: start.wrapping_add(skip).cast(), iov_len: len - skip };
                    count += 1;
                }
                skip = skip.saturating_sub(len);
            }
        }
        (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), count as _);
        message
    }

    pub(super) fn sent(&mut self, count: usize, holder: &mut Holder, pieces: &mut Pieces) {
        self.sent_bytes += count;
        while let Some(key) = self.queue.first() {
            let piece = &pieces.all[key];
            let Some(rest) = self.sent_bytes.checked_sub(piece.reply.as_bytes().len() + piece.len) else {
                break;
            };
            self.sent_bytes = rest;
            self.queue.pop(pieces);
            pieces.release(key, holder);
        }
    }

    pub(super) fn clear(&mut self, holder: &mut Holder, pieces: &mut Pieces) {
        self.sent_bytes = 0;
        self.queue.release_all(holder, pieces);
    }
}
