//! One volume's cache.
//!
//! Plain writes end here, in a file that outlives the process (`store`). Every other change goes to the
//! disk, after the dirty pages under it. A flush goes after all pages that were dirty when it came.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::time::Duration;

use iofair_sched::Instant;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::dirty::{Dirty, Generation, NotTaken, page_numbers};
use super::flusher::Flusher;
use super::format::Entry;
use super::overlay::Overlay;
use super::readahead::{Lookup, ReadAhead, overlap};
use super::store::{Store, StoreFile};
use super::throttle::Throttle;
use super::{Action, Actions, Allowance, ChangeTracker};
use crate::memory::{Lease, PAGE, Span};
use crate::request::{Failure, Front, Kind, Request};

/// A cache that has had no request for this long gives its memory back, and then needs no timer.
const QUIET_TIME: Duration = Duration::from_secs(2);
/// Time enough to write out a full cache, unless its share or cap has shrunk since it filled.
const CLOSING_TIME: Duration = Duration::from_secs(10);

/// A request that waits for dirty pages to be written.
struct Barrier {
    request: Request,
    generation: Generation,
    /// The pages that may still be in its way.
    pages: Range<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Open,
    /// It takes nothing in, and writes out what it has.
    Draining,
    /// The same with no clients left, until a write-out fails or this time has come.
    Closing(Instant),
    /// It starts nothing more. What is dirty stays in the file.
    Stopped,
    /// The same until it is handed over.
    Suspended,
}

/// A cache on its way to another process.
#[derive(Serialize, Deserialize)]
pub(crate) struct ParkedCache {
    file: StoreFile,
    throttle: Throttle,
    clock_lead: u64,
}

/// Its queues hold only the clients' requests, which the front ends bound.
pub(crate) struct Cache {
    /// The data path's key.
    volume: usize,
    mode: Mode,
    store: Store,
    dirty: Dirty,
    flusher: Flusher,
    throttle: Throttle,
    read_ahead: ReadAhead,
    /// Writes that wait for room, each with the bytes that it has put in so far.
    writes: VecDeque<(Request, u64)>,
    out_of_room: bool,
    /// In the order of their generations.
    flushes: VecDeque<Barrier>,
    changes: Vec<Barrier>,
    overlays: Slab<Overlay>,
    spare_overlay: Overlay,
    last_used: Instant,
    /// By how many nanoseconds the clock of its image's filesystem is ahead of ours.
    pub(crate) clock_lead: u64,
}

impl Cache {
    pub(super) fn new(store: Store) -> Self {
        Self {
            volume: 0,
            mode: Mode::Open,
            store,
            dirty: Dirty::default(),
            flusher: Flusher::default(),
            throttle: Throttle::default(),
            read_ahead: ReadAhead::default(),
            writes: VecDeque::new(),
            out_of_room: false,
            flushes: VecDeque::new(),
            changes: Vec::new(),
            overlays: Slab::new(),
            spare_overlay: Overlay::default(),
            last_used: Instant::default(),
            clock_lead: 0,
        }
    }

    pub(crate) fn take_over(ParkedCache { file, throttle, clock_lead }: ParkedCache) -> io::Result<Self> {
        let (store, published) = Store::take_over(file)?;
        let mut cache = Self { throttle, clock_lead, ..Self::new(store) };
        published.into_iter().for_each(|(slot, entry)| cache.dirty.adopt(slot, entry));
        Ok(cache)
    }

    /// Once it is suspended, and has no request left.
    pub(super) fn hand_over(self) -> ParkedCache {
        ParkedCache { file: self.store.hand_over(), throttle: self.throttle, clock_lead: self.clock_lead }
    }

    /// Call it before any other method.
    pub(super) fn attach(&mut self, now: Instant, volume: usize, tracker: &mut ChangeTracker) {
        self.volume = volume;
        tracker.report_to(&self.store.header, self.clock_lead);
        if !self.dirty.is_empty() {
            self.flusher.on_dirtied(now);
        }
    }

    pub(super) fn suspend(&mut self) {
        self.mode = Mode::Suspended;
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.mode == Mode::Stopped
    }

    pub(super) fn is_suspended(&self) -> bool {
        self.mode == Mode::Suspended
    }

    pub(super) fn open(&mut self, allowance: &Allowance, volume_size: u64) {
        self.mode = Mode::Open;
        self.store.set_capacity(allowance.slots);
        self.throttle.set_caps(allowance);
        self.read_ahead.configure(allowance, volume_size, &mut self.store);
    }

    /// Sends new writes to the disk, and writes out what it has without delay.
    pub(super) fn drain(&mut self) {
        if self.mode == Mode::Open {
            self.mode = Mode::Draining;
            self.read_ahead.clear(&mut self.store);
        }
    }

    /// For a volume that has no clients left. Returns false if it was told before.
    pub(super) fn close(&mut self, now: Instant) -> bool {
        self.drain();
        let is_news = self.mode == Mode::Draining;
        if is_news {
            self.mode = Mode::Closing(now + CLOSING_TIME);
        }
        is_news
    }

