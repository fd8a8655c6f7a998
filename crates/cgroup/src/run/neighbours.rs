//! Whether anybody else is using a disk.
//!
//! Reads that are not the tenant's are somebody else's. Writes may be its own journal's, so they count only if
//! they go on while it stands still.

use crate::tasks::Entry;
use crate::traffic::Flow;

/// They are assumed to stay this long for each sign of them, so that a stray request costs little.
const LINGER_SECONDS: f64 = 0.05;
const MAX_LINGER_SECONDS: f64 = 0.4;
/// Once a pause has shown the disk to be empty, unexplained writes are the tenant's for so long that pauses
/// take only this part of its time, within these bounds.
const PAUSED_PART: f64 = 0.03;
const TRUST_SECONDS: (f64, f64) = (0.4, 3.0);

#[derive(Default)]
pub struct Neighbours {
    linger_seconds: f64,
    trust_seconds: f64,
    /// How long it has been in doubt.
    doubt_seconds: Option<f64>,
    /// Unexplained reads that the tenant's counters may yet claim, as when a brief child is reaped.
    stray_bytes: f64,
}

impl Neighbours {
    pub fn update(&mut self, seconds: f64, entry: &Entry) {
        let has_read = self.stray_bytes > entry.charged[Flow::ReadBytes];
        self.stray_bytes = entry.unexplained[Flow::ReadBytes];
        let has_written = entry.unexplained[Flow::WriteBytes] > 0.0;
        let is_sign = has_read || has_written && entry.is_still;
        let linger_seconds =
            (self.linger_seconds - seconds).max(0.0) + if is_sign { LINGER_SECONDS } else { 0.0 };
        self.linger_seconds = linger_seconds.min(MAX_LINGER_SECONDS);
        self.trust_seconds -= seconds;
        let is_new_doubt = has_written && self.trust_seconds <= 0.0;
        self.doubt_seconds = self.doubt_seconds.map(|it| it + seconds).or(is_new_doubt.then_some(0.0));
        if entry.is_verdict {
            self.end_doubt();
        }
    }

    pub fn is_present(&self) -> bool {
        self.linger_seconds > 0.0
    }

    /// Whether the tenant should stand still for a moment.
    pub fn is_in_doubt(&self) -> bool {
        self.doubt_seconds.is_some() && !self.is_present()
    }

    pub fn end_doubt(&mut self) {
        if let Some(seconds) = self.doubt_seconds.take().filter(|_| !self.is_present()) {
            self.trust_seconds = (seconds / PAUSED_PART).clamp(TRUST_SECONDS.0, TRUST_SECONDS.1);
        }
    }
}
