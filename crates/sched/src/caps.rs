//! Caps on bytes and requests.
//!
//! A cap is a clock: each dispatch moves `paid_until` on by the time that it is worth at the capped
//! rate, and the next may go once that moment has come. Paying afterwards means that no request is too
//! large to pass. The clock may trail the present by a bounded credit, so that a late timer or a
//! synchronous client's pause is made good later instead of lowering the rate.

use core::num::NonZeroU64;

use crate::request::Side;
use crate::time::{MILLISECOND, SECOND, nanos};
use crate::{GroupSettings, Rate};

/// The credit that even a smooth cap keeps: 1.5% of the second over which a rate must hold.
const SLACK_NS: u64 = 15 * MILLISECOND;
/// One dispatch uses no more of a byte cap than this, so that small requests get through in between.
const LONGEST_STEP_NS: u64 = 100 * MILLISECOND;

#[derive(Clone, Copy, Debug)]
struct Bucket {
    per_second: NonZeroU64,
    /// Signed, because credit can reach back to before the clock's start.
    paid_until_ns: i64,
    /// What rounding left over, in nanoseconds times `per_second`.
    remainder: u64,
    /// What the earlier parts of the client's current request were worth.
    request_ns: u64,
    /// Credit for a pause after a request of many parts. Rates hold give or take a request.
    pause_ns: u64,
}

impl Bucket {
    /// A bucket at a new rate. It owes at most one step of what `old` owed, so a change holds at once.
    fn at(rate: Option<NonZeroU64>, old: Option<Self>, now: u64) -> Option<Self> {
        let per_second = rate?;
        let paid_until_ns = match old {
            Some(old) if old.per_second == per_second => return Some(old),
            Some(old) => old.paid_until_ns.min((now + LONGEST_STEP_NS) as i64),
            None => i64::MIN,
        };
        Some(Self { per_second, paid_until_ns, remainder: 0, request_ns: 0, pause_ns: 0 })
    }

    fn charge(&mut self, now: u64, amount: u64, continues: bool, credit_ns: u64, stretch: f64) {
        let earliest = now as i64 - (credit_ns + self.pause_ns) as i64;
        let scaled = (amount * SECOND).saturating_add(self.remainder);
        let worth_ns = ((scaled / self.per_second) as f64 / stretch) as u64;
        self.remainder = scaled % self.per_second;
        self.paid_until_ns = self.paid_until_ns.max(earliest).saturating_add(worth_ns as i64);
        self.pause_ns = if continues { self.request_ns.min(SECOND) } else { 0 };
        self.request_ns = self.pause_ns + worth_ns;
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Limit {
    bytes: Option<Bucket>,
    requests: Option<Bucket>,
}

impl Limit {
    fn at(rate: Rate, old: Self, now: u64) -> Self {
        Self {
            bytes: Bucket::at(rate.bytes_per_second, old.bytes, now),
            requests: Bucket::at(rate.iops, old.requests, now),
        }
    }
}

/// All the caps of one group.
#[derive(Clone, Debug, Default)]
pub(crate) struct Caps {
    sides: [Limit; 2],
    total: Limit,
    burst_ns: u64,
    /// The watermark lets the group run at this many times its caps.
    pub stretch: f64,
}

impl Caps {
    /// The caps in `settings`, carrying on from `old`. `None` if there are none.
    pub fn new(settings: &GroupSettings, old: Option<&Self>, now: u64) -> Option<Self> {
        let (max, old) = (settings.max, old.cloned().unwrap_or_default());
        (max != Default::default()).then(|| Self {
            sides: [Limit::at(max.read, old.sides[0], now), Limit::at(max.write, old.sides[1], now)],
            total: Limit::at(max.total, old.total, now),
            burst_ns: nanos(settings.burst).min(1 << 60),
            stretch: 1.0,
        })
    }

    /// When the next dispatch of this side may go.
    pub fn opens_at(&self, side: Side) -> u64 {
        let limits = [&self.sides[side as usize], &self.total];
        let buckets = limits.into_iter().flat_map(|limit| [&limit.bytes, &limit.requests]).flatten();
        buckets.map(|bucket| bucket.paid_until_ns.max(0) as u64).max().unwrap_or(0)
    }

    /// The most bytes that one dispatch should carry.
    pub fn step_bytes(&self, side: Side) -> u64 {
        let buckets = [&self.sides[side as usize].bytes, &self.total.bytes].into_iter().flatten();
        let step = |bucket: &Bucket| bucket.per_second.get() / (SECOND / LONGEST_STEP_NS);
        buckets.map(step).min().map_or(u64::MAX, |bytes| (bytes as f64 * self.stretch) as u64)
    }

    /// Pays for a dispatch that starts `requests` of the client's requests.
    pub fn charge(&mut self, now: u64, side: Side, [bytes, requests]: [u64; 2], least_credit_ns: u64) {
        let credit_ns = self.burst_ns.max(SLACK_NS).max(least_credit_ns);
        for limit in [&mut self.sides[side as usize], &mut self.total] {
            for (bucket, amount) in [(&mut limit.bytes, bytes), (&mut limit.requests, requests)] {
                if let Some(bucket) = bucket {
                    bucket.charge(now, amount, requests == 0, credit_ns, self.stretch);
                }
            }
        }
    }
}
