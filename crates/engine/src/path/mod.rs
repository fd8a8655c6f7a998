//! The data path of one disk: requests go in, pass the scheduler and the disk, and come out finished.
//!
//! A request becomes a `job`. A job takes one or more steps through the scheduler (a FUA write is a
//! write, then a flush), which cuts and joins steps into the `command`s that the disk sees. On a
//! write-back volume, a job meets the cache first (`caching`).

mod bounce;
mod caching;
mod command;
mod files;
mod groups;
mod job;
mod memory;
mod overlap;
mod report;
mod request;
#[cfg(test)]
mod tests;
mod transfer;
mod volume;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use iofair_sched::{self as sched, Dispatch, Instant, Op, Part, Schedule};
use rustix::io::Errno;
use slab::Slab;

pub(crate) use self::caching::CachePlans;
use self::caching::Caching;
use self::command::Commands;
use self::groups::Groups;
use self::job::Job;
pub(crate) use self::memory::{Memory, Span};
pub use self::request::Failure;
pub(crate) use self::request::{Finished, Front, Kind, Request};
use self::volume::VolumeState;
use crate::cache::Client;
use crate::driver::{Driver, FileOp, Outcome, Token};
use crate::memory::{PAGE, Pool, Region};
use crate::trace::Tracer;
use crate::{Error, Layout};

/// The length of a [`Memory::Pattern`].
pub(crate) const PATTERN_BYTES: usize = Dispatch::MAX_BYTES as usize + PAGE;

/// The part of the driver that the data path uses. Tests put a disk that loses power in its place.
pub(crate) trait FileDriver {
    /// # Safety
    /// The descriptor and the memory that `op` names are lent until the end of `token` is reported.
    unsafe fn start_file(&mut self, token: Token, file: RawFd, op: FileOp);
}

impl FileDriver for Driver {
    unsafe fn start_file(&mut self, token: Token, file: RawFd, op: FileOp) {
        // SAFETY: the caller lends them for as long as the driver needs.
        unsafe { Driver::start_file(self, token, file, op) };
    }
}

/// Front ends bound the number of jobs.
pub(crate) struct DataPath {
    scheduler: Box<dyn Schedule>,
    groups: Groups,
    volumes: Slab<VolumeState>,
    volume_keys: BTreeMap<String, usize>,
    jobs: Slab<Job>,
    commands: Commands,
    /// Volumes whose first query has yet to start.
    querying: Vec<usize>,
    /// By front end.
    finished: [VecDeque<Finished>; Front::ALL.len()],
    zeroes: Region,
    caching: Caching,
    pub tracer: Option<Tracer>,
}

impl DataPath {
    pub(crate) fn new(scheduler: Box<dyn Schedule>) -> io::Result<Self> {
        Ok(Self {
            scheduler,
            groups: Groups::default(),
            volumes: Slab::new(),
            volume_keys: BTreeMap::new(),
            jobs: Slab::new(),
            commands: Commands::new()?,
            querying: Vec::new(),
            finished: Default::default(),
            zeroes: Region::new(PATTERN_BYTES)?,
            caching: Caching::default(),
            tracer: None,
        })
    }

    /// Adds and updates volumes and groups. Volumes that are not in the layout must be removed first.
    pub(crate) fn configure(&mut self, now: Instant, layout: &Layout) -> Result<(), Error> {
        let declared = groups::by_name(&layout.groups);
        for volume in &layout.volumes {
            let group = self.groups.ensure(now, &volume.group, &declared, &mut *self.scheduler)?;
            let Some(&key) = self.volume_keys.get(&volume.name) else {
                let file = self.commands.files.add_volume(&volume.image.file);
                let state = VolumeState::new(volume, file.map_err(Error::system("examine an image"))?, group);
                self.volume_keys.insert(volume.name.clone(), self.volumes.insert(state));
                continue;
            };
            let state = &mut self.volumes[key];
            state.update(volume);
            let old_group = std::mem::replace(&mut state.group, group);
            if old_group != group {
                for mut queued in self.withdraw(now, old_group, |job| job.request.volume == key) {
                    queued.group = group;
                    self.enqueue(now, queued);
                }
            }
        }
        self.groups.update(now, &declared, &mut *self.scheduler)
    }

    /// Removes a volume that has no jobs and no cache. Returns false if it is known to have lost writes.
    pub(crate) fn remove_volume(&mut self, key: usize) -> bool {
        let volume = self.volumes.remove(key);
        self.volume_keys.remove(&volume.place.volume);
        self.commands.files.remove_volume(volume.file);
        !volume.lost_writes
    }

    /// Lets what is queued finish at the disk's speed, for the way out.
    pub(crate) fn lift_limits(&mut self, now: Instant) {
        self.groups.reset_settings(now, &mut *self.scheduler);
        self.configure_caches(now, CachePlans::new());
    }

    /// Says whether another thread of ours may be changing the images.
    pub(crate) fn excuse_changes(&mut self, is_on: bool) {
        self.commands.files.excuse(is_on);
    }

