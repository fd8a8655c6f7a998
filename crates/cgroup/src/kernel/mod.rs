//! The kernel's files: cgroups, their counters and limits, processes, and the record that undoes our changes.

mod cgroup;
mod claims;
mod disk;
mod folder;
mod hierarchy;
mod kernel_file;
mod memory;
pub mod process;
pub mod record;
mod stall;

pub use cgroup::{Cgroup, SLICE, limit_lines};
pub use claims::Claims;
pub use disk::{Disk, covered_disks, every_disk};
pub use folder::Folder;
pub use hierarchy::{Hierarchy, Version, children, has_word, is_root, processes, subtree};
pub use kernel_file::{KernelFile, is_gone, write_setting};
pub use memory::UnwrittenBytes;
pub use process::{FINAL_SIGNALS, ProcessStat, SignalState, TRACER_NAME, TaskIo};
pub use record::Record;
pub use stall::Stall;
