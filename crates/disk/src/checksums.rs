//! Whether the storage under a file computes checksums or parity over the very memory of a direct transfer.

use std::fs::File;

use crate::Location;

/// As `statfs` names them.
const BTRFS: u32 = 0x9123_683e;
const ZFS: u32 = 0x2fc1_2fc1;
const BCACHEFS: u32 = 0xca45_1a4e;
/// It hides which of the others it lies on.
const OVERLAY: u32 = 0x794c_7630;

/// When in doubt it says yes, which costs only a copy.
pub(crate) fn are_computed(file: &File, location: Option<&Location>) -> bool {
    let by_filesystem = rustix::fs::fstatfs(file)
        .map_or(true, |found| matches!(found.f_type as u32, BTRFS | ZFS | BCACHEFS | OVERLAY));
    // RAID 5 and 6, and disks with integrity data. A stacked device inherits it from those below.
    let mut devices = location.iter().flat_map(|location| &location.devices);
    by_filesystem || devices.any(|device| device.whole().count("queue/stable_writes") > 0)
}
