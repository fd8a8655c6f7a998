//! What a group has done: counters since the start, and speeds and latencies of late.

use std::time::Duration;

use hdrhistogram::Histogram;
use iofair_sched::{Instant, Op};
use serde::{Deserialize, Serialize};

const SECOND: Duration = Duration::from_secs(1);
/// Latencies cover the window under way and the one before it.
const LATENCY_WINDOW: Duration = Duration::from_secs(5);
const LONGEST_LATENCY_MICROS: u64 = 3_600_000_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub total: Counters,
    /// The last whole second alone, so these are speeds.
    pub last_second: Counters,
    /// Over the last 5 to 10 seconds.
    pub latency: Latencies,
}

impl Activity {
    pub fn add(&mut self, other: &Self) {
        self.total.add(&other.total);
        self.last_second.add(&other.last_second);
        self.latency.add(&other.latency);
    }
}

/// Requests are the client's, before splitting or merging.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub read_bytes: u64,
    pub write_bytes: u64,
    /// What the disk has moved, which differs from the clients' bytes where there is a cache.
    pub disk_read_bytes: u64,
    pub disk_write_bytes: u64,
    pub reads: u64,
    pub writes: u64,
    pub flushes: u64,
    pub trims: u64,
    pub zeroes: u64,
    pub errors: u64,
    /// Summed over requests: time spent in iofair's queues.
    pub wait_time: Duration,
    /// Summed over requests: time spent on the disk.
    pub disk_time: Duration,
}

impl Counters {
    fn add(&mut self, other: &Self) {
        self.read_bytes += other.read_bytes;
        self.write_bytes += other.write_bytes;
        self.disk_read_bytes += other.disk_read_bytes;
        self.disk_write_bytes += other.disk_write_bytes;
        self.reads += other.reads;
        self.writes += other.writes;
        self.flushes += other.flushes;
        self.trims += other.trims;
        self.zeroes += other.zeroes;
        self.errors += other.errors;
        self.wait_time += other.wait_time;
        self.disk_time += other.disk_time;
    }

    pub(crate) fn count_request(&mut self, op: Op) {
        *match op {
            Op::Read => &mut self.reads,
            Op::Flush => &mut self.flushes,
            Op::Trim => &mut self.trims,
            Op::Zero => &mut self.zeroes,
            _ => &mut self.writes,
        } += 1;
    }
}

/// How long requests took, from arrival to reply.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "LatencyCounts", from = "LatencyCounts")]
pub struct Latencies {
    micros: Histogram<u32>,
    wait_time: Duration,
    disk_time: Duration,
}

/// Each latency in microseconds that was seen, and how often; then the two sums.
#[derive(Serialize, Deserialize)]
struct LatencyCounts(Vec<(u64, u32)>, Duration, Duration);

impl From<Latencies> for LatencyCounts {
    fn from(Latencies { micros, wait_time, disk_time }: Latencies) -> Self {
        let counts = micros.iter_recorded().map(|it| (it.value_iterated_to(), it.count_at_value()));
        Self(counts.collect(), wait_time, disk_time)
    }
}

impl From<LatencyCounts> for Latencies {
    fn from(LatencyCounts(counts, wait_time, disk_time): LatencyCounts) -> Self {
        let mut latencies = Self { wait_time, disk_time, ..Self::default() };
        counts.into_iter().for_each(|(micros, count)| latencies.micros.saturating_record_n(micros, count));
        latencies
    }
}

impl Default for Latencies {
    fn default() -> Self {
        // One significant digit is within about 3%, in under 2 KiB: a thousand groups stay small.
        let micros = Histogram::new_with_max(LONGEST_LATENCY_MICROS, 1).expect("the bounds are constants");
        Self { micros, wait_time: Duration::ZERO, disk_time: Duration::ZERO }
    }
}

impl Latencies {
    /// The latency that this fraction of the requests stayed within, if there were any.
    pub fn quantile(&self, fraction: f64) -> Option<Duration> {
        let micros = self.micros.median_equivalent(self.micros.value_at_quantile(fraction));
        (!self.micros.is_empty()).then_some(Duration::from_micros(micros))
    }

