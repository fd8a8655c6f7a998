use alloc::vec::Vec;
use core::fmt;

use crate::{Decision, DiskStatus, Dispatch, GroupId, GroupSettings, GroupStatus, Instant, Request, Ticket};

/// Why a call was refused. A refused call changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// No such group.
    UnknownGroup(GroupId),
    /// The group still has children or queued requests.
    GroupInUse(GroupId),
    /// A setting is out of its range; the text says which, and the range.
    Setting(&'static str),
    /// The scheduler holds as many requests as it can.
    Full,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownGroup(id) => write!(f, "there is no group {}", id.0),
            Self::GroupInUse(id) => write!(f, "group {} still has children or queued requests", id.0),
            Self::Setting(rule) => f.write_str(rule),
            Self::Full => f.write_str("the scheduler's queues are full: complete some requests first"),
        }
    }
}

impl core::error::Error for Error {}

/// The calls that drive a scheduler, on a real disk or a simulated one.
///
/// After any other call, and when [`next_deadline`](Self::next_deadline) has come, call
/// [`poll`](Self::poll) until it returns `None`.
///
/// Others may implement it, so any method that is added will have a default body.
pub trait Schedule {
    /// Adds a group at the top of the tree, or under `parent`.
    ///
    /// A group may have both requests and children: its own requests then count as one more child, of
    /// default settings.
    fn add_group(
        &mut self,
        now: Instant,
        parent: Option<GroupId>,
        settings: &GroupSettings,
    ) -> Result<GroupId, Error>;

    /// Changes a group's settings, for its queued requests too.
    fn reconfigure(&mut self, now: Instant, group: GroupId, settings: &GroupSettings) -> Result<(), Error>;

    /// Removes a group that has no children and nothing queued. Its dispatches may still be in flight.
    fn remove_group(&mut self, now: Instant, group: GroupId) -> Result<(), Error>;

    /// Queues a request.
    fn enqueue(&mut self, now: Instant, request: Request) -> Result<(), Error>;

    /// Offers `take` each request queued directly in `group`, and forgets those for which it returns true.
    ///
    /// Of a request that is partly dispatched, only the rest is offered, marked as continuing. An unknown group
    /// has no requests.
    fn withdraw(&mut self, now: Instant, group: GroupId, take: &mut dyn FnMut(&Request) -> bool);

    /// The next command for the disk, if one may go now.
    fn poll(&mut self, now: Instant) -> Option<Dispatch<'_>>;

    /// Reports that the disk has finished a dispatch. A ticket that is not in flight is ignored.
    fn complete(&mut self, now: Instant, ticket: Ticket);

    /// Reports that a dispatch failed or never reached the disk, so its timing says nothing. It still counts
    /// against the caps.
    fn abandon(&mut self, now: Instant, ticket: Ticket) {
        self.complete(now, ticket);
    }

    /// When to poll again if nothing else happens first. `None` while nothing is queued.
    fn next_deadline(&self) -> Option<Instant>;

    /// How a group is doing, if it exists.
    fn group_status(&self, now: Instant, group: GroupId) -> Option<GroupStatus>;

    /// What is known of the disk.
    fn disk_status(&self, now: Instant) -> DiskStatus;

    /// Starts or stops keeping its latest decisions for [`take_decision`](Self::take_decision).
    fn keep_decisions(&mut self, _keep: bool) {}

    /// The oldest decision that it has kept, and when it was taken. It keeps no more than 4,096.
    fn take_decision(&mut self) -> Option<(Instant, Decision)> {
        None
    }

    /// What it has learned of the disk, for [`load`](Self::load).
    fn save(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Starts from what another scheduler has saved. Call it before the first request. Returns false, and
    /// changes nothing, if it cannot use the bytes.
    fn load(&mut self, _now: Instant, _saved: &[u8]) -> bool {
        false
    }
}
