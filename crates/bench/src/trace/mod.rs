//! Recorded traffic: fio's iologs, blkparse's text and the JSON lines of `iofair trace`.
//!
//! A trace is read once to check it and then again for each replay, a line at a time, so its length costs
//! no memory.

mod line;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use iofair_sched::Op;

pub use self::line::Format;
use self::line::{BLKPARSE_ACTIONS, Line, Recorded};
use crate::input::{InputError, MAX_FILE_BYTES, MAX_TIME};

const MAX_LINE_BYTES: u64 = 8192;
const MAX_FILES: usize = 4096;
/// Each process or group of a trace becomes a job. Any beyond these are replayed together.
const MAX_PROCESSES: usize = 63;
const FILE_ALIGNMENT: u64 = 1 << 20;

/// What a first reading of a trace found.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    pub format: Format,
    contents: Contents,
    /// The size of the parts of its files that it touches, laid end to end.
    pub span_bytes: u64,
    pub lost: u64,
}

/// The requests seen at one of [`BLKPARSE_ACTIONS`].
#[derive(Clone, Debug, Default, PartialEq)]
struct Contents {
    action: usize,
    files: BTreeMap<String, Stretch>,
    processes: Vec<String>,
    first_time: Duration,
    largest_read: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Stretch {
    start: u64,
    end: u64,
    /// Where `start` lies in the trace's span.
    position: u64,
}

/// A request to replay, with its offset in the trace's span.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub time: Duration,
    pub op: Op,
    pub offset: u64,
    pub len: u64,
}

impl Contents {
    fn add(&mut self, recorded: &Recorded) -> Result<(), String> {
        let time = recorded.time.unwrap_or_default();
        self.first_time = if self.files.is_empty() { time } else { time.min(self.first_time) };
        if recorded.op == Op::Read {
            self.largest_read = self.largest_read.max(recorded.len);
        }
        if !self.files.contains_key(&*recorded.file) {
            if self.files.len() == MAX_FILES {
                return Err(format!("the limit is {MAX_FILES} files in a trace"));
            }
            self.files.insert(recorded.file.to_string(), Stretch { start: u64::MAX, end: 0, position: 0 });
        }
        if let Some(stretch) = self.files.get_mut(&*recorded.file).filter(|_| recorded.len > 0) {
            stretch.start = stretch.start.min(recorded.offset / FILE_ALIGNMENT * FILE_ALIGNMENT);
            stretch.end = stretch.end.max(recorded.offset + recorded.len);
        }
        if self.process(&recorded.process) == self.processes.len() && self.processes.len() <= MAX_PROCESSES {
            let full = self.processes.len() == MAX_PROCESSES;
            self.processes.push(if full { "(others)" } else { &recorded.process }.to_owned());
        }
        Ok(())
    }

    fn process(&self, name: &str) -> usize {
        self.processes
            .iter()
            .position(|known| known == name)
            .unwrap_or(self.processes.len().min(MAX_PROCESSES))
    }
}

impl Trace {
    /// Reads a whole trace, so that a bad line is found before anything runs.
    pub fn survey(path: &Path) -> Result<Self, InputError> {
        let mut lines = Lines::open(path)?;
        let (mut format, mut lost) = (None, 0u64);
        let mut found: [Contents; BLKPARSE_ACTIONS.len()] = Default::default();
        while lines.advance()? {
            let line = lines.text();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            format = format.or_else(|| Format::detect(line));
            let unknown =
                "expected `fio version 2 iolog`, `fio version 3 iolog`, blkparse's text or JSON lines";
            let parsed = format.ok_or_else(|| unknown.to_owned()).and_then(|format| format.parse(line));
            match parsed.map_err(|cause| lines.refuse(cause))? {
                Line::Request(recorded) => {
                    found[recorded.action].action = recorded.action;
                    found[recorded.action].add(&recorded).map_err(|cause| lines.refuse(cause))?;
                }
                Line::Lost(requests) => lost = lost.saturating_add(requests),
                Line::Wait(_) | Line::Other => {}
            }
        }
        let contents = found.into_iter().find(|contents| !contents.files.is_empty());
        let Some((format, mut contents)) = format.zip(contents) else {
            return Err(InputError::new(path.display(), "the trace has no requests"));
        };
        let mut span_bytes = 0;
        for stretch in contents.files.values_mut() {
            stretch.position = span_bytes;
            span_bytes += stretch.end.saturating_sub(stretch.start).next_multiple_of(FILE_ALIGNMENT);
        }
        Ok(Self { format, contents, span_bytes: span_bytes.clamp(FILE_ALIGNMENT, MAX_FILE_BYTES), lost })
    }

