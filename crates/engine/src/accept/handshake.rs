//! A client in its handshake.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iofair_nbd::{Handshake, Outcome, Session, TlsRule};
use rustix::event::PollFlags;
use rustix::net::getpeername;
use serde::{Deserialize, Serialize};

use super::Tls;
use super::catalog::{Catalog, Permit, View};
use super::owners::{FoundOwner, Owners};
use super::tunnel::{NonBlocking, Tunnel};
use crate::peer::{Endpoint, Peer};

/// So that a chatty client delays nobody.
const CALLS_PER_TURN: usize = 16;

/// A handshake in which the client has sent more does not outlast a restart, and cannot wait for a volume. This
/// holds the longest name three times.
const MOST_KEPT_BYTES: usize = 16 << 10;

/// A handshake without TLS, on its way to another program. That replays what was heard, and so comes to the same state.
#[derive(Serialize, Deserialize)]
pub struct ParkedHandshake {
    #[serde(with = "iofair_link::owned")]
    socket: OwnedFd,
    #[serde(with = "serde_bytes")]
    heard: Vec<u8>,
    unsent_bytes: usize,
    /// Set if it is no NBD client, but a VM that waits for this volume.
    #[serde(default)]
    vm_volume: Option<String>,
}

impl ParkedHandshake {
    pub(super) fn of_vm(volume: String, socket: OwnedFd) -> Self {
        Self { socket, heard: Vec::new(), unsent_bytes: 0, vm_volume: Some(volume) }
    }

    pub(super) fn into_vm(self) -> Result<(String, OwnedFd), Self> {
        match self.vm_volume {
            Some(volume) => Ok((volume, self.socket)),
            None => Err(self),
        }
    }
}

pub(super) enum HandshakeStep {
    Wait,
    Transmit(Session, Permit),
    TlsFailed(io::Error),
    Close,
}

pub(super) struct PendingClient {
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
    /// The volume that it waits for, and since when.
    awaited: Option<(String, Instant)>,
    /// The process of a client on loopback, once that has been asked for.
    owner: Option<Arc<FoundOwner>>,
}

impl PendingClient {
    pub(super) fn new(socket: OwnedFd, tls: Option<Tls>, deadline: Instant) -> Self {
        let (peer, handshake, heard) = (Peer::new(&socket, false), Handshake::default(), Some(Vec::new()));
        Self {
            socket,
            tunnel: None,
            deadline,
            tls,
            peer,
            handshake,
            cut_short: false,
            heard,
            awaited: None,
            owner: None,
        }
    }

    pub(super) fn park(self) -> Option<ParkedHandshake> {
        let unsent_bytes = if self.is_waiting() { usize::MAX } else { self.handshake.output().len() };
        let heard = self.heard.filter(|_| self.tunnel.is_none())?;
        Some(ParkedHandshake { socket: self.socket, heard, unsent_bytes, vm_volume: None })
    }

    pub(super) fn resume(parked: ParkedHandshake, catalog: &Arc<Catalog>, deadline: Instant) -> Option<Self> {
        let mut this =
            Self { heard: Some(parked.heard), ..Self::new(parked.socket, catalog.tls(), deadline) };
        this.hear_again(catalog)?;
        this.handshake.sent(this.handshake.output().len().saturating_sub(parked.unsent_bytes));
        Some(this)
    }

    /// It has asked for a volume that may be about to change hands, and gets no answer until that is settled.
    pub(super) fn is_waiting(&self) -> bool {
        self.awaited.is_some()
    }

    /// Asks for its volume once more.
    pub(super) fn retry(&mut self, catalog: &Arc<Catalog>, owners: &Owners) -> HandshakeStep {
        if let Endpoint::Local { client, server } = self.peer.endpoint {
            let Some(owner) = self.owner.get_or_insert_with(|| owners.ask(client, server)).get() else {
                return HandshakeStep::Wait;
            };
            owner.iter().for_each(|owner| self.peer.endpoint = owner.clone());
        }
        if self.awaited.as_ref().is_some_and(|(volume, _)| self.view(catalog).must_wait(volume)) {
            return HandshakeStep::Wait;
        }
        match self.hear_again(catalog) {
            Some(()) if self.is_waiting() => HandshakeStep::Wait,
            Some(()) => self.advance(catalog),
            None => HandshakeStep::Close,
        }
    }

