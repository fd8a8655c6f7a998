//! The NBD front end, for clients that have finished their handshakes.

mod connection;
mod exchange;
mod inbox;
mod intake;
mod outbox;
mod parked;
mod pieces;
mod server;

pub(crate) use parked::Parked;
pub(crate) use server::Server;
