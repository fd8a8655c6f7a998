//! Finds the block devices under a path.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::device::entries;
use crate::mounts::{self, Mount};
use crate::{Device, DeviceNumber, Filesystem, Location, Uncounted};

/// The kernel stacks at most this many overlays.
const MAX_OVERLAY_DEPTH: usize = 2;

/// A view of the machine's devices and mounts. It keeps nothing: every call reads them anew.
#[derive(Clone, Debug)]
pub struct Topology {
    sysfs: PathBuf,
    proc: PathBuf,
}

impl Topology {
    pub fn system() -> Self {
        Self::new("/sys", "/proc")
    }

    /// Of `proc_root`, only `mountinfo`, `swaps` and the kernel's release are read.
    pub fn new(sysfs_root: impl Into<PathBuf>, proc_root: impl Into<PathBuf>) -> Self {
        Self { sysfs: sysfs_root.into(), proc: proc_root.into() }
    }

    /// What lies under an existing file, folder, link or block device.
    pub fn locate(&self, path: &Path) -> io::Result<Location> {
        self.locate_among(&self.mounts(), path)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }

    pub fn device(&self, number: DeviceNumber) -> io::Result<Device> {
        Device::read(&self.sysfs.join(format!("dev/block/{number}"))).map_err(|error| {
            let sysfs = self.sysfs.display();
            io::Error::new(error.kind(), format!("cannot read block device {number} in {sysfs}: {error}"))
        })
    }

    /// Every device in use that is not a partition.
    pub fn whole_devices(&self) -> io::Result<Vec<Device>> {
        let folder = self.sysfs.join("block");
        fs::read_dir(&folder)
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", folder.display())))?;
        // A device that vanishes meanwhile is simply not listed. Hidden ones are paths to another.
        let devices = entries(&folder).into_iter().filter_map(|link| Device::read(&link).ok());
        Ok(devices.filter(|device| device.size_bytes > 0 && device.count("hidden") == 0).collect())
    }

    /// Every device in use that is built on no other, loop devices included.
    pub fn disks(&self) -> io::Result<Vec<Device>> {
        Ok(self.whole_devices()?.into_iter().filter(|device| device.below.is_empty()).collect())
    }

    /// Why a whole device's counters do not move, if they do not.
    pub fn uncounted(&self, device: &Device) -> Option<Uncounted> {
        Uncounted::of(device, &fs::read_to_string(self.proc.join("sys/kernel/osrelease")).unwrap_or_default())
    }

    pub fn mounts(&self) -> Vec<Mount> {
        self.mounts_of("self")
    }

    /// The mounts that a process sees. None of them is touched.
    pub fn mounts_of(&self, process: impl std::fmt::Display) -> Vec<Mount> {
        mounts::parse(&fs::read(self.proc.join(format!("{process}/mountinfo"))).unwrap_or_default())
    }

    /// The files and devices in use as swap.
    pub(crate) fn swaps(&self) -> Vec<PathBuf> {
        let table = fs::read(self.proc.join("swaps")).unwrap_or_default();
        let rows = table.split(|&byte| byte == b'\n').filter(|row| row.starts_with(b"/"));
        rows.filter_map(|row| row.split(u8::is_ascii_whitespace).next()).map(mounts::unescape).collect()
    }

    pub(crate) fn locate_among(&self, mounts: &[Mount], path: &Path) -> io::Result<Location> {
        let path = fs::canonicalize(path)?;
        let metadata = fs::metadata(&path)?;
        if metadata.file_type().is_block_device() {
            let device = self.device(DeviceNumber::from_raw(metadata.rdev()))?;
            return Ok(Location { filesystem: None, devices: vec![device] });
        }
        let Some(mount) = mounts::holding(mounts, &path) else {
            // In a chroot the table lacks the root, and without /proc there is no table.
            let number = DeviceNumber::from_raw(metadata.dev());
            let same_device = |folder: &&Path| fs::metadata(folder).is_ok_and(|m| m.dev() == metadata.dev());
            let top = path.ancestors().take_while(same_device).last().unwrap_or(&path);
            let filesystem =
                Filesystem { kind: "filesystem".into(), source: number.to_string(), mount_point: top.into() };
            let devices = self.device(number).into_iter().collect();
            return Ok(Location { filesystem: Some(filesystem), devices });
        };
        let first = mounts.iter().find(|other| other.number == mount.number).unwrap_or(mount);
        let filesystem = Filesystem {
            kind: mount.kind.clone(),
            source: mount.source.to_string_lossy().into_owned(),
            mount_point: first.point.clone(),
        };
        Ok(Location { filesystem: Some(filesystem), devices: self.under(mounts, mount, &path, 0) })
    }

