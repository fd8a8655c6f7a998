//! Counters that the engine forgets at a reload, kept so that totals since the start never fall.

use std::collections::BTreeMap;

use super::{GroupOnDisk, Snapshot, Traffic, Treatment};

#[derive(Default)]
pub struct Past {
    /// By group and disk, for as long as the policy has the group.
    groups: BTreeMap<(String, String), GroupOnDisk>,
    disks: BTreeMap<String, Traffic>,
}

impl Past {
    /// Takes the engine's own figures from before and after a reload.
    pub fn note(&mut self, before: &Snapshot, after: &Snapshot) {
        for (name, group) in &before.groups {
            let has_left =
                |disk: &str| after.groups.get(name).is_none_or(|now| !now.disks.contains_key(disk));
            for (disk, here) in group.disks.iter().filter(|(disk, _)| has_left(disk)) {
                let kept = self.groups.entry((name.clone(), disk.clone())).or_default();
                add_counters(&mut kept.traffic, &mut kept.treatment, here);
                if !name.contains('/') {
                    add_traffic(self.disks.entry(disk.clone()).or_default(), &here.traffic);
                }
            }
        }
        self.groups.retain(|(name, _), _| after.groups.contains_key(name));
    }

    pub fn add_to(&self, snapshot: &mut Snapshot) {
        for ((name, disk), kept) in &self.groups {
            let Some(group) = snapshot.groups.get_mut(name) else { continue };
            add_counters(&mut group.traffic, &mut group.treatment, kept);
            if let Some(here) = group.disks.get_mut(disk) {
                add_counters(&mut here.traffic, &mut here.treatment, kept);
            }
        }
        for (name, kept) in &self.disks {
            if let Some(disk) = snapshot.disks.get_mut(name) {
                add_traffic(&mut disk.traffic, kept);
            }
        }
    }
}

fn add_counters(traffic: &mut Traffic, treatment: &mut Treatment, more: &GroupOnDisk) {
    add_traffic(traffic, &more.traffic);
    treatment.throttled_requests += more.treatment.throttled_requests;
    treatment.throttled_seconds += more.treatment.throttled_seconds;
    treatment.late_requests += more.treatment.late_requests;
}

fn add_traffic(sum: &mut Traffic, more: &Traffic) {
    sum.read_bytes += more.read_bytes;
    sum.write_bytes += more.write_bytes;
    sum.disk_read_bytes += more.disk_read_bytes;
    sum.disk_write_bytes += more.disk_write_bytes;
    sum.reads += more.reads;
    sum.writes += more.writes;
    sum.flushes += more.flushes;
    sum.trims += more.trims;
    sum.zeroes += more.zeroes;
    sum.errors += more.errors;
    sum.wait_seconds += more.wait_seconds;
    sum.disk_seconds += more.disk_seconds;
}
