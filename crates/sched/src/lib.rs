//! Shares one disk among a tree of groups.
//!
//! The scheduler has no clock and does no I/O: every call takes the time, and the caller carries out
//! what [`Schedule::poll`] hands it.
#![no_std]
#![forbid(unsafe_code)]
#![warn(missing_docs)]

extern crate alloc;

mod caps;
mod costs;
mod fair;
mod floor;
mod governor;
mod heap;
mod latency;
mod profiles;
mod queue;
mod request;
mod schedule;
mod settings;
mod shape;
mod shares;
mod status;
mod tenant;
mod time;
mod tree;
mod turn;
mod watermark;

pub use fair::Fair;
pub use request::{Dispatch, Op, Part, Request, Ticket};
pub use schedule::{Error, GroupId, Schedule};
pub use settings::{GroupSettings, Priority, Rate, Rates};
pub use status::{DiskStatus, GroupStatus, Hold, Learned};
pub use time::Instant;
