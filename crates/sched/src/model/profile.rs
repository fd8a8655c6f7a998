//! Solo speeds, one for each kind of load, and how far each can be trusted.
//!
//! Tenants with a like load share a profile. One measurement then serves a thousand of them, and its
//! error cannot change their ratio.

use alloc::vec::Vec;

use super::samples::{Sample, Samples};
use super::shape::Shape;
use super::visits::Visits;
use crate::tuning::{BULK_UNITS, FIRST_DOUBT, LONGEST_SPELL, MOST_PROFILES, PERIOD, RECENT, REQUEST_UNITS};
use crate::units::{SoloTime, Time};

#[derive(Debug, Default)]
pub(crate) struct Profile {
    shape: Shape,
    /// From the spacing of its replies.
    answered: Samples,
    /// From a writer's first dispatch until a read showed that the disk had stored it all.
    stored: Visits,
    used: Time,
    probes: u32,
    /// Whether the last probe was a visit, how many have brought nothing, and when the next may come.
    is_visited: bool,
    misses: u32,
    retry: Time,
}

impl Profile {
    /// The solo time of a unit of work, once it has been measured.
    pub fn per_unit(&self) -> Option<SoloTime> {
        let replied = if self.shape.hides_work() { self.answered.median() } else { self.answered.per_unit() };
        let Some(answered) = replied else { return self.stored.per_unit() };
        // What storing takes counts if it is longer by more than its error.
        let stored =
            self.stored.per_unit().filter(|_| self.shape.hides_work()).unwrap_or_default().max(answered);
        let (excess, doubt) = (1.0 - answered / stored, self.stored.doubt(self.stored.taken()));
        Some(if excess * excess > doubt.min(FIRST_DOUBT * FIRST_DOUBT) * 2.0 { stored } else { answered })
    }

    /// The square of the likely error in [`per_unit`](Self::per_unit), as a part of it.
    pub fn doubt(&self, now: Time, has_witness: bool) -> f64 {
        let (answered, stored) = (self.answered.doubt(now), self.stored.doubt(now));
        match self.shape.hides_work() {
            true if !has_witness => answered.min(stored),
            true => stored,
            false => answered,
        }
    }

    pub fn may_probe(&self, now: Time) -> bool {
        self.misses == 0 || now >= self.retry
    }

    /// Notes that a probe begins. If it is to be a visit, returns its part of the usual length.
    pub fn on_probe(&mut self, now: Time, has_witness: bool) -> Option<f64> {
        self.retry = now + (PERIOD * f64::from(1 << self.misses.min(16))).min(LONGEST_SPELL);
        (self.misses, self.probes) = (self.misses + 1, self.probes.wrapping_add(1));
        self.is_visited = has_witness && self.shape.hides_work();
        self.is_visited.then_some(if self.probes.is_multiple_of(2) { 1.0 / 4.0 } else { 1.0 })
    }

    pub fn on_answered(&mut self, now: Time, sample: Sample) {
        self.answered.add(now, sample);
        self.misses = if self.is_visited { self.misses } else { 0 };
        if now > self.stored.taken() + LONGEST_SPELL {
            self.stored = Visits::default();
        }
    }

    pub fn on_stored(&mut self, now: Time, sample: Sample) {
        self.stored.add(now, sample);
        self.misses = 0;
    }

    /// Its shape, its mean sample, and its line.
    fn numbers(&self) -> impl Iterator<Item = f64> + use<> {
        let (mean, stored) = (self.answered.mean(), self.stored.per_unit().unwrap_or_default());
        let times = [mean.time, stored, self.stored.cost()].map(SoloTime::in_seconds);
        self.shape.numbers().into_iter().chain([mean.units]).chain(times)
    }