    pub(crate) fn volume_keys(&self) -> &BTreeMap<String, usize> {
        &self.volume_keys
    }

    /// How far past a page boundary the memory of a transfer at this offset must start.
    pub(crate) fn skew(&self, volume: usize, offset: u64) -> usize {
        (offset & (self.volumes[volume].alignment() - 1)) as usize
    }

    /// # Safety
    /// The request's memory belongs to the data path until it reports the request as finished.
    pub(crate) unsafe fn submit(&mut self, now: Instant, mut request: Request) {
        if matches!(request.kind, Kind::Zero { .. }) {
            request.memory = Memory::Pattern(self.zeroes.at(0));
        }
        let key = self.jobs.insert(Job::new(request));
        let Some(cache) = &mut self.volumes[request.volume].cache else { return self.start(now, key) };
        // SAFETY: the job has the memory on loan, and finishes only when the cache has let go of it.
        unsafe { cache.submit(now, Client { job: key, request }, &mut self.caching.actions) };
        self.carry_out(now, request.volume);
        self.settle_caches(now);
    }

    /// Fails the chosen owners' requests on a volume, as soon as the disk has finished what it holds of them.
    /// Until then, later changes to the same bytes wait, so that these never land on newer data.
    pub(crate) fn cancel(
        &mut self,
        now: Instant,
        front: Front,
        volume: usize,
        chosen: impl Fn(usize) -> bool,
    ) {
        if let Some(cache) = &mut self.volumes[volume].cache {
            let is_chosen = |Client { request, .. }: &Client| request.front == front && chosen(request.owner);
            cache.cancel(is_chosen, &mut self.caching.actions);
            self.carry_out(now, volume);
        }
        self.cancel_jobs(now, front, volume, chosen);
    }

    fn cancel_jobs(&mut self, now: Instant, front: Front, volume: usize, chosen: impl Fn(usize) -> bool) {
        let is_chosen = |Job { request, .. }: &Job| {
            request.front == front && request.volume == volume && chosen(request.owner)
        };
        self.commands.guard(|key| is_chosen(&self.jobs[key]));
        for (_, job) in self.jobs.iter_mut().filter(|(_, job)| is_chosen(job)) {
            job.failure.get_or_insert(Failure::Cancelled);
        }
        for queued in self.withdraw(now, self.volumes[volume].group, is_chosen) {
            self.jobs[queued.tag as usize].queued = None;
            self.advance(now, queued.tag as usize);
        }
    }

    /// Starts whatever may go to the disk now.
    pub(crate) fn dispatch(&mut self, now: Instant, driver: &mut impl FileDriver) {
        self.commands.files.renew(now, false);
        self.ring_cache_timers(now);
        self.settle_caches(now);
        while !self.commands.is_full()
            && let Some(dispatch) = self.scheduler.poll(now)
        {
            for part in dispatch.parts {
                self.jobs[part.tag as usize].on_dispatch(now, part.len);
            }
            let first = &self.jobs[dispatch.parts[0].tag as usize];
            let (key, clearing) = (first.request.volume, first.step.and_then(|step| step.clearing));
            let volume = &self.volumes[key];
            let stretch = |part: &Part| {
                self.jobs[part.tag as usize].stretch(
                    part.offset - volume.position(),
                    part.len,
                    volume.alignment(),
                )
            };
            // SAFETY: a job has its memory on loan, and finishes only after its commands.
            unsafe { self.commands.start(now, &dispatch, (key, volume), clearing, stretch, driver) };
        }
        while let Some(volume) = self.querying.pop() {
            self.start_query(volume, driver);
        }
    }

