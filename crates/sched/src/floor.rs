//! Floors: a group that is behind its floor is charged less, until it is not.
//!
//! The discount starts from the share that the floor would need if groups took turns, and feedback on
//! what the group really gets corrects it.

use crate::shares::Activity;
use crate::tenant::Usage;
use crate::time::{MILLISECOND, blend, weight};
use crate::{Rate, Rates};

/// A group is held to its floor times this, so that every single second meets it.
const MARGIN: f64 = 1.06;
/// Being behind by this much time raises the level by one.
pub(crate) const RESPONSE_NS: f64 = 60.0 * MILLISECOND as f64;
/// At this level floors weigh up to 64 times as much as all else, which leaves the others over 1% of their shares.
const HIGHEST_LEVEL: f64 = 3.0;
const LOWEST_LEVEL: f64 = -1.2;
const LEAST_WAITING: f64 = 0.5;

#[derive(Debug, Default)]
pub(crate) struct Floor {
    /// The integral of its shortfall.
    level: f64,
    response_ns: f64,
    /// Decaying sums of its solo time, and of how long each side's work would last at the floors.
    solo_ns: f64,
    worth_ns: [f64; 3],
    /// How long ago each side was last wanted.
    unwanted_ns: [f64; 2],
    /// The part of its hungry time for which each side has lately been waiting.
    waiting: [f64; 2],
    /// What it has lately got, over its floor.
    met: f64,
    /// How long it has been far behind, which is how far back `met` looks.
    short_ns: f64,
    /// The share that it would need if groups took turns.
    pub need: f64,
    /// Writes are further behind than reads.
    pub lacks_writes: bool,
}

/// How long this work would last at `rate`, by the measure in which it falls shortest.
fn worth_ns(rate: Rate, bytes: u64, requests: u64) -> Option<f64> {
    let amounts = [(rate.bytes_per_second, bytes), (rate.iops, requests)];
    let worth =
        |(rate, amount): (Option<core::num::NonZeroU64>, u64)| Some(amount as f64 * 1e9 / rate?.get() as f64);
    amounts.into_iter().filter_map(worth).reduce(f64::min)
}

impl Floor {
    pub fn new() -> Self {
        Self { met: 1.0, waiting: [1.0; 2], ..Self::default() }
    }

    pub fn review(&mut self, rates: &Rates, activity: &Activity, elapsed_ns: f64, response_ns: f64) {
        let Activity { usage, wants, waiting, short: hungry, .. } = *activity;
        let Usage { bytes, requests, .. } = usage;
        if core::mem::replace(&mut self.response_ns, response_ns) < response_ns / 2.0 {
            // Turns have begun, in which a surplus or a debt from mixing would take seconds to work off.
            self.level = self.level.clamp(0.0, 0.7);
        }
        for (unwanted_ns, wanted) in self.unwanted_ns.iter_mut().zip(wants) {
            *unwanted_ns = if wanted { 0.0 } else { *unwanted_ns + elapsed_ns };
        }
        let news = weight(elapsed_ns, 5 * response_ns as u64);
        for (part, waits) in self.waiting.iter_mut().zip(waiting).filter(|_| hungry) {
            blend(part, f64::from(u8::from(waits)), news);
        }
        // A side that is mostly idle gets what it asks for, however hungry the other is.
        let wanted = |side: usize| self.unwanted_ns[side] < response_ns && self.waiting[side] > LEAST_WAITING;
        let worths = [
            worth_ns(rates.read, bytes[0], requests[0]).filter(|_| wanted(0)),
            worth_ns(rates.write, bytes[1], requests[1]).filter(|_| wanted(1)),
            worth_ns(rates.total, bytes[0] + bytes[1], requests[0] + requests[1]),
        ];
        blend(&mut self.solo_ns, usage.solo_ns, news);
        for (sum, worth) in self.worth_ns.iter_mut().zip(worths) {
            blend(sum, worth.unwrap_or(0.0), news);
        }
        let binding = (0..3).filter(|&kind| worths[kind].is_some());
        let binding = binding.min_by(|&a, &b| self.worth_ns[a].total_cmp(&self.worth_ns[b]));
        self.lacks_writes = binding == Some(1) && self.level > LOWEST_LEVEL;
        let got_ns = binding.and_then(|kind| worths[kind]).unwrap_or(f64::INFINITY);
        let got_ns = if hungry { got_ns } else { got_ns.max(MARGIN * elapsed_ns) };
        self.level =
            (self.level + (elapsed_ns - got_ns / MARGIN) / response_ns).clamp(LOWEST_LEVEL, HIGHEST_LEVEL);
        let met = if got_ns.is_finite() { got_ns / elapsed_ns } else { 1.0 };
        self.short_ns = if self.level > HIGHEST_LEVEL / 2.0 { self.short_ns + elapsed_ns } else { 0.0 };
        blend(
            &mut self.met,
            met,
            weight(elapsed_ns, self.short_ns.clamp(response_ns / 4.0, 20.0 * response_ns) as u64),
        );
        self.need = binding
            .map_or(0.0, |kind| MARGIN * self.solo_ns / self.worth_ns[kind].max(self.solo_ns / 1e3).max(1.0));
    }

    /// The share to give it, where `total_need` is the sum of all floors' needs.
    pub fn claim(&self, total_need: f64) -> f64 {
        let root = 1.0 + self.level.abs();
        // The others keep their weights, so the floors' weight is the odds of their need.
        let odds = self.need / total_need.max(1.0) / (1.0 - total_need.min(0.75));
        odds * if self.level > 0.0 { root * root } else { 1.0 / (root * root) }
    }

    /// The part of its floors that the disk can meet.
    pub fn scale(&self) -> f64 {
        if self.level > HIGHEST_LEVEL / 2.0 && self.met < 0.98 { self.met } else { 1.0 }
    }
}
