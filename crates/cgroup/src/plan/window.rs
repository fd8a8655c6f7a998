//! What a disk and its cgroups did over a stretch of time, and what that makes I/O cost.

use std::collections::BTreeMap;

use super::Members;
use crate::load::MEMORY_SECONDS;
use crate::price::Price;
use crate::traffic::{Amount, DiskSample, Speed, recency};
use crate::tree::Id;

/// Flushes are taken to leave at least this much of a disk's speed: a cache that refills after one looks like more.
const UNFLUSHED_PART: f64 = 0.65;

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
    /// The time and the work of the full steps without a flush, which empties the disk and hides its speed.
    unflushed: [f64; 2],
    stays: BTreeMap<Id, Stay>,
}

/// One member in a window. All but `seconds` are for a second.
#[derive(Clone, Copy)]
pub struct Point {
    pub seconds: f64,
    pub work: f64,
    /// How far its work in one step is usually from that.
    pub deviation: f64,
    /// The disk's time that others took.
    pub others: f64,
    pub stalled: f64,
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
        if disk.flushes == 0 && disk.occupied_seconds > 0.9 * seconds {
            self.unflushed = [self.unflushed[0] + seconds, self.unflushed[1] + disk_work];
        }
        for (id, member) in members {
            let (own, stalled_seconds) = (member.done, member.stalled_seconds);
            let squares = own.total_work().powi(2) / seconds;
            let stay = Stay { seconds, own, squares, disk_work, stalled_seconds };
            self.stays.entry(*id).or_default().add(&stay, 1.0);
        }
    }

    pub fn add(&mut self, other: &Window, factor: f64) {
        self.seconds += other.seconds * factor;
        self.occupied_seconds += other.occupied_seconds * factor;
        self.disk += other.disk.times(factor);
        self.unflushed = [0, 1].map(|index| self.unflushed[index] + other.unflushed[index] * factor);
        other.stays.iter().for_each(|(id, stay)| self.stays.entry(*id).or_default().add(stay, factor));
    }

    /// What some members did in a second.
    pub fn speed(&self, is_counted: impl Fn(&Id) -> bool) -> Speed {
        let stays = self.stays.iter().filter(|(id, _)| is_counted(id));
        stays.map(|(_, stay)| stay.own).sum::<Amount>().times(1.0 / self.seconds.max(1e-3))
    }

    pub fn price(&self) -> Price {
        let (mut occupied, [seconds, work]) = (self.occupied_seconds.min(self.seconds), self.unflushed);
        if seconds > MEMORY_SECONDS / 2.0 {
            occupied = occupied.min((self.disk.total_work() * seconds / work).max(UNFLUSHED_PART * occupied));
        }
        Price::new(occupied, &self.disk, &self.speed(|_| true).times(self.seconds))
    }

    pub fn point(&self, id: Id, price: &Price) -> Option<Point> {
        let &Stay { seconds, own, squares, disk_work, stalled_seconds } =
            self.stays.get(&id).filter(|it| it.seconds > 0.0)?;
        let (work, others) = (own.total_work() / seconds, price.of_others(disk_work, &own) / seconds);
        let deviation = (squares / seconds - work * work).max(0.0).sqrt();
        Some(Point { seconds, work, deviation, others, stalled: stalled_seconds / seconds })
    }
}
