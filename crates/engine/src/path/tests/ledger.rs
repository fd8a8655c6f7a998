//! What each cell of a disk may hold, given when the changes to it were sent, answered and made durable.

use std::ops::Range;

/// Changes cover whole cells. It is less than a sector, so that they need not be aligned.
pub const CELL: usize = 128;
const NEVER: u64 = u64::MAX;

struct Change {
    value: u32,
    sent: u64,
    answered: u64,
    durable: u64,
}

pub struct Ledger {
    changes: Vec<Change>,
    /// For each cell, the changes to it.
    cells: Vec<Vec<usize>>,
    clock: u64,
}

/// Which changes must show.
#[derive(Clone, Copy, Debug)]
pub enum Owed {
    AnsweredBefore(u64),
    Durable,
}

impl Ledger {
    pub fn new(bytes: usize) -> Self {
        let blank = Change { value: 0, sent: 0, answered: 0, durable: 0 };
        Self { changes: vec![blank], cells: vec![vec![0]; bytes / CELL], clock: 0 }
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Returns the change's number, and the bytes of one of its cells.
    pub fn send(&mut self, range: Range<usize>, zeroes: bool) -> (usize, Vec<u8>) {
        let (number, sent) = (self.changes.len(), self.tick());
        let value = if zeroes { 0 } else { number as u32 };
        self.changes.push(Change { value, sent, answered: NEVER, durable: NEVER });
        self.cells[range.start / CELL..range.end / CELL].iter_mut().for_each(|cell| cell.push(number));
        (number, value.to_le_bytes().repeat(CELL / 4))
    }

    pub fn answer(&mut self, number: usize, durable: bool) {
        let now = self.tick();
        (self.changes[number].answered, self.changes[number].durable) =
            (now, if durable { now } else { NEVER });
    }

    /// A flush of this range, sent at this time, has been answered.
    pub fn flush(&mut self, range: Range<usize>, sent: u64) {
        for &number in self.cells[range.start / CELL..range.end / CELL].iter().flatten() {
            let change = &mut self.changes[number];
            if change.answered < sent {
                change.durable = change.durable.min(sent);
            }
        }
    }

    /// Each cell must hold the value of a change that no owed change has certainly come after.
    pub fn check(&self, offset: usize, data: &[u8], owed: Owed) -> Result<(), String> {
        for (cell, bytes) in (offset / CELL..).zip(data.chunks(CELL)) {
            let changes = || self.cells[cell].iter().map(|&number| &self.changes[number]);
            let is_owed = |change: &&Change| match owed {
                Owed::AnsweredBefore(time) => change.answered < time,
                Owed::Durable => change.durable != NEVER,
            };
            let latest = changes().filter(is_owed).map(|change| change.sent).max().unwrap_or(0);
            let allowed = || changes().filter(|change| change.answered >= latest).map(|change| change.value);
            let value = u32::from_le_bytes(bytes[..4].try_into().unwrap());
            if bytes[4..] != bytes[..CELL - 4] || !allowed().any(|allowed| allowed == value) {
                let allowed: Vec<_> = allowed().collect();
                return Err(format!("cell {cell} holds {value}, not one of {allowed:?} ({owed:?})"));
            }
        }
        Ok(())
    }
}