    /// Starts over with all that the client has sent. Only the last answer is left to send.
    fn hear_again(&mut self, catalog: &Arc<Catalog>) -> Option<()> {
        let (heard, awaited) = (self.heard.replace(Vec::new())?, self.awaited.take());
        let mut rest = &heard[..];
        self.handshake = Handshake::default();
        while !rest.is_empty() {
            self.handshake.sent(self.handshake.output().len());
            self.handshake.take_outcome();
            let part =
                rest.split_off(..self.handshake.wants().min(rest.len())).filter(|part| !part.is_empty())?;
            self.awaited.clone_from(&awaited);
            self.hear(part, catalog);
        }
        Some(())
    }

    pub(super) fn events(&self) -> PollFlags {
        let has_output = self.tunnel.as_ref().is_some_and(|tunnel| tunnel.has_output());
        if self.is_waiting() {
            PollFlags::RDHUP
        } else if self.cut_short || has_output || !self.handshake.output().is_empty() {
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

    pub(super) fn advance(&mut self, catalog: &Arc<Catalog>) -> HandshakeStep {
        self.cut_short = false;
        for _ in 0..CALLS_PER_TURN {
            let result = self.send_or_receive(catalog);
            if self.is_waiting() {
                return HandshakeStep::Wait;
            }
            match (self.handshake.take_outcome(), result) {
                (Some(Outcome::Transmit(session, permit)), _) => {
                    return HandshakeStep::Transmit(session, permit);
                }
                (Some(Outcome::StartTls), _) => match self.tls.as_ref().map(Tunnel::new) {
                    Some(Ok(tunnel)) => self.tunnel = Some(Box::new(tunnel)),
                    _ => return HandshakeStep::Close,
                },
                (Some(Outcome::Close), _) | (None, Ok(0)) => return self.close(),
                (None, Ok(_)) => {}
                (None, Err(error)) => match error.kind() {
                    ErrorKind::Interrupted => {}
                    ErrorKind::WouldBlock => return HandshakeStep::Wait,
                    ErrorKind::InvalidData => return HandshakeStep::TlsFailed(error),
                    _ => return HandshakeStep::Close,
                },
            }
        }
        self.cut_short = true;
        HandshakeStep::Wait
    }

    /// Sends or receives once, and returns the count.
    fn send_or_receive(&mut self, catalog: &Arc<Catalog>) -> io::Result<usize> {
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
        let mut handshake = std::mem::take(&mut self.handshake);
        let view = self.view(catalog);
        handshake.receive(bytes, &view);
        let since = self.awaited.as_ref().map_or_else(Instant::now, |(_, since)| *since);
        self.awaited = view.awaited.take().filter(|_| self.heard.is_some()).map(|volume| (volume, since));
        self.handshake = handshake;
    }

    fn view<'a>(&'a self, catalog: &'a Arc<Catalog>) -> View<'a> {
        let tls_rule = match (&self.tls, self.peer.user) {
            (None, _) => TlsRule::Unavailable,
            (Some(_), Some(_)) => TlsRule::Optional,
            (Some(_), None) => TlsRule::Required,
        };
        let waited = self.awaited.as_ref().map_or(Duration::ZERO, |(_, since)| since.elapsed());
        View {
            catalog,
            peer: &self.peer,
            tls_rule,
            waited,
            lacks_owner: self.owner.is_none(),
            awaited: Cell::default(),
        }
    }

    fn close(&mut self) -> HandshakeStep {
        if let Some(tunnel) = &mut self.tunnel {
            tunnel.close();
            // The client that does not take it has gone, or does not care.
            let _ = tunnel.flush(&self.socket);
        }
        HandshakeStep::Close
    }
}
