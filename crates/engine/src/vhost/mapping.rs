//! A range of a file that a VM shares with us.

use std::cell::Cell;
use std::fs::File;
use std::os::fd::AsFd;
use std::rc::Rc;

use rustix::fs::{fcntl_get_seals, fstat};

use super::{Violation, require};
use crate::memory::{Region, Span, foreign_bytes};

/// Mapped twice, this is half of the address space. The VMs of one volume get a quarter of it.
const MAX_BYTES: u64 = 32 << 40;
const MAX_VOLUME_BYTES: u64 = MAX_BYTES / 4;
const MAX_VOLUME_MAPPINGS: usize = 2048;

/// What the VMs of one volume have mapped.
#[derive(Default)]
pub(super) struct Quota {
    bytes: Cell<u64>,
    mappings: Cell<usize>,
}

pub(super) struct Mapping {
    /// Kept for our successor. It is closed first, so that the memory is never freed on the disk's thread.
    pub file: File,
    pub offset: u64,
    pub span: Span,
    mapped_bytes: u64,
    quota: Rc<Quota>,
}

impl Mapping {
    pub(super) fn new(file: impl AsFd, offset: u64, len: u64, quota: &Rc<Quota>) -> Result<Self, Violation> {
        // Only files in memory have seals. Any other could keep us waiting, in `fstat` or for a page.
        require(
            fcntl_get_seals(&file).is_ok(),
            "the VM's memory is not a memfd or on tmpfs or hugetlbfs; use QEMU's memory-backend-memfd, or \
             libvirt's <source type='memfd'/>",
        )?;
        let (status, wanted) = (fstat(&file)?, len as usize);
        let fits = len > 0 && offset.checked_add(len).is_some_and(|end| end <= status.st_size as u64);
        require(fits, "a memory region is empty or passes the end of its file")?;
        // A file of huge pages is mapped and unmapped only in those.
        let unit = (status.st_blksize as u64).next_power_of_two().max(rustix::param::page_size() as u64);
        let skip = offset % unit;
        let len = usize::try_from((skip + len).next_multiple_of(unit)).unwrap_or(usize::MAX);
        let fits =
            len as u64 <= MAX_VOLUME_BYTES - quota.bytes.get() && quota.mappings.get() < MAX_VOLUME_MAPPINGS;
        require(fits, "the volume's VMs would pass 8 TiB or 2048 regions of memory")?;
        require((foreign_bytes() + len) as u64 <= MAX_BYTES, "the disk's VMs would pass 32 TiB of memory")?;
        let file = File::from(file.as_fd().try_clone_to_owned()?);
        let span = Region::foreign(&file, offset - skip, len)?.part(skip as usize, wanted);
        quota.bytes.update(|bytes| bytes + len as u64);
        quota.mappings.update(|mappings| mappings + 1);
        Ok(Self { file, offset, span, mapped_bytes: len as u64, quota: Rc::clone(quota) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.quota.bytes.update(|bytes| bytes - self.mapped_bytes);
        self.quota.mappings.update(|mappings| mappings - 1);
    }
}
