//! Tells the formats apart, and holds the lines of each to the limits.

use iofair_sched::Op;

use super::line::{Line, Request};
use super::{blkparse, csv, iolog, json};
use crate::input::{MAX_BLOCK_BYTES, MAX_FILE_BYTES};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// fio's iolog with `wait` lines.
    Iolog2,
    /// fio's iolog with a time on each line.
    Iolog3,
    Blkparse,
    Csv(csv::Columns),
    /// The lines of `iofair trace --json`.
    Json,
}

impl Format {
    /// The format of a trace that starts like this.
    pub fn detect(text: &str) -> Option<Self> {
        let line = text.lines().map(str::trim).find(|line| !is_blank(line))?;
        match line.split_whitespace().take(5).collect::<Vec<_>>()[..] {
            ["fio", "version", "2", "iolog"] => Some(Self::Iolog2),
            ["fio", "version", "3", "iolog"] => Some(Self::Iolog3),
            _ if json::starts_with(line) => Some(Self::Json),
            _ if blkparse::starts_with(line) => Some(Self::Blkparse),
            _ => csv::Columns::detect(line).map(Self::Csv),
        }
    }

    pub(super) fn parse(self, line: &str) -> Result<Line<'_>, String> {
        let parsed = match self {
            _ if is_blank(line) => Line::Other,
            Self::Blkparse => blkparse::parse(line)?,
            Self::Csv(columns) => columns.parse(line)?,
            Self::Json => json::parse(line)?,
            _ if line.starts_with("fio") && Self::detect(line) == Some(self) => Line::Other,
            Self::Iolog2 => iolog::parse_untimed(line)?,
            Self::Iolog3 => iolog::parse_timed(line)?,
        };
        if let Line::Request(Request { op, offset, len, .. }) = parsed {
            if offset.saturating_add(len) > MAX_FILE_BYTES {
                return Err("the request ends past the limit of 64 TiB".to_owned());
            }
            // blkparse shows requests before the kernel has split them.
            if len > MAX_BLOCK_BYTES && matches!(op, Op::Read | Op::Write) && self != Self::Blkparse {
                return Err(format!("the length {len} is past the limit of 32 MiB"));
            }
            if len == 0 && op != Op::Flush {
                return Ok(Line::Other);
            }
        }
        Ok(parsed)
    }
}

/// A comment, or a spreadsheet's hint or empty row.
fn is_blank(line: &str) -> bool {
    line.starts_with('#')
        || line.starts_with("sep=")
        || line.chars().all(|c| c == '"' || csv::SEPARATORS.contains(&c))
}

/// The end of a sentence about a file that starts with these bytes, and is no trace.
pub fn unknown_format(start: &[u8]) -> String {
    let way_out = match start {
        [0x1f, 0x8b, ..] => "this is gzip, so unpack it with gunzip",
        [0xfd, b'7', b'z', b'X', ..] => "this is xz, so unpack it with unxz",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "this is zstd, so unpack it with unzstd",
        [b'B', b'Z', b'h', ..] => "this is bzip2, so unpack it with bunzip2",
        [b'P', b'K', 3, 4, ..] => "this is a zip file or a spreadsheet, so unpack it or save it as CSV",
        [_, 0x74, 0x61, 0x65, ..] | [0x65, 0x61, 0x74, 0..=15, ..] => {
            "this is a binary blktrace, so make text of it with `blkparse -i DEVICE -o trace.txt`"
        }
        _ => "convert it to one of those, with nothing above its header or first request",
    };
    format!(
        "a trace (a fio iolog of version 2 or 3, blkparse's default text, `iofair trace --json`, or CSV in MSR \
         Cambridge's layout {} or Alibaba's {}); {way_out}",
        csv::MSR_HEADER,
        csv::ALIBABA_HEADER,
    )
}
