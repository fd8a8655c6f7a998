//! What happened in one run, in memory that does not grow with its length.

use std::ops::Range;

use hdrhistogram::Histogram;
use iofair_sched::Op;
use serde::{Deserialize, Serialize};

use crate::job::{READ, WRITE};

/// When a run outgrows this many steps, the steps are made twice as long.
const TIMELINE_STEPS: usize = 96;
/// The first steps last 2^20 ns, about a millisecond.
const FIRST_STEP_BITS: u32 = 20;
/// An hour. Longer latencies are recorded as this.
const LONGEST_LATENCY_NS: u64 = 3_600_000_000_000;

/// Times are nanoseconds from the start of the run.
#[derive(Serialize, Deserialize)]
pub struct Tally {
    /// From the end of the job's ramp to its end. The counts below cover only this.
    pub window: Range<u64>,
    /// When it began, before its ramp. `None` if it never did.
    pub began: Option<u64>,
    /// By direction. Trims, zeroing and flushes are write requests of no bytes, as they are for caps.
    pub bytes: [u64; 2],
    pub requests: [u64; 2],
    pub flushes: u64,
    #[serde(with = "as_counts")]
    pub latency: Histogram<u64>,
    /// Bytes in each step of the run, ramp included.
    pub timeline: Vec<u64>,
    /// The run's limit stopped it.
    pub cut: bool,
    /// The part of its requests in flight that it went without, over its window, to keep in step with its flow.
    pub yielded: f64,
    /// How many of its processes ended with all done that their rate or their trace asked for.
    pub on_time: u32,
    /// The part of the time in which a process had requests on their way, summed over its processes.
    pub busy: f64,
}

pub fn new_histogram() -> Histogram<u64> {
    Histogram::new_with_bounds(128, LONGEST_LATENCY_NS, 2).expect("the bounds are valid")
}

/// A histogram as its values, each with its count.
mod as_counts {
    use super::{Deserialize, Histogram, Serialize, new_histogram};

    pub fn serialize<S: serde::Serializer>(histogram: &Histogram<u64>, to: S) -> Result<S::Ok, S::Error> {
        let counts = histogram.iter_recorded().map(|at| (at.value_iterated_to(), at.count_at_value()));
        counts.collect::<Vec<_>>().serialize(to)
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>>(from: D) -> Result<Histogram<u64>, D::Error> {
        let mut histogram = new_histogram();
        Vec::deserialize(from)?
            .into_iter()
            .for_each(|(value, count)| histogram.saturating_record_n(value, count));
        Ok(histogram)
    }
}

impl Tally {
    fn new() -> Self {
        Self {
            window: 0..0,
            began: None,
            bytes: [0; 2],
            requests: [0; 2],
            flushes: 0,
            latency: new_histogram(),
            timeline: vec![0; TIMELINE_STEPS],
            cut: false,
            yielded: 0.0,
            on_time: 0,
            busy: 0.0,
        }
    }

    pub fn all_bytes(&self) -> u64 {
        self.bytes[READ] + self.bytes[WRITE]
    }

    /// Without flushes, as fio counts.
    pub fn all_requests(&self) -> u64 {
        self.requests[READ] + self.requests[WRITE] - self.flushes
    }

