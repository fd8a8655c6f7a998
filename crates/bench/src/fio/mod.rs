//! Reads fio's job files. No file or device that a job names is opened, apart from includes and traces.

mod arithmetic;
mod draft;
mod engine;
mod list;
mod names;
mod pattern;
mod sections;
mod value;

use std::num::NonZeroU64;
use std::path::Path;

use self::draft::{Draft, Extent, Outcome};
use self::engine::Engine;
pub use self::sections::{Likeness, likeness};
use self::sections::{Section, Setting};
pub use self::value::Variables;
use crate::input::{InputError, MAX_FILE_BYTES, excerpt};
use crate::job::{
    Flow, Ignored, Job, MAX_JOBS, MAX_PROCESSES, Mix, Pattern, READ, Region, Source, TRIM, WRITE, Workload,
};
use crate::trace::{Replay, Survey, Tenants};

/// For a job that would take its size from a device or an existing file.
const DEFAULT_FILE_BYTES: u64 = 256 << 20;

/// Reads the job file at `path`, whose content is `bytes`.
pub fn parse(path: &Path, bytes: &[u8], variables: Variables) -> Result<Workload, InputError> {
    let workload = Workload { name: path.display().to_string(), ..Workload::default() };
    let mut reader = Reader { workload, variables, processes: 0 };
    let mut defaults = Draft::default();
    for section in sections::parse(path, bytes)? {
        if section.name.to_lowercase().starts_with("global") {
            if section.name != "global" {
                reader.workload.note(format!("{}: [{}] is read as [global]", section.place, section.name));
            }
            reader.apply(&mut defaults, &section, true)?;
        } else {
            let mut draft = defaults.clone();
            reader.apply(&mut draft, &section, false)?;
            reader.add_job(draft, &section)?;
        }
    }
    if reader.workload.jobs.is_empty() {
        return Err(InputError::new(path.display(), "there are no jobs; add a section such as [reader]"));
    }
    // In fio, exitall is one switch for every job, wherever it stands.
    let exit_all = reader.workload.jobs.iter().any(|job| job.span.ends_stage);
    reader.workload.jobs.iter_mut().for_each(|job| job.span.ends_stage = exit_all);
    Ok(reader.workload)
}

struct Reader<'a> {
    workload: Workload,
    variables: Variables<'a>,
    processes: u64,
}