    fn from_numbers(numbers: [f64; 10], taken: Time) -> Self {
        let [shape @ .., units, time, stored, cost] = numbers;
        let [time, stored, cost] = [time, stored, cost].map(SoloTime::seconds);
        // A wrong price must not keep a tenant waiting for long.
        let most = PERIOD.alone() / REQUEST_UNITS;
        let (time, stored, cost) = (time.min(most * units), stored.min(most), cost.min(PERIOD.alone()));
        let mut profile = Self { shape: Shape::from_numbers(shape), used: taken, ..Self::default() };
        if units >= 1.0 && time >= Time::TICK.alone() {
            profile.answered.restore(taken, Sample { units, time });
        }
        if stored * BULK_UNITS >= Time::TICK.alone() {
            profile.stored.restore(taken, stored, cost);
        }
        profile
    }
}

#[derive(Debug, Default)]
pub(crate) struct Profiles {
    pub all: Vec<Profile>,
}

impl Profiles {
    pub fn save(&self) -> impl Iterator<Item = f64> {
        self.all.iter().flat_map(Profile::numbers)
    }

    /// `None` if the numbers are not whole profiles. Each counts as measured at `taken`.
    pub fn load(numbers: &[f64], taken: Time) -> Option<Self> {
        let (all, []) = numbers.as_chunks() else { return None };
        let profiles = all.iter().map(|&numbers| Profile::from_numbers(numbers, taken));
        (all.len() <= MOST_PROFILES).then(|| Self { all: profiles.collect() })
    }

    /// The profile for a tenant that had `current` and now has this shape.
    pub fn choose(&mut self, now: Time, current: Option<usize>, shape: &Shape) -> usize {
        // Those who hide work are measured in another way.
        let like = |it: &&Profile| it.shape.hides_work() == shape.hides_work();
        let distance =
            |index: usize| self.all.get(index).filter(like).map_or(f64::MAX, |it| it.shape.distance(shape));
        // The first that fits, so that like loads that began differently come together.
        let fitting = (0..self.all.len()).find(|&index| distance(index) < 1.0);
        // It leaves only one that it is well away from, so that noise does not move it about.
        let kept = current.filter(|&index| distance(index) < 2.0);
        let index = fitting.into_iter().chain(kept).min().unwrap_or_else(|| self.add(now, shape));
        let profile = &mut self.all[index];
        // The first few requests say little of a load.
        (profile.used, profile.shape) =
            (now, if profile.per_unit().is_some() { profile.shape } else { *shape });
        index
    }

    /// When all are in use, a new kind of load joins the nearest.
    fn add(&mut self, now: Time, shape: &Shape) -> usize {
        let new = Profile { shape: *shape, ..Profile::default() };
        if self.all.len() < MOST_PROFILES {
            self.all.push(new);
            return self.all.len() - 1;
        }
        let least = |key: &dyn Fn(&Profile) -> f64| {
            (0..MOST_PROFILES).min_by(|&a, &b| key(&self.all[a]).total_cmp(&key(&self.all[b]))).unwrap_or(0)
        };
        let oldest = least(&|profile| profile.used.in_seconds());
        if now - self.all[oldest].used < RECENT {
            return least(&|profile| profile.shape.distance(shape));
        }
        self.all[oldest] = new;
        oldest
    }

    /// The best bytes, and small random requests, a second among measured loads with this part of reads.
    pub fn best_speeds(&self, since: Time, reads: f64) -> [Option<f64>; 2] {
        let mut best = [None::<f64>; 2];
        for profile in self.all.iter().filter(|it| it.used >= since && it.shape.is_bulk()) {
            let (shape, Some(per_unit)) = (profile.shape, profile.per_unit()) else { continue };
            let units = 1.0 / per_unit.in_seconds();
            let (slot, speed) = match shape.bytes_per_unit() {
                _ if (shape.reads - reads).abs() + shape.flushes + shape.trims > f64::EPSILON => continue,
                part if part > 3.0 / 4.0 => (0, units * part),
                part if part < 1.0 / 4.0 && shape.jumps > 1.0 / 2.0 => (1, units / shape.units),
                _ => continue,
            };
            best[slot] = Some(best[slot].map_or(speed, |other| other.max(speed)));
        }
        best
    }
}
