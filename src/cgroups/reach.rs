//! The disks and filesystems of this machine on which a setting for processes cannot hold.

use std::collections::{BTreeMap, BTreeSet};

use iofair_cgroup::{Escape, Version};
use iofair_disk::{Device, Mount, Topology};
use iofair_sched::{GroupSettings, Rate};

use crate::policy::{GroupKey, has_cap};

/// A plain cap is the kernel's own. These are kept by watching the disk.
const STEERED: [GroupKey; 7] = [
    GroupKey::Weight,
    GroupKey::Min,
    GroupKey::ReadMin,
    GroupKey::WriteMin,
    GroupKey::Latency,
    GroupKey::Priority,
    GroupKey::Watermark,
];

/// The first key that is set, and needs the disk's statistics.
pub fn steered_key(settings: &GroupSettings) -> Option<GroupKey> {
    STEERED.into_iter().find(|key| key.show(settings) != key.show(&GroupSettings::default()))
}

/// With no key at all, a group is still promised an equal share.
pub(super) fn is_steered(all: &[GroupSettings]) -> bool {
    all.iter().any(|it| steered_key(it).is_some()) || !all.iter().any(has_cap)
}

pub(super) fn caps_writes(all: &[GroupSettings]) -> bool {
    all.iter().any(|it| [it.max.total, it.max.write, it.burst_max] != [Rate::default(); 3])
}

/// A sentence for each of the disks that has no statistics to keep `key` by.
pub fn uncounted(key: GroupKey, disks: &[Device]) -> Vec<String> {
    let causes = disks.iter().filter_map(|disk| Topology::system().uncounted(disk));
    causes.map(|cause| format!("{} cannot hold, as {cause}", key.name())).collect()
}

/// The mounted filesystems on which some I/O passes every limit.
pub(super) struct Escapes(Vec<(Mount, Vec<Device>, Escape)>);

impl Escapes {
    /// No filesystem is touched.
    pub fn find(topology: &Topology, version: Version) -> Self {
        let mut seen = BTreeSet::new();
        let mounts = topology.mounts().into_iter().filter(|mount| seen.insert(mount.number));
        let found = mounts.filter_map(|mount| {
            let (escape, devices) = (Escape::of(topology, &mount, version)?, topology.mounted_from(&mount));
            Some((mount, devices, escape))
        });
        Self(found.collect())
    }

    /// A sentence for each type of filesystem that a group with these settings has on its disks. No disks stand
    /// for all storage.
    pub fn of_group(&self, all: &[GroupSettings], disks: &[Device]) -> Vec<String> {
        let is_named = |device: &Device| disks.iter().any(|disk| disk.number == device.whole().number);
        let mut points = BTreeMap::<_, Vec<_>>::new();
        for (mount, devices, escape) in &self.0 {
            let limits_writes = (caps_writes(all) || is_steered(all)) && !mount.has_option("ro");
            let matters = *escape == Escape::Everything || limits_writes;
            if matters && (disks.is_empty() || devices.iter().any(is_named)) {
                points.entry((*escape, &mount.kind)).or_default().push(format!("{:?}", mount.point));
            }
        }
        let sentences = points.into_iter().map(|((escape, kind), points)| {
            let place = format!("{kind} at {}", points.join(", "));
            match escape {
                Escape::Everything => format!(
                    "no setting holds on {place}, whose I/O the kernel charges to no cgroup; use `iofair run` \
                     there, or a filesystem on a block device"
                ),
                Escape::Writeback => format!(
                    "no setting holds for buffered writes to {place}, which the kernel charges to no cgroup; use \
                     `iofair run` there, or XFS, btrfs, f2fs or ext4 without data=journal"
                ),
            }
        });
        sentences.collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn each_filesystem_that_escapes_is_named_once() {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("dev/block/8:0/dev", "8:0"),
            ("dev/block/8:16/dev", "8:16"),
            (
                "self/mountinfo",
                "1 0 0:30 / / rw - zfs tank/root rw\n2 1 0:31 / /a\\012b rw - zfs tank/a rw\n\
                 3 1 0:31 / /bound rw - zfs tank/a rw\n4 1 0:32 / /net rw - nfs4 host:/ rw\n\
                 5 1 0:33 / /sys/fs/fuse/connections rw - fusectl fusectl rw\n6 1 0:34 / /run rw - tmpfs tmpfs rw\n\
                 7 1 8:0 / /stick rw - exfat /dev/sda rw\n8 1 8:16 / /cd ro - iso9660 /dev/sdb ro\n",
            ),
        ] {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        let topology = Topology::new(root.path(), root.path());
        let named = |version, key: GroupKey, disks: &[&str]| {
            let mut settings = GroupSettings::default();
            key.apply(&mut settings, &["1MB/s"]).unwrap();
            let disks: Vec<_> =
                disks.iter().map(|it| topology.device(it.parse().unwrap()).unwrap()).collect();
            let sentences = Escapes::find(&topology, version).of_group(&[settings], &disks);
            let points = |it: &String| it[it.find('"').unwrap()..=it.rfind('"').unwrap()].to_owned();
            sentences.iter().map(points).collect::<Vec<_>>()
        };
        let [net, zfs, stick] = [r#""/net""#, r#""/", "/a\nb""#, r#""/stick""#];
        assert_eq!(named(Version::V2, GroupKey::Max, &[]), [net, zfs, stick]);
        assert_eq!(named(Version::V2, GroupKey::ReadMax, &[]), [net, zfs]);
        assert_eq!(named(Version::V1, GroupKey::Max, &[]), [net, zfs]);
        assert_eq!(named(Version::V2, GroupKey::Min, &["8:0"]), [stick]);
        assert_eq!(named(Version::V2, GroupKey::Max, &["8:16"]), [""; 0]);
    }
}
