//! The latest measurements of one quantity, and what they agree on.

use crate::tuning::{DOUBT_GROWS, FIRST_DOUBT, PROFILE_SAMPLES, SURPRISE};
use crate::units::{SoloTime, Time};

/// Work that was done with the disk to itself.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sample {
    pub units: f64,
    pub time: SoloTime,
}

impl Sample {
    fn per_unit(&self) -> SoloTime {
        self.time / self.units
    }
}

/// Samples far from the median are left out: a stall of the host spoils one, and a changed disk soon outvotes the old.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Samples {
    ring: [Sample; PROFILE_SAMPLES],
    added: usize,
    taken: Time,
    mean: Sample,
    median: SoloTime,
    /// The square of the mean's likely error, as a part of it.
    doubt: f64,
}

impl Samples {
    /// Of no units while there is no sample.
    pub fn mean(&self) -> Sample {
        self.mean
    }

    pub fn per_unit(&self) -> Option<SoloTime> {
        (self.added > 0).then(|| self.mean.per_unit())
    }

    /// For samples that can also be far too quick.
    pub fn median(&self) -> Option<SoloTime> {
        (self.added > 0).then_some(self.median)
    }

    /// The square of the likely error, which grows with age.
    pub fn doubt(&self, now: Time) -> f64 {
        let drift = (now - self.taken) / DOUBT_GROWS;
        if self.added > 0 { self.doubt + drift * drift } else { f64::INFINITY }
    }

    /// Starts from a saved mean, which a few new samples confirm or outvote.
    pub fn restore(&mut self, taken: Time, mean: Sample) {
        (0..PROFILE_SAMPLES / 4).for_each(|_| self.add(taken, mean));
    }

    pub fn add(&mut self, now: Time, sample: Sample) {
        debug_assert!(sample.units > 0.0 && sample.time > SoloTime::ZERO);
        self.ring[self.added % PROFILE_SAMPLES] = sample;
        (self.added, self.taken) = (self.added + 1, now);
        let (mut ring, count) = (self.ring, self.added.min(PROFILE_SAMPLES));
        let all = &mut ring[..count];
        all.sort_unstable_by(|a, b| a.per_unit().in_seconds().total_cmp(&b.per_unit().in_seconds()));
        self.median = all[count / 2].per_unit();
        // Others can only slow a sample down, so the typical one is a third of the way up, by work.
        let mut left = all.iter().map(|it| it.units).sum::<f64>() / 3.0;
        let typical = all.iter().find(|it| {
            left -= it.units;
            left <= 0.0
        });
        let median = typical.unwrap_or(&sample).per_unit();
        let is_near = |it: &&Sample| (1.0 / SURPRISE..=SURPRISE).contains(&(it.per_unit() / median));
        let (near, count) = (all.iter().filter(is_near), all.iter().filter(is_near).count() as f64);
        let sum = near
            .clone()
            .fold(Sample::default(), |a, b| Sample { units: a.units + b.units, time: a.time + b.time });
        self.mean = Sample { units: sum.units / count, time: sum.time / count };
        let errors = near.map(|it| (it.time - sum.per_unit() * it.units) / self.mean.time);
        let spread: f64 = errors.map(|error| error * error).sum();
        // A first sample may be far out, and so may all the old ones if the newest is not like them.
        let surprise = if is_near(&&sample) { 0.0 } else { 2.0 * FIRST_DOUBT * FIRST_DOUBT };
        self.doubt = spread / (count * count) + (1.0 / (count * count * count * count)).max(surprise);
    }
}
