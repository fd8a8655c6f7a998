//! On v1 a cgroup's counters go with it. What it did last is what the disk has done and no cgroup has counted.

use std::collections::BTreeMap;

use iofair_disk::DeviceNumber;

use super::governed_disk::GovernedDisk;
use crate::kernel::{Cgroup, Disk, Hierarchy, Version, is_root};
use crate::traffic::{Amount, Flow, Limits, Traffic};

/// Cgroups count a request before the disk does. This much of their lead is remembered from step to step.
const LEAD_KEPT: f64 = 0.9;

pub struct LostTraffic {
    /// The kernel's root, which counts write-back and the journal.
    root: Option<Cgroup>,
    root_totals: BTreeMap<DeviceNumber, Traffic>,
    /// With what each has done beyond what was counted.
    disks: BTreeMap<DeviceNumber, (Disk, Amount)>,
}

impl LostTraffic {
    pub fn new() -> LostTraffic {
        let top = Hierarchy::find().ok().filter(|top| top.version == Version::V1 && is_root(&top.root));
        let root = top.and_then(|top| Cgroup::open(&top.root, Version::V1).ok());
        LostTraffic { root, root_totals: BTreeMap::new(), disks: BTreeMap::new() }
    }

    pub fn note_counted(&mut self, disk: DeviceNumber, traffic: &Traffic) {
        self.disks.entry(disk).and_modify(|(_, balance)| *balance += traffic.amount().times(-1.0));
    }

    /// Call it at each step, once the cgroups have been counted. Returns what is left over on each disk.
    pub fn step(&mut self, disks: &BTreeMap<DeviceNumber, GovernedDisk>) -> BTreeMap<DeviceNumber, Amount> {
        for (disk, total) in self.root.as_mut().and_then(|it| it.new_traffic().ok()?).unwrap_or_default() {
            let before = self.root_totals.insert(disk, total).unwrap_or_default();
            self.note_counted(disk, &total.since(&before));
        }
        self.disks.retain(|number, _| disks.contains_key(number));
        for (&number, governed) in disks {
            if !self.disks.contains_key(&number) {
                self.disks.extend(
                    Disk::open(&governed.device).ok().map(|disk| (number, (disk, Amount::default()))),
                );
            }
        }
        let left_over = |(number, (disk, balance)): (&DeviceNumber, &mut (Disk, Amount))| {
            *balance += disk.sample().unwrap_or_default().traffic.amount();
            let left = Amount::from_fn(|flow| balance[flow].max(0.0));
            *balance = Amount::from_fn(|flow| balance[flow].min(0.0) * LEAD_KEPT);
            (*number, left)
        };
        self.disks.iter_mut().map(left_over).collect()
    }
}

/// The part of `left_over` to charge to a removed cgroup. It could be the work of one outside `cgroup-root`, so
/// this is at most a second's worth of its limits, and nothing in a direction that had none.
pub fn chargeable(left_over: &Amount, limits: &Limits) -> Traffic {
    let mut traffic = Traffic::default();
    for (bytes, requests) in Flow::SIDES {
        let parts = [bytes, requests].map(|flow| Some((limits[flow]? as f64 / left_over[flow]).min(1.0)));
        let part = parts.into_iter().flatten().reduce(f64::min).unwrap_or(0.0);
        [bytes, requests]
            .into_iter()
            .for_each(|flow| traffic[flow] = (left_over[flow] * part).round() as u64);
    }
    traffic
}