    /// Whether it may be dropped.
    pub(super) fn is_over(&self) -> bool {
        let unused = self.flusher.is_idle() && self.read_ahead.is_empty() && self.overlays.is_empty();
        match self.mode {
            Mode::Open | Mode::Suspended => false,
            Mode::Draining | Mode::Closing(_) => unused && self.dirty.is_empty(),
            Mode::Stopped => unused,
        }
    }

    pub(super) fn dirty_bytes(&self) -> u64 {
        self.dirty.bytes()
    }

    /// In whole pages: what the disk has refused, and still does not have.
    pub(super) fn failed_bytes(&self) -> u64 {
        (self.dirty.failed_pages() * PAGE) as u64
    }

    /// Call [`poll`](Self::poll) after this and after every other change.
    pub(super) fn submit(&mut self, now: Instant, request: Request, actions: &mut Actions) {
        self.last_used = now;
        match request.kind {
            Kind::Read if self.mode == Mode::Open => {
                self.read_ahead.on_read(now, &request);
                self.read(request, actions);
                while let Some((key, range, memory)) = self.read_ahead.poll(&self.dirty, &mut self.store) {
                    actions.push_back(transfer(now, (self.volume, key), Kind::Read, range, memory));
                }
            }
            Kind::Read | Kind::Extents => self.read(request, actions),
            Kind::Write if !request.fua => self.writes.push_back((request, 0)),
            Kind::Write | Kind::Trim | Kind::Zero { .. } => self.pass_change(request, actions),
            Kind::Flush if self.dirty.is_empty() => actions.push_back(Action::Pass(request, None)),
            Kind::Flush => {
                let generation = self.flusher.send_all(&mut self.dirty);
                self.flushes.push_back(Barrier { request, generation, pages: 0..0 });
            }
        }
    }

    /// Takes the end of any client's request that went to the disk. Returns the number of extents, for a query.
    pub(super) fn on_passed(&mut self, request: &Request, overlay: Option<usize>, extents: usize) -> usize {
        if request.kind.changes_data() {
            self.read_ahead.spoil(&request.range(), &mut self.store);
        }
        overlay.map_or(extents, |key| self.overlays.remove(key).apply(request, extents, &mut self.store))
    }

    pub(super) fn on_transferred(
        &mut self,
        now: Instant,
        request: Request,
        result: Result<(), Failure>,
        actions: &mut Actions,
    ) {
        if request.kind == Kind::Read {
            let waiting = self.read_ahead.on_loaded(request.owner, result.is_ok(), &mut self.store);
            return waiting.into_iter().for_each(|request| self.read(request, actions));
        }
        let ended = (request.owner, result.is_ok());
        let run = self.flusher.on_ended(now, ended, &mut self.throttle, &mut self.dirty, &mut self.store);
        run.memory = request.memory.into_list();
        let (oldest, pages) = (run.oldest, page_numbers(&run.range));
        if result.is_err() {
            let first_failed = self.flushes.partition_point(|flush| flush.generation < oldest);
            let changes = self.changes.extract_if(.., |change| overlap(&change.pages, &pages));
            let failed = self.flushes.drain(first_failed..).chain(changes);
            actions.extend(failed.map(|barrier| Action::Finish(barrier.request, result)));
        }
        while self.flushes.front().is_some_and(|flush| self.flusher.has_passed(flush.generation, &self.dirty))
        {
            actions.extend(self.flushes.pop_front().map(|flush| Action::Pass(flush.request, None)));
        }
        let free = self.changes.extract_if(.., |change| {
            let in_the_way = self.dirty.first_from(change.generation, change.pages.clone());
            in_the_way.inspect(|&page| change.pages.start = page).is_none()
        });
        actions.extend(free.map(|change| Action::Pass(change.request, None)));
    }

    /// Fails the chosen requests, of those that wait here.
    pub(super) fn cancel(&mut self, chosen: &impl Fn(&Request) -> bool, actions: &mut Actions) {
        let mut withdrawn = Vec::new();
        self.read_ahead.withdraw(chosen, &mut withdrawn);
        let (writes, flushes): (VecDeque<_>, VecDeque<_>);
        (writes, self.writes) = self.writes.drain(..).partition(|(request, _)| chosen(request));
        (flushes, self.flushes) = self.flushes.drain(..).partition(|flush| chosen(&flush.request));
        let barriers =
            flushes.into_iter().chain(self.changes.extract_if(.., |change| chosen(&change.request)));
        withdrawn.extend(writes.into_iter().map(|(request, _)| request).chain(barriers.map(|it| it.request)));
        actions.extend(withdrawn.into_iter().map(|request| Action::Finish(request, Err(Failure::Cancelled))));
    }

