//! The vhost-user-blk front end: a VM's virtio queues and memory, shared with the disk's thread.
//!
//! Control messages are read on that thread too, without ever waiting, so nothing here needs a lock. The
//! `vhost` crate cannot do that: it blocks on half a message.
//!
//! The guest can change its memory at any moment. So whatever steers a decision is copied out once, and
//! the copy is checked.

mod blk;
mod chain;
mod channel;
mod closer;
mod connection;
mod control;
mod dirty_log;
mod eventfd;
mod journal;
mod mapping;
mod memory;
mod parked;
mod pending;
mod queue;
mod ring;
mod server;
mod watch;

pub(crate) use parked::Parked;
pub(crate) use server::Server;

/// A rule of the protocol that the VM or its guest has broken.
#[derive(Debug, thiserror::Error)]
enum Violation {
    #[error("{0}")]
    Rule(&'static str),
    #[error(transparent)]
    System(#[from] std::io::Error),
}

impl From<rustix::io::Errno> for Violation {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::System(errno.into())
    }
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation::Rule(otherwise)) }
}
