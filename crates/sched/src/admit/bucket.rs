//! One rate of a cap.
//!
//! It is a clock: each dispatch moves `paid_until` on by the time that it is worth at the capped rate, and
//! the next may go once that moment has come. Paying afterwards means that no request is too large to
//! pass. The clock may trail the present by a bounded credit, so that a late timer or a synchronous
//! client's pause is made good later instead of lowering the rate.

use core::num::NonZeroU64;

use crate::tuning::{PERIOD, RATE_SPAN};
use crate::units::Time;

#[derive(Clone, Copy, Debug)]
pub(super) struct Bucket {
    per_second: f64,
    paid_until: Time,
    /// What the client's current request has been worth so far.
    request: Time,
    /// Credit for a pause after a request of many parts. Rates hold give or take a request.
    pause: Time,
}

impl Bucket {
    /// A bucket at a new rate. It owes at most one step of what `old` owed, so a change holds at once.
    pub fn at(rate: Option<NonZeroU64>, old: Option<Self>, now: Time) -> Option<Self> {
        let per_second = rate?.get() as f64;
        let paid_until = match old {
            Some(old) if old.per_second == per_second => return Some(old),
            Some(old) => old.paid_until.min(now + PERIOD),
            None => Time::LONG_AGO,
        };
        Some(Self { per_second, paid_until, request: Time::ZERO, pause: Time::ZERO })
    }

    pub fn opens_at(&self) -> Time {
        self.paid_until
    }

    /// The most that one dispatch should take, so that small requests get through in between.
    pub fn step(&self) -> f64 {
        self.per_second * PERIOD.in_seconds()
    }

    /// `continues` says that the dispatch starts no request.
    pub fn pay(&mut self, now: Time, amount: f64, continues: bool, credit: Time) {
        let worth = Time::seconds(amount / self.per_second);
        self.paid_until = self.paid_until.max(now - credit - self.pause) + worth;
        self.pause = if continues { self.request.min(RATE_SPAN) } else { Time::ZERO };
        self.request = self.pause + worth;
    }
}
