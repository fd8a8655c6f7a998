//! The kernel's files: cgroups, their counters and limits, and the record that undoes our changes.

mod cgroup;
mod claims;
mod disk;
mod folder;
mod hierarchy;
mod kernel_file;
pub mod record;
mod stall;

pub use cgroup::{Cgroup, limit_lines};
pub use claims::Claims;
pub use disk::{Disk, covered_disks};
pub use folder::Folder;
pub use hierarchy::{Hierarchy, Version, children, has_word, is_root, processes};
pub use kernel_file::{KernelFile, is_gone, write_setting};
pub use record::Record;
pub use stall::Stall;
