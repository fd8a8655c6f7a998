//! Two volumes in one image, on the real data path and scheduler, in virtual time.

use std::fs::{self, File};
use std::ops::Range;
use std::time::Duration;

use iofair_disk::{Format, Image};
use iofair_sched::{Fair, GroupSettings, Instant};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use slab::Slab;
use tempfile::TempDir;

use super::chains::TestChain;
use super::disk::{Disk, SECTOR};
use super::ledger::{Ledger, Owed};
use crate::cache::{Cache, Folder, Leftover, allowances, divide_cache};
use crate::driver::Token;
use crate::mailbox::Bell;
use crate::memory::{Lease, PAGE, Region, Span};
use crate::path::{DataPath, Held};
use crate::request::{Extent, Front, Kind, Request};
use crate::{Failure, Group, Layout, Origin, Volume};

/// The key of the first volume's snapshot.
pub const SNAPSHOT: usize = 2;

struct Sent {
    kind: Kind,
    fua: bool,
    /// On the disk.
    range: Range<usize>,
    time: u64,
    change: Option<usize>,
    memory: Span,
}

pub struct Rig {
    pub random: ChaCha8Rng,
    pub now: Instant,
    pub disk: Disk,
    pub ledger: Ledger,
    pub path: DataPath,
    pub layout: Layout,
    pub failures: Vec<(Kind, Failure)>,
    pub volume_bytes: usize,
    /// The first volume's, if that is qcow2.
    pub chain: Option<TestChain>,
    /// What the snapshot must hold.
    snapshot: Vec<u8>,
    cache_bytes: u64,
    sent: Slab<Sent>,
    cache_folder: Folder,
    folder: TempDir,
}

impl Rig {
    pub fn new(seed: u64, volume_bytes: usize, cache_bytes: u64, writeback: bool) -> Self {
        Self::in_format(Format::Raw, seed, volume_bytes, cache_bytes, writeback)
    }

    pub fn in_format(
        format: Format,
        seed: u64,
        volume_bytes: usize,
        cache_bytes: u64,
        writeback: bool,
    ) -> Self {
        // In memory if it can be, since thousands of runs make thousands of files.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let file = tempfile::tempfile_in(&folder).unwrap();
        let image = Image::scratch(file, 0, 2 * volume_bytes as u64).unwrap();
        let groups = ["a", "b"].map(|name| Group::new(name, GroupSettings::default()));
        let volumes = [("a", 0), ("b", volume_bytes as u64)].map(|(name, offset)| {
            let (size, direct_alignment) = (volume_bytes as u64, Some(SECTOR as u32));
            Volume::new(name, name, Image { offset, size, direct_alignment, ..image.clone() })
        });
        let mut rig = Self {
            random: ChaCha8Rng::seed_from_u64(seed),
            now: Instant::default(),
            disk: Disk::new(2 * volume_bytes),
            ledger: Ledger::new(2 * volume_bytes),
            path: DataPath::new(Box::new(Fair::new()), Bell::new().unwrap()).unwrap(),
            layout: Layout { groups: groups.into(), volumes: volumes.into(), ..Layout::default() },
            chain: None,
            snapshot: Vec::new(),
            cache_bytes,
            failures: Vec::new(),
            volume_bytes,
            sent: Slab::new(),
            cache_folder: Folder::new(folder.path().into(), |_| Vec::new()),
            folder,
        };
        if format == Format::Qcow2 {
            let chain = rig.chain.insert(TestChain::new(seed, rig.folder.path(), &mut rig.ledger));
            chain.image.layers().for_each(|layer| rig.disk.load(&layer.file));
            rig.layout.volumes[0].image = chain.image.clone();
        }
        rig.reload([writeback; 2]);
        rig
    }

    pub fn reload(&mut self, writeback: [bool; 2]) {
        let mut parts =
            divide_cache(self.cache_bytes, &["a", "b"][..writeback.iter().filter(|it| **it).count()])
                .unwrap();
        for (volume, is_cached) in self.layout.volumes.iter_mut().zip(writeback) {
            volume.cache_bytes = parts.pop_if(|_| is_cached);
        }
        let plans = allowances(&self.layout).into_iter().map(|(name, allowance)| {
            let volume = self.layout.volumes.iter().find(|volume| volume.name == name).unwrap();
            (name, (Some(allowance), Some(self.cache_folder.create(volume).unwrap())))
        });
        let plans = plans.collect();
        self.path.configure(self.now, &self.layout).unwrap();
        self.path.configure_caches(self.now, plans);
    }

