//! The receiving half of a connection: takes requests in order and passes them on in pieces.
//!
//! When the connection has all the memory it may hold, nothing more is read from its socket.

use std::collections::VecDeque;

use iofair_nbd::{Action, Command, REQUEST_BYTES, Session, Violation};
use iofair_sched::{Dispatch, Instant};

use super::parked::Backlog;
use super::receive_buffer::ReceiveBuffer;
use super::replies::{Replies, Shared};
use crate::front::Turn;
use crate::memory::{Lease, PAGE, Span};
use crate::request::{Extent, Front, Kind, Request};

/// A payload's rest of this length is received in place, which saves a copy but ends the batch.
const IN_PLACE_BYTES: usize = 16 << 10;

/// The request being taken in.
struct Cursor {
    command: Command,
    pending: usize,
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
    pub buffer: ReceiveBuffer,
    /// Those that another process has read. Their payloads are first in the receive buffer.
    inherited: VecDeque<Command>,
    cursor: Option<Cursor>,
    receiving_in_place: bool,
    received_bytes: u64,
    /// No request is taken that starts at or after this byte of the stream.
    stop_at_byte: u64,
    disconnected: bool,
}

impl Intake {
    pub(super) fn new(
        connection: usize,
        buffer: ReceiveBuffer,
        inherited: Vec<Command>,
        disconnected: bool,
    ) -> Self {
        Self {
            connection,
            received_bytes: buffer.len() as u64,
            buffer,
            inherited: inherited.into(),
            cursor: None,
            receiving_in_place: false,
            stop_at_byte: u64::MAX,
            disconnected,
        }
    }

    /// Whether the client has asked to disconnect, in what was taken or at the end of what is `unread`.
    pub(super) fn ends_with_disconnect(&self, unread: &[u8]) -> bool {
        let mut tail = Vec::new();
        self.buffer
            .unused()
            .part(self.buffer.len().saturating_sub(REQUEST_BYTES), REQUEST_BYTES)
            .read_to_vec(&mut tail);
        tail.extend(&unread[unread.len().saturating_sub(REQUEST_BYTES)..]);
        self.disconnected || tail.last_chunk().is_some_and(iofair_nbd::is_disconnect)
    }

    /// Takes no requests beyond those that the client has sent so far.
    pub(super) fn stop_after(&mut self, unread_bytes: u64) {
        self.stop_at_byte = self.stop_at_byte.min(self.received_bytes + unread_bytes);
    }

    pub(super) fn has_ended(&self) -> bool {
        let position = self.received_bytes - self.buffer.len() as u64;
        self.cursor.is_none()
            && self.inherited.is_empty()
            && (self.disconnected || position >= self.stop_at_byte)
    }

    /// Where to receive, after [`Need::Bytes`]. It is the kernel's until [`received`](Self::received).
    pub(super) fn room(&mut self, shared: &Shared) -> Span {
        let rest = self
            .cursor
            .as_ref()
            .and_then(|cursor| cursor.filling)
            .map(|(key, filled)| shared.pieces.all[key].data.part(filled, usize::MAX));
        let in_place = rest.filter(|rest| rest.len() >= IN_PLACE_BYTES);
        self.receiving_in_place = in_place.is_some();
        in_place.unwrap_or_else(|| self.buffer.room())
    }

    /// The kernel has filled that much of the last [`room`](Self::room).
    pub(super) fn received(&mut self, count: usize) {
        self.received_bytes += count as u64;
        match self.cursor.as_mut().and_then(|cursor| cursor.filling.as_mut()) {
            Some((_, filled)) if self.receiving_in_place => *filled += count,
            _ => self.buffer.filled(count),
        }
    }

    /// What it has read and not answered, given the keys of the connection's pending requests.
    pub(super) fn backlog(&self, pending_requests: &[usize], shared: &Shared) -> Backlog {
        let mut backlog = Backlog { has_disconnect: self.disconnected, ..Backlog::default() };
        let whole =
            pending_requests.iter().filter(|&&key| self.cursor.as_ref().is_none_or(|it| it.pending != key));
        // The payload of the one being taken in goes on in the receive buffer, so that comes last.
        for (key, taken) in
            whole.map(|&key| (key, 0)).chain(self.cursor.iter().map(|it| (it.pending, it.taken)))
        {
            backlog.commands.push(shared.pending_requests[key].remainder(
                taken,
                &shared.pieces,
                &mut backlog.received,
            ));
        }
        if let Some((key, filled)) = self.cursor.as_ref().and_then(|cursor| cursor.filling) {
            shared.pieces.all[key].data.part(0, filled).read_to_vec(&mut backlog.received);
        }
        backlog.commands.extend(&self.inherited);
        self.buffer.unused().read_to_vec(&mut backlog.received);
        backlog
    }

