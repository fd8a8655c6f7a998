//! Starts the write-back of data that a cap has been paid for, so that the disk sees the capped rate.
//!
//! Left alone, the kernel would keep the data for half a minute and then write it all at full speed. But data
//! that is deleted or rewritten in that time costs the disk nothing, so only what was written in sequence and
//! has lasted a while is sent.
//!
//! A writer that is slowed for another's sake is written out *eagerly* instead: what it had dirty would reach
//! the disk all at once, in that other's way.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::files::{FileId, OpenFile};
use super::sender::{FileLocator, Outcome, Pass, Sender};

/// Data waits this long at first, and longer once some has been sent in vain. The last is the kernel's own wait.
const AGES: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));
/// Beyond these, the oldest are left to the kernel.
const MAX_FILES: usize = 4096;
const MAX_PIECES: usize = 8192;
/// A pass sends this much time's allowance, and at least this many bytes, so that requests stay large.
const PASS_SECONDS: f64 = 0.1;
const PASS_BYTES: f64 = (256 << 10) as f64;
/// Others lose about one request's time to each pass, and wait for a large request to end. So a batch is
/// large, and an eager pass is sent in pieces: so many at most.
const BATCH_BYTES: f64 = (3 << 20) as f64;
const EAGER_PIECES: f64 = 16.0;
/// On a slow disk a batch is only this much time's allowance, so that the wait behind it stays short.
const LONGEST_BATCH_SECONDS: f64 = 0.5;
/// Batches go this much faster than their writer, so that little stays dirty. Under a cap that would leave gaps.
const CATCHING_UP: f64 = 1.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pacing {
    /// Only what has lasted a while.
    Aged,
    /// Eagerly, at the pace of a cap.
    Even,
    /// Eagerly and in large passes, since its share is what it may take of the others' time.
    Batched,
}

struct Written {
    locator: FileLocator,
    first_seen: Instant,
    size: u64,
    /// What lies before this has been queued, or is being rewritten.
    queued_end: u64,
    sent_bytes: u64,
}

struct Piece {
    file: FileId,
    range: Range<u64>,
    written_at: Instant,
}

pub struct Writeout {
    files: BTreeMap<FileId, Written>,
    pieces: VecDeque<Piece>,
    age: Duration,
    pub pacing: Pacing,
    is_overdue: bool,
    /// When a file that is worth a pass was last seen to be written in sequence.
    pub streamed_at: Option<Instant>,
    allowance_bytes: f64,
    sender: Sender,
}

impl Default for Writeout {
    fn default() -> Writeout {
        Writeout {
            files: BTreeMap::new(),
            pieces: VecDeque::new(),
            age: AGES.0,
            pacing: Pacing::Aged,
            is_overdue: false,
            streamed_at: None,
            allowance_bytes: 0.0,
            sender: Sender::default(),
        }
    }
}

impl Writeout {
    pub fn is_eager(&self) -> bool {
        self.pacing != Pacing::Aged
    }

    /// Once it knows a file, the next pass sends all that is dirty in those that it knows.
    pub fn catch_up(&mut self) {
        self.is_overdue = true;
    }

    fn ripe(&self, now: Instant) -> usize {
        self.pieces.partition_point(|piece| self.is_eager() || now - piece.written_at >= self.age)
    }

    /// Takes in a look at a file that a process may have written through the cache.
    pub fn note(&mut self, now: Instant, file: &OpenFile) {
        if file.is_leased || self.files.get(&file.id).is_some_and(|known| file.size < known.size) {
            self.give_up(now, file.id);
        }
        if file.is_leased {
            return;
        }
        if self.files.len() >= MAX_FILES && !self.files.contains_key(&file.id) {
            let mut times: Vec<_> = self.files.values().map(|known| known.first_seen).collect();
            let middle = *times.select_nth_unstable(MAX_FILES / 2).1;
            self.files.retain(|_, known| known.first_seen > middle);
        }
        let (locator, is_eager) = (FileLocator::of(file), self.is_eager());
        let queued_end = file.end.saturating_sub(file.moved_bytes);
        let new =
            || Written { locator: locator.clone(), first_seen: now, size: 0, queued_end, sent_bytes: 0 };
        let known = self.files.entry(file.id).or_insert_with(new);
        (known.locator, known.size) = (locator, file.size);
        if is_eager && file.end < known.queued_end {
            known.queued_end = queued_end;
        }
        if file.is_rewound && !is_eager {
            known.queued_end = known.queued_end.max(file.size);
            self.pieces.retain(|piece| piece.file != file.id);
        } else if file.moved_bytes > 0 && file.end > known.queued_end {
            let range = std::mem::replace(&mut known.queued_end, file.end)..file.end;
            self.streamed_at = if file.end as f64 > PASS_BYTES { Some(now) } else { self.streamed_at };
            self.pieces.push_back(Piece { file: file.id, range, written_at: now });
            self.pieces.drain(..self.pieces.len().saturating_sub(MAX_PIECES));
        }
    }

