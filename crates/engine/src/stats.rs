//! Copies of a disk thread's counters.

use std::collections::BTreeMap;

use iofair_sched::{DiskStatus, GroupStatus};
use serde::{Deserialize, Serialize};

use crate::Activity;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskStats {
    pub name: String,
    /// `io_uring`, or `threads` where that is not available.
    pub driver: String,
    pub status: DiskStatus,
    /// The groups that have or had a volume on this disk, and their ancestors.
    pub groups: BTreeMap<String, GroupStats>,
    pub volumes: BTreeMap<String, VolumeStats>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupStats {
    /// Includes the group's children.
    pub activity: Activity,
    pub status: GroupStatus,
    /// Answered writes that are not on the disk yet.
    pub dirty_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeStats {
    pub connections: usize,
    /// Commands that the disk failed.
    pub errors: u64,
    pub dirty_bytes: u64,
    /// Dirty pages that the disk has refused. The volume's flushes fail until it takes them.
    pub failed_bytes: u64,
    /// Why a snapshot can no longer be read.
    #[serde(default)]
    pub failure: Option<String>,
}