    /// Of the first volume, by copies. Returns what it holds.
    pub fn take_snapshot(&mut self) -> Result<Vec<u8>, String> {
        let (done, held) = std::sync::mpsc::sync_channel(1);
        self.path.hold(0, Held::Changes, done);
        while held.try_recv().is_err() {
            self.step(None)?;
        }
        self.disk.save();
        self.snapshot = self.contents(true)?[..self.volume_bytes].into();
        let copies =
            Image::scratch(tempfile::tempfile_in(&self.folder).unwrap(), 0, self.volume_bytes as u64)
                .unwrap();
        rustix::fs::fcntl_setfl(&copies.file, rustix::fs::OFlags::empty()).unwrap();
        self.disk.load(&copies.file);
        let copies = Some(Image { direct_alignment: Some(SECTOR as u32), ..copies });
        let image = Image { read_only: true, ..self.layout.volumes[0].image.clone() };
        let origin = Some(Origin { volume: "a".into(), copies });
        self.layout.volumes.push(Volume { origin, ..Volume::new("snapshot", "b", image) });
        self.reload([0, 1].map(|index| self.layout.volumes[index].cache_bytes.is_some()));
        self.path.release(self.now, 0);
        Ok(self.snapshot.clone())
    }

    pub fn under_way(&self) -> usize {
        self.sent.len()
    }

    pub fn dirty_bytes(&self, volume: usize) -> u64 {
        self.path.volume_stats(volume, 0).dirty_bytes
    }

    pub fn submit(&mut self, volume: usize, kind: Kind, range: Range<usize>, fua: bool) {
        let (skew, len) = match kind {
            Kind::Extents => (0, size_of::<Extent>() * self.random.random_range(1..40)),
            _ => (range.start % SECTOR, range.len()),
        };
        let memory = Region::anonymous(range.len() + 2 * PAGE).unwrap().part(skew, len);
        let (owner, bytes) = ((Front::Local, self.sent.vacant_key()), range.start as u64..range.end as u64);
        let request = Request::new(owner, volume, kind, bytes, Lease::Whole(memory.clone()), self.now);
        let range = volume * self.volume_bytes + range.start..volume * self.volume_bytes + range.end;
        let change = kind.changes_data().then(|| {
            let chain = self.chain.as_ref().filter(|_| (volume, kind) == (0, Kind::Trim));
            let changed = chain.map_or(range.clone(), |chain| chain.trimmed(range.clone()));
            let (number, cell) = self.ledger.send(changed, kind != Kind::Write);
            (0..len).step_by(cell.len()).for_each(|skip| memory.write(skip, &cell));
            number
        });
        self.sent.insert(Sent { kind, fua, range, time: self.ledger.tick(), change, memory });
        self.path.submit(self.now, Request { fua, ..request });
    }

    /// Hands the caches to a new data path, as `iofair restart` does. Unanswered requests count as failed.
    pub fn hand_over(&mut self) -> Result<(), String> {
        self.path.caches.suspend();
        self.path.abandon(self.now);
        while !self.path.is_idle() || self.path.has_finished() {
            self.step(None)?;
        }
        self.failures.retain(|(_, failure)| *failure != Failure::Cancelled);
        let mut allowances = allowances(&self.layout);
        let plan = |(name, parked)| (allowances.remove(&name), name, Cache::take_over(parked).unwrap());
        let plans = self.path.caches.hand_over().into_iter().map(plan);
        let plans = plans.map(|(allowance, name, cache)| (name, (allowance, Some(cache)))).collect();
        let knowledge: Vec<_> =
            (0..self.layout.volumes.len()).map(|key| self.path.volumes.knowledge(key)).collect();
        self.path = DataPath::new(Box::new(Fair::new()), Bell::new().unwrap()).unwrap();
        self.path.configure(self.now, &self.layout).unwrap();
        self.path.configure_caches(self.now, plans);
        knowledge
            .into_iter()
            .enumerate()
            .for_each(|(key, knowledge)| self.path.volumes.inherit(key, knowledge));
        Ok(())
    }

