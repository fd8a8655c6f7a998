//! Counters that an engine has forgotten, kept so that totals since the start never fall.

use std::collections::BTreeMap;

use iofair_engine::DiskStats;
use serde::{Deserialize, Serialize};

use super::gather::{traffic, treatment};
use super::{GroupOnDisk, Status, Traffic, Treatment};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Past {
    /// By group and disk, for as long as the policy has the group.
    groups: BTreeMap<(String, String), GroupOnDisk>,
    disks: BTreeMap<String, Traffic>,
}

impl Past {
    /// Takes the last figures of groups that no longer count on their disks.
    pub fn add(&mut self, disks: &[DiskStats]) {
        for (disk, (name, group)) in
            disks.iter().flat_map(|disk| disk.groups.iter().map(|it| (&disk.name, it)))
        {
            let (traffic, treatment) = (traffic(&group.activity, 0), treatment(&group.status));
            let last = GroupOnDisk { traffic, treatment, ..GroupOnDisk::default() };
            let kept = self.groups.entry((name.clone(), disk.clone())).or_default();
            add_counters(&mut kept.traffic, &mut kept.treatment, &last);
            if !name.contains('/') {
                add_traffic(self.disks.entry(disk.clone()).or_default(), &last.traffic);
            }
        }
    }

    pub fn keep_groups(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.groups.retain(|(name, _), _| is_kept(name));
    }

    pub fn add_to(&self, status: &mut Status) {
        for ((name, disk), kept) in &self.groups {
            let Some(group) = status.groups.get_mut(name) else { continue };
            add_counters(&mut group.traffic, &mut group.treatment, kept);
            if let Some(here) = group.disks.get_mut(disk) {
                add_counters(&mut here.traffic, &mut here.treatment, kept);
            }
        }
        for (name, kept) in &self.disks {
            if let Some(disk) = status.disks.get_mut(name) {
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
