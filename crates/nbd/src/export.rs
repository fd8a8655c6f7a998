//! What a server offers, and what a client has agreed to.

use serde::{Deserialize, Serialize};

/// One export, as clients see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    pub size: u64,
    pub read_only: bool,
}

impl Export {
    pub(crate) fn transmission_flags(self) -> u16 {
        const HAS_FLAGS: u16 = 1 << 0;
        const READ_ONLY: u16 = 1 << 1;
        const FLUSH: u16 = 1 << 2;
        const FUA: u16 = 1 << 3;
        const TRIM: u16 = 1 << 5;
        const WRITE_ZEROES: u16 = 1 << 6;
        const MULTI_CONN: u16 = 1 << 8;
        const CACHE: u16 = 1 << 10;
        const FAST_ZERO: u16 = 1 << 11;
        let access = if self.read_only { READ_ONLY } else { TRIM | WRITE_ZEROES | FAST_ZERO };
        HAS_FLAGS | FLUSH | FUA | MULTI_CONN | CACHE | access
    }
}

/// Why a client may not open an export.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    Unknown,
    /// The text is shown to the client's user.
    Policy(String),
}

/// Whether a client is to use TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsRule {
    Unavailable,
    Optional,
    Required,
}

/// The server's exports, as one client may see them.
pub trait Exports {
    /// Whatever the server needs in order to serve a client that has opened an export.
    type Opened;

    fn names(&self) -> Vec<String>;
    fn describe(&self, name: &str) -> Option<Export>;
    fn open(&self, name: &str) -> Result<(Export, Self::Opened), Refusal>;

    fn tls_rule(&self) -> TlsRule {
        TlsRule::Unavailable
    }
}

/// What a finished handshake has settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Session {
    pub export: Export,
    pub structured_replies: bool,
    /// The client may ask which ranges are holes.
    pub block_status: bool,
}
