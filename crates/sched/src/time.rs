use core::ops::Add;
use core::time::Duration;

/// A moment on the caller's clock, which never runs backwards. It may start anywhere below 2^62 ns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(u64);

impl Instant {
    /// The moment this many nanoseconds after the clock's start.
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since the clock's start.
    pub const fn as_nanos(self) -> u64 {
        self.0
    }

    /// The time since `earlier`, or zero if that is later.
    pub const fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    /// Stops at the end of time instead of overflowing.
    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)))
    }
}

pub(crate) const MICROSECOND: u64 = 1_000;
pub(crate) const MILLISECOND: u64 = 1_000_000;
pub(crate) const SECOND: u64 = 1_000_000_000;

pub(crate) fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// Moves `mean` towards `value` by the part `weight` of the way.
#[inline]
pub(crate) fn blend(mean: &mut f64, value: f64, weight: f64) {
    *mean += (value - *mean) * weight;
}

/// The weight with which `elapsed_ns` of news enters a mean over about `span_ns`.
pub(crate) fn weight(elapsed_ns: f64, span_ns: u64) -> f64 {
    elapsed_ns / (elapsed_ns + span_ns as f64)
}
