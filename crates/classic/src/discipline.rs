//! What sets one classic scheduler apart from the others.

use iofair_sched::{GroupId, GroupSettings, Instant, Op, Priority, Request};

pub const READ: usize = 0;
pub const WRITE: usize = 1;

/// [`READ`], or [`WRITE`] for anything that changes the disk.
pub fn direction(request: &Request) -> usize {
    if request.op == Op::Read { READ } else { WRITE }
}

/// 0 for the class that goes first, 2 for the last.
pub fn class(priority: Priority) -> usize {
    match priority {
        Priority::Realtime => 0,
        Priority::Idle => 2,
        _ => 1,
    }
}

/// The bytes that a request moves.
pub fn data_bytes(request: &Request) -> u64 {
    if matches!(request.op, Op::Read | Op::Write) { request.len } else { 0 }
}

/// The entry at `index` of a table that grows as groups are added.
pub fn entry<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if table.len() <= index {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}

/// A request with the time of its arrival.
#[derive(Clone, Copy, Debug)]
pub struct Queued {
    pub request: Request,
    pub arrived: Instant,
}

impl Queued {
    pub fn group(&self) -> usize {
        self.request.group.0 as usize
    }
}

/// Decides the order. It sees only known groups, and requests that need no more splitting.
pub trait Discipline {
    /// A group is new or has changed.
    fn configure(&mut self, _group: GroupId, _parent: Option<GroupId>, _settings: &GroupSettings) {}

    fn push(&mut self, now: Instant, queued: Queued);

    /// The next request, given that the disk has room and `in_flight` requests are on it.
    fn pop(&mut self, now: Instant, in_flight: usize) -> Option<Queued>;

    /// A request that was popped at `sent` is complete.
    fn finish(&mut self, _now: Instant, _queued: &Queued, _sent: Instant) {}

    /// When a `pop` that has just returned nothing could succeed without any other event.
    fn wake_at(&self) -> Option<Instant> {
        None
    }

    /// Forgets the requests for which `keep` is false.
    fn retain(&mut self, keep: &mut dyn FnMut(&Queued) -> bool);
}
