//! Drives any scheduler against a modelled disk in virtual time. One seed replays a run.
//!
//! This crate is internal to iofair and may change in any release.
//!
//! Its disks have parallel lanes, a write cache, stalls, token buckets, reordering, favourites and noise, none of
//! which the scheduler is told about. To try a change of the scheduler:
//!
//! | Command | Runs |
//! |---|---|
//! | `cargo test -p iofair-sched -p iofair-sim` | The promises and properties |
//! | `cargo run --release -p iofair-sim --example sweep` | The lab's cases and mixes |
//! | The same with `1 500` | 500 random disks, policies and workloads; a single seed prints its details |
//! | `cargo bench -p iofair-sched` | Requests a second through the scheduler alone |
#![forbid(unsafe_code)]

mod bare;
mod client;
mod device;
pub mod lab;
mod model;
mod noise;
mod random;
mod scenario;
mod simulation;
mod verdict;

pub use bare::Bare;
pub use client::{Arrivals, Client};
pub use model::{Credits, DeviceModel, Favour, Figures, Freezes, Stalls};
pub use noise::Host;
pub use scenario::{Group, Outcome, Scenario, Served};
pub use simulation::{Finished, Simulation, Workload};
pub use verdict::{Judged, Verdict};
