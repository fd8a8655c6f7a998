//! A few measurements of a real disk, saved so that `sim` can model it.

use std::path::Path;
use std::time::Duration;

use iofair_sim::{DeviceModel, Figures};
use serde::{Deserialize, Serialize};

use crate::{Error, Experiment, InputError, Plan, Progress, Rig, builtin, input};

const VERSION: u32 = 1;
/// Each probe runs alone, and so for a quarter of this at most.
const LIMIT: Duration = Duration::from_secs(8);
const REPEATS: u32 = 3;

/// In the order of the profile's figures.
const PROBES: &str = "
    [global] \n filename=probe
    [read] \n rw=read \n bs=1m \n iodepth=4
    [write] \n rw=write \n bs=1m \n iodepth=4
    [deep] \n rw=randread \n bs=4k \n iodepth=64
    [single] \n rw=randread \n bs=4k
    [sequential] \n rw=read \n bs=4k";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub version: u32,
    pub disk: String,
    /// The size of the file that was measured, which sets how far the disk had to seek.
    pub span_bytes: u64,
    pub read_bytes_per_second: f64,
    pub write_bytes_per_second: f64,
    pub read_iops: f64,
    pub read_latency_seconds: f64,
    pub sequential_latency_seconds: f64,
}

impl Profile {
    /// What [`measure`](Self::measure) needs the rig to be ready for.
    pub fn plan() -> Result<Plan, InputError> {
        Plan::new(builtin::parse("profile", PROBES)?, None)
    }

    pub fn measure(rig: &impl Rig, plan: &Plan, progress: Progress) -> Result<Self, Error> {
        let report =
            Experiment { schedulers: Vec::new(), repeats: REPEATS, limit: LIMIT }.run(rig, plan, progress)?;
        let probe = |index: usize| &report.alone[index].1;
        let latency = |index| (probe(index).mean_seconds * 1e9).round() / 1e9;
        let profile = Self {
            version: VERSION,
            disk: rig.name(),
            span_bytes: plan.disk_bytes,
            read_bytes_per_second: probe(0).bytes_per_second.round(),
            write_bytes_per_second: probe(1).bytes_per_second.round(),
            read_iops: probe(2).iops.round(),
            read_latency_seconds: latency(3),
            sequential_latency_seconds: latency(4),
        };
        profile.check().map_err(|cause| Error::Run(format!("the disk cannot be modelled: {cause}")))?;
        Ok(profile)
    }

    pub fn read(path: &Path) -> Result<Self, InputError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let refuse = |cause: String| InputError::new(path.display(), cause);
        let malformed = |error: serde_json::Error| {
            let cause = format!("this is not a profile from iofair bench --save-profile: {error}");
            InputError::new(format!("{}:{}", path.display(), error.line()), cause)
        };
        let text = input::decode(&input::read_start(path).map_err(|error| refuse(error.to_string()))?);
        let Versioned { version } = serde_json::from_str(&text).map_err(malformed)?;
        if version != VERSION {
            return Err(refuse(format!(
                "the profile has version {version}, not {VERSION}; measure the disk again"
            )));
        }
        let profile: Self = serde_json::from_str(&text).map_err(malformed)?;
        profile.check().map_err(refuse)?;
        Ok(profile)
    }

    /// Beyond these ranges a simulation would never end, or never start.
    fn check(&self) -> Result<(), String> {
        let figures = [
            ("read_bytes_per_second", self.read_bytes_per_second, 1e4, 1e12),
            ("write_bytes_per_second", self.write_bytes_per_second, 1e4, 1e12),
            ("read_iops", self.read_iops, 1.0, 2e7),
            ("read_latency_seconds", self.read_latency_seconds, 1e-7, 10.0),
            ("sequential_latency_seconds", self.sequential_latency_seconds, 1e-7, 10.0),
        ];
        match figures.into_iter().find(|(_, value, least, most)| !(least..=most).contains(&value)) {
            Some((name, value, least, most)) => {
                Err(format!("{name} is {value}, and must be from {least} to {most}"))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn model(&self) -> Option<DeviceModel> {
        let figures = Figures {
            read_bytes_per_second: self.read_bytes_per_second,
            write_bytes_per_second: self.write_bytes_per_second,
            read_iops: self.read_iops,
            read_latency_seconds: self.read_latency_seconds,
            sequential_latency_seconds: self.sequential_latency_seconds,
        };
        Some(DeviceModel { size_mib: (self.span_bytes >> 20).max(1) as f64, ..DeviceModel::fitted(figures)? })
    }
}