    /// Moves on as far as it can. Returns when to call again, if nothing happens first.
    pub(super) fn poll(&mut self, now: Instant, actions: &mut Actions) -> Option<Instant> {
        let closes_at = match self.mode {
            Mode::Closing(at) if now < at && self.dirty.failed_pages() == 0 => Some(at),
            Mode::Closing(_) => {
                self.mode = Mode::Stopped;
                actions.push_back(Action::CancelTransfers(self.volume));
                return None;
            }
            Mode::Stopped | Mode::Suspended => return None,
            Mode::Open | Mode::Draining => None,
        };
        self.take_writes(now, actions);
        let pressed = self.mode != Mode::Open
            || self.out_of_room
            || self.throttle.is_pressed(self.dirty.load(), self.memory_in_use());
        while let Some((key, run)) =
            self.flusher.poll(now, pressed, &self.throttle, &mut self.dirty, &mut self.store)
        {
            let memory = std::mem::take(&mut run.memory);
            actions.push_back(transfer(now, (self.volume, key), Kind::Write, run.range.clone(), memory));
        }
        let quiet_at = self.last_used + QUIET_TIME;
        if now >= quiet_at {
            self.read_ahead.clear(&mut self.store);
            self.store.shrink();
        }
        let deadlines = [
            (!self.writes.is_empty() && !self.out_of_room).then_some(self.throttle.next_write),
            self.flusher.next_deadline(&self.throttle, &self.dirty),
            (now < quiet_at && self.store.has_memory()).then_some(quiet_at),
            closes_at,
        ];
        deadlines.into_iter().flatten().min()
    }

    fn read(&mut self, request: Request, actions: &mut Actions) {
        let overlay = &mut self.spare_overlay;
        overlay.note(&request, &self.dirty, &mut self.store);
        actions.push_back(match (request.kind, overlay.bytes()) {
            (Kind::Read, 0) => match self.read_ahead.look_up(request, &mut self.store) {
                Lookup::Served(request) => Action::Finish(request, Ok(())),
                Lookup::Waiting => return,
                Lookup::Missed(request) => Action::Pass(request, None),
            },
            (Kind::Read, bytes) if bytes == request.len => {
                overlay.apply(&request, 0, &mut self.store);
                Action::Finish(request, Ok(()))
            }
            (_, 0) => Action::Pass(request, None),
            _ => Action::Pass(request, Some(self.overlays.insert(std::mem::take(overlay)))),
        });
    }

    fn pass_change(&mut self, request: Request, actions: &mut Actions) {
        let pages = page_numbers(&request.range());
        if self.dirty.hurry(pages.clone()) {
            self.changes.push(Barrier { request, generation: self.dirty.close_generation(), pages });
        } else {
            actions.push_back(Action::Pass(request, None));
        }
    }

    fn take_writes(&mut self, now: Instant, actions: &mut Actions) {
        self.out_of_room = false;
        while let Some((request, mut done)) = self.writes.pop_front() {
            let is_open = self.mode == Mode::Open;
            if is_open && self.throttle.holds_writes(now, self.dirty.load(), self.memory_in_use()) {
                return self.writes.push_front((request, done));
            }
            match is_open.then(|| self.absorb(now, &request, &mut done)) {
                Some(Ok(())) => actions.push_back(Action::Finish(request, Ok(()))),
                // Only a write-out that works makes room. Otherwise, the disk answers the write itself.
                Some(Err(NotTaken::NoRoom)) if !self.dirty.is_empty() && self.dirty.failed_pages() == 0 => {
                    self.out_of_room = true;
                    return self.writes.push_front((request, done));
                }
                _ => self.pass_change(request, actions),
            }
        }
    }

    /// Copies a write into dirty pages, from its byte `done` on.
    fn absorb(&mut self, now: Instant, request: &Request, done: &mut u64) -> Result<(), NotTaken> {
        self.read_ahead.spoil(&request.range(), &mut self.store);
        self.flusher.on_dirtied(now);
        let (before, mut result) = (self.dirty.load(), Ok(()));
        while *done < request.len && result.is_ok() {
            let position = request.offset + *done;
            let start = (position % PAGE as u64) as usize;
            let len = (PAGE - start).min((request.len - *done) as usize);
            let fill = |to: &Span| request.memory.copy_out(*done as usize, to);
            let entry = Entry { page: position / PAGE as u64, bytes: start..start + len };
            result = self.dirty.put(entry, &mut self.store, |load| self.throttle.has_room_for(load), fill);
            *done += if result.is_ok() { len as u64 } else { 0 };
        }
        self.throttle.on_write(now, before, self.dirty.load(), self.memory_in_use());
        result
    }

    fn memory_in_use(&self) -> f64 {
        self.store.used() as f64 / self.store.capacity().max(1) as f64
    }
}

/// A read or write for the cache itself.
fn transfer(
    now: Instant,
    (volume, key): (usize, usize),
    kind: Kind,
    range: Range<u64>,
    memory: Vec<Span>,
) -> Action {
    Action::Pass(Request::new((Front::Cache, key), volume, kind, range, Lease::Scattered(memory), now), None)
}
