//! Solo speeds, measured for each kind of load while one tenant has the disk to itself.
//!
//! Tenants with a like load share a profile. One measurement then serves a thousand of them, and its
//! error cannot change their ratio.

use alloc::vec::Vec;

use crate::rounds::LONGEST_SEEK_NS;
use crate::shape::Shape;
use crate::time::{SECOND, blend};

/// When all are in use, a new kind of load joins the nearest.
const MOST_PROFILES: usize = 64;
/// A tenant leaves its profile only when it is this far from it, so that noise does not move it about.
const LEAVING_DISTANCE: f64 = 1.5;
const DRIFTING_DISTANCE: f64 = 2.0;
/// A profile that nobody has used for this long may be replaced.
const UNUSED_NS: u64 = 2 * SECOND;

/// A sample within this part of the mean confirms it.
const AGREEMENT: f64 = 0.15;
/// By the number of samples in a row that agreed. In the long run, measuring a profile takes 1% of the time.
const SPACINGS: [u64; 5] = [20, 20, 50, 75, 100];
/// A profile's first samples are taken without delay.
const EARLY_SAMPLES: u32 = 2;
/// Samples of writes are dropped if more than this part of their work may be another's.
const NEGLIGIBLE: f64 = 0.05;
/// A sample needs about this many requests' work, though their sizes vary.
const LEAST_REQUESTS: f64 = 2.0;
/// A hop says nothing of a visit that is not this many times as long.
const VISIT_PER_HOP: f64 = 2.5;
/// Each sample leaves the earlier ones this part of their weight.
const MEMORY: f64 = 0.7;

/// Work that was done with the disk to itself.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sample {
    pub units: f64,
    pub busy_ns: f64,
}

/// What makes one witness later than another after the same writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Witness {
    /// Its own time is not known, so it is part of the lateness.
    Unmeasured,
    /// Its own time includes a seek.
    Random,
    Sequential,
}

#[derive(Debug, Default)]
pub(crate) struct Profile {
    shape: Shape,
    pub ns_per_unit: Option<f64>,
    /// As the last probe found it, if the disk served its requests in order.
    pub in_order_ns_per_unit: Option<f64>,
    /// The work that its mean rests on.
    evidence_units: f64,
    /// A hop's work after its first write, and the time from that write's reply to the witness's.
    hop: Option<(Sample, Witness)>,
    /// How late the witness of its last probe was.
    pub late_ns: f64,
    /// A probe of it has given no sample.
    pub has_failed: bool,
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
    unsettled: Option<Sample>,
}

impl Profile {
    /// Measurements are this many times their length apart: close at first or after a surprise, then rare.
    pub fn spacing(&self) -> u64 {
        if self.is_new() { 1 } else { SPACINGS[(self.agreed as usize).min(SPACINGS.len() - 1)] }
    }

    pub fn is_new(&self) -> bool {
        self.samples < EARLY_SAMPLES
    }

    /// Notes a hop, after which a witness was `late_ns` late.
    pub fn on_hop(&mut self, sample: Sample, late_ns: f64, witness: Witness) {
        let mut hop = Sample { units: sample.units, busy_ns: (sample.busy_ns + late_ns).max(0.0) };
        if let Some((before, _)) = self.hop.filter(|hop| hop.1 == witness) {
            hop = Sample {
                units: (hop.units + before.units) / 2.0,
                busy_ns: (hop.busy_ns + before.busy_ns) / 2.0,
            };
        }
        (self.hop, self.late_ns) = (Some((hop, witness)), self.late_ns.max(late_ns));
    }

    fn learn(&mut self, now: u64, sample: Sample) {
        let value = sample.busy_ns / sample.units;
        let mean = self.ns_per_unit.get_or_insert(value);
        let agrees = (value / *mean - 1.0).abs() < AGREEMENT;
        // A hiccup only ever slows a sample down, so a much quicker one is the more credible.
        // A shallow load feels every one.
        let is_quicker = value < *mean && (!agrees || !self.shape.is_bulk() && value < 0.97 * *mean);
        let units = sample.units * if is_quicker { 3.0 } else { 1.0 };
        self.evidence_units = MEMORY * self.evidence_units + units;
        blend(mean, value.min(*mean * 3.0), units / self.evidence_units);
        self.samples = self.samples.saturating_add(1);
        self.agreed = if agrees { self.agreed.saturating_add(1) } else { 0 };
        self.due = now + self.length_ns * self.spacing();
    }
}

