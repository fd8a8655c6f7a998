//! Internal to iofair: the data path and its front ends.
//!
//! Each disk has one thread. It turns its clients' messages into requests (`nbd`, `vhost`, `ublk`),
//! takes those through the scheduler to the disk (`path`), and does all its waiting in one place (`driver`).

mod activity;
mod cache;
mod clock;
mod disk_thread;
mod driver;
mod engine;
mod export;
mod layout;
mod local;
mod mailbox;
mod memory;
mod nbd;
mod path;
mod snapshot;
mod trace;
mod ublk;
mod vhost;

use std::io;

pub use activity::{Activity, Counters, Latencies};
pub use cache::CacheSearch;
pub use engine::{Engine, Shortfalls};
pub use layout::{Exports, Group, Layout, Volume};
pub use local::{Completion, LocalDisk};
pub use nbd::{Allowed, Listener, ListenerId, Tls, TlsError, TlsFiles, peer_user};
pub use path::Failure;
pub use snapshot::{DiskSnapshot, GroupSnapshot, VolumeSnapshot};
pub use trace::{Place, Trace, TraceRecord};
pub use ublk::ublk_obstacle;
pub use vhost::VmSocket;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
    #[error("group {name:?}: {cause}")]
    Group { name: String, cause: iofair_sched::Error },
    #[error("{member:?} belongs to group {group:?}, which is not declared before it")]
    MissingGroup { member: String, group: String },
    #[error("the last flush of {0:?} failed, so unflushed writes may be lost; check the disk")]
    LastFlush(Vec<String>),
    #[error("volume {volume:?}: {problem}")]
    Cache { volume: String, problem: String },
    #[error("volume {volume:?} is not served until this is mended: {cause}")]
    Withheld { volume: String, cause: String },
    #[error("volume {volume:?} has ublk = true, but {reason}")]
    Ublk { volume: String, reason: String },
    #[error("volume {volume:?} is in use as {path:?}; unmount and close that before changing the volume")]
    InUse { volume: String, path: std::path::PathBuf },
    #[error(transparent)]
    Growth(iofair_disk::ImageError),
    #[error("cannot start a request: {0}")]
    Request(&'static str),
}

impl Error {
    fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}
