//! How much of a disk's capacity is in use, from its statistics alone.

use crate::traffic::{DiskSample, Flow, Speed, recency};

pub const MEMORY_SECONDS: f64 = 0.3;
/// With this many requests waiting on average, the disk is taken to be full whenever it is not idle.
const FULL_DEPTH: f64 = 3.0;
/// A best speed that is not seen again is slowly forgotten.
const PEAK_MEMORY_SECONDS: f64 = 300.0;

/// Where the ceiling starts on a disk that has not been seen writing. It rises within a second or two.
const LEAST_WRITE_CEILING: f64 = 32e6;
const SEEK_SECONDS: f64 = 0.003;

/// The time that a disk is occupied (iostat's `%util`) only bounds how busy it is: one small reader keeps
/// an SSD occupied and nearly empty. So work is also compared with the best that the disk has shown.
#[derive(Clone, Debug, Default)]
pub struct Load {
    pub speed: Speed,
    /// The part of the time with a request in flight.
    pub occupied: f64,
    /// The mean number of reads, and of writes, in flight.
    pub depth: [f64; 2],
    /// The most work in a second of reading, and of writing.
    peak: [f64; 2],
    /// The same in bytes.
    peak_bytes: [f64; 2],
}

impl Load {
    pub fn update(&mut self, seconds: f64, sample: &DiskSample) {
        let part = recency(seconds, MEMORY_SECONDS);
        self.speed.blend(&sample.traffic.per(seconds), part);
        self.occupied += ((sample.occupied_seconds / seconds).min(1.05) - self.occupied) * part;
        for (side, work) in self.speed.work().into_iter().enumerate() {
            self.depth[side] += (sample.request_seconds[side] / seconds - self.depth[side]) * part;
            self.peak_bytes[side] = (self.peak_bytes[side] * (1.0 - recency(seconds, PEAK_MEMORY_SECONDS)))
                .max(self.speed[Flow::BYTES[side]]);
            self.peak[side] *= 1.0 - recency(seconds, PEAK_MEMORY_SECONDS);
            // The kernel counts time in ticks, too coarse for a disk that is seldom occupied.
            self.peak[side] =
                self.peak[side].max(work / self.occupied.min(self.depth[side]).clamp(0.25, 1.0));
        }
    }

    /// From 0 to 1. It errs on the high side until the disk has once been full.
    pub fn busy(&self) -> f64 {
        let work = self.speed.work();
        let part = |side: usize| (work[side] / self.peak[side].max(1.0)).min(self.depth[side]);
        let by_work = if self.is_deep() { 1.0 } else { part(0) + part(1) };
        self.occupied.min(by_work).min(1.0)
    }

    /// The most that it has lately been seen to read, or to write, in a second.
    pub fn best_bytes(&self, side: usize) -> f64 {
        self.peak_bytes[side]
    }

    /// Somewhat more than it can write in a second, as far as is known.
    pub fn write_ceiling(&self) -> f64 {
        (1.5 * self.peak[1]).max(LEAST_WRITE_CEILING)
    }

    /// Whether it is mostly occupied, with requests that each take as long as a seek.
    pub fn is_slow(&self) -> bool {
        self.occupied > 0.5 && self.occupied > SEEK_SECONDS * self.speed.requests()
    }

    pub fn is_deep(&self) -> bool {
        self.depth.iter().sum::<f64>() >= FULL_DEPTH * self.occupied.max(0.01)
    }
}
