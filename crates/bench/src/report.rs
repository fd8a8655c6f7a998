//! The results, as `--json` prints them. Rates are means over the repeats.

use serde::{Serialize, Serializer};

use crate::Ignored;
use crate::record::{Record, Tally, latencies, mean};

pub const VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Report {
    pub version: u32,
    pub simulated: bool,
    /// The jobs were real processes in cgroups.
    pub cgroups: bool,
    pub workload: String,
    pub device: String,
    pub repeats: u32,
    /// No run lasted longer.
    pub limit_seconds: f64,
    /// Each job with the disk to itself and no scheduler.
    #[serde(serialize_with = "by_name")]
    pub alone: Vec<(String, Figures)>,
    pub runs: Vec<Run>,
    pub ignored: Vec<Ignored>,
    pub notes: Vec<String>,
}

impl Report {
    pub fn run(&self, scheduler: &str) -> Option<&Run> {
        self.runs.iter().find(|run| run.scheduler == scheduler)
    }
}

/// All the jobs together under one scheduler.
#[derive(Debug, Serialize)]
pub struct Run {
    pub scheduler: &'static str,
    #[serde(flatten)]
    pub total: Figures,
    /// Completed in all the repeats, ramps included.
    pub requests: u64,
    #[serde(serialize_with = "by_name")]
    pub jobs: Vec<(String, JobResult)>,
    pub promises: Vec<Promise>,
    /// The policy keys that are set and that this scheduler does not act on.
    pub not_honoured: Vec<&'static str>,
    #[serde(skip)]
    pub timeline_step_seconds: f64,
}

impl Run {
    pub fn promises_kept(&self) -> usize {
        self.promises.iter().filter(|promise| promise.kept).count()
    }
}

#[derive(Debug, Serialize)]
pub struct JobResult {
    pub group: String,
    #[serde(flatten)]
    pub figures: Figures,
    /// Its speed alone over its speed here. `None` if either is zero.
    pub slowdown: Option<f64>,
    /// Its part of its group's share, or of its floor if that is more.
    pub promised_bytes_per_second: f64,
    /// Bytes a second in each whole step of the first repeat.
    #[serde(skip)]
    pub timeline: Vec<f64>,
    /// Latencies in seconds, each with the part of the requests that took no longer.
    #[serde(skip)]
    pub distribution: Vec<(f64, f64)>,
}

#[derive(Debug, Serialize)]
pub struct Figures {
    pub bytes_per_second: f64,
    /// In the slowest repeat and in the fastest.
    pub least_bytes_per_second: f64,
    pub most_bytes_per_second: f64,
    pub iops: f64,
    /// The time counted, which leaves out delays and ramps.
    pub seconds: f64,
    pub mean_seconds: f64,
    pub p50_seconds: f64,
    pub p99_seconds: f64,
    pub p999_seconds: f64,
}

impl Figures {
    pub(crate) fn of(records: &[Record], jobs: &[usize]) -> Self {
        let speed = |record: &Record| record.rate(jobs, Tally::all_bytes);
        let latency = latencies(records, jobs);
        let quantile =
            |part| if latency.is_empty() { 0.0 } else { latency.value_at_quantile(part) as f64 / 1e9 };
        Self {
            bytes_per_second: mean(records, speed),
            least_bytes_per_second: records.iter().map(speed).reduce(f64::min).unwrap_or(0.0),
            most_bytes_per_second: records.iter().map(speed).fold(0.0, f64::max),
            iops: mean(records, |record| record.rate(jobs, Tally::all_requests)),
            seconds: mean(records, |record| record.seconds(jobs)),
            mean_seconds: latency.mean() / 1e9,
            p50_seconds: quantile(0.5),
            p99_seconds: quantile(0.99),
            p999_seconds: quantile(0.999),
        }
    }

    /// Half the range of the repeats, as a part of their mean.
    pub fn spread(&self) -> f64 {
        let range = self.most_bytes_per_second - self.least_bytes_per_second;
        if range > 0.0 { range / 2.0 / self.bytes_per_second } else { 0.0 }
    }
}

#[derive(Debug, Serialize)]
pub struct Promise {
    pub group: String,
    /// The policy key that makes it.
    pub key: String,
    pub unit: Unit,
    pub promised: f64,
    pub got: f64,
    pub kept: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    /// 1 is the group's speed with the disk to itself.
    PartOfAlone,
    BytesPerSecond,
    Iops,
    Seconds,
}

/// As an object, in the order of the job file.
fn by_name<T: Serialize, S: Serializer>(entries: &[(String, T)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(entries.iter().map(|(name, value)| (name, value)))
}
