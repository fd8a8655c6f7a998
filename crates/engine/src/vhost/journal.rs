//! Which requests are under way, in memory that the VM keeps for our successor (`INFLIGHT_SHMFD`).
//!
//! Requests finish out of order, so the rings alone do not say. The layout is version 1 of the one in the
//! vhost-user specification, and each step leaves it fit for recovery.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use super::blk::MAX_QUEUES;
use super::mapping::{Mapping, Quota};
use super::{Violation, require};
use crate::memory::Atomic;

const VERSION: u16 = 1;

/// Where the fields of a queue's header lie. The fingerprint takes the place of flags, of which there are none.
const FINGERPRINT: usize = 0;
const VERSION_AT: usize = 8;
const ENTRIES: usize = 10;
const LAST_ANSWERED: usize = 12;
const USED_INDEX: usize = 14;
/// Likewise for each entry.
const UNDER_WAY: usize = 0;
const ANSWERED_BEFORE: usize = 6;
const ORDER: usize = 8;
/// Of the header, and of each entry.
const ROW_BYTES: usize = 16;

/// The journals of all of a connection's queues.
pub(super) struct Journals {
    pub mapping: Mapping,
    pub queues: u16,
    pub entries: u16,
}

impl Journals {
    /// A blank file for the VM to keep, and its length.
    pub(super) fn create(queues: u16, entries: u16) -> Result<(OwnedFd, u64), Violation> {
        let len = Self::len(queues, entries)?;
        let file = memfd_create("iofair-inflight", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, len)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((file, len))
    }

    pub(super) fn open(
        file: impl AsFd,
        offset: u64,
        queues: u16,
        entries: u16,
        quota: &Rc<Quota>,
    ) -> Result<Self, Violation> {
        require(offset.is_multiple_of(8), "the record of requests in flight is not aligned")?;
        Ok(Self { mapping: Mapping::new(file, offset, Self::len(queues, entries)?, quota)?, queues, entries })
    }

    pub(super) fn is_lost(&self) -> bool {
        self.mapping.span.is_lost()
    }

    fn len(queues: u16, entries: u16) -> Result<u64, Violation> {
        require((1..=MAX_QUEUES).contains(&queues.into()), "the number of queues is not from 1 to 256")?;
        Ok(u64::from(queues) * stride(entries) as u64)
    }
}

/// Each queue's part starts on a cache line.
fn stride(entries: u16) -> usize {
    ((1 + usize::from(entries)) * ROW_BYTES).next_multiple_of(64)
}

pub(super) struct Journal {
    all: Rc<Journals>,
    start: usize,
    size: u16,
    order: u64,
}

impl Journal {
    pub(super) fn new(all: &Rc<Journals>, queue: usize, size: u16) -> Result<Self, Violation> {
        let fits = queue < all.queues.into() && size <= all.entries;
        require(fits, "a queue does not fit the record of requests in flight")?;
        let start = queue * stride(all.entries);
        Ok(Self { all: Rc::clone(all), start, size, order: 0 })
    }

    /// Ties the journal to an image. Returns false if the guest has been using another.
    pub(super) fn bind_to(&self, fingerprint: u64) -> bool {
        let earlier = self.field::<AtomicU64>(FINGERPRINT).compare_exchange(0, fingerprint, Release, Acquire);
        earlier.is_ok() || earlier == Err(fingerprint)
    }

    /// The heads that were taken and not answered, newest first. `None` if the journal is new.
    pub(super) fn recover(&mut self, used_index: u16) -> Result<Option<Vec<u16>>, Violation> {
        if self.header(VERSION_AT).load(Acquire) == 0 {
            self.header(ENTRIES).store(self.all.entries, Release);
            self.header(USED_INDEX).store(used_index, Release);
            self.header(VERSION_AT).store(VERSION, Release);
            return Ok(None);
        }
        require(
            self.header(VERSION_AT).load(Acquire) == VERSION,
            "the record of requests in flight has an unknown version",
        )?;
        // The guest has seen these answers, but they were not yet struck off.
        let mut head = self.header(LAST_ANSWERED).load(Acquire);
        for _ in 0..used_index.wrapping_sub(self.header(USED_INDEX).load(Acquire)).min(self.size) {
            self.entry::<AtomicU8>(head, UNDER_WAY).store(0, Release);
            head = self.entry::<AtomicU16>(head, ANSWERED_BEFORE).load(Acquire);
        }
        self.header(USED_INDEX).store(used_index, Release);
        let heads = (0..self.size).filter(|&head| self.entry::<AtomicU8>(head, UNDER_WAY).load(Acquire) != 0);
        let mut left: Vec<_> =
            heads.map(|head| (self.entry::<AtomicU64>(head, ORDER).load(Acquire), head)).collect();
        left.sort_unstable();
        self.order = left.last().map_or(0, |&(order, _)| order);
        Ok(Some(left.into_iter().rev().map(|(_, head)| head).collect()))
    }

    pub(super) fn on_taken(&mut self, head: u16) {
        self.order = self.order.wrapping_add(1);
        self.entry::<AtomicU64>(head, ORDER).store(self.order, Release);
        self.entry::<AtomicU8>(head, UNDER_WAY).store(1, Release);
    }

    /// It must be the newest, since the number of those under way tells where the queue goes on.
    pub(super) fn on_put_back(&self, head: u16) {
        self.entry::<AtomicU8>(head, UNDER_WAY).store(0, Release);
    }

    /// Before the guest can see the answer.
    pub(super) fn on_answered(&self, head: u16) {
        self.entry::<AtomicU16>(head, ANSWERED_BEFORE)
            .store(self.header(LAST_ANSWERED).load(Acquire), Release);
        self.header(LAST_ANSWERED).store(head, Release);
    }

    /// Once the guest can see the answers.
    pub(super) fn on_published(&self, heads: &[u16], used_index: u16) {
        for &head in heads {
            self.entry::<AtomicU8>(head, UNDER_WAY).store(0, Release);
        }
        self.header(USED_INDEX).store(used_index, Release);
    }

    fn field<A: Atomic>(&self, position: usize) -> &A {
        self.all.mapping.span.atomic(self.start + position)
    }

    fn header(&self, position: usize) -> &AtomicU16 {
        self.field(position)
    }

    fn entry<A: Atomic>(&self, head: u16, position: usize) -> &A {
        self.field((1 + usize::from(head % self.size)) * ROW_BYTES + position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_death_at_any_step_leaves_exactly_the_unanswered_in_order() {
        // The guest sees the answers from step 2 on.
        for steps in 0..=3 {
            let (file, _) = Journals::create(2, 8).unwrap();
            let all = Rc::new(Journals::open(file, 0, 2, 8, &Rc::default()).unwrap());
            let mut journal = Journal::new(&all, 1, 8).unwrap();
            assert_eq!(journal.recover(u16::MAX).unwrap(), None);
            [5, 0, 7, 2].into_iter().for_each(|head| journal.on_taken(head));
            if steps >= 1 {
                [7, 5].into_iter().for_each(|head| journal.on_answered(head));
            }
            if steps == 3 {
                journal.on_published(&[7, 5], 1);
            }
            let (used_index, left) = if steps >= 2 { (1, vec![2, 0]) } else { (u16::MAX, vec![2, 7, 0, 5]) };
            let mut successor = Journal::new(&all, 1, 8).unwrap();
            assert_eq!(successor.recover(used_index).unwrap().unwrap(), left);
            successor.on_taken(1);
            assert_eq!(successor.recover(used_index).unwrap().unwrap(), [vec![1], left].concat());
        }
    }
}
