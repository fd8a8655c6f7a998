//! Counts processes themselves, for I/O that the kernel charges to no cgroup, and says whom to hold.
//!
//! A [`Meter`] follows one tenant's processes, and a [`Throttle`] is its account on some storage.

mod allowance;
mod attribution;
mod files;
mod host;
mod io_threads;
mod ledger;
mod meter;
mod process_io;
mod process_set;
mod sender;
mod storage;
mod throttle;
mod writeout;

pub use allowance::{Allowance, SMOOTH_SECONDS, write_rate};
pub use host::{Host, PageCounts};
pub use ledger::{Entry, Ledger, Reading, TaskUse};
pub use meter::Meter;
pub use process_io::Use;
pub use process_set::Family;
pub use storage::{Escape, Kind, Storage};
pub use throttle::{Throttle, Wait};
