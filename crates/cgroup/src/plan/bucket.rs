//! An allowance that is enforced by holding tasks.

/// A task cannot be resumed on the dot, so this much unused allowance is kept even without a burst.
const SMOOTH_SECONDS: f64 = 0.1;
/// A hold lasts until this much can be spent, which bounds how often tasks are stopped.
const QUANTUM_SECONDS: f64 = 0.02;
/// I/O that the kernel is already throttling shows as debt. This much of it is no reason for a hold.
const KERNEL_QUEUE_BYTES: f64 = (4 << 20) as f64;

/// I/O is paid for after the fact, so no request is too large for it.
#[derive(Clone, Debug, Default)]
pub struct Bucket {
    pub per_second: f64,
    pub burst_seconds: f64,
    /// Whether the kernel enforces the same rate, in bytes or requests, on what it can see.
    pub backed: bool,
    credit: f64,
    is_holding: bool,
}

impl Bucket {
    /// It starts with its burst saved up.
    pub fn new(per_second: f64, burst_seconds: f64, backed: bool) -> Bucket {
        Bucket { per_second, burst_seconds, backed, credit: per_second * burst_seconds, is_holding: false }
    }

    pub fn spend(&mut self, seconds: f64, amount: f64) {
        let depth = self.per_second * self.burst_seconds.max(SMOOTH_SECONDS);
        self.credit = (self.credit + self.per_second * seconds).min(depth) - amount;
        let margin = if self.is_holding { self.per_second * QUANTUM_SECONDS } else { 0.0 };
        self.is_holding = self.credit + self.tolerance() < margin;
    }

    /// How long the tasks have yet to be held.
    pub fn wait_seconds(&self) -> f64 {
        let shortfall = QUANTUM_SECONDS - (self.credit + self.tolerance()) / self.per_second;
        if self.is_holding { shortfall.max(1e-4) } else { 0.0 }
    }

    pub fn can_pay(&self, amount: f64) -> bool {
        amount <= self.credit + self.tolerance()
    }

    /// Negative in debt.
    pub fn credit_seconds(&self) -> f64 {
        self.credit / self.per_second
    }

    fn tolerance(&self) -> f64 {
        if self.backed { self.per_second.min(KERNEL_QUEUE_BYTES) } else { 0.0 }
    }
}
