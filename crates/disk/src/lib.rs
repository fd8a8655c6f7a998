//! Internal to iofair: finds the disk under a path, and opens and locks images.
//!
//! A disk is named after the whole devices at the bottom of its stack, joined by `+`, so that volumes which compete
//! share a scheduler. Where there is no device, the name is `zfs:POOL` or `TYPE:MOUNT POINT`.
//!
//! A plan changes nothing, so a refused policy leaves no file created or grown. Overlaps are found through links,
//! partitions, loop devices, overlays and linear device-mapper targets. A read-only volume may overlap a writable one
//! in the same raw file, and may serve a file that is also loop-mounted.
//!
//! A writable block device is opened exclusively, so that the kernel refuses to mount it. Changing from a disk to
//! its partitions therefore takes two reloads: one to release it, and one to open them.

mod access_lock;
mod candidate;
mod chain;
mod checksums;
mod descriptor;
mod device;
mod direct;
mod footprint;
mod history;
mod image;
mod images;
mod in_use;
mod inspect;
mod location;
mod lock;
mod look;
mod mapper;
mod mounts;
mod overlaps;
mod plan;
mod qcow2;
mod shell;
mod signature;
mod spec;
mod target;
mod topology;
mod uncounted;

pub use access_lock::AccessLock;
pub use descriptor::descriptor_path;
pub use device::{Device, DeviceKind, DeviceNumber};
pub use history::History;
pub use image::{Image, Medium, Qcow2Info};
pub use images::{Images, Opening, Patience};
pub use inspect::inspect;
pub use location::{Filesystem, Location};
pub use look::{LookThreads, look_at};
pub use mounts::Mount;
pub use plan::{Change, Plan, disks_served_together};
pub use qcow2::{Clusters, Outline, Role};
pub use shell::shell_word;
pub use signature::{format_notice, looks_like};
pub use spec::{Cause, Format, ImageError, ImageSpec};
pub use topology::Topology;
pub use uncounted::Uncounted;

/// The unit of sysfs, of device-mapper tables and of volumes, whatever a disk's own sector size.
const SECTOR_BYTES: u64 = 512;
