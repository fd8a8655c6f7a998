//! A workload as the readers deliver it: checked jobs, and what the user should know about them.

use std::collections::BTreeMap;
use std::time::Duration;

use iofair_sched::{GroupSettings, Priority, Rates};
use serde::{Deserialize, Serialize};

use crate::trace::Replay;

/// Indexes into the tables that have an entry for reads, for writes and for trims.
pub const READ: usize = 0;
pub const WRITE: usize = 1;
pub const TRIM: usize = 2;

pub const MAX_JOBS: usize = 1024;
/// Jobs times their `numjobs`.
pub const MAX_PROCESSES: u64 = 4096;
pub const MAX_DEPTH: u64 = 4096;
/// Depths times `numjobs`, over the jobs that run together.
pub const MAX_IN_FLIGHT: u64 = 32_768;

/// An option that was read and has no effect.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Ignored {
    pub option: String,
    /// Where it first appears.
    pub place: String,
    pub reason: &'static str,
}

/// A group of a policy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Declared {
    pub settings: GroupSettings,
    /// For its children that are not declared.
    pub each: Option<GroupSettings>,
    /// Whether the policy states these, even as their defaults.
    pub states_weight: bool,
    pub states_priority: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub name: String,
    pub jobs: Vec<Job>,
    pub builtin: bool,
    /// Settings that a built-in workload brings along.
    pub groups: BTreeMap<String, Declared>,
    pub ignored: Vec<Ignored>,
    pub notes: Vec<String>,
}

impl Workload {
    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// The largest sum of `amount` over jobs that run together.
    pub(crate) fn most_in_a_stage(&self, amount: impl Fn(&Job) -> u64) -> u64 {
        let stages = self.jobs.chunk_by(|one, next| one.span.stage == next.span.stage);
        stages.map(|jobs| jobs.iter().map(&amount).sum()).max().unwrap_or(0)
    }
}

/// One section of a job file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// Unique in its workload.
    pub name: String,
    pub group: String,
    /// Where its section starts.
    pub place: String,
    pub claims: Claims,
    pub processes: u32,
    pub depth: u32,
    pub source: Source,
    pub region: Region,
    pub pace: Pace,
    pub span: Span,
}

impl Job {
    pub fn requests_at_once(&self) -> u64 {
        u64::from(self.processes) * u64::from(self.depth)
    }

    /// The longest that its rates can make it wait between two requests.
    pub fn longest_gap(&self) -> Duration {
        let Source::Pattern(pattern) = &self.source else { return Duration::ZERO };
        let rates = [READ, WRITE, TRIM].into_iter().flat_map(|direction| {
            [
                (pattern.sizes[direction].bounds().1, self.pace.bytes_per_second[direction]),
                (1, self.pace.iops[direction]),
            ]
        });
        let gaps = rates.filter(|(_, rate)| *rate > 0).map(|(amount, rate)| amount as f64 / rate as f64);
        Duration::from_secs_f64(gaps.fold(0.0, f64::max))
    }

    pub fn writes_back(&self) -> bool {
        matches!(self.source, Source::Pattern(Pattern { writes_back: true, .. }))
    }

    /// Among its reads, which are what takes memory.
    pub fn largest_read(&self) -> u64 {
        match &self.source {
            Source::Pattern(Pattern { mix: Mix::Only(READ) | Mix::ReadWrite { .. }, sizes, .. }) => {
                sizes[READ].bounds().1
            }
            Source::Pattern(_) => 0,
            Source::Trace(replay) => replay.tenant.largest_read,
        }
    }
}

/// What a job asks for its group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Claims {
    pub weight: Option<u32>,
    pub priority: Option<Priority>,
    /// For each process.
    pub min: Rates,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    Pattern(Pattern),
    Trace(Replay),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mix {
    /// [`READ`], [`WRITE`] or [`TRIM`].
    Only(usize),
    ReadWrite {
        read_percent: u32,
    },
    /// Each block is trimmed and then written.
    TrimWrite,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BlockSizes {
    /// Multiples of the first, up to the second.
    Range(u64, u64),
    /// Sizes with their weights, of which one at least is above zero.
    Split(Vec<(u64, f64)>),
}

impl BlockSizes {
    pub fn bounds(&self) -> (u64, u64) {
        match self {
            Self::Range(least, most) => (*least, *most),
            Self::Split(sizes) => sizes
                .iter()
                .fold((u64::MAX, 1), |(least, most), (size, _)| (least.min(*size), most.max(*size))),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pattern {
    pub mix: Mix,
    pub sizes: [BlockSizes; 3],
    /// How many requests in a hundred go to a random offset.
    pub random_percent: [u32; 3],
    /// Of random offsets. Default: the smallest block size.
    pub alignment: [Option<u64>; 3],
    /// Requests from one random offset to the next.
    pub run_length: u64,
    /// Bytes skipped after each sequential request.
    pub gap: i64,
    /// A flush follows this many writes. Zero is never.
    pub flush_every: u64,
    pub flush_at_end: bool,
    /// Each write ends only once it is durable, as with `O_SYNC`.
    pub durable_writes: bool,
    /// Linux would write its data out later, on behalf of nobody unless cgroup writeback is on.
    pub writes_back: bool,
}

/// The part of a file that a job works on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Region {
    /// Jobs that name the same file share it. Without a name, each process has its own.
    pub file: Option<String>,
    pub offset: u64,
    /// Added to the offset for each further process.
    pub offset_increment: u64,
    pub size: u64,
}

/// What slows each process of a job down. Zero means no limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    pub bytes_per_second: [u64; 3],
    pub iops: [u64; 3],
    pub poisson: bool,
    pub think_time: Duration,
    pub think_after_requests: u64,
    pub think_after_time: Duration,
    pub flow: Option<Flow>,
}

/// Processes with the same id send requests in the ratio of their weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub id: u64,
    pub weight: u64,
}

/// When a job starts and ends. It ends at the first limit that it reaches after its ramp.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Span {
    /// A stage starts when the one before it is over.
    pub stage: usize,
    /// The index of a job that must end first.
    pub waits_for: Option<usize>,
    /// Each process picks its delay from this range.
    pub delay: (Duration, Duration),
    pub ramp: Duration,
    pub runtime: Option<Duration>,
    pub bytes: Option<u64>,
    pub requests: Option<u64>,
    /// When it ends, so do the others of its stage.
    pub ends_stage: bool,
}
