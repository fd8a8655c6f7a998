//! Hands out the requests of a trace in order.

use std::sync::Arc;
use std::time::Duration;

use iofair_sched::Op;
use serde::{Deserialize, Serialize};

use super::spool::{CHUNK_RECORDS, Recorded};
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
    /// How many of the tenant's requests have been read, and the chunk that has the last.
    played: usize,
    chunk: Vec<Recorded>,
    /// What is left of a request that goes out in parts.
    rest: Option<Entry>,
}

impl<'a> Player<'a> {
    pub fn new(replay: &'a Replay) -> Self {
        Self { replay, played: 0, chunk: Vec::new(), rest: None }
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
        if self.played.is_multiple_of(CHUNK_RECORDS) {
            let chunk = trace.spool.read_chunk(tenant.chunks[self.played / CHUNK_RECORDS]);
            self.chunk =
                chunk.map_err(|error| InputError::new("the trace's temporary file", error.to_string()))?;
        }
        let Recorded { time, file, op, flushes_first, offset, len } = self.chunk[self.played % CHUNK_RECORDS];
        self.played += 1;
        let (time, part) = (time.saturating_sub(trace.start).min(MAX_TIME), &trace.files[usize::from(file)]);
        let entry = Entry { time, op, offset: part.position + offset.saturating_sub(part.start), len };
        if flushes_first {
            self.rest = Some(entry);
            return Ok(Entry { time, op: Op::Flush, offset: 0, len: 0 });
        }
        Ok(entry)
    }
}
