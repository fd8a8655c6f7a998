//! Internal to iofair: finds the disk under a path, and opens and locks images.

mod baton;
mod busy;
mod chain;
mod checksums;
mod claims;
mod device;
mod direct;
mod footprint;
mod history;
mod image;
mod images;
mod lanes;
mod location;
mod lock;
mod mapper;
mod mounts;
mod plan;
mod qcow2;
mod signature;
mod spec;
mod target;
mod topology;
mod uncounted;

pub use baton::Baton;
pub use device::{Device, DeviceKind, DeviceNumber};
pub use history::History;
pub use image::{Image, Medium, Qcow2};
pub use images::{Images, Opening, Patience};
pub use lanes::{Lookers, look_at};
pub use location::{Filesystem, Location};
pub use mounts::Mount;
pub use plan::{Change, Plan, inspect, sharing_disks};
pub use qcow2::{Clusters, Outline, Role};
pub use signature::{format_notice, looks_like};
pub use spec::{Cause, Format, ImageError, ImageSpec};
pub use topology::Topology;
pub use uncounted::Uncounted;

/// The unit of sysfs, of device-mapper tables and of volumes, whatever a disk's own sector size.
const SECTOR_BYTES: u64 = 512;
