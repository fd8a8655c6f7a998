//! Buffers of whole pages from one region, lowest address first, so that little of it is ever touched.

use std::io;
use std::ops::Range;

use super::{PAGE, Region, Span};

const WORD: usize = u64::BITS as usize;

/// Pages that belong to the holder until it gives them back to the pool.
#[must_use]
pub(crate) struct Buffer {
    pub span: Span,
    first_page: usize,
}

impl Buffer {
    pub(crate) fn pages(&self) -> usize {
        self.span.len() / PAGE
    }
}

pub(crate) struct Pool {
    region: Span,
    /// One bit for each page.
    taken: Vec<u64>,
    /// No page below this one is free.
    first_free: usize,
    /// Free pages may be taking up memory.
    touched: bool,
    /// The first pages, which are never given back.
    kept_pages: usize,
}

impl Pool {
    pub(crate) fn new(pages: usize) -> io::Result<Self> {
        let taken = vec![0; pages.div_ceil(WORD)];
        let region = Region::anonymous(taken.len() * WORD * PAGE)?;
        region.use_huge_pages(true);
        Ok(Self { region, taken, first_free: 0, touched: false, kept_pages: 0 })
    }

    /// Like a program's own buffers. On some disks, huge pages would make large reads several times as fast.
    pub(crate) fn with_small_pages(pages: usize) -> io::Result<Self> {
        Self::new(pages).inspect(|pool| pool.region.use_huge_pages(false))
    }

    pub(crate) fn pages(&self) -> usize {
        self.taken.len() * WORD
    }

    /// The first run of `pages` free pages among the first `within`.
    pub(crate) fn take(&mut self, pages: usize, within: usize) -> Option<Buffer> {
        let within = within.min(self.pages());
        self.first_free = self.find(false, self.first_free..self.pages());
        let mut start = self.first_free;
        while start + pages <= within {
            let end = self.find(true, start..start + pages);
            if end == start + pages {
                self.flip(start..end);
                self.touched = true;
                return Some(Buffer {
                    span: self.region.part(start * PAGE, pages * PAGE),
                    first_page: start,
                });
            }
            start = self.find(false, end..within);
        }
        None
    }

    pub(crate) fn give_back(&mut self, buffer: Buffer) {
        let start = buffer.first_page;
        self.flip(start..start + buffer.pages());
        self.first_free = self.first_free.min(start);
        self.touched = true;
    }

    /// The same pages stay behind these addresses for as long as the pool lives, so the kernel may pin them.
    pub(crate) fn keep_first(&mut self, bytes: usize) -> Span {
        self.kept_pages = bytes / PAGE;
        self.region.part(0, self.kept_pages * PAGE)
    }

    /// Whether [`shrink`](Self::shrink) has anything to do.
    pub(crate) fn can_shrink(&self) -> bool {
        self.touched
    }

    /// Returns the memory of all free pages to the kernel.
    pub(crate) fn shrink(&mut self) {
        let mut end = self.kept_pages;
        while end < self.pages() {
            let start = self.find(false, end..self.pages());
            end = self.find(true, start..self.pages());
            self.region.part(start * PAGE, (end - start) * PAGE).release();
        }
        self.touched = false;
    }

    /// The first page in the range that is taken (or free), else the range's end.
    fn find(&self, taken: bool, range: Range<usize>) -> usize {
        let mut page = range.start;
        while page < range.end {
            let word = self.taken[page / WORD];
            let matches = (if taken { word } else { !word }) >> (page % WORD);
            if matches != 0 {
                return range.end.min(page + matches.trailing_zeros() as usize);
            }
            page = (page / WORD + 1) * WORD;
        }
        range.end
    }

    fn flip(&mut self, mut range: Range<usize>) {
        while !range.is_empty() {
            let count = range.len().min(WORD - range.start % WORD);
            self.taken[range.start / WORD] ^= (u64::MAX >> (WORD - count)) << (range.start % WORD);
            range.start += count;
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn shrinking_leaves_the_kept_pages_in_place() {
        let mut pool = Pool::new(64).unwrap();
        let kept = pool.keep_first(16 * PAGE);
        pool.region.write(kept.len() - 1, &[7, 7]);
        pool.shrink();
        assert_eq!(pool.region.load::<[u8; 2]>(kept.len() - 1), [7, 0]);
    }

    #[test]
    fn buffers_are_the_lowest_that_fit_and_survive_shrinking() {
        let mut random = ChaCha8Rng::seed_from_u64(1);
        let mut pool = Pool::new(1024).unwrap();
        let base = pool.region.address();
        let mut taken = [false; 1000];
        let mut held: Vec<Buffer> = Vec::new();
        for step in 0..3000 {
            if random.random_bool(0.55) || held.is_empty() {
                let pages = if random.random() { 1 } else { random.random_range(1..200) };
                let expected = taken.windows(pages).position(|run| !run.contains(&true));
                let buffer = pool.take(pages, taken.len());
                assert_eq!(buffer.as_ref().map(|buffer| (buffer.span.address() - base) / PAGE), expected);
                if let (Some(buffer), Some(first)) = (buffer, expected) {
                    taken[first..][..pages].fill(true);
                    buffer.span.write(0, &[7]);
                    held.push(buffer);
                }
            } else {
                let buffer = held.swap_remove(random.random_range(0..held.len()));
                assert_eq!(buffer.span.load::<u8>(0), 7);
                taken[(buffer.span.address() - base) / PAGE..][..buffer.pages()].fill(false);
                pool.give_back(buffer);
            }
            if step % 100 == 0 {
                pool.shrink();
            }
        }
    }
}
