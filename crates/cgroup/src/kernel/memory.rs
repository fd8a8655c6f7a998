//! A v2 cgroup's data that has been written and is not on a disk yet, from `memory.stat`.

use std::path::Path;

use super::process::number_after;

/// On all disks together. A cgroup without the memory controller has none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnwrittenBytes {
    pub dirty: u64,
    /// On its way to a disk.
    pub writeback: u64,
}

impl UnwrittenBytes {
    pub const FILE: &str = "memory.stat";

    pub fn of(cgroup: &Path) -> Self {
        Self::parse(&std::fs::read_to_string(cgroup.join(Self::FILE)).unwrap_or_default())
    }

    pub fn parse(text: &str) -> Self {
        let bytes = |key| number_after(text, key).unwrap_or(0);
        Self { dirty: bytes("file_dirty "), writeback: bytes("file_writeback ") }
    }

    pub fn total(self) -> u64 {
        self.dirty + self.writeback
    }
}
