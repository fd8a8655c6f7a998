//! The control socket. A connection carries one request and one reply, each a line of JSON. A trace
//! goes on after its reply.

mod client;
mod server;
pub mod trace;
pub mod volumes;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Usage;
use crate::status::Status;
pub use client::{Control, NoDaemon};
pub use server::Server;

/// Raised only when a message changes its meaning. New commands and fields need no new version.
const VERSION: u64 = 1;
const LONGEST_REQUEST_BYTES: usize = 256 << 10;
const LONGEST_REPLY_BYTES: u64 = 256 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Stat,
    Set {
        group: String,
        assignments: Vec<String>,
        save: bool,
    },
    Reload,
    Restart,
    Trace(trace::Filter),
    /// A request of its own, so that an earlier daemon refuses it and does not leave them out.
    TraceWithDecisions(trace::Filter),
    ListVolumes,
    Volume {
        name: String,
        action: volumes::Action,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    #[serde(rename = "snapshot")]
    Status(Status),
    Done {
        warnings: Vec<String>,
    },
    /// All of them, or the one that was changed.
    Volumes {
        listing: volumes::Listing,
        warnings: Vec<String>,
    },
    Refused {
        message: String,
        wrong_usage: bool,
    },
}

impl From<anyhow::Error> for Reply {
    fn from(error: anyhow::Error) -> Self {
        Self::Refused { message: format!("{error:#}"), wrong_usage: Usage::caused(&error) }
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u64,
    message: T,
}

pub fn encode(message: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Envelope { version: VERSION, message })?;
    line.push(b'\n');
    Ok(line)
}

/// Reads one message of this version.
pub fn decode<T: DeserializeOwned>(line: &[u8]) -> anyhow::Result<T> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    let Header { version } = serde_json::from_slice(line)
        .map_err(|error| anyhow::anyhow!("not an iofair control message: {error}"))?;
    let advice = "use the same release of iofair for the daemon and the command";
    anyhow::ensure!(
        version == VERSION,
        "got a control message of version {version}, not {VERSION}; {advice}"
    );
    let envelope: Envelope<T> = serde_json::from_slice(line)
        .map_err(|error| anyhow::anyhow!("unknown control message ({error}); {advice}"))?;
    Ok(envelope.message)
}
