//! A job while its options are being read, with the meaning of each option.

use std::time::Duration;

use iofair_sched::Priority;

use super::engine::Engine;
use super::pattern::PatternDraft;
use super::sections::Setting;
use super::value::{MAX_COUNT, Numbers, Parsed, flag, required};
use super::{list, names};
use crate::input::{InputError, MAX_FILE_BYTES};
use crate::job::{Claims, MAX_DEPTH, MAX_PROCESSES, Pace, Span};

const SECOND: Duration = Duration::from_secs(1);

/// A size or an offset.
#[derive(Clone, Copy)]
pub enum Extent {
    Bytes(u64),
    Percent(u64),
}

impl Extent {
    pub fn of(self, file_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => file_bytes * percent / 100 / 4096 * 4096,
        }
    }
}

pub enum Outcome {
    Applied,
    Ignored(&'static str),
    Unknown,
}

#[derive(Clone, Default)]
pub struct Draft {
    pub numbers: Numbers,
    pub name: Option<String>,
    pub group: Option<String>,
    pub claims: Claims,
    /// `rate_min` and `rate_iops_min`, by direction.
    pub least_bytes_per_second: [u64; 3],
    pub least_iops: [u64; 3],
    pub priority_level: Option<u64>,
    pub processes: Option<u64>,
    pub depth: Option<u64>,
    pub direct: bool,
    /// Settings that are judged only once the job is complete, since a later one may replace them.
    pub engine: Option<Setting>,
    pub zone_mode: Option<Setting>,
    pub trace: Option<Setting>,
    pub waits_for: Option<Setting>,
    pub ignores_trace_times: bool,
    pub trace_speed_percent: Option<u64>,
    pub pattern: PatternDraft,
    /// One of each option that a trace makes pointless.
    pub pattern_settings: Vec<Setting>,
    pub file: Option<String>,
    pub files: Option<u64>,
    pub file_bytes: Option<u64>,
    pub size: Option<Extent>,
    pub io_size: Option<Extent>,
    pub offset: Option<Extent>,
    pub offset_increment: Option<Extent>,
    pub loops: Option<u64>,
    pub time_based: bool,
    pub stonewall: bool,
    pub pace: Pace,
    pub flow_id: u64,
    pub flow_weight: u64,
    pub span: Span,
}

fn count(numbers: &mut Numbers, text: &str) -> Parsed<u64> {
    list::amount(numbers, text, 0..=MAX_COUNT)
}

fn extent(numbers: &mut Numbers, text: &str, most: u64) -> Parsed<Option<Extent>> {
    let text = list::first(numbers, text)?;
    Ok(Some(match text.strip_suffix('%') {
        Some(percent) => Extent::Percent(numbers.amount(percent, 0..=100)?),
        None => Extent::Bytes(numbers.amount(text, 0..=most)?),
    }))
}

impl Draft {
    /// Without `ioengine`, fio's default.
    pub fn engine(&self) -> Result<Engine, InputError> {
        self.engine.as_ref().map_or(Ok(Engine::default()), Engine::of)
    }

