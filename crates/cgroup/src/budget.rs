//! Keeps a loop's use of the CPU within a part of one core, however much there is to watch.

use std::time::{Duration, Instant};

/// It can be spent at once, as when a job starts or is first caught.
const RESERVE_SECONDS: f64 = 0.015;
/// A tenant never goes unwatched for longer.
const LONGEST_REST_SECONDS: f64 = 0.1;

pub struct CpuBudget {
    part: f64,
    saved_seconds: f64,
    /// The time, and this thread's CPU time, at the last call.
    seen: (Instant, Duration),
}

impl CpuBudget {
    pub fn new(part: f64) -> CpuBudget {
        CpuBudget { part, saved_seconds: RESERVE_SECONDS, seen: (Instant::now(), crate::cpu_time()) }
    }

    /// Takes in this thread's work since the last call, and returns `pause` or a longer one.
    pub fn stretch(&mut self, pause: Duration) -> Duration {
        let (then, cpu_before) = std::mem::replace(&mut self.seen, (Instant::now(), crate::cpu_time()));
        let work = self.seen.1.saturating_sub(cpu_before).as_secs_f64();
        let saved = self.saved_seconds + self.part * (self.seen.0 - then).as_secs_f64() - work;
        self.saved_seconds = saved.clamp(-RESERVE_SECONDS, RESERVE_SECONDS);
        // A debt is paid off bit by bit, so that one costly look leaves no long gap.
        let rest = -self.saved_seconds / RESERVE_SECONDS * 2.0 * work / self.part;
        pause.max(Duration::from_secs_f64(rest.clamp(0.0, LONGEST_REST_SECONDS)))
    }
}
