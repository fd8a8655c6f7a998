//! Measures how long the cgroups that use a disk wait for it.

use std::collections::BTreeMap;

use iofair_disk::DeviceNumber;

use super::site::Site;
use super::units::Units;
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
        sites: &mut BTreeMap<DeviceNumber, Site>,
        units: &Units,
        version: Version,
    ) {
        // A stall names no disk, so it goes to the one on which the cgroup has most in flight.
        let mut likeliest = BTreeMap::<Id, (f64, DeviceNumber)>::new();
        for (&disk, site) in sites.iter() {
            for (&id, member) in &site.plan.members {
                let best = likeliest.entry(id).or_insert((0.0, disk));
                *best = if member.in_flight() > best.0 { (member.in_flight(), disk) } else { *best };
            }
        }
        self.0.retain(|id, _| likeliest.contains_key(id));
        for (id, (_, disk)) in likeliest {
            let Some((unit, site)) = units.get(id).zip(sites.get_mut(&disk)) else { continue };
            let open = || (Stall::open(unit.folder.handle(), version), unit.folder.clone());
            site.seen.entry(id).or_default().stalled_seconds +=
                self.0.entry(id).or_insert_with(open).0.sample(seconds);
        }
    }
}