    pub fn processes(&self) -> &[String] {
        &self.contents.processes
    }

    pub fn largest_read(&self) -> u64 {
        self.contents.largest_read
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Replay {
    pub path: PathBuf,
    pub trace: Arc<Trace>,
    /// The index of the only process to replay.
    pub process: Option<usize>,
    /// 2 is twice as fast as recorded. `None` pays no heed to the recorded times.
    pub speed: Option<f64>,
    /// How many times to play it.
    pub passes: u64,
}

/// Hands out a trace's requests in order.
pub struct Player<'a> {
    replay: &'a Replay,
    lines: Lines,
    waited: Duration,
}

impl<'a> Player<'a> {
    pub fn open(replay: &'a Replay) -> Result<Self, InputError> {
        Ok(Self { replay, lines: Lines::open(&replay.path)?, waited: Duration::ZERO })
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>, InputError> {
        let Trace { format, contents, .. } = &*self.replay.trace;
        while self.lines.advance()? {
            match format.parse(self.lines.text()).map_err(|cause| self.lines.refuse(cause))? {
                Line::Wait(time) => self.waited = (self.waited + time).min(MAX_TIME),
                Line::Request(Recorded { time, file, process, action, op, offset, len })
                    if action == contents.action
                        && self.replay.process.is_none_or(|wanted| wanted == contents.process(&process)) =>
                {
                    let stretch = contents
                        .files
                        .get(&*file)
                        .ok_or_else(|| self.lines.refuse("the trace has changed"))?;
                    let time = time.map_or(self.waited, |time| time.saturating_sub(contents.first_time));
                    let offset = stretch.position + offset.saturating_sub(stretch.start);
                    return Ok(Some(Entry { time, op, offset, len }));
                }
                Line::Request(_) | Line::Lost(_) | Line::Other => {}
            }
        }
        Ok(None)
    }
}

struct Lines {
    path: PathBuf,
    reader: BufReader<File>,
    bytes: Vec<u8>,
    line: String,
    number: u64,
}

impl Lines {
    fn open(path: &Path) -> Result<Self, InputError> {
        let refuse = |cause: String| InputError::new(path.display(), cause);
        let metadata = path.metadata().map_err(|error| refuse(error.to_string()))?;
        if !metadata.is_file() {
            return Err(refuse("a trace is read more than once, so save it to a regular file".to_owned()));
        }
        if metadata.len() == 0 {
            return Err(refuse("the trace is empty".to_owned()));
        }
        let reader = BufReader::new(File::open(path).map_err(|error| refuse(error.to_string()))?);
        Ok(Self { path: path.to_owned(), reader, bytes: Vec::new(), line: String::new(), number: 0 })
    }

    fn advance(&mut self) -> Result<bool, InputError> {
        self.bytes.clear();
        self.number += 1;
        let read = (&mut self.reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.bytes);
        let read = read.map_err(|error| self.refuse(error.to_string()))?;
        if self.bytes.contains(&0) {
            return Err(
                self.refuse("this is not UTF-8 text; convert UTF-16, or give a binary blktrace to blkparse")
            );
        }
        if self.bytes.trim_ascii().contains(&b'\r') {
            return Err(self.refuse("lines end in a carriage return alone; convert them with tr '\\r' '\\n'"));
        }
        if read as u64 == MAX_LINE_BYTES {
            return Err(self.refuse(format!("the line is past the limit of {MAX_LINE_BYTES} bytes")));
        }
        self.line.clear();
        self.line.push_str(String::from_utf8_lossy(&self.bytes).trim_start_matches('\u{feff}').trim());
        Ok(read > 0)
    }

    fn text(&self) -> &str {
        &self.line
    }

    fn refuse(&self, cause: impl Into<String>) -> InputError {
        InputError::new(format!("{}:{}", self.path.display(), self.number), cause)
    }
}
