//! The receiving half of a connection: takes requests in order and passes them on in pieces.
//!
//! When the connection has all the memory it may hold, nothing more is read from its socket.

use std::ptr;

use iofair_nbd::{Action, Command, REQUEST_BYTES, Violation};
use iofair_sched::{Dispatch, Instant};

use super::exchange::{Replies, Shared, Turn};
use super::inbox::Inbox;
use crate::driver::Extent;
use crate::memory::PAGE;
use crate::path::{Front, Kind, Memory, Request};

/// A payload's rest of this length is received in place, which saves a copy but ends the batch.
const IN_PLACE_BYTES: usize = 16 << 10;

/// The request being taken in.
struct Cursor {
    command: Command,
    exchange: usize,
    arrived: Instant,
    /// Bytes that have been passed on, or dropped from a refused write.
    taken: u32,
    /// The piece that a write's payload goes into, and how much of it has come.
    filling: Option<(usize, usize)>,
}

/// Why the intake has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    Bytes,
    /// One of the connection's own pieces has to end.
    Memory,
    /// No more requests will be taken.
    Nothing,
}

pub(super) struct Intake {
    connection: usize,
    inbox: Inbox,
    cursor: Option<Cursor>,
    receiving_in_place: bool,
    received_bytes: u64,
    /// No request is taken that starts at or after this byte of the stream.
    stop_at_byte: u64,
    disconnected: bool,
}

impl Intake {
    pub(super) fn new(connection: usize, inbox: Inbox) -> Self {
        Self {
            connection,
            inbox,
            cursor: None,
            receiving_in_place: false,
            received_bytes: 0,
            stop_at_byte: u64::MAX,
            disconnected: false,
        }
    }

    /// Whether the client has asked to disconnect, in what was taken or at the end of what is `unread`.
    pub(super) fn ends_with_disconnect(&self, unread: &[u8]) -> bool {
        let tails =
            [self.inbox.unused(), unread].map(|bytes| &bytes[bytes.len().saturating_sub(REQUEST_BYTES)..]);
        self.disconnected || tails.concat().last_chunk().is_some_and(iofair_nbd::is_disconnect)
    }

    /// Takes no requests beyond those that the client has sent so far.
    pub(super) fn stop_after(&mut self, unread_bytes: u64) {
        self.stop_at_byte = self.stop_at_byte.min(self.received_bytes + unread_bytes);
    }

    pub(super) fn has_ended(&self) -> bool {
        let position = self.received_bytes - self.inbox.unused().len() as u64;
        self.cursor.is_none() && (self.disconnected || position >= self.stop_at_byte)
    }

    /// Where to receive, after [`Need::Bytes`]. It is the kernel's until [`received`](Self::received).
    pub(super) fn room(&mut self, shared: &Shared) -> (*mut u8, usize) {
        let rest = self.cursor.as_ref().and_then(|cursor| cursor.filling).map(|(key, filled)| {
            let piece = &shared.pieces.all[key];
            (piece.data.wrapping_add(filled), piece.len - filled)
        });
        let in_place = rest.filter(|&(_, len)| len >= IN_PLACE_BYTES);
        self.receiving_in_place = in_place.is_some();
        in_place.unwrap_or_else(|| self.inbox.room())
    }

    /// # Safety
    /// The kernel has filled that much of the last [`room`](Self::room), and given it back.
    pub(super) unsafe fn received(&mut self, count: usize) {
        self.received_bytes += count as u64;
        match self.cursor.as_mut().and_then(|cursor| cursor.filling.as_mut()) {
            Some((_, filled)) if self.receiving_in_place => *filled += count,
            // SAFETY: the room was the inbox's, and the caller vouches for the bytes.
            _ => unsafe { self.inbox.filled(count) },
        }
    }

    /// Drops the request being taken in. No receive may be under way.
    pub(super) fn abandon(&mut self, replies: &mut Replies, shared: &mut Shared) {
        if let Some(cursor) = self.cursor.take() {
            if let Some((piece, _)) = cursor.filling {
                shared.pieces.release(piece, &mut replies.holder);
            }
            replies.abandon(cursor.exchange, shared);
        }
    }

