//! The messages of `iofair volume`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Add {
        assignments: Vec<String>,
        incoming: Option<Duration>,
    },
    Remove {
        force: bool,
    },
    /// To this size, or `by` it.
    Resize {
        bytes: u64,
        by: bool,
    },
    /// The request names the new snapshot.
    Snapshot {
        volume: String,
        assignments: Vec<String>,
    },
    Migrate(Migration),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Migration {
    /// Each holds how long the other side has to come.
    Local(Duration),
    Outgoing(Duration),
    Incoming(Duration),
    Cancel,
}

/// Its field names are those of `volume list --json`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Listing {
    pub version: u32,
    /// As bound.
    pub listen: Vec<String>,
    /// TCP clients must use it.
    pub tls: bool,
    pub volumes: BTreeMap<String, Listed>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Listed {
    pub path: Option<String>,
    pub size_bytes: Option<u64>,
    pub format: String,
    pub read_only: bool,
    pub exclusive: bool,
    pub group: String,
    /// These two are as in `stat`.
    pub state: String,
    pub failure: Option<String>,
    pub snapshot_of: Option<String>,
    /// `local`, `outgoing` or `incoming`.
    pub migration: Option<String>,
    pub connections: usize,
    /// Who has those.
    pub clients: Vec<String>,
    /// URIs.
    pub nbd: Vec<String>,
    pub vhost_user: Option<String>,
    pub ublk: Option<String>,
}

impl Listing {
    /// An export's address on each socket.
    pub fn uris(&self, name: &str) -> Vec<String> {
        let uri = |address: &String| match address.starts_with('/') {
            true => format!("nbd+unix:///{}?socket={}", encoded(name), encoded(address)),
            false => format!("nbd{}://{address}/{}", if self.tls { "s" } else { "" }, encoded(name)),
        };
        self.listen.iter().map(uri).collect()
    }
}

/// Nothing is left that a URI, a shell's quotes or QEMU's options would act on.
fn encoded(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte);
    text.bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}
