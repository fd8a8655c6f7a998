//! Keeps one job, a process and its descendants, under caps, a watermark or idle priority, with no daemon.

mod boost;
mod disks;
mod exit_allowance;
mod job;
mod job_cgroup;
mod neighbours;
mod pace;
pub(crate) mod placement;
mod tail;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use iofair_disk::Device;
use iofair_sched::GroupSettings;
use serde::{Deserialize, Serialize};

pub use self::job::Job;
pub use self::placement::scope_command;

#[derive(Clone)]
pub struct Options {
    pub settings: GroupSettings,
    /// From [`covered_disks`](crate::covered_disks). Empty for every disk.
    pub disks: Vec<Device>,
    /// The folder for the record of changed settings.
    pub records: PathBuf,
    /// A process that is running already. Without one, the job is this process's children.
    pub pid: Option<i32>,
    /// The iofair that the user started, which is no part of the job.
    pub front: i32,
}

impl Options {
    fn ours(&self) -> [i32; 2] {
        [std::process::id() as i32, self.front]
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Time during which it was ahead of a cap.
    pub held_seconds: f64,
    /// Estimates of the data not yet on the disk: when the command ended, and now.
    pub dirty_bytes_at_exit: u64,
    pub dirty_bytes: u64,
    /// What went over a cap because it could not be held safely.
    pub passed_bytes: u64,
    pub mechanism: String,
}
