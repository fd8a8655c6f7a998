//! What one process asks for next, and how soon its rates and its trace allow that.

use fastrand::Rng;
use iofair_sched::Op;

use super::nanos;
use crate::InputError;
use crate::job::{BlockSizes, Job, Mix, Pace, Pattern, READ, Source, TRIM, WRITE};
use crate::trace::{Entry, Player, Replay};

/// A request, with its offset in the process's region.
#[derive(Clone, Copy)]
pub struct Access {
    pub op: Op,
    pub offset: u64,
    pub len: u64,
}

pub enum Next {
    Now(Access),
    At(u64),
    End,
}

pub struct Stream<'a> {
    size: u64,
    clocks: Clocks<'a>,
    origin: Origin<'a>,
}

enum Origin<'a> {
    Pattern(Walk<'a>),
    Trace(Box<Playback<'a>>),
}

impl<'a> Stream<'a> {
    pub fn new(job: &'a Job, start: u64) -> Self {
        let origin = match &job.source {
            Source::Pattern(pattern) => {
                Origin::Pattern(Walk { pattern, positions: [0; 3], count: 0, trimmed: None })
            }
            Source::Trace(replay) => {
                let (player, passes_left) = (Player::new(replay), replay.passes);
                Origin::Trace(Box::new(Playback { replay, player, start, passes_left, waiting: None }))
            }
        };
        Self { size: job.region.size, clocks: Clocks { pace: &job.pace, due: [start; 3] }, origin }
    }

    pub fn next(&mut self, now: u64, random: &mut Rng) -> Result<Next, InputError> {
        let access = match &mut self.origin {
            Origin::Pattern(walk) => match walk.direction(now, &self.clocks.due, random) {
                Ok(direction) => walk.step(direction, self.size, random),
                Err(due) => return Ok(Next::At(due)),
            },
            Origin::Trace(playback) => {
                let Some((due, Entry { op, offset, len, .. })) = playback.peek(now)? else {
                    return Ok(Next::End);
                };
                let due = due.max(self.clocks.due[direction_of(op)]);
                if now < due {
                    return Ok(Next::At(due));
                }
                playback.waiting = None;
                let len = len.min(self.size);
                Access { op, offset: (offset % self.size).min(self.size - len), len }
            }
        };
        if access.op != Op::Flush {
            self.clocks.charge(direction_of(access.op), access.len, random);
        }
        Ok(Next::Now(access))
    }
}

fn direction_of(op: Op) -> usize {
    match op {
        Op::Read => READ,
        Op::Trim => TRIM,
        _ => WRITE,
    }
}

/// As in fio, a process that falls behind its rate catches up when it can.
struct Clocks<'a> {
    pace: &'a Pace,
    due: [u64; 3],
}

impl Clocks<'_> {
    fn charge(&mut self, direction: usize, len: u64, random: &mut Rng) {
        let rates = [(len, self.pace.bytes_per_second[direction]), (1, self.pace.iops[direction])];
        let times =
            rates.into_iter().filter(|(_, rate)| *rate > 0).map(|(amount, rate)| amount as f64 / rate as f64);
        let Some(seconds) = times.reduce(f64::max) else { return };
        let factor = if self.pace.poisson { -(1.0 - random.f64()).ln() } else { 1.0 };
        self.due[direction] = self.due[direction].saturating_add((seconds * factor * 1e9) as u64);
    }
}

struct Walk<'a> {
    pattern: &'a Pattern,
    /// Where each direction's next sequential request starts. A negative gap can take it below zero.
    positions: [i64; 3],
    count: u64,
    /// With `trimwrite`, the block that is to be written next.
    trimmed: Option<Access>,
}

impl Walk<'_> {
    /// The direction of a request that may go now, or else when one may.
    fn direction(&self, now: u64, due: &[u64; 3], random: &mut Rng) -> Result<usize, u64> {
        let (wanted, other) = match self.pattern.mix {
            Mix::Only(direction) => (direction, direction),
            Mix::TrimWrite if self.trimmed.is_some() => (WRITE, WRITE),
            Mix::TrimWrite => (TRIM, TRIM),
            Mix::ReadWrite { read_percent: 100 } => (READ, READ),
            Mix::ReadWrite { read_percent: 0 } => (WRITE, WRITE),
            Mix::ReadWrite { read_percent } if random.u32(..100) < read_percent => (READ, WRITE),
            Mix::ReadWrite { .. } => (WRITE, READ),
        };
        // Rates win over the mix, as in fio.
        [wanted, other]
            .into_iter()
            .find(|&direction| due[direction] <= now)
            .ok_or(due[wanted].min(due[other]))
    }

    fn step(&mut self, direction: usize, size: u64, random: &mut Rng) -> Access {
        if let Some(trimmed) = self.trimmed.take() {
            return Access { op: Op::Write, ..trimmed };
        }
        let (pattern, sizes) = (self.pattern, &self.pattern.sizes[direction]);
        let len = block_size(sizes, random).min(size);
        let jumps = (pattern.run_length == 1 || self.count.is_multiple_of(pattern.run_length))
            && match pattern.random_percent[direction] {
                0 => false,
                percent => percent == 100 || random.u32(..100) < percent,
            };
        let offset = match u64::try_from(self.positions[direction]) {
            _ if jumps => {
                let unit = pattern.alignment[direction].unwrap_or_else(|| sizes.bounds().0);
                random.u64(..=(size - len) / unit) * unit
            }
            Ok(position) if position + len <= size => position,
            Ok(_) => 0,
            Err(_) => (size / len - 1) * len,
        };
        self.count += 1;
        self.positions[direction] = (offset + len) as i64 + pattern.gap;
        let access = Access { op: [Op::Read, Op::Write, Op::Trim][direction], offset, len };
        self.trimmed = (pattern.mix == Mix::TrimWrite).then_some(access);
        access
    }
}

fn block_size(sizes: &BlockSizes, random: &mut Rng) -> u64 {
    match sizes {
        BlockSizes::Range(least, most) if least == most => *least,
        BlockSizes::Range(least, most) => least * random.u64(1..=most / least),
        BlockSizes::Split(sizes) => {
            let mut left = random.f64() * sizes.iter().map(|(_, weight)| weight).sum::<f64>();
            let chosen = sizes.iter().find(|(_, weight)| {
                left -= weight;
                left < 0.0
            });
            chosen.unwrap_or(&sizes[0]).0
        }
    }
}

struct Playback<'a> {
    replay: &'a Replay,
    player: Player<'a>,
    /// When this pass through the trace began.
    start: u64,
    passes_left: u64,
    waiting: Option<(u64, Entry)>,
}

impl Playback<'_> {
    /// The next entry, and when it is due.
    fn peek(&mut self, now: u64) -> Result<Option<(u64, Entry)>, InputError> {
        if self.waiting.is_none() {
            let mut entry = self.player.next_entry()?;
            if entry.is_none() && self.passes_left > 1 {
                (self.player, self.start) = (Player::new(self.replay), now);
                self.passes_left -= 1;
                entry = self.player.next_entry()?;
            }
            let delay = |entry: &Entry| self.replay.speed.map_or(0, |speed| nanos(entry.time.div_f64(speed)));
            self.waiting = entry.map(|entry| (self.start.saturating_add(delay(&entry)), entry));
        }
        Ok(self.waiting)
    }
}
