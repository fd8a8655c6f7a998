//! Hands out the requests of a trace in order.

use std::sync::Arc;
use std::time::Duration;

use iofair_sched::Op;
use serde::{Deserialize, Serialize};

use super::line::Line;
use super::lines::Lines;
use super::survey::{Tenant, Trace};
use crate::input::{InputError, MAX_BLOCK_BYTES, MAX_TIME};

/// What a job plays, and how.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replay {
    pub tenant: Arc<Tenant>,
    pub trace: Arc<Trace>,
    /// 2 is twice as fast as recorded. `None` pays no heed to the recorded times.
    pub speed: Option<f64>,
    /// How many times to play it.
    pub passes: u64,
}

/// A request, with its time from the trace's start and its offset within the trace's size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub time: Duration,
    pub op: Op,
    pub offset: u64,
    pub len: u64,
}

pub struct Player<'a> {
    replay: &'a Replay,
    lines: Lines,
    /// How many of the tenant's requests have been read.
    played: u64,
    waited: Duration,
    /// What is left of a request that goes out in parts.
    rest: Option<Entry>,
}

impl<'a> Player<'a> {
    pub fn open(replay: &'a Replay) -> Result<Self, InputError> {
        Ok(Self {
            replay,
            lines: Lines::open(&replay.trace.path)?,
            played: 0,
            waited: Duration::ZERO,
            rest: None,
        })
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>, InputError> {
        let entry = match self.rest.take() {
            Some(rest) => rest,
            None if self.played == self.replay.tenant.requests => return Ok(None),
            None => self.read_entry()?,
        };
        if entry.op == Op::Read && entry.len > MAX_BLOCK_BYTES {
            self.rest = Some(Entry {
                offset: entry.offset + MAX_BLOCK_BYTES,
                len: entry.len - MAX_BLOCK_BYTES,
                ..entry
            });
            return Ok(Some(Entry { len: MAX_BLOCK_BYTES, ..entry }));
        }
        Ok(Some(entry))
    }

    fn read_entry(&mut self) -> Result<Entry, InputError> {
        let Replay { tenant, trace, .. } = self.replay;
        // The `wait` lines between an iolog's requests must not be skipped, and it has only one tenant.
        if let Some(bookmark) = tenant.bookmarks.get(self.played as usize).filter(|_| !tenant.name.is_empty())
        {
            self.lines.skip_to(*bookmark)?;
        }
        while self.lines.advance()? {
            match trace.format.parse(self.lines.text()).map_err(|cause| self.lines.refuse(cause))? {
                Line::Wait(time) => self.waited = (self.waited + time).min(MAX_TIME),
                Line::Request(request)
                    if trace.replays(&request)
                        && tenant.index.is_none_or(|index| index == trace.tenant_of(&request)) =>
                {
                    let Some(part) = trace.files.get(&*request.file) else { break };
                    let time = request
                        .time
                        .map_or(self.waited, |time| time.saturating_sub(trace.start).min(MAX_TIME));
                    let offset = part.position + request.offset.saturating_sub(part.start);
                    let entry = Entry { time, op: request.op, offset, len: request.len };
                    self.played += 1;
                    if request.flushes_first {
                        self.rest = Some(entry);
                        return Ok(Entry { time, op: Op::Flush, offset: 0, len: 0 });
                    }
                    return Ok(entry);
                }
                _ => {}
            }
        }
        Err(self.lines.refuse("the trace has changed since it was checked"))
    }
}
