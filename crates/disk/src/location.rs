//! What lies under a path.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::device::{Device, write_below};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filesystem {
    /// Its type as `mount` shows it, such as `ext4`.
    pub kind: String,
    pub source: String,
    /// The first place where it is mounted, so that bind mounts agree.
    #[serde(with = "iofair_link::path")]
    pub mount_point: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    /// `None` when the path is a block device.
    pub filesystem: Option<Filesystem>,
    /// The top of the chain: usually one device, several for btrfs, none for FUSE, NFS or tmpfs.
    pub devices: Vec<Device>,
}

impl Location {
    /// A name that everything on the same disks shares: `sda`, `sda+sdb`, or `fuse:/mnt/x` with no device.
    pub fn disk_name(&self) -> String {
        match &self.filesystem {
            Some(filesystem) if self.devices.is_empty() => {
                let Filesystem { kind, source, mount_point } = filesystem;
                match kind.as_str() {
                    // Every dataset is a filesystem of its own, on the disks of its pool.
                    "zfs" => format!("zfs:{}", source.split('/').next().unwrap_or(source)),
                    _ => format!("{kind}:{}", mount_point.display()),
                }
            }
            _ => self.disks().iter().map(|disk| disk.name.as_str()).collect::<Vec<_>>().join("+"),
        }
    }

    /// Tells its disks from all others, under any name and after a boot. Reading it may ask the devices.
    pub fn disk_identity(&self) -> String {
        let mut disks: Vec<_> = self.disks().into_iter().map(Device::identity).collect();
        disks.sort();
        match &self.filesystem {
            // A pool's name has its source already, and each dataset has another.
            Some(filesystem) if disks.is_empty() && filesystem.kind == "zfs" => {
                format!("{:?}", self.disk_name())
            }
            Some(filesystem) if disks.is_empty() => {
                format!("{:?} from {:?}", self.disk_name(), filesystem.source)
            }
            _ => disks.join(" + "),
        }
    }

    /// Where a cgroup's limits belong: the topmost whole devices. The kernel refuses partitions, and
    /// lower layers may no longer know whose request they carry.
    pub fn limit_devices(&self) -> Vec<&Device> {
        distinct(self.devices.iter().map(Device::whole).collect())
    }

    /// The disks at the bottom of the chain, where the kernel's schedulers and iocost work.
    pub fn disks(&self) -> Vec<&Device> {
        let (mut pending, mut disks): (Vec<&Device>, _) = (self.devices.iter().collect(), Vec::new());
        while let Some(device) = pending.pop() {
            if device.below.is_empty() {
                disks.push(device);
            }
            pending.extend(&device.below);
        }
        distinct(disks)
    }
}

fn distinct(mut devices: Vec<&Device>) -> Vec<&Device> {
    devices.sort_by_key(|device| &device.name);
    devices.dedup_by_key(|device| device.number);
    devices
}

/// The whole chain: `ext4 at / > dm-0 (vg-root) > sda2 > sda`.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.filesystem {
            Some(filesystem) => {
                write!(f, "{} at {}", filesystem.kind, filesystem.mount_point.display())?;
                write_below(f, &self.devices)
            }
            None => self.devices.iter().try_for_each(|device| device.fmt(f)),
        }
    }
}
