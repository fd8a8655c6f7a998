//! The disks that a command's caps cover, and which of them it uses.

use std::collections::BTreeSet;

use iofair_disk::{Device, DeviceNumber};

use crate::kernel::Disk;
use crate::load::Load;
use crate::tasks::{Host, Storage};
use crate::traffic::DiskSample;

struct Watched {
    disk: Disk,
    /// For a loop device, the disk that holds its file.
    backing: Option<DeviceNumber>,
    load: Load,
    /// What it did since its load was last updated.
    fresh: DiskSample,
}

pub struct Disks {
    all: Vec<Watched>,
    /// The user has named them, so other storage is not covered.
    pub are_chosen: bool,
    used: BTreeSet<DeviceNumber>,
    /// The one under the job's working folder.
    working: Option<DeviceNumber>,
}

impl Disks {
    pub fn watch(devices: &[Device], are_chosen: bool, host: &Host, pid: i32) -> Disks {
        let watch = |device: &Device| {
            let backing = device.loop_file().and_then(|file| host.filesystems.under(&file)?.disk);
            Some(Watched {
                disk: Disk::open(device).ok()?,
                backing,
                load: Load::default(),
                fresh: DiskSample::default(),
            })
        };
        let working = host.filesystems.working_disk(pid);
        Disks { all: devices.iter().filter_map(watch).collect(), are_chosen, used: BTreeSet::new(), working }
    }

    /// I/O that cannot be placed counts.
    pub fn covers(&self, storage: Option<Storage>) -> bool {
        let is_watched = |number| self.all.iter().any(|it| it.disk.number == number);
        !self.are_chosen || storage.is_none_or(|it| it.disk.map_or(it.is_local(), is_watched))
    }

    pub fn note_use(&mut self, number: DeviceNumber) {
        // Its counters have not been read while others were known to be in use.
        let is_stale = !self.used.is_empty() && !self.used.contains(&number);
        if let Some(watched) = self.all.iter_mut().find(|it| it.disk.number == number) {
            self.used.insert(number);
            if is_stale {
                let _ = watched.disk.sample();
            }
        }
    }

    /// The I/O of a loop device is charged again on the disk that holds its file, and must not count twice.
    pub fn is_below_used(&self, number: DeviceNumber) -> bool {
        self.all.iter().any(|it| it.backing == Some(number) && self.used.contains(&it.disk.number))
    }

    /// While none is known to be used, any may be.
    fn is_relevant(&self, number: DeviceNumber) -> bool {
        self.used.is_empty() || self.used.contains(&number) && !self.is_below_used(number)
    }

    fn relevant(&self) -> impl Iterator<Item = &Watched> {
        self.all.iter().filter(|it| self.is_relevant(it.disk.number))
    }

    pub fn used_count(&self) -> usize {
        self.relevant().count().min(self.used.len())
    }

    /// Those in use, as `sda+sdb`.
    pub fn name(&self) -> String {
        let is_known = self.are_chosen || !self.used.is_empty();
        let names: Vec<_> = self.relevant().filter(|_| is_known).map(|it| it.disk.name.as_str()).collect();
        if names.is_empty() { "all".into() } else { names.join("+") }
    }

    /// What was done since the last call: on the disks whose journals the job may be filling, and on those
    /// that it only might come to use.
    pub fn sample(&mut self) -> [DiskSample; 2] {
        let relevant: Vec<_> = self.relevant().map(|it| it.disk.number).collect();
        let is_known = self.are_chosen || !self.used.is_empty();
        let mut sums = [DiskSample::default(); 2];
        for watched in self.all.iter_mut().filter(|it| relevant.contains(&it.disk.number)) {
            let sample = watched.disk.sample().unwrap_or_default();
            watched.fresh.in_flight = 0;
            watched.fresh += sample;
            sums[usize::from(!is_known && self.working != Some(watched.disk.number))] += sample;
        }
        sums
    }

    /// The busiest of those in use, after `seconds` of samples.
    pub fn busiest(&mut self, seconds: f64) -> Load {
        self.all.iter_mut().for_each(|it| it.load.update(seconds, &std::mem::take(&mut it.fresh)));
        let loads = self.relevant().map(|it| &it.load);
        loads.max_by(|a, b| a.busy().total_cmp(&b.busy())).cloned().unwrap_or_default()
    }
}
