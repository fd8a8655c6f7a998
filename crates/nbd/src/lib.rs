//! Internal to iofair: the server's side of the NBD protocol, as a state machine over bytes.
//!
//! Nothing here touches a socket. The reference is `doc/proto.md` in NetworkBlockDevice/nbd.
//!
//! The handshake is fixed newstyle, with `GO`, `INFO`, `LIST`, `EXPORT_NAME`, `ABORT`, `STARTTLS`, structured
//! replies and the `base:allocation` context. Any other option is refused, and the handshake goes on. There is no
//! default export, and `DF` is not offered.
//!
//! A request past the end gets `EINVAL`, or `ENOSPC` if it writes. A read over 32 MiB gets `EOVERFLOW`, or `EINVAL`
//! without structured replies. A bad magic number or a write over 32 MiB ends the connection.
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
