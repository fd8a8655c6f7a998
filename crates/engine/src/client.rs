//! A client on its way to the thread that will serve it, perhaps from another process.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::peer::Peer;
use crate::request::Front;
use crate::{nbd, vhost};

/// What the engine needs of the process that accepts its clients.
pub trait Host: Send + Sync {
    /// The client with this ticket has gone.
    fn on_closed(&self, id: u64);

    /// What [`opened_devices`](crate::opened_devices) gives in the host's process, which has the privilege for it.
    fn opened_devices(&self) -> BTreeSet<u32>;
}

/// Who has been let in to which volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ticket {
    pub id: u64,
    pub volume: String,
    pub(crate) peer: Peer,
}

#[derive(Serialize, Deserialize)]
pub struct Client {
    pub ticket: Ticket,
    pub(crate) connection: Connection,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Connection {
    Nbd(nbd::Parked),
    Vhost(vhost::Parked),
    /// The server's end of a block device.
    Ublk(#[serde(with = "iofair_link::owned")] File),
}

impl Connection {
    pub(crate) fn front(&self) -> Front {
        match self {
            Self::Nbd(_) => Front::Nbd,
            Self::Vhost(_) => Front::Vhost,
            Self::Ublk(_) => Front::Ublk,
        }
    }
}

/// A ticket in use. Dropping it tells the host.
pub(crate) struct TicketGuard {
    pub ticket: Ticket,
    host: Option<Arc<dyn Host>>,
}

impl TicketGuard {
    pub(crate) fn new(ticket: Ticket, host: Option<Arc<dyn Host>>) -> Self {
        Self { ticket, host }
    }

    /// The client stays, with another process.
    pub(crate) fn hand_over(&mut self, connection: Connection) -> Client {
        self.host = None;
        Client { ticket: self.ticket.clone(), connection }
    }
}

impl Drop for TicketGuard {
    fn drop(&mut self) {
        self.host.iter().for_each(|host| host.on_closed(self.ticket.id));
    }
}
