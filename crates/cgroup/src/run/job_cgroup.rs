//! The cgroup of a job: its counters and its limits.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io;
use std::time::Instant;

use iofair_disk::{Device, DeviceNumber};

use super::Options;
use super::placement::Placement;
use crate::kernel::{Cgroup, Record, SLICE, UnwrittenBytes, Version, is_gone, limit_lines, write_setting};
use crate::traffic::{Flow, Limits, Traffic};

/// Each write of a limit restarts the kernel's slice, which leaks. So a change by less than the first factor waits
/// for one slice, and one by less than the other for ten.
const CHANGES: (f64, f64) = (3.0, 1.08);

struct Limited {
    /// The limits that its processes had before.
    inherited: Limits,
    in_force: Limits,
    written_at: Instant,
    total: Traffic,
}

pub struct JobCgroup {
    pub place: Placement,
    /// Whether the kernel charges it for buffered writes.
    pub sees_writeback: bool,
    cgroup: Cgroup,
    /// On v1, where its limits do not cover a child.
    home: Option<Cgroup>,
    disks: BTreeMap<DeviceNumber, Limited>,
    _record: Record,
}

impl JobCgroup {
    /// Finds or makes the cgroup, and moves a running job into it.
    pub fn around(options: &Options, devices: &[Device]) -> io::Result<JobCgroup> {
        let (name, ours) = (format!("iofair-{}", options.front), options.ours());
        let mut record = Record::start(&options.records)?;
        let place = match options.pid {
            Some(pid) => Placement::for_process(&mut record, &name, pid, &ours)?,
            None => Placement::for_command(&mut record, &name, &ours)?,
        };
        let job_cgroup = JobCgroup::open(place, record, devices)?;
        options.pid.map_or(Ok(()), |pid| job_cgroup.place.gather(pid, &ours)).map(|()| job_cgroup)
    }

    fn open(place: Placement, mut record: Record, devices: &[Device]) -> io::Result<JobCgroup> {
        let Placement { version, path, home } = &place;
        let mut cgroup = Cgroup::open(path, *version)?;
        let home = home.as_ref().filter(|_| *version == Version::V1);
        home.into_iter().try_for_each(|home| cgroup.copy_v1_limits(home))?;
        let mut disks = BTreeMap::new();
        for device in devices {
            let inherited = cgroup.limits(device.number, &Flow::ALL)?;
            for (file, line) in limit_lines(*version, device.number, &inherited, &Flow::ALL) {
                if place.home.is_none() {
                    record.note_setting(path, file, line)?;
                }
            }
            match cgroup.start_counting(device.number) {
                Err(error) if is_gone(&error) => continue,
                started => started?,
            }
            let (written_at, total) = (Instant::now(), Traffic::default());
            disks.insert(device.number, Limited { inherited, in_force: inherited, written_at, total });
        }
        let home = home.and_then(|home| Cgroup::open(home, *version).ok());
        let sees_writeback = *version == Version::V2 && path.join(UnwrittenBytes::FILE).exists();
        let mut job_cgroup = JobCgroup { place, sees_writeback, cgroup, home, disks, _record: record };
        job_cgroup.new_traffic()?;
        Ok(job_cgroup)
    }

    /// Takes over changes to the limits of the cgroup that the job came from.
    pub fn inherit(&mut self) {
        let Some(home) = &mut self.home else { return };
        for (&number, disk) in &mut self.disks {
            disk.inherited = home.limits(number, &Flow::ALL).unwrap_or(disk.inherited);
        }
    }

    /// A process enters by writing `0` to this.
    pub fn procs_file(&self) -> io::Result<File> {
        OpenOptions::new().write(true).open(self.place.path.join("cgroup.procs"))
    }

    /// Sets the limits on every disk but those for which `is_spared`. A disk that has vanished is forgotten.
    pub fn limit(&mut self, limits: &Limits, is_spared: impl Fn(DeviceNumber) -> bool) -> io::Result<()> {
        let mut result = Ok(());
        self.disks.retain(|&number, disk| {
            let wanted = if is_spared(number) { disk.inherited } else { limits.tightest(&disk.inherited) };
            let (change, age) = (wanted.change_from(&disk.in_force), disk.written_at.elapsed());
            if !(change > CHANGES.0.ln()
                || change > CHANGES.1.ln() && age > SLICE
                || change > 0.0 && age > 10 * SLICE)
            {
                return true;
            }
            let set = self.cgroup.set_limits(number, &disk.in_force, &wanted);
            (disk.in_force, disk.written_at) = (wanted, Instant::now());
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
    pub fn new_traffic(&mut self) -> io::Result<Vec<(DeviceNumber, Traffic)>> {
        let grown = self.cgroup.new_traffic()?.into_iter().flatten().filter_map(|(number, total)| {
            let before = std::mem::replace(&mut self.disks.get_mut(&number)?.total, total);
            Some((number, total.since(&before)))
        });
        Ok(grown.filter(|(_, traffic)| !traffic.is_empty()).collect())
    }

    /// On all disks, where the kernel counts it.
    pub fn dirty_bytes(&self) -> u64 {
        UnwrittenBytes::of(&self.place.path).total()
    }

    /// Has the kernel start on the dirty data of a cgroup of ours that is empty. It writes in the background
    /// while more than a part of a cgroup's room is dirty, so this leaves it no more room than it has filled.
    pub fn prompt_writeback(&self) {
        let file = |name| self.place.path.join(name);
        if let (Some(_), Ok(bytes)) = (&self.place.home, std::fs::read_to_string(file("memory.current"))) {
            let _ = write_setting(&file("memory.high"), bytes.trim());
        }
    }
}