impl Reader<'_> {
    fn apply(&mut self, draft: &mut Draft, section: &Section, is_global: bool) -> Result<(), InputError> {
        // The units and the engine come first: the one changes sizes, the other explains unknown options.
        let mut settings: Vec<&Setting> = section.settings.iter().collect();
        settings.sort_by_key(|setting| !matches!(setting.key.as_str(), "kb_base" | "ioengine"));
        for typed in settings {
            let mut setting = typed.clone();
            match typed.value.as_deref().map(|text| value::expand(text, self.variables)).transpose() {
                Ok(value) => setting.value = value,
                Err(_) if typed.key == "filename" || names::why_ignored(&typed.key).is_some() => {}
                Err(cause) => return draft.engine().and(Err(typed.refuse(cause))),
            }
            let outcome = match typed.key.as_str() {
                "name" if is_global => Outcome::Ignored("each job keeps its section's name"),
                _ => draft.apply(&setting).map_err(|cause| setting.refuse(cause))?,
            };
            for remark in std::mem::take(&mut draft.numbers.remarks) {
                self.workload.note(format!("{}: {setting} {remark}", setting.place));
            }
            match outcome {
                Outcome::Applied => {}
                Outcome::Ignored(reason) => self.ignore(&setting, reason),
                Outcome::Unknown => {
                    match (draft.engine()?.is_plugin, names::nearest_option(&setting.key)) {
                        (true, _) => self
                            .ignore(&setting, "fio has no such option, so it is taken for the engine's own"),
                        (_, Some(name)) => {
                            return Err(setting.refuse(format!("unknown option; did you mean {name}?")));
                        }
                        (_, None) => {
                            return Err(setting
                                .refuse("unknown option; remove it, or start the line with ; to skip it"));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn ignore(&mut self, setting: &Setting, reason: &'static str) {
        if self.workload.ignored.iter().all(|ignored| ignored.option != setting.key) {
            self.workload.ignored.push(Ignored {
                option: setting.key.clone(),
                place: setting.place.clone(),
                reason,
            });
        }
    }

    fn add_job(&mut self, mut draft: Draft, section: &Section) -> Result<(), InputError> {
        let name = draft.name.take().unwrap_or_else(|| section.name.clone());
        let refuse =
            |cause: String| InputError::new(&section.place, format!("job {}: {cause}", excerpt(&name)));
        let processes = draft.processes.unwrap_or(1);
        self.processes += processes;
        if self.workload.jobs.len() == MAX_JOBS || self.processes > MAX_PROCESSES {
            return Err(refuse(format!(
                "the limit is {MAX_JOBS} jobs, and {MAX_PROCESSES} with their numjobs"
            )));
        }
        if let Some(mode) = draft.zone_mode.as_ref().filter(|mode| mode.value.as_deref() == Some("zbd")) {
            return Err(mode.refuse("zoned devices cannot be measured or simulated"));
        }
        let engine = draft.engine()?;
        draft.direct |= engine.is_transport;
        let depth = self.depth(&draft, engine);
        self.note_engine(&draft, engine);
        let source = match &draft.trace {
            Some(setting) => {
                draft
                    .pattern_settings
                    .iter()
                    .for_each(|setting| self.ignore(setting, "a trace sets its own requests"));
                Source::Trace(self.replay(&draft, setting)?)
            }
            None => Source::Pattern(draft.pattern.finish(draft.direct)),
        };
        let region = self.region(&draft, &source).map_err(refuse)?;
        if let Source::Pattern(pattern) = &source {
            self.complete_pattern(&mut draft, pattern, &region).map_err(refuse)?;
        }

        let Draft { mut claims, mut pace, mut span, .. } = draft;
        for (floor, direction) in [(&mut claims.min.read, READ), (&mut claims.min.write, WRITE)] {
            floor.bytes_per_second = NonZeroU64::new(draft.least_bytes_per_second[direction]);
            floor.iops = NonZeroU64::new(draft.least_iops[direction]);
        }
        // Linux turns a level into a weight in proportion to 8 - level, and the default level is 4.
        claims.weight = claims.weight.or(draft.priority_level.map(|level| (8 - level as u32) * 25));
        pace.flow = (draft.flow_weight > 0).then_some(Flow { id: draft.flow_id, weight: draft.flow_weight });
        if pace.think_after_requests == 0 && pace.think_after_time.is_zero() {
            pace.think_after_requests = 1;
        }
        let jobs = &self.workload.jobs;
        span.stage = jobs.last().map_or(0, |last| last.span.stage + usize::from(draft.stonewall));
        if let Some(setting) = &draft.waits_for {
            let awaited = jobs.iter().position(|job| Some(&job.name) == setting.value.as_ref());
            span.waits_for = Some(awaited.ok_or_else(|| setting.refuse("no job above has that name"))?);
        }
        let group = draft.group.unwrap_or_else(|| name.clone());
        let mut names = (1..).map(|count| if count == 1 { name.clone() } else { format!("{name}#{count}") });
        let name = names.find(|name| jobs.iter().all(|job| job.name != *name)).unwrap_or_default();
        let (processes, place) = (processes as u32, section.place.clone());
        self.workload.jobs.push(Job {
            name,
            group,
            place,
            claims,
            processes,
            depth,
            source,
            region,
            pace,
            span,
        });
        Ok(())
    }

    fn depth(&mut self, draft: &Draft, engine: Engine) -> u32 {
        let depth = draft.depth.unwrap_or(1) as u32;
        match &draft.engine {
            Some(setting) if depth > 1 && !engine.queues => {
                self.workload
                    .note(format!("{}: {setting} is synchronous, so iodepth is 1, as in fio", setting.place));
                return 1;
            }
            None if depth > 1 => {
                self.workload
                    .note("iodepth is used as written; fio would use 1 without ioengine=libaio".to_owned());
            }
            _ => {}
        }
        depth
    }

    /// Says where the requests take another way than they would in fio.
    fn note_engine(&mut self, draft: &Draft, engine: Engine) {
        if !draft.direct {
            self.workload.note(format!("Some jobs lack direct=1: {}", names::UNCACHED));
        }
        if let Some(setting) = draft.engine.as_ref().filter(|_| engine.is_transport) {
            self.ignore(setting, "it names a transport, and only a scratch file is used");
            self.workload.note(format!(
                "{}: {setting} is ignored: the same requests go to the disk of this report, and nothing is contacted",
                setting.place
            ));
        }
    }

    fn region(&mut self, draft: &Draft, source: &Source) -> Result<Region, String> {
        let files_bytes = draft.file_bytes.map(|bytes| bytes.saturating_mul(draft.files.unwrap_or(1)));
        if files_bytes.is_some_and(|bytes| bytes > MAX_FILE_BYTES) {
            return Err("filesize times nrfiles is past the limit of 64t".to_owned());
        }
        let stated = match draft.size {
            Some(Extent::Bytes(bytes @ 1..)) => Some(bytes),
            _ => None,
        };
        let whole = files_bytes.or(stated).unwrap_or_else(|| match source {
            Source::Trace(replay) => replay.trace.size,
            Source::Pattern(_) => {
                self.workload.note(format!(
                    "Jobs with no size in bytes get a file of {} MiB",
                    DEFAULT_FILE_BYTES >> 20
                ));
                DEFAULT_FILE_BYTES
            }
        });
        let bytes = |extent: Option<Extent>| extent.map_or(0, |extent| extent.of(whole));
        let size = Some(bytes(draft.size)).filter(|size| *size > 0).map_or(whole, |size| size.min(whole));
        let (offset, offset_increment) = (bytes(draft.offset), bytes(draft.offset_increment));
        Ok(Region { file: draft.file.clone(), offset, offset_increment, size })
    }

    /// Checks the block sizes, and works out what follows from the pattern.
    fn complete_pattern(
        &mut self,
        draft: &mut Draft,
        pattern: &Pattern,
        region: &Region,
    ) -> Result<(), String> {
        let directions: &[usize] = match &pattern.mix {
            Mix::Only(direction) => std::slice::from_ref(direction),
            Mix::ReadWrite { read_percent: 100 } => &[READ],
            Mix::ReadWrite { read_percent: 0 } => &[WRITE],
            Mix::ReadWrite { .. } => &[READ, WRITE],
            Mix::TrimWrite => &[TRIM, WRITE],
        };
        let largest =
            directions.iter().map(|direction| pattern.sizes[*direction].bounds().1).max().unwrap_or(0);
        if largest > region.size {
            return Err(format!(
                "bs is {largest} bytes but size is only {}; give size a unit, as in 64m",
                region.size
            ));
        }
        for direction in [READ, WRITE].into_iter().filter(|direction| !directions.contains(direction)) {
            (draft.least_bytes_per_second[direction], draft.least_iops[direction]) = (0, 0);
        }
        if directions.contains(&TRIM) && draft.least_bytes_per_second[TRIM] + draft.least_iops[TRIM] > 0 {
            self.workload.note("rate_min and rate_iops_min set no floor for trims".to_owned());
        }
        if !draft.time_based {
            let stated = draft.io_size.or(draft.size).map(|extent| match extent {
                Extent::Percent(_) if draft.io_size.is_none() => region.size,
                extent => extent.of(region.size),
            });
            let bytes = stated.filter(|bytes| *bytes > 0).unwrap_or(region.size);
            draft.span.bytes = Some(bytes.saturating_mul(draft.loops.unwrap_or(1)));
        }
        Ok(())
    }

    fn replay(&mut self, draft: &Draft, setting: &Setting) -> Result<Replay, InputError> {
        let name = setting.value.as_deref().unwrap_or_default();
        let path = sections::locate(name, &setting.folder).map_err(|cause| setting.refuse(cause))?;
        let speed = draft.trace_speed_percent.unwrap_or(100) as f64 / 100.0;
        let speed = (!draft.ignores_trace_times).then_some(speed);
        let passes = if draft.time_based { u64::MAX } else { draft.loops.unwrap_or(1) };
        let mut survey = Survey::of(&path, Tenants::AsOne)?;
        survey.notes.iter().for_each(|note| self.workload.note(note.clone()));
        Ok(Replay { tenant: survey.tenants.remove(0).into(), trace: survey.trace.into(), speed, passes })
    }
}
