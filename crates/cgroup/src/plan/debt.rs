//! How far a cgroup is behind a rate, in seconds of that rate.

/// A debt is made up over this long.
const REPAY_SECONDS: f64 = 2.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Debt {
    /// Negative while it is ahead.
    seconds: f64,
    /// What one request is worth. The debt swings by this much even at exactly the rate.
    grain_seconds: f64,
}

impl Debt {
    pub fn of(seconds: f64) -> Debt {
        Debt { seconds, grain_seconds: 0.0 }
    }

    /// Notes a step. `done` and `grain` are in seconds of the rate. What lies beyond `bounds` is forgiven.
    pub fn settle(&mut self, seconds: f64, done: f64, grain: f64, bounds: (f64, f64)) {
        self.grain_seconds = grain;
        self.seconds = (self.seconds + seconds - done).clamp(bounds.0 - grain, bounds.1 + grain);
    }

    /// The part that the size of its requests does not explain.
    pub fn seconds(&self) -> f64 {
        self.seconds - self.seconds.clamp(-self.grain_seconds, self.grain_seconds)
    }

    /// The factor on the rate that makes up for the debt.
    pub fn repayment(&self) -> f64 {
        1.0 + self.seconds() / REPAY_SECONDS
    }
}
