//! A disk in memory that reorders whatever it may, fails on demand, and loses power.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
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
/// Files that can grow lie this far apart, after the first one.
pub const FILE_SPACING: usize = 1 << 30;

/// What a sector has held since it was last made durable, each with when its write was reported.
type Versions = Vec<(u64, [u8; SECTOR])>;

#[derive(Clone)]
struct Command {
    token: Token,
    op: FileOp,
    /// Where its file starts.
    origin: usize,
    memory: Vec<Span>,
    started: u64,
    /// It has had its effect, and has yet to be reported.
    outcome: Option<Outcome>,
}

pub struct Disk {
    /// Those that are missing hold zeroes.
    sectors: BTreeMap<usize, Versions>,
    /// Those with more than one version.
    unsettled: BTreeSet<usize>,
    first_file_bytes: usize,
    /// Only their lengths are kept up to date.
    growing_files: Vec<Arc<File>>,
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
    fn start_file(&mut self, token: Token, file: &Arc<File>, op: FileOp, memory: &[Span]) {
        let origin = self
            .growing_files
            .iter()
            .position(|it| Arc::ptr_eq(it, file))
            .map_or(0, |it| (it + 1) * FILE_SPACING);
        self.clock += 1;
        self.commands.push(Command {
            token,
            op,
            origin,
            memory: memory.into(),
            started: self.clock,
            outcome: None,
        });
    }
}

impl Disk {
    pub fn new(bytes: usize) -> Self {
        Self {
            sectors: BTreeMap::new(),
            unsettled: BTreeSet::new(),
            first_file_bytes: bytes,
            growing_files: Vec::new(),
            commands: Vec::new(),
            clock: 0,
            bad_sector: None,
            ignores_flushes: false,
            flushes: 0,
            read_bytes: 0,
            written_bytes: 0,
        }
    }

    pub fn load(&mut self, file: &Arc<File>) {
        self.growing_files.push(Arc::clone(file));
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        self.store(&bytes, self.growing_files.len() * FILE_SPACING, 0);
        self.flush(1);
    }

    /// Gives the loaded files what the disk holds.
    pub fn save(&self) {
        for (file, origin) in self.growing_files.iter().zip((FILE_SPACING..).step_by(FILE_SPACING)) {
            let length = file.metadata().unwrap().len() as usize;
            file.write_all_at(&self.bytes(origin..origin + length), 0).unwrap();
        }
    }

    pub fn is_idle(&self) -> bool {
        self.commands.is_empty()
    }

    /// Carries out one command, or reports one that it has carried out.
    pub fn step(&mut self, random: &mut ChaCha8Rng) -> Option<(Token, Outcome)> {
        let index = random.random_range(0..self.commands.len());
        let command @ Command { token, started, outcome, .. } = self.commands[index].clone();
        self.clock += 1;
        if outcome.is_none() {
            self.commands[index].outcome = Some(self.carry_out(&command));
            return None;
        }
        self.commands.swap_remove(index);
        for sector in &self.unsettled {
            let versions = self.sectors.get_mut(sector).unwrap().iter_mut();
            versions
                .filter(|(reported, _)| *reported == !started)
                .for_each(|(reported, _)| *reported = self.clock);
        }
        outcome.map(|outcome| (token, outcome))
    }

    /// The process dies: each command under way has its effect or not, and none is reported.
    pub fn orphan(&mut self, random: &mut ChaCha8Rng) {
        for command in std::mem::take(&mut self.commands) {
            if command.outcome.is_none() && random.random() {
                let _ = self.carry_out(&command);
            }
        }
    }

    /// Each sector is left with any value that it has held since it was last flushed.
    pub fn cut_power(&mut self, random: &mut ChaCha8Rng) {
        for versions in self.sectors.values_mut() {
            *versions = vec![*versions.choose(random).unwrap()];
        }
    }

    pub fn contents(&self) -> Vec<u8> {
        self.bytes(0..self.first_file_bytes)
    }

    /// It starts a sector.
    fn bytes(&self, range: std::ops::Range<usize>) -> Vec<u8> {
        let mut bytes =
            range.clone().step_by(SECTOR).map(|at| self.sector(at)).collect::<Vec<_>>().into_flattened();
        bytes.truncate(range.len());
        bytes
    }

