//! Planning for the cgroups on one disk: samples in, limits out. Nothing here reads a clock or a file.
//!
//! The scheduler's `control` says what each cgroup is due. This module measures what they get, and turns the
//! difference into the kernel's limits. The crate's opening comment explains how.

mod cap_table;
mod caps;
mod disk;
mod latency;
mod member;
mod promises;
mod share_state;
mod sharing;
#[cfg(test)]
pub mod tests;
mod trial;
mod window;

pub use disk::DiskPlan;
use member::Members;
pub use member::{Member, Observed};
pub use share_state::JUDGE_SECONDS;
