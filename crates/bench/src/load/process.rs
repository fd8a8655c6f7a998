//! One of a job's processes: its depth, its pauses, its flushes and its end.

use std::ops::Range;

use fastrand::Rng;
use iofair_sched::Op;

use super::nanos;
use super::stream::{Access, Next, Stream};
use crate::InputError;
use crate::job::{Job, Mix, Source};
use crate::record::Tally;

/// A process that the run's limit will cut short spends at most one part in this many on its ramp.
const RAMP_PARTS: u64 = 4;
/// A process has kept its rate if it was idle and on time within the last of this many parts of its window.
const ON_TIME_PARTS: u64 = 20;
/// A process still counts as busy for this long after its last answer, as it does for the scheduler.
const LINGER_NS: u64 = 200_000_000;

pub enum Step {
    Send(Access),
    Sleep(u64),
    /// Nothing happens until a request of its own completes.
    Wait,
    /// It is ahead of the others in its flow.
    Yield,
    End,
}

pub struct Process<'a> {
    pub job: &'a Job,
    pub job_index: usize,
    /// Where its region starts on the disk.
    pub position: u64,
    pub began: u64,
    /// Completions count during this time, and it sends nothing after it.
    pub window: Range<u64>,
    pub in_flight: u32,
    pub not_before: u64,
    stream: Stream<'a>,
    bytes_left: u64,
    requests_left: u64,
    sent: u64,
    unflushed_writes: u64,
    flushing: bool,
    /// Since it last thought: when it went on, and its requests.
    spell: (u64, u64),
    /// When it last stopped for its flow, and how many more requests it could have sent.
    yielding: Option<(u64, u32)>,
    /// Such requests times the time that they were held back, within its window.
    yielded_ns: f64,
    /// Up to then, all that its rate or its trace asked for was done.
    on_time_until: u64,
    last_answer: u64,
    /// The time for which it has had nothing on its way, up to its last request.
    idle_ns: u64,
}

impl<'a> Process<'a> {
    pub fn new(job: &'a Job, job_index: usize, position: u64, during: Range<u64>) -> Self {
        let (span, began) = (&job.span, during.start);
        let (mut ramp, runtime) = (nanos(span.ramp), span.runtime.map_or(u64::MAX, nanos));
        let available = during.end.saturating_sub(began);
        if ramp.saturating_add(runtime) > available {
            ramp = ramp.min(available / RAMP_PARTS);
        }
        Self {
            job,
            job_index,
            position,
            began,
            window: began + ramp..(began + ramp).saturating_add(runtime),
            in_flight: 0,
            not_before: began,
            stream: Stream::new(job, began),
            bytes_left: span.bytes.unwrap_or(u64::MAX),
            requests_left: span.requests.unwrap_or(u64::MAX),
            sent: 0,
            unflushed_writes: 0,
            flushing: false,
            spell: (began, 0),
            yielding: None,
            yielded_ns: 0.0,
            on_time_until: 0,
            last_answer: began,
            idle_ns: 0,
        }
    }

    pub fn step(&mut self, now: u64, ahead_of_flow: bool, random: &mut Rng) -> Result<Step, InputError> {
        self.stop_yielding(now);
        let (flush_every, flush_at_end) = match &self.job.source {
            Source::Pattern(pattern) => (pattern.flush_every, pattern.flush_at_end),
            Source::Trace(_) => (0, false),
        };
        let ending = now >= self.window.end || self.bytes_left == 0 || self.requests_left == 0;
        let owes_flush = (flush_every > 0 && self.unflushed_writes >= flush_every)
            || (ending && flush_at_end && self.unflushed_writes > 0);
        let owes_thought = self.owes_thought(now);
        // As in fio, a flush does not wait for the writes under way, but the process waits for the flush.
        if self.flushing || self.in_flight >= if ending || owes_thought { 1 } else { self.job.depth } {
            return Ok(Step::Wait);
        }
        if owes_flush {
            (self.unflushed_writes, self.flushing) = (0, true);
            return Ok(self.send(now, Access { op: Op::Flush, offset: 0, len: 0 }));
        }
        if ending {
            return Ok(Step::End);
        }
        if owes_thought {
            self.not_before = now.saturating_add(nanos(self.job.pace.think_time));
            self.spell = (self.not_before, 0);
        }
        if now < self.not_before {
            return Ok(Step::Sleep(self.not_before.min(self.window.end)));
        }
        if ahead_of_flow {
            self.yielding = Some((now, self.job.depth - self.in_flight));
            return Ok(Step::Yield);
        }
        match self.stream.next(now, random)? {
            Next::Now(access) => {
                if now >= self.window.start {
                    // With trimwrite, a block counts when it has been written.
                    let is_half = access.op == Op::Trim
                        && matches!(&self.job.source, Source::Pattern(pattern) if pattern.mix == Mix::TrimWrite);
                    self.bytes_left = self.bytes_left.saturating_sub(if is_half { 0 } else { access.len });
                    self.requests_left -= 1;
                }
                self.spell.1 += 1;
                self.unflushed_writes += u64::from(access.op == Op::Write);
                Ok(self.send(now, access))
            }
            Next::At(due) => {
                if self.in_flight == 0 {
                    self.on_time_until = due;
                }
                Ok(Step::Sleep(due.min(self.window.end)))
            }
            Next::End => {
                self.requests_left = 0;
                Ok(if self.in_flight == 0 { Step::End } else { Step::Wait })
            }
        }
    }

    /// Notes how far it held itself back, once it has ended and been counted for `window`.
    pub fn tally_restraint(&mut self, window: &Range<u64>, tally: &mut Tally) {
        self.stop_yielding(window.end);
        let length = window.end.saturating_sub(window.start).max(1);
        tally.yielded += self.yielded_ns / length as f64 / self.job.requests_at_once() as f64;
        let idle_ns = self.idle_ns + self.idle_before(window.end);
        tally.busy += 1.0 - (idle_ns as f64 / window.end.saturating_sub(self.began).max(1) as f64).min(1.0);
        tally.on_time += u32::from(self.on_time_until >= window.end.saturating_sub(length / ON_TIME_PARTS));
    }

    fn stop_yielding(&mut self, now: u64) {
        if let Some((since, requests)) = self.yielding.take() {
            let time = now.min(self.window.end).saturating_sub(since.max(self.window.start));
            self.yielded_ns += time as f64 * f64::from(requests);
        }
    }

    pub fn on_finished(&mut self, now: u64, op: Op) {
        self.last_answer = now;
        self.in_flight -= 1;
        self.flushing &= op != Op::Flush;
    }

    pub fn has_durable_writes(&self) -> bool {
        matches!(&self.job.source, Source::Pattern(pattern) if pattern.durable_writes)
    }

    /// It has yet to reach its depth for the first time.
    pub fn is_filling(&self) -> bool {
        self.sent < u64::from(self.job.depth)
    }

    fn idle_before(&self, now: u64) -> u64 {
        if self.in_flight == 0 { now.saturating_sub(self.last_answer + LINGER_NS) } else { 0 }
    }

    fn send(&mut self, now: u64, access: Access) -> Step {
        self.idle_ns += self.idle_before(now);
        self.sent += 1;
        self.in_flight += 1;
        Step::Send(access)
    }

    fn owes_thought(&self, now: u64) -> bool {
        let (pace, (since, requests)) = (&self.job.pace, self.spell);
        !pace.think_time.is_zero()
            && requests > 0
            && (requests == pace.think_after_requests
                || (!pace.think_after_time.is_zero() && now - since >= nanos(pace.think_after_time)))
    }
}
