//! Planning: samples in, settings out. Nothing here reads a clock or a file.
//!
//! [`Pace`] plans for one command, and [`DiskPlan`] for all the cgroups on one disk.

mod boost;
mod bucket;
mod caps;
mod company;
mod disk;
mod latency;
mod level;
mod load;
mod member;
mod pace;
mod probe;
mod rewrite;
mod sharing;
#[cfg(test)]
mod tests;
mod tree;
mod turns;

use boost::Boost;
pub use bucket::Bucket;
pub use company::Company;
pub use disk::DiskPlan;
use latency::Latency;
pub use load::Load;
use member::Member;
pub use pace::Pace;
use probe::Solo;
use tree::Claim;
pub use tree::{Id, Node, Role, Tree};
