//! Internal to iofair: the data path and its front ends.
//!
//! Each disk has one thread. It turns its clients' messages into requests (`nbd`, `vhost`, `ublk`), takes those
//! through the `cache` and the scheduler to the disk (`path`), and does all its waiting in one place (`driver`).
//! Clients are let in elsewhere, even in another process (`accept`).

mod accept;
mod activity;
mod backing;
mod cache;
mod client;
mod clock;
mod disk_thread;
mod disk_threads;
mod disks;
mod driver;
mod engine;
mod front;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod layout;
mod local;
mod mailbox;
mod memory;
mod nbd;
mod offline;
mod path;
mod request;
mod sharing;
mod snapshot;
mod standalone;
mod stats;
mod trace;
mod ublk;
mod vhost;
mod wait_timer;

use std::io;

pub use accept::{
    Acceptor, Allowed, Catalog, Destination, ListenerId, Offer, ParkedHandshake, Tls, TlsError, TlsFiles,
    VmSocket, peer_user,
};
pub use activity::{Activity, Counters, Latencies};
pub use cache::{CacheSearch, divide_cache, report_unserved_caches};
pub use client::{Client, Host, Ticket};
pub use clock::since_boot;
pub use disks::{Disks, Learned};
pub use engine::{Change, Engine, Grow, Handover};
pub use layout::{Group, Layout, Origin, Shortfalls, Snapshot, Volume};
pub use local::{Completion, LocalDisk};
pub use mailbox::Bell;
pub use request::Failure;
pub use stats::{DiskStats, GroupStats, VolumeStats};
pub use trace::{Decided, DecisionRecord, HeldFor, Place, Records, Trace, TraceRecord};
pub use ublk::{opened_devices, remove_orphaned_devices, ublk_obstacle};
pub use wait_timer::{WaitAlarm, WaitTimer};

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
    #[error("cannot start a request: {0}")]
    Request(&'static str),
}

impl Error {
    fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}
