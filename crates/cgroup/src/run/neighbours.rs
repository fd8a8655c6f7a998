//! Watches the disks that a command uses, for its watermark and for idle priority.

use std::collections::BTreeSet;

use iofair_disk::{Device, DeviceNumber};

use crate::kernel::Disk;
use crate::plan::{Company, Load};
use crate::traffic::Traffic;

pub struct Neighbours {
    disks: Vec<(Disk, Load)>,
    company: Company,
    /// The command's I/O since the last look.
    pub own: Traffic,
}

impl Neighbours {
    pub fn watch(devices: &[Device]) -> Neighbours {
        let disks = devices.iter().filter_map(|device| Some((Disk::open(device).ok()?, Load::default())));
        Neighbours { disks: disks.collect(), company: Company::default(), own: Traffic::default() }
    }

    /// The busiest of the `used` disks, or of all while none is known, and whether others use them.
    pub fn look(
        &mut self,
        seconds: f64,
        used: &BTreeSet<DeviceNumber>,
        has_dirty_data: bool,
    ) -> (Load, bool) {
        let is_known = self.disks.iter().any(|(disk, _)| used.contains(&disk.number));
        let (mut traffic, mut in_flight, mut busiest) = (Traffic::default(), 0, Load::default());
        self.disks.retain_mut(|(disk, load)| {
            let Ok(sample) = disk.sample() else { return false };
            load.update(seconds, &sample);
            if !is_known || used.contains(&disk.number) {
                traffic += sample.traffic;
                in_flight += sample.in_flight;
                if load.busy() >= busiest.busy() {
                    busiest = load.clone();
                }
            }
            true
        });
        let own = std::mem::take(&mut self.own);
        self.company.update(seconds, &traffic, &own, !has_dirty_data && (own.is_empty() || in_flight == 0));
        (busiest, self.company.is_present())
    }
}