    fn sector(&self, offset: usize) -> [u8; SECTOR] {
        self.sectors.get(&(offset / SECTOR)).map_or([0; SECTOR], |versions| versions.last().unwrap().1)
    }

    /// Of the writes that were reported before this time.
    fn flush(&mut self, started: u64) {
        self.unsettled.retain(|sector| {
            let versions = self.sectors.get_mut(sector).unwrap();
            versions.drain(..versions.iter().rposition(|&(reported, _)| reported < started).unwrap_or(0));
            versions.len() > 1
        });
    }

    /// At any alignment. `reported` orders it against flushes.
    pub fn store(&mut self, mut data: &[u8], mut offset: usize, reported: u64) {
        while !data.is_empty() {
            self.unsettled.insert(offset / SECTOR);
            let versions = self.sectors.entry(offset / SECTOR).or_insert_with(|| vec![(0, [0; SECTOR])]);
            let skip = offset % SECTOR;
            let (mut sector, len) = (versions.last().unwrap().1, data.len().min(SECTOR - skip));
            sector[skip..skip + len].copy_from_slice(&data[..len]);
            versions.push((reported, sector));
            (data, offset) = (&data[len..], offset + len);
        }
    }

    fn carry_out(&mut self, command: &Command) -> Outcome {
        let Command { op, origin, ref memory, started, .. } = *command;
        let file = (origin > 0).then(|| Arc::clone(&self.growing_files[origin / FILE_SPACING - 1]));
        let length = file.as_ref().map_or(u64::MAX, |file| file.metadata().unwrap().len());
        let extend =
            |end: u64| file.iter().filter(|_| end > length).for_each(|file| file.set_len(end).unwrap());
        // Until it is reported, a write is later than every flush.
        let unreported = !started;
        match op {
            FileOp::Read { offset } | FileOp::Write { offset } => {
                let mut position = origin + offset as usize;
                for span in memory {
                    assert_eq!((position | span.address() | span.len()) % SECTOR, 0, "O_DIRECT");
                    for skip in (0..span.len()).step_by(SECTOR) {
                        if matches!(op, FileOp::Read { .. }) {
                            // Nothing says what a read leaves in the memory past a file's end.
                            let left = length.saturating_sub((position - origin) as u64).min(SECTOR as u64);
                            span.write(skip, &[0xee; SECTOR]);
                            span.write(skip, &self.sector(position)[..left as usize]);
                            self.read_bytes += SECTOR;
                        } else if self.bad_sector == Some(position / SECTOR) {
                            return Err(Errno::IO);
                        } else {
                            self.store(&span.load::<[u8; SECTOR]>(skip), position, unreported);
                            self.written_bytes += SECTOR;
                            extend((position - origin + SECTOR) as u64);
                        }
                        position += SECTOR;
                    }
                }
                let end = (position - origin) as u64;
                Ok(if matches!(op, FileOp::Read { .. }) { end.min(length) } else { end }
                    .saturating_sub(offset) as usize)
            }
            FileOp::Fail(errno) => Err(errno),
            FileOp::Sync => {
                self.flushes += 1;
                if !self.ignores_flushes {
                    self.flush(started);
                }
                Ok(0)
            }
            FileOp::Fallocate { offset, len, .. } | FileOp::Discard { offset, len } => {
                if matches!(op, FileOp::Fallocate { mode: rustix::fs::FallocateFlags::ZERO_RANGE, .. }) {
                    extend(offset + len);
                }
                self.store(&vec![0; len as usize], origin + offset as usize, unreported);
                Ok(0)
            }
            FileOp::Extents { offset, len } => {
                let (mut position, end) = (offset as usize, offset as usize + len as usize);
                let extent = || {
                    let start = Some(position).filter(|&start| start < end)?;
                    position = (start + 1).next_multiple_of(SECTOR).min(end);
                    let hole = self.sector(origin + start) == [0; SECTOR];
                    Some(Extent::new((position - start) as u32, hole))
                };
                Ok(Extent::store_all(&memory[0], std::iter::from_fn(extent)))
            }
        }
    }
}
