//! Internal to iofair: finds the disk under a path, and opens and locks images.

mod busy;
mod checksums;
mod claims;
mod device;
mod direct;
mod footprint;
mod image;
mod images;
mod location;
mod lock;
mod mapper;
mod mounts;
mod plan;
mod record;
mod spec;
mod topology;

pub use device::{Device, DeviceKind, DeviceNumber};
pub use image::{Image, Medium};
pub use images::{Images, Opening};
pub use location::{Filesystem, Location};
pub use mounts::Mount;
pub use plan::{Change, Plan};
pub use spec::{ImageError, ImageSpec};
pub use topology::Topology;

/// The unit of sysfs, of device-mapper tables and of volumes, whatever a disk's own sector size.
const SECTOR_BYTES: u64 = 512;
