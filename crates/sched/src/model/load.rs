//! What one tenant's work is worth.

use super::Model;
use super::costs::{Class, Costs, largest_piece};
use super::shape::{Observer, Shape};
use crate::Op;
use crate::queue::Taken;
use crate::tuning::{FIRST_DOUBT, SMALLEST_PIECE};
use crate::units::{DeviceTime, SoloTime, Time};

/// What a command is worth.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Price {
    pub work: SoloTime,
    /// What the work is sure to be worth.
    pub least: SoloTime,
    pub device: DeviceTime,
}

#[derive(Debug, Default)]
pub(crate) struct Load {
    pub observer: Observer,
    profile: Option<usize>,
    /// When it became what it is. Older requests may still be queued, and say nothing of it.
    since: Time,
    /// Solo time for a unit of work, if it has been measured.
    per_unit: Option<SoloTime>,
    /// That rests on more than one sample.
    is_sure: bool,
}

impl Load {
    pub fn shape(&self) -> &Shape {
        self.observer.shape()
    }

    pub fn profile(&self, arrived: Time) -> Option<usize> {
        self.profile.filter(|_| arrived >= self.since)
    }

    pub fn is_measured(&self) -> bool {
        self.per_unit.is_some()
    }

    pub fn is_sure(&self) -> bool {
        self.is_sure
    }

    pub fn review(&mut self, now: Time, model: &mut Model) {
        self.since = if self.observer.digest() { now } else { self.since };
        let index = model.profiles.choose(now, self.profile, self.shape());
        let profile = &model.profiles.all[index];
        (self.profile, self.is_sure) = (Some(index), profile.doubt(now, false) < FIRST_DOUBT);
        self.per_unit = profile.per_unit();
    }

    #[inline(always)]
    pub fn price(&self, costs: &Costs, taken: &Taken) -> Price {
        let ((latency, is_trusted), listed) = (costs.latency(taken.class), costs.device_time(taken.class));
        let pipelined = latency.alone() / self.shape().commands();
        let work = match self.per_unit {
            // Their cost does not follow their units.
            Some(per_unit) if matches!(taken.op, Op::Trim | Op::Zero) => {
                self.guess(listed, pipelined).max(per_unit * taken.units)
            }
            Some(per_unit) => per_unit * taken.units,
            None => self.guess(listed, pipelined),
        };
        let least =
            if is_trusted && taken.started == taken.ended { pipelined.min(work) } else { SoloTime::ZERO };
        Price { work, least, device: listed.min(work.wall().full()) }
    }

    /// The solo time of a usual request, before any cut.
    pub fn request_time(&self, costs: &Costs) -> SoloTime {
        let (shape, class) = (self.shape(), self.usual_class());
        let latency =
            || costs.latency(class).0 + costs.latency(Class::of(Op::Flush, 0, false)).0 * shape.flushes;
        let guess = || self.guess(costs.device_time(class), latency().alone() / shape.commands());
        self.per_unit.map_or_else(guess, |per_unit| per_unit * shape.units)
    }

    /// For a load that has not been measured. The table blurs small requests with large, and so overstates them.
    /// Test: seed 187.
    fn guess(&self, listed: DeviceTime, least: SoloTime) -> SoloTime {
        let is_bound = least > SoloTime::ZERO && !self.shape().hides_work() && !self.shape().is_large();
        least.max(if is_bound { listed.wall().alone().halfway_to(least) } else { listed.wall().alone() })
    }

    /// The size to cut requests to. Small pieces cost most disks more than they save, but a target may ask for them.
    pub fn piece(&self, costs: &Costs, budget: DeviceTime, target: Option<Time>) -> u64 {
        let (op, per_unit) = (self.shape().usual_op(), self.per_unit.filter(|_| self.shape().is_bulk()));
        let fitting = |smallest: u64, budget: DeviceTime| match per_unit {
            Some(per_unit) => {
                1 << ((budget.wall() / per_unit.wall()) as u64).clamp(smallest, largest_piece(op)).ilog2()
            }
            None => costs.fitting_bytes(op, smallest, budget),
        };
        let thrifty = costs.thrifty_bytes(op, fitting(SMALLEST_PIECE, budget));
        target.map_or(thrifty, |target| thrifty.min(fitting(SMALLEST_PIECE / 4, target.full() / 2.5)))
    }

    fn usual_class(&self) -> Class {
        let shape = self.shape();
        Class::of(shape.usual_op(), (shape.units * shape.bytes_per_unit()) as u64, shape.jumps < 1.0 / 2.0)
    }
}
