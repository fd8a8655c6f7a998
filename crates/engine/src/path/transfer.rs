//! A read or write of any alignment, as the aligned system calls that `O_DIRECT` accepts.
//!
//! A partial sector at either end goes through a spare sector. A write reads that sector first.

use std::ops::Range;
use std::slice;

use rustix::io::Errno;

use crate::backing::fill_with_zeroes;
use crate::driver::FileOp;
use crate::memory::{PAGE, Span};

/// Spare memory that a transfer needs: a sector for each end.
pub(super) const SPARE_BYTES: usize = 2 * PAGE;

/// What one system call takes. A transfer with more goes on like any other that was cut short.
const MAX_SPANS: usize = 1024;

/// The client's bytes within one sector.
struct Edge {
    sector: Span,
    file_offset: u64,
    client: Span,
    skip: usize,
}

/// Reused, so that its lists keep their room.
pub(super) struct Transfer {
    spare: Span,
    /// If the file ends here or later, what lies past its end reads as zeroes.
    pub earliest_end: Option<u64>,
    writing: bool,
    alignment: u64,
    /// The next byte to transfer, and the end.
    range: Range<u64>,
    spans: Vec<Span>,
    done_spans: usize,
    edges: Vec<Edge>,
    /// For a write: how many edges have been read.
    read_edges: usize,
}

impl Transfer {
    pub(super) fn new(spare: Span) -> Self {
        let (spans, edges) = Default::default();
        Self {
            spare,
            earliest_end: None,
            writing: false,
            alignment: 1,
            range: 0..0,
            spans,
            done_spans: 0,
            edges,
            read_edges: 0,
        }
    }

    /// Plans to move the client's bytes from `offset` on. Only a sole span may be unaligned.
    pub(super) fn begin(
        &mut self,
        writing: bool,
        mut offset: u64,
        alignment: u64,
        client: impl Iterator<Item = Span>,
    ) {
        let (start, sector_bytes) = (offset & !(alignment - 1), alignment as usize);
        (self.writing, self.alignment, self.done_spans, self.read_edges) = (writing, alignment, 0, 0);
        for mut rest in client {
            while rest.len() > 0 {
                let skip = (offset & (alignment - 1)) as usize;
                let len = if skip == 0 && rest.len() >= sector_bytes {
                    let len = rest.len() & !(sector_bytes - 1);
                    self.spans.push(rest.part(0, len));
                    len
                } else {
                    assert!(self.edges.len() < 2, "unaligned requests are never merged");
                    let (sector, len) = (
                        self.spare.part(self.edges.len() * PAGE, sector_bytes),
                        rest.len().min(sector_bytes - skip),
                    );
                    self.spans.push(sector.clone());
                    self.edges.push(Edge {
                        sector,
                        file_offset: offset - skip as u64,
                        client: rest.part(0, len),
                        skip,
                    });
                    len
                };
                rest.narrow(len, usize::MAX);
                offset += len as u64;
            }
        }
        self.range = start..(offset + alignment - 1) & !(alignment - 1);
    }

    /// Lets go of the client's memory.
    pub(super) fn end(&mut self) {
        self.spans.clear();
        self.edges.clear();
    }

    pub(super) fn next_op(&self) -> (FileOp, &[Span]) {
        if let Some(edge) = self.unread_edge() {
            return (FileOp::Read { offset: edge.file_offset }, slice::from_ref(&edge.sector));
        }
        let (left, offset) = (&self.spans[self.done_spans..], self.range.start);
        let op = if self.writing { FileOp::Write { offset } } else { FileOp::Read { offset } };
        (op, &left[..left.len().min(MAX_SPANS)])
    }

