//! Lays dirty data over what the disk says, for reads and for queries of extents.
//!
//! What is dirty is noted when the request arrives. A page that is written out while the request is on the
//! disk may be missing both from the disk's answer and from the cache.

use std::ops::Range;

use super::dirty::Dirty;
use super::store::{Slot, Store};
use crate::memory::{Lease, PAGE};
use crate::request::{Extent, Kind, Request};

/// Pieces of dirty data, in order. For a read, it holds their slots.
#[derive(Default)]
pub(super) struct Overlay {
    pieces: Vec<(Slot, Range<u64>)>,
}

impl Overlay {
    pub(super) fn note(&mut self, request: &Request, dirty: &Dirty, store: &mut Store) {
        for (slot, range) in dirty.within(request.range()) {
            match self.pieces.last_mut() {
                Some((_, last)) if request.kind != Kind::Read && last.end == range.start => {
                    last.end = range.end
                }
                _ => self.pieces.push((slot, range)),
            }
            if request.kind == Kind::Read {
                store.hold(slot);
            }
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.pieces.iter().map(|(_, range)| range.end - range.start).sum()
    }

    /// Corrects the disk's answer, empties the overlay, and returns the new number of extents.
    pub(super) fn apply(&mut self, request: &Request, extents: usize, store: &mut Store) -> usize {
        if let (Kind::Extents, Lease::Whole(room)) = (request.kind, &request.memory) {
            let dirty = self.pieces.drain(..).map(|(_, range)| range);
            let found: Vec<_> = Extent::load_all(room, extents).collect();
            return Extent::store_all(room, fill_holes(request.offset, &found, dirty));
        }
        for (slot, range) in self.pieces.drain(..) {
            copy_to(request, slot, range, store);
            store.release(slot);
        }
        0
    }
}

/// Copies a range of the volume, which lies within one slot, to its place in a read.
pub(super) fn copy_to(request: &Request, slot: Slot, range: Range<u64>, store: &Store) {
    let (start, len) = ((range.start % PAGE as u64) as usize, (range.end - range.start) as usize);
    request.memory.copy_in((range.start - request.offset) as usize, &store.span(slot, start..start + len));
}

/// The same extents, with data wherever something is dirty.
fn fill_holes(mut position: u64, extents: &[Extent], dirty: impl Iterator<Item = Range<u64>>) -> Vec<Extent> {
    let mut dirty = dirty.peekable();
    let mut filled: Vec<Extent> = Vec::new();
    for extent in extents {
        let end = position + u64::from(extent.len);
        while position < end {
            while dirty.next_if(|range| range.end <= position).is_some() {}
            let (next, hole) = match dirty.peek() {
                Some(range) if range.start <= position => (range.end.min(end), false),
                Some(range) => (range.start.min(end), extent.is_hole()),
                None => (end, extent.is_hole()),
            };
            let len = (next - std::mem::replace(&mut position, next)) as u32;
            match filled.last_mut() {
                Some(last) if last.is_hole() == hole => last.len += len,
                _ => filled.push(Extent::new(len, hole)),
            }
        }
    }
    filled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dirty_data_fills_holes_and_leaves_the_rest() {
        let extents = |lens: &[u32]| -> Vec<_> {
            lens.iter().enumerate().map(|(index, &len)| Extent::new(len, index % 2 == 0)).collect()
        };
        let dirty = [110..120, 195..205, 290..310, 900..990];
        assert_eq!(
            fill_holes(100, &extents(&[100, 100, 100]), dirty.into_iter()),
            extents(&[10, 10, 75, 115, 90])
        );
    }
}
