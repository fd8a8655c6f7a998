//! A stretch of a file that a VM shares with us.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::{ptr, thread};

use rustix::fs::{fcntl_get_seals, fstat};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use super::shield::Shield;
use super::{Violation, require};
use crate::path::Span;

/// Freeing the memory of a large VM takes seconds, which a disk's thread cannot spare. It does the work
/// itself only while this many mappings are waiting.
const WAITING_MAPPINGS: usize = 1024;

/// Mapped twice, this is half of the address space. The VMs of one volume get a quarter of it.
const MAX_BYTES: u64 = 32 << 40;
const MAX_VOLUME_BYTES: u64 = MAX_BYTES / 4;
const MAX_VOLUME_MAPPINGS: usize = 2048;

static MAPPED_BYTES: AtomicU64 = AtomicU64::new(0);
static UNMAPPER: LazyLock<SyncSender<[Pages; 2]>> = LazyLock::new(|| {
    let (sender, receiver) = sync_channel(WAITING_MAPPINGS);
    // Without the thread, each send fails and drops its pages.
    let _ = thread::Builder::new().name("iofair-unmap".into()).spawn(|| receiver.into_iter().for_each(drop));
    sender
});

/// What the VMs of one volume have mapped.
#[derive(Default)]
pub(super) struct Quota {
    bytes: Cell<u64>,
    mappings: Cell<usize>,
}

struct Pages {
    start: usize,
    len: usize,
}

impl Pages {
    fn new(file: impl AsFd, offset: u64, len: usize) -> Result<Self, Violation> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::NORESERVE);
        // SAFETY: a new mapping, which this value owns. The advice keeps a guest's secrets out of core dumps.
        let start = unsafe {
            let start = mmap(ptr::null_mut(), len, access, flags, file, offset)?;
            let _ = madvise(start, len, Advice::LinuxDontDump);
            start
        };
        MAPPED_BYTES.fetch_add(len as u64, SeqCst);
        Ok(Self { start: start.expose_provenance(), len })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, which every request keeps until it has finished.
        let _ = unsafe { munmap(self.start as *mut _, self.len) };
        MAPPED_BYTES.fetch_sub(self.len as u64, SeqCst);
    }
}

pub(super) struct Mapping {
    whole: Span,
    /// Ours, which the shield covers, and the kernel's.
    pages: Option<(Shield, [Pages; 2])>,
    quota: Rc<Quota>,
}

impl Mapping {
    pub(super) fn new(file: impl AsFd, offset: u64, len: u64, quota: &Rc<Quota>) -> Result<Self, Violation> {
        // Only these have seals. Any other file could keep us waiting, in `fstat` or for a page.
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
        require(
            MAPPED_BYTES.load(SeqCst) / 2 + len as u64 <= MAX_BYTES,
            "all VMs would pass 32 TiB of memory",
        )?;
        let pages = [Pages::new(&file, offset - skip, len)?, Pages::new(&file, offset - skip, len)?];
        let shield = Shield::new(pages[0].start..pages[0].start + len);
        let shield = shield.ok_or(Violation::Rule("all VMs together have too many memory regions"))?;
        quota.bytes.update(|bytes| bytes + len as u64);
        quota.mappings.update(|mappings| mappings + 1);
        let [start, for_kernel] =
            pages.each_ref().map(|pages| ptr::with_exposed_provenance_mut(pages.start + skip as usize));
        let whole = Span { start, for_kernel, len: wanted, lost: shield.lost() };
        Ok(Self { quota: Rc::clone(quota), whole, pages: Some((shield, pages)) })
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.whole.start
    }

    pub(super) fn span(&self) -> Span {
        self.whole
    }

    pub(super) fn is_lost(&self) -> bool {
        self.whole.lost.load(SeqCst)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if let Some((shield, pages)) = self.pages.take() {
            self.quota.bytes.update(|bytes| bytes - pages[0].len as u64);
            self.quota.mappings.update(|mappings| mappings - 1);
            drop(shield);
            let _ = UNMAPPER.try_send(pages);
        }
    }
}
