//! Pieces: the parts in which a client's requests hold memory, from admission until their reply is sent.
//!
//! Every piece holds at least a page, even one with no data, so the page budget bounds them all.

use std::io;

use iofair_nbd::Reply;
use slab::Slab;

use super::MAX_CONNECTIONS;
use crate::memory::{Budget, Buffer, Holder, PAGE, Pool, Span};

/// For all disks together.
pub(super) const BUFFER_PAGES: usize = (144 << 20) / PAGE;

pub(super) struct Piece {
    pub connection: usize,
    pub pending: usize,
    /// Where its data starts in the volume.
    pub offset: u64,
    pub data: Span,
    /// The data path has finished it, and it need not be repeated.
    pub is_done: bool,
    /// What goes before the data, once the piece is a reply.
    pub reply: Reply,
    buffer: Buffer,
    next: Option<usize>,
}

/// Pieces in order, linked through themselves, so that a connection needs no room of its own for them.
#[derive(Default)]
pub(super) struct PieceList {
    ends: Option<(usize, usize)>,
}

impl PieceList {
    pub(super) fn is_empty(&self) -> bool {
        self.ends.is_none()
    }

    pub(super) fn first(&self) -> Option<usize> {
        self.ends.map(|(first, _)| first)
    }

    pub(super) fn push(&mut self, key: usize, pieces: &mut Pieces) {
        pieces.all[key].next = None;
        if let Some((_, last)) = self.ends {
            pieces.all[last].next = Some(key);
        }
        self.ends = Some((self.first().unwrap_or(key), key));
    }

    pub(super) fn pop(&mut self, pieces: &Pieces) -> Option<usize> {
        let (first, last) = self.ends?;
        self.ends = pieces.all[first].next.map(|next| (next, last));
        Some(first)
    }

    pub(super) fn iter<'a>(&self, pieces: &'a Pieces) -> impl Iterator<Item = &'a Piece> + use<'a> {
        let get = |key: Option<usize>| key.map(|key| &pieces.all[key]);
        std::iter::successors(get(self.first()), move |piece| get(piece.next))
    }

    pub(super) fn release_all(&mut self, holder: &mut Holder, pieces: &mut Pieces) {
        while let Some(key) = self.pop(pieces) {
            pieces.release(key, holder);
        }
    }
}

pub(super) struct Pieces {
    pub all: Slab<Piece>,
    pub pool: Pool,
    pub budget: Budget,
    pub connections: usize,
}

impl Pieces {
    pub(super) fn new() -> io::Result<Self> {
        // Beyond the budget lies a last page for each connection.
        let pool = Pool::new(BUFFER_PAGES + MAX_CONNECTIONS)?;
        Ok(Self { all: Slab::new(), pool, budget: Budget::default(), connections: 0 })
    }

    /// A piece with room for `len` bytes from `skew` on, or for as many as can be had.
    ///
    /// A holder that has other pieces gets all or nothing: it waits for one of those to end.
    pub(super) fn admit(
        &mut self,
        holder: &mut Holder,
        (connection, pending): (usize, usize),
        offset: u64,
        skew: usize,
        len: usize,
    ) -> Option<usize> {
        let wanted = (skew + len).div_ceil(PAGE).max(1);
        let (allowed, within) = (self.budget.allowance(*holder, self.connections), self.budget.total_pages());
        let buffer = if holder.pages > 0 {
            (wanted <= allowed).then(|| self.pool.take(wanted, within))?
        } else {
            std::iter::successors(Some(wanted.min(allowed)), |&pages| (pages > 1).then_some(pages / 2))
                .find_map(|pages| self.pool.take(pages, within))
                .or_else(|| self.pool.take(1, usize::MAX))
        }?;
        self.budget.charge(holder, buffer.pages());
        let (data, reply, is_done) = (buffer.span.part(skew, len), Reply::default(), false);
        Some(self.all.insert(Piece { connection, pending, offset, data, is_done, reply, buffer, next: None }))
    }

    pub(super) fn release(&mut self, key: usize, holder: &mut Holder) {
        let buffer = self.all.remove(key).buffer;
        self.budget.refund(holder, buffer.pages());
        self.pool.give_back(buffer);
    }
}
