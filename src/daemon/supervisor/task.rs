//! The changes that the supervisor makes one at a time. Those that wait outlast a restart.

use std::os::unix::net::UnixStream;

use iofair::control::volumes::Action;
use iofair_link::Passed;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Task {
    Set {
        group: String,
        assignments: Vec<String>,
        save: bool,
    },
    Volume {
        name: String,
        action: Action,
    },
    #[serde(rename = "ReviewSharing")]
    ReviewSharedImages,
    Reload,
    /// A mount that was silent has answered.
    Retry,
    /// The steps of a restart: the rehearsal, the `exec`, and what the next program does, which may be the old one.
    Restart,
    Leave,
    Arrive {
        tls_connections: usize,
    },
    Refuse(String),
}

/// A task, and who waits for its outcome.
#[derive(Serialize, Deserialize)]
pub struct Job(pub Task, pub Option<Passed<UnixStream>>);
