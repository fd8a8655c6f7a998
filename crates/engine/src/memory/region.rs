//! Mapped memory. Whoever has a [`Span`] of a region keeps it mapped.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, LazyLock};
use std::{io, ptr, thread};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use super::Span;
use super::fault::FaultGuard;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// Freeing the memory of a large VM takes seconds, which a disk's thread cannot spare. It does the work
/// itself only while this many regions are waiting.
const WAITING_REGIONS: usize = 1024;

static FOREIGN_BYTES: AtomicUsize = AtomicUsize::new(0);
static UNMAPPER: LazyLock<SyncSender<[Pages; 2]>> = LazyLock::new(|| {
    let (sender, receiver) = sync_channel::<[Pages; 2]>(WAITING_REGIONS);
    // Without the thread, each send fails and drops its pages.
    let _ = thread::Builder::new().name("iofair-unmap".into()).spawn(|| receiver.into_iter().for_each(drop));
    sender
});

/// How much of other processes' memory is mapped.
pub(crate) fn foreign_bytes() -> usize {
    FOREIGN_BYTES.load(SeqCst) / 2
}

#[derive(Default)]
struct Pages {
    start: usize,
    len: usize,
    is_foreign: bool,
}

impl Pages {
    fn of_file(file: impl AsFd, offset: u64, len: usize, access: ProtFlags) -> io::Result<Self> {
        // SAFETY: a new mapping, which this value owns until it is dropped.
        let start = unsafe {
            mmap(ptr::null_mut(), len, access, MapFlags::SHARED | MapFlags::NORESERVE, file, offset)
        }?;
        Ok(Self { start: start.expose_provenance(), len, is_foreign: false })
    }

    fn at(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start + offset)
    }

    fn advise(&self, range: Range<usize>, advice: Advice) {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: this value owns the mapping. Its bytes are only ever copied, so they may turn to zeroes.
        let _ = unsafe { madvise(self.at(range.start).cast(), range.len(), advice) };
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, which every span keeps. With no length, the call does nothing.
        let _ = unsafe { munmap(self.at(0).cast(), self.len) };
        FOREIGN_BYTES.fetch_sub(if self.is_foreign { self.len } else { 0 }, SeqCst);
    }
}

pub(crate) struct Region {
    pages: Pages,
    /// For another process's memory: what covers our accesses, and a second mapping for the kernel's.
    foreign: Option<(FaultGuard, Pages)>,
}

impl Region {
    /// Zeroes, which take no room until they are touched.
    pub(crate) fn anonymous(len: usize) -> io::Result<Span> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping, which the region owns until it is dropped.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?.expose_provenance();
        Ok(Self::whole(Pages { start, len, is_foreign: false }, None))
    }

    /// The start of a file of ours. What is stored here is in the file at once, even if the process dies. It
    /// may be longer than the file, but only what the file has may be touched.
    pub(crate) fn of_file(file: impl AsFd, len: usize, is_writable: bool) -> io::Result<Span> {
        let access = if is_writable { READ_WRITE } else { ProtFlags::READ };
        Ok(Self::whole(Pages::of_file(file, 0, len, access)?, None))
    }

    /// Another process's memory, which may vanish: it then reads as zeroes here, and faults for the kernel.
    pub(crate) fn foreign(file: impl AsFd, offset: u64, len: usize) -> io::Result<Span> {
        let map = || {
            let mut pages = Pages::of_file(&file, offset, len, READ_WRITE)?;
            // A guest's secrets stay out of core dumps.
            pages.advise(0..len, Advice::LinuxDontDump);
            pages.is_foreign = true;
            FOREIGN_BYTES.fetch_add(len, SeqCst);
            io::Result::Ok(pages)
        };
        let (pages, for_kernel) = (map()?, map()?);
        let guard = FaultGuard::new(pages.start..pages.start + len);
        let guard = guard.ok_or_else(|| io::Error::other("the disk's VMs have too many memory regions"))?;
        Ok(Self::whole(pages, Some((guard, for_kernel))))
    }

    fn whole(pages: Pages, foreign: Option<(FaultGuard, Pages)>) -> Span {
        Span::whole(Arc::new(Self { pages, foreign }))
    }

    pub(super) fn len(&self) -> usize {
        self.pages.len
    }

    pub(super) fn at(&self, offset: usize) -> *mut u8 {
        self.pages.at(offset)
    }

    pub(super) fn for_kernel(&self, offset: usize) -> *mut u8 {
        self.foreign.as_ref().map_or(&self.pages, |(_, pages)| pages).at(offset)
    }

    pub(super) fn is_foreign(&self) -> bool {
        self.foreign.is_some()
    }

    pub(super) fn is_lost(&self) -> bool {
        self.foreign.as_ref().is_some_and(|(guard, _)| guard.is_lost())
    }

    pub(super) fn advise(&self, range: Range<usize>, advice: Advice) {
        self.pages.advise(range, advice);
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some((guard, for_kernel)) = self.foreign.take() {
            drop(guard);
            let _ = UNMAPPER.try_send([std::mem::take(&mut self.pages), for_kernel]);
        }
    }
}
