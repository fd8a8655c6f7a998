//! The pages that hold answered writes which the disk does not have yet.
//!
//! Each belongs to a *generation*: that of its oldest unwritten byte. A flush closes the open generation
//! and waits for all up to it, so later writes never keep it waiting. Pages are written out oldest
//! generation first, and in the disk's order within one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use super::format::Entry;
use super::store::{Slot, Store};
use crate::memory::{PAGE, Span};

pub(super) type Generation = u64;

struct Page {
    /// The newest data, and which bytes of the page it is.
    slot: Slot,
    bytes: Range<usize>,
    /// What no write-out has taken yet.
    untaken: Option<(Generation, Range<usize>)>,
    /// Of the write-out under way. The next must wait for it, or the disk could swap them.
    writing: Option<Generation>,
    hurried: bool,
    failed: bool,
}

/// Adjacent pages on their way to the disk. It holds their slots.
#[derive(Default)]
pub(super) struct Run {
    pub range: Range<u64>,
    /// Away with the request while that is under way.
    pub memory: Vec<Span>,
    pub oldest: Generation,
    slots: Vec<Slot>,
}

impl Run {
    pub(super) fn pages(&self) -> usize {
        self.slots.len()
    }
}

/// How much there is to write out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Load {
    pub pages: usize,
    /// Groups of adjacent pages.
    pub runs: usize,
}

/// Why a page was not taken in.
pub(super) enum NotTaken {
    NoRoom,
    /// It has dirty bytes that the new ones do not touch, and a page holds only one range.
    Apart,
    /// The client's memory has vanished.
    Lost,
}

#[derive(Default)]
pub(super) struct Dirty {
    pages: BTreeMap<u64, Page>,
    /// The pages that a write-out may take.
    queue: BTreeSet<(Generation, u64)>,
    /// Pages that go ahead of the queue's order.
    hurried: VecDeque<u64>,
    /// Pages whose write-out has failed, until they are tried again.
    parked: Vec<u64>,
    open: Generation,
    runs: usize,
    bytes: u64,
    failed_pages: usize,
}

impl Dirty {
    pub(super) fn load(&self) -> Load {
        Load { pages: self.pages.len(), runs: self.runs }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Pages that the disk has refused and still does not have.
    pub(super) fn failed_pages(&self) -> usize {
        self.failed_pages
    }

    /// Returns the generation that all earlier writes are in or before.
    pub(super) fn close_generation(&mut self) -> Generation {
        self.open += 1;
        self.open - 1
    }

    /// Takes in new bytes of one page, which `fill` stores in the span that it is given, if it can.
    ///
    /// `may_add` is asked first if they would raise the load.
    pub(super) fn put(
        &mut self,
        Entry { page: number, bytes }: Entry,
        store: &mut Store,
        may_add: impl FnOnce(Load) -> bool,
        fill: impl FnOnce(&Span) -> bool,
    ) -> Result<(), NotTaken> {
        let (old, neighbours) = self.around(number);
        match old {
            Some(old) => {
                // Bytes on their way out do not count: they leave the page, and must leave no gap.
                let present = old.untaken.as_ref().map_or(&old.bytes, |(_, bytes)| bytes);
                if bytes.end < present.start || present.end < bytes.start {
                    return Err(NotTaken::Apart);
                }
            }
            None if may_add(Load { pages: self.pages.len() + 1, runs: self.runs + 1 - neighbours }) => {}
            None => return Err(NotTaken::NoRoom),
        }
        let slot = store.take().ok_or(NotTaken::NoRoom)?;
        let all = old.map_or(bytes.clone(), |old| hull(&old.bytes, &bytes));
        if let Some(old) = old.filter(|_| all != bytes) {
            let [from, to] = [old.slot, slot].map(|slot| store.span(slot, old.bytes.clone()));
            from.copy_to(&to, 0);
        }
        if !fill(&store.span(slot, bytes.clone())) {
            store.release(slot);
            return Err(NotTaken::Lost);
        }
        // A kill may leave both slots published. Each has all that was answered, so either will do.
        store.publish(slot, &Entry { page: number, bytes: all.clone() });
        let Some(page) = self.pages.get_mut(&number) else {
            self.insert(slot, Entry { page: number, bytes }, neighbours);
            return Ok(());
        };
        self.bytes += all.len() as u64;
        store.unpublish(page.slot);
        store.release(page.slot);
        self.bytes -= page.bytes.len() as u64;
        (page.slot, page.bytes) = (slot, all);
        page.untaken = Some(match page.untaken.take() {
            Some((generation, earlier)) => (generation, hull(&earlier, &bytes)),
            None => (self.open, bytes),
        });
        Ok(())
    }

    /// Takes in a published slot, of a page that is not dirty yet.
    pub(super) fn adopt(&mut self, slot: Slot, entry: Entry) {
        let (_, neighbours) = self.around(entry.page);
        self.insert(slot, entry, neighbours);
    }

    fn insert(&mut self, slot: Slot, Entry { page, bytes }: Entry, neighbours: usize) {
        let untaken = Some((self.open, bytes.clone()));
        self.bytes += bytes.len() as u64;
        self.pages.insert(page, Page { slot, bytes, untaken, writing: None, hurried: false, failed: false });
        self.queue.insert((self.open, page));
        self.runs = self.runs + 1 - neighbours;
    }

    /// The newest data within a range of the volume, in order: each piece's slot and place.
    pub(super) fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Slot, Range<u64>)> {
        self.pages.range(page_numbers(&range)).filter_map(move |(&page, Page { slot, bytes, .. })| {
            let held = Entry { page, bytes: bytes.clone() }.range();
            let common = held.start.max(range.start)..held.end.min(range.end);
            (!common.is_empty()).then_some((*slot, common))
        })
    }

