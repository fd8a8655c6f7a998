//! Buffers that go round a set amount of memory, however few of them are in use.
//!
//! Where the CPU copies a disk's data, as under a hypervisor, reads are faster into memory that is still in its
//! cache. A job alone would reuse a little memory, and seem to have a faster disk than it has among others.

use std::collections::VecDeque;
use std::io;

use super::{Buffer, PAGE, Pool};

/// More than this is out of a core's cache anyway.
const LONGEST_ROUND_BYTES: usize = 64 << 20;

pub(crate) struct Rotation {
    pool: Pool,
    /// Given back and not yet free, oldest first.
    resting: VecDeque<Buffer>,
    /// Those in use and those resting.
    held_pages: usize,
    round_pages: usize,
}

impl Rotation {
    pub(crate) fn new(most_bytes: usize, round_bytes: usize) -> io::Result<Self> {
        let mut pool = Pool::with_small_pages(most_bytes / PAGE)?;
        let round_pages = round_bytes.min(LONGEST_ROUND_BYTES).div_ceil(PAGE);
        // Page faults would otherwise slow the first round.
        if let Some(round) = pool.take(round_pages, usize::MAX) {
            round.span.populate();
            pool.give_back(round);
        }
        Ok(Self { pool, resting: VecDeque::new(), held_pages: 0, round_pages })
    }

    pub(crate) fn take(&mut self, pages: usize) -> Option<Buffer> {
        while self.held_pages + pages > self.round_pages
            && let Some(oldest) = self.resting.pop_front()
        {
            self.held_pages -= oldest.pages();
            self.pool.give_back(oldest);
        }
        self.pool.take(pages, usize::MAX).inspect(|_| self.held_pages += pages)
    }

    pub(crate) fn give_back(&mut self, buffer: Buffer) {
        self.resting.push_back(buffer);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn buffers_used(depth: usize, round_pages: usize) -> usize {
        let mut rotation = Rotation::new(1024 * PAGE, round_pages * PAGE).unwrap();
        let (mut out, mut addresses) = (VecDeque::new(), BTreeSet::new());
        for _ in 0..200 {
            if out.len() == depth {
                rotation.give_back(out.pop_front().unwrap());
            }
            let buffer = rotation.take(2).unwrap();
            addresses.insert(buffer.span.address());
            out.push_back(buffer);
        }
        addresses.len()
    }

    #[test]
    fn reads_go_round_the_same_memory_at_any_depth_that_fits() {
        assert_eq!([1, 4, 16].map(|depth| buffers_used(depth, 32)), [16; 3]);
        assert_eq!([1, 20].map(|depth| buffers_used(depth, 0)), [1, 20]);
    }
}
