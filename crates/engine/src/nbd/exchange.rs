//! Exchanges: a connection's requests that have no reply yet, and how their pieces become one.
//!
//! With structured replies, each piece of a read goes out when it is ready. A simple reply says at its
//! start whether the whole read worked, so its pieces are gathered. If they do not fit in the connection's
//! memory, the reply is streamed, and an error after its start can only end the connection.

use std::slice;

use iofair_nbd::{Action, Command, ErrorCode, Reply, Session, extent_descriptor};
use iofair_sched::Instant;
use slab::Slab;

use super::outbox::Outbox;
use super::pieces::{Pieces, Queue};
use crate::Failure;
use crate::driver::Extent;
use crate::memory::Holder;
use crate::path::DataPath;

/// What all connections on a disk share.
pub(super) struct Shared {
    pub pieces: Pieces,
    pub exchanges: Slab<Exchange>,
}

/// What a connection works with during one turn of the disk's thread.
pub(super) struct Turn<'a> {
    pub now: Instant,
    pub shared: &'a mut Shared,
    pub path: &'a mut DataPath,
}

pub(super) struct Exchange {
    command: Command,
    pieces_on_path: u32,
    /// No more pieces will come.
    complete: bool,
    result: Result<(), ErrorCode>,
    gathered: Queue,
}

/// The replying half of a connection.
pub(super) struct Replies {
    pub session: Session,
    pub holder: Holder,
    pub outbox: Outbox,
    /// Exchanges that are open.
    pub unanswered: usize,
    /// Pieces on the data path that change data.
    pub changes_on_path: usize,
    /// Part of a simple reply is out, so no other reply may be queued.
    pub streaming: bool,
    /// A streamed reply has failed.
    pub broken: bool,
}

impl Replies {
    pub(super) fn new(session: Session, volume: usize) -> Self {
        let (holder, outbox) = (Holder { volume, pages: 0 }, Outbox::new());
        Self { session, holder, outbox, unanswered: 0, changes_on_path: 0, streaming: false, broken: false }
    }

    pub(super) fn open(&mut self, command: Command, shared: &mut Shared) -> usize {
        self.unanswered += 1;
        let gathered = Queue::default();
        shared.exchanges.insert(Exchange {
            command,
            pieces_on_path: 0,
            complete: false,
            result: Ok(()),
            gathered,
        })
    }

    /// Notes that a piece has gone to the data path.
    pub(super) fn on_submit(&mut self, piece: usize, last: bool, shared: &mut Shared) {
        let exchange = &mut shared.exchanges[shared.pieces.all[piece].exchange];
        exchange.pieces_on_path += 1;
        exchange.complete = last;
        self.changes_on_path += usize::from(changes_data(exchange.command.action));
        if self.gathers(exchange) {
            exchange.gathered.push(piece, &mut shared.pieces);
        }
    }

    /// Answers an exchange that needs nothing of the disk.
    pub(super) fn answer(&mut self, piece: usize, result: Result<(), ErrorCode>, shared: &mut Shared) {
        let cookie = self.close(shared.pieces.all[piece].exchange, shared).command.cookie;
        self.outbox.push(piece, Reply::done(&self.session, cookie, result), 0, &mut shared.pieces);
    }

    /// Gives up on the pieces of an exchange that have not been admitted.
    pub(super) fn abandon(&mut self, key: usize, shared: &mut Shared) {
        let exchange = &mut shared.exchanges[key];
        (exchange.complete, exchange.result) = (true, Err(ErrorCode::Io));
        if exchange.pieces_on_path == 0 {
            self.close(key, shared).gathered.release_all(&mut self.holder, &mut shared.pieces);
        }
    }

