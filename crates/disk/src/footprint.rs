//! Every name that a range of bytes has, so that overlaps show through links and layers.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::device::MAX_STACK_DEPTH;
use crate::mounts::{self, Mount};
use crate::{Device, DeviceKind, DeviceNumber, SECTOR_BYTES, Topology, mapper};

/// What a file or device is, whatever it is called.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Identity {
    File {
        filesystem: u64,
        inode: u64,
    },
    Device(DeviceNumber),
    /// A file still to be created.
    Planned {
        filesystem: u64,
        folder_inode: u64,
        #[serde(with = "iofair_link::path")]
        name: PathBuf,
    },
}

impl Identity {
    pub fn of(metadata: &Metadata) -> Self {
        if metadata.file_type().is_block_device() {
            Self::Device(DeviceNumber::from_raw(metadata.rdev()))
        } else {
            Self::File { filesystem: metadata.dev(), inode: metadata.ino() }
        }
    }
}

/// How a range was reached from the top of the stack. Later variants say less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Route {
    /// It is the same thing under another name.
    Alias,
    Partition,
    /// Through a device-mapper table that we could read.
    Table,
    /// Through RAID or another mapping that we cannot follow: the bytes are somewhere in the range.
    Opaque,
}

impl Route {
    /// Logical volumes that share a disk are taken to be apart, unless their tables say otherwise.
    pub fn can_meet(self, other: Self) -> bool {
        self.max(other) != Route::Opaque || self.min(other) < Route::Table
    }
}

/// A range of one file or device, under one of its names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NamedRange {
    pub identity: Identity,
    #[serde(with = "iofair_link::path")]
    pub path: PathBuf,
    pub range: Range<u64>,
    pub route: Route,
}

impl NamedRange {
    fn overlaps(&self, other: &Self) -> bool {
        self.identity == other.identity
            && self.range.start.max(other.range.start) < self.range.end.min(other.range.end)
            && self.route.can_meet(other.route)
    }
}

/// The same bytes in each layer, topmost first. It does not go from a file to its filesystem's device.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Footprint(pub Vec<NamedRange>);

impl Footprint {
    /// The first layer in which the two share bytes.
    pub fn overlap(&self, other: &Self) -> Option<&NamedRange> {
        self.0.iter().find(|mine| other.0.iter().any(|theirs| mine.overlaps(theirs)))
    }
}

/// Follows a file or device down through overlays, loop devices, partitions and mappings.
pub(crate) struct FootprintFinder<'a> {
    pub topology: &'a Topology,
    pub mounts: &'a [Mount],
    /// The filesystems whose files matter, if not all do. Any other is not touched, as it may hang.
    pub filesystems: Option<BTreeSet<DeviceNumber>>,
}

impl FootprintFinder<'_> {
    pub fn path(&self, path: &Path, range: Range<u64>) -> Footprint {
        let mut found = Vec::new();
        self.follow_path(path, range, Route::Alias, 0, &mut found);
        Footprint(found)
    }

    pub fn device(&self, device: &Device) -> Footprint {
        let mut found = Vec::new();
        self.follow_device(device, 0..device.size_bytes, Route::Alias, 0, &mut found);
        Footprint(found)
    }

    fn follow_path(
        &self,
        path: &Path,
        range: Range<u64>,
        route: Route,
        depth: usize,
        found: &mut Vec<NamedRange>,
    ) {
        if let Some((filesystems, mount)) =
            self.filesystems.as_ref().zip(crate::Mount::deepest(self.mounts, path))
            && !(filesystems.contains(&mount.number) || mount.upper.is_some() || path.starts_with("/dev"))
        {
            return;
        }
        let Ok(metadata) = fs::metadata(path) else { return };
        let identity = Identity::of(&metadata);
        if let Identity::Device(number) = identity
            && let Ok(device) = self.topology.device(number)
        {
            return self.follow_device(&device, range, route, depth, found);
        }
        found.push(NamedRange { identity, path: path.into(), range: range.clone(), route });
        if let Some(mount) = mounts::holding(self.mounts, path)
            && let Some(upper) = &mount.upper
            && depth < MAX_STACK_DEPTH
        {
            self.follow_path(&mount.in_layer(upper, path), range, route, depth + 1, found);
        }
    }

    fn follow_device(
        &self,
        device: &Device,
        range: Range<u64>,
        route: Route,
        depth: usize,
        found: &mut Vec<NamedRange>,
    ) {
        if depth > MAX_STACK_DEPTH || range.is_empty() {
            return;
        }
        let identity = Identity::Device(device.number);
        found.push(NamedRange { identity, path: device.node(), range: range.clone(), route });
        let table =
            (device.kind == DeviceKind::Mapper).then(|| mapper::linear_table(device.number)).flatten();
        let mut descend = |below, range, step: Route| {
            self.follow_device(below, range, route.max(step), depth + 1, found);
        };
        match (device.kind, table) {
            (DeviceKind::Partition, _) => {
                let start = device.count("start").saturating_mul(SECTOR_BYTES);
                descend(device.whole(), shifted(range, start), Route::Partition);
            }
            (DeviceKind::Loop, _) => {
                if let Some(file) = device.loop_file() {
                    let range = shifted(range, device.count("loop/offset"));
                    self.follow_path(&file, range, route, depth + 1, found);
                }
            }
            (_, Some(table)) => {
                for segment in table {
                    let within = |byte: u64| byte.saturating_sub(segment.start).min(segment.length);
                    if let Some(below) = device.below.iter().find(|below| below.number == segment.target) {
                        let part = within(range.start)..within(range.end);
                        descend(below, shifted(part, segment.target_start), Route::Table);
                    }
                }
            }
            _ => device.below.iter().for_each(|below| descend(below, 0..below.size_bytes, Route::Opaque)),
        }
    }
}

fn shifted(range: Range<u64>, by: u64) -> Range<u64> {
    range.start.saturating_add(by)..range.end.saturating_add(by)
}
