//! A block device that limits can be set on, and its statistics.

use std::io;
use std::path::PathBuf;

use iofair_disk::{Device, DeviceNumber, Topology};

use super::KernelFile;
use crate::traffic::{DiskSample, PerFlow};

pub struct Disk {
    pub name: String,
    pub number: DeviceNumber,
    stat: KernelFile,
    last: DiskSample,
}

impl Disk {
    pub fn open(device: &Device) -> io::Result<Disk> {
        let stat = KernelFile::open(device.sysfs.join("stat"))?;
        let last = parse(&stat.read()?);
        Ok(Disk { name: device.name.clone(), number: device.number, stat, last })
    }

    /// What it did since the last call.
    pub fn sample(&mut self) -> io::Result<DiskSample> {
        let now = parse(&self.stat.read()?);
        Ok(now.since(&std::mem::replace(&mut self.last, now)))
    }
}

fn parse(text: &str) -> DiskSample {
    let fields: Vec<u64> = text.split_whitespace().map(|field| field.parse().unwrap_or(0)).collect();
    let field = |index: usize| fields.get(index).copied().unwrap_or(0);
    let seconds = |index| field(index) as f64 / 1e3;
    DiskSample {
        traffic: PerFlow([field(2) * 512, field(6) * 512, field(0), field(4)]),
        occupied_seconds: seconds(9),
        request_seconds: [seconds(3), seconds(7)],
        in_flight: field(8),
        flushes: field(15),
        flush_seconds: seconds(16),
    }
}

/// The devices that take the limits for all of this machine's storage.
pub fn every_disk() -> Vec<Device> {
    covered_disks(&Topology::system(), &[]).unwrap_or_default()
}

/// The devices that take the limits for some paths, or for every disk if there are none: the topmost of
/// each stack, where a request still belongs to the cgroup that made it. zram is memory, and
/// mostly swap, so it has to be named.
pub fn covered_disks(topology: &Topology, paths: &[PathBuf]) -> io::Result<Vec<Device>> {
    let mut devices = Vec::new();
    if paths.is_empty() {
        let all = topology.whole_devices()?;
        // A disk under LVM is kept if it has partitions, since another one may be in use directly.
        let is_inside = |device: &Device| {
            all.iter().any(|upper| upper.below.iter().any(|lower| lower.number == device.number))
                && std::fs::read_dir(device.sysfs.join("holders")).is_ok_and(|mut all| all.next().is_some())
        };
        devices.extend(
            all.iter().filter(|device| !is_inside(device) && !device.name.starts_with("zram")).cloned(),
        );
    }
    for path in paths {
        let location = topology.locate(path)?;
        if location.limit_devices().is_empty() {
            let path = path.display();
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!("{path} is on no block device ({location}), so the kernel cannot limit it"),
            ));
        }
        devices.extend(location.limit_devices().into_iter().cloned());
    }
    devices.sort_by_key(|device| device.number);
    devices.dedup_by_key(|device| device.number);
    Ok(devices)
}