    fn under(&self, mounts: &[Mount], mount: &Mount, path: &Path, depth: usize) -> Vec<Device> {
        if mount.kind != "overlay" {
            return self.mounted_from(mount);
        }
        // Reads come from the first layer that has the file; new files go to the top one.
        let layers = || mount.upper.iter().chain(&mount.lower);
        let holder = layers().map(|layer| mount.in_layer(layer, path)).find(|real| real.is_file());
        let real = holder.or_else(|| layers().next().cloned()).and_then(|real| fs::canonicalize(real).ok());
        let below = real.as_ref().and_then(|real| Some((mounts::holding(mounts, real)?, real)));
        match below {
            Some((below, real)) if depth < MAX_OVERLAY_DEPTH && below.number != mount.number => {
                self.under(mounts, below, real, depth + 1)
            }
            _ => self.under_hidden_layers(mounts, path),
        }
    }

    /// A container cannot see its overlay's layers. But an overlay reports the size of the filesystem
    /// that holds its top layer, and that one usually shows too, as the mount of `/etc/hosts`.
    fn under_hidden_layers(&self, mounts: &[Mount], path: &Path) -> Vec<Device> {
        let size = |path: &Path| rustix::fs::statfs(path).ok().map(|fs| (fs.f_bsize, fs.f_blocks));
        let Some(wanted) = size(path) else { return Vec::new() };
        let mut alike: Vec<_> = mounts
            .iter()
            .map(|mount| (mount, self.mounted_from(mount)))
            .filter(|(mount, devices)| !devices.is_empty() && size(&mount.point) == Some(wanted))
            .map(|(_, devices)| devices)
            .collect();
        alike.dedup();
        if alike.len() == 1 { alike.remove(0) } else { Vec::new() }
    }

    /// The devices that a filesystem lies on directly.
    pub fn mounted_from(&self, mount: &Mount) -> Vec<Device> {
        if mount.number.major != 0 {
            return self.device(mount.number).into_iter().collect();
        }
        // btrfs and some FUSE filesystems have a made-up number, and name a device as their source.
        let Some(source) = self.device_named(&mount.source) else { return Vec::new() };
        let pools = entries(&self.sysfs.join("fs/btrfs")).into_iter().map(|pool| pool.join("devices"));
        match pools.into_iter().find(|members| members.join(&source.name).exists()) {
            Some(members) => entries(&members).iter().filter_map(|link| Device::read(link).ok()).collect(),
            None => vec![source],
        }
    }

    fn device_named(&self, node: &Path) -> Option<Device> {
        let name = node.strip_prefix("/dev").ok().filter(|name| !name.as_os_str().is_empty())?;
        // By name first: a container has the host's sysfs but not its device nodes.
        let by_name =
            match name.strip_prefix("mapper") {
                Ok(label) => self.whole_devices().ok()?.into_iter().find(|device| {
                    device.attribute("dm/name").is_some_and(|found| Path::new(&found) == label)
                }),
                Err(_) => Device::read(&self.sysfs.join("class/block").join(name)).ok(),
            };
        by_name.or_else(|| {
            let metadata = fs::metadata(node).ok().filter(|found| found.file_type().is_block_device())?;
            self.device(DeviceNumber::from_raw(metadata.rdev())).ok()
        })
    }
}