    /// Lets the disk take one step, or time pass until `latest` at most. Returns false if nothing is to come.
    pub fn step(&mut self, latest: Option<Instant>) -> Result<bool, String> {
        self.path.dispatch(self.now, &mut self.disk);
        if self.take_answers()? {
            return Ok(true);
        }
        if self.disk.is_idle() {
            let deadline = self.path.next_deadline();
            self.now = deadline.into_iter().chain(latest).min().unwrap_or(self.now).max(self.now);
            return Ok(deadline.is_some());
        }
        self.now = self.now + Duration::from_micros(self.random.random_range(10..100));
        match self.disk.step(&mut self.random) {
            Some((Token::Command(slot), outcome)) => {
                self.path.on_command(self.now, slot, outcome, &mut self.disk)
            }
            Some((Token::Extents(job), outcome)) => self.path.on_extents(self.now, job, outcome),
            _ => {}
        }
        self.take_answers().map(|_| true)
    }

    /// Runs until every request has its answer.
    pub fn finish(&mut self) {
        let deadline = self.now + Duration::from_secs(60);
        while !self.sent.is_empty() {
            assert!(self.step(None).unwrap() && self.now < deadline, "a request hangs");
        }
    }

    pub fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        while self.now < until {
            self.step(Some(until)).unwrap();
        }
    }

    /// Ends the daemon without warning, and writes out what its cache files hold, as a restart does.
    pub fn kill_and_recover(&mut self) {
        self.disk.orphan(&mut self.random);
        self.disk.save();
        let paths = fs::read_dir(&self.folder).unwrap().map(|entry| entry.unwrap().path());
        for path in paths.filter(|path| path.extension().is_some()) {
            let leftover = Leftover::read(File::open(path).unwrap()).unwrap();
            if let Some(chain) = self.chain.as_ref().filter(|_| leftover.is_of_qcow2()) {
                leftover.write_out(&chain.image, &|_, write| write()).unwrap();
                continue;
            }
            let store = |data: &[u8], position| {
                self.disk.store(data, position as usize, 0);
                Ok(())
            };
            leftover.replay(store).unwrap();
        }
    }

    /// Of both volumes. A qcow2 file must have been saved.
    pub fn contents(&self, may_leak: bool) -> Result<Vec<u8>, String> {
        let mut contents = self.disk.contents();
        if let Some(chain) = &self.chain {
            contents[..self.volume_bytes].copy_from_slice(&chain.contents(may_leak)?);
        }
        Ok(contents)
    }

    fn check(&self, position: usize, data: &[u8], owed: Owed) -> Result<(), String> {
        match position.checked_sub(SNAPSHOT * self.volume_bytes) {
            Some(offset) if self.snapshot[offset..].starts_with(data) => Ok(()),
            Some(offset) => Err(format!("the snapshot differs after byte {offset}")),
            None => self.ledger.check(position, data, owed),
        }
    }

    fn take_answers(&mut self) -> Result<bool, String> {
        let any = self.path.has_finished();
        while let Some(finished) = self.path.pop_finished(Front::Local) {
            let Sent { kind, fua, range, time, change, memory } = self.sent.remove(finished.owner);
            let owed = Owed::AnsweredBefore(time);
            match (finished.result, kind, change) {
                (Err(failure), kind, _) => self.failures.push((kind, failure)),
                (_, _, Some(number)) => self.ledger.answer(number, fua),
                (_, Kind::Flush, _) => self.ledger.flush(range.start..range.start + self.volume_bytes, time),
                (Ok(count), Kind::Extents, _) => {
                    assert!((1..=memory.len() / size_of::<Extent>()).contains(&count));
                    let mut position = range.start;
                    for extent in Extent::load_all(&memory, count) {
                        let zeroes = vec![0; if extent.is_hole() { extent.len as usize } else { 0 }];
                        self.check(position, &zeroes, owed)?;
                        position += extent.len as usize;
                    }
                    assert!(position <= range.end);
                }
                _ => {
                    let mut data = Vec::new();
                    memory.read_to_vec(&mut data);
                    self.check(range.start, &data, owed)?;
                }
            }
        }
        Ok(any)
    }
}
