//! Measures how long the cgroups that use a disk wait for it.

use std::collections::BTreeMap;

use iofair_disk::DeviceNumber;

use super::governed_cgroups::GovernedCgroups;
use super::governed_disk::GovernedDisk;
use crate::kernel::{Folder, Stall, Version};
use crate::tree::Id;

/// Of the active cgroups only. Each stays within reach for as long as its folder is kept.
#[derive(Default)]
pub struct Stalls(BTreeMap<Id, (Stall, Folder)>);

impl Stalls {
    /// Call it before each step of the disks.
    pub fn sample(
        &mut self,
        seconds: f64,
        disks: &mut BTreeMap<DeviceNumber, GovernedDisk>,
        cgroups: &GovernedCgroups,
        version: Version,
    ) {
        // A stall names no disk, so it goes to the one on which the cgroup has most in flight.
        let mut likeliest = BTreeMap::<Id, (f64, DeviceNumber)>::new();
        for (&disk, governed) in disks.iter() {
            for (&id, member) in &governed.plan.members {
                let best = likeliest.entry(id).or_insert((0.0, disk));
                *best = if member.in_flight() > best.0 { (member.in_flight(), disk) } else { *best };
            }
        }
        self.0.retain(|id, _| likeliest.contains_key(id));
        for (id, (_, disk)) in likeliest {
            let Some((cgroup, governed)) = cgroups.get(id).zip(disks.get_mut(&disk)) else { continue };
            let open = || (Stall::open(cgroup.folder.handle(), version), cgroup.folder.clone());
            governed.seen.entry(id).or_default().stalled_seconds +=
                self.0.entry(id).or_insert_with(open).0.sample(seconds);
        }
    }
}
