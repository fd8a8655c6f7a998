//! Caps, and the lines of tenants that wait for them.
//!
//! The tenants under one cap share it by their own fair queue. They lag in the disk's order, which forgets lag.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::bucket::Bucket;
use crate::heap::{Heap, Places};
use crate::queue::Taken;
use crate::request::Side;
use crate::tuning::{CAP_CREDIT, PACE_CREDIT, SLACK};
use crate::units::{Time, VirtualTime};
use crate::{GroupSettings, Rate, Rates};

/// A cap has a limit for each side, and then one for both.
const BOTH: usize = 2;
const LIMITS: usize = 3;

#[derive(Debug, Default)]
struct Limit {
    /// Bytes and requests: at the cap, and at the most that a burst may reach.
    buckets: [[Option<Bucket>; 2]; 2],
    /// Sides of tenants, by their places.
    line: Heap<VirtualTime>,
    /// Until when it has held somebody back, or will.
    held_until: Option<Time>,
}

impl Limit {
    fn opens_at(&self) -> Time {
        self.buckets.iter().flatten().flatten().map(Bucket::opens_at).fold(Time::LONG_AGO, Time::max)
    }
}

/// All the caps of one group.
#[derive(Debug, Default)]
struct Cap {
    limits: [Limit; LIMITS],
    is_set: bool,
    burst: Time,
    /// The watermark lets the group run at this many times its caps.
    stretch: f64,
    /// The latest place that was served.
    clock: VirtualTime,
    held_for: Time,
    held_requests: u64,
    /// The latest request of each side has not waited yet.
    uncounted: [bool; 2],
}

impl Cap {
    fn held_until(&self, limits: impl IntoIterator<Item = usize>) -> Time {
        limits.into_iter().filter_map(|limit| self.limits[limit].held_until).fold(Time::LONG_AGO, Time::max)
    }

    fn hold(&mut self, now: Time, limit: usize, until: Time) {
        self.held_for += (until - self.held_until(0..LIMITS).max(now)).max(Time::ZERO);
        self.limits[limit].held_until = Some(until);
    }
}

/// A tenant's place in line under the cap of one group.
#[derive(Clone, Copy, Debug)]
struct Seat {
    group: usize,
    place: VirtualTime,
}

#[derive(Debug, Default)]
struct Member {
    seats: Vec<Seat>,
    /// The group and the limit that each side waits for.
    waits_for: [Option<(usize, usize)>; 2],
}

#[derive(Debug, Default)]
pub(crate) struct Caps {
    /// By group. A cap that was lifted stays, for its counts and until its lines are empty.
    caps: Vec<Option<Box<Cap>>>,
    /// By tenant.
    members: Vec<Member>,
    line_places: Places,
    /// Limits with a line, by when its first is to be called.
    timers: Heap<Time>,
    timer_places: Places,
    /// A tenant that has to wait this long for its turn loses nothing of its caps.
    pub least_credit: Time,
}

impl Caps {
    pub fn make_room(&mut self, groups: usize) {
        self.caps.resize_with(groups, || None);
        self.members.resize_with(groups, Member::default);
    }

    pub fn configure(&mut self, now: Time, group: usize, settings: &GroupSettings) {
        let (Rates { read, write, total }, is_set) = (settings.max, settings.max != Rates::default());
        let slot = &mut self.caps[group];
        let Some(cap) = (if is_set { Some(slot.get_or_insert_default()) } else { slot.as_mut() }) else {
            return;
        };
        (cap.is_set, cap.burst, cap.stretch) = (is_set, settings.burst.into(), 1.0);
        cap.held_for -= (cap.held_until(0..LIMITS) - now).max(Time::ZERO);
        let rates = [[read, Rate::default()], [write, Rate::default()], [total, settings.burst_max]];
        for (limit, rates) in cap.limits.iter_mut().zip(rates) {
            for ([bytes, requests], rate) in limit.buckets.iter_mut().zip(rates) {
                (*bytes, *requests) =
                    (Bucket::at(rate.bytes_per_second, *bytes, now), Bucket::at(rate.iops, *requests, now));
            }
            limit.held_until = limit.held_until.map(|until| until.min(now));
        }
        (0..LIMITS).for_each(|limit| self.arm(now, group, limit, now));
    }

    /// The group must have no children, and nothing waiting.
    pub fn remove(&mut self, group: usize) {
        (0..LIMITS).for_each(|limit| self.timers.set(&mut self.timer_places, LIMITS * group + limit, None));
        (self.caps[group], self.members[group]) = Default::default();
    }

    /// Puts a tenant under the caps of the groups on its `path`.
    pub fn seat(&mut self, tenant: usize, path: impl Iterator<Item = usize> + Clone) {
        let capped =
            path.filter_map(|group| Some((group, self.caps[group].as_ref().filter(|cap| cap.is_set)?)));
        let seats = &mut self.members[tenant].seats;
        if !capped.clone().map(|(group, _)| group).eq(seats.iter().map(|seat| seat.group)) {
            seats.clear();
            seats.extend(capped.map(|(group, cap)| Seat { group, place: cap.clock }));
        }
    }

    pub fn covers(&self, tenant: usize) -> bool {
        let member = &self.members[tenant];
        !member.seats.is_empty() || member.waits_for != [None; 2]
    }

    pub fn stretch(&mut self, group: usize, stretch: f64) {
        self.caps[group].iter_mut().for_each(|cap| cap.stretch = stretch);
    }

