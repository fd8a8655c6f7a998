use std::io;
use std::ops::Range;
use std::ptr;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

/// Page-aligned zeroed memory that never moves, and takes no room until it is touched.
pub(crate) struct Region {
    start: *mut u8,
    len: usize,
}

impl Region {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping, which this value owns until it is dropped.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, access, flags) }?;
        Ok(Self { start: start.cast(), len })
    }

    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        assert!(offset < self.len);
        self.start.wrapping_add(offset)
    }

    /// Huge pages make a large transfer cheaper to pin, and one segment for the disk instead of many.
    pub(crate) fn use_huge_pages(&self, wanted: bool) {
        let advice = if wanted { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        // SAFETY: this value owns the mapping, and the advice leaves its contents alone.
        let _ = unsafe { madvise(self.start.cast(), self.len, advice) };
    }

    /// Gives the whole system pages in a range back to the kernel.
    ///
    /// # Safety
    /// Nothing may be using the range: its contents are lost.
    pub(crate) unsafe fn release(&self, range: Range<usize>) {
        let system_page = rustix::param::page_size();
        let (start, end) = (range.start.next_multiple_of(system_page), range.end / system_page * system_page);
        if start < end {
            // SAFETY: this value owns the mapping, and the caller vouches for the range.
            let _ = unsafe { madvise(self.at(start).cast(), end - start, Advice::LinuxDontNeed) };
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping. Its users keep it until the kernel is done with it.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