    /// Passes on all it can. No receive may be under way.
    pub(super) fn advance(&mut self, replies: &mut Replies, turn: &mut Turn) -> Result<Need, Violation> {
        loop {
            if self.has_ended() || replies.broken {
                return Ok(Need::Nothing);
            }
            if let Some(cursor) = &mut self.cursor {
                match cursor.take_piece(self.connection, &mut self.inbox, replies, turn) {
                    Ok(true) => self.cursor = None,
                    Ok(false) => {}
                    Err(Need::Memory) if replies.relieve(cursor.exchange, turn.shared) => {}
                    Err(need) => return Ok(need),
                }
            } else if replies.streaming {
                return Ok(Need::Memory);
            } else if let Some(bytes) = self.inbox.take_request() {
                let command = Command::parse(bytes, &replies.session)?;
                self.disconnected = command.action == Action::Disconnect;
                self.cursor = (!self.disconnected).then(|| {
                    let exchange = replies.open(command, turn.shared);
                    Cursor { command, exchange, arrived: turn.now, taken: 0, filling: None }
                });
            } else {
                return Ok(Need::Bytes);
            }
        }
    }
}

impl Cursor {
    /// Passes on the next piece, and says whether it was the last.
    fn take_piece(
        &mut self,
        connection: usize,
        inbox: &mut Inbox,
        replies: &mut Replies,
        turn: &mut Turn,
    ) -> Result<bool, Need> {
        let kind = match self.command.action {
            Action::Read => Kind::Read,
            Action::Write => Kind::Write,
            Action::Flush => Kind::Flush,
            Action::Trim => Kind::Trim,
            Action::Zero { no_hole, fast } => Kind::Zero { keep_allocated: no_hole, fast },
            Action::BlockStatus { only_one } => {
                Kind::Extents { capacity: if only_one { 1 } else { PAGE / size_of::<Extent>() } }
            }
            Action::Answer { result, payload } => {
                self.taken += inbox.take_up_to((payload - self.taken) as usize).len() as u32;
                if self.taken < payload {
                    return Err(Need::Bytes);
                }
                let piece = self.admit(connection, false, replies, turn)?;
                replies.answer(piece, result, turn.shared);
                return Ok(true);
            }
            Action::Disconnect => unreachable!("a disconnect gets no cursor"),
        };
        let has_data = matches!(kind, Kind::Read | Kind::Write);
        let (key, filled) = match self.filling.take() {
            Some(filling) => filling,
            None => (self.admit(connection, has_data, replies, turn)?, 0),
        };
        let piece = &turn.shared.pieces.all[key];
        if kind == Kind::Write {
            let bytes = inbox.take_up_to(piece.len - filled);
            // SAFETY: this cursor owns the piece's buffer until it submits it below.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), piece.data.wrapping_add(filled), bytes.len()) };
            if filled + bytes.len() < piece.len {
                self.filling = Some((key, filled + bytes.len()));
                return Err(Need::Bytes);
            }
        }
        let len = if has_data { piece.len as u32 } else { self.command.len };
        let request = Request {
            front: Front::Nbd,
            owner: key,
            volume: replies.holder.volume,
            kind,
            offset: piece.offset,
            len: len.into(),
            memory: Memory::At(piece.data),
            fua: self.command.fua,
            arrived: self.arrived,
            earlier_bytes: self.taken.into(),
            last_piece: self.taken + len == self.command.len,
        };
        self.taken += len;
        replies.on_submit(key, request.last_piece, turn.shared);
        // SAFETY: the piece keeps its buffer, untouched, until the data path reports it as finished.
        unsafe { turn.path.submit(turn.now, request) };
        Ok(request.last_piece)
    }

    fn admit(
        &self,
        connection: usize,
        has_data: bool,
        replies: &mut Replies,
        turn: &mut Turn,
    ) -> Result<usize, Need> {
        let (mut offset, mut skew, mut len) = (self.command.offset, 0, 0);
        if has_data {
            offset += u64::from(self.taken);
            skew = turn.path.skew(replies.holder.volume, offset);
            len = ((self.command.len - self.taken) as usize).min(Dispatch::MAX_BYTES as usize - skew);
        }
        turn.shared
            .pieces
            .admit(&mut replies.holder, (connection, self.exchange), offset, skew, len)
            .ok_or(Need::Memory)
    }
}
