//! A connection that no thread is serving.
//!
//! It is described in the protocol's own terms, so that another release can carry on with it. A request that was
//! partly done appears as its remainder.

use std::os::fd::OwnedFd;

use iofair_nbd::{Command, Session};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Parked {
    #[serde(with = "iofair_link::owned")]
    pub(super) socket: OwnedFd,
    pub(super) session: Session,
    /// There were few connections before it, so it may have a large receive buffer.
    pub(super) is_roomy: bool,
    pub(super) backlog: Backlog,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Backlog {
    /// Those that have been read from the socket, and have no answer.
    pub commands: Vec<Command>,
    /// Their payloads as far as they have come, and whatever has been read after them.
    #[serde(with = "serde_bytes")]
    pub received: Vec<u8>,
    /// Replies, of which the first may be a remainder.
    #[serde(with = "serde_bytes")]
    pub unsent: Vec<u8>,
    /// The first command is a read whose simple reply has begun.
    pub is_streaming: bool,
    pub has_disconnect: bool,
    /// The client has hung up after asking to disconnect, and no longer takes replies.
    pub is_leaving: bool,
    pub is_deaf: bool,
}

impl Parked {
    pub(crate) fn new(socket: OwnedFd, session: Session, is_roomy: bool) -> Self {
        Self { socket, session, is_roomy, backlog: Backlog::default() }
    }
}
