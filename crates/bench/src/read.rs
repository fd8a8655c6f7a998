//! Makes a workload of the file that a user gives.

use std::path::Path;
use std::sync::Arc;

use crate::fio::{self, Variables};
use crate::input::{InputError, decode, read_start};
use crate::job::{Claims, Job, Pace, Region, Source, Span, Workload};
use crate::trace::{Format, Replay, Trace};

/// For a trace that comes without a job file. An iolog with no times is replayed one request at a time.
const TIMED_DEPTH: u32 = 32;

/// Reads a job file or a trace, whichever the file is.
pub fn read(path: &Path, variables: Variables) -> Result<Workload, InputError> {
    let bytes = read_start(path).map_err(|error| InputError::new(path.display(), error.to_string()))?;
    let text = decode(&bytes);
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    match first.and_then(Format::detect) {
        Some(_) => of_trace(path),
        None => fio::parse(path, &bytes, variables),
    }
}

/// The workload of a trace that is given in place of a job file.
fn of_trace(path: &Path) -> Result<Workload, InputError> {
    let trace = Arc::new(Trace::survey(path)?);
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let job = |(index, process): (usize, &String)| {
        let name = if process.is_empty() { stem.to_string() } else { process.clone() };
        let replay = Replay {
            path: path.to_owned(),
            trace: trace.clone(),
            process: Some(index),
            speed: Some(1.0),
            passes: 1,
        };
        Job {
            // A kernel thread's name, such as kworker/0:1, is no path in a tree of groups.
            group: if trace.format == Format::Iofair { name.clone() } else { name.replace('/', "-") },
            place: path.display().to_string(),
            name,
            claims: Claims::default(),
            processes: 1,
            depth: if trace.format == Format::Iolog2 { 1 } else { TIMED_DEPTH },
            source: Source::Trace(replay),
            region: Region {
                file: Some(String::new()),
                offset: 0,
                offset_increment: 0,
                size: trace.span_bytes,
            },
            pace: Pace::default(),
            span: Span::default(),
        }
    };
    let jobs = trace.processes().iter().enumerate().map(job).collect();
    let lost =
        (trace.lost > 0).then(|| format!("{} requests were lost while the trace was recorded", trace.lost));
    Ok(Workload {
        name: path.display().to_string(),
        jobs,
        notes: lost.into_iter().collect(),
        ..Workload::default()
    })
}
