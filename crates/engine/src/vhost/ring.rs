//! A split virtqueue that is running.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU16, AtomicU32, fence};

use serde::{Deserialize, Serialize};

use super::chain::{DESCRIPTOR_BYTES, DescriptorChain};
use super::dirty_log::DirtyLog;
use super::journal::Journal;
use super::memory::GuestMemory;
use super::{Violation, require};
use crate::memory::Span;

/// Both rings start with these two words. Each has the other's event index after its entries.
const FLAGS: usize = 0;
const INDEX: usize = 1;
const ENTRIES: usize = 2;
/// In either ring's flags: its writer wants no notifications.
const QUIET: u16 = 1;

/// As the VM describes a queue.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Shape {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    /// The used ring's address in the dirty log, if its changes are to be marked.
    #[serde(default)]
    pub logged_at: Option<u64>,
}

/// The queue's three parts, and what counts them against the volume's quota.
struct RingMemory {
    descriptors: Span,
    available: Span,
    used: Span,
    _memory: Rc<GuestMemory>,
}

impl RingMemory {
    fn find(shape: &Shape, memory: &Rc<GuestMemory>) -> Option<Self> {
        let size = u64::from(shape.size);
        let find = |address, len, alignment| {
            memory.at_process(address, len).filter(|at| at.address() % alignment == 0)
        };
        Some(Self {
            descriptors: find(shape.descriptors, DESCRIPTOR_BYTES * size, 1)?,
            available: find(shape.available, 6 + 2 * size, 2)?,
            used: find(shape.used, 6 + 8 * size, 4)?,
            _memory: Rc::clone(memory),
        })
    }
}

pub(super) struct Ring {
    shape: Shape,
    parts: RingMemory,
    /// The VM has removed the region of the parts, as it does for a moment to resize it.
    is_unmapped: bool,
    event_index: bool,
    next_available: u16,
    next_used: u16,
    /// By head: we have taken it, and the guest has not seen its answer.
    held: Vec<bool>,
    held_count: usize,
    /// Answered since the last publishing.
    answered: Vec<u16>,
    /// What our predecessor left unanswered, newest first, or what was called back from the disk.
    inherited: Vec<u16>,
    journal: Option<Journal>,
    log: Rc<DirtyLog>,
}

impl Ring {
    pub(super) fn start(
        shape: Shape,
        base: u16,
        event_index: bool,
        memory: &Rc<GuestMemory>,
        journal: Option<Journal>,
        log: &Rc<DirtyLog>,
    ) -> Result<Self, Violation> {
        let parts = RingMemory::find(&shape, memory).filter(|_| shape.size > 0);
        let mut ring = Self {
            shape,
            parts: parts.ok_or(Violation::Rule(
                "a queue is empty, misaligned or outside the shared memory; is all of the VM's memory shared?",
            ))?,
            is_unmapped: false,
            event_index,
            next_available: base,
            next_used: 0,
            held: vec![false; shape.size.into()],
            held_count: 0,
            answered: Vec::with_capacity(shape.size.into()),
            inherited: Vec::new(),
            journal,
            log: Rc::clone(log),
        };
        ring.next_used = load(ring.used(INDEX));
        if let Some(journal) = &mut ring.journal
            && let Some(inherited) = journal.recover(ring.next_used)?
        {
            // The VM can only guess the base of a back end that has died.
            ring.next_available = ring.next_used.wrapping_add(inherited.len() as u16);
            ring.inherited = inherited;
        }
        Ok(ring)
    }

    /// Lets go of the older table, unless the queue is missing from the new one for the moment.
    pub(super) fn move_to(&mut self, memory: &Rc<GuestMemory>) {
        let parts = RingMemory::find(&self.shape, memory);
        self.is_unmapped = parts.is_none();
        if let Some(parts) = parts {
            self.parts = parts;
        }
    }

    pub(super) fn log_at(&mut self, address: Option<u64>) {
        self.shape.logged_at = address;
    }

    pub(super) fn base(&self) -> u16 {
        self.next_available
    }

    /// The heads that it has taken from the queue and not answered.
    pub(super) fn unanswered(&self) -> Vec<u16> {
        let held = (0..self.shape.size).filter(|&head| self.held[usize::from(head)]);
        self.inherited.iter().copied().chain(held).collect()
    }

    /// Carries on where another process's ring had this [`base`](Self::base) and left these unanswered.
    pub(super) fn inherit(&mut self, base: u16, unanswered: Vec<u16>) {
        (self.next_available, self.inherited) = (base, unanswered);
    }

    /// The heads taken since the last one that has been answered, newest first. Only those can be put back.
    pub(super) fn unanswered_tail(&self) -> Vec<u16> {
        let mut is_unanswered = self.held.clone();
        self.inherited.iter().for_each(|&head| is_unanswered[usize::from(head)] = true);
        let offered = |age| load(self.available(ENTRIES + self.slot(self.next_available.wrapping_sub(age))));
        let heads = (1..=self.shape.size).map(offered);
        heads
            .take_while(|&head| is_unanswered.get_mut(usize::from(head)).is_some_and(std::mem::take))
            .collect()
    }