    /// Widens the window by that of a process that has ended.
    pub fn cover(&mut self, began: u64, window: Range<u64>) {
        self.began = Some(self.began.map_or(began, |other| other.min(began)));
        if self.window.is_empty() {
            self.window = window;
        } else if !window.is_empty() {
            self.window = self.window.start.min(window.start)..self.window.end.max(window.end);
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    /// By job. `None` for one that was not in the run.
    tallies: Vec<Option<Box<Tally>>>,
    step_bits: u32,
    /// All that completed, counted or not.
    pub requests: u64,
    pub length_ns: u64,
}

impl Record {
    pub fn new(jobs: usize) -> Self {
        Self {
            tallies: (0..jobs).map(|_| None).collect(),
            step_bits: FIRST_STEP_BITS,
            requests: 0,
            length_ns: 0,
        }
    }

    pub fn tally(&self, job: usize) -> Option<&Tally> {
        self.tallies[job].as_deref()
    }

    pub fn tally_mut(&mut self, job: usize) -> &mut Tally {
        self.tallies[job].get_or_insert_with(|| Box::new(Tally::new()))
    }

    pub fn step_ns(&self) -> u64 {
        1 << self.step_bits
    }

    /// Makes the timelines reach to `now`.
    pub fn extend_to(&mut self, now: u64) {
        self.length_ns = now;
        while (now >> self.step_bits) as usize >= TIMELINE_STEPS {
            self.step_bits += 1;
            for tally in self.tallies.iter_mut().flatten() {
                tally.timeline = tally.timeline.chunks(2).map(|pair| pair.iter().sum()).collect();
                tally.timeline.resize(TIMELINE_STEPS, 0);
            }
        }
    }

    /// Notes a request that completed at `now`. It has a `latency_ns` if that is within the job's window.
    pub fn add(&mut self, now: u64, job: usize, op: Op, len: u64, latency_ns: Option<u64>) {
        self.extend_to(now);
        self.requests += 1;
        let step = (now >> self.step_bits) as usize;
        let bytes = if matches!(op, Op::Read | Op::Write) { len } else { 0 };
        let tally = self.tally_mut(job);
        tally.timeline[step] += bytes;
        let Some(latency_ns) = latency_ns else { return };
        let direction = if op == Op::Read { READ } else { WRITE };
        tally.bytes[direction] += bytes;
        tally.requests[direction] += 1;
        tally.flushes += u64::from(op == Op::Flush);
        tally.latency.saturating_record(latency_ns);
    }

    /// Lets the run, and this job's window, last `ns` longer.
    pub fn prolong(&mut self, job: usize, ns: u64) {
        let end = self.length_ns + ns;
        self.extend_to(end);
        let window = &mut self.tally_mut(job).window;
        if !window.is_empty() {
            window.end = end;
        }
    }

    /// Adds one process of `job` from its own record, which began `since` into this one and has it as job 0.
    pub fn absorb(&mut self, job: usize, process: &Record, since: u64) {
        self.extend_to(self.length_ns.max(since + process.length_ns));
        self.requests += process.requests;
        let (step_bits, tally) = (self.step_bits, self.tally_mut(job));
        let Some(its) = process.tally(0) else { return };
        if let Some(began) = its.began {
            tally.cover(since + began, since + its.window.start..since + its.window.end);
        }
        for direction in [READ, WRITE] {
            tally.bytes[direction] += its.bytes[direction];
            tally.requests[direction] += its.requests[direction];
        }
        tally.flushes += its.flushes;
        tally.latency += &its.latency;
        tally.cut |= its.cut;
        tally.on_time += its.on_time;
        tally.busy += its.busy;
        for (step, bytes) in (0..).zip(&its.timeline).filter(|(_, bytes)| **bytes > 0) {
            tally.timeline[((since + step * process.step_ns()) >> step_bits) as usize] += bytes;
        }
    }

    /// The time during which any of these jobs was being counted.
    pub fn seconds(&self, jobs: &[usize]) -> f64 {
        let mut windows: Vec<_> =
            jobs.iter().filter_map(|&job| Some(self.tally(job)?.window.clone())).collect();
        windows.sort_by_key(|window| window.start);
        let (mut reached, mut total) = (0, 0);
        for window in windows.into_iter().filter(|window| !window.is_empty()) {
            total += window.end.saturating_sub(window.start.max(reached));
            reached = reached.max(window.end);
        }
        total as f64 / 1e9
    }

    /// How much of `count` these jobs together did in a second.
    pub fn rate(&self, jobs: &[usize], count: impl Fn(&Tally) -> u64) -> f64 {
        let total: u64 = jobs.iter().filter_map(|&job| self.tally(job)).map(count).sum();
        Some(self.seconds(jobs))
            .filter(|seconds| *seconds > 0.0)
            .map_or(0.0, |seconds| total as f64 / seconds)
    }
}

/// The mean of a figure over the repeats of a run.
pub fn mean(records: &[Record], figure: impl Fn(&Record) -> f64) -> f64 {
    records.iter().map(figure).sum::<f64>() / records.len().max(1) as f64
}

/// The latencies of some jobs over the repeats of a run.
pub fn latencies(records: &[Record], jobs: &[usize]) -> Histogram<u64> {
    let mut all = new_histogram();
    for tally in records.iter().flat_map(|record| jobs.iter().filter_map(|&job| record.tally(job))) {
        all += &tally.latency;
    }
    all
}
