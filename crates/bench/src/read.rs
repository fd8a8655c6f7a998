//! Makes a workload of the file that a user gives.

use std::path::Path;
use std::sync::Arc;

use crate::fio::{self, Likeness, Variables};
use crate::input::{InputError, decode, read_start};
use crate::job::{Claims, Job, Pace, Region, Source, Span, Workload};
use crate::trace::{Format, Replay, Survey, Tenant, Tenants, unknown_format};

/// For a trace that comes without a job file. An iolog with no times is replayed one request at a time.
const TIMED_DEPTH: u32 = 32;

/// Reads a job file or a trace, whichever the file is.
pub fn read(path: &Path, variables: Variables) -> Result<Workload, InputError> {
    let start = read_start(path).map_err(|error| InputError::new(path.display(), error.to_string()))?;
    let text = decode(&start);
    if Format::detect(&text).is_some() {
        return read_trace(path);
    }
    let formats = format!("a fio job file (with sections such as [reader]) or {}", unknown_format(&start));
    match fio::likeness(&text) {
        Likeness::JobFile => fio::parse(path, &start, variables),
        Likeness::Sections => fio::parse(path, &start, variables).map_err(|error| {
            InputError::new(error.place, format!("{}. The file must be {formats}", error.cause))
        }),
        Likeness::Empty => Err(InputError::new(
            path.display(),
            format!("it is empty, with no jobs or requests; expected {formats}"),
        )),
        Likeness::Other { line } => {
            Err(InputError::new(format!("{}:{line}", path.display()), format!("expected {formats}")))
        }
    }
}

/// Each of its tenants becomes a job.
fn read_trace(path: &Path) -> Result<Workload, InputError> {
    let survey = Survey::of(path, Tenants::Apart)?;
    let trace = Arc::new(survey.trace);
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let job = |tenant: Tenant| {
        let name = if tenant.name.is_empty() { stem.to_string() } else { tenant.name.clone() };
        let replay = Replay { tenant: Arc::new(tenant), trace: trace.clone(), speed: Some(1.0), passes: 1 };
        Job {
            // A kernel thread's name, such as kworker/0:1, is no path in a tree of groups.
            group: if survey.format == Format::Json { name.clone() } else { name.replace('/', "-") },
            place: path.display().to_string(),
            name,
            claims: Claims::default(),
            processes: 1,
            depth: if survey.format == Format::Iolog2 { 1 } else { TIMED_DEPTH },
            source: Source::Trace(replay),
            region: Region { file: Some(String::new()), offset: 0, offset_increment: 0, size: trace.size },
            pace: Pace::default(),
            span: Span::default(),
        }
    };
    let jobs = survey.tenants.into_iter().map(job).collect();
    Ok(Workload { name: path.display().to_string(), jobs, notes: survey.notes, ..Workload::default() })
}
