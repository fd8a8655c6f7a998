//! What lies behind a process's mounts, found from the mount tables alone: a tenant's mount may hang.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use iofair_disk::{DeviceNumber, Mount, Topology};

use crate::kernel::Version;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A block device, or a filesystem whose write-back cgroup v2 charges to the writer.
    Charged,
    /// Any other filesystem on a block device.
    Local,
    /// Storage that no cgroup counts, such as NFS or ZFS.
    Remote,
    /// The same, and a process's counters miss its reads and direct writes.
    Fuse,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Storage {
    pub kind: Kind,
    /// The first that takes its limits.
    pub disk: Option<DeviceNumber>,
}

impl Storage {
    /// Whether a cgroup counts the requests that the process itself makes.
    pub fn is_local(&self) -> bool {
        matches!(self.kind, Kind::Charged | Kind::Local)
    }
}

/// The I/O on a filesystem that no limit of the daemon's reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Escape {
    Everything,
    Writeback,
}

impl Escape {
    pub fn of(topology: &Topology, mount: &Mount, version: Version) -> Option<Escape> {
        match storage(topology, mount)?.kind {
            Kind::Remote | Kind::Fuse => Some(Escape::Everything),
            // On v1 the daemon holds the writers.
            Kind::Local if version == Version::V2 => Some(Escape::Writeback),
            Kind::Local | Kind::Charged => None,
        }
    }
}

/// A tenant's mount that has storage behind it.
pub struct Filesystem {
    pub storage: Storage,
    mount: Mount,
    /// Where we have the same files: a folder of the filesystem, and our path to it.
    ours: Vec<(PathBuf, PathBuf)>,
}

impl Filesystem {
    /// Only the file in an overlay's top layer can be written out.
    pub fn is_overlay(&self) -> bool {
        self.mount.upper.is_some()
    }

    /// Our name for a file that the tenant knows as `path`.
    pub fn our_path(&self, path: &Path) -> Option<PathBuf> {
        let inside = self.mount.in_layer(Path::new("/"), path);
        self.ours.iter().find_map(|(root, point)| Some(point.join(inside.strip_prefix(root).ok()?)))
    }
}

/// Remembers what lies behind each mount, by its number.
pub struct Filesystems {
    topology: Topology,
    known: BTreeMap<u64, Option<Rc<Filesystem>>>,
    devices: BTreeMap<DeviceNumber, Option<DeviceNumber>>,
}

const IN_MEMORY: [&str; 28] = [
    "tmpfs",
    "devtmpfs",
    "ramfs",
    "hugetlbfs",
    "proc",
    "sysfs",
    "devpts",
    "cgroup",
    "cgroup2",
    "mqueue",
    "debugfs",
    "tracefs",
    "securityfs",
    "bpf",
    "nsfs",
    "autofs",
    "binfmt_misc",
    "configfs",
    "cpuset",
    "efivarfs",
    "fuse.lxcfs",
    "fusectl",
    "nfsd",
    "pstore",
    "resctrl",
    "rootfs",
    "rpc_pipefs",
    "selinuxfs",
];

impl Filesystems {
    pub fn new(topology: Topology) -> Filesystems {
        Filesystems { topology, known: BTreeMap::new(), devices: BTreeMap::new() }
    }

    /// Numbers are reused as mounts and devices come and go.
    pub fn forget(&mut self) {
        self.known.clear();
        self.devices.clear();
    }

    /// `None` if it has no storage, or cannot be found.
    pub fn behind(&mut self, pid: i32, mount: u64) -> Option<Rc<Filesystem>> {
        let topology = &self.topology;
        let find = || {
            let ours = topology.mounts();
            let is_it = |it: &Mount| it.id == mount;
            let mount = ours.iter().find(|it| is_it(it)).cloned();
            let mount = mount.or_else(|| topology.mounts_of(pid).into_iter().find(is_it))?;
            describe(topology, &ours, mount).map(Rc::new)
        };
        self.known.entry(mount).or_insert_with(find).clone()
    }

    /// The storage under a path of ours that has no links in it.
    pub fn under(&self, path: &Path) -> Option<Storage> {
        storage(&self.topology, Mount::deepest(&self.topology.mounts(), path)?)
    }

    /// The disk under a process's working folder.
    pub fn working_disk(&self, pid: i32) -> Option<DeviceNumber> {
        let folder = std::fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
        let mount = Mount::deepest(&self.topology.mounts_of(pid), &folder)?.clone();
        describe(&self.topology, &self.topology.mounts(), mount)?.storage.disk
    }

    pub fn device(&mut self, number: DeviceNumber) -> Storage {
        let whole = || self.topology.device(number).ok().map(|device| device.whole().number);
        Storage { kind: Kind::Charged, disk: *self.devices.entry(number).or_insert_with(whole) }
    }
}

fn storage(topology: &Topology, mount: &Mount) -> Option<Storage> {
    let disk = topology.mounted_from(mount).first().map(|device| device.whole().number);
    let kind = match mount.kind.as_str() {
        kind if IN_MEMORY.contains(&kind) => return None,
        kind if kind.starts_with("fuse") || kind == "virtiofs" => Kind::Fuse,
        // Its layers are out of sight, as inside a container.
        "overlay" => Kind::Charged,
        "ext3" | "ext4" if mount.has_option("data=journal") => Kind::Local,
        "ext2" | "ext3" | "ext4" | "xfs" | "btrfs" | "f2fs" => Kind::Charged,
        _ if disk.is_some() => Kind::Local,
        _ => Kind::Remote,
    };
    Some(Storage { kind, disk })
}

fn describe(topology: &Topology, ours: &[Mount], mount: Mount) -> Option<Filesystem> {
    if let Some(upper) = &mount.upper {
        let storage = storage(topology, Mount::deepest(ours, upper).unwrap_or(&mount))?;
        return Some(Filesystem { storage, ours: vec![("/".into(), upper.clone())], mount });
    }
    let same = ours.iter().filter(|it| it.number == mount.number);
    let ours = same.map(|it| (it.root.clone(), it.point.clone())).collect();
    Some(Filesystem { storage: storage(topology, &mount)?, ours, mount })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_files_have_names_of_ours() {
        let parse = |line: &str| Mount::parse(line.as_bytes()).unwrap();
        let ours = [parse("1 0 0:41 /pool /srv rw - btrfs none rw")];
        let found = |line: &str, path: &str| {
            let filesystem = describe(&Topology::new("/nowhere", "/nowhere"), &ours, parse(line))?;
            Some((filesystem.storage.kind, filesystem.our_path(Path::new(path))))
        };
        let overlay = "7 1 0:40 / / rw - overlay overlay rw,lowerdir=/a,upperdir=/srv/up,workdir=/w";
        assert_eq!(found(overlay, "/log/a"), Some((Kind::Charged, Some("/srv/up/log/a".into()))));
        let bound = "70 7 0:41 /pool/db /data rw shared:2 - btrfs none rw";
        assert_eq!(found(bound, "/data/a"), Some((Kind::Charged, Some("/srv/db/a".into()))));
        assert_eq!(found("71 7 0:42 / /net rw - nfs4 server:/ rw", "/net/a"), Some((Kind::Remote, None)));
        assert_eq!(found("72 7 0:43 / /tmp rw - tmpfs none rw", "/tmp/a"), None);
    }
}
