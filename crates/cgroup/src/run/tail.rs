//! The time after a command's end, while its caps catch up with it and its data reaches the disk.

use std::time::{Duration, Instant};

use crate::tasks::{SMOOTH_SECONDS, Throttle};
use crate::traffic::{Bound, Flow};

/// Data that has been sent is waited for until the disk has done nothing for the first time, and for the second at most.
const LANDING: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(30));

#[derive(Clone, Copy)]
pub struct Tail {
    pub began: Instant,
    /// `None` if no cap has bound, so that its data is left to the kernel.
    paid_at: Option<Instant>,
    /// Part of the debt is for dirty data that the kernel has yet to charge.
    pub awaits_writeback: bool,
}

impl Tail {
    /// `cached_bytes` are charged when the kernel writes them, but what the job left unused in its `life` counts
    /// towards them.
    pub fn new(began: Instant, throttle: &Throttle, life: Duration, cached_bytes: f64) -> Tail {
        let caps = throttle.allowance.buckets.iter().map(|it| it.bound);
        let owed = |cap: Bound| {
            let unused = cap.per_second * life.as_secs_f64() - throttle.ledger.total.sum(cap.flows);
            (cached_bytes - unused.max(0.0)) / cap.per_second
        };
        let cached_seconds =
            caps.filter(|it| it.flows.contains(&Flow::WriteBytes)).map(owed).fold(0.0, f64::max);
        let debt = Duration::try_from_secs_f64(throttle.allowance.debt_seconds() + cached_seconds)
            .unwrap_or_default();
        let is_bound = throttle.is_bound() || debt.as_secs_f64() > SMOOTH_SECONDS;
        Tail {
            began,
            paid_at: is_bound.then(|| Instant::now() + debt),
            awaits_writeback: cached_seconds > 0.0,
        }
    }

    pub fn is_bound(&self) -> bool {
        self.paid_at.is_some()
    }

    /// How long the caps have yet to catch up.
    pub fn debt(&self, now: Instant) -> Duration {
        self.paid_at.map_or(Duration::ZERO, |paid_at| paid_at - now)
    }

    pub fn waited(&self, now: Instant) -> Duration {
        self.paid_at.map_or(Duration::ZERO, |paid_at| paid_at.min(now) - self.began)
    }

    pub fn has_landed(now: Instant, disk_busy_at: Instant) -> bool {
        now - disk_busy_at > LANDING.0
    }

    pub fn is_overdue(&self, now: Instant) -> bool {
        self.paid_at.is_none_or(|paid_at| now > paid_at + LANDING.1)
    }
}
