//! An open image, as the engine sees it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Clusters, Topology, checksums, descriptor_path, direct};

/// What holds an image, which decides how it is trimmed and zeroed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Medium {
    File,
    Device {
        /// The device zeroes a range itself; otherwise the kernel would quietly write it.
        offloads_zeroing: bool,
    },
}

/// An open range of a file or block device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    /// Opening the range again in the same way gives the same `Arc`, also if it has grown. The locks
    /// belong to [`Images`](crate::Images).
    #[serde(with = "iofair_link::shared")]
    pub file: Arc<File>,
    pub medium: Medium,
    /// Where the range starts in `file`.
    pub offset: u64,
    pub size: u64,
    pub read_only: bool,
    /// With `O_DIRECT`: the alignment that it needs, at most 4096, of which `offset` and `size` are
    /// multiples. `None` if `file` goes through the page cache.
    pub direct_alignment: Option<u32>,
    /// Its storage computes checksums, so memory must not change while a direct transfer uses it.
    pub has_checksums: bool,
    /// The name of the disk underneath. Images with the same name share a scheduler.
    pub disk: String,
    /// Roughly where byte 0 of `file` lies on that disk: a multiple of 4096 below 2^62, far enough from
    /// other files' that their bytes get different positions.
    pub disk_position: u64,
    /// If this is set, `size` is what the guest sees and says nothing of the file.
    #[serde(default)]
    pub qcow2: Option<Qcow2Info>,
    /// Another daemon may have it open too, and only the one with the [`AccessLock`](crate::AccessLock) may use it.
    #[serde(default)]
    pub is_shared: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Qcow2Info {
    pub clusters: Clusters,
    /// Its backing files, nearest first. They list none of their own.
    pub bases: Vec<Image>,
    /// Its header may still have a smaller size.
    pub must_grow: bool,
}

/// Files are taken to lie this far apart (64 TiB), in one of `SLOTS` places.
const SLOT_BYTES: u64 = 1 << 46;
const SLOTS: u64 = (1 << 16) - 1;

/// The start of a slot. Position 0 is left to the disk itself.
pub(crate) fn slot_position(slot: u64) -> u64 {
    (slot % SLOTS + 1) * SLOT_BYTES
}

impl Image {
    /// What the offsets, lengths and addresses of transfers must be multiples of.
    #[inline]
    pub fn alignment(&self) -> u64 {
        self.direct_alignment.map_or(1, u64::from)
    }

    /// Itself, and its backing files.
    pub fn layers(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.qcow2.iter().flat_map(|it| &it.bases))
    }

    /// A writable range of a regular file that the caller made, which may be unlinked. It is grown if
    /// short, and uses `O_DIRECT` if it can, as every clone of `file` then does. Nothing is locked or recorded.
    pub fn scratch(file: File, offset: u64, size: u64) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let Some(end) = offset.checked_add(size).filter(|_| metadata.is_file()) else {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a range of a regular file"));
        };
        if metadata.len() < end {
            file.set_len(end)?;
        }
        let name = std::fs::read_link(descriptor_path(&file)).unwrap_or_default();
        let topology = Topology::system();
        let location = name.ancestors().find_map(|path| topology.locate(path).ok());
        Ok(Self {
            direct_alignment: direct::enable(&file, location.as_ref(), &[offset, size], None).ok(),
            has_checksums: checksums::are_computed(&file, location.as_ref()),
            file: Arc::new(file),
            medium: Medium::File,
            offset,
            size,
            read_only: false,
            disk: location.map_or_else(|| "scratch".to_owned(), |location| location.disk_name()),
            disk_position: slot_position(metadata.ino()),
            qcow2: None,
            is_shared: false,
        })
    }
}