    /// The request was cancelled, and is to be put back or taken again.
    pub(super) fn release(&mut self, head: u16) {
        self.held[usize::from(head)] = false;
        self.held_count -= 1;
        self.inherited.push(head);
    }

    /// Once it has drained: leaves the unanswered tail in the queue, as if it had never been taken.
    pub(super) fn put_back(&mut self) {
        let mut tail = self.unanswered_tail();
        if let Some(journal) = &self.journal {
            tail.iter().for_each(|&head| journal.on_put_back(head));
        }
        self.next_available = self.next_available.wrapping_sub(tail.len() as u16);
        tail.sort_unstable();
        self.inherited.retain(|head| tail.binary_search(head).is_err());
    }

    pub(super) fn has_inherited(&self) -> bool {
        !self.inherited.is_empty()
    }

    pub(super) fn is_drained(&self) -> bool {
        self.held_count == 0
    }

    pub(super) fn has_requests(&self) -> bool {
        !self.is_unmapped
            && (!self.inherited.is_empty() || load(self.available(INDEX)) != self.next_available)
    }

    /// Reads the next request into `chain`, and returns its head and its status byte.
    pub(super) fn take(
        &mut self,
        chain: &mut DescriptorChain,
        memory: &GuestMemory,
    ) -> Result<Option<(u16, Span)>, Violation> {
        let head = match self.inherited.last() {
            _ if self.is_unmapped => return Ok(None),
            Some(&head) => head,
            None => {
                let waiting = load(self.available(INDEX)).wrapping_sub(self.next_available);
                if waiting == 0 {
                    return Ok(None);
                }
                require(waiting <= self.shape.size, "a queue has more requests than entries")?;
                load(self.available(ENTRIES + self.slot(self.next_available)))
            }
        };
        let status = chain.follow(&self.parts.descriptors, head, memory)?;
        require(!std::mem::replace(&mut self.held[usize::from(head)], true), "a request was offered twice")?;
        self.held_count += 1;
        if self.inherited.pop().is_none() {
            self.next_available = self.next_available.wrapping_add(1);
            if let Some(journal) = &mut self.journal {
                journal.on_taken(head);
            }
        }
        Ok(Some((head, status)))
    }

    /// The guest sees it at the next [`publish`](Self::publish).
    pub(super) fn answer(&mut self, head: u16, filled_bytes: u32) {
        let entry = 1 + 2 * self.slot(self.next_used);
        for (word, value) in [u32::from(head), filled_bytes].into_iter().enumerate() {
            self.parts.used.atomic::<AtomicU32>(4 * (entry + word)).store(value.to_le(), Release);
        }
        self.mark_used(4 * entry, 8);
        self.next_used = self.next_used.wrapping_add(1);
        self.answered.push(head);
        if let Some(journal) = &self.journal {
            journal.on_answered(head);
        }
    }

    /// Returns whether the guest wants an interrupt for it.
    pub(super) fn publish(&mut self) -> bool {
        let count = self.answered.len() as u16;
        if count == 0 {
            return false;
        }
        self.store_used(INDEX, self.next_used);
        if let Some(journal) = &self.journal {
            journal.on_published(&self.answered, self.next_used);
        }
        self.held_count -= self.answered.len();
        for head in self.answered.drain(..) {
            self.held[usize::from(head)] = false;
        }
        // The guest states its wish and then looks at the index, so one of us sees the other.
        fence(SeqCst);
        if !self.event_index {
            return load(self.available(FLAGS)) & QUIET == 0;
        }
        let awaited = load(self.available(ENTRIES + usize::from(self.shape.size)));
        self.next_used.wrapping_sub(awaited).wrapping_sub(1) < count
    }

    /// An event index that is left behind does this by itself.
    pub(super) fn decline_kicks(&self) {
        if !self.event_index {
            self.store_used(FLAGS, QUIET);
        }
    }

    /// A request may have come without a kick, so look once more afterwards.
    pub(super) fn ask_for_kicks(&self) {
        if self.event_index {
            self.store_used(ENTRIES + 4 * usize::from(self.shape.size), self.next_available);
        } else {
            self.store_used(FLAGS, 0);
        }
        fence(SeqCst);
    }

    fn slot(&self, index: u16) -> usize {
        usize::from(index & (self.shape.size - 1))
    }

    fn available(&self, word: usize) -> &AtomicU16 {
        self.parts.available.atomic(2 * word)
    }

    fn used(&self, word: usize) -> &AtomicU16 {
        self.parts.used.atomic(2 * word)
    }

    fn store_used(&self, word: usize, value: u16) {
        self.used(word).store(value.to_le(), Release);
        self.mark_used(2 * word, 2);
    }

    fn mark_used(&self, skip: usize, len: u64) {
        if let Some(start) = self.shape.logged_at {
            self.log.mark(start.saturating_add(skip as u64), len);
        }
    }
}

fn load(word: &AtomicU16) -> u16 {
    u16::from_le(word.load(Acquire))
}
