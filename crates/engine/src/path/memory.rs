//! Where a request's bytes are.

use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, compiler_fence};

use iofair_sched::Dispatch;
use libc::iovec;

use crate::memory::PAGE;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Memory {
    /// The request's bytes, at an address as far past a sector boundary as the request's offset is.
    At(*mut u8),
    /// Page-aligned bytes that every part of a write repeats: [`PATTERN_BYTES`](super::PATTERN_BYTES).
    Pattern(*mut u8),
    /// The request's bytes in segments of any alignment. The list is lent along with them.
    Scattered(*const [iovec]),
    /// Likewise, in a guest's memory. It may change at any time, so no reference to it is ever made.
    Shared(*const [Span]),
}

/// Adjacent bytes. A guest's may vanish: then they are zeroes at `start`, and a fault at `for_kernel`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub start: *mut u8,
    pub for_kernel: *mut u8,
    pub len: usize,
    /// Set by the access at `start` that finds them gone.
    pub lost: &'static AtomicBool,
}

impl Span {
    fn own(start: *mut u8, len: usize) -> Self {
        static NEVER: AtomicBool = AtomicBool::new(false);
        Self { start, for_kernel: start, len, lost: &NEVER }
    }

    /// Up to `len` bytes, from byte `skip` on.
    pub(crate) fn part(self, skip: usize, len: usize) -> Self {
        let [start, for_kernel] = [self.start, self.for_kernel].map(|start| start.wrapping_add(skip));
        Self { start, for_kernel, len: len.min(self.len - skip), lost: self.lost }
    }
}

impl Memory {
    /// Copies `len` of the request's bytes, from its byte `skip` on, to `to`. Returns false if they are lost.
    ///
    /// # Safety
    /// The memory is on loan and has those bytes, and the caller owns `len` bytes at `to`.
    #[must_use]
    pub(crate) unsafe fn copy_out(self, skip: usize, mut to: *mut u8, len: usize) -> bool {
        // SAFETY: the caller lends both sides for the call.
        unsafe {
            self.runs(skip, len).all(|run| {
                ptr::copy_nonoverlapping(run.start, to, run.len);
                to = to.add(run.len);
                compiler_fence(SeqCst);
                !run.lost.load(SeqCst)
            })
        }
    }

    /// The reverse of [`copy_out`](Self::copy_out). A guest whose memory is lost gets no answer.
    ///
    /// # Safety
    /// As for `copy_out`.
    pub(crate) unsafe fn copy_in(self, skip: usize, mut from: *const u8, len: usize) {
        // SAFETY: the caller lends both sides for the call.
        unsafe {
            for run in self.runs(skip, len) {
                ptr::copy_nonoverlapping(from, run.start, run.len);
                from = from.add(run.len);
            }
        }
    }

    /// What makes up `len` bytes from byte `skip` on.
    ///
    /// # Safety
    /// The memory is on loan for as long as the iterator lives.
    pub(super) unsafe fn runs(self, mut skip: usize, mut len: usize) -> impl Iterator<Item = Span> {
        let mut index = 0;
        std::iter::from_fn(move || {
            while len > 0 {
                let segment = match self {
                    Self::At(start) => Span::own(start, skip + len),
                    Self::Pattern(start) => {
                        let run =
                            Span::own(start.wrapping_add(skip % PAGE), len.min(Dispatch::MAX_BYTES as usize));
                        len -= run.len;
                        return Some(run);
                    }
                    Self::Scattered(list) => {
                        // SAFETY: the caller lends the list.
                        let segment = unsafe { &*list }.get(index)?;
                        Span::own(segment.iov_base.cast(), segment.iov_len)
                    }
                    // SAFETY: as above.
                    Self::Shared(list) => *unsafe { &*list }.get(index)?,
                };
                index += 1;
                if skip < segment.len {
                    let run = segment.part(std::mem::take(&mut skip), len);
                    len -= run.len;
                    return Some(run);
                }
                skip -= segment.len;
            }
            None
        })
    }
}

/// The part of a request's memory that one command moves.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub memory: Memory,
    pub skip: usize,
    pub len: usize,
}

impl Stretch {
    /// A guest changes pages that are being written, and may name one page twice in a read.
    pub(super) fn is_stable(&self) -> bool {
        !matches!(self.memory, Memory::Shared(_))
    }

    /// Whether the disk can reach it in place, for a transfer at `offset`.
    ///
    /// # Safety
    /// The memory is on loan.
    pub(super) unsafe fn is_reachable(&self, offset: u64, alignment: u64) -> bool {
        let aligned = |number: usize| number as u64 & (alignment - 1) == 0;
        // SAFETY: the caller lends the memory.
        let mut runs = unsafe { self.memory.runs(self.skip, self.len) };
        matches!(self.memory, Memory::At(_) | Memory::Pattern(_))
            || aligned(offset as usize) && runs.all(|run| aligned(run.for_kernel.addr() | run.len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_scattered_memory_is_copied_in_and_out() {
        for (skip, len) in (0..=9).flat_map(|skip| (0..=9 - skip).map(move |len| (skip, len))) {
            let mut bytes = [0u8; 12];
            let base = bytes.as_mut_ptr();
            let list = [(8, 4), (7, 0), (0, 2), (3, 3)]
                .map(|(at, iov_len)| iovec { iov_base: base.wrapping_add(at).cast(), iov_len });
            let (memory, mut copied) = (Memory::Scattered(&list[..]), [0; 9]);
            // SAFETY: the test owns all the memory.
            unsafe {
                memory.copy_in(skip, b"abcdefghi".as_ptr(), len);
                assert!(memory.copy_out(skip, copied.as_mut_ptr(), len));
            }
            let mut expected = [0; 12];
            for (&at, &byte) in [8, 9, 10, 11, 0, 1, 3, 4, 5][skip..][..len].iter().zip(b"abcdefghi") {
                expected[at] = byte;
            }
            assert_eq!((bytes, &copied[..len]), (expected, &b"abcdefghi"[..len]));
        }
    }
}
