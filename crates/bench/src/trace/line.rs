//! One line of a trace, in each of the formats.

use std::borrow::Cow;
use std::time::Duration;

use iofair_sched::Op;
use serde::Deserialize;

use crate::input::{MAX_BLOCK_BYTES, MAX_FILE_BYTES, MAX_TIME, excerpt};

const SECTOR_BYTES: u64 = 512;
/// Version 2 adds lines for the scheduler's decisions.
const IOFAIR_VERSION: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// fio's iolog with `wait` lines.
    Iolog2,
    /// fio's iolog with a time on each line.
    Iolog3,
    /// blkparse's default output.
    Blkparse,
    /// The JSON lines of `iofair trace`.
    Iofair,
}

/// The points in a request's life that blkparse may show, the closest to the application first.
pub const BLKPARSE_ACTIONS: [&str; 3] = ["Q", "I", "D"];

pub enum Line<'a> {
    Other,
    Wait(Duration),
    /// This many requests are missing here.
    Lost(u64),
    Request(Recorded<'a>),
}

pub struct Recorded<'a> {
    pub time: Option<Duration>,
    pub file: Cow<'a, str>,
    pub process: Cow<'a, str>,
    /// An index into [`BLKPARSE_ACTIONS`]; 0 in an iolog.
    pub action: usize,
    pub op: Op,
    pub offset: u64,
    pub len: u64,
}

impl Format {
    /// The format of a trace whose first line is this.
    pub fn detect(line: &str) -> Option<Self> {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["fio", "version", "2", "iolog"] => Some(Self::Iolog2),
            ["fio", "version", "3", "iolog"] => Some(Self::Iolog3),
            ["Input", "file", .., "added"] => Some(Self::Blkparse),
            [first, ..] if first.starts_with('{') => Some(Self::Iofair),
            [first, _, _, ..] if is_device(first) => Some(Self::Blkparse),
            _ => None,
        }
    }

    pub fn parse(self, line: &str) -> Result<Line<'_>, String> {
        let parsed = match self {
            _ if line.is_empty() || line.starts_with('#') => Line::Other,
            Self::Blkparse => blkparse(line)?,
            Self::Iofair => iofair(line)?,
            _ if line.starts_with("fio") && Self::detect(line) == Some(self) => Line::Other,
            Self::Iolog2 => iolog(None, line)?,
            Self::Iolog3 => {
                let (time, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
                iolog(Some(microseconds(time)?), rest.trim_start())?
            }
        };
        if let Line::Request(Recorded { op, offset, len, .. }) = parsed {
            if offset.saturating_add(len) > MAX_FILE_BYTES {
                return Err("the request ends past the limit of 64 TiB".to_owned());
            }
            if len > MAX_BLOCK_BYTES && matches!(op, Op::Read | Op::Write) {
                return Err(format!("the length {len} is past the limit of 32 MiB"));
            }
            if len == 0 && op != Op::Flush {
                return Ok(Line::Other);
            }
        }
        Ok(parsed)
    }
}

fn number(what: &str, text: Option<&str>) -> Result<u64, String> {
    let text = text.ok_or_else(|| format!("the {what} is missing"))?;
    text.parse().map_err(|_| format!("the {what} {:?} is not a whole number", excerpt(text)))
}

fn microseconds(text: &str) -> Result<Duration, String> {
    let time = Duration::from_micros(number("time", Some(text))?);
    if time > MAX_TIME { Err(format!("the time {text} is past the limit of a year")) } else { Ok(time) }
}

/// Splits off the last word, since a file's name may have spaces in it.
fn last_word(text: &str) -> (&str, &str) {
    text.rsplit_once(char::is_whitespace).map_or(("", text), |(rest, word)| (rest.trim_end(), word))
}

/// `FILE ACTION` or `FILE ACTION OFFSET LENGTH`.
fn iolog(time: Option<Duration>, line: &str) -> Result<Line<'_>, String> {
    let (rest, len) = last_word(line);
    if !rest.is_empty() && matches!(len, "add" | "open" | "close" | "unlink") {
        return Ok(Line::Other);
    }
    let (rest, offset) = last_word(rest);
    let (file, action) = last_word(rest);
    let op = match action {
        "read" => Op::Read,
        "write" => Op::Write,
        "trim" => Op::Trim,
        "sync" | "datasync" | "sync_file_range" => Op::Flush,
        "wait" if time.is_none() => return microseconds(offset).map(Line::Wait),
        _ if file.is_empty() => return Err("expected a file, an action, an offset and a length".to_owned()),
        _ => {
            return Err(format!(
                "the action {:?} is not read, write, trim, sync or datasync",
                excerpt(action)
            ));
        }
    };
    let (offset, len) = if op == Op::Flush {
        (0, 0)
    } else {
        (number("offset", Some(offset))?, number("length", Some(len))?)
    };
    Ok(Line::Request(Recorded { time, file: file.into(), process: "".into(), action: 0, op, offset, len }))
}

fn is_device(word: &str) -> bool {
    word.split_once(',')
        .is_some_and(|(major, minor)| major.parse::<u32>().is_ok() && minor.parse::<u32>().is_ok())
}

