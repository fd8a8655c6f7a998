//! What I/O costs in a disk's time.

use crate::traffic::{Amount, Flow, REQUEST_BYTES, Speed};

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

    pub fn of_requests(&self, side: usize, bytes: f64, requests: f64) -> f64 {
        (bytes + REQUEST_BYTES * self.merging[side] * requests) * self.per_work
    }

    pub fn of_side(&self, side: usize, speed: &Speed) -> f64 {
        self.of_requests(side, speed[Flow::BYTES[side]], speed[Flow::REQUESTS[side]])
    }

    /// The part of the disk's time that a cgroup's speed takes.
    pub fn of(&self, speed: &Speed) -> f64 {
        self.of_side(0, speed) + self.of_side(1, speed)
    }

    /// The part that the rest of the disk's work takes.
    pub fn of_others(&self, disk_work: f64, own: &Speed) -> f64 {
        (disk_work * self.per_work - self.of(own)).max(0.0)
    }
}
