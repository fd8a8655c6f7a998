//! What a disk and its cgroups did over a stretch of time, and what two such stretches show together.

use std::collections::BTreeMap;

use super::{Id, Members};
use crate::traffic::{Amount, DiskSample, Flow, REQUEST_BYTES, Speed, recency};

/// Stalls are sampled, so a smaller change of them may be chance.
pub const STALL_NOISE: f64 = 0.25;
/// The others must have done this much less, for this long, before a member's gain says anything.
const LEAST_CHANGE: f64 = 0.1;
const LEAST_SECONDS: f64 = 0.55;

/// What I/O costs in the disk's time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Price {
    per_work: f64,
    /// The disk's requests for each one of the cgroups', by side.
    merging: [f64; 2],
}

impl Price {
    /// From what kept a disk occupied for so long: by its own count, and by the cgroups'.
    pub fn new(occupied: f64, disk: &Amount, asked: &Amount) -> Price {
        let merging =
            Flow::REQUESTS.map(|flow| if asked[flow] > disk[flow] { disk[flow] / asked[flow] } else { 1.0 });
        Price { per_work: occupied.max(1e-3) / disk.total_work().max(1.0), merging }
    }

    pub fn of_side(&self, side: usize, bytes: f64, requests: f64) -> f64 {
        (bytes + REQUEST_BYTES * self.merging[side] * requests) * self.per_work
    }

    /// The part of the disk's time that a cgroup's speed takes.
    pub fn of(&self, speed: &Speed) -> f64 {
        (0..2).map(|side| self.of_side(side, speed[Flow::BYTES[side]], speed[Flow::REQUESTS[side]])).sum()
    }

    /// The part that the rest of the disk's work takes.
    pub fn of_others(&self, disk_work: f64, own: &Speed) -> f64 {
        (disk_work * self.per_work - self.of(own)).max(0.0)
    }
}

/// Sums over the time in which one member was there.
#[derive(Clone, Copy, Debug, Default)]
struct Stay {
    seconds: f64,
    own: Amount,
    /// The sum of its squared speeds, which shows how steady it is.
    squares: f64,
    disk_work: f64,
    stalled_seconds: f64,
}

impl Stay {
    fn add(&mut self, other: &Stay, factor: f64) {
        self.seconds += other.seconds * factor;
        self.own += other.own.times(factor);
        self.squares += other.squares * factor;
        self.disk_work += other.disk_work * factor;
        self.stalled_seconds += other.stalled_seconds * factor;
    }
}

#[derive(Debug, Default)]
pub struct Window {
    pub seconds: f64,
    occupied_seconds: f64,
    disk: Amount,
    stays: BTreeMap<Id, Stay>,
}

/// How a member answered when the others did less.
#[derive(Clone, Copy, Debug)]
pub struct Response {
    /// The part of its speed alone that it would lose if others had all the disk's time.
    pub sensitivity: f64,
    /// The part of the time that it would lose if their limits went.
    pub benefit: f64,
    /// Its work in a second with the disk to itself.
    pub alone: f64,
}

impl Window {
    pub fn note(&mut self, seconds: f64, disk: &DiskSample, members: &Members, memory_seconds: f64) {
        let earlier = std::mem::take(self);
        self.add(&earlier, 1.0 - recency(seconds, memory_seconds));
        self.stays.retain(|id, _| members.contains_key(id));
        self.seconds += seconds;
        self.occupied_seconds += disk.occupied_seconds;
        self.disk += disk.traffic.amount();
        let disk_work = disk.traffic.amount().total_work();
        for (id, member) in members {
            let (own, stalled_seconds) = (member.done, member.stalled_seconds);
            let stay = Stay {
                seconds,
                own,
                squares: own.total_work().powi(2) / seconds,
                disk_work,
                stalled_seconds,
            };
            self.stays.entry(*id).or_default().add(&stay, 1.0);
        }
    }

    pub fn add(&mut self, other: &Window, factor: f64) {
        self.seconds += other.seconds * factor;
        self.occupied_seconds += other.occupied_seconds * factor;
        self.disk += other.disk.times(factor);
        other.stays.iter().for_each(|(id, stay)| self.stays.entry(*id).or_default().add(stay, factor));
    }

    /// What some members did in a second.
    pub fn speed(&self, is_counted: impl Fn(&Id) -> bool) -> Speed {
        let stays = self.stays.iter().filter(|(id, _)| is_counted(id));
        stays.map(|(_, stay)| stay.own).sum::<Amount>().times(1.0 / self.seconds.max(1e-3))
    }

    pub fn price(&self) -> Price {
        Price::new(
            self.occupied_seconds.min(self.seconds),
            &self.disk,
            &self.speed(|_| true).times(self.seconds),
        )
    }

    /// How far its work in a step is usually from the mean.
    fn deviation(&self, id: Id) -> f64 {
        let variance = |it: &Stay| it.squares / it.seconds - (it.own.total_work() / it.seconds).powi(2);
        self.stays.get(&id).map_or(0.0, variance).max(0.0).sqrt()
    }

    /// Its work, the others' time and its stalls, each for a second, once there is enough to go by.
    fn point(&self, id: Id, price: &Price, least_seconds: f64) -> Option<[f64; 3]> {
        let stay = self.stays.get(&id).filter(|it| it.seconds > least_seconds)?;
        let others = price.of_others(stay.disk_work, &stay.own);
        Some([stay.own.total_work(), others, stay.stalled_seconds].map(|sum| sum / stay.seconds))
    }
}

/// The same members with no limits, with their usual limits, and with lower ones.
#[derive(Debug, Default)]
pub struct Trial {
    pub free: Window,
    pub held: Window,
    pub low: Window,
}

impl Trial {
    pub fn forget(&mut self, id: Id) {
        for window in [&mut self.free, &mut self.held, &mut self.low] {
            window.stays.remove(&id);
        }
    }

    /// A member's speed alone is where the line through its two best points would be if the others did nothing.
    /// One that only keeps up with its clients gains in stalls instead.
    pub fn response(&self, id: Id, price: &Price) -> Option<Response> {
        let (free, held) = (self.free.point(id, price, 0.0)?, self.held.point(id, price, LEAST_SECONDS)?);
        let are_apart = |high: [f64; 3], low: [f64; 3]| low[1] < (1.0 - LEAST_CHANGE) * high[1];
        let low = self.low.point(id, price, LEAST_SECONDS).filter(|low| are_apart(held, *low));
        let ([work, others, _], [more_work, fewer, _]) =
            low.map(|low| (held, low)).or(are_apart(free, held).then_some((free, held)))?;
        let alone = (more_work + (more_work - work).max(0.0) * fewer / (others - fewer)).max(1.0);
        // A dip is too brief to show that an unsteady member could do no better.
        let doubt = low.map_or(0.0, |_| self.low.deviation(id).max(self.held.deviation(id)));
        let alone = (alone.max(held[0]) + doubt).min(alone.max(held[0] / (1.0 - held[1]).max(1e-3)));
        let eased = free[2] - held[2] - STALL_NOISE;
        let by_stalls = (eased / (free[1] - held[1]).max(LEAST_CHANGE)).min(1.0);
        let sensitivity = ((1.0 - held[0] / alone).max(0.0) / held[1].max(1e-3)).max(by_stalls);
        let benefit = ((held[0] - free[0]) / alone).max(sensitivity * (free[1] - held[1])).clamp(0.0, 1.0);
        Some(Response { sensitivity, benefit, alone })
    }
}
