//! Shares one disk among a tree of groups.
//!
//! The scheduler has no clock and does no I/O: every call takes the time, and the caller carries out
//! what [`Schedule::poll`] hands it.
#![no_std]
#![forbid(unsafe_code)]
#![warn(missing_docs)]

extern crate alloc;

mod caps;
mod fair;
mod heap;
mod request;
mod schedule;
mod settings;
mod status;
mod time;

pub use fair::Fair;
pub use request::{Dispatch, Op, Part, Request, Ticket};
pub use schedule::{Error, GroupId, Schedule};
pub use settings::{GroupSettings, Priority, Rate, Rates};
pub use status::{DiskStatus, GroupStatus, Hold, Learned};
pub use time::Instant;
