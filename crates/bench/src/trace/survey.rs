//! The first reading of a trace: it finds a bad line before anything runs, and what a replay must know.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use iofair_sched::Op;
use serde::{Deserialize, Serialize};

use super::blkparse::Capture;
use super::format::{Format, unknown_format};
use super::line::{Event, Line, Request};
use super::lines::{Bookmark, Lines};
use crate::input::{InputError, MAX_BLOCK_BYTES, MAX_FILE_BYTES, MAX_TIME, decode, read_start};

const MAX_FILES: usize = 4096;
const FILE_ALIGNMENT: u64 = 1 << 20;
/// Tenants beyond these are replayed together. The public traces have up to a thousand disks.
const MAX_TENANTS: usize = 63;
const MAX_CSV_TENANTS: usize = 1023;
const OTHER_TENANTS: &str = "(others)";
/// So many of each tenant's requests are found without a search, which would cost a quiet one the whole file.
const BOOKMARKS: usize = 2048;

/// What every replay of a trace shares.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    #[serde(with = "iofair_link::path")]
    pub path: PathBuf,
    pub format: Format,
    /// Of the parts of its files that it touches, laid end to end.
    pub size: u64,
    pub(super) start: Duration,
    pub(super) files: BTreeMap<String, FilePart>,
    /// For each device of blkparse's, the event that stands for its requests.
    events: BTreeMap<String, Event>,
    /// Each one's index. Those that are not here have the next.
    tenants: BTreeMap<String, usize>,
}

impl Trace {
    pub(super) fn replays(&self, request: &Request) -> bool {
        request.event == self.events.get(&*request.file).copied()
    }

    pub(super) fn tenant_of(&self, request: &Request) -> usize {
        self.tenants.get(&*request.tenant).copied().unwrap_or(self.tenants.len())
    }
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
    /// `None` if it stands for all of them.
    pub(super) index: Option<usize>,
    /// Empty if the format names none.
    pub name: String,
    pub largest_read: u64,
    pub(super) requests: u64,
    /// Of its first requests.
    pub(super) bookmarks: Vec<Bookmark>,
}

pub struct Survey {
    pub trace: Trace,
    /// In the order in which they first appear.
    pub tenants: Vec<Tenant>,
    pub notes: Vec<String>,
    /// The time of the last request, once one with a time has been seen.
    end: Option<Duration>,
    lost: u64,
    has_zeroing: bool,
}

impl Survey {
    pub fn of(path: &Path) -> Result<Self, InputError> {
        let refuse = |cause: String| InputError::new(path.display(), cause);
        let lines = Lines::open(path)?;
        let start = read_start(path).map_err(|error| refuse(error.to_string()))?;
        let format = Format::detect(&decode(&start));
        let format = format.ok_or_else(|| refuse(format!("this is not {}", unknown_format(&start))))?;
        let (size, start, files, mut events, tenants) = Default::default();
        let mut notes = Vec::new();
        if format == Format::Blkparse {
            events = choose_events(Lines::open(path)?, &mut notes)?;
        }
        let trace = Trace { path: path.to_owned(), format, size, start, files, events, tenants };
        let mut survey = Self { trace, tenants: Vec::new(), notes, end: None, lost: 0, has_zeroing: false };
        for_each_line(lines, format, |line, bookmark| survey.add(line, bookmark))?;
        if survey.tenants.is_empty() {
            let needed =
                "; blkparse's text must have Q, I, D or C events with sizes, so run blktrace without -a";
            return Err(refuse(format!(
                "the trace has no requests{}",
                if format == Format::Blkparse { needed } else { "" }
            )));
        }
        survey.lay_out_files();
        survey.add_notes();
        Ok(survey)
    }

    /// All the tenants as one.
    pub fn everybody(&self) -> Tenant {
        Tenant {
            largest_read: self.tenants.iter().map(|tenant| tenant.largest_read).max().unwrap_or(0),
            requests: self.tenants.iter().map(|tenant| tenant.requests).sum(),
            ..Tenant::default()
        }
    }

