//! A disk in memory that reorders whatever it may, fails on demand, and loses power.

use std::fs::File;
use std::sync::Arc;

use rand::Rng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use rustix::io::Errno;

use crate::driver::{FileOp, Outcome, Token};
use crate::memory::Span;
use crate::path::FileDriver;
use crate::request::Extent;

pub const SECTOR: usize = 512;

/// What a sector has held since it was last made durable, each with when its write was reported.
type Versions = Vec<(u64, [u8; SECTOR])>;

#[derive(Clone)]
struct Command {
    token: Token,
    op: FileOp,
    memory: Vec<Span>,
    started: u64,
    /// It has had its effect, and has yet to be reported.
    outcome: Option<Outcome>,
}

pub struct Disk {
    sectors: Vec<Versions>,
    commands: Vec<Command>,
    clock: u64,
    /// Writes that touch this sector fail, after some of their other sectors.
    pub bad_sector: Option<usize>,
    pub ignores_flushes: bool,
    pub flushes: usize,
    pub read_bytes: usize,
    pub written_bytes: usize,
}

impl FileDriver for Disk {
    fn start_file(&mut self, token: Token, _: &Arc<File>, op: FileOp, memory: &[Span]) {
        self.clock += 1;
        self.commands.push(Command { token, op, memory: memory.into(), started: self.clock, outcome: None });
    }
}

impl Disk {
    pub fn new(bytes: usize) -> Self {
        Self {
            sectors: vec![vec![(0, [0; SECTOR])]; bytes / SECTOR],
            commands: Vec::new(),
            clock: 0,
            bad_sector: None,
            ignores_flushes: false,
            flushes: 0,
            read_bytes: 0,
            written_bytes: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.commands.is_empty()
    }

    /// Carries out one command, or reports one that it has carried out.
    pub fn step(&mut self, random: &mut ChaCha8Rng) -> Option<(Token, Outcome)> {
        let index = random.random_range(0..self.commands.len());
        let Command { token, op, memory, started, outcome } = self.commands[index].clone();
        self.clock += 1;
        if outcome.is_none() {
            self.commands[index].outcome = Some(self.carry_out(op, &memory, started));
            return None;
        }
        self.commands.swap_remove(index);
        let versions = self.sectors.iter_mut().flatten();
        versions
            .filter(|(reported, _)| *reported == !started)
            .for_each(|(reported, _)| *reported = self.clock);
        outcome.map(|outcome| (token, outcome))
    }

    /// The process dies: each command under way has its effect or not, and none is reported.
    pub fn orphan(&mut self, random: &mut ChaCha8Rng) {
        for Command { op, memory, started, outcome, .. } in std::mem::take(&mut self.commands) {
            if outcome.is_none() && random.random() {
                let _ = self.carry_out(op, &memory, started);
            }
        }
    }

    /// Each sector is left with any value that it has held since it was last flushed.
    pub fn cut_power(&mut self, random: &mut ChaCha8Rng) {
        for versions in &mut self.sectors {
            *versions = vec![*versions.choose(random).unwrap()];
        }
    }

    pub fn contents(&self) -> Vec<u8> {
        self.sectors.iter().flat_map(|versions| versions.last().unwrap().1).collect()
    }

    /// At any alignment. `reported` orders it against flushes.
    pub fn store(&mut self, mut data: &[u8], mut offset: usize, reported: u64) {
        while !data.is_empty() {
            let (versions, skip) = (&mut self.sectors[offset / SECTOR], offset % SECTOR);
            let (mut sector, len) = (versions.last().unwrap().1, data.len().min(SECTOR - skip));
            sector[skip..skip + len].copy_from_slice(&data[..len]);
            versions.push((reported, sector));
            (data, offset) = (&data[len..], offset + len);
        }
    }

    fn carry_out(&mut self, op: FileOp, memory: &[Span], started: u64) -> Outcome {
        // Until it is reported, a write is later than every flush.
        let unreported = !started;
        match op {
            FileOp::Read { offset } | FileOp::Write { offset } => {
                let mut position = offset as usize;
                for span in memory {
                    assert_eq!((position | span.address() | span.len()) % SECTOR, 0, "O_DIRECT");
                    for skip in (0..span.len()).step_by(SECTOR) {
                        if matches!(op, FileOp::Read { .. }) {
                            span.write(skip, &self.sectors[position / SECTOR].last().unwrap().1);
                            self.read_bytes += SECTOR;
                        } else if self.bad_sector == Some(position / SECTOR) {
                            return Err(Errno::IO);
                        } else {
                            self.store(&span.load::<[u8; SECTOR]>(skip), position, unreported);
                            self.written_bytes += SECTOR;
                        }
                        position += SECTOR;
                    }
                }
                Ok(position - offset as usize)
            }
            FileOp::Fail(errno) => Err(errno),
            FileOp::Sync => {
                self.flushes += 1;
                for versions in self.sectors.iter_mut().filter(|_| !self.ignores_flushes) {
                    versions
                        .drain(..versions.iter().rposition(|&(reported, _)| reported < started).unwrap_or(0));
                }
                Ok(0)
            }
            FileOp::Fallocate { offset, len, .. } | FileOp::Discard { offset, len } => {
                self.store(&vec![0; len as usize], offset as usize, unreported);
                Ok(0)
            }
            FileOp::Extents { offset, len } => {
                let (mut position, end) = (offset as usize, offset as usize + len as usize);
                let extent = || {
                    let start = Some(position).filter(|&start| start < end)?;
                    position = (start + 1).next_multiple_of(SECTOR).min(end);
                    let hole = self.sectors[start / SECTOR].last().unwrap().1 == [0; SECTOR];
                    Some(Extent::new((position - start) as u32, hole))
                };
                Ok(Extent::store_all(&memory[0], std::iter::from_fn(extent)))
            }
        }
    }
}
