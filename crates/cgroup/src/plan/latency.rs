//! Judges latency targets by the daemon's own test reads, since the kernel times no cgroup's requests.

use std::collections::VecDeque;

const WINDOW_SECONDS: f64 = 10.0;
/// Steering looks at a shorter time than the promise does.
const RECENT_SECONDS: f64 = 1.5;
/// Holding others back as far as allowed must cut the tail by a fifth within this long.
const TRIAL_SECONDS: f64 = 3.0;
const REST_SECONDS: f64 = 30.0;

#[derive(Debug, Default)]
pub struct Latency {
    now_seconds: f64,
    /// When each read ended, and how long it took.
    samples: VecDeque<(f64, f64)>,
    /// The tail when others were first held back for it.
    tail_before: Option<f64>,
    tightest_seconds: f64,
    resting_until: f64,
    wary_until: f64,
}

impl Latency {
    pub fn observe(&mut self, seconds: f64, reads: &[f64]) {
        self.now_seconds += seconds;
        self.samples.extend(reads.iter().map(|&latency| (self.now_seconds, latency)));
        while self.samples.front().is_some_and(|(at, _)| self.now_seconds - at > WINDOW_SECONDS) {
            self.samples.pop_front();
        }
    }

    pub fn p99_seconds(&self) -> Option<f64> {
        self.tail(WINDOW_SECONDS, 0.01)
    }

    fn tail(&self, seconds: f64, part: f64) -> Option<f64> {
        let recent = self.samples.iter().filter(|(at, _)| self.now_seconds - at <= seconds);
        let mut latencies: Vec<f64> = recent.map(|(_, latency)| *latency).collect();
        latencies.sort_by(|a, b| b.total_cmp(a));
        latencies.get((latencies.len() as f64 * part) as usize).copied()
    }

    /// The target over the recent tail: under 1 asks for others to be held back. `is_tightest` says that
    /// they already are, as far as a target may.
    pub fn attainment(&mut self, seconds: f64, target_seconds: Option<f64>, is_tightest: bool) -> f64 {
        let tail = self.tail(RECENT_SECONDS, 0.02).filter(|_| self.now_seconds >= self.resting_until);
        let (Some(target), Some(tail)) = (target_seconds, tail) else {
            (self.tail_before, self.wary_until) = (None, 0.0);
            return f64::INFINITY;
        };
        let mut attained = 0.85 * target / tail;
        if attained < 1.0 {
            self.wary_until = self.now_seconds + REST_SECONDS;
        } else if self.now_seconds < self.wary_until {
            // A tail turns up suddenly, so the others are let back slowly.
            attained = attained.min(1.03);
        }
        self.tightest_seconds =
            if is_tightest && attained < 1.0 { self.tightest_seconds + seconds } else { 0.0 };
        if attained < 1.0 {
            self.tail_before = Some(
                self.tail_before.map_or(tail, |before| if is_tightest { before } else { before.max(tail) }),
            );
        }
        if self.tightest_seconds > TRIAL_SECONDS && self.tail_before.is_some_and(|before| tail > 0.8 * before)
        {
            self.resting_until = self.now_seconds + REST_SECONDS;
        }
        attained
    }
}
