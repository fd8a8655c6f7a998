//! Keeps the governed disks in line with the machine and the rules.

use std::collections::BTreeMap;

use iofair_disk::{Device, DeviceNumber, Topology};

use super::Rules;
use super::governed_disk::GovernedDisk;
use crate::kernel::every_disk;

#[derive(Default)]
pub struct Disks {
    pub by_number: BTreeMap<DeviceNumber, GovernedDisk>,
    /// A short description of the machine's disks, which is cheaper to get than their topology.
    seen: String,
}

impl Disks {
    pub fn may_have_changed(&mut self) -> bool {
        // The file lists every disk that has a size.
        let text = std::fs::read_to_string("/proc/partitions").unwrap_or_default();
        std::mem::replace(&mut self.seen, text) != self.seen
    }

    /// Returns whether the governed disks have changed.
    pub fn find(&mut self, rules: &Rules) -> bool {
        let topology = Topology::system();
        let named =
            rules.rules.iter().flat_map(|rule| &rule.disks).filter_map(|it| topology.device(it.number).ok());
        let mut devices: Vec<Device> = named.filter(|device| device.size_bytes > 0).collect();
        if rules.rules.iter().any(|rule| rule.disks.is_empty()) {
            devices.extend(every_disk());
        }
        let before: Vec<_> = self.by_number.keys().copied().collect();
        self.by_number.retain(|number, _| devices.iter().any(|device| device.number == *number));
        for device in devices {
            if !self.by_number.contains_key(&device.number) {
                self.by_number.extend(Some(device.number).zip(GovernedDisk::open(device).ok()));
            }
        }
        !self.by_number.keys().eq(&before)
    }
}
