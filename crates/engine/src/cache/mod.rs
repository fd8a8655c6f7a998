//! One volume's write-back cache. It has no clock and does no I/O: requests go in, and [`Action`]s come out.
//!
//! Plain writes end here, in a file that outlives the process (`store`). Every other change goes to the
//! disk, after the dirty pages under it. A flush goes after all pages that were dirty when it came.

mod allowance;
mod dirty;
mod flusher;
mod folder;
mod format;
mod identity;
mod leftover;
mod mapping;
mod overlay;
mod readahead;
mod recovery;
mod store;
mod throttle;
mod witness;

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::time::Duration;

use iofair_sched::Instant;
use libc::iovec;

pub(crate) use self::allowance::{Allowance, allowances};
use self::dirty::{Dirty, Generation, Refusal, page_numbers};
use self::flusher::Flusher;
pub use self::folder::CacheSearch;
pub(crate) use self::folder::Folder;
use self::format::Entry;
pub(crate) use self::identity::Identity;
#[cfg(test)]
pub(crate) use self::leftover::Leftover;
use self::overlay::Overlay;
use self::readahead::{Lookup, ReadAhead, overlap};
pub(crate) use self::recovery::Stuck;
pub(crate) use self::store::Store;
use self::throttle::Throttle;
pub(crate) use self::witness::{Edit, Witness};
use crate::Failure;
use crate::memory::PAGE;
use crate::path::{Kind, Request};

/// A cache that has had no request for this long gives its memory back, and then needs no timer.
const QUIET_TIME: Duration = Duration::from_secs(2);
/// Time enough to write out a full cache, unless its share or cap has shrunk since it filled.
const CLOSING_TIME: Duration = Duration::from_secs(10);

/// A client's request, and the data path's key for it.
#[derive(Clone, Copy)]
pub(crate) struct Client {
    pub job: usize,
    pub request: Request,
}

/// What the data path is to do.
pub(crate) enum Action {
    /// Answer a job that needs nothing of the disk.
    Finish(usize, Result<(), Failure>),
    /// Take a job to the disk, and report its end to [`Cache::on_passed`].
    Pass(usize),
    /// Read or write for the cache itself, which lends the memory until [`Cache::on_transferred`].
    Transfer { kind: Kind, key: usize, range: Range<u64>, vectors: *const [iovec] },
    /// End the cache's own transfers as soon as can be.
    CancelTransfers,
}

/// A request that waits for dirty pages to be written.
struct Barrier {
    client: Client,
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
}

/// Its queues hold only the clients' requests, which the front ends bound.
pub(crate) struct Cache {
    mode: Mode,
    store: Store,
    dirty: Dirty,
    flusher: Flusher,
    throttle: Throttle,
    read_ahead: ReadAhead,
    /// Writes that wait for room, each with the bytes that it has put in so far.
    writes: VecDeque<(Client, u64)>,
    out_of_room: bool,
    /// In the order of their generations.
    flushes: VecDeque<Barrier>,
    changes: Vec<Barrier>,
    /// By job.
    overlays: HashMap<usize, Overlay>,
    spare_overlay: Overlay,
    last_used: Instant,
}

impl Cache {
    pub(crate) fn new(store: Store, witness: &mut Witness, image: &File) -> Self {
        witness.report_to(&store.header, image);
        Self {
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
            overlays: HashMap::new(),
            spare_overlay: Overlay::default(),
            last_used: Instant::default(),
        }
    }

    pub(crate) fn open(&mut self, allowance: &Allowance, volume_size: u64) {
        self.mode = Mode::Open;
        self.store.set_capacity(allowance.slots);
        self.throttle.set_caps(allowance);
        self.read_ahead.configure(allowance, volume_size, &mut self.store);
    }

    /// Sends new writes to the disk, and writes out what it has without delay.
    pub(crate) fn drain(&mut self) {
        if self.mode == Mode::Open {
            self.mode = Mode::Draining;
            self.read_ahead.clear(&mut self.store);
        }
    }

    /// For a volume that has no clients left. Returns false if it was told before.
    pub(crate) fn close(&mut self, now: Instant) -> bool {
        self.drain();
        let is_news = self.mode == Mode::Draining;
        if is_news {
            self.mode = Mode::Closing(now + CLOSING_TIME);
        }
        is_news
    }