    pub(super) fn on_finished(&mut self, key: usize, result: Result<usize, Failure>, shared: &mut Shared) {
        let piece = &shared.pieces.all[key];
        let (exchange_key, offset, data, len) = (piece.exchange, piece.offset, piece.data, piece.len);
        let exchange = &mut shared.exchanges[exchange_key];
        let Command { cookie, action, .. } = exchange.command;
        exchange.pieces_on_path -= 1;
        exchange.result = exchange.result.and(result.map(drop).map_err(error_code));
        self.changes_on_path -= usize::from(changes_data(action));
        let last = exchange.complete && exchange.pieces_on_path == 0;
        let pieces = &mut shared.pieces;
        match (action, exchange.result) {
            _ if self.gathers(exchange) => {
                if last {
                    self.send_gathered(exchange, pieces);
                    self.streaming = false;
                }
            }
            (Action::Read, Ok(())) => {
                self.outbox.push(key, Reply::data(cookie, offset, len as u32, last), len, pieces)
            }
            (Action::BlockStatus { .. }, Ok(())) => {
                // SAFETY: the data path has given the piece's page back, with this many extents in it.
                let len = unsafe { describe_extents(data, result.unwrap_or(0)) };
                self.outbox.push(key, Reply::block_status(cookie, len as u32), len, pieces);
            }
            (_, result) if last => {
                self.outbox.push(key, Reply::done(&self.session, cookie, result), 0, pieces)
            }
            _ => pieces.release(key, &mut self.holder),
        }
        if last {
            self.close(exchange_key, shared);
        }
    }

    /// Called when an exchange cannot get memory for its next piece. Returns true if that has freed some.
    pub(super) fn relieve(&mut self, key: usize, shared: &mut Shared) -> bool {
        let exchange = &mut shared.exchanges[key];
        let alone = self.unanswered == 1 && (self.streaming || self.outbox.is_empty());
        if !alone || exchange.pieces_on_path > 0 || exchange.gathered.is_empty() {
            return false;
        }
        if exchange.result.is_err() && !self.streaming {
            exchange.gathered.release_all(&mut self.holder, &mut shared.pieces);
            return true;
        }
        self.send_gathered(exchange, &mut shared.pieces);
        self.streaming = true;
        false
    }

    fn send_gathered(&mut self, exchange: &mut Exchange, pieces: &mut Pieces) {
        let mut header =
            (!self.streaming).then(|| Reply::done(&self.session, exchange.command.cookie, exchange.result));
        self.broken |= self.streaming && exchange.result.is_err();
        while let Some(key) = exchange.gathered.pop(pieces) {
            match (header.take(), exchange.result) {
                (header, Ok(())) => {
                    self.outbox.push(key, header.unwrap_or_default(), pieces.all[key].len, pieces)
                }
                (Some(header), Err(_)) => self.outbox.push(key, header, 0, pieces),
                (None, Err(_)) => pieces.release(key, &mut self.holder),
            }
        }
    }

    fn gathers(&self, exchange: &Exchange) -> bool {
        exchange.command.action == Action::Read && !self.session.structured_replies
    }

    fn close(&mut self, key: usize, shared: &mut Shared) -> Exchange {
        self.unanswered -= 1;
        shared.exchanges.remove(key)
    }
}

fn changes_data(action: Action) -> bool {
    matches!(action, Action::Write | Action::Trim | Action::Zero { .. })
}

fn error_code(failure: Failure) -> ErrorCode {
    match failure {
        Failure::NoSpace => ErrorCode::NoSpace,
        Failure::Unsupported => ErrorCode::Unsupported,
        Failure::Io | Failure::Cancelled => ErrorCode::Io,
    }
}

/// Rewrites extents as the protocol's descriptors, in place, and returns their length in bytes.
///
/// # Safety
/// The caller owns `count` extents at `start`.
unsafe fn describe_extents(start: *mut u8, count: usize) -> usize {
    // SAFETY: the caller owns the memory.
    for slot in unsafe { slice::from_raw_parts_mut(start.cast::<[u8; size_of::<Extent>()]>(), count) } {
        // SAFETY: any bytes are an extent.
        let extent = unsafe { slot.as_ptr().cast::<Extent>().read_unaligned() };
        *slot = extent_descriptor(extent.len, extent.is_hole());
    }
    count * size_of::<Extent>()
}
