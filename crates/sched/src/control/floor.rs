//! A floor becomes the share that it needs.
//!
//! That is the part of its solo speed that the floor is, raised for as long as the group falls short.

use core::num::NonZeroU64;

use super::Usage;
use crate::tuning::{DEMAND_SPAN, FLOOR_MARGIN, MOST_BOOST, RATE_SPAN};
use crate::units::{Time, blend};
use crate::{Rate, Rates};

/// What the hungry tenants at and below a group want.
#[derive(Clone, Copy, Debug, Default)]
pub struct Want {
    /// Their work, and their pauses.
    pub progress: Time,
    /// By side.
    pub waits: [bool; 2],
}

#[derive(Debug, Default)]
pub struct Floor {
    /// Recent means, as parts of the time: its progress, how long its work would last at the floor on
    /// reads, on writes and on both, and for how long each of these has been wanted.
    progress: f64,
    worth: [f64; 3],
    wanted: [f64; 3],
    /// The integral of its shortfall.
    boost: f64,
    /// What it has had of its floor over the last second or so.
    shortfall: f64,
    /// The floor that it is furthest behind.
    binding: Option<usize>,
}

/// How long this work would last at `rate`, by the measure in which it falls shortest.
fn worth(rate: Rate, bytes: f64, requests: f64) -> Option<Time> {
    let worth = |rate: Option<NonZeroU64>, amount: f64| Some(Time::seconds(amount / rate?.get() as f64));
    [worth(rate.bytes_per_second, bytes), worth(rate.iops, requests)].into_iter().flatten().reduce(Time::min)
}

impl Floor {
    pub fn review(&mut self, elapsed: Time, round: Time, rates: &Rates, usage: &Usage, want: Want) {
        let (Usage { bytes, requests, .. }, [reads, writes]) = (usage, want.waits);
        let worths = [
            worth(rates.read, bytes[0], requests[0]),
            worth(rates.write, bytes[1], requests[1]),
            worth(rates.total, bytes[0] + bytes[1], requests[0] + requests[1]),
        ];
        let span = DEMAND_SPAN + round * 2.0;
        let news = elapsed.weight_in(span);
        blend(&mut self.progress, want.progress / elapsed, news);
        for (kind, waits) in [reads, writes, reads || writes].into_iter().enumerate() {
            blend(&mut self.worth[kind], worths[kind].map_or(0.0, |worth| worth / elapsed), news);
            blend(&mut self.wanted[kind], f64::from(waits && worths[kind].is_some()), news);
        }
        // A side that is mostly idle gets what it asks for, however hungry the other is.
        let wanted = (0..3).filter(|&kind| self.wanted[kind] > 1.0 / 2.0);
        self.binding = wanted.min_by(|&a, &b| self.worth[a].total_cmp(&self.worth[b]));
        let got = self.binding.and_then(|kind| worths[kind]).unwrap_or(elapsed * FLOOR_MARGIN * 2.0);
        self.boost += (1.0 + self.boost) * ((elapsed - got / FLOOR_MARGIN) / span).min(1.0);
        self.boost = self.boost.clamp(0.0, MOST_BOOST);
        let lack = if self.binding.is_some() { 1.0 - got / elapsed } else { 0.0 };
        blend(&mut self.shortfall, lack, elapsed.weight_in(RATE_SPAN + round * 2.0));
    }

    /// The part of the disk that it needs. Above 1, floors that do not fit still keep their ratio.
    pub fn need(&self) -> f64 {
        let need = |kind: usize| self.progress / self.worth[kind].max(f32::EPSILON.into());
        self.binding.map_or(0.0, need) * FLOOR_MARGIN * (1.0 + self.boost)
    }

    /// Whether the writes of its tenants should go before their reads.
    pub fn lacks_writes(&self) -> bool {
        self.binding == Some(1) && self.boost > 0.0
    }

    /// The part of its floors that the disk can meet.
    pub fn scale(&self) -> f64 {
        if self.boost > MOST_BOOST / 2.0 { (1.0 - self.shortfall).clamp(0.0, 1.0) } else { 1.0 }
    }
}
