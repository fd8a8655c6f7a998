//! The caps of one command as they stand at the moment, and the kernel's limits that keep them.

use iofair_sched::{GroupSettings, Priority};

use super::boost::Boost;
use crate::load::Load;
use crate::tasks::{Allowance, SMOOTH_SECONDS};
use crate::traffic::{Amount, Bound, Flow, Limits, Speed, recency};

/// An idle command's part of the disk while others use it: a hundredth of an even share between two.
const IDLE_PART: f64 = 0.005;
const IDLE_MIN_BYTES_PER_SECOND: f64 = 32768.0;
const SPEED_SECONDS: f64 = 0.4;
/// A steered limit is halved for each so much debt, and doubled for as much credit, within these parts of the cap.
const HALVING_SECONDS: f64 = 0.1;
const PARTS: (f64, f64) = (1.0 / 64.0, 16.0);
/// The kernel lets a slice's allowance through at once, and read-ahead and write-back in still larger lumps.
const STEERED_DEPTH_SECONDS: f64 = 0.25;
const MAX_LUMP_BYTES: f64 = (16 << 20) as f64;

pub struct Pace {
    pub settings: GroupSettings,
    boost: Boost,
    speed: Speed,
    best_work: f64,
    is_yielding: bool,
    /// The most that the command has lately moved between two looks.
    lump_bytes: f64,
    /// How far it is ahead of half its present caps. Unlike a speed, this lasts from one large request to the next.
    hunger_seconds: f64,
}

impl Pace {
    pub fn new(settings: GroupSettings) -> Pace {
        Pace {
            settings,
            boost: Boost::default(),
            speed: Speed::default(),
            best_work: 0.0,
            is_yielding: false,
            lump_bytes: 0.0,
            hunger_seconds: 0.0,
        }
    }

    pub fn watches_disks(&self) -> bool {
        self.settings.watermark > 0.0 || self.is_idle()
    }

    pub fn is_idle(&self) -> bool {
        self.settings.priority == Priority::Idle
    }

    pub fn is_yielding(&self) -> bool {
        self.is_yielding
    }

    /// Notes the command's I/O in the last `seconds`.
    pub fn observe(&mut self, seconds: f64, charged: &Amount) {
        let seconds = seconds.max(1e-6);
        self.speed.blend(&charged.times(1.0 / seconds), recency(seconds, SPEED_SECONDS));
        self.lump_bytes *= 1.0 - recency(seconds, 10.0);
        self.lump_bytes = self.lump_bytes.max(charged.bytes().min(MAX_LUMP_BYTES));
        let caps = Bound::all(&self.settings.max).into_iter();
        let spent = caps.map(|cap| charged.sum(cap.flows) / cap.per_second).fold(0.0, f64::max);
        let earlier = if spent > 0.0 { self.hunger_seconds.min(SMOOTH_SECONDS) } else { self.hunger_seconds };
        self.hunger_seconds = (earlier + spent / self.boost.factor() - seconds / 2.0).max(0.0);
    }

    /// Follows the busiest disk that the command uses, some twenty times a second.
    pub fn steer(&mut self, seconds: f64, load: &Load) {
        let usage = if self.hunger_seconds > 0.0 { self.boost.factor() } else { 0.0 };
        self.boost.update(seconds, self.settings.watermark, load, usage, self.speed.total_work());
        self.best_work = self.best_work.max(load.speed.total_work());
    }

    /// Gives the allowance the present caps.
    pub fn apply(&mut self, allowance: &mut Allowance, has_neighbours: bool) {
        let (mut bounds, mut ceilings) =
            (Bound::all(&self.settings.max), Bound::of_total(self.settings.burst_max));
        bounds.iter_mut().chain(&mut ceilings).for_each(|bound| bound.per_second *= self.boost.factor());
        self.is_yielding = self.is_idle() && has_neighbours;
        if self.is_yielding {
            let part = (IDLE_PART * self.best_work).max(IDLE_MIN_BYTES_PER_SECOND);
            let caps = bounds.extract_if(.., |bound| bound.flows == Flow::BYTES);
            let per_second = caps.map(|cap| cap.per_second).fold(part, f64::min);
            bounds.push(Bound { flows: &Flow::BYTES, per_second });
        }
        allowance.set(&bounds, self.burst_seconds(), &ceilings);
    }

    fn burst_seconds(&self) -> f64 {
        if self.is_yielding { 0.0 } else { self.settings.burst.as_secs_f64() }
    }

    /// The limits for each of `disks` that the command uses. `is_seen` says whether they cover all the
    /// reads, and all the writes, that it is charged for.
    ///
    /// The kernel limits each direction of each disk alone, and keeps a cap on one of them exactly. A cap on more
    /// is kept by lowering all its limits while the command is in debt.
    pub fn limits(&self, allowance: &mut Allowance, disks: usize, is_seen: [bool; 2]) -> Limits {
        let mut rates = Speed::from_fn(|_| f64::INFINITY);
        let burst_seconds = self.burst_seconds();
        for bucket in &mut allowance.buckets {
            let Bound { flows, per_second } = bucket.bound;
            let ways =
                disks.max(1) * flows.iter().filter(|&&flow| self.speed[flow] > 0.02 * per_second).count();
            // The kernel hands out whole requests in slices of 100 ms, and drops the fractions.
            let mut rate =
                if bucket.bound.is_bytes() { per_second } else { (per_second / 10.0).ceil() * 10.0 };
            let is_exact = ways <= 1
                && rate <= 1.01 * per_second
                && (0..2).all(|side| is_seen[side] || !bucket.bound.sides()[side]);
            if bucket.saves_up && burst_seconds > SMOOTH_SECONDS && bucket.credit_seconds() > SMOOTH_SECONDS {
                // Saved credit is let out over a few looks, so that little more than it can be spent.
                rate *= 1.0 + bucket.credit_seconds() / SMOOTH_SECONDS;
            } else if is_exact {
                // Its debt is only requests that wait for the limit, or have waited.
                bucket.set_credit_seconds(bucket.credit_seconds().max(0.0));
            } else {
                let lump_seconds = if bucket.bound.is_bytes() { self.lump_bytes / per_second } else { 0.0 };
                bucket.depth_seconds = bucket.depth_seconds.max(STEERED_DEPTH_SECONDS).max(lump_seconds);
                let halvings = 1.0 - bucket.credit_seconds() / HALVING_SECONDS;
                rate *= (ways.max(2) as f64).powf(-halvings).clamp(PARTS.0, PARTS.1);
            }
            flows.iter().for_each(|&flow| rates[flow] = rates[flow].min(rate));
        }
        Limits::of(&rates)
    }
}
