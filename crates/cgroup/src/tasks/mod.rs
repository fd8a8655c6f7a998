//! Counting and holding processes themselves, for I/O that the kernel charges to no cgroup.

mod census;
mod files;
mod hold;
mod process;
mod writeback;

pub use census::{Census, Growth};
pub use files::{DiskFinder, OpenFile, OpenFiles};
pub use hold::Holder;
pub use process::{
    Identity, TaskIo, descendants, has_pending, is_dying, number_after, pending_signals, uptime_seconds,
};
pub use writeback::Writeback;
