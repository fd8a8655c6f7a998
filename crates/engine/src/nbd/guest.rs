//! A client in its handshake.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Instant;

use iofair_nbd::{Handshake, Outcome, Session, TlsRule};
use rustix::event::PollFlags;
use rustix::net::getpeername;

use super::Tls;
use super::access::{Peer, peer_user};
use super::catalog::{Catalog, Permit, View};
use super::tunnel::{NonBlocking, Tunnel};

/// So that a chatty client delays nobody.
const CALLS_PER_TURN: usize = 16;

pub(super) enum Step {
    Wait,
    Transmit(Session, Permit),
    TlsFailed(io::Error),
    Close,
}

pub(super) struct Guest {
    pub socket: OwnedFd,
    pub tunnel: Option<Box<Tunnel>>,
    pub deadline: Instant,
    /// As it was when the client came.
    tls: Option<Tls>,
    peer: Peer,
    handshake: Handshake<Permit>,
    /// Its last turn ended with more to do, perhaps on bytes that have left the socket.
    cut_short: bool,
}

impl Guest {
    pub(super) fn new(socket: OwnedFd, tls: Option<Tls>, deadline: Instant) -> Self {
        let peer = Peer { user: peer_user(&socket), certificate: None };
        Self { socket, tunnel: None, deadline, tls, peer, handshake: Handshake::default(), cut_short: false }
    }

    pub(super) fn events(&self) -> PollFlags {
        let has_output = self.tunnel.as_ref().is_some_and(|tunnel| tunnel.has_output());
        if self.cut_short || has_output || !self.handshake.output().is_empty() {
            PollFlags::OUT
        } else {
            PollFlags::IN
        }
    }

    pub(super) fn describe(&self) -> String {
        let address = getpeername(&self.socket).ok().flatten().and_then(|any| SocketAddr::try_from(any).ok());
        let user = || self.peer.user.map_or("a client".to_owned(), |user| format!("user {user}"));
        address.map_or_else(user, |address| address.to_string())
    }

    pub(super) fn converse(&mut self, catalog: &Catalog) -> Step {
        self.cut_short = false;
        for _ in 0..CALLS_PER_TURN {
            let result = self.exchange(catalog);
            match (self.handshake.take_outcome(), result) {
                (Some(Outcome::Transmit(session, permit)), _) => return Step::Transmit(session, permit),
                (Some(Outcome::StartTls), _) => match self.tls.as_ref().map(Tunnel::new) {
                    Some(Ok(tunnel)) => self.tunnel = Some(Box::new(tunnel)),
                    _ => return Step::Close,
                },
                (Some(Outcome::Close), _) | (None, Ok(0)) => return self.close(),
                (None, Ok(_)) => {}
                (None, Err(error)) => match error.kind() {
                    ErrorKind::Interrupted => {}
                    ErrorKind::WouldBlock => return Step::Wait,
                    ErrorKind::InvalidData => return Step::TlsFailed(error),
                    _ => return Step::Close,
                },
            }
        }
        self.cut_short = true;
        Step::Wait
    }

    /// Sends or receives once, and returns the count.
    fn exchange(&mut self, catalog: &Catalog) -> io::Result<usize> {
        let mut buffer = [0; 4096];
        let wanted = &mut buffer[..self.handshake.wants().min(4096)];
        if wanted.is_empty() {
            let sent = match &mut self.tunnel {
                Some(tunnel) => tunnel.send(&self.socket, self.handshake.output()),
                None => NonBlocking(&self.socket).write(self.handshake.output()),
            };
            return sent.inspect(|&count| self.handshake.sent(count));
        }
        let count = match &mut self.tunnel {
            Some(tunnel) => {
                tunnel.flush(&self.socket)?;
                let count = tunnel.receive(&self.socket, |mut bytes| bytes.read(wanted))?;
                self.peer.certificate = self.peer.certificate.take().or_else(|| tunnel.names());
                count
            }
            None => NonBlocking(&self.socket).read(wanted)?,
        };
        let tls_rule = match (&self.tls, self.peer.user) {
            (None, _) => TlsRule::Unavailable,
            (Some(_), Some(_)) => TlsRule::Optional,
            (Some(_), None) => TlsRule::Required,
        };
        self.handshake.receive(&wanted[..count], &View { catalog, peer: &self.peer, tls_rule });
        Ok(count)
    }

    fn close(&mut self) -> Step {
        if let Some(tunnel) = &mut self.tunnel {
            tunnel.close();
            // The client that does not take it has gone, or does not care.
            let _ = tunnel.flush(&self.socket);
        }
        Step::Close
    }
}
