//! A read or write of any alignment, as the aligned system calls that `O_DIRECT` accepts.
//!
//! A partial sector at either end goes through a spare sector. A write reads that sector first.

use std::ops::Range;
use std::ptr;

use libc::iovec;
use rustix::io::Errno;

use crate::driver::FileOp;
use crate::memory::PAGE;

/// Spare memory that a transfer needs: a sector for each end.
pub(super) const SPARE_BYTES: usize = 2 * PAGE;

/// What one system call takes. A transfer with more goes on like any other that was cut short.
const MAX_VECTORS: usize = 1024;

/// The client's bytes within one sector.
struct Edge {
    sector: iovec,
    file_offset: u64,
    client: *mut u8,
    within: Range<usize>,
}

/// Reused, so that its vectors keep their room. The kernel reads them from the heap, so it may move.
#[derive(Default)]
pub(super) struct Transfer {
    writing: bool,
    /// The next byte to transfer, and the end.
    range: Range<u64>,
    vectors: Vec<iovec>,
    done_vectors: usize,
    edges: Vec<Edge>,
    /// For a write: how many edges have been read.
    read_edges: usize,
}

impl Transfer {
    pub(super) fn begin(&mut self, writing: bool, offset: u64, alignment: u64) {
        let start = offset & !(alignment - 1);
        (self.writing, self.range) = (writing, start..start);
        (self.done_vectors, self.read_edges) = (0, 0);
        self.vectors.clear();
        self.edges.clear();
    }

    /// Appends the client's bytes for `range` of the file. Only a sole range may be unaligned.
    pub(super) fn append(&mut self, client: *mut u8, range: Range<u64>, alignment: u64, spare: *mut u8) {
        let mut offset = range.start;
        while offset < range.end {
            let client = client.wrapping_add((offset - range.start) as usize);
            let (skip, left) = (offset & (alignment - 1), range.end - offset);
            let (vector, len) = if skip == 0 && left >= alignment {
                let len = left & !(alignment - 1);
                (iovec { iov_base: client.cast(), iov_len: len as usize }, len)
            } else {
                let len = left.min(alignment - skip);
                assert!(self.edges.len() < 2, "unaligned requests are never merged");
                let base = spare.wrapping_add(self.edges.len() * PAGE);
                let sector = iovec { iov_base: base.cast(), iov_len: alignment as usize };
                let within = skip as usize..(skip + len) as usize;
                self.edges.push(Edge { sector, file_offset: offset - skip, client, within });
                (sector, len)
            };
            self.vectors.push(vector);
            self.range.end += vector.iov_len as u64;
            offset += len;
        }
    }

    pub(super) fn next_op(&self) -> FileOp {
        if let Some(edge) = self.unread_edge() {
            return FileOp::Read { vectors: &edge.sector, count: 1, offset: edge.file_offset };
        }
        let left = &self.vectors[self.done_vectors..];
        let (vectors, count, offset) = (left.as_ptr(), left.len().min(MAX_VECTORS), self.range.start);
        if self.writing {
            FileOp::Write { vectors, count, offset }
        } else {
            FileOp::Read { vectors, count, offset }
        }
    }

    /// Takes the byte count of [`next_op`](Self::next_op), and says whether the transfer is complete.
    ///
    /// # Safety
    /// The client's memory and the spare sectors are lent to this transfer, and the kernel has let go.
    pub(super) unsafe fn advance(&mut self, mut count: usize, alignment: u64) -> Result<bool, Errno> {
        if let Some(edge) = self.unread_edge() {
            if count < edge.sector.iov_len {
                return Err(Errno::IO);
            }
            // SAFETY: the caller lends both.
            unsafe { ptr::copy_nonoverlapping(edge.client, edge.in_sector(), edge.within.len()) };
            self.read_edges += 1;
            return Ok(false);
        }
        // A short transfer is tried again from its last whole sector, which brings out the real error.
        count &= !(alignment as usize - 1);
        if count == 0 {
            return Err(Errno::IO);
        }
        self.range.start += count as u64;
        if !self.range.is_empty() {
            self.skip(count);
            return Ok(false);
        }
        if !self.writing {
            for edge in &self.edges {
                // SAFETY: the caller lends both.
                unsafe { ptr::copy_nonoverlapping(edge.in_sector(), edge.client, edge.within.len()) };
            }
        }
        Ok(true)
    }

