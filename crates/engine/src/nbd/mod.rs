//! The NBD front end, for clients that have finished their handshakes.

mod connection;
mod intake;
mod parked;
mod pieces;
mod receive_buffer;
mod replies;
mod send_queue;
mod server;

pub(crate) use parked::Parked;
pub(crate) use server::Server;

/// On all disks together. The catalog lets no more in, and each disk has a page set aside for each.
pub(crate) const MAX_CONNECTIONS: usize = 8192;
