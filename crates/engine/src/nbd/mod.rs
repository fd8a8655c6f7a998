//! The NBD front end. One thread accepts and negotiates; then each client moves to its disk's thread.

mod acceptor;
mod catalog;
mod connection;
mod exchange;
mod inbox;
mod intake;
mod outbox;
mod pieces;
mod server;

pub(crate) use acceptor::Acceptor;
pub use acceptor::{Listener, ListenerId};
pub(crate) use catalog::{Catalog, Client};
pub(crate) use pieces::BUFFER_PAGES;
pub(crate) use server::Server;
