//! The lines of fio's `write_iolog`.

use std::time::Duration;

use iofair_sched::Op;

use super::line::{Line, Request, number};
use crate::input::excerpt;

/// Version 2.
pub fn parse_untimed(line: &str) -> Result<Line<'_>, String> {
    parse(None, line)
}

/// Version 3.
pub fn parse_timed(line: &str) -> Result<Line<'_>, String> {
    let (time, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    parse(Some(microseconds(time)?), rest.trim_start())
}

fn microseconds(text: &str) -> Result<Duration, String> {
    number("time", Some(text)).map(Duration::from_micros)
}

/// Splits off the last word, since a file's name may have spaces in it.
fn last_word(text: &str) -> (&str, &str) {
    text.rsplit_once(char::is_whitespace).map_or(("", text), |(rest, word)| (rest.trim_end(), word))
}

/// `FILE ACTION` or `FILE ACTION OFFSET LENGTH`.
fn parse(time: Option<Duration>, line: &str) -> Result<Line<'_>, String> {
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
    Ok(Line::Request(Request::new(time, file.into(), op, offset, len)))
}
