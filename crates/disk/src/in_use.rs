//! The bytes that the kernel itself is using, found without opening anything.

use std::collections::BTreeSet;

use crate::Device;
use crate::device::entries;
use crate::footprint::{Footprint, FootprintFinder};

/// Mounted filesystems and swap, each with a sentence that says so and how to end it.
pub(crate) struct KernelUses(Vec<(Footprint, String)>);

impl KernelUses {
    /// Touches only the filesystems that hold these footprints, as any other may hang.
    pub fn survey<'a>(finder: &FootprintFinder, footprints: impl Iterator<Item = &'a Footprint>) -> Self {
        let paths: BTreeSet<_> = footprints.flat_map(|it| &it.0).map(|named| &named.path).collect();
        let filesystems =
            paths.into_iter().filter_map(|path| Some(crate::Mount::deepest(finder.mounts, path)?.number));
        let finder = FootprintFinder { filesystems: Some(filesystems.collect()), ..*finder };
        let mut seen = BTreeSet::new();
        let mut uses = Vec::new();
        for mount in finder.mounts.iter().filter(|mount| seen.insert(mount.number)) {
            for device in finder.topology.mounted_from(mount) {
                let reason = format!("{} is mounted at {}; unmount it", device.name, mount.point.display());
                uses.push((finder.device(&device), reason));
            }
        }
        for swap in finder.topology.swaps() {
            let reason = format!("{} is swap space; release it with swapoff", swap.display());
            uses.push((finder.path(&swap, 0..u64::MAX), reason));
        }
        Self(uses)
    }

    pub fn reason(&self, footprint: &Footprint) -> Option<String> {
        self.0.iter().find(|(used, _)| used.overlap(footprint).is_some()).map(|(_, reason)| reason.clone())
    }
}

/// Says which device is built on this one, or on a partition of it.
pub(crate) fn held(device: &Device) -> Option<String> {
    device.partitions().iter().chain([device]).find_map(|part| {
        let holder = entries(&part.sysfs.join("holders")).into_iter().next()?;
        let holder = holder.file_name()?.to_string_lossy();
        Some(format!("{holder} is built on {}; serve {holder} instead, or remove it", part.name))
    })
}
