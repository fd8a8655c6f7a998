//! Internal to iofair: the server's side of the NBD protocol, as a state machine over bytes.
//!
//! Nothing here touches a socket. The reference is `doc/proto.md` in NetworkBlockDevice/nbd.
#![forbid(unsafe_code)]

mod export;
mod handshake;
mod option;
mod reply;
mod request;

pub use export::{Export, Exports, Refusal, Session, TlsRule};
pub use handshake::{Handshake, Outcome};
pub use reply::{ErrorCode, Reply, extent_descriptor};
pub use request::{Action, Command, REQUEST_BYTES, Violation, is_disconnect};

/// The longest read or write.
pub const MAX_PAYLOAD: u32 = 32 << 20;

/// The number under which `base:allocation`, the only metadata context, is selected.
const ALLOCATION_CONTEXT_ID: u32 = 1;
