//! The first reading of a trace: it finds a bad line before anything runs, and what a replay must know.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use iofair_sched::Op;
use serde::{Deserialize, Serialize};

use super::blkparse::Capture;
use super::format::{Format, unknown_format};
use super::line::{Event, Line, Request};
use super::lines::Lines;
use super::spool::{Recorded, Spool, SpoolWriter};
use crate::input::{InputError, MAX_BLOCK_BYTES, MAX_FILE_BYTES, MAX_TIME, decode, read_start};

const MAX_FILES: usize = 4096;
const FILE_ALIGNMENT: u64 = 1 << 20;
/// Tenants beyond these are replayed together. The public traces have up to a thousand disks.
const MAX_TENANTS: usize = 63;
const MAX_CSV_TENANTS: usize = 1023;
const OTHER_TENANTS: &str = "(others)";

/// What every replay of a trace shares.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    /// Of the parts of its files that it touches, laid end to end.
    pub size: u64,
    pub(super) start: Duration,
    pub(super) files: Vec<FilePart>,
    pub(super) spool: Spool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct FilePart {
    pub start: u64,
    end: u64,
    /// Where `start` lies once the parts are laid end to end.
    pub position: u64,
}

/// The requests of one process, group or disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    /// Empty if the format names none.
    pub name: String,
    pub largest_read: u64,
    pub(super) requests: usize,
    /// Where the spool has them.
    pub(super) chunks: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tenants {
    Apart,
    AsOne,
}

pub struct Survey {
    pub format: Format,
    pub trace: Trace,
    /// In the order in which they first appear. There is one at least.
    pub tenants: Vec<Tenant>,
    pub notes: Vec<String>,
}

impl Survey {
    pub fn of(path: &Path, tenants: Tenants) -> Result<Self, InputError> {
        let refuse = |cause: String| InputError::new(path.display(), cause);
        let lines = Lines::open(path)?;
        let start = read_start(path).map_err(|error| refuse(error.to_string()))?;
        let format = Format::detect(&decode(&start));
        let format = format.ok_or_else(|| refuse(format!("this is not {}", unknown_format(&start))))?;
        let most_named = match format {
            _ if tenants == Tenants::AsOne => 0,
            Format::Csv(_) => MAX_CSV_TENANTS,
            _ => MAX_TENANTS,
        };
        let mut found = Findings { most_named, ..Findings::default() };
        let mut notes = Vec::new();
        if format == Format::Blkparse {
            found.events = choose_events(Lines::open(path)?, &mut notes)?;
        }
        let mut spool = SpoolWriter::new().map_err(|error| refuse(cannot_spool(error)))?;
        for_each_line(lines, format, |line| found.add(line, &mut spool))?;
        if found.tenants.is_empty() {
            let needed =
                "; blkparse's text must have Q, I, D or C events with sizes, so run blktrace without -a";
            return Err(refuse(format!(
                "the trace has no requests{}",
                if format == Format::Blkparse { needed } else { "" }
            )));
        }
        notes.extend(found.notes(format));
        let (spool, chunks) = spool.finish().map_err(|error| refuse(cannot_spool(error)))?;
        found.tenants.iter_mut().zip(chunks).for_each(|(tenant, chunks)| tenant.chunks = chunks);
        let (size, start) = (found.lay_out_files(), found.times.unwrap_or_default().0);
        Ok(Self {
            format,
            trace: Trace { size, start, files: found.files, spool },
            tenants: found.tenants,
            notes,
        })
    }
}

fn cannot_spool(error: std::io::Error) -> String {
    format!(
        "cannot sort its requests in a temporary file: {error}; set TMPDIR to a folder with room, or shorten the trace"
    )
}

/// What the lines so far have shown.
#[derive(Default)]
struct Findings {
    /// For each device of blkparse's, the event that stands for its requests.
    events: BTreeMap<String, Event>,
    files: Vec<FilePart>,
    file_numbers: BTreeMap<String, usize>,
    tenants: Vec<Tenant>,
    /// Those that are not here have the next number.
    tenant_numbers: BTreeMap<String, usize>,
    most_named: usize,
    /// The first and the last.
    times: Option<(Duration, Duration)>,
    /// The sum of an iolog's `wait` lines.
    waited: Duration,
    lost: u64,
    has_zeroing: bool,
}

