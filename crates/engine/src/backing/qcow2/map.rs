//! Where the parts of the guest's disk lie, as far as that has been looked up.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

/// That is 80 GiB of the guest's disk with clusters of 64 KiB.
const MAX_BYTES: usize = 10 << 20;
const FEWEST_ENTRIES: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Zero,
    /// At this offset in the image's own file, where it may be written.
    Own(u64),
    /// In the file of this layer, at this offset.
    Shared(usize, u64),
    /// In this layer.
    Compressed(usize),
}

impl Source {
    /// Offsets are whole sectors, which leaves nine bits.
    pub(super) fn pack(self) -> u64 {
        match self {
            Self::Zero => 0,
            Self::Own(offset) => offset | 1,
            Self::Shared(layer, offset) => offset | (layer as u64) << 2 | 2,
            Self::Compressed(layer) => (layer as u64) << 2 | 3,
        }
    }

    fn unpack(word: u64) -> Self {
        let (offset, layer) = (word & !511, (word as usize & 511) >> 2);
        match word & 3 {
            0 => Self::Zero,
            1 => Self::Own(offset),
            2 => Self::Shared(layer, offset),
            _ => Self::Compressed(layer),
        }
    }

    /// The source of a later byte of the same run.
    pub(super) fn skip(self, bytes: u64) -> Self {
        match self {
            Self::Own(offset) => Self::Own(offset + bytes),
            Self::Shared(layer, offset) => Self::Shared(layer, offset + bytes),
            other => other,
        }
    }
}

/// The part that is looked up at once. The map keeps it for as long as anybody else has it.
pub(super) struct Chunk {
    start: u64,
    grain_bits: u32,
    entries: Vec<Cell<u64>>,
    /// By layer: the offset from which it no longer shows, which may lie inside a grain.
    ends: Rc<[u64]>,
}

impl Chunk {
    /// As much of a range as has one source.
    pub(super) fn run(&self, range: Range<u64>) -> (Range<u64>, Source) {
        let (grain, first) = (1 << self.grain_bits, range.start >> self.grain_bits << self.grain_bits);
        let (source, mut end) = (self.entry(first), first + grain);
        while end < range.end && self.entry(end) == source.skip(end - first) {
            end += grain;
        }
        let shown_until = match source {
            Source::Shared(layer, _) | Source::Compressed(layer) => self.ends[layer],
            _ => u64::MAX,
        };
        match range.start < shown_until {
            true => (range.start..end.min(range.end).min(shown_until), source.skip(range.start - first)),
            false => (range.start..end.min(range.end), Source::Zero),
        }
    }

    pub(super) fn runs(&self, mut range: Range<u64>) -> Vec<(Range<u64>, Source)> {
        let next = || {
            let run = (!range.is_empty()).then(|| self.run(range.clone()))?;
            range.start = run.0.end;
            Some(run)
        };
        std::iter::from_fn(next).collect()
    }

    /// The range starts a grain.
    pub(super) fn set(&self, range: Range<u64>, source: Source) {
        for at in range.clone().step_by(1 << self.grain_bits) {
            self.cell(at).set(source.skip(at - range.start).pack());
        }
    }

    fn entry(&self, offset: u64) -> Source {
        Source::unpack(self.cell(offset).get())
    }

    fn cell(&self, offset: u64) -> &Cell<u64> {
        &self.entries[((offset - self.start) >> self.grain_bits) as usize]
    }
}

pub(super) struct Map {
    /// The size of the smallest cluster in the chain. Each grain has one entry.
    pub grain: u64,
    pub chunk_bytes: u64,
    ends: Rc<[u64]>,
    /// By their starts.
    chunks: RefCell<HashMap<u64, Rc<Chunk>>>,
    oldest_first: RefCell<VecDeque<u64>>,
    /// Rises whenever the map is cleared, so that a look-up which began earlier is thrown away.
    pub epoch: Cell<u64>,
}

impl Map {
    pub(super) fn new(grain: u64, cluster_bytes: u64, ends: Rc<[u64]>) -> Self {
        let (chunks, oldest_first, epoch) = Default::default();
        Self {
            grain,
            chunk_bytes: cluster_bytes.max(FEWEST_ENTRIES * grain),
            ends,
            chunks,
            oldest_first,
            epoch,
        }
    }

    pub(super) fn chunk_start(&self, offset: u64) -> u64 {
        offset & !(self.chunk_bytes - 1)
    }

    pub(super) fn get(&self, offset: u64) -> Option<Rc<Chunk>> {
        self.chunks.borrow().get(&self.chunk_start(offset)).cloned()
    }

    /// False once the chunk has been forgotten.
    pub(super) fn has(&self, chunk: &Rc<Chunk>) -> bool {
        self.get(chunk.start).is_some_and(|known| Rc::ptr_eq(&known, chunk))
    }

    /// The range's source, if it is known to have only one.
    pub(super) fn sole_source(&self, range: Range<u64>) -> Option<Source> {
        let is_inside = !range.is_empty() && range.end <= self.chunk_start(range.start) + self.chunk_bytes;
        let (run, source) = self.get(range.start).filter(|_| is_inside)?.run(range.clone());
        (run == range).then_some(source)
    }

    /// The entries are packed sources.
    pub(super) fn insert(&self, start: u64, entries: Vec<u64>) -> Rc<Chunk> {
        let (mut chunks, mut oldest_first) = (self.chunks.borrow_mut(), self.oldest_first.borrow_mut());
        let most = MAX_BYTES / size_of_val(&entries[..]);
        for _ in 0..oldest_first.len() {
            let Some(oldest) = (chunks.len() >= most).then(|| oldest_first.pop_front()).flatten() else {
                break;
            };
            match Rc::strong_count(&chunks[&oldest]) {
                1 => drop(chunks.remove(&oldest)),
                _ => oldest_first.push_back(oldest),
            }
        }
        let (grain_bits, entries) = (self.grain.ilog2(), entries.into_iter().map(Cell::new).collect());
        let chunk = Rc::new(Chunk { start, grain_bits, entries, ends: Rc::clone(&self.ends) });
        chunks.insert(start, Rc::clone(&chunk));
        oldest_first.push_back(start);
        chunk
    }

    pub(super) fn clear(&self) {
        self.chunks.take();
        self.oldest_first.take();
        self.epoch.set(self.epoch.get() + 1);
    }
}
