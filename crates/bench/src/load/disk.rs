//! Where a load sends its requests.

use iofair_sched::{Instant, Op};

use crate::Error;

/// A disk under a scheduler, for one run.
pub trait Disk {
    /// The most nanoseconds that an idle process takes to send its next request. It is above zero, so that
    /// the scheduler acts on a completion before it sees what follows, as it must with real clients.
    const TURNAROUND_NS: u64 = 1;

    fn now(&self) -> Instant;

    fn submit(&mut self, job: usize, op: Op, offset: u64, len: u64, tag: u64) -> Result<(), Error>;

    /// Returns at `until`, or sooner with the tags of finished requests added to `done`.
    fn wait(&mut self, until: Instant, done: &mut Vec<u64>) -> Result<(), Error>;
}