#[derive(Debug, Default)]
pub(crate) struct Profiles {
    pub all: Vec<Profile>,
    /// When a kind of load last appeared that had not lately been there.
    pub changed: u64,
    is_tainted: bool,
    unsampled_ns: f64,
}

impl Profiles {
    pub fn save(&self) -> impl Iterator<Item = f64> {
        let numbers = |it: &Profile| {
            let (samples, length_ns) = (it.samples.into(), it.length_ns as f64);
            let own = [it.ns_per_unit?, it.evidence_units, it.late_ns, samples, it.agreed.into(), length_ns];
            Some([it.shape.save(), own])
        };
        self.all.iter().filter_map(numbers).flatten().flatten()
    }

    pub fn load(now: u64, numbers: &[f64]) -> Self {
        let profile = |&[shape, own]: &[[f64; 6]; 2]| {
            let [ns_per_unit, evidence_units, late_ns, samples, agreed, length_ns] = own;
            let mut profile = Profile {
                shape: Shape::load(shape),
                ns_per_unit: Some(ns_per_unit).filter(|ns| *ns > 0.0),
                evidence_units,
                late_ns,
                samples: samples as u32,
                agreed: agreed as u32,
                length_ns: SECOND.min(length_ns as u64),
                used: now,
                ..Profile::default()
            };
            profile.due = now + profile.length_ns * profile.spacing();
            profile
        };
        let all = numbers.as_chunks().0.as_chunks().0.iter().take(MOST_PROFILES).map(profile);
        Self { all: all.collect(), ..Self::default() }
    }

    /// The profile for a tenant that had `current` and now has this shape.
    pub fn choose(&mut self, now: u64, current: Option<usize>, shape: Shape) -> usize {
        let has_drifted =
            current.is_some_and(|index| self.all[index].shape.distance(&shape) < DRIFTING_DISTANCE);
        let index = self.find(now, current, shape);
        let profile = &mut self.all[index];
        if !has_drifted && (profile.samples == 0 && profile.used == now || profile.used + UNUSED_NS <= now) {
            self.changed = now;
        }
        profile.used = now;
        index
    }

    fn find(&mut self, now: u64, current: Option<usize>, shape: Shape) -> usize {
        let distance = |index: usize| self.all[index].shape.distance(&shape);
        if let Some(index) = current.filter(|&index| distance(index) < LEAVING_DISTANCE) {
            // Like loads that began differently come together in the best known profile.
            let is_better =
                |&other: &usize| self.all[other].samples > self.all[index].samples && distance(other) < 1.0;
            return (0..self.all.len()).find(is_better).unwrap_or(index);
        }
        let nearest = (0..self.all.len()).min_by(|&a, &b| distance(a).total_cmp(&distance(b)));
        if let Some(index) = nearest.filter(|&index| distance(index) < 1.0) {
            return index;
        }
        // A load that has only drifted goes on with what is known, until one probe has replaced that.
        let drifted =
            current.filter(|&index| distance(index) < DRIFTING_DISTANCE && self.all[index].samples > 0);
        let new = Profile {
            shape,
            ns_per_unit: drifted.and_then(|index| self.all[index].ns_per_unit),
            in_order_ns_per_unit: None,
            evidence_units: 0.0,
            hop: None,
            late_ns: 0.0,
            has_failed: false,
            samples: u32::from(drifted.is_some()),
            due: now,
            length_ns: 0,
            agreed: 0,
            used: now,
            unsettled: None,
        };
        if self.all.len() < MOST_PROFILES {
            self.all.push(new);
            return self.all.len() - 1;
        }
        let oldest = (0..self.all.len()).min_by_key(|&index| self.all[index].used).unwrap_or(0);
        if self.all[oldest].used + UNUSED_NS > now {
            return nearest.unwrap_or(oldest);
        }
        self.all[oldest] = new;
        oldest
    }

