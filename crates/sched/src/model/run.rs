//! Measures a solo speed whenever one tenant has the disk: alone, in its turn, or in a probe.
//!
//! A *run* is a series of replies to one stretch. They come in bunches, so whole round trips are counted if there are any.

use super::samples::Sample;
use super::shape::Shape;
use crate::tuning::{LONGEST_PROBE, PERIOD, PROBE_COMMANDS, SURPRISE};
use crate::units::{SoloTime, Time};

/// The end of a command that belongs to a stretch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reply {
    pub stretch: u64,
    pub profile: usize,
    /// On a clock that stands still while the tenant pauses.
    pub worked: Time,
    pub units: f64,
    pub requests: u32,
    /// It is a read or a flush, so no earlier write is still hidden.
    pub reveals: bool,
    /// Its latency, if it is a probe's, and had the disk to itself from the start.
    pub alone_for: Option<Time>,
    pub is_probe: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    worked: Time,
    units: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Run {
    stretch: u64,
    profile: usize,
    began: Time,
    first: Mark,
    /// The latest reply that left nothing hidden, if the load has such.
    last: Mark,
    /// The end of the latest whole round trip, and the requests since.
    whole: Mark,
    requests: f64,
    trips: u32,
    second: Mark,
    units: f64,
    only: Option<Sample>,
    /// The replies that it lacks to be worth a vote. A probe's run is as long as is bearable.
    lacks: f64,
    is_probe: bool,
}

impl Run {
    /// A run that starts with this reply, if it can.
    pub fn begin(reply: &Reply, shape: &Shape) -> Option<Self> {
        let at = Mark { worked: reply.worked, units: 0.0 };
        // One request may be all that a probe has time for. Test: a reader among bulk writers.
        let only = reply.alone_for.filter(|_| shape.commands() < 2.0 && reply.reveals);
        let only = only.map(|latency| Sample { units: reply.units, time: latency.alone() });
        let Reply { stretch, profile, is_probe, .. } = *reply;
        let lacks =
            f64::from(PROBE_COMMANDS).min(if is_probe { 2.0 * shape.depth - 2.5 } else { f64::INFINITY });
        let run = Self { stretch, profile, began: at.worked, only, lacks, is_probe, ..Self::default() };
        let run = Self { first: at, second: at, last: at, whole: at, ..run };
        // The pieces of a lone request end together, so a part of it says nothing.
        ((reply.reveals || shape.hides_work()) && (reply.requests > 0 || shape.depth >= 2.0)).then_some(run)
    }

    pub fn stretch(&self) -> u64 {
        self.stretch
    }

    /// Returns whether the run is long enough to be ended.
    pub fn extend(&mut self, reply: &Reply, shape: &Shape) -> bool {
        (self.profile, self.units) = (reply.profile, self.units + reply.units);
        self.lacks -= 1.0;
        self.requests += f64::from(reply.requests);
        if !reply.reveals && !shape.hides_work() {
            return false;
        }
        self.last = Mark { worked: reply.worked, units: self.units };
        let is_whole = self.requests + 1.0 / 2.0 > shape.depth;
        if is_whole {
            (self.whole, self.requests, self.trips) = (self.last, 0.0, self.trips + 1);
            match self.trips {
                1 => self.second = self.last,
                // The first round trip is the one in which the disk's pipeline fills.
                3 => (self.first, self.second) = (self.second, self.last),
                // A writer also has to fill the disk's cache.
                4.. if shape.hides_work() && self.units >= self.second.units * SURPRISE => {
                    (self.first, self.second) = (self.second, self.last)
                }
                _ => {}
            }
        }
        is_whole
            && self.lacks <= 0.0
            && self.last.worked - self.began > PERIOD * if shape.hides_work() { 4.0 } else { 1.0 }
    }

    /// The profile, and what the run says of it.
    pub fn sample(&self) -> Option<(usize, Sample)> {
        let end = if self.whole.units > 0.0 { self.whole } else { self.last };
        let sample =
            Sample { units: end.units - self.first.units, time: (end.worked - self.first.worked).alone() };
        let sample = (end.units > 0.0 && end.worked > self.first.worked).then_some(sample).or(self.only)?;
        (sample.time > SoloTime::ZERO
            && (self.lacks <= 0.0 || self.is_probe && sample.time.wall() > LONGEST_PROBE / 2.0))
            .then_some((self.profile, sample))
    }
}
