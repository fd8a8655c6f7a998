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
//!
//! # How it works
//!
//! A share is a slower disk, never a stopped one. Where a promise can be kept only by stalling somebody, the
//! scheduler misses the promise and says so.
//!
//! A synchronous reader has one request out at a time, so its speed is one over its latency. Ordering a queue
//! cannot help it: when its request arrives, the neighbours' work is already inside the disk, some of it in a
//! write cache where it no longer counts as in flight. Only limiting that work helps, and the right amount
//! differs with every disk and workload.
//!
//! A *tenant* is a group's own requests. Each request passes the modules on the left. Every 10 ms, those on the
//! right set them up anew. `tuning` has every constant, with its reason.
//!
//! ```text
//! queue    split, merge, sort        model     what work costs on this disk
//! order    who is next               control   shares, limits and the length of a round
//! admit    may it go now             probe     arranges a measurement that traffic does not give
//! ```
//!
//! ## The model
//!
//! Progress is counted in *solo time*: how long a tenant's finished work would have taken with the disk to
//! itself, its own pauses included. A tenant with a share of 3/7 is *due* 3/7 of a second of solo time each
//! second. Taking turns always delivers that, less the cost of switching. Mixing often delivers more than one
//! second a second, because a synchronous reader leaves most of a flash disk unused.
//!
//! | Quantity | Used for | Learned from |
//! |---|---|---|
//! | Solo time for a unit of work | Shares and floors | Any time that one tenant has the disk |
//! | Device time of a command | How busy the disk is, watermarks, pacing | All traffic |
//! | Unloaded latency | Bounds on solo speeds, telling a full disk | Commands that had the disk to themselves |
//!
//! Loads that are alike in size, depth, mix and seeks share a *profile*, so one measurement serves them all.
//! What was saved counts as a few samples after a start, which a changed disk soon outvotes. Beside others a
//! client also waits for a CPU, so its pauses count only up to their length when it is alone.
//!
//! Bounds come first. No client is slowed by more than its requests are, and none is faster than its depth over
//! the unloaded latency. A tenant that has its due even by those bounds is not measured. Any other gets the disk
//! for a short *probe*, with its own real requests. Probes grow rarer as the error shrinks, and a group with a
//! latency target may break into one.
//!
//! ## The order
//!
//! Each dispatch moves a tenant's *start* on by its solo time over its share, and the lowest start goes next.
//! A tenant whose requests are all inside the disk keeps a *gate*: nobody starts past it, and only the tenant's
//! own progress moves it.
//!
//! For example, a reader of share 3/7 needs 1.8 ms for a request when alone. Each of its dispatches opens the
//! gate by 4.2 ms, which lets neighbours with 4/7 between them send 2.4 ms of work. That work is queued right
//! behind the read, so the disk stays busy, and the next read waits for no more than that.
//!
//! Each tenant has one account of what it has had against its due:
//!
//! | If it | Then |
//! |---|---|
//! | Is ahead | Its gate opens faster. When nobody is behind, nobody is held back. |
//! | Is further behind than the others | Its share rises until the loss is even. |
//! | Rests often, and asks for less than its due | It is *light*, and goes ahead of the order. |
//!
//! When mixing yields less solo time than turns would, whoever is next keeps the disk for its share of a *round*.
//! A round is as long as the cost of switching needs, up to a longest wait, which is longer on a disk that seeks.
//! Seeks are told from timing, never from the `rotational` flag. Mixing is tried again at least once a minute.
//!
//! Requests are cut to half of the round trip that the most pressed tenant can afford, but never to a size that
//! costs the disk as much as a larger one. Adjacent ones that wait together are merged, except under a cap.
//!
//! ## The other promises
//!
//! | Promise | Mechanism |
//! |---|---|
//! | Cap | A clock for each rate, paid after each dispatch, so that no request is too large to pass |
//! | Watermark | All caps with one watermark are stretched by one factor, until the disk is that busy. |
//! | Floor | It becomes the share that it needs, raised by feedback. Those that do not fit shrink together. |
//! | Latency target | The group goes ahead of the order while within its share. The others are cut and paced. |
//! | Priority | Each class takes what it wants before the next. |
//!
//! ## Limits
//!
//! - Shares are as accurate as the solo speeds. A probe is short, so it can misjudge a deep queue that is capped,
//!   or is on a disk that reorders. A disk's cache hides a writer's solo speed for its first seconds.
//! - A share is of the speed that a tenant has alone through the scheduler, which is less than on the bare disk.
//! - Deep queues that are short of CPU time, and not of disk time, are not shared by weight.
//! - With very short seeks, a random reader among writers looks as it does on flash. Turns stay short, and shares
//!   fall short.
//! - A very small share is met only over a long time, because one request can be worth seconds of it.
//! - On a disk that seeks, each tenant costs a switch in every round, and rounds do not grow. So with many
//!   tenants shares fall short. A latency target of a few seeks leaves no room for turns at all.
//! - Capacity shows only on a full disk. Until deep or large requests have been seen, a synchronous reader makes
//!   the disk look fully busy. For the same reason, soft caps are lifted for a moment when they first bind, and
//!   once a minute after that.
//! - The first request of a newcomer waits for whatever a lone tenant has already put in the disk.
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
mod status;
mod tenant;
mod time;
mod track_record;
mod tuning;
#[allow(missing_docs, reason = "public only through `internal`")]
mod units;

pub use decision::{Decision, Reason};
pub use fair::Fair;
pub use request::{Dispatch, GroupId, Op, Part, Request, Ticket};
pub use schedule::{Error, Schedule};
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
