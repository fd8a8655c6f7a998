use std::fs::File;
use std::io;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

/// The start of a file, in memory. What is stored here is in the file at once, even if the process dies.
///
/// It may be longer than the file, but only what the file has may be touched.
pub(super) struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: it is only an address. Words are stored atomically, and other bytes are their slot's holder's.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(super) fn new(file: &File, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, which this value owns until it is dropped.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: start.cast(), len })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn at(&self, position: usize) -> *mut u8 {
        assert!(position < self.len);
        self.start.wrapping_add(position)
    }

    /// Stores a word in one step, after all earlier stores and before all later ones.
    pub(super) fn set_word(&self, position: usize, word: u64) {
        // SAFETY: this value owns the mapping, and positions of words are multiples of 8.
        unsafe { AtomicU64::from_ptr(self.at(position).cast()) }.swap(word, Ordering::AcqRel);
    }

    /// Takes the page faults of a range in one call.
    pub(super) fn populate(&self, position: usize, len: usize) {
        // SAFETY: this value owns the mapping, and the advice leaves its contents alone.
        let _ = unsafe { madvise(self.at(position).cast(), len, Advice::LinuxPopulateWrite) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping. Its users keep it until the kernel is done with it.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
