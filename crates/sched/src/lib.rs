//! Shares one disk among a tree of groups.
//!
//! [`Fair`] gives each group its weight's share of what it would get with the disk to itself, and
//! enforces the caps, floors, latency targets and priorities in [`GroupSettings`]. It learns the disk from
//! the timing of the requests, so there is nothing to tune.
//!
//! It has no clock and does no I/O, and needs only `alloc`. Every call takes the time, and the caller
//! drives it through [`Schedule`]:
//!
//! 1. [`enqueue`](Schedule::enqueue) each [`Request`] as it arrives.
//! 2. [`poll`](Schedule::poll) until it returns `None`, and start each [`Dispatch`] at once. A dispatch
//!    may be a part of a large request, or several adjacent ones if they have a
//!    [`merge_key`](Request::merge_key).
//! 3. [`complete`](Schedule::complete) each dispatch as soon as the disk has finished it.
//! 4. Poll again after any of these, and at [`next_deadline`](Schedule::next_deadline).
//!
//! ```
//! use std::num::NonZeroU64;
//! use std::time::Duration;
//!
//! use iofair_sched::{Fair, GroupSettings, Instant, Op, Request, Schedule};
//!
//! let (mut fair, mut now) = (Fair::new(), Instant::default());
//! let mut settings = GroupSettings::default();
//! settings.max.total.iops = NonZeroU64::new(100);
//! let backup = fair.add_group(now, None, &settings)?;
//! for tag in 0..200 {
//!     fair.enqueue(now, Request::new(tag, backup, Op::Read, tag * 4096, 4096))?;
//! }
//! loop {
//!     while let Some(dispatch) = fair.poll(now) {
//!         let ticket = dispatch.ticket;
//!         now = now + Duration::from_micros(100); // the disk reads dispatch.parts
//!         fair.complete(now, ticket);
//!     }
//!     let Some(deadline) = fair.next_deadline() else { break };
//!     now = now.max(deadline);
//! }
//! assert_eq!(now.since(Instant::default()).as_secs_f64().round(), 2.0);
//! # Ok::<(), iofair_sched::Error>(())
//! ```
//!
//! `examples/read_file.rs` does the same with a real file and a pool of threads.
//!
//! Requests that are outstanding together may be carried out in any order, so enqueue a flush only once
//! the writes that it must cover are complete. Shares mean most with direct I/O: a read that the page
//! cache answers tells the scheduler nothing about the disk.
#![no_std]
#![forbid(unsafe_code)]
#![warn(missing_docs)]

extern crate alloc;

mod admit;
#[allow(missing_docs, reason = "public only through `internal`")]
mod control;
mod decision;
mod fair;
mod flights;
mod groups;
mod heap;
mod model;
mod order;
mod planner;
mod presence;
mod probe;
mod queue;
mod request;
mod schedule;
mod settings;
mod standing;
mod status;
mod tenant;
mod time;
mod tuning;
#[allow(missing_docs, reason = "public only through `internal`")]
mod units;

pub use decision::{Decision, Reason};
pub use fair::Fair;
pub use request::{Dispatch, Op, Part, Request, Ticket};
pub use schedule::{Error, GroupId, Schedule};
pub use settings::{GroupSettings, Priority, Rate, Rates};
pub use status::{DiskStatus, GaveWay, GroupStatus, Hold, Learned};
pub use time::Instant;

/// For iofair's own cgroup agent. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::control::{Claim, Divider, Floor, Guard, Share, Usage, Want, Watermarks};
    pub use crate::tuning::{SLOWEST_PACE, SURPRISE};
    pub use crate::units::Time;
}
