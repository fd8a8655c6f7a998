//! The NBD front end. One thread accepts and negotiates; then each client moves to its disk's thread.

mod acceptor;
mod access;
mod catalog;
mod connection;
mod exchange;
mod guest;
mod inbox;
mod intake;
mod outbox;
mod pieces;
mod relay;
mod server;
mod tls;
mod tunnel;

pub(crate) use acceptor::Acceptor;
pub use acceptor::{Listener, ListenerId};
pub use access::{Allowed, peer_user};
pub(crate) use catalog::{Catalog, Client};
pub(crate) use pieces::BUFFER_PAGES;
pub(crate) use server::Server;
pub use tls::{Tls, TlsError, TlsFiles};
