//! What a client has done of late, from which idling schedulers guess whether it is worth waiting for.

use std::time::Duration;

use iofair_sched::{Instant, Request};

/// One long pause must not outweigh many short ones.
const LONGEST_THINK: Duration = Duration::from_millis(16);
/// A jump of more than this is a seek.
const SEEK_BYTES: u64 = 400 << 10;

#[derive(Default)]
pub struct Habits {
    /// The mean time from a completion to the next request.
    pub think_time: Duration,
    /// The mean distance from one request to the next.
    pub seek_bytes: u64,
    pub in_flight: usize,
    pub last_finish: Option<Instant>,
    /// A bit for each of the last 32 requests, set if it was a seek.
    seeks: u32,
    last_end: Option<u64>,
}

impl Habits {
    pub fn arrive(&mut self, now: Instant, request: &Request) {
        if let Some(finish) = self.last_finish {
            let think =
                if self.in_flight == 0 { now.since(finish).min(LONGEST_THINK) } else { Duration::ZERO };
            self.think_time = (self.think_time * 7 + think) / 8;
        }
        let distance = self.last_end.map_or(0, |end| end.abs_diff(request.offset));
        self.seek_bytes = self.seek_bytes - self.seek_bytes / 8 + distance / 8;
        self.seeks = self.seeks << 1 | u32::from(distance > SEEK_BYTES);
        self.last_end = Some(request.offset.saturating_add(request.len));
    }

    pub fn finish(&mut self, now: Instant) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.last_finish = Some(now);
    }

    /// Most of its requests are seeks.
    pub fn is_seeky(&self) -> bool {
        self.seeks.count_ones() > 16
    }

    /// When a wait of `window` for its next request ends. `None` while it has requests on the disk.
    pub fn idle_until(&self, window: Duration) -> Option<Instant> {
        (self.in_flight == 0).then(|| self.last_finish.unwrap_or_default() + window)
    }
}
