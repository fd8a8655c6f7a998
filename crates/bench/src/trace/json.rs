//! The lines of `iofair trace --json`.

use std::time::Duration;

use iofair_sched::Op;
use serde::Deserialize;

use super::line::{Line, Request};
use crate::input::excerpt;

/// Version 2 adds lines for the scheduler's decisions.
const VERSION: u64 = 2;

/// Whether such a trace can start with this line. One that was cut has no header.
pub fn starts_with(line: &str) -> bool {
    const FIELDS: [&str; 4] = [r#""iofair_trace""#, r#""time_seconds""#, r#""lost""#, r#""lost_decisions""#];
    line.starts_with('{') && FIELDS.iter().any(|field| line.contains(field))
}

pub fn parse(line: &str) -> Result<Line<'_>, String> {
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
        (Some(1..=VERSION), _) => return Ok(Line::Other),
        (Some(version), _) => {
            return Err(format!("the trace has version {version}, not 1 or {VERSION}; upgrade iofair"));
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
    let seconds = fields.time_seconds.ok_or_else(|| missing("time_seconds"))?;
    let time =
        Duration::try_from_secs_f64(seconds).map_err(|_| format!("time_seconds cannot be {seconds:?}"))?;
    let (offset, len) =
        (bytes(fields.offset_bytes, "offset_bytes")?, bytes(fields.size_bytes, "size_bytes")?);
    let request = Request::new(Some(time), fields.volume.unwrap_or_default().into(), op, offset, len);
    Ok(Line::Request(Request { tenant: fields.group.unwrap_or_default().into(), ..request }))
}
