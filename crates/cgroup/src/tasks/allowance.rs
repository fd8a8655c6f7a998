//! What a tenant may still do under its caps. I/O is paid for after the fact, so no request is too large.

use super::process_io::WRITEBACK_BYTES;
use crate::traffic::{Amount, Bound, Flow, recency};

/// A task cannot be resumed on the dot, so this much unused allowance is kept even without a burst.
pub const SMOOTH_SECONDS: f64 = 0.1;
/// A hold starts at this much debt and lasts until as much is saved, which bounds how often tasks are stopped.
const SWING_SECONDS: f64 = 0.05;
/// The kernel keeps dirty data for about this long.
const SPARE_SECONDS: f64 = 30.0;

#[derive(Clone, Debug)]
pub struct Bucket {
    pub bound: Bound,
    /// It was given a burst.
    pub saves_up: bool,
    /// The most that can be saved.
    pub depth_seconds: f64,
    /// Negative in debt.
    credit: f64,
    /// Paid for data that was deleted before it reached the disk. The next temporary file can have it.
    spare: f64,
    is_holding: bool,
}

impl Bucket {
    /// Negative in debt.
    pub fn credit_seconds(&self) -> f64 {
        self.credit / self.bound.per_second
    }

    pub fn set_credit_seconds(&mut self, seconds: f64) {
        self.credit = seconds * self.bound.per_second;
    }

    fn spend(&mut self, seconds: f64, amount: f64, deleted: f64) {
        let rate = self.bound.per_second;
        self.spare = self.spare * (1.0 - recency(seconds, SPARE_SECONDS)) + deleted;
        let depth = rate * self.depth_seconds;
        self.credit = (self.credit + rate * seconds).min(depth);
        // Its tasks go on by themselves when the wait is over, so some of `amount` may have come after that.
        self.is_holding &= self.credit_seconds() < SWING_SECONDS;
        let credit = (self.credit - amount).min(depth);
        let repaid = self.spare.min(-credit).max(0.0);
        (self.credit, self.spare) = (credit + repaid, self.spare - repaid);
        let is_relieved = amount < 0.0 || deleted > 0.0;
        self.is_holding = self.is_holding && !is_relieved || self.credit_seconds() < -SWING_SECONDS;
    }

    fn wait_seconds(&self) -> f64 {
        if self.is_holding { SWING_SECONDS - self.credit_seconds() } else { 0.0 }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Allowance {
    pub buckets: Vec<Bucket>,
}

impl Allowance {
    /// The `saving` bounds have a burst, and start with it saved up. A bound that stays keeps its credit or debt.
    pub fn set(&mut self, saving: &[Bound], burst_seconds: f64, steady: &[Bound]) {
        let bucket = |bound: Bound, saves_up: bool| {
            let burst_seconds = if saves_up { burst_seconds } else { 0.0 };
            let (depth_seconds, credit) =
                (burst_seconds.max(SMOOTH_SECONDS), bound.per_second * burst_seconds);
            match self.buckets.iter().find(|it| (it.bound.flows, it.saves_up) == (bound.flows, saves_up)) {
                Some(earlier) => Bucket { bound, depth_seconds, ..*earlier },
                None => Bucket { bound, saves_up, depth_seconds, credit, spare: 0.0, is_holding: false },
            }
        };
        let saving = saving.iter().map(|&bound| bucket(bound, true));
        self.buckets = saving.chain(steady.iter().map(|&bound| bucket(bound, false))).collect();
    }

    /// Lets so much be saved, until it is next set.
    pub fn deepen(&mut self, seconds: f64) {
        self.buckets.iter_mut().for_each(|it| it.depth_seconds = it.depth_seconds.max(seconds));
    }

    /// `deleted` had been paid for, and will never reach the disk.
    pub fn spend(&mut self, seconds: f64, amount: &Amount, deleted: &Amount) {
        for bucket in &mut self.buckets {
            bucket.spend(seconds, amount.sum(bucket.bound.flows), deleted.sum(bucket.bound.flows));
        }
    }

    /// How long reads, and writes, have yet to wait.
    pub fn wait_seconds(&self) -> [f64; 2] {
        [0, 1].map(|side| {
            let covering = self.buckets.iter().filter(|bucket| bucket.bound.sides()[side]);
            covering.map(Bucket::wait_seconds).fold(0.0, f64::max)
        })
    }

    /// How far the tenant is ahead of its caps.
    pub fn debt_seconds(&self) -> f64 {
        self.buckets.iter().map(|bucket| -bucket.credit_seconds()).fold(0.0, f64::max)
    }

    /// How long it could go on at `speed` before it would have to wait.
    pub fn room_seconds(&self, speed: &Amount) -> f64 {
        let room = |bucket: &Bucket| {
            let (rate, excess) =
                (bucket.bound.per_second, speed.sum(bucket.bound.flows) - bucket.bound.per_second);
            (bucket.credit + bucket.spare + rate * SWING_SECONDS).max(0.0) / excess.max(1e-9)
        };
        self.buckets.iter().map(room).fold(f64::INFINITY, f64::min)
    }

    /// A little more than it may write before it has to wait.
    pub fn room_bytes(&self) -> Option<f64> {
        let seconds = self.buckets.iter().map(Bucket::credit_seconds).reduce(f64::min)?;
        Some((seconds + 2.0 * SWING_SECONDS) * self.write_rate()?)
    }

    pub fn write_rate(&self) -> Option<f64> {
        write_rate(self.buckets.iter().map(|bucket| &bucket.bound))
    }
}

/// The bytes a second that may be written back, if there is a bound on them.
pub fn write_rate<'a>(bounds: impl IntoIterator<Item = &'a Bound>) -> Option<f64> {
    let bytes = |bound: &Bound| if bound.flows.contains(&Flow::WriteBytes) { 1.0 } else { WRITEBACK_BYTES };
    bounds.into_iter().filter(|it| it.sides()[1]).map(|it| it.per_second * bytes(it)).reduce(f64::min)
}