    /// Takes the byte count of [`next_op`](Self::next_op), and says whether the transfer is complete.
    pub(super) fn advance(&mut self, mut count: usize) -> Result<bool, Errno> {
        if let Some(edge) = self.unread_edge() {
            if count < edge.sector.len() && !self.may_end_at(edge.file_offset + count as u64) {
                return Err(Errno::IO);
            }
            fill_with_zeroes(&edge.sector.part(count, usize::MAX));
            edge.client.copy_to(&edge.sector, edge.skip);
            self.read_edges += 1;
            return Ok(false);
        }
        // A short transfer is tried again from its last whole sector, which brings out the real error.
        if count < self.alignment as usize
            && !self.writing
            && self.may_end_at(self.range.start + count as u64)
        {
            self.skip(count);
            self.spans[self.done_spans..].iter().for_each(fill_with_zeroes);
            count = (self.range.end - self.range.start) as usize;
        }
        count &= !(self.alignment as usize - 1);
        if count == 0 {
            return Err(Errno::IO);
        }
        self.range.start += count as u64;
        if !self.range.is_empty() {
            self.skip(count);
            return Ok(false);
        }
        for edge in self.edges.iter().filter(|_| !self.writing) {
            edge.sector.part(edge.skip, edge.client.len()).copy_to(&edge.client, 0);
        }
        Ok(true)
    }

    fn may_end_at(&self, offset: u64) -> bool {
        self.earliest_end.is_some_and(|end| offset >= end)
    }

    fn skip(&mut self, mut count: usize) {
        while count > 0 {
            let span = &mut self.spans[self.done_spans];
            let step = count.min(span.len());
            span.narrow(step, usize::MAX);
            self.done_spans += usize::from(span.len() == 0);
            count -= step;
        }
    }

    fn unread_edge(&self) -> Option<&Edge> {
        self.edges.get(self.read_edges).filter(|_| self.writing)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::memory::Region;

    /// Carries out at most `limit` bytes of an operation on a disk in memory, insisting on alignment.
    fn carry_out((op, spans): (FileOp, &[Span]), disk: &mut [u8], alignment: usize, limit: usize) -> usize {
        let (FileOp::Read { offset } | FileOp::Write { offset }) = op else { unreachable!() };
        assert_eq!(offset as usize % alignment, 0);
        let mut done = 0;
        for span in spans {
            assert_eq!(span.len() % alignment, 0);
            let stored = &mut disk[offset as usize + done..][..span.len().min(limit - done)];
            match op {
                FileOp::Read { .. } => span.write(0, stored),
                _ => span.read(0, stored),
            }
            done += stored.len();
        }
        done
    }

    #[test]
    fn any_range_moves_exactly_its_bytes_despite_short_transfers() {
        let mut random = ChaCha8Rng::seed_from_u64(2);
        let mut transfer = Transfer::new(Region::anonymous(SPARE_BYTES).unwrap());
        let mut disk = vec![0u8; 5 * PAGE];
        random.fill(&mut disk[..]);
        for _ in 0..500 {
            let alignment = [1, 512, 4096][random.random_range(0..3)];
            let grain = [1, 512][random.random_range(0..2)];
            let start = random.random_range(0..disk.len() / grain) * grain;
            let end = start + random.random_range(1..=(disk.len() - start) / grain) * grain;
            let writing = random.random();
            let (mut bytes, client) = (vec![0u8; end - start], Region::anonymous(end - start).unwrap());
            random.fill(&mut bytes[..]);
            client.write(0, &bytes);
            let mut expected = disk.clone();
            if writing {
                expected[start..end].copy_from_slice(&bytes);
            }
            transfer.begin(writing, start as u64, alignment as u64, [client.clone()].into_iter());
            loop {
                let limit = alignment + random.random_range(0..3 * PAGE);
                let count = carry_out(transfer.next_op(), &mut disk, alignment, limit);
                if transfer.advance(count).unwrap() {
                    break;
                }
            }
            transfer.end();
            client.read(0, &mut bytes);
            assert!(disk == expected && bytes == expected[start..end]);
        }
    }

    #[test]
    fn a_transfer_that_makes_no_progress_fails() {
        let [spare, client] = [SPARE_BYTES, 1024].map(|len| Region::anonymous(len).unwrap());
        let mut transfer = Transfer::new(spare);
        transfer.begin(false, 0, 512, [client].into_iter());
        assert_eq!([700, 188].map(|count| transfer.advance(count)), [Ok(false), Err(Errno::IO)]);
    }
}
