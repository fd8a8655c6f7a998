//! Reads ahead of a volume's sequential readers, into slots that are never published.
//!
//! A *window* is one such read. It is never started over dirty pages, and any change to its range spoils it,
//! so it holds the newest data or is not used.

use std::ops::Range;

use iofair_sched::Instant;
use slab::Slab;

use super::Allowance;
use super::dirty::{Dirty, page_numbers};
use super::overlay::copy_to;
use super::store::{Slot, Store};
use crate::memory::{PAGE, Span};
use crate::request::Request;

/// A new stream takes the place of the one that has least to lose.
const STREAMS: usize = 8;
/// Two neighbouring reads can be chance, or one request that a client cut in two.
const SEQUENTIAL_REQUESTS: u32 = 3;
/// Enough to keep a disk busy while the reader takes the first of four windows.
const MOST_AHEAD: u64 = 2 << 20;
const SMALLEST_WINDOW: u64 = 32 << 10;
const MOST_WINDOWS: usize = 64;

#[derive(Clone, Copy, Default)]
struct Stream {
    /// Where its reader started, has come to, and is provided for.
    start: u64,
    next: u64,
    provided: u64,
    requests: u32,
    last_len: u64,
    used: Instant,
}

struct Window {
    range: Range<u64>,
    slots: Vec<Slot>,
    unread: u64,
    loading: bool,
    spoiled: bool,
    waiting: Vec<Request>,
}

pub(super) enum Lookup {
    /// The request has its data.
    Served(Request),
    /// It comes back from [`ReadAhead::on_loaded`].
    Waiting,
    Missed(Request),
}

#[derive(Default)]
pub(super) struct ReadAhead {
    streams: [Stream; STREAMS],
    /// The stream that has last moved, until it is provided for.
    moved: Option<usize>,
    windows: Slab<Window>,
    held_bytes: u64,
    most_bytes: u64,
    most_ahead: u64,
    volume_size: u64,
}