    /// A file has been deleted or emptied. If part of it was sent in vain, files like it are given longer.
    fn give_up(&mut self, now: Instant, id: FileId) {
        if let Some(known) = self.files.remove(&id).filter(|known| known.sent_bytes > 0) {
            self.age = (2 * (now - known.first_seen)).clamp(self.age, AGES.1);
        }
        self.pieces.retain(|piece| piece.file != id);
    }

    pub fn take_sent_bytes(&mut self, now: Instant) -> u64 {
        let Outcome { sent_bytes, gone } = self.sender.take_outcome();
        gone.into_iter().for_each(|id| self.give_up(now, id));
        sent_bytes
    }

    /// Sends old enough data at a rate, or with `None` leaves it to the kernel.
    /// `is_held` says that the writers will not close their files for a while.
    pub fn send(&mut self, now: Instant, seconds: f64, bytes_per_second: Option<f64>, is_held: bool) {
        let keeps_open = self.is_eager() && is_held;
        if !keeps_open {
            self.sender.close();
        }
        let ripe = self.ripe(now);
        let Some(rate) = bytes_per_second else {
            self.pieces.drain(..ripe);
            return;
        };
        let is_batched = self.pacing == Pacing::Batched;
        let rate = if is_batched { rate * CATCHING_UP } else { rate };
        let large = if is_batched { BATCH_BYTES.min(rate * LONGEST_BATCH_SECONDS) } else { 0.0 };
        let batch = (rate * PASS_SECONDS).max(PASS_BYTES).max(large);
        self.allowance_bytes =
            (self.allowance_bytes + rate * seconds).min(if ripe > 0 { 4.0 * batch } else { batch });
        let is_ready = if is_batched { self.has_batch(now, batch, rate) } else { ripe > 0 };
        if !self.sender.is_busy() && !self.files.is_empty() && std::mem::take(&mut self.is_overdue) {
            self.pieces.clear();
            let ranges = self.files.values().map(|known| (known.locator.clone(), 0..known.size)).collect();
            self.sender.start(Pass { ranges, piece_bytes: u64::MAX, keeps_open: false });
        } else if !self.sender.is_busy() && self.allowance_bytes >= batch && is_ready {
            let piece_bytes =
                if self.is_eager() { (batch / EAGER_PIECES).max(PASS_BYTES) as u64 } else { u64::MAX };
            let ranges = self.take_ranges(now);
            self.sender.start(Pass { ranges, piece_bytes, keeps_open });
        }
    }

    /// Whether so much is queued, or would be by now if the writer had kept up its rate.
    fn has_batch(&self, now: Instant, bytes: f64, rate: f64) -> bool {
        let queued: u64 = self.pieces.iter().map(|it| it.range.end - it.range.start).sum();
        let has_waited = |oldest: &Piece| (now - oldest.written_at).as_secs_f64() * rate >= bytes;
        queued as f64 >= bytes || self.pieces.front().is_some_and(has_waited)
    }

    fn take_ranges(&mut self, now: Instant) -> Vec<(FileLocator, Range<u64>)> {
        let (mut ranges, unripe) =
            (Vec::<(FileLocator, Range<u64>)>::new(), self.pieces.len() - self.ripe(now));
        while self.pieces.len() > unripe
            && self.allowance_bytes >= 1.0
            && let Some(piece) = self.pieces.front_mut()
        {
            let Range { start, end } = piece.range;
            piece.range.start = end.min(start.saturating_add(self.allowance_bytes as u64));
            if let Some(known) = self.files.get_mut(&piece.file) {
                self.allowance_bytes -= (piece.range.start - start) as f64;
                known.sent_bytes += piece.range.start - start;
                match ranges
                    .iter_mut()
                    .rfind(|(locator, range)| locator.id == piece.file && range.end == start)
                {
                    Some((_, range)) => range.end = piece.range.start,
                    None => ranges.push((known.locator.clone(), start..piece.range.start)),
                }
            }
            if piece.range.is_empty() || !self.files.contains_key(&piece.file) {
                self.pieces.pop_front();
            }
        }
        ranges
    }

    /// Forgets all but the newest so many bytes, as the rest has been flushed by somebody else.
    pub fn keep_newest(&mut self, bytes: u64) {
        let mut newer = 0;
        let is_dirty = |piece: &&Piece| {
            let is_dirty = newer < bytes;
            newer += piece.range.end - piece.range.start;
            is_dirty
        };
        let kept = self.pieces.iter().rev().take_while(is_dirty).count();
        self.pieces.drain(..self.pieces.len() - kept);
    }

    pub fn has_pieces(&self) -> bool {
        !self.pieces.is_empty()
    }

    /// The writers have ended, so nothing will be rewritten.
    pub fn hurry(&mut self) {
        self.age = Duration::ZERO;
    }

    /// Sends every file that has been seen, to its very end. Returns whether that is still under way.
    pub fn finish(&mut self) -> bool {
        self.sender.take_outcome();
        if self.sender.is_busy() {
            return true;
        }
        self.pieces.clear();
        let files = std::mem::take(&mut self.files).into_values();
        let ranges = files.map(|known| (known.locator, 0..0)).collect();
        self.sender.start(Pass { ranges, piece_bytes: u64::MAX, keeps_open: false });
        self.sender.is_busy()
    }
}
