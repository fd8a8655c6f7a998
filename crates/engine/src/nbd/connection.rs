//! One client's socket, and how its life ends.
//!
//! A client that hangs up without asking to disconnect may send the same writes again elsewhere, so what
//! it left behind must never land on newer data. Its queued requests are dropped, and until the disk has
//! finished the rest, the connection *fences* its volume: no other takes new requests.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};

use super::intake::{Intake, Need};
use super::parked::{Backlog, Parked};
use super::receive_buffer::ReceiveBuffer;
use super::replies::{Replies, Shared};
use super::send_queue::SendQueue;
use crate::client::{self, Client, TicketGuard};
use crate::driver::{Driver, Outcome, SocketOp, Token};
use crate::front::Turn;
use crate::memory::Span;
use crate::request::{Front, Request};

/// A connection's keys for the driver.
pub(super) const OPERATIONS: usize = 3;
const RECEIVE: usize = 0;
const SEND: usize = 1;
const WATCH: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The client sends no more, and it is not yet known whether it asked to disconnect.
    HungUp,
    /// It did, so all its requests are carried out.
    Leaving,
    /// It is over, and the socket has yet to be shut down.
    Failed,
    /// Only the kernel and the disk have yet to let go.
    Closed,
}

/// The operations that the driver has under way on the socket.
#[derive(Default)]
struct UnderWay {
    receiving: bool,
    sending: bool,
    watching: bool,
}

pub(super) struct Connection {
    key: usize,
    socket: Arc<OwnedFd>,
    pub ticket_guard: TicketGuard,
    state: State,
    /// Replies can still reach the client.
    listening: bool,
    under_way: UnderWay,
    need: Need,
    intake: Intake,
    pub replies: Replies,
}

impl Connection {
    pub(super) fn new(
        key: usize,
        parked: Parked,
        volume: usize,
        ticket_guard: TicketGuard,
    ) -> io::Result<Self> {
        let Parked { socket, session, is_roomy, backlog } = parked;
        let buffer = ReceiveBuffer::new(is_roomy, &backlog.received)?;
        Ok(Self {
            key,
            socket: Arc::new(socket),
            ticket_guard,
            state: if backlog.is_leaving { State::Leaving } else { State::Open },
            listening: !backlog.is_deaf,
            under_way: UnderWay::default(),
            need: Need::Bytes,
            intake: Intake::new(key, buffer, backlog.commands, backlog.has_disconnect),
            replies: Replies::new(session, volume, SendQueue::new(&backlog.unsent)?, backlog.is_streaming),
        })
    }

    /// Once it is suspended and not busy. `None` if it was ending anyway.
    pub(super) fn hand_over(mut self, pending_requests: &[usize], shared: &Shared) -> Option<Client> {
        let backlog = Backlog {
            unsent: self.replies.send_queue.bytes(&shared.pieces),
            is_streaming: self.replies.streaming,
            is_leaving: self.state == State::Leaving,
            is_deaf: !self.listening,
            ..self.intake.backlog(pending_requests, shared)
        };
        let socket =
            Arc::into_inner(self.socket).filter(|_| matches!(self.state, State::Open | State::Leaving))?;
        let parked = Parked {
            socket,
            session: self.replies.session,
            is_roomy: self.intake.buffer.is_roomy(),
            backlog,
        };
        Some(self.ticket_guard.hand_over(client::Connection::Nbd(parked)))
    }

    pub(super) fn volume(&self) -> usize {
        self.replies.holder.volume
    }

    pub(super) fn on_event(&mut self, operation: usize, outcome: Outcome, shared: &mut Shared) {
        let UnderWay { receiving, sending, watching } = &mut self.under_way;
        *[receiving, sending, watching][operation] = false;
        let gone = usize::from((PollFlags::HUP | PollFlags::ERR).bits());
        match (operation, outcome) {
            (_, Err(Errno::INTR | Errno::AGAIN | Errno::CANCELED)) => {}
            (RECEIVE, Ok(count @ 1..)) => self.intake.received(count),
            (RECEIVE, _) => self.fail(),
            (SEND, Ok(count)) => {
                self.replies.send_queue.sent(count, &mut self.replies.holder, &mut shared.pieces)
            }
            (_, outcome) => self.hang_up(outcome.is_ok_and(|events| events & gone == 0)),
        }
    }

    /// Answers what the client has sent so far, then closes.
    pub(super) fn wind_down(&mut self) {
        self.intake.stop_after(ioctl_fionread(&self.socket).unwrap_or(0));
    }

    pub(super) fn fail(&mut self) {
        if self.state != State::Closed {
            self.state = State::Failed;
        }
    }