/// Whether a line is one of those that blkparse prints around the events.
fn is_summary(line: &str) -> bool {
    const STARTS: [&str; 13] = [
        "CPU",
        "Total",
        "Read",
        "Write",
        "PC ",
        "IO unplugs",
        "Throughput",
        "Events",
        "Skips",
        "Input file",
        "Allocation",
        "Dispatch",
        "Completion",
    ];
    STARTS.iter().any(|start| line.starts_with(start)) || line.ends_with(')')
}

/// `DEVICE CPU SEQUENCE SECONDS PID ACTION FLAGS SECTOR + SECTORS [PROCESS]`.
fn blkparse(line: &str) -> Result<Line<'_>, String> {
    const EXPECTED: &str = "expected blkparse's default form, as in `8,0 1 7 0.0012 697 Q R 2048 + 8 [cat]`";
    let (fields, process) = line.split_once('[').unwrap_or((line, ""));
    let mut words = fields.split_whitespace();
    let Some(file) = words.next().filter(|word| is_device(word)) else {
        return if is_summary(line) { Ok(Line::Other) } else { Err(EXPECTED.to_owned()) };
    };
    let (Some(time), Some(action), Some(flags)) = (words.nth(2), words.nth(1), words.next()) else {
        return Err(EXPECTED.to_owned());
    };
    let time =
        Some(seconds(time.parse().map_err(|_| format!("the time {:?} is not a number", excerpt(time)))?)?);
    let Some(action) = BLKPARSE_ACTIONS.iter().position(|known| *known == action) else {
        return Ok(Line::Other);
    };

    let (offset, len) = match (words.next(), words.next(), words.next()) {
        (sector, Some("+"), count) => (number("sector", sector)?, number("sector count", count)?),
        // A bare flush, or a command passed through to the drive.
        (_, None, _) if !process.is_empty() => (0, 0),
        (_, Some(word), _) if word.starts_with('(') => (0, 0),
        _ => return Err(EXPECTED.to_owned()),
    };
    let op = match flags {
        _ if len == 0 && flags.starts_with('F') => Op::Flush,
        _ if flags.contains('D') => Op::Trim,
        _ if flags.contains('W') => Op::Write,
        _ if flags.contains('R') => Op::Read,
        _ if flags.contains('N') => return Ok(Line::Other),
        _ => return Err(format!("the flags {:?} have none of R, W, D, F and N", excerpt(flags))),
    };
    let (offset, len) = (offset.saturating_mul(SECTOR_BYTES), len.saturating_mul(SECTOR_BYTES));
    let process = process.strip_suffix(']').unwrap_or(process);
    Ok(Line::Request(Recorded { time, file: file.into(), process: process.into(), action, op, offset, len }))
}

fn iofair(line: &str) -> Result<Line<'_>, String> {
    #[derive(Deserialize)]
    struct Fields {
        iofair_trace: Option<u64>,
        lost: Option<u64>,
        decision: Option<String>,
        lost_decisions: Option<u64>,
        time_seconds: Option<f64>,
        group: Option<String>,
        volume: Option<String>,
        op: Option<String>,
        offset_bytes: Option<u64>,
        size_bytes: Option<u64>,
    }
    let fields: Fields = serde_json::from_str(line).map_err(|error| {
        let cause = error.to_string().replace(" at line 1 ", " at ");
        format!("expected a line of `iofair trace --json`: {}", excerpt(&cause))
    })?;
    match (fields.iofair_trace, fields.lost) {
        (Some(1..=IOFAIR_VERSION), _) => return Ok(Line::Other),
        (Some(version), _) => {
            return Err(format!(
                "the trace has version {version}, not 1 or {IOFAIR_VERSION}; upgrade iofair"
            ));
        }
        (None, Some(lost)) => return Ok(Line::Lost(lost)),
        (None, None) if fields.decision.is_some() || fields.lost_decisions.is_some() => {
            return Ok(Line::Other);
        }
        (None, None) => {}
    }
    let missing = |field: &str| format!("{field} is missing");
    let op = match fields.op.ok_or_else(|| missing("op"))?.as_str() {
        "read" => Op::Read,
        "write" => Op::Write,
        "flush" => Op::Flush,
        "trim" => Op::Trim,
        "zero" => Op::Zero,
        other => return Err(format!("the op {:?} is not read, write, flush, trim or zero", excerpt(other))),
    };
    let bytes =
        |value: Option<u64>, field| if op == Op::Flush { Ok(0) } else { value.ok_or_else(|| missing(field)) };
    Ok(Line::Request(Recorded {
        time: Some(seconds(fields.time_seconds.ok_or_else(|| missing("time_seconds"))?)?),
        file: fields.volume.unwrap_or_default().into(),
        process: fields.group.unwrap_or_default().into(),
        action: 0,
        op,
        offset: bytes(fields.offset_bytes, "offset_bytes")?,
        len: bytes(fields.size_bytes, "size_bytes")?,
    }))
}

fn seconds(value: f64) -> Result<Duration, String> {
    let time = Duration::try_from_secs_f64(value).ok().filter(|time| *time <= MAX_TIME);
    time.ok_or_else(|| format!("the time {value} is not from 0 seconds to a year"))
}
