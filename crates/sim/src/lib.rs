//! Drives any scheduler against a modelled disk in virtual time. One seed replays a run.
//!
//! This crate is internal to iofair and may change in any release.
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
