//! One client's socket, and how its life ends.
//!
//! A client that hangs up without asking to disconnect may send the same writes again elsewhere, so what
//! it left behind must never land on newer data. Its queued requests are dropped, and until the disk has
//! finished the rest, the connection *fences* its volume: no other takes new requests.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};

use super::Client;
use super::catalog::Permit;
use super::exchange::{Replies, Shared, Turn};
use super::inbox::Inbox;
use super::intake::{Intake, Need};
use crate::driver::{Driver, Outcome, SocketOp, Token};
use crate::path::Front;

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
struct Busy {
    receiving: bool,
    sending: bool,
    watching: bool,
}

pub(super) struct Connection {
    key: usize,
    socket: OwnedFd,
    pub permit: Permit,
    state: State,
    /// Replies can still reach the client.
    listening: bool,
    busy: Busy,
    need: Need,
    intake: Intake,
    pub replies: Replies,
}

impl Connection {
    pub(super) fn new(key: usize, client: Client, volume: usize) -> Self {
        Self {
            key,
            socket: client.socket,
            state: State::Open,
            listening: true,
            busy: Busy::default(),
            need: Need::Bytes,
            intake: Intake::new(key, Inbox::new(client.permit.earlier_connections)),
            replies: Replies::new(client.session, volume),
            permit: client.permit,
        }
    }

    pub(super) fn volume(&self) -> usize {
        self.replies.holder.volume
    }

    pub(super) fn on_received(&mut self, outcome: Outcome) {
        self.busy.receiving = false;
        match outcome {
            // SAFETY: the driver reports that the kernel has filled this much of the room it was given.
            Ok(count) if count > 0 => unsafe { self.intake.received(count) },
            Err(Errno::INTR | Errno::AGAIN) => {}
            _ => self.fail(),
        }
    }

    pub(super) fn on_sent(&mut self, outcome: Outcome, shared: &mut Shared) {
        self.busy.sending = false;
        match outcome {
            Ok(count) => self.replies.outbox.sent(count, &mut self.replies.holder, &mut shared.pieces),
            Err(Errno::INTR | Errno::AGAIN) => {}
            Err(_) => self.hang_up(false),
        }
    }

    pub(super) fn on_hangup(&mut self, outcome: Outcome) {
        self.busy.watching = false;
        let gone = usize::from((PollFlags::HUP | PollFlags::ERR).bits());
        self.hang_up(outcome.is_ok_and(|events| events & gone == 0));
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
    pub(super) fn advance(&mut self, fenced: bool, turn: &mut Turn) {
        if self.state == State::HungUp && !self.busy.receiving {
            self.state = if self.asked_to_disconnect() { State::Leaving } else { State::Failed };
        }
        self.drop_undeliverable(turn.shared);
        if matches!(self.state, State::Open | State::Leaving) {
            self.take_requests(fenced && !self.fences(), turn);
            let answered = self.intake.has_ended() && self.replies.unanswered == 0;
            if self.replies.broken || (answered && self.replies.outbox.is_empty()) {
                self.fail();
            }
        }
        if self.state == State::Failed {
            self.close(turn);
        }
        if self.state == State::Closed && !self.busy.receiving {
            self.intake.abandon(&mut self.replies, turn.shared);
        }
    }

    pub(super) fn start_io(&mut self, shared: &Shared, driver: &mut Driver) {
        let socket = self.socket.as_raw_fd();
        let mut start = |token, op, busy: &mut bool| {
            *busy = true;
            // SAFETY: the connection keeps its socket and the memory named here for as long as it is busy.
            unsafe { driver.start_socket(token, socket, op) };
        };
        if self.listening && !self.busy.sending && !self.replies.outbox.is_empty() {
            let message = self.replies.outbox.message(&shared.pieces);
            start(Token::Send(self.key), SocketOp::Send(message), &mut self.busy.sending);
        }
        if matches!(self.state, State::Open | State::Leaving)
            && self.need == Need::Bytes
            && !self.busy.receiving
        {
            let (into, len) = self.intake.room(shared);
            start(Token::Receive(self.key), SocketOp::Receive { into, len }, &mut self.busy.receiving);
        }
        // A throttled connection is not read from, so only this would notice that its client has gone.
        if self.state == State::Open && !self.busy.watching {
            start(Token::Hangup(self.key), SocketOp::Poll(PollFlags::RDHUP), &mut self.busy.watching);
        }
    }

    /// Whether neither the kernel nor the data path knows of it any longer.
    pub(super) fn is_over(&self) -> bool {
        let Busy { receiving, sending, watching } = self.busy;
        self.state == State::Closed && !(receiving || sending || watching) && self.replies.holder.pages == 0
    }

    fn take_requests(&mut self, fenced: bool, turn: &mut Turn) {
        if fenced {
            self.need = Need::Nothing;
        }
        while !fenced && !self.busy.receiving {
            match self.intake.advance(&mut self.replies, turn) {
                Ok(need) => self.need = need,
                Err(violation) => {
                    log::debug!("closing an NBD connection: {violation}");
                    return self.fail();
                }
            }
            if !self.drop_undeliverable(turn.shared) {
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
        let undeliverable = !self.listening && !self.busy.sending && !self.replies.outbox.is_empty();
        if undeliverable {
            self.replies.outbox.clear(&mut self.replies.holder, &mut shared.pieces);
        }
        undeliverable
    }

    /// After a hang-up, all that the client sent is in the socket, whose buffer bounds this copy.
    fn asked_to_disconnect(&self) -> bool {
        let mut unread = vec![0; ioctl_fionread(&self.socket).unwrap_or(0) as usize];
        let peeked = recv(&self.socket, &mut unread[..], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        self.intake.ends_with_disconnect(&unread[..peeked.map_or(0, |(count, _)| count)])
    }

    fn close(&mut self, turn: &mut Turn) {
        self.state = State::Closed;
        self.stop_replying();
        self.drop_undeliverable(turn.shared);
        if self.replies.unanswered > 0 {
            let pieces = &turn.shared.pieces.all;
            turn.path
                .cancel(turn.now, Front::Nbd, self.volume(), |piece| pieces[piece].connection == self.key);
        }
    }
}