    fn add(&mut self, line: Line, bookmark: Bookmark) -> Result<(), String> {
        match line {
            Line::Request(request) if self.trace.replays(&request) => {
                request.time.map(|time| self.add_time(time)).transpose()?;
                self.add_to_file(&request)?;
                self.add_to_tenant(&request, bookmark);
                self.has_zeroing |= request.op == Op::Zero && request.len > MAX_BLOCK_BYTES;
            }
            Line::Wait(time) if time > MAX_TIME => {
                return Err("the wait is past the limit of a year".to_owned());
            }
            Line::Lost(requests) => self.lost = self.lost.saturating_add(requests),
            _ => {}
        }
        Ok(())
    }

    fn add_time(&mut self, time: Duration) -> Result<(), String> {
        let (start, end) = self.end.map_or((time, time), |end| (self.trace.start.min(time), end.max(time)));
        if end - start > MAX_TIME {
            return Err("the time is past the limit of a year from another request's".to_owned());
        }
        (self.trace.start, self.end) = (start, Some(end));
        Ok(())
    }

    fn add_to_file(&mut self, request: &Request) -> Result<(), String> {
        let files = &mut self.trace.files;
        let part = files.entry(request.file.to_string()).or_insert(FilePart {
            start: u64::MAX,
            end: 0,
            position: 0,
        });
        if request.len > 0 {
            part.start = part.start.min(request.offset / FILE_ALIGNMENT * FILE_ALIGNMENT);
            part.end = part.end.max(request.offset + request.len);
        }
        check_files(files.len())
    }

    fn add_to_tenant(&mut self, request: &Request, bookmark: Bookmark) {
        let index = self.trace.tenant_of(request);
        if index == self.tenants.len() {
            let most =
                if matches!(self.trace.format, Format::Csv(_)) { MAX_CSV_TENANTS } else { MAX_TENANTS };
            let name = if index < most { &request.tenant } else { OTHER_TENANTS }.to_owned();
            self.trace.tenants.extend((index < most).then(|| (name.clone(), index)));
            self.tenants.push(Tenant { index: Some(index), name, ..Tenant::default() });
        }
        let tenant = &mut self.tenants[index];
        tenant.requests += 1;
        tenant.bookmarks.extend((tenant.bookmarks.len() < BOOKMARKS).then_some(bookmark));
        if request.op == Op::Read {
            tenant.largest_read = tenant.largest_read.max(request.len.min(MAX_BLOCK_BYTES));
        }
    }

    fn lay_out_files(&mut self) {
        let mut size = 0;
        for part in self.trace.files.values_mut() {
            part.position = size;
            size += part.end.saturating_sub(part.start).next_multiple_of(FILE_ALIGNMENT);
        }
        self.trace.size = size.clamp(FILE_ALIGNMENT, MAX_FILE_BYTES);
    }

    fn add_notes(&mut self) {
        if self.lost > 0 {
            self.notes.push(format!("{} requests were lost while the trace was recorded", self.lost));
        }
        if self.has_zeroing && self.trace.format == Format::Blkparse {
            self.notes.push(
                "Writes of over 32 MiB are replayed as zeroing, which blkparse shows as writes".to_owned(),
            );
        }
    }

    /// Says so if some tenants are replayed as one.
    pub fn note_on_others(&self) -> Option<String> {
        let named = self.trace.tenants.len();
        (self.tenants.len() > named).then(|| {
            format!("After the trace's first {named} tenants, the rest form the job {OTHER_TENANTS}")
        })
    }
}

fn choose_events(lines: Lines, notes: &mut Vec<String>) -> Result<BTreeMap<String, Event>, InputError> {
    let mut capture = Capture::default();
    for_each_line(lines, Format::Blkparse, |line, _| {
        capture.add(&line);
        check_files(capture.size())
    })?;
    Ok(capture.choose(notes))
}

fn for_each_line(
    mut lines: Lines,
    format: Format,
    mut visit: impl FnMut(Line, Bookmark) -> Result<(), String>,
) -> Result<(), InputError> {
    while lines.advance()? {
        let visited = format.parse(lines.text()).and_then(|line| visit(line, lines.bookmark()));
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
