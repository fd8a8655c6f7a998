//! Times commands, and tells the table and the profiles what that shows.
//!
//! A *stretch* is a series of dispatches of one tenant that nothing held back or came between. A *visit* is a
//! stretch of writes, which a disk answers before it has stored them. The next read or flush, its *witness*,
//! shows how long they really took.

use super::costs::{Costs, Timing};
use super::load::Load;
use super::profile::Profiles;
use super::run::{Reply, Run};
use super::samples::Sample;
use super::shape::Shape;
use crate::queue::Taken;
use crate::tuning::HIDDEN_WRITES_LAST;
use crate::units::{SoloTime, Time};

/// Whether a command's tenant has the disk to itself, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Shared,
    /// There is nobody else, or a change of tenant costs too much to be counted as work.
    Alone,
    Turn,
    Probe,
    /// A probe so short that its replies come from the disk's cache.
    Visit,
}

/// A command on its way to the disk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Command {
    pub taken: Taken,
    pub access: Access,
    pub dispatched: Time,
    /// The commands that are in the disk before it.
    pub ahead: u32,
}

/// What the meter noted at a command's dispatch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Marks {
    stretch: u64,
    switches: u64,
    /// No other command's work was in the disk, not even in its cache.
    was_alone: bool,
    /// It began where the command before it ended.
    follows: bool,
    witnesses: Option<Visit>,
}

#[derive(Clone, Copy, Debug)]
struct Visit {
    profile: usize,
    began: Time,
    units: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Meter {
    /// Whose command went last, where it ends, and its stretch.
    sender: Option<usize>,
    head: u64,
    stretch: u64,
    /// How often the sender has changed.
    switches: u64,
    /// When a command last ended, and the latest stretch of which one has.
    ended: Time,
    ended_stretch: u64,
    run: Option<Run>,
    visit: Option<Visit>,
    /// When the latest write was answered, unless a read or flush that came after it has been too.
    unstored: Option<Time>,
}

impl Meter {
    pub fn sender(&self) -> Option<usize> {
        self.sender
    }

    pub fn ended(&self) -> Time {
        self.ended
    }

    /// Whether the disk may still be working on writes that it has answered.
    pub fn hides_writes(&self, now: Time) -> bool {
        self.unstored.is_some_and(|answered| now < answered + HIDDEN_WRITES_LAST)
    }

    #[inline(always)]
    pub fn on_dispatch(&mut self, command: &Command, tenant: usize, load: &Load, costs: &mut Costs) -> Marks {
        let &Command { taken, access, dispatched: now, ahead, .. } = command;
        let is_switch = self.sender.replace(tenant) != Some(tenant);
        self.switches += u64::from(is_switch);
        self.stretch += u64::from(is_switch || access == Access::Shared);
        let (is_clean, empty) =
            (!self.hides_writes(now), if ahead == 0 { now - self.ended } else { Time::ZERO });
        if ahead == 0 {
            costs.on_empty(self.ended, now);
        }
        let witnesses = self.visit.take_if(|_| taken.op.reveals());
        // Another tenant's write that is about to be flushed does not spoil a visit.
        if !taken.op.reveals() && load.shape().hides_work() {
            let profile =
                load.profile(taken.arrived).filter(|_| !matches!(access, Access::Shared | Access::Alone));
            self.visit = profile.and_then(|profile| match self.visit {
                Some(visit) => {
                    (!is_switch || visit.profile == profile && !costs.may_seek()).then_some(Visit {
                        began: visit.began + empty,
                        units: visit.units + taken.units,
                        ..visit
                    })
                }
                None => (ahead < 2 && is_clean).then_some(Visit { profile, began: now, units: taken.units }),
            });
        }
        let follows =
            core::mem::replace(&mut self.head, taken.offset.wrapping_add(taken.len)) == taken.offset;
        let was_alone = ahead == 0 && is_clean;
        Marks { stretch: self.stretch, switches: self.switches, was_alone, follows, witnesses }
    }

    /// `owner` is the load of its tenant, and that tenant's clock, if it succeeded.
    #[inline(always)]
    pub fn on_end(
        &mut self,
        now: Time,
        (command, marks): (&Command, &Marks),
        owner: Option<(&Load, Time)>,
        (costs, profiles): (&mut Costs, &mut Profiles),
    ) {
        let &Command { taken: taken @ Taken { class, .. }, access, dispatched, ahead } = command;
        let Marks { stretch, follows, .. } = *marks;
        self.ended = now;
        // What is sent behind a command can hold it up too, on the way or in a disk that reorders. Test: flash mixes.
        let was_alone = marks.was_alone && marks.switches == self.switches;
        let Some((load, worked)) = owner else { return self.follow(now, stretch, None, profiles) };
        if let Some(Visit { profile, began, units }) = marks.witnesses {
            // The witness's own latency is only an estimate, which must not explain the visit away.
            let time = (now - began - costs.latency(class).0).max((now - began) / 3.0).alone();
            if time > SoloTime::ZERO && units > 0.0 {
                profiles.all[profile].on_stored(now, Sample { units, time });
            }
        }
        let (latency, reveals, is_probe) = (now - dispatched, taken.op.reveals(), access == Access::Probe);
        costs.on_complete(Timing { class, latency, ahead, was_alone, follows });
        self.unstored =
            if reveals { self.unstored.filter(|&answered| answered > dispatched) } else { Some(now) };
        // A disk that favours others would let them in before a probe's last requests.
        let is_timed = matches!(access, Access::Alone | Access::Turn) || is_probe && stretch == self.stretch;
        let (units, requests, alone_for) =
            (taken.units, taken.ended, (was_alone && is_probe).then_some(latency));
        let reply =
            |profile| Reply { stretch, profile, worked, units, requests, reveals, is_probe, alone_for };
        let reply =
            load.profile(taken.arrived).filter(|_| is_timed).map(|profile| (reply(profile), load.shape()));
        self.follow(now, stretch, reply, profiles);
    }

    fn follow(&mut self, now: Time, stretch: u64, reply: Option<(Reply, &Shape)>, profiles: &mut Profiles) {
        if let Some(run) = &mut self.run {
            let is_own = run.stretch() == stretch;
            if reply.is_some_and(|(reply, shape)| is_own && !run.extend(&reply, shape)) {
                return;
            }
            // An older command was in the disk all along.
            if let Some((profile, sample)) = run.sample().filter(|_| stretch >= run.stretch()) {
                profiles.all[profile].on_answered(now, sample);
            }
            if is_own {
                self.run =
                    reply.and_then(|(reply, shape)| Run::begin(&Reply { alone_for: None, ..reply }, shape));
                return;
            }
        }
        // What is left of a stretch after a later one has begun to end shares the disk.
        self.ended_stretch = self.ended_stretch.max(stretch);
        self.run = reply
            .filter(|_| stretch == self.ended_stretch)
            .and_then(|(reply, shape)| Run::begin(&reply, shape));
    }
}
