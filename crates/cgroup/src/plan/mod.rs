//! Planning: samples in, settings out. Nothing here reads a clock or a file.
//!
//! [`Pace`] plans for one command, and [`DiskPlan`] for all the cgroups on one disk.

mod boost;
mod bucket;
mod caps;
mod company;
mod debt;
mod disk;
mod floors;
mod latency;
mod level;
mod load;
mod member;
mod pace;
mod probe;
mod probing;
mod rewrite;
mod sharing;
mod solo;
#[cfg(test)]
mod tests;
mod tree;
mod turns;

use boost::Boost;
pub use bucket::Bucket;
pub use company::Company;
use debt::Debt;
pub use disk::DiskPlan;
use latency::Latency;
pub use load::Load;
use member::{Active, Member};
pub use pace::Pace;
use solo::Solo;
use tree::Claim;
pub use tree::{Id, Node, Role, Tree};