    pub fn mean_wait(&self) -> Option<Duration> {
        self.mean(self.wait_time)
    }

    pub fn mean_disk(&self) -> Option<Duration> {
        self.mean(self.disk_time)
    }

    fn mean(&self, sum: Duration) -> Option<Duration> {
        (!self.micros.is_empty()).then(|| sum.div_f64(self.micros.len() as f64))
    }

    fn add(&mut self, other: &Self) {
        self.micros.add(&other.micros).expect("all have the same bounds");
        self.wait_time += other.wait_time;
        self.disk_time += other.disk_time;
    }
}

/// What a window of time gathers.
trait Tally: Default {
    fn clear(&mut self);
}

impl Tally for Counters {
    fn clear(&mut self) {
        *self = Self::default();
    }
}

impl Tally for Latencies {
    fn clear(&mut self) {
        self.micros.reset();
        (self.wait_time, self.disk_time) = Default::default();
    }
}

/// Two windows that move on when they are next used, so that an idle group needs no timer.
#[derive(Default)]
struct Windows<T> {
    current: T,
    previous: T,
    current_ends: Instant,
}

impl<T: Tally> Windows<T> {
    fn at(&mut self, now: Instant, length: Duration) -> &mut Self {
        if now >= self.current_ends {
            std::mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
            self.current_ends = self.current_ends + length;
            if now >= self.current_ends {
                self.previous.clear();
                self.current_ends = now + length;
            }
        }
        self
    }
}

/// Gathers one group's [`Activity`].
#[derive(Default)]
pub(crate) struct Meter {
    total: Counters,
    seconds: Windows<Counters>,
    latencies: Windows<Latencies>,
}

impl Meter {
    /// Adds what one request did. If that `ends_request` for the client, its times are a latency.
    pub(crate) fn record(&mut self, now: Instant, done: &Counters, ends_request: bool) {
        self.total.add(done);
        self.seconds.at(now, SECOND).current.add(done);
        if ends_request {
            let latencies = &mut self.latencies.at(now, LATENCY_WINDOW).current;
            latencies.micros.saturating_record((done.wait_time + done.disk_time).as_micros() as u64);
            latencies.wait_time += done.wait_time;
            latencies.disk_time += done.disk_time;
        }
    }

    pub(crate) fn activity(&mut self, now: Instant) -> Activity {
        let last_second = self.seconds.at(now, SECOND).previous;
        let windows = self.latencies.at(now, LATENCY_WINDOW);
        let mut latency = windows.current.clone();
        latency.add(&windows.previous);
        Activity { total: self.total, last_second, latency }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Instant {
        Instant::default() + Duration::from_millis(millis)
    }

    #[test]
    fn speeds_and_latencies_follow_the_load_and_fade_after_it() {
        let mut meter = Meter::default();
        for index in 0..1200 {
            let wait_time = Duration::from_millis(if index % 50 == 0 { 99 } else { 0 });
            let disk_time = Duration::from_millis(1);
            let done = Counters { reads: 1, read_bytes: 4096, wait_time, disk_time, ..Counters::default() };
            meter.record(at(index * 10), &done, true);
        }
        let busy = meter.activity(at(12_000));
        assert_eq!((busy.last_second.reads, busy.last_second.read_bytes), (100, 409_600));
        let millis = |fraction| busy.latency.quantile(fraction).unwrap().as_secs_f64() * 1e3;
        assert!((millis(0.5) - 1.0).abs() < 0.035 && (millis(0.99) - 100.0).abs() < 3.5);
        assert_eq!(busy.latency.mean_disk(), Some(Duration::from_millis(1)));

        let idle = meter.activity(at(23_000));
        assert_eq!((idle.total.reads, idle.last_second), (1200, Counters::default()));
        assert_eq!(idle.latency.quantile(0.5), None);
    }
}
