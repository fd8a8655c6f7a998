//! A real file behind the engine that `serve` uses.

use iofair_classic::Classic;
use iofair_disk::Image;
use iofair_engine::{Completion, Group, Layout, LocalDisk, Volume};
use iofair_sched::{GroupSettings, Instant, Op, Schedule};

use crate::Error;
use crate::load::Disk;

pub struct EngineDisk {
    disk: LocalDisk,
    completions: Vec<Completion>,
}

impl EngineDisk {
    /// Each member is a volume that covers the whole file, in the group of that name. Reads go round
    /// `round_bytes` of memory.
    pub fn new<'a>(
        image: &Image,
        scheduler: Box<dyn Schedule>,
        (groups, members): (Vec<Group>, impl Iterator<Item = &'a str>),
        round_bytes: u64,
    ) -> Result<Self, Error> {
        let volume = |(index, group): (usize, &str)| {
            Volume::new(format!("scratch {index}"), group.to_owned(), image.clone())
        };
        let layout =
            Layout { groups, volumes: members.enumerate().map(volume).collect(), ..Layout::default() };
        Ok(Self { disk: LocalDisk::new(scheduler, layout, round_bytes as usize)?, completions: Vec::new() })
    }

    /// For one job, with no scheduler.
    pub fn plain(image: &Image, round_bytes: u64) -> Result<Self, Error> {
        let groups = vec![Group::new("job", GroupSettings::default())];
        Self::new(image, Classic::None.build(usize::MAX, &[]), (groups, ["job"].into_iter()), round_bytes)
    }

    pub fn use_blocking_calls(&mut self) {
        self.disk.use_blocking_calls();
    }
}

impl Disk for EngineDisk {
    fn now(&self) -> Instant {
        self.disk.now()
    }

    fn submit(&mut self, job: usize, op: Op, offset: u64, len: u64, tag: u64) -> Result<(), Error> {
        Ok(self.disk.submit(job, op, offset, len, tag)?)
    }

    fn wait(&mut self, until: Instant, done: &mut Vec<u64>) -> Result<(), Error> {
        self.disk.wait(Some(until), &mut self.completions);
        for Completion { tag, result } in self.completions.drain(..) {
            result.map_err(Error::request_failed)?;
            done.push(tag);
        }
        Ok(())
    }
}
