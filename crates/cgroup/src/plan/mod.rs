//! Planning: samples in, settings out. Nothing here reads a clock or a file.
//!
//! [`Pace`] plans for one command, and [`DiskPlan`] for all the cgroups on one disk. [`Ledger`] and
//! [`Allowance`] keep the account of tasks that have to be held.

mod allowance;
mod attribution;
mod boost;
mod caps;
mod company;
mod debt;
mod disk;
mod floors;
mod latency;
mod ledger;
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

pub use allowance::{Allowance, SMOOTH_SECONDS};
use boost::Boost;
pub use company::Company;
use debt::Debt;
pub use disk::DiskPlan;
use latency::Latency;
pub use ledger::{Entry, Ledger, Reading, TaskUse};
pub use load::Load;
use member::{Active, Member};
pub use pace::Pace;
use solo::Solo;
use tree::Claim;
pub use tree::{Id, Node, Role, Tree};
