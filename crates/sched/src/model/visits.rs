//! How long a disk takes to store a writer's work: the slope of a line through visits of different lengths.
//!
//! Each visit also pays for coming and going, which is where the line meets its axis.

use super::samples::Sample;
use crate::tuning::{DOUBT_GROWS, LONGEST_PROBE, PROFILE_SAMPLES, SURPRISE};
use crate::units::{SoloTime, Time};

#[derive(Clone, Copy, Debug, Default)]
struct Line {
    per_unit: SoloTime,
    cost: SoloTime,
    /// The square of the slope's likely error, as a part of it.
    doubt: f64,
}

impl Line {
    /// By least squares. A few visits say little of the cost, so a light one at the origin steadies them.
    fn through(samples: impl Iterator<Item = Sample> + Clone) -> Self {
        let sum = |term: &dyn Fn(f64, f64) -> f64| {
            samples.clone().map(|it| term(it.units, it.time.in_seconds())).sum::<f64>()
        };
        let (count, units, time) = (sum(&|_, _| 1.0), sum(&|units, _| units), sum(&|_, time| time));
        let weight = count + 1.0 / (4.0 * count);
        let spread = sum(&|units, _| units * units) - units * units / weight;
        let slope = ((sum(&|units, time| units * time) - units * time / weight) / spread)
            .clamp(time / units / 4.0, time / units);
        let cost = (time - slope * units) / weight;
        let errors = sum(&|units, time| (time - cost - slope * units) * (time - cost - slope * units));
        let scatter = errors / (count - 2.0).max(1.0 / 2.0);
        let doubt = scatter / (spread * slope * slope) + 1.0 / (count * count * count * count);
        Self { per_unit: SoloTime::seconds(slope), cost: SoloTime::seconds(cost), doubt }
    }

    fn is_near(&self, sample: &Sample) -> bool {
        (1.0 / SURPRISE..=SURPRISE).contains(&(sample.time / (self.cost + self.per_unit * sample.units)))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Visits {
    ring: [Sample; 2 * PROFILE_SAMPLES],
    added: usize,
    taken: Time,
    line: Option<Line>,
    /// How many of the latest were far from the line.
    surprises: usize,
}

impl Visits {
    pub fn per_unit(&self) -> Option<SoloTime> {
        self.line.map(|line| line.per_unit)
    }

    pub fn cost(&self) -> SoloTime {
        self.line.map_or(SoloTime::ZERO, |line| line.cost)
    }

    pub fn taken(&self) -> Time {
        self.taken
    }

    /// The square of the likely error, which grows with age.
    pub fn doubt(&self, now: Time) -> f64 {
        let drift = (now - self.taken) / DOUBT_GROWS;
        self.line.map_or(f64::INFINITY, |line| line.doubt + drift * drift)
    }

    /// Starts from a saved line, which a few new visits confirm or outvote.
    pub fn restore(&mut self, taken: Time, per_unit: SoloTime, cost: SoloTime) {
        let long = (cost + LONGEST_PROBE.alone()) / per_unit;
        for units in [long, long / 4.0].into_iter().cycle().take(PROFILE_SAMPLES / 2) {
            self.add(taken, Sample { units, time: cost + per_unit * units });
        }
    }

    pub fn add(&mut self, now: Time, sample: Sample) {
        debug_assert!(sample.units > 0.0 && sample.time > SoloTime::ZERO);
        self.surprises =
            if self.line.is_some_and(|line| !line.is_near(&sample)) { self.surprises + 1 } else { 0 };
        // A stall of the host spoils one visit, and a changed disk all of them.
        if self.surprises > PROFILE_SAMPLES / 4 {
            *self = Self::default();
        }
        self.ring[self.added % self.ring.len()] = sample;
        (self.added, self.taken) = (self.added + 1, now);
        let all = self.ring[..self.added.min(self.ring.len())].iter().copied();
        let rough = Line::through(all.clone());
        let near = all.filter(|sample| rough.is_near(sample));
        let count = near.clone().count();
        let whole = if count > 0 { Line::through(near.clone()) } else { rough };
        // A long visit that a stall has spoiled pulls the line so near that it passes for sound. Test: seed 416.
        let without = |skip| Line::through(near.clone().take(skip).chain(near.clone().skip(skip + 1)));
        let is_better = |it: &Line| it.per_unit < whole.per_unit && it.doubt * SURPRISE < whole.doubt;
        self.line = (0..count).filter(|_| count > 4).map(without).find(is_better).or(Some(whole));
    }
}
