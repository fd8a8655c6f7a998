//! What a tenant's load looks like, so that one measurement can serve every tenant with a like load.

use crate::tuning::{
    BULK_UNITS, REQUEST_UNITS, SHAPE_ARRIVALS, SHAPE_TOLERANCE, SMALLEST_PIECE, SMOOTHING, STREAMS,
    TRIMMED_PER_UNIT, WINDOW_COMMANDS,
};
use crate::units::blend;
use crate::{Dispatch, Op, Request};

/// The work in `len` bytes of a request. `is_start` says that they are its first.
pub(crate) fn units(op: Op, len: u64, is_start: bool) -> f64 {
    let bytes = match op {
        Op::Read | Op::Write => len,
        Op::Trim | Op::Zero => len / TRIMMED_PER_UNIT,
        Op::Flush => 0,
    };
    let bytes = bytes.min(u32::MAX.into()) as i64 as f64;
    bytes + if is_start { REQUEST_UNITS } else { 0.0 }
}

/// Means over a tenant's requests.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shape {
    pub units: f64,
    /// The most that it has out at once.
    pub depth: f64,
    /// The parts that are reads, flushes, and trims or zeroing.
    pub reads: f64,
    pub flushes: f64,
    pub trims: f64,
    /// The part that do not carry on a stream.
    pub jumps: f64,
}

impl Shape {
    pub fn numbers(&self) -> [f64; 6] {
        [self.units, self.depth, self.reads, self.flushes, self.trims, self.jumps]
    }

    pub fn from_numbers([units, depth, reads, flushes, trims, jumps]: [f64; 6]) -> Self {
        Self { units, depth, reads, flushes, trims, jumps }
    }

    /// Whether it keeps enough out to fill most disks by itself.
    pub fn is_bulk(&self) -> bool {
        self.units * self.depth >= BULK_UNITS
    }

    /// Whether it neither reads nor flushes enough to notice what it leaves in the disk's cache.
    pub fn hides_work(&self) -> bool {
        let reveals = self.reads + self.flushes;
        reveals < SHAPE_TOLERANCE / 2.0 || self.units * (1.0 - reveals) > reveals * BULK_UNITS * 4.0
    }

    /// Whether it sends many small requests that adjoin.
    pub fn merges(&self) -> bool {
        self.jumps < SHAPE_TOLERANCE
            && self.units < SMALLEST_PIECE as f64 / 2.0
            && self.depth >= 2.0 * f64::from(WINDOW_COMMANDS)
    }

    /// Whether its requests' bytes matter far more than their number.
    pub fn is_large(&self) -> bool {
        self.bytes_per_unit() > 3.0 / 4.0
    }

    pub fn usual_op(&self) -> Op {
        if self.reads < 1.0 / 2.0 { Op::Write } else { Op::Read }
    }

    /// The part of its work that is bytes.
    pub fn bytes_per_unit(&self) -> f64 {
        1.0 - REQUEST_UNITS / self.units
    }

    /// The commands that it has out at once, since the largest requests are always cut.
    pub fn commands(&self) -> f64 {
        self.depth * (self.units * self.bytes_per_unit() / Dispatch::MAX_BYTES as f64).max(1.0)
    }

    /// Below 1, two loads are alike enough for a unit of work to take about as long in both.
    pub fn distance(&self, other: &Self) -> f64 {
        let ratio = |a: f64, b: f64| a.max(b) / a.min(b) - 1.0;
        let differences = [
            ratio(self.units, other.units),
            ratio(self.depth, other.depth),
            self.reads - other.reads,
            self.flushes - other.flushes,
            self.trims - other.trims,
            self.jumps - other.jumps,
        ];
        differences.into_iter().map(f64::abs).fold(0.0, f64::max) / SHAPE_TOLERANCE
    }
}

/// Follows a tenant's arrivals.
#[derive(Debug, Default)]
pub(crate) struct Observer {
    stream_ends: [u64; STREAMS],
    oldest_stream: usize,
    /// Sums over the arrivals that are not yet part of the shape.
    sums: Shape,
    arrivals: f64,
    /// The arrivals that the shape rests on.
    seen: f64,
    shape: Shape,
    /// The same over far fewer.
    latest: Shape,
}

impl Observer {
    /// Notes a request that makes `outstanding` in all, and returns whether it is sequential.
    pub fn on_arrival(&mut self, request: &Request, outstanding: u32) -> bool {
        let sums = &mut self.sums;
        sums.depth = sums.depth.max(outstanding.into());
        sums.units += units(request.op, request.len, true);
        match request.op {
            Op::Read => sums.reads += 1.0,
            Op::Write => {}
            Op::Flush => sums.flushes += 1.0,
            Op::Trim | Op::Zero => sums.trims += 1.0,
        }
        let stream = self.stream_ends.iter().position(|&end| end == request.offset);
        if request.op.moves_data() {
            let slot = stream.unwrap_or_else(|| {
                sums.jumps += f64::from(self.seen > 0.0);
                self.oldest_stream = (self.oldest_stream + 1) % STREAMS;
                self.oldest_stream
            });
            self.stream_ends[slot] = request.offset.wrapping_add(request.len);
        }
        self.arrivals += 1.0;
        if self.seen == 0.0 {
            self.digest();
        }
        stream.is_some()
    }

    /// Meaningful from the first arrival.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Takes recent arrivals into the shape. Returns whether the load has become another.
    pub fn digest(&mut self) -> bool {
        if self.arrivals == 0.0 {
            return false;
        }
        let (sums, arrivals) = (core::mem::take(&mut self.sums), core::mem::take(&mut self.arrivals));
        let few = self.seen.min(SHAPE_ARRIVALS * SMOOTHING);
        for (shape, seen) in [(&mut self.shape, self.seen), (&mut self.latest, few)] {
            let mut numbers = shape.numbers();
            for (mean, sum) in
                numbers.iter_mut().zip(Shape { depth: sums.depth * arrivals, ..sums }.numbers())
            {
                blend(mean, sum / arrivals, arrivals / (arrivals + seen));
            }
            *shape = Shape::from_numbers(numbers);
        }
        // A load that has changed must not be priced as the old one for long. Test: a reader that turns to writing.
        let is_new = self.shape.distance(&Shape { depth: self.shape.depth, ..self.latest }) > 2.0;
        if is_new {
            (self.shape, self.seen) = (self.latest, 1.0);
        }
        // A depth that is too low would overstate its progress.
        self.shape.depth = self.shape.depth.max(sums.depth);
        self.seen = (self.seen + arrivals).min(SHAPE_ARRIVALS);
        is_new
    }
}