    /// For each side that `waits`, the most bytes that may go now. A side that gets none joins a line.
    pub fn ask(&mut self, now: Time, tenant: usize, waits: [bool; 2]) -> [u64; 2] {
        Side::BOTH.map(|side| {
            let side = side as usize;
            let (mut bytes, mut blocker) =
                (if waits[side] { f64::INFINITY } else { 0.0 }, None::<(Time, Seat, usize)>);
            for seat in self.members[tenant].seats.iter().filter(|_| waits[side]) {
                let Some(cap) = &self.caps[seat.group] else { continue };
                for index in [side, BOTH] {
                    let limit = &cap.limits[index];
                    let is_behind = limit.line.first().is_some_and(|(first, _)| first < seat.place);
                    let opens = limit.opens_at();
                    if (opens > now || is_behind) && blocker.is_none_or(|(other, ..)| opens > other) {
                        blocker = Some((opens, *seat, index));
                    }
                    bytes = limit.buckets[0][0]
                        .map_or(bytes, |bucket| bytes.min((bucket.step() * cap.stretch).max(1.0)));
                }
            }
            self.wait(now, tenant, side, blocker.map(|(_, seat, index)| (seat, index)));
            if blocker.is_some() { 0 } else { bytes as u64 }
        })
    }

    /// Moves one side of a tenant to this line, or out of all.
    fn wait(&mut self, now: Time, tenant: usize, side: usize, line: Option<(Seat, usize)>) {
        let wanted = line.map(|(seat, limit)| (seat.group, limit));
        let left = core::mem::replace(&mut self.members[tenant].waits_for[side], wanted);
        if left == wanted {
            return;
        }
        let changes =
            [left.map(|left| (left, None)), wanted.map(|wanted| (wanted, line.map(|(seat, _)| seat.place)))];
        for ((group, limit), place) in changes.into_iter().flatten() {
            let Some(cap) = &mut self.caps[group] else { continue };
            cap.limits[limit].line.set(&mut self.line_places, 2 * tenant + side, place);
            // Whoever has just left the line may be about to pay, but the next does not wait long for that.
            self.arm(now, group, limit, now + PACE_CREDIT);
        }
    }

    /// Sets when to call the first in a line.
    fn arm(&mut self, now: Time, group: usize, limit: usize, earliest: Time) {
        let Some(cap) = &mut self.caps[group] else { return };
        let opens = cap.limits[limit].line.first().map(|_| cap.limits[limit].opens_at());
        if let Some(opens) = opens.filter(|&opens| opens > now) {
            cap.hold(now, limit, opens);
        }
        let due = opens.map(|opens| if opens > now { opens } else { earliest });
        self.timers.set(&mut self.timer_places, LIMITS * group + limit, due);
    }

    pub fn next_call(&self) -> Time {
        self.timers.first().map_or(Time::FOREVER, |(due, _)| due)
    }

    /// Takes out of its line a tenant whose time has come. It must ask again.
    pub fn call(&mut self, now: Time) -> Option<usize> {
        let (_, timer) = self.timers.first().filter(|&(due, _)| due <= now)?;
        let (_, waiter) = self.caps[timer / LIMITS].as_ref()?.limits[timer % LIMITS].line.first()?;
        self.wait(now, waiter / 2, waiter % 2, None);
        Some(waiter / 2)
    }

    /// Pays the caps over a tenant. A request counts as held once, whichever of its pieces waits.
    #[inline]
    pub fn pay(&mut self, now: Time, tenant: usize, taken: &Taken, stride: VirtualTime) {
        let side = taken.op.side() as usize;
        for index in 0..self.members[tenant].seats.len() {
            let seat = &mut self.members[tenant].seats[index];
            let (group, Some(cap)) = (seat.group, &mut self.caps[seat.group]) else { continue };
            cap.clock = cap.clock.max(seat.place);
            seat.place = seat.place.max(cap.clock - SLACK) + stride;
            let least_credit = CAP_CREDIT.max(self.least_credit);
            let amounts = [taken.bytes() as f64, taken.started.into()].map(|amount| amount / cap.stretch);
            for limit in [side, BOTH] {
                for (buckets, credit) in cap.limits[limit].buckets.iter_mut().zip([cap.burst, Time::ZERO]) {
                    for (bucket, amount) in buckets.iter_mut().zip(amounts) {
                        bucket
                            .iter_mut()
                            .for_each(|it| it.pay(now, amount, taken.started == 0, credit.max(least_credit)));
                    }
                }
            }
            let waited = cap.held_until([side, BOTH]) >= taken.arrived && taken.arrived < now;
            let requests =
                if taken.started > 0 { taken.started.into() } else { u64::from(cap.uncounted[side]) };
            cap.held_requests += if waited { requests } else { 0 };
            cap.uncounted[side] = requests > 0 && !waited;
            [side, BOTH].into_iter().for_each(|limit| self.arm(now, group, limit, now));
        }
    }

    /// Whether the group's own caps have held anybody back since `moment`.
    pub fn has_held_since(&self, group: usize, moment: Time) -> bool {
        self.caps[group].as_ref().is_some_and(|cap| cap.held_until(0..LIMITS) >= moment)
    }

    /// The nearest group over a tenant whose caps have.
    pub fn holder_since(&self, tenant: usize, moment: Time) -> Option<usize> {
        self.members[tenant].seats.iter().map(|seat| seat.group).find(|&it| self.has_held_since(it, moment))
    }

    /// The requests that the group's own caps have held back, and for how long any was.
    pub fn held(&self, now: Time, group: usize) -> (u64, Time) {
        self.caps[group].as_ref().map_or((0, Time::ZERO), |cap| {
            (cap.held_requests, cap.held_for - (cap.held_until(0..LIMITS) - now).max(Time::ZERO))
        })
    }
}
