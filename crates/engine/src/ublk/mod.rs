//! The ublk front end: local block devices whose requests the kernel hands to the disk's thread.
//!
//! Making, recovering and removing a device can block on its own I/O, so the engine's caller does that
//! (`devices`), while the disk's thread serves (`server`).

mod abi;
mod control;
mod devices;
mod link;
mod openers;
mod plan;
mod server;

pub use control::ublk_obstacle;
pub(crate) use devices::Devices;
pub use devices::remove_orphaned_devices;
pub use openers::opened_devices;
pub(crate) use server::Server;

/// A device's one queue has this many tags, each with a buffer that takes memory only once it is used.
/// The kernel holds further requests back. A successor needs the same numbers: see `plan::MARK`.
const DEPTH: usize = 128;
const BUFFER_BYTES: usize = 512 << 10;
