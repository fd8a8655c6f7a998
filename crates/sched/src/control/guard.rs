//! A latency target becomes a pace for the others.
//!
//! A tenant that is mostly absent cannot clock the others' work with its own round trips. They are paced
//! by the clock instead, in small pieces, so that the disk holds little whenever it arrives.

use crate::Op;
use crate::tuning::{FREE_PACE, KEPT, LATE_PART, PACE_CUT, SLOWEST_PACE, SMOOTHING, SURPRISE, WAY, WINDOW};
use crate::units::{Time, blend};

#[derive(Clone, Copy, Debug, Default)]
pub struct Guard {
    target: Time,
    pace: f64,
    slowest: f64,
    /// Recent latencies over the target: the last, and a slowly falling maximum.
    load: f64,
    peak: f64,
    last_cut: Time,
    /// What its requests take with the disk to itself, as far as is known.
    unloaded: Time,
    /// The slowest pace has been tried, so `unloaded` is near the truth.
    has_tried: bool,
    /// When the write came that the next flush makes durable.
    last_write: Time,
    /// The part of its requests that are such flushes.
    commits: f64,
}

impl Guard {
    pub fn stated(target: Time) -> Self {
        let (last_cut, last_write) = (Time::LONG_AGO, Time::LONG_AGO);
        Self { target, slowest: SLOWEST_PACE, pace: 1.0, peak: 1.0, last_cut, last_write, ..Self::default() }
    }

    /// For the time that light tenants wait behind writes in the disk's cache. It may cost the others a little.
    /// Test: a light reader needs no settings.
    pub fn implied() -> Self {
        Self { slowest: KEPT, ..Self::stated(WINDOW.wall()) }
    }

    pub fn pace(&self) -> f64 {
        self.pace
    }

    pub fn target(&self) -> Time {
        self.target
    }

    /// The time that each request may take and the pace, unless no pace can meet the target.
    pub fn demand(&self) -> Option<(Time, f64)> {
        let is_futile = self.has_tried && self.unloaded > self.target;
        (!is_futile).then_some((self.target * (1.0 - self.commits), self.pace))
    }

    /// Steers by a request that came at `arrived`, and would have taken `unloaded` with the disk to itself.
    pub fn on_reply(&mut self, now: Time, op: Op, arrived: Time, unloaded: Time) {
        blend(&mut self.unloaded, unloaded, SMOOTHING);
        // A flush is timed from the write before it, as its client times the two.
        let write =
            core::mem::replace(&mut self.last_write, if op == Op::Write { arrived } else { Time::LONG_AGO });
        let is_commit = op == Op::Flush && arrived - write < self.target * 2.0;
        let began = if is_commit { write } else { arrived };
        blend(&mut self.commits, f64::from(is_commit), SMOOTHING);
        self.commits = self.commits.min(1.0 / 2.0);

        let load = (now - began) / (self.target * (1.0 - WAY * if is_commit { 2.0 } else { 1.0 }));
        let before = core::mem::replace(&mut self.load, load);
        self.peak = (self.peak * (1.0 - LATE_PART * 2.0)).max(load.min(SURPRISE));
        if load <= 1.0 {
            // In balance, the cuts of the late undo the rises of the rest. Far from the target it rises faster.
            let cuts = if self.last_cut > Time::LONG_AGO { 3.0 } else { 2.0 };
            let rise = if self.peak < 1.0 - PACE_CUT * cuts {
                SMOOTHING / 2.0
            } else {
                LATE_PART / self.pace.min(1.0)
            };
            self.pace *= 1.0 + PACE_CUT * rise;
        } else if began >= self.last_cut && load >= before {
            // While latency falls from one request to the next, the last cut is still at work.
            (self.pace, self.last_cut) = (self.pace.min(1.0) * (1.0 - PACE_CUT), now);
        }
        self.has_tried |= self.pace <= self.slowest;
        self.pace = self.pace.clamp(self.slowest, FREE_PACE);
    }
}
