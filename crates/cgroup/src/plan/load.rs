//! How much of a disk's capacity is in use, from its statistics alone.

use crate::traffic::{DiskSample, Flow, Speed, recency};

const MEMORY_SECONDS: f64 = 0.3;
/// With this many requests waiting on average, the disk is taken to be full whenever it is not idle.
const FULL_DEPTH: f64 = 3.0;
/// A best speed that is not seen again is slowly forgotten.
const PEAK_MEMORY_SECONDS: f64 = 300.0;

/// Where the ceiling starts on a disk that has not been seen writing. It rises within a second or two.
const LEAST_WRITE_CEILING: f64 = 32e6;

/// The time that a disk is occupied (iostat's `%util`) only bounds how busy it is: one small reader keeps
/// an SSD occupied and nearly empty. So work is also compared with the best that the disk has shown.
#[derive(Clone, Debug, Default)]
pub struct Load {
    pub speed: Speed,
    /// The part of the time with a request in flight.
    pub occupied: f64,
    /// The mean number of reads, and of writes, in flight.
    depth: [f64; 2],
    /// The most work in a second of reading, and of writing.
    peak: [f64; 2],
    latency_seconds: f64,
    /// Writes that have passed their limits and not ended. The kernel keeps most of them out of `in_flight`.
    pub backlog_bytes: f64,
}

impl Load {
    pub fn update(&mut self, seconds: f64, sample: &DiskSample) {
        let part = recency(seconds, MEMORY_SECONDS);
        self.speed.blend(&sample.traffic.per(seconds), part);
        self.occupied += ((sample.occupied_seconds / seconds).min(1.05) - self.occupied) * part;
        // By Little's law, which also covers requests that have yet to end.
        let latency_seconds = sample.in_flight as f64 / self.speed.requests().max(1.0);
        self.latency_seconds = latency_seconds.max(self.latency_seconds - seconds).min(10.0);
        for (side, work) in self.speed.work().into_iter().enumerate() {
            self.depth[side] += (sample.request_seconds[side] / seconds - self.depth[side]) * part;
            self.peak[side] *= 1.0 - recency(seconds, PEAK_MEMORY_SECONDS);
            // The kernel counts time in ticks, too coarse for a disk that is seldom occupied.
            self.peak[side] =
                self.peak[side].max(work / self.occupied.min(self.depth[side]).clamp(0.25, 1.0));
        }
    }

    /// `issued_bytes` is what the cgroups were counted as writing in the step.
    pub fn update_backlog(&mut self, seconds: f64, sample: &DiskSample, issued_bytes: u64) {
        let done = &sample.traffic;
        // Not all that is counted arrives: v1 counts what still waits for its limit.
        let has_turned_over = done[Flow::Writes] == 0 && done[Flow::Reads] > sample.in_flight;
        let earlier = if has_turned_over { 0.0 } else { self.backlog_bytes * (1.0 - recency(seconds, 10.0)) };
        let left = earlier + issued_bytes as f64 - done[Flow::WriteBytes] as f64;
        self.backlog_bytes = if sample.in_flight == 0 { 0.0 } else { left.max(0.0) };
    }

    /// From 0 to 1. It errs on the high side until the disk has once been full.
    pub fn busy(&self) -> f64 {
        let work = self.speed.work();
        let part = |side: usize| (work[side] / self.peak[side].max(1.0)).min(self.depth[side]);
        let by_work = if self.is_deep() { 1.0 } else { part(0) + part(1) };
        self.occupied.min(by_work).min(1.0)
    }

    /// Whether requests meet each other on the disk often enough to matter.
    pub fn is_contended(&self) -> bool {
        self.occupied > 0.5
    }

    pub fn is_deep(&self) -> bool {
        self.depth() >= FULL_DEPTH * self.occupied.max(0.01)
    }

    pub fn depth(&self) -> f64 {
        self.depth.iter().sum()
    }

    /// How long a request takes of late.
    pub fn latency_seconds(&self) -> f64 {
        self.latency_seconds
    }

    /// The most writing in a second that the disk is known to manage, or else a guess.
    pub fn best_write_work(&self) -> f64 {
        if self.peak[1] > 0.1 * self.best_work() { self.peak[1] } else { self.best_work() }
    }

    /// Somewhat more than the disk is known to write in a second, in coarse steps.
    pub fn write_ceiling(&self) -> f64 {
        let steps = (1.25 * self.peak[1] / LEAST_WRITE_CEILING).max(1.0).log(1.25).ceil();
        LEAST_WRITE_CEILING * 1.25_f64.powf(steps)
    }

    /// The most work in a second that the disk is known to manage.
    pub fn best_work(&self) -> f64 {
        self.peak.into_iter().fold(self.speed.total_work(), f64::max).max(1.0)
    }
}