    /// Puts these pages ahead of the others. Returns whether there are any.
    pub(super) fn hurry(&mut self, numbers: Range<u64>) -> bool {
        let (mut any, mut any_failed) = (false, false);
        for (&number, page) in self.pages.range_mut(numbers) {
            (any, any_failed) = (true, any_failed || page.failed);
            if page.untaken.is_some() && !std::mem::replace(&mut page.hurried, true) && page.writing.is_none()
            {
                self.hurried.push_back(number);
            }
        }
        if any_failed {
            self.retry();
        }
        any
    }

    /// The first of these pages that has data of this generation or an older one.
    pub(super) fn first_from(&self, generation: Generation, numbers: Range<u64>) -> Option<u64> {
        let oldest = |page: &Page| page.writing.or(page.untaken.as_ref().map(|&(generation, _)| generation));
        self.pages
            .range(numbers)
            .find(|(_, page)| oldest(page) <= Some(generation))
            .map(|(&number, _)| number)
    }

    pub(super) fn first_hurried(&mut self) -> Option<u64> {
        std::iter::from_fn(|| self.hurried.pop_front())
            .find(|number| self.pages.get(number).is_some_and(|page| page.hurried && page.writing.is_none()))
    }

    /// The next page in the queue, with its generation.
    pub(super) fn first_queued(&self) -> Option<(Generation, u64)> {
        self.queue.first().copied()
    }

    /// Fills an empty run with a queued page and up to `most_pages` in all of those that follow it.
    pub(super) fn take_run(&mut self, first: u64, most_pages: usize, run: &mut Run, store: &mut Store) {
        run.oldest = Generation::MAX;
        for (&number, page) in self.pages.range_mut(first..first + most_pages as u64) {
            let range = Entry { page: number, bytes: page.bytes.clone() }.range();
            let Some(&(generation, _)) = page.untaken.as_ref() else { break };
            if number == first {
                run.range = range.start..range.start;
            }
            // The open generation is still gathering overwrites.
            if range.start != run.range.end
                || generation == self.open
                || !self.queue.remove(&(generation, number))
            {
                break;
            }
            (page.untaken, page.writing, page.hurried) = (None, Some(generation), false);
            store.hold(page.slot);
            store.span(page.slot, page.bytes.clone()).append_to(&mut run.memory);
            run.slots.push(page.slot);
            (run.range.end, run.oldest) = (range.end, run.oldest.min(generation));
        }
    }

    /// Takes the end of a run's write-out, and empties the run.
    pub(super) fn end_run(&mut self, run: &mut Run, written: bool, store: &mut Store) {
        for (number, slot) in page_numbers(&run.range).zip(run.slots.drain(..)) {
            store.release(slot);
            let page = self.pages.get_mut(&number).expect("a page stays while it is written");
            let generation = page.writing.take().expect("a run's pages are being written");
            self.failed_pages = self.failed_pages + usize::from(!written) - usize::from(page.failed);
            page.failed = !written;
            match page.untaken.clone() {
                _ if !written => {
                    (page.untaken, page.hurried) = (Some((generation, page.bytes.clone())), false);
                    self.parked.push(number);
                }
                Some((generation, bytes)) => {
                    // Written again, the older bytes could undo a change that has waited for them.
                    self.bytes -= (page.bytes.len() - bytes.len()) as u64;
                    page.bytes = bytes.clone();
                    store.amend(page.slot, &Entry { page: number, bytes });
                    self.queue.insert((generation, number));
                    self.hurried.extend(page.hurried.then_some(number));
                }
                None => self.remove(number, store),
            }
        }
    }

    /// Queues the pages that have failed once more.
    pub(super) fn retry(&mut self) {
        for number in self.parked.drain(..) {
            self.queue
                .extend(self.pages[&number].untaken.as_ref().map(|&(generation, _)| (generation, number)));
        }
    }

    fn remove(&mut self, number: u64, store: &mut Store) {
        if let Some(page) = self.pages.remove(&number) {
            store.unpublish(page.slot);
            store.release(page.slot);
            self.bytes -= page.bytes.len() as u64;
            self.runs = self.runs + self.around(number).1 - 1;
        }
    }

    /// A page, and how many of the two beside it are dirty.
    fn around(&self, number: u64) -> (Option<&Page>, usize) {
        let near = self.pages.range(number.saturating_sub(1)..=number + 1);
        near.fold(
            (None, 0),
            |(found, neighbours), (&other, page)| {
                if other == number { (Some(page), neighbours) } else { (found, neighbours + 1) }
            },
        )
    }
}

/// The pages that a range of bytes touches.
pub(super) fn page_numbers(range: &Range<u64>) -> Range<u64> {
    range.start / PAGE as u64..range.end.div_ceil(PAGE as u64)
}

fn hull(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    one.start.min(other.start)..one.end.max(other.end)
}
