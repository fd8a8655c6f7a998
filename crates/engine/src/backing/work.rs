//! What is to be done to a range of a volume or file, with the memory for it.

use std::ops::Range;

use futures::{StreamExt, stream};

use super::TaskResult;
use crate::memory::{Lease, PAGE, Region, Span};
use crate::request::{Extent, Failure, Kind, Request};

/// The most pieces of one request that are under way at once.
const MAX_PIECES: usize = 256;

#[derive(Clone)]
pub(crate) struct Work {
    pub kind: Kind,
    pub range: Range<u64>,
    /// The bytes of a transfer, or room for the extents of a query.
    pub memory: Vec<Span>,
}

impl Work {
    pub(crate) fn of(request: &Request) -> Self {
        let len = match request.kind {
            Kind::Read | Kind::Write => request.len as usize,
            Kind::Extents => usize::MAX,
            _ => 0,
        };
        Self { kind: request.kind, range: request.range(), memory: request.memory.runs(0, len).collect() }
    }

    /// Work that needs no memory.
    pub(crate) fn bare(kind: Kind, range: Range<u64>) -> Self {
        Self { kind, range, memory: Vec::new() }
    }

    pub(crate) fn flush() -> Self {
        Self::bare(Kind::Flush, 0..0)
    }

    pub(super) fn transfer(kind: Kind, offset: u64, memory: Span) -> Self {
        Self { kind, range: offset..offset + memory.len() as u64, memory: vec![memory] }
    }

    pub(super) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// The same work for a part of the range, with that part's memory. It must not be a query.
    pub(super) fn part(&self, range: Range<u64>) -> Self {
        let (skip, len) = ((range.start - self.range.start) as usize, (range.end - range.start) as usize);
        let mut at = 0;
        let piece = |span: &Span| {
            let start = at;
            at = start + span.len();
            let (from, to) = (skip.max(start), (skip + len).min(at));
            (from < to).then(|| span.part(from - start, to - from))
        };
        Self { kind: self.kind, range, memory: self.memory.iter().filter_map(piece).collect() }
    }

    /// The same work at another offset.
    pub(super) fn at(self, offset: u64) -> Self {
        Self { range: offset..offset + self.len(), ..self }
    }

    /// Answers a read.
    pub(super) fn fill_from(self, bytes: &Span) {
        Lease::Scattered(self.memory).copy_in(0, bytes);
    }

    /// Answers a query with as many as fit.
    pub(super) fn answer(&self, extents: impl IntoIterator<Item = Extent>) -> usize {
        Extent::store_all(&self.memory[0], extents)
    }
}

pub(crate) fn fill_with_zeroes(span: &Span) {
    for skip in (0..span.len()).step_by(PAGE) {
        span.write(skip, &[0; PAGE][..PAGE.min(span.len() - skip)]);
    }
}

/// Memory of its own, which starts on a page.
pub(super) fn scratch(bytes: u64) -> Result<Span, Failure> {
    Region::anonymous(bytes as usize).map_err(|_| Failure::Io)
}

/// The pieces of a range between the multiples of `unit`.
pub(super) fn cut(Range { mut start, end }: Range<u64>, unit: u64) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let piece = start..(start + 1).next_multiple_of(unit).min(end);
        start = piece.end;
        (piece.start < end).then_some(piece)
    })
}

/// Waits for every piece, also after one has failed. The disk's error outweighs a cancellation.
pub(super) async fn all(pieces: impl IntoIterator<Item = impl Future<Output = TaskResult>>) -> TaskResult {
    let worse = async |so_far: TaskResult, next: TaskResult| match so_far {
        Ok(_) | Err(Failure::Cancelled) if next.is_err() => next,
        _ => so_far,
    };
    stream::iter(pieces).buffer_unordered(MAX_PIECES).fold(Ok(0), worse).await
}
