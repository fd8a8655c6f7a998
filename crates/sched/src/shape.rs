//! What a tenant's load looks like, so that one measurement can serve every tenant with a like load.

use crate::time::{MILLISECOND, blend};
use crate::{Op, Request};

/// Work is counted in bytes, plus this for each request. The true ratio matters little, because solo
/// time for a unit is measured apart for each size of request.
const REQUEST_UNITS: u64 = 16 << 10;
/// Sequential streams that are followed at once.
const STREAMS: usize = 4;
/// Fewer arrivals than this say too little.
const LEAST_ARRIVALS: u32 = 8;
/// A shape is the mean of about this many arrivals.
const MEMORY_ARRIVALS: f64 = 32.0;
/// The load has changed if two batches in a row are this far from the shape, or the first after this long a rest.
const ODD_DISTANCE: f64 = 3.0;
const LONG_REST_NS: u64 = 700 * MILLISECOND;
/// Two requests of 128 KiB, or a dozen small ones.
const BULK_UNITS: f64 = 250_000.0;
/// Deeper queues are all alike.
const DEEPEST: usize = 64;

/// The work in `len` bytes of a request. `is_start` says that they are its first.
#[inline]
pub(crate) fn units(op: Op, len: u64, is_start: bool) -> u64 {
    (if op.moves_data() { len.min(1 << 32) } else { 0 }) + if is_start { REQUEST_UNITS } else { 0 }
}

/// Means over a tenant's requests.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shape {
    pub units: f64,
    /// The most that it has out at once.
    pub depth: f64,
    /// The part that are writes.
    pub writes: f64,
    /// The part that are flushes, trims and zeroing.
    pub dataless: f64,
    /// The part that are trims and zeroing.
    trims: f64,
    /// The binary logarithm of the distance from the request before, or zero within a stream.
    jump: f64,
}

impl Shape {
    pub fn save(&self) -> [f64; 6] {
        [self.units, self.depth, self.writes, self.dataless, self.trims, self.jump]
    }

    pub fn load([units, depth, writes, dataless, trims, jump]: [f64; 6]) -> Self {
        Self { units, depth, writes, dataless, trims, jump }
    }

    /// Whether it keeps enough out to fill most disks by itself.
    pub fn is_bulk(&self) -> bool {
        self.units * self.depth >= BULK_UNITS
    }

    /// Whether it neither reads nor flushes enough to notice what it leaves in the disk's cache.
    pub fn hides_work(&self) -> bool {
        self.writes > 0.8
    }

    pub fn is_deep(&self) -> bool {
        self.depth >= 8.0
    }

    /// Whether at least about a third of its requests jump.
    pub fn is_random(&self) -> bool {
        self.jump >= 8.0
    }

    /// The part of its work that is bytes.
    pub fn bytes_per_unit(&self) -> f64 {
        1.0 - REQUEST_UNITS as f64 / self.units
    }

    /// Below 1, two loads are alike enough for a unit of work to take about as long in both.
    pub fn distance(&self, other: &Self) -> f64 {
        let ratio = |a: f64, b: f64| a.max(b) / a.min(b) - 1.0;
        [
            ratio(self.units, other.units) / 0.25,
            ratio(self.depth, other.depth) / 0.4,
            (self.writes - other.writes).abs() / 0.2,
            (self.dataless - other.dataless).abs() / 0.1,
            (self.trims - other.trims).abs() / 0.1,
            (self.jump - other.jump).abs() / 4.0,
        ]
        .into_iter()
        .fold(0.0, f64::max)
    }
}

/// Sums over the arrivals that are not yet part of the shape.
#[derive(Clone, Copy, Debug, Default)]
struct Batch {
    arrivals: u32,
    writes: u32,
    dataless: u32,
    trims: u32,
    depth: usize,
    units: u64,
    jump: u64,
}

