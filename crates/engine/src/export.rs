//! What the vhost-user and ublk front ends have in common.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::UNIX_EPOCH;

use iofair_disk::Image;

use crate::Volume;
use crate::path::Kind;

/// The unit in which both count, and the logical block size that both show.
pub(crate) const SECTOR_BYTES: u64 = 512;

/// What a volume's clients may ask for.
#[derive(Clone)]
pub(crate) struct Terms {
    pub name: String,
    /// The data path's key.
    pub volume: usize,
    pub size: u64,
    pub read_only: bool,
}

impl Terms {
    pub(crate) fn new(volume: &Volume, key: usize) -> Self {
        Self {
            name: volume.name.clone(),
            volume: key,
            size: volume.image.size,
            read_only: volume.image.read_only,
        }
    }

    pub(crate) fn allow(&self, kind: Kind, offset: u64, len: u64) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.size)
            && !(self.read_only && kind.changes_data())
    }
}

/// Names an image's bytes until the machine restarts, so that a mounted filesystem never wakes up on others.
pub(crate) fn fingerprint(image: &Image) -> std::io::Result<u64> {
    let status = image.file.metadata()?;
    let born = status.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let numbers = match status.file_type().is_block_device() {
        true => [status.rdev(), 0, 0, image.offset],
        false => [status.dev(), status.ino(), born.map_or(0, |born| born.as_nanos() as u64), image.offset],
    };
    Ok(stable_hash(numbers.map(u64::to_le_bytes).as_flattened()))
}

/// FNV-1a. Guests and the kernel remember the results across upgrades, so it must never change.
pub(crate) fn stable_hash(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
