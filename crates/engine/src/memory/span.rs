//! Adjacent bytes of a region.
//!
//! The kernel or a guest may change them at any time. So no reference to them is ever made, except to atomics:
//! they are copied in and out, and whatever steers a decision is copied once.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, compiler_fence};

use libc::iovec;
use rustix::mm::Advice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Region;

/// A type of which any bytes are a valid value, and which others may change while it is borrowed.
pub(crate) trait Atomic {}
impl Atomic for AtomicU8 {}
impl Atomic for AtomicU16 {}
impl Atomic for AtomicU32 {}
impl Atomic for AtomicU64 {}

/// It keeps its bytes mapped. A method that would pass its end panics.
#[derive(Clone)]
pub(crate) struct Span {
    region: Arc<Region>,
    start: usize,
    len: usize,
}

impl Span {
    pub(super) fn whole(region: Arc<Region>) -> Self {
        Self { start: 0, len: region.len(), region }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Up to `len` bytes, from byte `skip` on.
    pub(crate) fn part(&self, skip: usize, len: usize) -> Self {
        let mut part = self.clone();
        part.narrow(skip, len);
        part
    }

    /// Becomes that part.
    pub(crate) fn narrow(&mut self, skip: usize, len: usize) {
        let rest = self.len.checked_sub(skip).expect("a part starts inside its span");
        (self.start, self.len) = (self.start + skip, len.min(rest));
    }

    /// Adds itself to a list, as part of the last if it follows that.
    pub(crate) fn append_to(self, list: &mut Vec<Self>) {
        match list.last_mut() {
            Some(last) if Arc::ptr_eq(&last.region, &self.region) && last.start + last.len == self.start => {
                last.len += self.len
            }
            _ => list.push(self),
        }
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.region.is_foreign()
    }

    /// Whether its memory has vanished, so that what was copied from it means nothing.
    pub(crate) fn is_lost(&self) -> bool {
        self.region.is_lost()
    }

    /// Where the kernel finds it.
    pub(crate) fn address(&self) -> usize {
        self.region.for_kernel(self.start).addr()
    }

    pub(crate) fn vector(&self) -> iovec {
        iovec { iov_base: self.region.for_kernel(self.start).cast(), iov_len: self.len }
    }

    pub(crate) fn read(&self, skip: usize, into: &mut [u8]) {
        // SAFETY: this span keeps its side mapped, and the other is borrowed for the call.
        unsafe { ptr::copy_nonoverlapping(self.at(skip, into.len()), into.as_mut_ptr(), into.len()) };
        compiler_fence(SeqCst);
    }

    pub(crate) fn write(&self, skip: usize, bytes: &[u8]) {
        // SAFETY: this span keeps its side mapped, and `bytes` is borrowed for the call.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(skip, bytes.len()), bytes.len()) };
    }

    /// Copies all its bytes to byte `skip` of another span, which may overlap it.
    pub(crate) fn copy_to(&self, to: &Self, skip: usize) {
        // SAFETY: each span keeps its bytes mapped for the call.
        unsafe { ptr::copy(self.at(0, self.len), to.at(skip, self.len), self.len) };
        compiler_fence(SeqCst);
    }

    pub(crate) fn load<T: FromBytes + IntoBytes>(&self, skip: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(skip, value.as_mut_bytes());
        value
    }

    pub(crate) fn store<T: IntoBytes + Immutable + ?Sized>(&self, skip: usize, value: &T) {
        self.write(skip, value.as_bytes());
    }

    /// Adds a copy of its bytes to the end of `bytes`.
    pub(crate) fn read_to_vec(&self, bytes: &mut Vec<u8>) {
        let filled = bytes.len();
        bytes.resize(filled + self.len, 0);
        self.read(0, &mut bytes[filled..]);
    }

    pub(crate) fn atomic<A: Atomic>(&self, skip: usize) -> &A {
        let place = self.at(skip, size_of::<A>()).cast::<A>();
        assert!(place.is_aligned());
        // SAFETY: this span keeps the aligned bytes mapped for as long as it is borrowed.
        unsafe { &*place }
    }

    /// Huge pages make a large transfer cheaper to pin, and one segment for the disk instead of many.
    pub(crate) fn use_huge_pages(&self, wanted: bool) {
        self.region
            .advise(self.pages(), if wanted { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage });
    }

    /// Takes its page faults in one call.
    pub(crate) fn populate(&self) {
        self.region.advise(self.pages(), Advice::LinuxPopulateWrite);
    }

    /// Gives its memory back to the kernel. The contents are lost.
    pub(crate) fn release(&self) {
        self.region.advise(self.pages(), Advice::LinuxDontNeed);
    }

    /// The whole system pages in it.
    fn pages(&self) -> Range<usize> {
        let page = rustix::param::page_size();
        let end = (self.start + self.len) / page * page;
        self.start.next_multiple_of(page).min(end)..end
    }

    fn at(&self, skip: usize, len: usize) -> *mut u8 {
        assert!(skip <= self.len && len <= self.len - skip);
        self.region.at(self.start + skip)
    }
}
