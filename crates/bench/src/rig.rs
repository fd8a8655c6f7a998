//! What a real disk and a modelled one have in common.

use iofair_classic::Classic;
use iofair_sched::{Fair, Schedule};

use crate::job::Job;
use crate::load::{self, Disk, Limit};
use crate::record::Record;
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RigKind {
    Simulated,
    Volumes,
    Cgroups,
}

/// Somewhere to run a plan.
pub trait Rig {
    const KIND: RigKind;

    /// The disk's name, for the report.
    fn name(&self) -> String;

    /// Each run has a new scheduler, which knows nothing of the disk.
    fn run(&self, setup: &Setup) -> Result<Record, Error>;
}

/// One run.
pub struct Setup<'a> {
    pub scheduler: Scheduler,
    pub plan: &'a Plan,
    /// Each with the index of the plan's job whose group and place it takes.
    pub jobs: &'a [(usize, Job)],
    pub limit: Limit,
    pub seed: u64,
}

impl Setup<'_> {
    /// Sends all the requests from this thread.
    pub(crate) fn run_on<D: Disk>(&self, open: impl Fn() -> Result<D, Error>) -> Result<Record, Error> {
        load::run(open, &self.plan.starts, self.jobs, self.limit, self.seed)
    }
}
