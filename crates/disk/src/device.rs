//! A block device as sysfs describes it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};

use crate::SECTOR_BYTES;

/// Real stacks are a handful deep. The bound only stops a cycle.
pub(crate) const MAX_STACK_DEPTH: usize = 16;

/// Written `MAJOR:MINOR`, as in sysfs and cgroup files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

impl DeviceNumber {
    pub(crate) fn from_raw(raw: u64) -> Self {
        Self { major: rustix::fs::major(raw), minor: rustix::fs::minor(raw) }
    }
}

impl fmt::Display for DeviceNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.major, self.minor)
    }
}

impl FromStr for DeviceNumber {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        text.split_once(':')
            .and_then(|(major, minor)| Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? }))
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, format!("{text:?} is not MAJOR:MINOR")))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceKind {
    Disk,
    Partition,
    /// Device-mapper: LVM, LUKS, multipath.
    Mapper,
    /// Software RAID (md).
    Raid,
    /// It has a queue of its own, so it counts as a disk, with nothing below it.
    Loop,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    /// The kernel's name, such as `sda2` or `dm-0`.
    pub name: String,
    pub number: DeviceNumber,
    pub kind: DeviceKind,
    pub size_bytes: u64,
    pub sector_bytes: u32,
    /// Its folder in sysfs.
    #[serde(with = "iofair_link::path")]
    pub sysfs: PathBuf,
    /// The devices that it is built on.
    pub below: Vec<Device>,
}

impl Device {
    /// Reads the device at a sysfs folder, or at a link to one, and everything below it.
    pub(crate) fn read(link: &Path) -> io::Result<Self> {
        Self::read_at_depth(link, 0)
    }

    fn read_at_depth(link: &Path, depth: usize) -> io::Result<Self> {
        if depth > MAX_STACK_DEPTH {
            return Err(io::Error::other(format!("{}: devices are stacked too deep", link.display())));
        }
        let sysfs = fs::canonicalize(link)?;
        let kinds = [
            ("partition", DeviceKind::Partition),
            ("dm", DeviceKind::Mapper),
            ("md", DeviceKind::Raid),
            ("loop", DeviceKind::Loop),
        ];
        let kind = kinds.iter().find(|(mark, _)| sysfs.join(mark).exists());
        let mut device = Self {
            name: sysfs.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            number: fs::read_to_string(sysfs.join("dev"))?.trim().parse()?,
            kind: kind.map_or(DeviceKind::Disk, |&(_, kind)| kind),
            size_bytes: 0,
            sector_bytes: 0,
            sysfs,
            below: Vec::new(),
        };
        let below = match device.kind {
            DeviceKind::Partition => vec![device.sysfs.join("..")],
            _ => entries(&device.sysfs.join("slaves")),
        };
        for link in below {
            device.below.push(Self::read_at_depth(&link, depth + 1)?);
        }
        device.size_bytes = device.count("size").saturating_mul(SECTOR_BYTES);
        let sector_bytes = device.whole().count("queue/logical_block_size").max(SECTOR_BYTES);
        device.sector_bytes = u32::try_from(sector_bytes).unwrap_or(u32::MAX);
        Ok(device)
    }

    /// For a partition, the device that it is part of; otherwise the device itself.
    pub fn whole(&self) -> &Device {
        match (self.kind, self.below.first()) {
            (DeviceKind::Partition, Some(whole)) => whole,
            _ => self,
        }
    }

    /// The present text of one of its sysfs files, such as `queue/scheduler`.
    pub fn attribute(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.sysfs.join(name)).ok().map(|text| text.trim().to_owned())
    }

    /// The file under a loop device. Its name need not be UTF-8, and may end in a space.
    pub fn loop_file(&self) -> Option<PathBuf> {
        let line = fs::read(self.sysfs.join("loop/backing_file")).ok()?;
        Some(OsStr::from_bytes(line.strip_suffix(b"\n").unwrap_or(&line)).into())
    }

    /// What it is, as against its name, which another disk may have after a boot. A cloud volume gets faster as it
    /// grows, so its size counts too. Reading it may ask the device.
    pub(crate) fn identity(&self) -> String {
        let read = |name| self.attribute(name).filter(|text| !text.is_empty());
        let marks = ["wwid", "device/wwid", "serial", "device/serial", "loop/backing_file"];
        let mark = marks.into_iter().find_map(read).unwrap_or_else(|| self.name.clone());
        format!("{:?} {mark:?} of {} bytes", read("device/model").unwrap_or_default(), self.size_bytes)
    }

    /// A numeric attribute; 0 if it is absent.
    pub(crate) fn count(&self, name: &str) -> u64 {
        self.attribute(name).and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    pub(crate) fn partitions(&self) -> Vec<Device> {
        let folders = entries(&self.sysfs).into_iter().filter(|path| path.join("partition").is_file());
        folders.filter_map(|path| Self::read(&path).ok()).collect()
    }

    /// Where its node usually is. In a container it may be absent, or another device's.
    pub(crate) fn node(&self) -> PathBuf {
        // sysfs spells the slash of names such as `cciss/c0d0` as `!`.
        Path::new("/dev").join(self.name.replace('!', "/"))
    }
}

/// The chain from this device down: `dm-0 (vg-root) > md0 > [sda1 > sda, sdb1 > sdb]`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        if let Some(label) = self.attribute("dm/name").or_else(|| self.attribute("loop/backing_file")) {
            write!(f, " ({label})")?;
        }
        write_below(f, &self.below)
    }
}

pub(crate) fn write_below(f: &mut fmt::Formatter<'_>, devices: &[Device]) -> fmt::Result {
    match devices {
        [] => Ok(()),
        [only] => write!(f, " > {only}"),
        _ => write!(f, " > [{}]", devices.iter().map(Device::to_string).collect::<Vec<_>>().join(", ")),
    }
}

/// A folder's entries in order; none if it cannot be read.
pub(crate) fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths
}
