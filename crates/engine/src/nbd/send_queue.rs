//! Replies that wait to be sent, in order.

use std::io;

use iofair_nbd::Reply;

use super::pieces::{PieceList, Pieces};
use crate::memory::{Holder, Region, Span};

const REPLIES_PER_SEND: usize = 32;
/// A client that has left this much of an earlier process's replies unread gets no new ones.
const MOST_INHERITED_BYTES: usize = 32 << 20;

pub(super) struct SendQueue {
    /// Another process's replies, which go first.
    inherited: Option<Span>,
    queue: PieceList,
    /// Of the first reply in the queue.
    sent_bytes: usize,
    /// What the kernel reads during a send. Pieces move in memory, so it has copies of their headers.
    headers: Span,
}

impl SendQueue {
    pub(super) fn new(unsent: &[u8]) -> io::Result<Self> {
        let inherited = (!unsent.is_empty()).then(|| Region::anonymous(unsent.len())).transpose()?;
        inherited.iter().for_each(|span| span.write(0, unsent));
        let headers = Region::anonymous(REPLIES_PER_SEND * size_of::<Reply>())?;
        Ok(Self { inherited, queue: PieceList::default(), sent_bytes: 0, headers })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.inherited.is_none()
    }

    pub(super) fn is_overfull(&self) -> bool {
        self.inherited.as_ref().is_some_and(|span| span.len() > MOST_INHERITED_BYTES)
    }

    /// Queues `reply`, followed by the first `len` bytes of the piece's data.
    pub(super) fn push(&mut self, key: usize, reply: Reply, len: usize, pieces: &mut Pieces) {
        pieces.all[key].reply = reply;
        pieces.all[key].data.narrow(0, len);
        self.queue.push(key, pieces);
    }

    /// Adds what the next send is to carry. It must not be called again before [`sent`](Self::sent).
    pub(super) fn gather(&self, pieces: &Pieces, spans: &mut Vec<Span>) {
        if let Some(inherited) = &self.inherited {
            return spans.push(inherited.clone());
        }
        let (mut filled, mut skip) = (0, self.sent_bytes);
        for piece in self.queue.iter(pieces).take(REPLIES_PER_SEND) {
            let header = piece.reply.as_bytes();
            self.headers.write(filled, header);
            for (span, start, len) in
                [(&self.headers, filled, header.len()), (&piece.data, 0, piece.data.len())]
            {
                if len > skip {
                    span.part(start + skip, len - skip).append_to(spans);
                }
                skip = skip.saturating_sub(len);
            }
            filled += header.len();
        }
    }

    pub(super) fn sent(&mut self, count: usize, holder: &mut Holder, pieces: &mut Pieces) {
        if let Some(inherited) = self.inherited.take() {
            self.inherited = (count < inherited.len()).then(|| inherited.part(count, usize::MAX));
            return;
        }
        self.sent_bytes += count;
        while let Some(key) = self.queue.first() {
            let piece = &pieces.all[key];
            let Some(rest) = self.sent_bytes.checked_sub(piece.reply.as_bytes().len() + piece.data.len())
            else {
                break;
            };
            self.sent_bytes = rest;
            self.queue.pop(pieces);
            pieces.release(key, holder);
        }
    }

    /// All that it has yet to send.
    pub(super) fn bytes(&self, pieces: &Pieces) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.inherited.iter().for_each(|span| span.read_to_vec(&mut bytes));
        for piece in self.queue.iter(pieces) {
            bytes.extend(piece.reply.as_bytes());
            piece.data.read_to_vec(&mut bytes);
        }
        bytes.drain(..self.sent_bytes);
        bytes
    }

    pub(super) fn clear(&mut self, holder: &mut Holder, pieces: &mut Pieces) {
        (self.inherited, self.sent_bytes) = (None, 0);
        self.queue.release_all(holder, pieces);
    }
}
