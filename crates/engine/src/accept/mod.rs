//! Lets clients in: listening sockets, NBD handshakes, TLS, and who may open what. It touches no image.

mod acceptor;
mod access;
mod catalog;
mod exclusive;
mod fence;
mod handshake;
mod owners;
mod relay;
mod tls;
mod tunnel;
mod vm_socket;
mod writers;

pub use acceptor::{Acceptor, ListenerId};
pub use access::Allowed;
pub use catalog::{Catalog, Destination, Offer};
pub use handshake::ParkedHandshake;
pub use tls::{Tls, TlsError, TlsFiles};
pub use vm_socket::VmSocket;
