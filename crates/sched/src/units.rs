//! The kinds of time that the scheduler counts in. They do not mix without a named conversion.

use core::iter::Sum;
use core::ops::{Add, AddAssign, Div, Mul, Sub, SubAssign};
use core::time::Duration;

use crate::Instant;

/// Has whole numbers in the same order, which are quicker to compare.
pub(crate) trait Ranked {
    fn rank(self) -> u64;
    fn with_rank(rank: u64) -> Self;
}

macro_rules! unit {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
        pub struct $name(f64);

        #[allow(dead_code, reason = "no unit needs every one")]
        impl $name {
            pub const ZERO: Self = Self(0.0);
            pub const FOREVER: Self = Self(f64::INFINITY);

            pub const fn millis(millis: f64) -> Self {
                Self(millis * 1e6)
            }

            pub const fn seconds(seconds: f64) -> Self {
                Self(seconds * 1e9)
            }

            pub const fn in_seconds(self) -> f64 {
                self.0 / 1e9
            }

            pub fn min(self, other: Self) -> Self {
                if other < self { other } else { self }
            }

            pub fn max(self, other: Self) -> Self {
                if other > self { other } else { self }
            }
        }

        unit!(@ $name, Add add AddAssign add_assign +);
        unit!(@ $name, Sub sub SubAssign sub_assign -);

        impl Mul<f64> for $name {
            type Output = Self;
            fn mul(self, factor: f64) -> Self {
                Self(self.0 * factor)
            }
        }

        impl Div<f64> for $name {
            type Output = Self;
            fn div(self, divisor: f64) -> Self {
                Self(self.0 / divisor)
            }
        }

        impl Div for $name {
            type Output = f64;
            fn div(self, other: Self) -> f64 {
                self.0 / other.0
            }
        }

        impl Ranked for $name {
            fn rank(self) -> u64 {
                self.0.to_bits() ^ ((self.0.to_bits() as i64 >> 63) as u64 | 1 << 63)
            }

            fn with_rank(rank: u64) -> Self {
                Self(f64::from_bits(rank ^ ((!rank as i64 >> 63) as u64 | 1 << 63)))
            }
        }

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
                all.fold(Self::ZERO, Add::add)
            }
        }
    };
    (@ $name:ident, $op:ident $method:ident $assign:ident $assign_method:ident $sign:tt) => {
        impl $op for $name {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                Self(self.0 $sign other.0)
            }
        }

        impl $assign for $name {
            fn $assign_method(&mut self, other: Self) {
                self.0 = self.0 $sign other.0;
            }
        }
    };
}

unit! {
    /// Time on the wall. A moment is the time since the scheduler's first call.
    Time
}
unit! {
    /// How long a tenant's work takes when it has the disk to itself.
    SoloTime
}
unit! {
    /// How much of the disk's capacity a command takes, as the time in which it could do nothing else.
    DeviceTime
}
unit! {
    /// Solo time over a share: how long that work is meant to last.
    VirtualTime
}

impl Time {
    pub const LONG_AGO: Self = Self(f64::NEG_INFINITY);
    /// The clock's resolution.
    pub const TICK: Self = Self(1.0);

    /// For a tenant that paused, or had the disk to itself, for this long.
    pub fn alone(self) -> SoloTime {
        SoloTime(self.0)
    }

    /// For a disk that was full for this long.
    pub fn full(self) -> DeviceTime {
        DeviceTime(self.0)
    }

    /// The weight with which this much news enters a mean over about `span`.
    pub fn weight_in(self, span: Self) -> f64 {
        self / (self + span)
    }
}

impl SoloTime {
    pub fn wall(self) -> Time {
        Time(self.0)
    }

    /// Near the geometric mean: a float's bits are nearly its logarithm.
    pub fn halfway_to(self, other: Self) -> Self {
        Self(f64::from_bits(self.0.to_bits().midpoint(other.0.to_bits())))
    }

    pub fn at_share(self, share: f64) -> VirtualTime {
        VirtualTime(self.0 / share)
    }
}

impl DeviceTime {
    pub fn wall(self) -> Time {
        Time(self.0)
    }
}

impl VirtualTime {
    pub fn earns(self, share: f64) -> SoloTime {
        SoloTime(self.0 * share)
    }
}

impl From<Duration> for Time {
    fn from(duration: Duration) -> Self {
        Self(duration.as_nanos() as f64)
    }
}

impl From<Time> for Duration {
    fn from(time: Time) -> Self {
        Self::from_nanos(time.0 as u64)
    }
}

/// Counts from the caller's first moment, so that [`Time`] is exact wherever its clock starts.
#[derive(Debug, Default)]
pub(crate) struct Clock {
    origin: Option<Instant>,
}

impl Clock {
    pub fn start(&mut self, now: Instant) -> Time {
        self.origin.get_or_insert(now);
        self.read(now)
    }

    pub fn read(&self, now: Instant) -> Time {
        Time(now.as_nanos().saturating_sub(self.origin.unwrap_or(now).as_nanos()) as i64 as f64)
    }

    /// The first instant after `moment`.
    pub fn instant(&self, moment: Time) -> Instant {
        self.origin.unwrap_or_default() + Duration::from(moment + Time::TICK)
    }
}

/// Moves `mean` towards `value` by the part `weight` of the way.
pub(crate) fn blend<T>(mean: &mut T, value: T, weight: f64)
where
    T: Copy + AddAssign + Sub<Output = T> + Mul<f64, Output = T>,
{
    *mean += (value - *mean) * weight;
}
