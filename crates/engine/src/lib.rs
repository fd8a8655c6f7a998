//! Internal to iofair: the data path and its front ends.
//!
//! Each disk has one thread. It turns its clients' messages into requests (`nbd`, `vhost`, `ublk`), takes those
//! through the `cache` and the scheduler to the disk (`path`), and does all its waiting in one place (`driver`).
//! Clients are let in elsewhere, even in another process (`accept`).
//!
//! A front end checks its client's message once, and turns it into the one request type, which owns a lease on its
//! memory until it is finished. Splitting, alignment, flush rules, limits and accounting exist once, in `path`. The
//! cache's write-outs and read-aheads are jobs like any other, and so is a `backing` store's own I/O, which is why
//! they are charged to their group.
//!
//! There is no async runtime. Other threads reach a disk through a bounded mailbox and get copies of its counters,
//! so a plain request takes no lock. Its buffers come from pools. Helper threads do what io_uring cannot.
//!
//! # Choices and their reasons
//!
//! | Choice | Reason |
//! |---|---|
//! | A panic ends the process | Clients reconnect to a new one. A dead disk thread would leave them hanging. |
//! | The disk's thread is an I/O flusher | A local client may be writing out memory through it. |
//! | Buffers are divided beforehand, and only part is lent | A throttled client keeps what it has taken. |
//! | A hang-up makes the volume finish that client's commands first | A resent write must not be overtaken by its older self. |
//! | A stop sends no `ESHUTDOWN` | Clients that reconnect then carry on with the next daemon. |
//! | TLS runs elsewhere, at the cost of a copy | One tenant's cryptography must not add to another's latency. |
//! | A write to the cache takes a new slot | Readers keep a stable copy, and a kill never leaves half a sector. |
//! | The cache's memory is not lent | A loan would come back only at the borrower's speed, which may be capped. |
//! | The disk's own thread writes the cache out | It has the scheduler, and a slow disk never delays a fast one. |
//! | A leftover cache bypasses the scheduler | Its volume must wait for it, and it is a few seconds' work at most. |
//! | A qcow2 write that allocates waits for a flush and its table | A table in memory would not survive a kill, and one written before the data could lose the cluster's other bytes in a power cut. |
//! | `imago`'s writes are only drafts | It does not order them for a power cut. |
//! | Guest memory is copied for storage that checksums | A guest may change a page while the disk uses it. |
//! | Guest memory is never registered with io_uring | That would pin it all, and a ballooned page would take the disk's data in place of the guest's new one. |
//! | A ublk device gets the scheduler `none`, and as many requests as it has tags | Recovery from a kill can otherwise take 30 s. |
//!
//! # A VM is not trusted
//!
//! | Fault | Result |
//! |---|---|
//! | Data outside the guest's memory or the volume | That request fails. |
//! | Descriptors that loop, or have no valid status byte | That queue stops until the guest resets the device. |
//! | A bad control message, or a dirty log that is too small | That connection is closed. |
//! | Memory that is cut short | A write from it stores nothing that the guest did not send. |
//! | A notifier that is no eventfd, or memory in an ordinary file | That connection is closed, as either could block the disk's thread. |
//! | The VM vanishes | Its memory stays mapped until the disk has finished, and later writes to those bytes wait. |
//!
//! Packed queues and post-copy migration are not offered.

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
mod logging;
mod mailbox;
mod memory;
mod message;
mod nbd;
mod offline;
mod open_files;
mod path;
mod peer;
mod request;
mod shared_image;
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
    VmSocket,
};
pub use activity::{Activity, Counters, Latencies};
pub use cache::{CacheSearch, divide_cache, report_unserved_caches};
pub use client::{Client, Host, Ticket};
pub use clock::since_boot;
pub use disks::{Disks, Learned};
pub use engine::{Engine, Grow, Handover, PreparedLayout};
pub use layout::{Group, Layout, Origin, Shortfalls, Snapshot, Volume};
pub use local::{Completion, LocalDisk};
pub use mailbox::Bell;
pub use peer::peer_user;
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
