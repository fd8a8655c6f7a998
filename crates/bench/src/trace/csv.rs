//! The rows of the public block traces of MSR Cambridge and of Alibaba. Offsets and sizes are bytes in both.

use std::time::Duration;

use iofair_sched::Op;

use super::line::{Line, Request, number};
use crate::input::excerpt;

/// Its times are Windows file times, in ticks of 100 ns.
pub const MSR_HEADER: &str = "Timestamp,Hostname,DiskNumber,Type,Offset,Size,ResponseTime";
/// Its times are microseconds.
pub const ALIBABA_HEADER: &str = "device_id,opcode,offset,length,timestamp";
/// No field of these layouts holds one, so quotes can hide none.
pub const SEPARATORS: [char; 3] = [',', ';', '\t'];

/// Where each field stands in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Columns {
    separator: char,
    count: usize,
    time: usize,
    ticks_per_second: u32,
    host: Option<usize>,
    disk: usize,
    op: usize,
    offset: usize,
    len: usize,
}

impl Columns {
    /// From a header, whose names may come in any order, or from a row in the published order.
    pub fn detect(line: &str) -> Option<Self> {
        let separator = line.chars().find(|c| SEPARATORS.contains(c))?;
        let row = fields(line, separator);
        let is_among =
            |word: &str, words: [&str; 2]| words.iter().any(|known| word.eq_ignore_ascii_case(known));
        let header = match row[..] {
            [_, _, _, op, _, _, _] if is_among(op, ["Read", "Write"]) => fields(MSR_HEADER, ','),
            [_, op, _, _, _] if is_among(op, ["R", "W"]) => fields(ALIBABA_HEADER, ','),
            _ => row,
        };
        Self::of_header(&header, separator)
    }

    fn of_header(header: &[&str], separator: char) -> Option<Self> {
        let names: Vec<String> =
            header.iter().map(|name| name.to_lowercase().replace([' ', '_', '-'], "")).collect();
        let find = |wanted: &str| names.iter().position(|name| name == wanted);
        let (host, ticks_per_second, [disk, op, len]) = match find("hostname") {
            Some(host) => (Some(host), 10_000_000, ["disknumber", "type", "size"].map(find)),
            None => (None, 1_000_000, ["deviceid", "opcode", "length"].map(find)),
        };
        let (time, offset) = (find("timestamp")?, find("offset")?);
        let count = header.len();
        Some(Self { separator, count, time, ticks_per_second, host, disk: disk?, op: op?, offset, len: len? })
    }

    pub fn parse(self, line: &str) -> Result<Line<'_>, String> {
        let row = fields(line, self.separator);
        if row.len() > self.count {
            return Err(format!(
                "the row has {} fields, not {}; write numbers in plain digits",
                row.len(),
                self.count
            ));
        }
        let field = |column: usize| row.get(column).copied();
        let op = match field(self.op).unwrap_or_default().to_lowercase().as_str() {
            "r" | "read" => Op::Read,
            "w" | "write" => Op::Write,
            // Files that were joined repeat their header.
            _ if Self::of_header(&row, self.separator) == Some(self) => return Ok(Line::Other),
            other => {
                let (column, other) = (self.op + 1, excerpt(other));
                return Err(format!("column {column} is {other:?}, not Read, Write, R or W"));
            }
        };
        let time = Duration::from_secs(number("timestamp", field(self.time))?) / self.ticks_per_second;
        let disk = number("disk's number", field(self.disk))?;
        let disk = match self.host {
            Some(host) => format!("{}_{disk}", field(host).unwrap_or_default()),
            None => format!("disk{disk}"),
        };
        let (offset, len) = (number("offset", field(self.offset))?, number("size", field(self.len))?);
        let request = Request::new(Some(time), disk.clone().into(), op, offset, len);
        Ok(Line::Request(Request { tenant: disk.into(), ..request }))
    }
}

/// Without the empty ones that a spreadsheet adds at the end.
fn fields(line: &str, separator: char) -> Vec<&str> {
    line.trim_end_matches([separator, '"'])
        .split(separator)
        .map(|field| field.trim().trim_matches('"').trim())
        .collect()
}