    /// Drops the request being taken in. No receive may be under way.
    pub(super) fn abandon(&mut self, replies: &mut Replies, shared: &mut Shared) {
        if let Some(cursor) = self.cursor.take() {
            if let Some((piece, _)) = cursor.filling {
                shared.pieces.release(piece, &mut replies.holder);
            }
            replies.abandon(cursor.pending, shared);
        }
    }

    /// Passes on all it can. No receive may be under way.
    pub(super) fn advance(
        &mut self,
        replies: &mut Replies,
        shared: &mut Shared,
        turn: &mut Turn,
    ) -> Result<Need, Violation> {
        loop {
            if self.has_ended() || replies.broken {
                return Ok(Need::Nothing);
            }
            if let Some(cursor) = &mut self.cursor {
                match cursor.take_piece(self.connection, &mut self.buffer, replies, shared, turn) {
                    Ok(true) => self.cursor = None,
                    Ok(false) => {}
                    Err(Need::Memory) if replies.relieve(cursor.pending, shared) => {}
                    Err(need) => return Ok(need),
                }
            } else if replies.streaming && replies.unanswered > 0 || replies.send_queue.is_overfull() {
                return Ok(Need::Memory);
            } else if let Some(command) = self.next_command(&replies.session)? {
                self.disconnected |= command.action == Action::Disconnect;
                self.cursor = (command.action != Action::Disconnect).then(|| {
                    let pending = replies.open(self.connection, command, shared);
                    Cursor { command, pending, arrived: turn.now, taken: 0, filling: None }
                });
            } else {
                return Ok(Need::Bytes);
            }
        }
    }

    fn next_command(&mut self, session: &Session) -> Result<Option<Command>, Violation> {
        let parse = |bytes| Command::parse(&bytes, session);
        self.inherited.pop_front().map(Ok).or_else(|| self.buffer.take_request().map(parse)).transpose()
    }
}

impl Cursor {
    /// Passes on the next piece, and says whether it was the last.
    fn take_piece(
        &mut self,
        connection: usize,
        buffer: &mut ReceiveBuffer,
        replies: &mut Replies,
        shared: &mut Shared,
        turn: &mut Turn,
    ) -> Result<bool, Need> {
        let kind = match self.command.action {
            Action::Read => Kind::Read,
            Action::Write => Kind::Write,
            Action::Flush => Kind::Flush,
            Action::Trim => Kind::Trim,
            Action::Zero { no_hole, fast } => Kind::Zero { keep_allocated: no_hole, fast },
            Action::BlockStatus { .. } => Kind::Extents,
            Action::Answer { result, payload } => {
                self.taken += buffer.take_up_to((payload - self.taken) as usize).len() as u32;
                if self.taken < payload {
                    return Err(Need::Bytes);
                }
                let piece = self.admit(connection, false, replies, shared, turn)?;
                replies.answer(piece, result, shared);
                return Ok(true);
            }
            Action::Disconnect => unreachable!("a disconnect gets no cursor"),
        };
        let has_data = matches!(kind, Kind::Read | Kind::Write);
        let (key, filled) = match self.filling.take() {
            Some(filling) => filling,
            None => (self.admit(connection, has_data, replies, shared, turn)?, 0),
        };
        let piece = &shared.pieces.all[key];
        if kind == Kind::Write {
            let bytes = buffer.take_up_to(piece.data.len() - filled);
            bytes.copy_to(&piece.data, filled);
            if filled + bytes.len() < piece.data.len() {
                self.filling = Some((key, filled + bytes.len()));
                return Err(Need::Bytes);
            }
        }
        let len = if has_data { piece.data.len() as u32 } else { self.command.len };
        let request = Request {
            front: Front::Nbd,
            owner: key,
            volume: replies.holder.volume,
            kind,
            offset: piece.offset,
            len: len.into(),
            memory: Lease::Whole(piece.data.clone()),
            fua: self.command.fua,
            arrived: self.arrived,
            earlier_bytes: self.taken.into(),
            last_piece: self.taken + len == self.command.len,
        };
        self.taken += len;
        let is_last = request.last_piece;
        replies.on_submit(key, is_last, shared);
        turn.path.submit(turn.now, request);
        Ok(is_last)
    }

    fn admit(
        &self,
        connection: usize,
        has_data: bool,
        replies: &mut Replies,
        shared: &mut Shared,
        turn: &mut Turn,
    ) -> Result<usize, Need> {
        let (mut offset, mut skew, mut len) = (self.command.offset, 0, 0);
        if has_data {
            offset += u64::from(self.taken);
            skew = turn.path.skew(replies.holder.volume, offset);
            len = ((self.command.len - self.taken) as usize).min(Dispatch::MAX_BYTES as usize - skew);
        } else if let Action::BlockStatus { only_one } = self.command.action {
            len = if only_one { size_of::<Extent>() } else { PAGE };
        }
        shared
            .pieces
            .admit(&mut replies.holder, (connection, self.pending), offset, skew, len)
            .ok_or(Need::Memory)
    }
}