    fn skip(&mut self, mut count: usize) {
        while count > 0 {
            let vector = &mut self.vectors[self.done_vectors];
            let step = count.min(vector.iov_len);
            *vector =
                iovec { iov_base: vector.iov_base.wrapping_byte_add(step), iov_len: vector.iov_len - step };
            self.done_vectors += usize::from(vector.iov_len == 0);
            count -= step;
        }
    }

    fn unread_edge(&self) -> Option<&Edge> {
        self.edges.get(self.read_edges).filter(|_| self.writing)
    }
}

impl Edge {
    fn in_sector(&self) -> *mut u8 {
        self.sector.iov_base.cast::<u8>().wrapping_add(self.within.start)
    }
}

#[cfg(test)]
mod tests {
    use std::slice;

    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Carries out at most `limit` bytes of an operation on a disk in memory, insisting on alignment.
    fn carry_out(op: FileOp, disk: &mut [u8], alignment: usize, limit: usize) -> usize {
        let (FileOp::Read { vectors, count, offset } | FileOp::Write { vectors, count, offset }) = op else {
            unreachable!()
        };
        assert_eq!(offset as usize % alignment, 0);
        let mut done = 0;
        // SAFETY: the transfer owns the vectors, and the test the memory that they name.
        for vector in unsafe { slice::from_raw_parts(vectors, count) } {
            assert_eq!(vector.iov_len % alignment, 0);
            // SAFETY: as above.
            let memory = unsafe {
                slice::from_raw_parts_mut(vector.iov_base.cast(), vector.iov_len.min(limit - done))
            };
            let stored = &mut disk[offset as usize + done..][..memory.len()];
            match op {
                FileOp::Read { .. } => memory.copy_from_slice(stored),
                _ => stored.copy_from_slice(memory),
            }
            done += memory.len();
        }
        done
    }

    #[test]
    fn any_range_moves_exactly_its_bytes_despite_short_transfers() {
        let mut random = ChaCha8Rng::seed_from_u64(2);
        let mut transfer = Transfer::default();
        let mut spare = [0; SPARE_BYTES];
        let mut disk = vec![0u8; 5 * PAGE];
        random.fill(&mut disk[..]);
        for _ in 0..500 {
            let alignment = [1, 512, 4096][random.random_range(0..3)];
            let grain = [1, 512][random.random_range(0..2)];
            let start = random.random_range(0..disk.len() / grain) * grain;
            let end = start + random.random_range(1..=(disk.len() - start) / grain) * grain;
            let writing = random.random();
            let mut client = vec![0u8; end - start];
            random.fill(&mut client[..]);
            let mut expected = disk.clone();
            if writing {
                expected[start..end].copy_from_slice(&client);
            }
            transfer.begin(writing, start as u64, alignment as u64);
            transfer.append(
                client.as_mut_ptr(),
                start as u64..end as u64,
                alignment as u64,
                spare.as_mut_ptr(),
            );
            loop {
                let limit = alignment + random.random_range(0..3 * PAGE);
                let count = carry_out(transfer.next_op(), &mut disk, alignment, limit);
                // SAFETY: the test owns all the memory.
                if unsafe { transfer.advance(count, alignment as u64) }.unwrap() {
                    break;
                }
            }
            assert!(disk == expected && client == expected[start..end]);
        }
    }

    #[test]
    fn a_transfer_that_makes_no_progress_fails() {
        let (mut transfer, mut client) = (Transfer::default(), [0; 1024]);
        transfer.begin(false, 0, 512);
        transfer.append(client.as_mut_ptr(), 0..1024, 512, ptr::null_mut());
        // SAFETY: the test owns the memory.
        let results = unsafe { [700, 188].map(|count| transfer.advance(count, 512)) };
        assert_eq!(results, [Ok(false), Err(Errno::IO)]);
    }
}