    pub(super) fn fences(&self) -> bool {
        let changing = self.replies.changes_on_path > 0;
        match self.state {
            State::Open => false,
            State::HungUp => true,
            State::Leaving => !self.listening && (changing || !self.intake.has_ended()),
            State::Failed | State::Closed => changing,
        }
    }

    /// Moves on as far as it can without I/O. While `fenced`, it takes no requests.
    pub(super) fn advance(&mut self, fenced: bool, shared: &mut Shared, turn: &mut Turn) {
        if self.state == State::HungUp && !self.under_way.receiving {
            self.state = if self.asked_to_disconnect() { State::Leaving } else { State::Failed };
        }
        self.drop_undeliverable(shared);
        if matches!(self.state, State::Open | State::Leaving) {
            self.take_requests(fenced && !self.fences() || self.replies.suspended, shared, turn);
            let answered = self.intake.has_ended() && self.replies.unanswered == 0;
            if self.replies.broken || (answered && self.replies.send_queue.is_empty()) {
                self.fail();
            }
        }
        if self.state == State::Failed {
            self.close(shared, turn);
        }
        if self.state == State::Closed && !self.under_way.receiving {
            self.intake.abandon(&mut self.replies, shared);
        }
    }

    /// `spans` is an empty list to work in.
    pub(super) fn start_io(&mut self, shared: &Shared, spans: &mut Vec<Span>, driver: &mut Driver) {
        if self.replies.suspended {
            return;
        }
        let token = |operation| Token::Front(Front::Nbd, self.key * OPERATIONS + operation);
        if self.listening
            && !self.replies.send_queue.is_empty()
            && !std::mem::replace(&mut self.under_way.sending, true)
        {
            self.replies.send_queue.gather(&shared.pieces, spans);
            driver.start_socket(token(SEND), &self.socket, SocketOp::Send, spans.drain(..));
        }
        if matches!(self.state, State::Open | State::Leaving)
            && self.need == Need::Bytes
            && !std::mem::replace(&mut self.under_way.receiving, true)
        {
            driver.start_socket(token(RECEIVE), &self.socket, SocketOp::Receive, [self.intake.room(shared)]);
        }
        // A throttled connection is not read from, so only this would notice that its client has gone.
        if self.state == State::Open && !std::mem::replace(&mut self.under_way.watching, true) {
            driver.start_socket(token(WATCH), &self.socket, SocketOp::Poll(PollFlags::RDHUP), []);
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.under_way.receiving || self.under_way.sending || self.under_way.watching
    }

    /// Whether neither the kernel nor the data path knows of it any longer.
    pub(super) fn is_over(&self) -> bool {
        self.state == State::Closed && !self.is_busy() && self.replies.holder.pages == 0
    }

    fn take_requests(&mut self, fenced: bool, shared: &mut Shared, turn: &mut Turn) {
        if fenced {
            self.need = Need::Nothing;
        }
        while !fenced && !self.under_way.receiving {
            match self.intake.advance(&mut self.replies, shared, turn) {
                Ok(need) => self.need = need,
                Err(violation) => {
                    log::debug!("closing an NBD connection: {violation}");
                    return self.fail();
                }
            }
            if !self.drop_undeliverable(shared) {
                break;
            }
        }
    }

    fn hang_up(&mut self, listening: bool) {
        if self.state == State::Open {
            self.state = State::HungUp;
        }
        if !listening {
            self.stop_replying();
        }
    }

    /// Ends the socket's operations. What the client has sent can still be read.
    fn stop_replying(&mut self) {
        if std::mem::take(&mut self.listening) {
            // It fails only if the socket is disconnected already.
            let _ = shutdown(&self.socket, Shutdown::Both);
        }
    }

    /// Returns whether there were any replies to drop.
    fn drop_undeliverable(&mut self, shared: &mut Shared) -> bool {
        let undeliverable = !self.listening && !self.under_way.sending && !self.replies.send_queue.is_empty();
        if undeliverable {
            self.replies.send_queue.clear(&mut self.replies.holder, &mut shared.pieces);
        }
        undeliverable
    }

    /// After a hang-up, all that the client sent is in the socket, whose buffer bounds this copy.
    fn asked_to_disconnect(&self) -> bool {
        let mut unread = vec![0; ioctl_fionread(&self.socket).unwrap_or(0) as usize];
        let peeked = recv(&self.socket, &mut unread[..], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        self.intake.ends_with_disconnect(&unread[..peeked.map_or(0, |(count, _)| count)])
    }

    fn close(&mut self, shared: &mut Shared, turn: &mut Turn) {
        self.state = State::Closed;
        self.stop_replying();
        self.drop_undeliverable(shared);
        if self.replies.unanswered > 0 {
            let pieces = &shared.pieces.all;
            let is_ours = |it: &Request| it.front == Front::Nbd && pieces[it.owner].connection == self.key;
            turn.path.cancel(turn.now, is_ours);
        }
    }
}
