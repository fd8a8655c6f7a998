//! The lines of blkparse's default output, and the choice of those that stand for the requests.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use iofair_sched::Op;

use super::line::{Event, Line, Request, number};
use crate::input::{MAX_BLOCK_BYTES, MAX_TIME, excerpt};

const SECTOR_BYTES: u64 = 512;
/// blkparse counts unsigned nanoseconds from its first event, and prints 32 bits of the seconds. So an event
/// that is older than the first counts back from this time.
const WRAPPED_ZERO: Duration = Duration::new((u64::MAX / 1_000_000_000) as u32 as u64, 709_551_616);
const EXPECTED: &str = "expected blkparse's default form, as in `8,0 1 7 0.0012 697 Q R 2048 + 8 [cat]`; \
    run blkparse without -f or -F";

/// Whether its output can start with this line.
pub fn starts_with(line: &str) -> bool {
    let mut words = line.split_whitespace();
    line.starts_with("Input file ")
        || (words.next().is_some_and(is_device)
            && words.nth(3).is_some()
            && words.any(|word| word.starts_with(char::is_alphabetic)))
}

fn is_device(word: &str) -> bool {
    word.split_once(',')
        .is_some_and(|(major, minor)| major.parse::<u32>().is_ok() && minor.parse::<u32>().is_ok())
}

/// Whether a line is one of those that blkparse and blktrace print around the events.
fn is_summary(line: &str) -> bool {
    const STARTS: &str =
        "CPU Total Read Write PC IO Throughput Events Skips Input Allocation Dispatch Completion ===";
    STARTS.split(' ').any(|start| line.starts_with(start)) || line.ends_with(')')
}

/// `DEVICE CPU SEQUENCE SECONDS PID ACTION FLAGS SECTOR + SECTORS [PROCESS]`.
pub fn parse(line: &str) -> Result<Line<'_>, String> {
    let (fields, process) = line.split_once('[').unwrap_or((line, ""));
    let mut words = fields.split_whitespace();
    let Some(device) = words.next().filter(|word| is_device(word)) else {
        return if is_summary(line) { Ok(Line::Other) } else { Err(EXPECTED.to_owned()) };
    };
    let (Some(time), Some(action), Some(flags)) = (words.nth(2), words.nth(1), words.next()) else {
        return Err(EXPECTED.to_owned());
    };
    let time =
        unwrapped(time).ok_or_else(|| format!("the time {:?} is not a number of seconds", excerpt(time)))?;
    let event = match action {
        "Q" => Event::Queued,
        "I" => Event::Inserted,
        "D" => Event::Issued,
        "C" => Event::Completed,
        // SECTOR + SECTORS <- (DEVICE) SECTOR
        "A" => {
            let upper = words.nth(4).map(|word| word.trim_matches(['(', ')']));
            return Ok(upper.map_or(Line::Other, |upper| Line::Remap { upper, lower: device }));
        }
        _ => return Ok(Line::Other),
    };
    let (offset, len) = match (words.next(), words.next(), words.next()) {
        (sector, Some("+"), count) => (number("sector", sector)?, number("sector count", count)?),
        // A bare flush, or a command passed through to the drive.
        (_, None, _) if !process.is_empty() => (0, 0),
        _ if fields.contains('(') => (0, 0),
        _ => return Err(EXPECTED.to_owned()),
    };
    let (offset, len) = (offset.saturating_mul(SECTOR_BYTES), len.saturating_mul(SECTOR_BYTES));
    let op = match flags {
        _ if len == 0 && flags.starts_with('F') => Op::Flush,
        _ if flags.contains('D') => Op::Trim,
        // Most versions show zeroing as a write, which only its size gives away.
        _ if flags.contains('Z') || (flags.contains('W') && len > MAX_BLOCK_BYTES) => Op::Zero,
        _ if flags.contains('W') => Op::Write,
        _ if flags.contains('R') => Op::Read,
        _ if flags.contains('N') => return Ok(Line::Other),
        _ => return Err(format!("the flags {:?} have none of R, W, D, F and N", excerpt(flags))),
    };
    // A completion has an error number in place of the process.
    let tenant =
        if event == Event::Completed { device } else { process.strip_suffix(']').unwrap_or(process) };
    Ok(Line::Request(Request {
        tenant: tenant.into(),
        event: Some(event),
        flushes_first: len > 0 && flags.starts_with('F'),
        ..Request::new(Some(time), device.into(), op, if len > 0 { offset } else { 0 }, len)
    }))
}

/// The time from [`MAX_TIME`] before the first event, so that older events have one too.
fn unwrapped(text: &str) -> Option<Duration> {
    let (whole, fraction) = text.split_at(text.find('.').unwrap_or(text.len()));
    let fraction = if fraction.is_empty() { 0.0 } else { fraction.parse().ok()? };
    let time = Duration::from_secs(u64::from(whole.parse::<u64>().ok()? as u32))
        .checked_add(Duration::try_from_secs_f64(fraction).ok()?)?;
    let origin = if time.abs_diff(WRAPPED_ZERO) < MAX_TIME { WRAPPED_ZERO } else { Duration::ZERO };
    Some(time.checked_add(MAX_TIME)? - origin)
}

/// What a capture holds. A request shows at several events, and on each device of a stack, but counts once.
#[derive(Default)]
pub struct Capture {
    /// For each device, its earliest event with data, or else with a flush: whether it has no data, and which.
    events: BTreeMap<String, (bool, Event)>,
    /// Pairs of an upper device and a lower one.
    remaps: BTreeSet<(String, String)>,
}

impl Capture {
    pub fn add(&mut self, line: &Line) {
        match line {
            Line::Request(Request { file, event: Some(event), len, .. }) => {
                let found = (*len == 0, *event);
                self.events
                    .entry(file.to_string())
                    .and_modify(|best| *best = found.min(*best))
                    .or_insert(found);
            }
            Line::Remap { upper, lower } if upper != lower => {
                self.remaps.insert((upper.to_string(), lower.to_string()));
            }
            _ => {}
        }
    }

    pub fn size(&self) -> usize {
        self.events.len().max(self.remaps.len())
    }

    /// The event to replay for each device.
    pub fn choose(&self, notes: &mut Vec<String>) -> BTreeMap<String, Event> {
        let mut chosen = BTreeMap::new();
        for (device, &(_, event)) in &self.events {
            if let Some(lower) = self.captured_below(device) {
                notes.push(format!("Device {device} is left out, since its requests show again on {lower}"));
                continue;
            }
            if event == Event::Completed {
                notes.push(format!(
                    "Device {device} has only completions (C events), which name no process: it is one job, \
                     and each request is sent at the time at which it ended"
                ));
            }
            chosen.insert(device.clone(), event);
        }
        chosen
    }

    /// A device with requests that lies under this one, however far.
    fn captured_below<'a>(&'a self, device: &'a str) -> Option<&'a str> {
        let (mut seen, mut unvisited) = (BTreeSet::from([device]), vec![device]);
        while let Some(upper) = unvisited.pop() {
            let pairs = self.remaps.range((upper.to_owned(), String::new())..);
            let lower = pairs.take_while(|pair| pair.0 == upper).map(|pair| pair.1.as_str());
            unvisited.extend(lower.filter(|lower| seen.insert(lower)));
        }
        seen.into_iter().find(|lower| *lower != device && self.events.contains_key(*lower))
    }
}