    /// Adds a sample, which counts from the next [`settle`](Self::settle).
    pub fn record(&mut self, index: usize, sample: Sample) {
        let unsettled = self.all[index].unsettled.get_or_insert_default();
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

    /// Forgets the recorded samples.
    pub fn discard(&mut self) {
        self.all.iter_mut().for_each(|profile| profile.unsettled = None);
        (self.is_tainted, self.unsampled_ns) = (false, 0.0);
    }

    /// Notes that writes with no sample have joined those of the recorded ones in the disk's cache.
    pub fn taint(&mut self) {
        self.is_tainted = true;
    }

    pub fn unsettled_ns(&self) -> f64 {
        self.all.iter().filter_map(|profile| profile.unsettled).map(|sample| sample.busy_ns).sum()
    }

    /// Notes a writer's turn that follows another's, and whose first write, of `units`, took `first_ns`. If the
    /// cache had room, the write and its seek are still to come, though no sample counts them.
    pub fn on_relay(&mut self, index: usize, units: u64, first_ns: f64, longest_seek_ns: f64) {
        let profile = &self.all[index];
        let (ns_per_unit, hop) =
            (profile.ns_per_unit.unwrap_or(0.0), profile.hop.map(|hop| hop.0).unwrap_or_default());
        let seek_ns = (hop.busy_ns - ns_per_unit * (hop.units + profile.shape.units)) / 2.0;
        let due_ns = seek_ns.clamp(0.0, longest_seek_ns) + ns_per_unit * units as f64;
        self.unsampled_ns += (due_ns - first_ns).max(0.0);
    }

    /// Learns from the recorded samples of writes, after which a witness was `late_ns` late.
    ///
    /// Coming and going costs a long visit as much as a hop, so the difference between the two is pure work.
    pub fn settle_writes(&mut self, now: u64, late_ns: f64, witness: Witness, is_probe: bool) {
        let mut waiting = (0..self.all.len()).filter_map(|index| Some((index, self.all[index].unsettled?)));
        let Some((index, sample)) = waiting.next() else { return self.discard() };
        let (is_shared, whole_ns) = (self.is_tainted || waiting.next().is_some(), self.unsettled_ns());
        let profile = &mut self.all[index];
        let guess =
            Sample { units: 0.0, busy_ns: sample.busy_ns / sample.units.max(1.0) * profile.shape.units };
        let usable = profile.hop.filter(|(hop, _)| sample.units >= VISIT_PER_HOP * hop.units);
        let hop = usable.map_or(guess, |hop| hop.0);
        let work_ns = sample.busy_ns + late_ns - self.unsampled_ns - hop.busy_ns;
        let hidden_ns =
            (work_ns * sample.units / (sample.units - hop.units).max(1.0) - sample.busy_ns).max(0.0);
        if is_shared {
            // The hidden work may be any one's, so only those beside whose samples it is negligible count.
            let least_ns = (late_ns - guess.busy_ns) / NEGLIGIBLE;
            for profile in &mut self.all {
                profile.unsettled.take_if(|sample| sample.busy_ns < least_ns);
            }
            return self
                .settle(now, (late_ns - guess.busy_ns).max(0.0) * self.unsettled_ns() / whole_ns.max(1.0));
        }
        let doubt_ns = match usable {
            _ if is_probe => 0.0,
            Some((_, earlier)) if earlier == witness => self.unsampled_ns / 3.0,
            Some((hop, _)) => self.unsampled_ns / 3.0 + (hop.busy_ns / 2.0).min(LONGEST_SEEK_NS / 2.0),
            None => hidden_ns,
        };
        if is_probe {
            profile.late_ns = late_ns;
        }
        if doubt_ns > NEGLIGIBLE * (whole_ns + hidden_ns) {
            return self.discard();
        }
        self.settle(now, hidden_ns);
    }

    /// Learns from the recorded samples, which left `hidden_ns` of work in the disk between them.
    pub fn settle(&mut self, now: u64, hidden_ns: f64) {
        let stretch = 1.0 + hidden_ns / self.unsettled_ns().max(1.0);
        (self.is_tainted, self.unsampled_ns) = (false, 0.0);
        for profile in self.all.iter_mut() {
            let is_enough = |sample: &Sample| {
                sample.busy_ns > 0.0 && sample.units >= LEAST_REQUESTS * profile.shape.units
            };
            let Some(Sample { units, busy_ns }) = profile.unsettled.take().filter(is_enough) else {
                continue;
            };
            profile.learn(now, Sample { units, busy_ns: busy_ns * stretch });
        }
    }
}
