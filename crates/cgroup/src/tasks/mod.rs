//! Counts processes themselves, for I/O that the kernel charges to no cgroup, and says whom to hold.
//!
//! A [`Meter`] follows one tenant's processes, and a [`Lane`] is its account on some storage.

mod allowance;
mod attribution;
mod census;
mod culprit;
mod files;
mod host;
mod lane;
mod ledger;
mod meter;
mod process;
mod sender;
mod storage;
mod worker;
mod writeout;

pub use allowance::{Allowance, SMOOTH_SECONDS, write_rate};
pub use census::Family;
pub use host::{Host, PageCounts};
pub use lane::{Lane, Wait};
pub use ledger::{Entry, Ledger, Reading, TaskUse};
pub use meter::Meter;
pub use process::{
    FINAL_SIGNALS, Identity, SignalState, TaskIo, children_of_thread, descendants, is_dying, is_native,
    number_after, threads,
};
pub use storage::{Escape, Kind, Storage};
pub use worker::Use;
