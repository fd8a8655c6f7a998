//! The cgroup that a command is started in.
//!
//! It is a child of the cgroup that iofair itself is in, so every limit from there still applies.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io;
use std::path::Path;

use iofair_disk::{Device, DeviceNumber};

use crate::kernel::{Cgroup, Hierarchy, Record, Version, is_gone, processes};
use crate::traffic::{Flow, Limits, Traffic};

struct Limited {
    /// On v1, the limits of the cgroup that the command came from.
    inherited: Limits,
    in_force: Limits,
    total: Traffic,
}

pub struct Enclosure {
    pub version: Version,
    cgroup: Cgroup,
    /// On v1, where its limits do not cover a child.
    home: Option<Cgroup>,
    disks: BTreeMap<DeviceNumber, Limited>,
    _record: Record,
}

impl Enclosure {
    pub fn create(records: &Path, devices: &[Device]) -> io::Result<Enclosure> {
        let Hierarchy { root: home, version } = Hierarchy::own()?;
        rustix::fs::access(&home, rustix::fs::Access::WRITE_OK)
            .map_err(|_| io::Error::other(format!("this user cannot make a cgroup in {}", home.display())))?;
        let mut record = Record::start(records)?;
        let name = format!("iofair-{}", std::process::id());
        if version == Version::V2 {
            let is_root = !home.join("cgroup.type").exists();
            if !is_root && processes(&home).len() > 1 {
                return Err(io::Error::other(format!(
                    "cgroup v2 allows no limits below {} while other processes are in it; \
                     start iofair under `systemd-run --scope -p Delegate=yes`",
                    home.display()
                )));
            } else if !is_root {
                record.take_refuge(&home.join(format!("{name}-self")))?;
            }
            record.enable(&home, "io")?;
        }
        let path = home.join(name);
        record.create_cgroup(&path)?;
        let mut cgroup = Cgroup::open(&path, version)?;
        if version == Version::V1 {
            cgroup.copy_v1_limits(&home)?;
        }
        let mut disks = BTreeMap::new();
        for device in devices {
            let inherited = cgroup.limits(device.number, &Flow::ALL)?;
            match cgroup.start_counting(device.number) {
                Err(error) if is_gone(&error) => continue,
                started => started?,
            }
            disks
                .insert(device.number, Limited { inherited, in_force: inherited, total: Traffic::default() });
        }
        let home = (version == Version::V1).then(|| Cgroup::open(&home, version).ok()).flatten();
        Ok(Enclosure { version, cgroup, home, disks, _record: record })
    }

    /// Takes over changes to the limits of the cgroup that the command came from.
    pub fn inherit(&mut self) {
        let Some(home) = &mut self.home else { return };
        for (&number, disk) in &mut self.disks {
            disk.inherited = home.limits(number, &Flow::ALL).unwrap_or(disk.inherited);
        }
    }

    /// A process enters by writing `0` to this.
    pub fn door(&self) -> io::Result<File> {
        OpenOptions::new().write(true).open(self.cgroup.path().join("cgroup.procs"))
    }

    /// Sets the limits on every disk but those for which `is_spared`. A disk that has vanished is forgotten.
    pub fn limit(&mut self, limits: &Limits, is_spared: impl Fn(DeviceNumber) -> bool) -> io::Result<()> {
        let mut result = Ok(());
        self.disks.retain(|&number, disk| {
            let wanted = if is_spared(number) { disk.inherited } else { limits.tightest(&disk.inherited) };
            let set = self.cgroup.set_limits(number, &disk.in_force, &wanted);
            disk.in_force = wanted;
            match set {
                Err(error) if is_gone(&error) => return false,
                Err(error) => result = Err(error),
                Ok(()) => {}
            }
            true
        });
        result
    }

    /// What the kernel has counted on each disk since the last call.
    pub fn new_traffic(&mut self) -> Vec<(DeviceNumber, Traffic)> {
        let totals = self.cgroup.new_traffic().ok().flatten().unwrap_or_default();
        let grown = totals.into_iter().filter_map(|(number, total)| {
            let before = std::mem::replace(&mut self.disks.get_mut(&number)?.total, total);
            Some((number, total.since(&before)))
        });
        grown.filter(|(_, traffic)| !traffic.is_empty()).collect()
    }
}
