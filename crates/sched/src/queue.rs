//! A tenant's waiting requests: which goes next, and how they are cut, joined and sorted.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::model::{Class, PAGE, units};
use crate::request::Side;
use crate::tuning::{READ_PREFERENCE, SMALLEST_PIECE, WINDOW_COMMANDS};
use crate::units::Time;
use crate::{Dispatch, Op, Part, Request};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Queued {
    pub request: Request,
    pub arrived: Time,
    pub sequential: bool,
    /// It is what is left after a cut.
    pub is_rest: bool,
}

/// What one dispatch took from the queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Taken {
    pub op: Op,
    pub offset: u64,
    /// The length of the range, even where no data moves.
    pub len: u64,
    pub units: f64,
    pub class: Class,
    /// When the first of its requests came.
    pub arrived: Time,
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
    balance: f64,
    /// A floor on writes is behind.
    pub prefers_writes: bool,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.sides[0].len() + self.sides[1].len()
    }

    pub fn waits(&self) -> [bool; 2] {
        [!self.sides[0].is_empty(), !self.sides[1].is_empty()]
    }

    /// Whether the next write is a trim or zeroing.
    pub fn trims(&self) -> bool {
        self.sides[1].front().is_some_and(|first| matches!(first.request.op, Op::Trim | Op::Zero))
    }

    pub fn push(&mut self, queued: Queued) {
        self.sides[queued.request.op.side() as usize].push_back(queued);
    }

    pub fn withdraw(&mut self, take: &mut dyn FnMut(&Request) -> bool) {
        self.sides.iter_mut().for_each(|side| side.retain(|queued| !take(&queued.request)));
        self.sorted = [0; 2];
    }

    /// Puts each side in order of offset, unless some of its last batch are left. Test: the lab's `hdd` deep-deep.
    pub fn sort(&mut self) {
        for (side, sorted) in self.sides.iter_mut().zip(&mut self.sorted).filter(|(_, sorted)| **sorted == 0)
        {
            *sorted = side.len().min(Dispatch::MAX_PARTS * WINDOW_COMMANDS as usize);
            side.make_contiguous()[..*sorted].sort_unstable_by_key(|queued| queued.request.offset);
        }
    }

    /// Fills `parts` with the next command, of at most `allowance` bytes for its side (zero closes a side), or
    /// `trim_bytes` of a trim or zeroing. Merging draws on `mergeable` of the client's requests.
    #[inline(always)]
    pub fn take(
        &mut self,
        allowance: [u64; 2],
        trim_bytes: impl FnOnce(Op) -> u64,
        mergeable: usize,
        parts: &mut Vec<Part>,
    ) -> Option<Taken> {
        let open = |side: usize| allowance[side] > 0 && !self.sides[side].is_empty();
        let contested = open(0) && open(1);
        let older = if contested { self.older_side() } else { None };
        let contested = contested && older.is_none();
        let preferred = if open(0) && !(contested && self.balance > 0.0) { Side::Read } else { Side::Write };
        let side = older.unwrap_or(preferred);
        let (queue, limit) = (&mut self.sides[side as usize], allowance[side as usize]);
        let first = queue.front_mut().filter(|_| limit > 0)?;
        let Queued { request, arrived, sequential, is_rest } = *first;
        let limit = (limit.min(Dispatch::MAX_BYTES) / PAGE).max(1) * PAGE;
        let len = match request.op {
            Op::Read | Op::Write => piece_len(&request, limit, SMALLEST_PIECE),
            Op::Flush => request.len,
            Op::Trim | Op::Zero => piece_len(&request, trim_bytes(request.op), u64::MAX),
        };
        let (started, units) = (u32::from(!request.continues), units(request.op, len, !is_rest));
        let (Request { op, offset, .. }, class) = (request, Class::default());
        let mut taken = Taken { op, offset, len, units, class, arrived, started, ended: 0 };
        parts.clear();
        parts.push(Part::new(request.tag, request.offset, len));
        if len < request.len {
            let offset = request.offset.wrapping_add(len);
            first.request = Request { offset, len: request.len - len, continues: true, ..request };
            (first.sequential, first.is_rest) = (true, true);
        } else {
            queue.pop_front();
            if request.merge_key.is_some() && request.op.moves_data() {
                let most_parts = (mergeable / WINDOW_COMMANDS as usize).min(Dispatch::MAX_PARTS);
                merge(queue, &request, (most_parts, limit.min(SMALLEST_PIECE)), &mut taken, parts);
            }
            taken.ended = parts.len() as u32;
            self.sorted[side as usize] = self.sorted[side as usize].saturating_sub(parts.len());
        }
        if contested {
            let preferred = self.prefers_writes == (side == Side::Write);
            let cost = taken.units * if preferred { 1.0 } else { READ_PREFERENCE };
            self.balance += if side == Side::Read { cost } else { -cost };
        }
        Some(Taken { class: Class::of(op, taken.len, sequential), ..taken })
    }

    /// Reads are preferred only so that they do not wait behind a backlog of writes. Without one, age decides.
    /// Test: seed 239.
    fn older_side(&self) -> Option<Side> {
        let [reads, writes] = &self.sides;
        let side = if reads.front()?.arrived <= writes.front()?.arrived { Side::Read } else { Side::Write };
        (writes.len() as f64 <= reads.len() as f64 * READ_PREFERENCE && !self.prefers_writes).then_some(side)
    }
}

/// A disk works in whole blocks of its own size, so a cut falls on a multiple of `block`, or of the piece, where it can.
fn piece_len(request: &Request, piece: u64, block: u64) -> u64 {
    if request.len <= piece {
        return request.len;
    }
    piece - if request.offset.is_multiple_of(PAGE) { request.offset % block.min(piece) } else { 0 }
}

/// Moves to `parts` the requests that carry on where `first` ends.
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
