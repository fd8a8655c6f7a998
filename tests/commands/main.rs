//! The program as a user runs it, with no privileges and no other program.
#![allow(clippy::unwrap_used, reason = "the helpers of tests fail by panicking too")]

mod changes;
mod includes;
mod moves;
mod reports;
mod rig;
mod serve;
mod snapshots;
mod trace;
mod volumes;