    /// When to dispatch again, if nothing else happens first.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let scheduler = self.scheduler.next_deadline().filter(|_| !self.commands.is_full());
        [scheduler, self.caching.next_deadline(), self.commands.files.next_renewal()]
            .into_iter()
            .flatten()
            .min()
    }

    pub(crate) fn on_command(
        &mut self,
        now: Instant,
        slot: usize,
        outcome: Outcome,
        driver: &mut impl FileDriver,
    ) {
        let Some(result) = self.commands.advance(slot, outcome, driver) else { return };
        while let Some(sharer) = self.commands.pop_sharer(slot) {
            self.end_command(now, sharer, result, driver);
        }
        self.end_command(now, slot, result, driver);
        self.settle_caches(now);
    }

    fn end_command(
        &mut self,
        now: Instant,
        slot: usize,
        result: Result<(), Errno>,
        driver: &mut impl FileDriver,
    ) {
        let command = self.commands.get(slot);
        let volume = &mut self.volumes[command.volume];
        let turned_down =
            result.err().zip(command.clearing).is_some_and(|(errno, way)| volume.rules_out(way, errno));
        let failure = match result {
            Ok(()) => {
                self.scheduler.complete(now, command.ticket);
                (command.op == Op::Flush && volume.lost_writes).then_some(Failure::Io)
            }
            Err(errno) => {
                self.scheduler.abandon(now, command.ticket);
                (!turned_down).then(|| volume.note_error(command.op, command.range.start, errno))
            }
        };
        for index in 0..command.jobs.len() {
            let key = self.commands.get(slot).jobs[index];
            let job = &mut self.jobs[key];
            job.on_complete(now);
            job.turned_down |= turned_down;
            job.failure = job.failure.or(failure);
            self.advance(now, key);
        }
        self.commands.release(slot, driver);
    }

    pub(crate) fn on_extents(&mut self, now: Instant, key: usize, outcome: Outcome) {
        let job = &mut self.jobs[key];
        let volume = job.request.volume;
        job.failure = outcome.err().map(Failure::from);
        self.finish_on_disk(now, key, outcome.unwrap_or(0));
        if self.volumes[volume].end_query() {
            self.querying.push(volume);
        }
    }

    pub(crate) fn pop_finished(&mut self, front: Front) -> Option<Finished> {
        self.finished[front as usize].pop_front()
    }

    pub(crate) fn has_finished(&self) -> bool {
        self.finished.iter().any(|queue| !queue.is_empty())
    }

    pub(crate) fn bounce_pool(&mut self) -> &mut Pool {
        self.commands.bounce_pool()
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Sends a job on its way to the disk.
    fn start(&mut self, now: Instant, key: usize) {
        let request = &self.jobs[key].request;
        if request.kind.op().is_some() {
            return self.advance(now, key);
        }
        let queries = &mut self.volumes[request.volume].queries;
        queries.push_back(key);
        if queries.len() == 1 {
            self.querying.push(request.volume);
        }
    }

    fn finish_on_disk(&mut self, now: Instant, key: usize, mut extents: usize) {
        let request = &self.jobs[key].request;
        if let Some(cache) =
            self.volumes[request.volume].cache.as_mut().filter(|_| request.front != Front::Cache)
        {
            extents = cache.on_passed(Client { job: key, request: *request }, extents);
            self.caching.stir(request.volume);
        }
        self.finish(now, key, extents);
    }

    fn finish(&mut self, now: Instant, key: usize, extents: usize) {
        self.record(now, key);
        let Job { request, failure, .. } = self.jobs.remove(key);
        let result = failure.map_or(Ok(extents), Err);
        match request.front {
            Front::Cache => self.caching.transferred.push((request, result.map(drop))),
            front => self.finished[front as usize].push_back(Finished { owner: request.owner, result }),
        }
    }

    /// If the job's step has ended, queues its next one or finishes it.
    fn advance(&mut self, now: Instant, key: usize) {
        let job = &mut self.jobs[key];
        let Some(op) = job.request.kind.op().filter(|_| job.is_between_steps()) else { return };
        let volume = &self.volumes[job.request.volume];
        let continues = job.step.is_some() || job.request.earlier_bytes > 0;
        let Some(step) = job.next_step(op, volume) else {
            return self.finish_on_disk(now, key, 0);
        };
        let mut request =
            sched::Request::new(key as u64, volume.group, step.op, volume.position() + step.offset, step.len);
        let mergeable = matches!(step.op, Op::Read | Op::Write) && volume.is_aligned(step.offset, step.len);
        request.merge_key = mergeable.then_some(job.request.volume as u32);
        request.continues = continues;
        self.enqueue(now, request);
    }

    fn enqueue(&mut self, now: Instant, request: sched::Request) {
        if self.scheduler.enqueue(now, request).is_err() {
            let job = &mut self.jobs[request.tag as usize];
            (job.queued, job.failure) = (None, Some(Failure::Io));
            self.advance(now, request.tag as usize);
        }
    }

    fn withdraw(
        &mut self,
        now: Instant,
        group: sched::GroupId,
        chosen: impl Fn(&Job) -> bool,
    ) -> Vec<sched::Request> {
        let mut withdrawn = Vec::new();
        self.scheduler.withdraw(now, group, &mut |request| {
            let take = chosen(&self.jobs[request.tag as usize]);
            withdrawn.extend(take.then_some(*request));
            take
        });
        withdrawn
    }

    fn start_query(&mut self, volume: usize, driver: &mut impl FileDriver) {
        let volume = &mut self.volumes[volume];
        let key = volume.queries[0];
        let job = &self.jobs[key];
        let Request { kind: Kind::Extents { capacity }, offset, len, memory: Memory::At(into), .. } =
            job.request
        else {
            unreachable!("only queries are queued as such")
        };
        let (into, len) = (into.cast(), u32::try_from(len).unwrap_or(u32::MAX));
        let op = FileOp::Extents { into, capacity, offset: volume.image.offset + offset, len };
        // SAFETY: the job has the memory on loan, and the volume keeps the file, until the query ends.
        unsafe { driver.start_file(Token::Extents(key), volume.begin_query().as_raw_fd(), op) };
    }
}