    /// Whether it may be dropped.
    pub(crate) fn is_over(&self) -> bool {
        let unused = self.flusher.is_idle() && self.read_ahead.is_empty() && self.overlays.is_empty();
        unused && (self.mode == Mode::Stopped || (self.mode != Mode::Open && self.dirty.is_empty()))
    }

    pub(crate) fn dirty_bytes(&self) -> u64 {
        self.dirty.bytes()
    }

    /// In whole pages: what the disk has refused, and still does not have.
    pub(crate) fn failed_bytes(&self) -> u64 {
        (self.dirty.failed_pages() * PAGE) as u64
    }

    /// Call [`poll`](Self::poll) after this and after every other change.
    ///
    /// # Safety
    /// The request's memory belongs to the cache until it finishes the job, or passes it and hears of its end.
    pub(crate) unsafe fn submit(&mut self, now: Instant, client: Client, actions: &mut Vec<Action>) {
        self.last_used = now;
        match client.request.kind {
            Kind::Read if self.mode == Mode::Open => {
                self.read_ahead.on_read(now, &client.request);
                self.read(client, actions);
                self.start_read_ahead(actions);
            }
            Kind::Read | Kind::Extents { .. } => self.read(client, actions),
            Kind::Write if !client.request.fua => self.writes.push_back((client, 0)),
            Kind::Write | Kind::Trim | Kind::Zero { .. } => self.pass_change(client, actions),
            Kind::Flush if self.dirty.is_empty() => actions.push(Action::Pass(client.job)),
            Kind::Flush => {
                let generation = self.flusher.send_all(&mut self.dirty);
                self.flushes.push_back(Barrier { client, generation, pages: 0..0 });
            }
        }
    }

    /// Takes the end of any client's job that went to the disk. Returns the number of extents, for a query.
    pub(crate) fn on_passed(&mut self, Client { job, request }: Client, extents: usize) -> usize {
        if request.kind.changes_data() {
            self.read_ahead.spoil(&request.range(), &mut self.store);
        }
        // SAFETY: the job still has its memory on loan.
        let apply = |mut overlay: Overlay| unsafe { overlay.apply(&request, extents, &mut self.store) };
        if self.overlays.is_empty() { extents } else { self.overlays.remove(&job).map_or(extents, apply) }
    }

    pub(crate) fn on_transferred(
        &mut self,
        now: Instant,
        (kind, key): (Kind, usize),
        result: Result<(), Failure>,
        actions: &mut Vec<Action>,
    ) {
        if kind == Kind::Read {
            let waiting = self.read_ahead.on_loaded(key, result.is_ok(), &mut self.store);
            return waiting.into_iter().for_each(|client| self.read(client, actions));
        }
        let ended = (key, result.is_ok());
        let run = self.flusher.on_ended(now, ended, &mut self.throttle, &mut self.dirty, &mut self.store);
        let (oldest, pages) = (run.oldest, page_numbers(&run.range));
        if result.is_err() {
            let first_failed = self.flushes.partition_point(|flush| flush.generation < oldest);
            let changes = self.changes.extract_if(.., |change| overlap(&change.pages, &pages));
            let failed = self.flushes.drain(first_failed..).chain(changes);
            actions.extend(failed.map(|barrier| Action::Finish(barrier.client.job, result)));
        }
        while self.flushes.front().is_some_and(|flush| self.flusher.has_passed(flush.generation, &self.dirty))
        {
            actions.extend(self.flushes.pop_front().map(|flush| Action::Pass(flush.client.job)));
        }
        let free = self.changes.extract_if(.., |change| {
            let in_the_way = self.dirty.first_from(change.generation, change.pages.clone());
            in_the_way.inspect(|&page| change.pages.start = page).is_none()
        });
        actions.extend(free.map(|change| Action::Pass(change.client.job)));
    }

    /// Fails the chosen requests, of those that wait here.
    pub(crate) fn cancel(&mut self, chosen: impl Fn(&Client) -> bool, actions: &mut Vec<Action>) {
        let mut withdrawn = Vec::new();
        self.read_ahead.withdraw(&chosen, &mut withdrawn);
        let mut keep = |client: &Client| {
            withdrawn.extend(chosen(client).then_some(*client));
            !chosen(client)
        };
        self.writes.retain(|(client, _)| keep(client));
        self.flushes.retain(|flush| keep(&flush.client));
        self.changes.retain(|change| keep(&change.client));
        actions.extend(withdrawn.iter().map(|client| Action::Finish(client.job, Err(Failure::Cancelled))));
    }