impl ReadAhead {
    pub(super) fn configure(&mut self, allowance: &Allowance, volume_size: u64, store: &mut Store) {
        self.most_bytes = (allowance.slots / 4 * PAGE) as u64;
        // A capped reader waits for a whole window, and pays for what it never reads.
        let affordable = allowance.read_bytes_per_second.map_or(u64::MAX, |cap| (cap / 4.0) as u64);
        self.most_ahead = MOST_AHEAD.min(self.most_bytes / 2).min(affordable);
        // Windows start on page boundaries, and the old end may not be one.
        if std::mem::replace(&mut self.volume_size, volume_size) != volume_size {
            self.clear(store);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.windows.is_empty()
    }

    /// Follows a read that has just arrived.
    pub(super) fn on_read(&mut self, now: Instant, request: &Request) {
        let continues =
            |stream: &Stream| (stream.next..=stream.provided.max(stream.next)).contains(&request.offset);
        let index = self.streams.iter().position(continues).unwrap_or_else(|| self.new_stream(now, request));
        let stream = &mut self.streams[index];
        stream.requests = stream.requests.saturating_add((request.earlier_bytes == 0).into());
        (stream.next, stream.last_len, stream.used) = (request.range().end, request.len, now);
        self.moved = (stream.requests >= SEQUENTIAL_REQUESTS).then_some(index);
    }

    pub(super) fn look_up(&mut self, request: Request, store: &mut Store) -> Lookup {
        let wanted = request.range();
        let (mut position, mut loading) = (wanted.start, None);
        while position < wanted.end {
            let Some(key) = self.window_at(position) else { return Lookup::Missed(request) };
            loading = loading.or(self.windows[key].loading.then_some(key));
            position = self.windows[key].range.end;
        }
        if let Some(key) = loading {
            self.windows[key].waiting.push(request);
            return Lookup::Waiting;
        }
        position = wanted.start;
        while let Some(key) = self.window_at(position).filter(|_| position < wanted.end) {
            let window = &mut self.windows[key];
            let end = window.range.end.min(wanted.end);
            window.unread = window.unread.saturating_sub(end - position);
            while position < end {
                let slot = window.slots[((position - window.range.start) / PAGE as u64) as usize];
                let next = (position + 1).next_multiple_of(PAGE as u64).min(end);
                copy_to(&request, slot, position..next, store);
                position = next;
            }
            if window.unread == 0 {
                self.remove(key, store);
            }
        }
        Lookup::Served(request)
    }

    /// The next window to load: its key, range and memory.
    pub(super) fn poll(
        &mut self,
        dirty: &Dirty,
        store: &mut Store,
    ) -> Option<(usize, Range<u64>, Vec<Span>)> {
        let index = self.moved.take()?;
        let stream = self.streams[index];
        // A stream that ends wastes no more than it has read.
        let ahead = (stream.next - stream.start).min(self.most_ahead);
        let len = (ahead / 4).max(SMALLEST_WINDOW).min(self.most_ahead) / PAGE as u64 * PAGE as u64;
        let start = stream.provided.max(stream.next / PAGE as u64 * PAGE as u64);
        let range = start..(start + len).min(self.volume_size);
        let useless = range.is_empty() || start >= stream.next + ahead || ahead < stream.last_len;
        let taken = self.windows.iter().any(|(_, window)| !window.spoiled && overlap(&window.range, &range));
        if useless || taken || dirty.within(range.clone()).next().is_some() || !self.make_room(len, store) {
            return None;
        }
        let slots: Vec<_> = page_numbers(&range).map_while(|_| store.take()).collect();
        let range = start..range.end.min(start + (slots.len() * PAGE) as u64);
        if range.is_empty() {
            return None;
        }
        let mut memory = Vec::new();
        for (&slot, position) in slots.iter().zip(range.clone().step_by(PAGE)) {
            store.span(slot, 0..PAGE.min((range.end - position) as usize)).append_to(&mut memory);
        }
        (self.streams[index].provided, self.moved) = (range.end, Some(index));
        let unread = range.end - start.max(stream.next).min(range.end);
        self.held_bytes += range.end - start;
        let waiting = Vec::new();
        let key = self.windows.insert(Window {
            range: range.clone(),
            slots,
            unread,
            loading: true,
            spoiled: false,
            waiting,
        });
        Some((key, range, memory))
    }

    /// Returns the reads that have waited for the window, to be looked up again.
    pub(super) fn on_loaded(&mut self, key: usize, loaded: bool, store: &mut Store) -> Vec<Request> {
        let window = &mut self.windows[key];
        window.loading = false;
        let waiting = std::mem::take(&mut window.waiting);
        if window.spoiled || !loaded {
            self.remove(key, store);
        }
        waiting
    }

    /// Forgets what is known of a range.
    pub(super) fn spoil(&mut self, range: &Range<u64>, store: &mut Store) {
        self.drop_windows(|window| overlap(&window.range, range), store);
    }

    pub(super) fn clear(&mut self, store: &mut Store) {
        (self.streams, self.moved) = Default::default();
        self.drop_windows(|_| true, store);
    }

    /// Takes out the waiting reads that are chosen.
    pub(super) fn withdraw(&mut self, chosen: &impl Fn(&Request) -> bool, withdrawn: &mut Vec<Request>) {
        for (_, window) in &mut self.windows {
            withdrawn.extend(window.waiting.extract_if(.., |request| chosen(request)));
        }
    }

    fn new_stream(&mut self, now: Instant, request: &Request) -> usize {
        // Random reads replace each other, and leave alone a stream that is still being read.
        let worth =
            |stream: &Stream| (stream.requests > 1 && now.since(stream.used).as_secs() == 0, stream.used);
        let index = (0..STREAMS).min_by_key(|&index| worth(&self.streams[index])).unwrap_or(0);
        self.streams[index] = Stream { start: request.offset, ..Stream::default() };
        index
    }

    fn window_at(&self, position: u64) -> Option<usize> {
        self.windows
            .iter()
            .find(|(_, window)| !window.spoiled && window.range.contains(&position))
            .map(|(key, _)| key)
    }

    /// If need be, drops the loaded windows that no stream is heading for.
    fn make_room(&mut self, len: u64, store: &mut Store) -> bool {
        let has_room =
            |this: &Self| this.held_bytes + len <= this.most_bytes && this.windows.len() < MOST_WINDOWS;
        if !has_room(self) {
            let fronts = self.streams.map(|stream| stream.next..stream.provided);
            let wanted =
                |window: &Window| window.loading || fronts.iter().any(|front| overlap(front, &window.range));
            self.drop_windows(|window| !wanted(window), store);
        }
        has_room(self)
    }

    /// One that the disk is still filling goes when it is loaded.
    fn drop_windows(&mut self, chosen: impl Fn(&Window) -> bool, store: &mut Store) {
        loop {
            let Some((key, window)) =
                self.windows.iter_mut().find(|(_, window)| !window.spoiled && chosen(window))
            else {
                return;
            };
            window.spoiled = true;
            if !window.loading {
                self.remove(key, store);
            }
        }
    }

    fn remove(&mut self, key: usize, store: &mut Store) {
        let Window { range, slots, .. } = self.windows.remove(key);
        self.held_bytes -= range.end - range.start;
        slots.into_iter().for_each(|slot| store.release(slot));
    }
}

pub(super) fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}