impl Findings {
    fn add(&mut self, line: Line, spool: &mut SpoolWriter) -> Result<(), String> {
        match line {
            Line::Request(request) if request.event == self.events.get(&*request.file).copied() => {
                let Request { time, op, offset, len, flushes_first, .. } = request;
                time.map(|time| self.add_time(time)).transpose()?;
                let (time, file) = (time.unwrap_or(self.waited), self.add_to_file(&request)?);
                let recorded = Recorded { time, file, op, flushes_first, offset, len };
                spool.add(self.add_to_tenant(&request), recorded).map_err(cannot_spool)?;
                self.has_zeroing |= op == Op::Zero && len > MAX_BLOCK_BYTES;
            }
            Line::Wait(time) if time > MAX_TIME => {
                return Err("the wait is past the limit of a year".to_owned());
            }
            Line::Wait(time) => self.waited = (self.waited + time).min(MAX_TIME),
            Line::Lost(requests) => self.lost = self.lost.saturating_add(requests),
            _ => {}
        }
        Ok(())
    }

    fn add_time(&mut self, time: Duration) -> Result<(), String> {
        let (start, end) = self.times.map_or((time, time), |(start, end)| (start.min(time), end.max(time)));
        if end - start > MAX_TIME {
            return Err("the time is past the limit of a year from another request's".to_owned());
        }
        self.times = Some((start, end));
        Ok(())
    }

    /// Returns the file's number.
    fn add_to_file(&mut self, request: &Request) -> Result<u16, String> {
        let number = self.file_numbers.get(&*request.file).copied().unwrap_or(self.files.len());
        if number == self.files.len() {
            check_files(number + 1)?;
            self.file_numbers.insert(request.file.to_string(), number);
            self.files.push(FilePart { start: u64::MAX, end: 0, position: 0 });
        }
        let part = &mut self.files[number];
        if request.len > 0 {
            part.start = part.start.min(request.offset / FILE_ALIGNMENT * FILE_ALIGNMENT);
            part.end = part.end.max(request.offset + request.len);
        }
        Ok(number as u16)
    }

    /// Returns the tenant's number.
    fn add_to_tenant(&mut self, request: &Request) -> usize {
        let number = self.tenant_numbers.get(&*request.tenant).copied().unwrap_or(self.tenant_numbers.len());
        if number == self.tenants.len() {
            let is_named = number < self.most_named;
            let name = if is_named { &request.tenant } else { OTHER_TENANTS }.to_owned();
            self.tenant_numbers.extend(is_named.then(|| (name.clone(), number)));
            self.tenants.push(Tenant { name, ..Tenant::default() });
        }
        let tenant = &mut self.tenants[number];
        tenant.requests += 1;
        if request.op == Op::Read {
            tenant.largest_read = tenant.largest_read.max(request.len.min(MAX_BLOCK_BYTES));
        }
        number
    }

    /// Returns their size together.
    fn lay_out_files(&mut self) -> u64 {
        let mut size = 0;
        for &number in self.file_numbers.values() {
            let part = &mut self.files[number];
            part.position = size;
            size += part.end.saturating_sub(part.start).next_multiple_of(FILE_ALIGNMENT);
        }
        size.clamp(FILE_ALIGNMENT, MAX_FILE_BYTES)
    }

    fn notes(&self, format: Format) -> impl Iterator<Item = String> {
        let named = self.tenant_numbers.len();
        let notes = [
            (self.lost > 0).then(|| format!("{} requests were lost while the trace was recorded", self.lost)),
            (self.has_zeroing && format == Format::Blkparse).then(|| {
                "Writes of over 32 MiB are replayed as zeroing, which blkparse shows as writes".to_owned()
            }),
            (named > 0 && self.tenants.len() > named).then(|| {
                format!("After the trace's first {named} tenants, the rest form the job {OTHER_TENANTS}")
            }),
        ];
        notes.into_iter().flatten()
    }
}

fn choose_events(lines: Lines, notes: &mut Vec<String>) -> Result<BTreeMap<String, Event>, InputError> {
    let mut capture = Capture::default();
    for_each_line(lines, Format::Blkparse, |line| {
        capture.add(&line);
        check_files(capture.size())
    })?;
    Ok(capture.choose(notes))
}

fn for_each_line(
    mut lines: Lines,
    format: Format,
    mut visit: impl FnMut(Line) -> Result<(), String>,
) -> Result<(), InputError> {
    while lines.advance()? {
        let visited = format.parse(lines.text()).and_then(&mut visit);
        visited.map_err(|cause| lines.refuse(cause))?;
    }
    Ok(())
}

fn check_files(count: usize) -> Result<(), String> {
    if count > MAX_FILES {
        Err(format!("the limit is {MAX_FILES} files or disks in a trace"))
    } else {
        Ok(())
    }
}