    /// Moves on as far as it can. Returns when to call again, if nothing happens first.
    pub(crate) fn poll(&mut self, now: Instant, actions: &mut Vec<Action>) -> Option<Instant> {
        let closes_at = match self.mode {
            Mode::Closing(at) if now < at && self.dirty.failed_pages() == 0 => Some(at),
            Mode::Closing(_) => {
                self.mode = Mode::Stopped;
                actions.push(Action::CancelTransfers);
                return None;
            }
            Mode::Stopped => return None,
            Mode::Open | Mode::Draining => None,
        };
        self.take_writes(now, actions);
        let pressed = self.mode != Mode::Open
            || self.out_of_room
            || self.throttle.is_pressed(self.dirty.load(), self.memory_in_use());
        while let Some((key, run)) =
            self.flusher.poll(now, pressed, &self.throttle, &mut self.dirty, &mut self.store)
        {
            actions.push(Action::Transfer {
                kind: Kind::Write,
                key,
                range: run.range.clone(),
                vectors: &run.vectors[..],
            });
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

    fn read(&mut self, client: Client, actions: &mut Vec<Action>) {
        let (Client { job, request }, overlay) = (client, &mut self.spare_overlay);
        overlay.note(&request, &self.dirty, &mut self.store);
        actions.push(match (request.kind, overlay.bytes()) {
            // SAFETY: the cache has the request's memory on loan.
            (Kind::Read, 0) => match unsafe { self.read_ahead.look_up(client, &mut self.store) } {
                Lookup::Served => Action::Finish(job, Ok(())),
                Lookup::Waiting => return,
                Lookup::Missed => Action::Pass(job),
            },
            (Kind::Read, bytes) if bytes == request.len => {
                // SAFETY: as above.
                unsafe { overlay.apply(&request, 0, &mut self.store) };
                Action::Finish(job, Ok(()))
            }
            (_, 0) => Action::Pass(job),
            _ => {
                self.overlays.insert(job, std::mem::take(overlay));
                Action::Pass(job)
            }
        });
    }

    fn start_read_ahead(&mut self, actions: &mut Vec<Action>) {
        while let Some((key, window)) = self.read_ahead.poll(&self.dirty, &mut self.store) {
            let (range, vectors) = (window.range.clone(), &window.vectors[..]);
            actions.push(Action::Transfer { kind: Kind::Read, key, range, vectors });
        }
    }

    fn pass_change(&mut self, client: Client, actions: &mut Vec<Action>) {
        let pages = page_numbers(&client.request.range());
        if self.dirty.hurry(pages.clone()) {
            self.changes.push(Barrier { client, generation: self.dirty.close_generation(), pages });
        } else {
            actions.push(Action::Pass(client.job));
        }
    }

    fn take_writes(&mut self, now: Instant, actions: &mut Vec<Action>) {
        self.out_of_room = false;
        while let Some((client, mut done)) = self.writes.pop_front() {
            let is_open = self.mode == Mode::Open;
            if is_open && self.throttle.holds_writes(now, self.dirty.load(), self.memory_in_use()) {
                return self.writes.push_front((client, done));
            }
            match is_open.then(|| self.absorb(now, &client.request, &mut done)) {
                Some(Ok(())) => actions.push(Action::Finish(client.job, Ok(()))),
                // Only a write-out that works makes room. Otherwise, the disk answers the write itself.
                Some(Err(Refusal::NoRoom)) if !self.dirty.is_empty() && self.dirty.failed_pages() == 0 => {
                    self.out_of_room = true;
                    return self.writes.push_front((client, done));
                }
                _ => self.pass_change(client, actions),
            }
        }
    }

    /// Copies a write into dirty pages, from its byte `done` on.
    fn absorb(&mut self, now: Instant, request: &Request, done: &mut u64) -> Result<(), Refusal> {
        self.read_ahead.spoil(&request.range(), &mut self.store);
        self.flusher.on_dirtied(now);
        let (before, mut result) = (self.dirty.load(), Ok(()));
        while *done < request.len && result.is_ok() {
            let position = request.offset + *done;
            let start = (position % PAGE as u64) as usize;
            let len = (PAGE - start).min((request.len - *done) as usize);
            // SAFETY: the cache has the request's memory on loan, and the new slot is this write's alone.
            let fill = |to| unsafe { request.memory.copy_out(*done as usize, to, len) };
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
