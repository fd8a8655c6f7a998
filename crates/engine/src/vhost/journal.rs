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

const VERSION: u16 = 1;

#[repr(C)]
struct Header {
    /// In place of the specification's flags, of which there are none.
    fingerprint: AtomicU64,
    version: AtomicU16,
    entries: AtomicU16,
    last_answered: AtomicU16,
    used_index: AtomicU16,
}

#[repr(C)]
struct Entry {
    under_way: AtomicU8,
    padding: [AtomicU8; 5],
    answered_before: AtomicU16,
    order: AtomicU64,
}

const _: () = assert!(size_of::<Header>() == 16 && size_of::<Entry>() == 16);

/// The journals of all of a connection's queues.
pub(super) struct Journals {
    mapping: Mapping,
    queues: u16,
    entries: u16,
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
        self.mapping.is_lost()
    }

    fn len(queues: u16, entries: u16) -> Result<u64, Violation> {
        require((1..=MAX_QUEUES).contains(&queues.into()), "the number of queues is not from 1 to 256")?;
        Ok(u64::from(queues) * stride(entries) as u64)
    }
}

/// Each queue's part starts on a cache line.
fn stride(entries: u16) -> usize {
    (size_of::<Header>() + usize::from(entries) * size_of::<Entry>()).next_multiple_of(64)
}

pub(super) struct Journal {
    all: Rc<Journals>,
    start: *const u8,
    size: u16,
    order: u64,
}

impl Journal {
    pub(super) fn new(all: &Rc<Journals>, queue: usize, size: u16) -> Result<Self, Violation> {
        let fits = queue < all.queues.into() && size <= all.entries;
        require(fits, "a queue does not fit the record of requests in flight")?;
        let start = all.mapping.start().wrapping_add(queue * stride(all.entries));
        Ok(Self { all: Rc::clone(all), start, size, order: 0 })
    }

    /// Ties the journal to an image. Returns false if the guest has been using another.
    pub(super) fn claim(&self, fingerprint: u64) -> bool {
        let earlier = self.header().fingerprint.compare_exchange(0, fingerprint, Release, Acquire);
        earlier.is_ok() || earlier == Err(fingerprint)
    }

    /// The heads that were taken and not answered, newest first. `None` if the journal is new.
    pub(super) fn recover(&mut self, used_index: u16) -> Result<Option<Vec<u16>>, Violation> {
        let header = self.header();
        if header.version.load(Acquire) == 0 {
            header.entries.store(self.all.entries, Release);
            header.used_index.store(used_index, Release);
            header.version.store(VERSION, Release);
            return Ok(None);
        }
        require(
            header.version.load(Acquire) == VERSION,
            "the record of requests in flight has an unknown version",
        )?;
        // The guest has seen these answers, but they were not yet struck off.
        let mut head = header.last_answered.load(Acquire);
        for _ in 0..used_index.wrapping_sub(header.used_index.load(Acquire)).min(self.size) {
            self.entry(head).under_way.store(0, Release);
            head = self.entry(head).answered_before.load(Acquire);
        }
        header.used_index.store(used_index, Release);
        let heads = (0..self.size).filter(|&head| self.entry(head).under_way.load(Acquire) != 0);
        let mut left: Vec<_> = heads.map(|head| (self.entry(head).order.load(Acquire), head)).collect();
        left.sort_unstable();
        self.order = left.last().map_or(0, |&(order, _)| order);
        Ok(Some(left.into_iter().rev().map(|(_, head)| head).collect()))
    }

    pub(super) fn on_taken(&mut self, head: u16) {
        self.order = self.order.wrapping_add(1);
        self.entry(head).order.store(self.order, Release);
        self.entry(head).under_way.store(1, Release);
    }

    /// Before the guest can see the answer.
    pub(super) fn on_answered(&self, head: u16) {
        self.entry(head).answered_before.store(self.header().last_answered.load(Acquire), Release);
        self.header().last_answered.store(head, Release);
    }

    /// After it can.
    pub(super) fn on_published(&self, heads: &[u16], used_index: u16) {
        for &head in heads {
            self.entry(head).under_way.store(0, Release);
        }
        self.header().used_index.store(used_index, Release);
    }

    fn header(&self) -> &Header {
        // SAFETY: `all` keeps the aligned mapping, and atomics allow for the VM's changing it.
        unsafe { &*self.start.cast() }
    }

    fn entry(&self, head: u16) -> &Entry {
        // SAFETY: as above, and the queue's part has at least `size` entries.
        unsafe { &*self.start.add(size_of::<Header>()).cast::<Entry>().add((head % self.size).into()) }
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
