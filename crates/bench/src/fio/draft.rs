//! A job while its options are being read, with the meaning of each option.

use std::num::NonZeroU64;
use std::time::Duration;

use iofair_sched::Priority;

use super::names;
use super::sections::Setting;
use super::value::{Numbers, Parsed, ends, flag};
use crate::input::{MAX_BLOCK_BYTES, MAX_FILE_BYTES};
use crate::job::{BlockSizes, Claims, MAX_DEPTH, MAX_PROCESSES, Mix, Pace, Pattern, READ, Span, TRIM, WRITE};

const SECOND: Duration = Duration::from_secs(1);
const MAX_COUNT: u64 = 1 << 53;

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
    pub level: Option<u64>,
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
    pub access: Access,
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

/// The options that make up a [`Pattern`].
#[derive(Clone, Default)]
pub struct Access {
    mix: Option<Mix>,
    read_percent: Option<u32>,
    random: bool,
    /// What follows the colon in `rw=`.
    modifier: i64,
    random_percent: [Option<u32>; 3],
    block: [Option<BlockSizes>; 3],
    /// `bsrange` and `bssplit` win over `bs`, whatever the order.
    varied: [Option<BlockSizes>; 3],
    alignment: [Option<u64>; 3],
    flush_every: [u64; 2],
    durable_writes: bool,
    flush_at_end: bool,
}

impl Access {
    pub fn pattern(&self, direct: bool) -> Pattern {
        let sizes = |index: usize| self.varied[index].clone().or_else(|| self.block[index].clone());
        let mix = match self.mix {
            Some(Mix::ReadWrite { .. }) => Mix::ReadWrite { read_percent: self.read_percent.unwrap_or(50) },
            mix => mix.unwrap_or(Mix::Only(READ)),
        };
        let writes = !matches!(mix, Mix::Only(READ | TRIM) | Mix::ReadWrite { read_percent: 100 });
        Pattern {
            mix,
            sizes: [READ, WRITE, TRIM].map(|index| sizes(index).unwrap_or(BlockSizes::Range(4096, 4096))),
            random_percent: self
                .random_percent
                .map(|percent| if self.random { percent.unwrap_or(100) } else { 0 }),
            alignment: self.alignment,
            run_length: if self.random { self.modifier.max(1).unsigned_abs() } else { 1 },
            gap: if self.random { 0 } else { self.modifier },
            flush_every: self.flush_every.into_iter().filter(|writes| *writes > 0).min().unwrap_or(0),
            flush_at_end: self.flush_at_end,
            writes_back: writes && !direct && !self.durable_writes,
            durable_writes: self.durable_writes,
        }
    }

    fn set_kind(&mut self, numbers: &mut Numbers, text: &str) -> Parsed<()> {
        let (kind, modifier) = text.split_once(':').unwrap_or((text, "0"));
        let kind = kind.trim().to_lowercase();
        self.random = kind.starts_with("rand");
        self.mix = Some(match kind.strip_prefix("rand").unwrap_or(&kind) {
            "read" => Mix::Only(READ),
            "write" => Mix::Only(WRITE),
            "trim" => Mix::Only(TRIM),
            "rw" | "readwrite" => Mix::ReadWrite { read_percent: 50 },
            "trimwrite" => Mix::TrimWrite,
            _ => {
                return Err(
                    "use read, write, rw, trim, trimwrite, randread, randwrite, randrw or randtrim".into()
                );
            }
        });
        let limit = MAX_FILE_BYTES as f64;
        self.modifier = numbers.signed(modifier)?.clamp(-limit, limit) as i64;
        Ok(())
    }