    /// Applies a setting whose variables have been expanded.
    pub fn apply(&mut self, setting: &Setting) -> Parsed<Outcome> {
        let (key, value) = (setting.key.as_str(), setting.value.as_deref());
        let shapes_pattern = self.pattern.apply(&mut self.numbers, key, value)?;
        if shapes_pattern || matches!(key, "io_size" | "io_limit") {
            self.pattern_settings.retain(|earlier| earlier.key != key);
            self.pattern_settings.push(setting.clone());
        }
        if shapes_pattern || self.apply_to_time(key, value)? {
            return Ok(Outcome::Applied);
        }
        let (numbers, text) = (&mut self.numbers, || required(value));
        let kept = || text().map(|_| Some(setting.clone()));
        match key {
            "kb_base" => match text()? {
                base @ ("1000" | "1024") => numbers.standard_units = base == "1000",
                _ => return Err("use 1000 or 1024".to_owned()),
            },
            "name" => self.name = Some(text()?.to_owned()),
            "numjobs" => self.processes = Some(list::amount(numbers, text()?, 1..=MAX_PROCESSES)?),
            "iodepth" => self.depth = Some(list::amount(numbers, text()?, 1..=MAX_DEPTH)?),
            "ioengine" => self.engine = kept()?,
            "zonemode" => {
                self.zone_mode = kept()?;
                return Ok(Outcome::Ignored("not supported"));
            }
            "direct" | "buffered" => {
                self.direct = flag(value)? == (key == "direct");
                if !self.direct {
                    return Ok(Outcome::Ignored(names::UNCACHED));
                }
            }
            "filename" => {
                self.file = value.map(str::to_owned);
                return Ok(Outcome::Ignored(
                    "only a scratch file is used; jobs with one filename share a part of it",
                ));
            }
            "nrfiles" | "nr_files" => self.files = Some(list::amount(numbers, text()?, 1..=1 << 30)?),
            "filesize" => {
                let (least, most) =
                    list::range(numbers, text()?, |numbers, text| numbers.amount(text, 1..=MAX_FILE_BYTES))?;
                self.file_bytes = Some(least.midpoint(most));
            }
            "size" => self.size = extent(numbers, text()?, MAX_FILE_BYTES)?,
            "io_size" | "io_limit" => self.io_size = extent(numbers, text()?, MAX_COUNT)?,
            "offset" | "fileoffset" => self.offset = extent(numbers, text()?, MAX_FILE_BYTES)?,
            "offset_increment" => self.offset_increment = extent(numbers, text()?, MAX_FILE_BYTES)?,
            "wait_for" => self.waits_for = kept()?,
            "read_iolog" => self.trace = kept()?,
            "replay_no_stall" => self.ignores_trace_times = flag(value)?,
            "replay_time_scale" => {
                self.trace_speed_percent = Some(list::amount(numbers, text()?, 1..=1_000_000)?)
            }
            "cgroup" => self.group = Some(text()?.to_owned()),
            "cgroup_weight" => self.claims.weight = Some(list::amount(numbers, text()?, 1..=10_000)? as u32),
            "prio" => self.priority_level = Some(list::amount(numbers, text()?, 0..=7)?),
            "prioclass" => {
                let classes =
                    [None, Some(Priority::Realtime), Some(Priority::BestEffort), Some(Priority::Idle)];
                self.claims.priority = classes[list::amount(numbers, text()?, 0..=3)? as usize];
            }
            "rate_min" | "ratemin" => {
                list::by_direction(numbers, text()?, &mut self.least_bytes_per_second, count)?
            }
            "rate_iops_min" => list::by_direction(numbers, text()?, &mut self.least_iops, count)?,
            _ => return Ok(names::why_ignored(key).map_or(Outcome::Unknown, Outcome::Ignored)),
        }
        Ok(Outcome::Applied)
    }

    /// Whether the option is one of those for a job's pace and span.
    fn apply_to_time(&mut self, key: &str, value: Option<&str>) -> Parsed<bool> {
        let (numbers, text) = (&mut self.numbers, || required(value));
        match key {
            "runtime" | "timeout" => {
                self.span.runtime = Some(list::time(numbers, text()?, SECOND)?).filter(|time| !time.is_zero())
            }
            "time_based" => self.time_based = flag(value)?,
            "ramp_time" => self.span.ramp = list::time(numbers, text()?, SECOND)?,
            "startdelay" => {
                self.span.delay = list::range(numbers, text()?, |numbers, text| numbers.time(text, SECOND))?
            }
            "number_ios" => {
                self.span.requests = Some(count(numbers, text()?)?).filter(|requests| *requests > 0)
            }
            "loops" => self.loops = Some(count(numbers, text()?)?.max(1)),
            "stonewall" | "wait_for_previous" => self.stonewall = flag(value)?,
            "exitall" => self.span.ends_stage = flag(value)?,
            "rate" => list::by_direction(numbers, text()?, &mut self.pace.bytes_per_second, count)?,
            "rate_iops" => list::by_direction(numbers, text()?, &mut self.pace.iops, count)?,
            "rate_process" => match text()?.to_lowercase().as_str() {
                process @ ("linear" | "poisson") => self.pace.poisson = process == "poisson",
                _ => return Err("use linear or poisson".to_owned()),
            },
            "thinktime" => self.pace.think_time = list::time(numbers, text()?, Duration::from_micros(1))?,
            "thinktime_blocks" => self.pace.think_after_requests = count(numbers, text()?)?,
            "thinktime_iotime" => self.pace.think_after_time = list::time(numbers, text()?, SECOND)?,
            "flow" => self.flow_weight = list::amount(numbers, text()?, 0..=1_000_000)?,
            "flow_id" => self.flow_id = count(numbers, text()?)?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}
