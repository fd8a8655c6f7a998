//! A connection's requests that have no reply yet, and how their pieces become one.
//!
//! With structured replies, each piece of a read goes out when it and those before it are ready. A simple reply says at its
//! start whether the whole read worked, so its pieces are gathered. If they do not fit in the connection's
//! memory, the reply is streamed, and an error after its start can only end the connection.

use iofair_nbd::{Action, Command, ErrorCode, Reply, Session, extent_descriptor};
use slab::Slab;

use super::pieces::{PieceList, Pieces};
use super::send_queue::SendQueue;
use crate::memory::{Holder, Span};
use crate::request::{Extent, Failure};

/// What all connections on a disk share.
pub(super) struct Shared {
    pub pieces: Pieces,
    pub pending_requests: Slab<PendingRequest>,
}

pub(super) struct PendingRequest {
    pub connection: usize,
    command: Command,
    pieces_on_path: u32,
    /// No more pieces will come.
    complete: bool,
    result: Result<(), ErrorCode>,
    /// In order. They leave only from the front, so that what remains of the request is one range.
    pieces: PieceList,
}

impl PendingRequest {
    /// What is left to do of it, if its pieces from byte `taken` on have not been passed on. Adds its payload.
    pub(super) fn remainder(&self, taken: u32, pieces: &Pieces, payload: &mut Vec<u8>) -> Command {
        let mut command = self.command;
        if matches!(command.action, Action::Read | Action::Write) {
            let done =
                self.pieces.iter(pieces).next().map_or(taken, |first| (first.offset - command.offset) as u32);
            (command.offset, command.len) = (command.offset + u64::from(done), command.len - done);
        }
        let is_write = command.action == Action::Write;
        self.pieces.iter(pieces).filter(|_| is_write).for_each(|piece| piece.data.read_to_vec(payload));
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
    pub send_queue: SendQueue,
    /// Pending requests.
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
    pub(super) fn new(session: Session, volume: usize, send_queue: SendQueue, streaming: bool) -> Self {
        let (holder, broken, suspended) = (Holder { volume, pages: 0 }, false, false);
        Self { session, holder, send_queue, unanswered: 0, changes_on_path: 0, streaming, broken, suspended }
    }

    pub(super) fn open(&mut self, connection: usize, command: Command, shared: &mut Shared) -> usize {
        self.unanswered += 1;
        shared.pending_requests.insert(PendingRequest {
            connection,
            command,
            pieces_on_path: 0,
            complete: false,
            result: Ok(()),
            pieces: PieceList::default(),
        })
    }

    /// Notes that a piece has gone to the data path.
    pub(super) fn on_submit(&mut self, piece: usize, last: bool, shared: &mut Shared) {
        let pending = &mut shared.pending_requests[shared.pieces.all[piece].pending];
        pending.pieces_on_path += 1;
        pending.complete = last;
        self.changes_on_path += usize::from(changes_data(pending.command.action));
        pending.pieces.push(piece, &mut shared.pieces);
    }

    /// Answers a pending request that needs nothing of the disk.
    pub(super) fn answer(&mut self, piece: usize, result: Result<(), ErrorCode>, shared: &mut Shared) {
        let cookie = self.close(shared.pieces.all[piece].pending, shared).command.cookie;
        self.send_queue.push(piece, Reply::done(&self.session, cookie, result), 0, &mut shared.pieces);
    }

    /// Gives up on the pieces of a pending request that have not been admitted.
    pub(super) fn abandon(&mut self, key: usize, shared: &mut Shared) {
        let pending = &mut shared.pending_requests[key];
        (pending.complete, pending.result) = (true, Err(ErrorCode::Io));
        if pending.pieces_on_path == 0 {
            self.close(key, shared).pieces.release_all(&mut self.holder, &mut shared.pieces);
        }
    }

    pub(super) fn on_finished(&mut self, key: usize, result: Result<usize, Failure>, shared: &mut Shared) {
        let (pieces, is_kept) = (&mut shared.pieces, self.suspended && result == Err(Failure::Cancelled));
        let pending_key = pieces.all[key].pending;
        let pending = &mut shared.pending_requests[pending_key];
        let Command { cookie, action, .. } = pending.command;
        pending.pieces_on_path -= 1;
        self.changes_on_path -= usize::from(changes_data(action));
        if is_kept {
            return;
        }
        pieces.all[key].is_done = true;
        pending.result = pending.result.and(result.map(drop).map_err(error_code));
        if self.gathers(pending) {
            if pending.complete && pending.pieces.iter(pieces).all(|piece| piece.is_done) {
                self.send_gathered(pending, pieces);
                self.streaming = false;
            }
        } else {
            while let Some(key) = pending.pieces.first().filter(|&first| pieces.all[first].is_done) {
                pending.pieces.pop(pieces);
                let (last, piece) = (pending.complete && pending.pieces.is_empty(), &pieces.all[key]);
                let (offset, len) = (piece.offset, piece.data.len());
                match (action, pending.result) {
                    (Action::Read, Ok(())) => {
                        self.send_queue.push(key, Reply::data(cookie, offset, len as u32, last), len, pieces)
                    }
                    (Action::BlockStatus { .. }, Ok(())) => {
                        let len = describe_extents(&piece.data, result.unwrap_or(0));
                        self.send_queue.push(key, Reply::block_status(cookie, len as u32), len, pieces);
                    }
                    (_, result) if last => {
                        self.send_queue.push(key, Reply::done(&self.session, cookie, result), 0, pieces)
                    }
                    _ => pieces.release(key, &mut self.holder),
                }
            }
        }
        // The rest of a reply that has begun cannot carry an error.
        self.broken |= self.streaming && pending.result.is_err();
        if pending.complete && pending.pieces.is_empty() {
            self.close(pending_key, shared);
        }
    }

    /// Called when a pending request cannot get memory for its next piece. Returns true if that has freed some.
    pub(super) fn relieve(&mut self, key: usize, shared: &mut Shared) -> bool {
        let pending = &mut shared.pending_requests[key];
        let alone = self.unanswered == 1 && (self.streaming || self.send_queue.is_empty());
        if !alone || pending.pieces_on_path > 0 || pending.pieces.is_empty() {
            return false;
        }
        if pending.result.is_err() && !self.streaming {
            pending.pieces.release_all(&mut self.holder, &mut shared.pieces);
            return true;
        }
        self.send_gathered(pending, &mut shared.pieces);
        self.streaming = true;
        false
    }

    fn send_gathered(&mut self, pending: &mut PendingRequest, pieces: &mut Pieces) {
        let mut header =
            (!self.streaming).then(|| Reply::done(&self.session, pending.command.cookie, pending.result));
        self.broken |= self.streaming && pending.result.is_err();
        while let Some(key) = pending.pieces.pop(pieces) {
            match (header.take(), pending.result) {
                (header, Ok(())) => {
                    self.send_queue.push(key, header.unwrap_or_default(), pieces.all[key].data.len(), pieces)
                }
                (Some(header), Err(_)) => self.send_queue.push(key, header, 0, pieces),
                (None, Err(_)) => pieces.release(key, &mut self.holder),
            }
        }
    }

    fn gathers(&self, pending: &PendingRequest) -> bool {
        pending.command.action == Action::Read && !self.session.structured_replies
    }

    fn close(&mut self, key: usize, shared: &mut Shared) -> PendingRequest {
        self.unanswered -= 1;
        shared.pending_requests.remove(key)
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