    /// Whether the option is one of these.
    fn apply(&mut self, numbers: &mut Numbers, key: &str, value: Option<&str>) -> Parsed<bool> {
        let text = || required(value);
        let percent = |numbers: &mut Numbers, text: &str| {
            numbers.amount(text.trim_end_matches('%'), 0..=100).map(|percent| Some(percent as u32))
        };
        match key {
            "rw" | "readwrite" => self.set_kind(numbers, text()?)?,
            "rwmixread" => self.read_percent = percent(numbers, text()?)?,
            "rwmixwrite" => self.read_percent = percent(numbers, text()?)?.map(|writes| 100 - writes),
            "percentage_random" => numbers.each_direction(text()?, &mut self.random_percent, percent)?,
            "bs" | "blocksize" => numbers.each_direction(text()?, &mut self.block, |numbers, text| {
                block(numbers, text).map(|size| Some(BlockSizes::Range(size, size)))
            })?,
            "bsrange" | "blocksize_range" => {
                numbers.each_direction(&text()?.replace('/', ","), &mut self.varied, |numbers, text| {
                    let (one, other) = (block(numbers, ends(text).0)?, block(numbers, ends(text).1)?);
                    Ok(Some(BlockSizes::Range(one.min(other), one.max(other))))
                })?;
            }
            "bssplit" => numbers.each_direction(text()?, &mut self.varied, split)?,
            "ba" | "blockalign" => {
                numbers.each_direction(text()?, &mut self.alignment, |numbers, text| {
                    block(numbers, text).map(Some)
                })?;
            }
            "fsync" => self.flush_every[0] = numbers.amount(text()?, 0..=MAX_COUNT)?,
            "fdatasync" => self.flush_every[1] = numbers.amount(text()?, 0..=MAX_COUNT)?,
            "sync" => {
                let named =
                    value.and_then(|text| ["none", "sync", "dsync"].iter().position(|name| *name == text));
                self.durable_writes = named.map_or_else(|| flag(value), |index| Ok(index > 0))?;
            }
            "end_fsync" | "fsync_on_close" => self.flush_at_end = flag(value)?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

fn required(value: Option<&str>) -> Parsed<&str> {
    value.filter(|text| !text.is_empty()).ok_or_else(|| "it needs a value".to_owned())
}

fn block(numbers: &mut Numbers, text: &str) -> Parsed<u64> {
    if ends(text).0 != text {
        return Err("give one size here; for a range, use bsrange".to_owned());
    }
    numbers.amount(text, 1..=MAX_BLOCK_BYTES)
}

/// `SIZE/PERCENT:SIZE/PERCENT...`. Sizes with no percentage share what is left.
fn split(numbers: &mut Numbers, text: &str) -> Parsed<Option<BlockSizes>> {
    let mut sizes = Vec::new();
    for entry in text.split(':').filter(|entry| !entry.trim().is_empty()) {
        let (size, percent) = entry.split_once('/').unwrap_or((entry, ""));
        let percent = Some(percent.trim().trim_end_matches('%')).filter(|percent| !percent.is_empty());
        sizes.push((block(numbers, size)?, percent.map(|text| numbers.amount(text, 0..=100)).transpose()?));
    }
    let stated: u64 = sizes.iter().filter_map(|(_, percent)| *percent).sum();
    let blanks = sizes.iter().filter(|(_, percent)| percent.is_none()).count();
    if stated > 100 || (stated == 0 && blanks == 0) {
        return Err(format!("the percentages add up to {stated}; make that 100"));
    }
    if stated < 100 && blanks == 0 {
        numbers.remarks.push(format!("adds up to {stated}%, and is scaled to 100%"));
    }
    let weight = |percent: Option<u64>| {
        percent.map_or((100 - stated) as f64 / blanks as f64, |percent| percent as f64)
    };
    Ok(Some(BlockSizes::Split(sizes.into_iter().map(|(size, percent)| (size, weight(percent))).collect())))
}

fn extent(numbers: &mut Numbers, text: &str, most: u64) -> Parsed<Option<Extent>> {
    Ok(Some(match text.strip_suffix('%') {
        Some(percent) => Extent::Percent(numbers.amount(percent, 0..=100)?),
        None => Extent::Bytes(numbers.amount(text, 0..=most)?),
    }))
}

impl Draft {
    /// Applies a setting whose variables have been expanded.
    pub fn apply(&mut self, setting: &Setting) -> Parsed<Outcome> {
        let (key, value) = (setting.key.as_str(), setting.value.as_deref());
        let shapes_pattern = self.access.apply(&mut self.numbers, key, value)?;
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
            "numjobs" => self.processes = Some(numbers.amount(text()?, 1..=MAX_PROCESSES)?),
            "iodepth" => self.depth = Some(numbers.amount(text()?, 1..=MAX_DEPTH)?),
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
            "nrfiles" | "nr_files" => self.files = Some(numbers.amount(text()?, 1..=1 << 30)?),
            "filesize" => {
                let (one, other) = ends(text()?);
                let sum =
                    numbers.amount(one, 1..=MAX_FILE_BYTES)? + numbers.amount(other, 1..=MAX_FILE_BYTES)?;
                self.file_bytes = Some(sum / 2);
            }
            "size" => self.size = extent(numbers, text()?, MAX_FILE_BYTES)?,
            "io_size" | "io_limit" => self.io_size = extent(numbers, text()?, MAX_COUNT)?,
            "offset" | "fileoffset" => self.offset = extent(numbers, text()?, MAX_FILE_BYTES)?,
            "offset_increment" => self.offset_increment = extent(numbers, text()?, MAX_FILE_BYTES)?,
            "wait_for" => self.waits_for = kept()?,
            "read_iolog" => self.trace = kept()?,
            "replay_no_stall" => self.ignores_trace_times = flag(value)?,
            "replay_time_scale" => self.trace_speed_percent = Some(numbers.amount(text()?, 1..=1_000_000)?),
            "cgroup" => self.group = Some(text()?.to_owned()),
            "cgroup_weight" => self.claims.weight = Some(numbers.amount(text()?, 1..=10_000)? as u32),
            "prio" => self.level = Some(numbers.amount(text()?, 0..=7)?),
            "prioclass" => {
                let classes =
                    [None, Some(Priority::Realtime), Some(Priority::BestEffort), Some(Priority::Idle)];
                self.claims.priority = classes[numbers.amount(text()?, 0..=3)? as usize];
            }
            "rate_min" | "ratemin" | "rate_iops_min" => {
                let mut floors = [0; 3];
                numbers.each_direction(text()?, &mut floors, |numbers, text| {
                    numbers.amount(text, 0..=MAX_COUNT)
                })?;
                for (rate, floor) in
                    [&mut self.claims.min.read, &mut self.claims.min.write].into_iter().zip(floors)
                {
                    let field =
                        if key == "rate_iops_min" { &mut rate.iops } else { &mut rate.bytes_per_second };
                    *field = NonZeroU64::new(floor);
                }
            }
            _ => return Ok(names::why_ignored(key).map_or(Outcome::Unknown, Outcome::Ignored)),
        }
        Ok(Outcome::Applied)
    }

    /// Whether the option is one of those for a job's pace and span.
    fn apply_to_time(&mut self, key: &str, value: Option<&str>) -> Parsed<bool> {
        let (numbers, text) = (&mut self.numbers, || required(value));
        let count = |numbers: &mut Numbers, text: &str| numbers.amount(text, 0..=MAX_COUNT);
        match key {
            "runtime" | "timeout" => {
                self.span.runtime = Some(numbers.time(text()?, SECOND)?).filter(|time| !time.is_zero())
            }
            "time_based" => self.time_based = flag(value)?,
            "ramp_time" => self.span.ramp = numbers.time(text()?, SECOND)?,
            "startdelay" => {
                let (one, other) = ends(text()?);
                let (one, other) = (numbers.time(one, SECOND)?, numbers.time(other, SECOND)?);
                self.span.delay = (one.min(other), one.max(other));
            }
            "number_ios" => {
                self.span.requests = Some(count(numbers, text()?)?).filter(|requests| *requests > 0)
            }
            "loops" => self.loops = Some(count(numbers, text()?)?.max(1)),
            "stonewall" | "wait_for_previous" => self.stonewall = flag(value)?,
            "exitall" => self.span.ends_stage = flag(value)?,
            "rate" => numbers.each_direction(text()?, &mut self.pace.bytes_per_second, count)?,
            "rate_iops" => numbers.each_direction(text()?, &mut self.pace.iops, count)?,
            "rate_process" => match text()?.to_lowercase().as_str() {
                process @ ("linear" | "poisson") => self.pace.poisson = process == "poisson",
                _ => return Err("use linear or poisson".to_owned()),
            },
            "thinktime" => self.pace.think_time = numbers.time(text()?, Duration::from_micros(1))?,
            "thinktime_blocks" => self.pace.think_after_requests = count(numbers, text()?)?,
            "thinktime_iotime" => self.pace.think_after_time = numbers.time(text()?, SECOND)?,
            "flow" => self.flow_weight = numbers.amount(text()?, 0..=1_000_000)?,
            "flow_id" => self.flow_id = count(numbers, text()?)?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}
