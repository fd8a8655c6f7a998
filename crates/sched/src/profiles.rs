//! Solo speeds, measured for each kind of load while one tenant has the disk to itself.
//!
//! Tenants with a like load share a profile. One measurement then serves a thousand of them, and its
//! error cannot change their ratio.

use alloc::vec::Vec;

use crate::shape::Shape;
use crate::time::{SECOND, blend};

/// When all are in use, a new kind of load joins the nearest.
const MOST_PROFILES: usize = 64;
/// A tenant leaves its profile only when it is this far from it, so that noise does not move it about.
const LEAVING_DISTANCE: f64 = 1.5;
/// A profile that nobody has used for this long may be replaced.
const UNUSED_NS: u64 = 2 * SECOND;

/// A sample within this part of the mean confirms it. One that does not is followed up as soon as the
/// `UNSURE`th would be.
const AGREEMENT: f64 = 0.15;
const UNSURE: u32 = 2;
/// By the number of samples that agreed. In the long run, measuring a profile takes 1% of the time.
const SPACINGS: [u64; 5] = [4, 4, 12, 36, 100];
/// Hidden work that adds more than this cannot be split among different loads, so their samples are dropped.
const NEGLIGIBLE_STRETCH: f64 = 1.05;

/// Work that was done with the disk to itself.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sample {
    pub units: f64,
    pub busy_ns: f64,
}

#[derive(Debug)]
pub(crate) struct Profile {
    shape: Shape,
    pub ns_per_unit: Option<f64>,
    /// As the last probe found it, if the disk served its requests in order.
    pub in_order_ns_per_unit: Option<f64>,
    /// How often it has been measured.
    pub samples: u32,
    /// When it should be measured again.
    pub due: u64,
    /// How long a measurement takes.
    pub length_ns: u64,
    /// How many samples in a row have agreed with it.
    agreed: u32,
    pub used: u64,
    /// Samples that wait to hear how much of their work was still in the disk's write cache.
    unsettled: Sample,
}

impl Profile {
    /// Measurements are this many times their length apart: close at first or after a surprise, then rare.
    pub fn spacing(&self) -> u64 {
        SPACINGS[(self.agreed.max(self.samples.min(UNSURE)) as usize).min(SPACINGS.len() - 1)]
    }
}

#[derive(Debug, Default)]
pub(crate) struct Profiles {
    pub all: Vec<Profile>,
    /// When a new kind of load last appeared.
    pub changed: u64,
}

impl Profiles {
    /// The profile for a tenant that had `current` and now has this shape.
    pub fn choose(&mut self, now: u64, current: Option<usize>, shape: Shape) -> usize {
        let distance = |index: usize| self.all[index].shape.distance(&shape);
        if let Some(index) = current.filter(|&index| distance(index) < LEAVING_DISTANCE) {
            return index;
        }
        let nearest = (0..self.all.len()).min_by(|&a, &b| distance(a).total_cmp(&distance(b)));
        if let Some(index) = nearest.filter(|&index| distance(index) < 1.0) {
            return index;
        }
        let unsettled = Sample::default();
        let new = Profile {
            shape,
            ns_per_unit: None,
            in_order_ns_per_unit: None,
            samples: 0,
            due: now,
            length_ns: 0,
            agreed: 0,
            used: now,
            unsettled,
        };
        if self.all.len() < MOST_PROFILES {
            self.changed = now;
            self.all.push(new);
            return self.all.len() - 1;
        }
        let oldest = (0..self.all.len()).min_by_key(|&index| self.all[index].used).unwrap_or(0);
        if self.all[oldest].used + UNUSED_NS > now {
            return nearest.unwrap_or(oldest);
        }
        (self.all[oldest], self.changed) = (new, now);
        oldest
    }

    /// Adds a sample, which counts from the next [`settle`](Self::settle).
    pub fn record(&mut self, index: usize, sample: Sample) {
        let unsettled = &mut self.all[index].unsettled;
        unsettled.units += sample.units;
        unsettled.busy_ns += sample.busy_ns;
    }

    /// The best bytes and small random requests a second among loads of only this side, lately in use.
    pub fn best_speeds(&self, now: u64, writes: f64) -> [Option<f64>; 2] {
        let recent = self
            .all
            .iter()
            .filter(|p| p.used + UNUSED_NS > now && p.shape.writes == writes && p.shape.is_bulk());
        let speeds = recent.filter_map(|profile| Some((profile.shape, 1e9 / profile.ns_per_unit?)));
        let is_small = |shape: &Shape| shape.bytes_per_unit() < 0.25 && shape.is_random();
        [
            speeds
                .clone()
                .filter(|(shape, _)| shape.bytes_per_unit() > 0.75)
                .map(|(shape, units)| units * shape.bytes_per_unit())
                .reduce(f64::max),
            speeds
                .filter(|(shape, _)| is_small(shape))
                .map(|(shape, units)| units / shape.units)
                .reduce(f64::max),
        ]
    }

    pub fn discard(&mut self) {
        self.all.iter_mut().for_each(|profile| profile.unsettled = Sample::default());
    }

    pub fn unsettled_ns(&self) -> f64 {
        self.all.iter().map(|profile| profile.unsettled.busy_ns).sum()
    }

    /// Learns from the recorded samples, which left `hidden_ns` of work in the disk between them.
    pub fn settle(&mut self, now: u64, hidden_ns: f64) {
        let stretch = 1.0 + hidden_ns / self.unsettled_ns().max(1.0);
        let is_waiting = |profile: &Profile| profile.unsettled.units > 0.0;
        let is_unclear =
            stretch > NEGLIGIBLE_STRETCH && self.all.iter().filter(|p| is_waiting(p)).count() > 1;
        for profile in self.all.iter_mut().filter(|profile| is_waiting(profile)) {
            let sample = core::mem::take(&mut profile.unsettled);
            if is_unclear {
                continue;
            }

            let value = sample.busy_ns * stretch / sample.units;
            let mean = profile.ns_per_unit.get_or_insert(value);
            // A hiccup only ever slows a sample down, so a quicker one is the more credible.
            let least_weight = if value < *mean { 0.4 } else { 0.25 };
            let agrees = (value / *mean - 1.0).abs() < AGREEMENT;
            profile.samples = profile.samples.saturating_add(1);
            blend(mean, value.min(*mean * 3.0), (1.0 / f64::from(profile.samples)).max(least_weight));
            profile.agreed =
                if agrees { profile.agreed.saturating_add(1) } else { profile.agreed.min(UNSURE) };
            profile.due = now + profile.length_ns * profile.spacing();
        }
    }
}
