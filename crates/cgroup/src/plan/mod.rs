//! Planning for the cgroups on one disk: samples in, limits out. Nothing here reads a clock or a file.
//!
//! The scheduler's `control` says what each cgroup is due. This module measures what they get, and turns the
//! difference into the kernel's limits. `docs/algorithm.md` explains how.

mod caps;
mod disk;
mod latency;
mod load;
mod member;
mod promises;
mod sharing;
#[cfg(test)]
pub mod tests;
mod tree;
mod window;

pub use disk::DiskPlan;
pub use load::Load;
pub use member::Observed;
use member::{Member, Members};
pub use tree::{Id, Node, Role, Tree};
