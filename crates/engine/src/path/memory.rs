//! Where a request's bytes are.

use std::ptr;

use iofair_sched::Dispatch;
use libc::iovec;

use crate::memory::PAGE;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Memory {
    /// The request's bytes, at an address as far past a sector boundary as the request's offset is.
    At(*mut u8),
    /// Page-aligned bytes that every part of a write repeats: [`PATTERN_BYTES`](super::PATTERN_BYTES).
    Pattern(*mut u8),
    /// The request's bytes in segments of any alignment. The list is lent along with them. A guest may
    /// change the bytes at any time, so no reference to them is ever made.
    Scattered(*const [iovec]),
}

impl Memory {
    /// Copies `len` of the request's bytes, from its byte `skip` on, to `to`.
    ///
    /// # Safety
    /// The memory is on loan and has those bytes, and the caller owns `len` bytes at `to`.
    pub(crate) unsafe fn copy_out(self, skip: usize, mut to: *mut u8, len: usize) {
        // SAFETY: the caller lends both sides for the call.
        unsafe {
            for (start, len) in self.runs(skip, len) {
                ptr::copy_nonoverlapping(start, to, len);
                to = to.add(len);
            }
        }
    }

    /// The reverse of [`copy_out`](Self::copy_out).
    ///
    /// # Safety
    /// As for `copy_out`.
    pub(crate) unsafe fn copy_in(self, skip: usize, mut from: *const u8, len: usize) {
        // SAFETY: the caller lends both sides for the call.
        unsafe {
            for (start, len) in self.runs(skip, len) {
                ptr::copy_nonoverlapping(from, start, len);
                from = from.add(len);
            }
        }
    }

    /// The addresses and lengths that make up `len` bytes from byte `skip` on.
    ///
    /// # Safety
    /// The memory is on loan for as long as the iterator lives.
    pub(super) unsafe fn runs(
        self,
        mut skip: usize,
        mut len: usize,
    ) -> impl Iterator<Item = (*mut u8, usize)> {
        let mut segments = match self {
            // SAFETY: the caller lends the list.
            Self::Scattered(list) => unsafe { &*list }.iter(),
            _ => [].iter(),
        };
        std::iter::from_fn(move || {
            let (start, room) = match self {
                _ if len == 0 => return None,
                Self::At(start) => (start.wrapping_add(skip), len),
                Self::Pattern(start) => (start.wrapping_add(skip % PAGE), Dispatch::MAX_BYTES as usize),
                Self::Scattered(_) => loop {
                    let segment = segments.next()?;
                    if skip < segment.iov_len {
                        let skipped = std::mem::take(&mut skip);
                        break (
                            segment.iov_base.cast::<u8>().wrapping_add(skipped),
                            segment.iov_len - skipped,
                        );
                    }
                    skip -= segment.iov_len;
                },
            };
            let taken = room.min(len);
            len -= taken;
            Some((start, taken))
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
    /// Whether the disk can reach it in place, for a transfer at `offset`.
    ///
    /// # Safety
    /// The memory is on loan.
    pub(super) unsafe fn is_reachable(&self, offset: u64, alignment: u64) -> bool {
        let aligned = |number: usize| number as u64 & (alignment - 1) == 0;
        // SAFETY: the caller lends the memory.
        let mut runs = unsafe { self.memory.runs(self.skip, self.len) };
        !matches!(self.memory, Memory::Scattered(_))
            || aligned(offset as usize) && runs.all(|(start, len)| aligned(start.addr() | len))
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
                memory.copy_out(skip, copied.as_mut_ptr(), len);
            }
            let mut expected = [0; 12];
            for (&at, &byte) in [8, 9, 10, 11, 0, 1, 3, 4, 5][skip..][..len].iter().zip(b"abcdefghi") {
                expected[at] = byte;
            }
            assert_eq!((bytes, &copied[..len]), (expected, &b"abcdefghi"[..len]));
        }
    }
}
