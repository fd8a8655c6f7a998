//! A client in its handshake.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use iofair_nbd::{Handshake, Outcome, Session, TlsRule};
use rustix::event::PollFlags;
use rustix::net::getpeername;
use serde::{Deserialize, Serialize};

use super::Tls;
use super::access::{Peer, peer_user};
use super::catalog::{Catalog, Permit, View};
use super::tunnel::{NonBlocking, Tunnel};

/// So that a chatty client delays nobody.
const CALLS_PER_TURN: usize = 16;

/// A handshake in which the client has sent more does not outlast a restart.
const MOST_KEPT_BYTES: usize = 4096;

/// One in the clear, on its way to another program. That hears the same again, and so comes to the same state.
#[derive(Serialize, Deserialize)]
pub struct ParkedHandshake {
    #[serde(with = "iofair_link::owned")]
    socket: OwnedFd,
    #[serde(with = "serde_bytes")]
    heard: Vec<u8>,
    unsent_bytes: usize,
}

pub(super) enum Step {
    Wait,
    Transmit(Session, Permit),
    TlsFailed(io::Error),
    Close,
}

pub(super) struct Newcomer {
    pub socket: OwnedFd,
    pub tunnel: Option<Box<Tunnel>>,
    pub deadline: Instant,
    /// As it was when the client came.
    tls: Option<Tls>,
    peer: Peer,
    handshake: Handshake<Permit>,
    /// Its last turn ended with more to do, perhaps on bytes that have left the socket.
    cut_short: bool,
    heard: Option<Vec<u8>>,
}

impl Newcomer {
    pub(super) fn new(socket: OwnedFd, tls: Option<Tls>, deadline: Instant) -> Self {
        let peer = Peer { user: peer_user(&socket), certificate: None, is_vm: false };
        let (handshake, heard) = (Handshake::default(), Some(Vec::new()));
        Self { socket, tunnel: None, deadline, tls, peer, handshake, cut_short: false, heard }
    }

    pub(super) fn park(self) -> Option<ParkedHandshake> {
        let heard = self.heard.filter(|_| self.tunnel.is_none())?;
        Some(ParkedHandshake { socket: self.socket, heard, unsent_bytes: self.handshake.output().len() })
    }

    pub(super) fn resume(parked: ParkedHandshake, catalog: &Arc<Catalog>, deadline: Instant) -> Option<Self> {
        let (mut this, mut rest) = (Self::new(parked.socket, catalog.tls(), deadline), &parked.heard[..]);
        while !rest.is_empty() {
            this.handshake.sent(this.handshake.output().len());
            let part =
                rest.split_off(..this.handshake.wants().min(rest.len())).filter(|part| !part.is_empty())?;
            this.hear(part, catalog);
        }
        this.handshake.sent(this.handshake.output().len().checked_sub(parked.unsent_bytes)?);
        Some(this)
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

    pub(super) fn converse(&mut self, catalog: &Arc<Catalog>) -> Step {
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
    fn exchange(&mut self, catalog: &Arc<Catalog>) -> io::Result<usize> {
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
        self.hear(&wanted[..count], catalog);
        Ok(count)
    }

    fn hear(&mut self, bytes: &[u8], catalog: &Arc<Catalog>) {
        self.heard.take_if(|heard| heard.len() + bytes.len() > MOST_KEPT_BYTES);
        self.heard.iter_mut().for_each(|heard| heard.extend(bytes));
        let tls_rule = match (&self.tls, self.peer.user) {
            (None, _) => TlsRule::Unavailable,
            (Some(_), Some(_)) => TlsRule::Optional,
            (Some(_), None) => TlsRule::Required,
        };
        self.handshake.receive(bytes, &View { catalog, peer: &self.peer, tls_rule });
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
