//! A tenant's waiting requests: which goes next, and how they are cut, joined and sorted.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::request::Side;
use crate::shape::units;
use crate::{Dispatch, Op, Part, Request};

const PAGE: u64 = 4096;
/// Reads go first, but writes get one unit of work for each this many of theirs.
const PREFERENCE: i64 = 3;
/// Beyond this size the cost of a command is small beside that of its bytes, so merging gains little.
const MERGED_BYTES: u64 = 128 << 10;
/// A merged command takes no more than one in this many of a client's requests, to keep its pipeline full.
const PIPELINE_COMMANDS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Queued {
    pub request: Request,
    pub arrived: u64,
    pub sequential: bool,
    /// It is what is left after a cut.
    pub is_rest: bool,
}

/// What one dispatch took from the queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Taken {
    pub op: Op,
    /// The length of the range, even where no data moves.
    pub len: u64,
    pub units: u64,
    pub sequential: bool,
    /// When the first of its requests came.
    pub arrived: u64,
    /// The client's requests that start with it.
    pub started: u32,
    /// The queued requests that end with it.
    pub ended: u32,
}

impl Taken {
    pub fn bytes(&self) -> u64 {
        if self.op.moves_data() { self.len } else { 0 }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    sides: [VecDeque<Queued>; 2],
    /// How many at the front of each side are sorted. They keep their places, so none starves.
    sorted: [usize; 2],
    /// Above zero, it is the writes' turn.
    balance: i64,
    /// A floor on writes is behind.
    pub prefers_writes: bool,
}

impl Queue {
    #[inline]
    pub fn len(&self) -> usize {
        self.sides[0].len() + self.sides[1].len()
    }

    #[inline]
    pub fn waits(&self) -> [bool; 2] {
        [!self.sides[0].is_empty(), !self.sides[1].is_empty()]
    }

    #[inline]
    pub fn push(&mut self, queued: Queued) {
        self.sides[queued.request.op.side() as usize].push_back(queued);
    }

    pub fn withdraw(&mut self, take: &mut dyn FnMut(&Request) -> bool) {
        self.sides.iter_mut().for_each(|side| side.retain(|queued| !take(&queued.request)));
        self.sorted = [0; 2];
    }

    pub fn has_sorted(&self) -> bool {
        self.sorted != [0; 2]
    }

    /// Puts the oldest `count` of each side in order of offset.
    pub fn sort(&mut self, count: usize) {
        for (side, sorted) in self.sides.iter_mut().zip(&mut self.sorted) {
            let end = count.min(side.len()).max(*sorted);
            side.make_contiguous()[*sorted..end].sort_unstable_by_key(|q| (q.request.offset, q.arrived));
            *sorted = end;
        }
    }

    /// Fills `parts` with the next command, of at most `allowance` bytes for its side (zero closes a
    /// side). Merging draws on `mergeable` of the client's requests.
    #[inline]
    pub fn take(&mut self, allowance: [u64; 2], mergeable: usize, parts: &mut Vec<Part>) -> Option<Taken> {
        let open = |side: usize| allowance[side] > 0 && !self.sides[side].is_empty();
        let contested = open(0) && open(1);
        let streaming = if contested { self.streaming_side() } else { None };
        let contested = contested && streaming.is_none();
        let preferred = if open(0) && !(contested && self.balance > 0) { Side::Read } else { Side::Write };
        let side = streaming.unwrap_or(preferred);
        let (queue, limit) = (&mut self.sides[side as usize], allowance[side as usize]);
        let first = queue.front_mut().filter(|_| limit > 0)?;
        let Queued { request, arrived, sequential, is_rest } = *first;
        let limit = (limit.min(Dispatch::MAX_BYTES) / PAGE).max(1) * PAGE;
        let len = if request.op.moves_data() { request.len.min(limit) } else { request.len };
        let (started, units) = (u32::from(!request.continues), units(request.op, len, !is_rest));
        let mut taken = Taken { op: request.op, len, units, sequential, arrived, started, ended: 0 };
        parts.clear();
        parts.push(Part::new(request.tag, request.offset, len));
        if len < request.len {
            let offset = request.offset.wrapping_add(len);
            first.request = Request { offset, len: request.len - len, continues: true, ..request };
            (first.sequential, first.is_rest) = (true, true);
        } else {
            queue.pop_front();
            if request.merge_key.is_some() && request.op.moves_data() {
                let most_parts = (mergeable / PIPELINE_COMMANDS).min(Dispatch::MAX_PARTS);
                merge(queue, &request, (most_parts, limit.min(MERGED_BYTES)), &mut taken, parts);
            }
            taken.ended = parts.len() as u32;
            self.sorted[side as usize] = self.sorted[side as usize].saturating_sub(parts.len());
        }
        if contested {
            let preferred = self.prefers_writes == (side == Side::Write);
            let cost = taken.units as i64 * if preferred { 1 } else { PREFERENCE };
            self.balance += if side == Side::Read { cost } else { -cost };
        }
        Some(taken)
    }

    /// The side whose first request comes first, if the two sides' requests are parts of one stream.
    /// Preferring reads would make a disk seek to and fro in it.
    fn streaming_side(&self) -> Option<Side> {
        let (read, write) = (self.sides[0].front()?, self.sides[1].front()?);
        let (first, other, side) = if read.request.offset < write.request.offset {
            (read, write, Side::Read)
        } else {
            (write, read, Side::Write)
        };
        let span = first.request.len.saturating_mul(self.len() as u64);
        let is_one_stream = first.sequential
            && other.sequential
            && first.arrived <= other.arrived
            && other.request.offset - first.request.offset <= span;
        is_one_stream.then_some(side)
    }
}

/// Moves to `parts` the requests that carry on where `first` ends.
#[inline]
fn merge(
    queue: &mut VecDeque<Queued>,
    first: &Request,
    (most_parts, most_bytes): (usize, u64),
    taken: &mut Taken,
    parts: &mut Vec<Part>,
) {
    while let Some(&Queued { request, is_rest, .. }) = queue.front()
        && first.offset.checked_add(taken.len) == Some(request.offset)
        && (request.op, request.merge_key) == (first.op, first.merge_key)
        && parts.len() < most_parts
        && request.len <= most_bytes.saturating_sub(taken.len)
    {
        queue.pop_front();
        parts.push(Part::new(request.tag, request.offset, request.len));
        taken.len += request.len;
        taken.units += units(request.op, request.len, !is_rest);
        taken.started += u32::from(!request.continues);
    }
}
