//! Exchanges: a connection's requests that have no reply yet, and how their pieces become one.
//!
//! With structured replies, each piece of a read goes out when it and those before it are ready. A simple reply says at its
//! start whether the whole read worked, so its pieces are gathered. If they do not fit in the connection's
//! memory, the reply is streamed, and an error after its start can only end the connection.

use iofair_nbd::{Action, Command, ErrorCode, Reply, Session, extent_descriptor};
use slab::Slab;

use super::outbox::Outbox;
use super::pieces::{Pieces, Queue};
use crate::memory::{Holder, Span};
use crate::request::{Extent, Failure};

/// What all connections on a disk share.
pub(super) struct Shared {
    pub pieces: Pieces,
    pub exchanges: Slab<Exchange>,
}

pub(super) struct Exchange {
    pub connection: usize,
    command: Command,
    pieces_on_path: u32,
    /// No more pieces will come.
    complete: bool,
    result: Result<(), ErrorCode>,
    /// In order. They leave only from the front, so that what remains of the request is one range.
    pieces: Queue,
}

impl Exchange {
    /// What is left to do of it, if its pieces from byte `taken` on have not been passed on. Adds its payload.
    pub(super) fn remainder(&self, taken: u32, pieces: &Pieces, payload: &mut Vec<u8>) -> Command {
        let mut command = self.command;
        if matches!(command.action, Action::Read | Action::Write) {
            let done =
                self.pieces.iter(pieces).next().map_or(taken, |first| (first.offset - command.offset) as u32);
            (command.offset, command.len) = (command.offset + u64::from(done), command.len - done);
        }
        let is_write = command.action == Action::Write;
        self.pieces.iter(pieces).filter(|_| is_write).for_each(|piece| piece.data.extend(payload));
        command.action = match (command.action, self.result) {
            (Action::Answer { result, payload }, _) => Action::Answer { result, payload: payload - taken },
            (_, result @ Err(_)) => {
                Action::Answer { result, payload: if is_write { command.len } else { 0 } }
            }
            (action, Ok(())) => action,
        };
        command
    }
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
    /// Cancelled pieces stay, for another process to repeat.
    pub suspended: bool,
}

impl Replies {
    pub(super) fn new(session: Session, volume: usize, outbox: Outbox, streaming: bool) -> Self {
        let (holder, broken, suspended) = (Holder { volume, pages: 0 }, false, false);
        Self { session, holder, outbox, unanswered: 0, changes_on_path: 0, streaming, broken, suspended }
    }

    pub(super) fn open(&mut self, connection: usize, command: Command, shared: &mut Shared) -> usize {
        self.unanswered += 1;
        shared.exchanges.insert(Exchange {
            connection,
            command,
            pieces_on_path: 0,
            complete: false,
            result: Ok(()),
            pieces: Queue::default(),
        })
    }

    /// Notes that a piece has gone to the data path.
    pub(super) fn on_submit(&mut self, piece: usize, last: bool, shared: &mut Shared) {
        let exchange = &mut shared.exchanges[shared.pieces.all[piece].exchange];
        exchange.pieces_on_path += 1;
        exchange.complete = last;
        self.changes_on_path += usize::from(changes_data(exchange.command.action));
        exchange.pieces.push(piece, &mut shared.pieces);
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
            self.close(key, shared).pieces.release_all(&mut self.holder, &mut shared.pieces);
        }
    }

    pub(super) fn on_finished(&mut self, key: usize, result: Result<usize, Failure>, shared: &mut Shared) {
        let (pieces, is_kept) = (&mut shared.pieces, self.suspended && result == Err(Failure::Cancelled));
        let exchange_key = pieces.all[key].exchange;
        let exchange = &mut shared.exchanges[exchange_key];
        let Command { cookie, action, .. } = exchange.command;
        exchange.pieces_on_path -= 1;
        self.changes_on_path -= usize::from(changes_data(action));
        if is_kept {
            return;
        }
        pieces.all[key].is_done = true;
        exchange.result = exchange.result.and(result.map(drop).map_err(error_code));
        if self.gathers(exchange) {
            if exchange.complete && exchange.pieces.iter(pieces).all(|piece| piece.is_done) {
                self.send_gathered(exchange, pieces);
                self.streaming = false;
            }
        } else {
            while let Some(key) = exchange.pieces.first().filter(|&first| pieces.all[first].is_done) {
                exchange.pieces.pop(pieces);
                let (last, piece) = (exchange.complete && exchange.pieces.is_empty(), &pieces.all[key]);
                let (offset, len) = (piece.offset, piece.data.len());
                match (action, exchange.result) {
                    (Action::Read, Ok(())) => {
                        self.outbox.push(key, Reply::data(cookie, offset, len as u32, last), len, pieces)
                    }
                    (Action::BlockStatus { .. }, Ok(())) => {
                        let len = describe_extents(&piece.data, result.unwrap_or(0));
                        self.outbox.push(key, Reply::block_status(cookie, len as u32), len, pieces);
                    }
                    (_, result) if last => {
                        self.outbox.push(key, Reply::done(&self.session, cookie, result), 0, pieces)
                    }
                    _ => pieces.release(key, &mut self.holder),
                }
            }
        }
        // The rest of a reply that has begun cannot carry an error.
        self.broken |= self.streaming && exchange.result.is_err();
        if exchange.complete && exchange.pieces.is_empty() {
            self.close(exchange_key, shared);
        }
    }

    /// Called when an exchange cannot get memory for its next piece. Returns true if that has freed some.
    pub(super) fn relieve(&mut self, key: usize, shared: &mut Shared) -> bool {
        let exchange = &mut shared.exchanges[key];
        let alone = self.unanswered == 1 && (self.streaming || self.outbox.is_empty());
        if !alone || exchange.pieces_on_path > 0 || exchange.pieces.is_empty() {
            return false;
        }
        if exchange.result.is_err() && !self.streaming {
            exchange.pieces.release_all(&mut self.holder, &mut shared.pieces);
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
        while let Some(key) = exchange.pieces.pop(pieces) {
            match (header.take(), exchange.result) {
                (header, Ok(())) => {
                    self.outbox.push(key, header.unwrap_or_default(), pieces.all[key].data.len(), pieces)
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
fn describe_extents(room: &Span, count: usize) -> usize {
    for (index, extent) in Extent::load_all(room, count).enumerate() {
        room.write(index * size_of::<Extent>(), &extent_descriptor(extent.len, extent.is_hole()));
    }
    count * size_of::<Extent>()
}
