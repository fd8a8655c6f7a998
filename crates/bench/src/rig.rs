//! What a real disk and a modelled one have in common.

use iofair_classic::Classic;
use iofair_sched::{Fair, Instant, Op, Schedule};

use crate::{Error, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheduler {
    Fair,
    Classic(Classic),
}

impl Scheduler {
    pub const NONE: Self = Self::Classic(Classic::None);

    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Fair].into_iter().chain(Classic::ALL.map(Self::Classic))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Fair => "fair",
            Self::Classic(classic) => classic.name(),
        }
    }

    /// Whether it acts on a key of the policy.
    pub fn honours(self, key: &str) -> bool {
        match self {
            Self::Fair => true,
            Self::Classic(classic) => classic.honours().contains(&key),
        }
    }

    pub(crate) fn build(self, queue_depth: usize, plan: &Plan) -> Box<dyn Schedule> {
        match self {
            Self::Fair => Box::new(Fair::new()),
            Self::Classic(classic) => classic.build(queue_depth, &plan.groups_that_write_back()),
        }
    }
}

/// The commands that the classic schedulers let a SATA disk hold, and any other.
pub(crate) const SATA_QUEUE_DEPTH: usize = 32;
pub(crate) const DEEP_QUEUE_DEPTH: usize = 256;

/// Somewhere to run a plan.
pub trait Rig {
    type Disk: Disk;
    const SIMULATED: bool;

    /// The disk's name, for the report.
    fn name(&self) -> String;

    /// The disk under a new scheduler that knows the plan's groups.
    fn open(&self, scheduler: Scheduler, plan: &Plan, seed: u64) -> Result<Self::Disk, Error>;
}

/// A disk under a scheduler, for one run.
pub trait Disk {
    /// The most nanoseconds that an idle process takes to send its next request. It is above zero, so that
    /// the scheduler acts on a completion before it sees what follows, as it must with real clients.
    const TURNAROUND_NS: u64;

    fn now(&self) -> Instant;

    fn submit(&mut self, job: usize, op: Op, offset: u64, len: u64, tag: u64) -> Result<(), Error>;

    /// Returns at `until`, or sooner with the tags of finished requests added to `done`.
    fn wait(&mut self, until: Instant, done: &mut Vec<u64>) -> Result<(), Error>;
}