impl Batch {
    fn shape(&self) -> Shape {
        let arrivals = f64::from(self.arrivals);
        Shape {
            units: self.units as f64 / arrivals,
            depth: self.depth.min(DEEPEST) as f64,
            writes: f64::from(self.writes) / arrivals,
            dataless: f64::from(self.dataless) / arrivals,
            trims: f64::from(self.trims) / arrivals,
            // One jump in a batch is a stream that starts or wraps round, not a habit.
            jump: self.jump.saturating_sub(32) as f64 / (arrivals - 1.0).max(1.0),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Observer {
    stream_ends: [u64; STREAMS],
    latest: usize,
    batch: Batch,
    seen: f64,
    /// The last batch, if it was far from the shape.
    odd: Option<Shape>,
    has_rested: bool,
    pub shape: Option<Shape>,
}

impl Observer {
    /// Notes a request that makes `outstanding` in all, and returns whether it is sequential.
    #[inline]
    pub fn on_arrival(&mut self, request: &Request, outstanding: usize) -> bool {
        let batch = &mut self.batch;
        batch.arrivals += 1;
        batch.depth = batch.depth.max(outstanding);
        batch.units += units(request.op, request.len, true);
        if !request.op.moves_data() {
            batch.dataless += 1;
            batch.trims += u32::from(request.op != Op::Flush);
            return false;
        }
        batch.writes += u32::from(request.op == Op::Write);
        let stream = self.stream_ends.iter().position(|&end| end == request.offset);
        if stream.is_none() {
            let distance = request.offset.abs_diff(self.stream_ends[self.latest % STREAMS]);
            batch.jump += u64::from((distance | 1).ilog2());
        }
        self.latest = stream.unwrap_or((self.latest + 1) % STREAMS);
        self.stream_ends[self.latest % STREAMS] = request.offset.wrapping_add(request.len);
        stream.is_some()
    }

    /// Whether the shape rests on enough arrivals to stay as it is.
    pub fn is_settled(&self) -> bool {
        self.seen >= MEMORY_ARRIVALS / 2.0
    }

    /// Whether it reads or flushes now and then, as far as is known.
    pub fn reveals(&self) -> bool {
        let Batch { arrivals, writes, trims, .. } = self.batch;
        self.shape.map_or(arrivals > writes + trims, |shape| shape.writes + shape.trims < 0.8)
    }

    /// How many requests it keeps out, as far as is known.
    #[inline]
    pub fn depth(&self) -> f64 {
        self.shape.map_or(self.batch.depth.max(1) as f64, |shape| shape.depth)
    }

    /// Takes recent arrivals into the shape, and returns it if there were enough and it is not in doubt. A tenant that is
    /// `stuck` in the queue will send no more, so its first few have to do.
    pub fn digest(&mut self, stuck: bool) -> Option<Shape> {
        if self.batch.arrivals < if stuck && self.shape.is_none() { 1 } else { LEAST_ARRIVALS } {
            return None;
        }
        let batch = core::mem::take(&mut self.batch);
        let (recent, arrivals) = (batch.shape(), f64::from(batch.arrivals));
        let is_odd = self.shape.is_some_and(|shape| shape.distance(&recent) > ODD_DISTANCE);
        let before = core::mem::replace(&mut self.odd, is_odd.then_some(recent));
        let is_changed = before.is_some_and(|before| before.distance(&recent) < ODD_DISTANCE / 2.0);
        // A mean would pass through loads that never were, and each would be probed.
        if is_odd && (is_changed || self.has_rested) {
            (self.seen, self.odd) = (0.0, None);
        }
        self.has_rested = false;
        let weight = arrivals / (arrivals + self.seen);
        self.seen = (self.seen + arrivals).min(MEMORY_ARRIVALS);
        let shape = self.shape.get_or_insert_default();
        blend(&mut shape.units, recent.units, weight);
        blend(&mut shape.depth, recent.depth, weight);
        blend(&mut shape.writes, recent.writes, weight);
        blend(&mut shape.dataless, recent.dataless, weight);
        blend(&mut shape.trims, recent.trims, weight);
        blend(&mut shape.jump, recent.jump, weight);
        self.shape.filter(|_| self.odd.is_none() || before.is_some())
    }

    /// Notes that the tenant is back after a rest, perhaps with other work.
    pub fn on_return(&mut self, away_ns: u64) {
        if away_ns >= LONG_REST_NS {
            (self.batch, self.has_rested) = (Batch::default(), true);
        }
    }
}
