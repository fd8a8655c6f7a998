//! Tells a VM that is migrating which pages of its memory we have changed: one bit for each.
//!
//! A page is marked after it has changed. The VM clears the bit and then copies the page, so it misses nothing.

use std::cell::{Cell, Ref, RefCell};
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Release;

use serde::{Deserialize, Serialize};

use super::eventfd::EventFd;
use super::mapping::Mapping;
use super::memory::GuestMemory;
use super::queue::signal;
use super::{Violation, require};
use crate::memory::Span;

/// Whatever the size of the system's pages.
const PAGE_BYTES: u64 = 4096;
/// How much of a guest's memory is marked before the other connections have their turn.
const BYTES_PER_TURN: u64 = 256 << 20;

/// Changes that the VM may not have heard of. Nobody knows which they are, so all of its memory is marked.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Gap {
    #[default]
    None,
    AwaitsBitmap,
    /// The guest's addresses from this one on have yet to be marked.
    From(u64),
}

/// Shared by a connection and its rings.
#[derive(Default)]
pub(super) struct DirtyLog {
    pub notifier: RefCell<Option<EventFd>>,
    pub gap: Cell<Gap>,
    is_on: Cell<bool>,
    bitmap: RefCell<Option<Mapping>>,
    has_news: Cell<bool>,
}

impl DirtyLog {
    pub(super) fn is_on(&self) -> bool {
        self.is_on.get()
    }

    pub(super) fn switch(&self, on: bool) {
        if self.is_on.replace(on) && !on {
            self.bitmap.take();
            self.gap.take();
        }
    }

    pub(super) fn bitmap(&self) -> Ref<'_, Option<Mapping>> {
        self.bitmap.borrow()
    }

    pub(super) fn set_bitmap(&self, bitmap: Mapping) {
        self.bitmap.replace(Some(bitmap));
        self.gap.update(|gap| if gap == Gap::AwaitsBitmap { Gap::From(0) } else { gap });
    }

    /// A migration with such a bitmap would corrupt the guest.
    pub(super) fn check_room(bitmap: &Mapping, memory: &GuestMemory) -> Result<(), Violation> {
        let end = memory.regions.last().map_or(0, |(place, _)| place.guest + place.len);
        require(
            end.div_ceil(PAGE_BYTES) <= pages(&bitmap.span),
            "the dirty log is too small for the VM's memory",
        )
    }

    /// In the middle of a migration, QEMU starts its queues before it sends their bitmap. And if it has lost a
    /// connection, it has thrown that one's bitmap away unread.
    pub(super) fn on_queue_started(&self) {
        if self.is_on() {
            self.gap.set(Gap::AwaitsBitmap);
        }
    }

    pub(super) fn is_filling_gap(&self) -> bool {
        matches!(self.gap.get(), Gap::From(_))
    }

    /// Does one turn's part of it.
    pub(super) fn fill_gap(&self, memory: &GuestMemory) {
        let Gap::From(from) = self.gap.get() else { return };
        let mut places = memory.regions.iter().map(|(place, _)| place.guest..place.guest + place.len);
        self.gap.set(places.find(|place| place.end > from).map_or(Gap::None, |place| {
            let start = place.start.max(from);
            let len = BYTES_PER_TURN.min(place.end - start);
            self.mark(start, len);
            Gap::From(start + len)
        }));
    }

    /// Marks bytes that were found in this version of the guest's memory.
    pub(super) fn mark_span(&self, span: &Span, memory: &GuestMemory) {
        if let Some(address) = memory.guest_address(span) {
            self.mark(address, span.len() as u64);
        }
    }

    /// Pages beyond the bitmap are left out: a VM may shrink it once it has removed their region.
    pub(super) fn mark(&self, address: u64, len: u64) {
        if !self.is_on() || len == 0 {
            return;
        }
        let Some(Mapping { span, .. }) = &*self.bitmap() else { return self.gap.set(Gap::AwaitsBitmap) };
        let end = address.saturating_add(len).div_ceil(PAGE_BYTES);
        set_bits(span, address / PAGE_BYTES..end.min(pages(span)));
        self.has_news.set(true);
    }

    pub(super) fn notify(&self) {
        if self.has_news.take() {
            signal(&self.notifier.borrow());
        }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.bitmap().as_ref().is_some_and(|bitmap| bitmap.span.is_lost())
    }
}

fn pages(bitmap: &Span) -> u64 {
    8 * bitmap.len() as u64
}

/// Atomically, since the VM's other devices share the bitmap.
fn set_bits(bitmap: &Span, Range { mut start, end }: Range<u64>) {
    while start < end {
        let count = (8 - start % 8).min(end - start);
        let bits = u8::MAX >> (8 - count) << (start % 8);
        bitmap.atomic::<AtomicU8>((start / 8) as usize).fetch_or(bits, Release);
        start += count;
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

    use super::*;

    #[test]
    fn exactly_the_touched_pages_within_the_bitmap_are_marked() {
        let (log, file) = (DirtyLog::default(), memfd_create("log", MemfdFlags::CLOEXEC).unwrap());
        ftruncate(&file, 8).unwrap();
        let whole = Mapping::new(&file, 0, 8, &Default::default()).unwrap().span.clone();
        log.switch(true);
        log.set_bitmap(Mapping::new(&file, 1, 3, &Default::default()).unwrap());
        let edges = (0..30).flat_map(|page| [0, 1, PAGE_BYTES - 1].map(|skip| page * PAGE_BYTES + skip));
        let edges: Vec<_> = edges.chain([1 << 63, u64::MAX]).collect();
        for (address, len) in edges.iter().flat_map(|&address| edges.iter().map(move |&len| (address, len))) {
            whole.store(0, &0u64);
            log.mark(address, len);
            let is_touched = |page: &u64| {
                address.max(page * PAGE_BYTES) < address.saturating_add(len).min((page + 1) * PAGE_BYTES)
            };
            let expected: u64 = (0..24).filter(is_touched).map(|page| 1 << (8 + page)).sum();
            assert_eq!(u64::from_le(whole.load(0)), expected, "{len} bytes at {address}");
        }
    }
}
