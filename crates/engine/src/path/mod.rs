//! The data path of one disk: requests go in, pass the scheduler and the disk, and come out finished.
//!
//! A request becomes a `job`. A job takes one or more steps through the scheduler (a FUA write is a
//! write, then a flush), which cuts and joins steps into the `command`s that the disk sees. On a
//! write-back volume, a request meets the cache first.

mod bounce;
mod bypass;
mod command;
mod decisions;
mod files;
mod groups;
mod job;
mod overlap;
#[cfg(test)]
mod tests;
mod transfer;
mod volume;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::sync::Arc;

use iofair_sched::{self as sched, DiskStatus, Hold, Instant, Op, Part, Schedule};
use rustix::io::Errno;
use slab::Slab;

use self::bypass::Bypass;
use self::command::Commands;
use self::groups::Groups;
use self::job::Job;
pub(crate) use self::volume::Faults;
use self::volume::VolumeState;
use crate::backing::Backing;
use crate::cache::{Action, CachePlans, Caches, Edit, FileNumbers};
use crate::driver::{Driver, FileOp, Outcome, Token};
use crate::memory::{Lease, PATTERN_BYTES, Pool, Region, Span};
use crate::request::{Failure, Finished, Front, Kind, Request};
use crate::trace::Tracer;
use crate::{Error, GroupSnapshot, Layout, TraceRecord, VolumeSnapshot};

/// The part of the driver that the data path uses. Tests put a disk that loses power in its place.
pub(crate) trait FileDriver {
    fn start_file(&mut self, token: Token, file: &Arc<File>, op: FileOp, memory: &[Span]);
}

impl FileDriver for Driver {
    fn start_file(&mut self, token: Token, file: &Arc<File>, op: FileOp, memory: &[Span]) {
        Driver::start_file(self, token, file, op, memory);
    }
}

/// Front ends bound the number of jobs.
pub(crate) struct DataPath {
    pub scheduler: Bypass,
    groups: Groups,
    volumes: Slab<VolumeState>,
    volume_keys: BTreeMap<String, usize>,
    jobs: Slab<Job>,
    commands: Commands,
    /// Volumes whose first query has yet to start.
    querying: Vec<usize>,
    /// By front end.
    finished: [VecDeque<Finished>; Front::ALL.len()],
    zeroes: Span,
    pub caches: Caches,
    pub tracer: Option<Tracer>,
    keeps_decisions: bool,
    /// Nothing more goes to the disk.
    pub is_paused: bool,
}

impl DataPath {
    pub(crate) fn new(scheduler: Box<dyn Schedule>) -> io::Result<Self> {
        Ok(Self {
            scheduler: Bypass::new(scheduler),
            groups: Groups::default(),
            volumes: Slab::new(),
            volume_keys: BTreeMap::new(),
            jobs: Slab::new(),
            commands: Commands::new()?,
            querying: Vec::new(),
            finished: Default::default(),
            zeroes: Region::anonymous(PATTERN_BYTES)?,
            caches: Caches::default(),
            tracer: None,
            keeps_decisions: false,
            is_paused: false,
        })
    }

    /// Adds and updates volumes and groups. Volumes that are not in the layout must be removed first.
    pub(crate) fn configure(&mut self, now: Instant, layout: &Layout) -> Result<(), Error> {
        let declared = groups::by_name(&layout.groups);
        for volume in &layout.volumes {
            let group = self.groups.ensure(now, &volume.group, &declared, &mut self.scheduler)?;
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
        self.groups.update(now, &declared, &mut self.scheduler)?;
        for (group, id) in layout.groups.iter().filter_map(|it| Some((it, self.groups.id(&it.name)?))) {
            self.scheduler.set_watched(now, id, group.is_watched);
        }
        Ok(())
    }

    /// The cache of a volume that has no plan is drained, and then dropped.
    pub(crate) fn configure_caches(&mut self, now: Instant, mut plans: CachePlans) {
        for (key, volume) in &self.volumes {
            let (name, tracker) = (&volume.place.volume, &mut self.commands.files.all[volume.file].tracker);
            self.caches.configure(
                now,
                (key, name),
                plans.remove(name).unwrap_or_default(),
                &*volume.backing,
                tracker,
            );
        }
        self.commands.files.renew(now, true);
    }

    /// Removes a volume that has no jobs and no cache. Returns false if it is known to have lost writes.
    pub(crate) fn remove_volume(&mut self, key: usize) -> bool {
        let volume = self.volumes.remove(key);
        self.volume_keys.remove(&volume.place.volume);
        self.commands.files.remove_volume(volume.file);
        !volume.faults.lost_writes
    }

    /// Lets what is queued finish at the disk's speed, for the way out.
    pub(crate) fn lift_limits(&mut self, now: Instant) {
        self.groups.reset_settings(now, &mut self.scheduler);
        self.configure_caches(now, CachePlans::new());
    }

    /// Another thread of ours begins or ends a change to an image.
    pub(crate) fn on_other_edit(&mut self, now: Instant, file: FileNumbers, edit: Edit, has_ended: bool) {
        self.commands.files.on_other_edit(now, file, edit, has_ended);
    }

    pub(crate) fn volume_keys(&self) -> &BTreeMap<String, usize> {
        &self.volume_keys
    }

    pub(crate) fn backing(&self, volume: usize) -> &dyn Backing {
        &*self.volumes[volume].backing
    }

    pub(crate) fn faults(&mut self, volume: usize) -> &mut Faults {
        &mut self.volumes[volume].faults
    }

    /// How far past a page boundary the memory of a transfer at this offset must start.
    pub(crate) fn skew(&self, volume: usize, offset: u64) -> usize {
        (offset & (self.backing(volume).alignment() - 1)) as usize
    }

    pub(crate) fn submit(&mut self, now: Instant, mut request: Request) {
        if matches!(request.kind, Kind::Zero { .. }) {
            request.memory = Lease::Pattern(self.zeroes.clone());
        }
        match self.caches.submit(now, request) {
            Some(request) => self.start(now, Job::new(request)),
            None => self.settle_caches(now),
        }
    }

    /// Fails the chosen requests, as soon as the disk has finished what it holds of them. Until then, later
    /// changes to the same bytes wait, so that these never land on newer data.
    pub(crate) fn cancel(&mut self, now: Instant, chosen: impl Fn(&Request) -> bool) {
        self.settle_caches(now);
        self.caches.cancel(&chosen);
        self.cancel_jobs(now, &chosen);
        self.settle_caches(now);
    }

    fn cancel_jobs(&mut self, now: Instant, chosen: &dyn Fn(&Request) -> bool) {
        self.commands.guard(|key| chosen(&self.jobs[key].request));
        let mut groups = BTreeSet::new();
        for (_, job) in self.jobs.iter_mut().filter(|(_, job)| chosen(&job.request)) {
            job.failure.get_or_insert(Failure::Cancelled);
            groups.insert(self.volumes[job.request.volume].group);
        }
        for group in groups {
            for queued in self.withdraw(now, group, |job| chosen(&job.request)) {
                self.jobs[queued.tag as usize].queued = None;
                self.advance(now, queued.tag as usize);
            }
        }
    }

    /// Carries out what the caches ask for, until none has more to do.
    fn settle_caches(&mut self, now: Instant) {
        while let Some(action) = self.caches.next_action(now) {
            match action {
                Action::Finish(request, result) => self.finish(now, Job::answered(request, result), 0),
                Action::Pass(request, overlay) => self.start(now, Job::under(overlay, request)),
                Action::CancelTransfers(volume) => self
                    .cancel_jobs(now, &|request| (request.front, request.volume) == (Front::Cache, volume)),
            }
        }
    }

    /// Starts whatever may go to the disk now.
    pub(crate) fn dispatch(&mut self, now: Instant, driver: &mut impl FileDriver) {
        self.commands.files.renew(now, false);
        self.settle_caches(now);
        while self.takes_commands()
            && let Some(dispatch) = self.scheduler.poll(now)
        {
            for part in dispatch.parts {
                self.jobs[part.tag as usize].on_dispatch(now, part.len);
            }
            let first = &self.jobs[dispatch.parts[0].tag as usize];
            let (key, clearing) = (first.request.volume, first.step.and_then(|step| step.clearing));
            let volume = &self.volumes[key];
            let (position, alignment) = (volume.backing.position(), volume.backing.alignment());
            let memory = |part: &Part| {
                self.jobs[part.tag as usize].memory(part.offset - position, part.len, alignment)
            };
            self.commands.start(
                now,
                &dispatch,
                (key, volume),
                clearing,
                dispatch.parts.iter().flat_map(memory),
                driver,
            );
        }
        while let Some(volume) = self.querying.pop() {
            let key = self.volumes[volume].queries[0];
            if self.jobs[key].failure.is_some() {
                self.end_query(now, key, 0);
            } else if self.is_paused {
                return self.querying.push(volume);
            } else {
                self.start_query(volume, driver);
            }
        }
    }

    fn takes_commands(&self) -> bool {
        !self.is_paused && !self.commands.is_full()
    }

    /// When to dispatch again, if nothing else happens first.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let scheduler = self.scheduler.next_deadline().filter(|_| self.takes_commands());
        [scheduler, self.caches.next_deadline(), self.commands.files.next_renewal()]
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
        let turned_down = result
            .err()
            .zip(command.clearing)
            .is_some_and(|(errno, way)| volume.backing.rules_out(way, errno));
        let failure = match result {
            Ok(()) => {
                self.scheduler.complete(now, command.ticket);
                (command.op == Op::Flush && volume.faults.lost_writes).then_some(Failure::Io)
            }
            Err(errno) => {
                self.scheduler.abandon(now, command.ticket);
                (!turned_down).then(|| volume.note_error(command.op, command.offset, errno))
            }
        };
        for index in 0..command.jobs.len() {
            let key = self.commands.get(slot).jobs[index];
            let job = &mut self.jobs[key];
            job.on_complete(now);
            job.turned_down |= turned_down;
            // A cancelled request may be repeated, which must not hide the disk's error.
            job.failure = job.failure.filter(|it| *it != Failure::Cancelled).or(failure).or(job.failure);
            if result.is_err() {
                self.drop_queued_parts(now, key);
            }
            self.advance(now, key);
        }
        self.commands.release(slot, driver);
    }

    /// Once a part has failed or been turned down, the thousands that may follow it would only waste the disk.
    fn drop_queued_parts(&mut self, now: Instant, key: usize) {
        let job = &mut self.jobs[key];
        if job.queued.take().is_some() {
            let group = self.volumes[job.request.volume].group;
            self.scheduler.withdraw(now, group, &mut |request| request.tag == key as u64);
        }
    }

    pub(crate) fn on_extents(&mut self, now: Instant, key: usize, outcome: Outcome) {
        self.jobs[key].failure = outcome.err().map(Failure::from);
        self.end_query(now, key, outcome.unwrap_or(0));
    }

    fn end_query(&mut self, now: Instant, key: usize, extents: usize) {
        let volume = self.jobs[key].request.volume;
        self.finish_on_disk(now, key, extents);
        let queries = &mut self.volumes[volume].queries;
        queries.pop_front();
        self.querying.extend((!queries.is_empty()).then_some(volume));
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

    pub(crate) fn disk_status(&self, now: Instant) -> DiskStatus {
        self.scheduler.disk_status(now)
    }

    pub(crate) fn group_snapshots(&mut self, now: Instant) -> BTreeMap<String, GroupSnapshot> {
        let dirty = self.volumes.iter().map(|(key, volume)| (&*volume.place.group, self.caches.bytes(key).0));
        self.groups.snapshot(now, &self.scheduler, dirty)
    }

    pub(crate) fn volume_snapshot(&self, key: usize, connections: usize) -> VolumeSnapshot {
        let (dirty_bytes, failed_bytes) = self.caches.bytes(key);
        VolumeSnapshot {
            connections,
            errors: self.volumes[key].faults.errors,
            dirty_bytes,
            failed_bytes,
            failure: None,
        }
    }

    /// Sends a job on its way to the disk.
    fn start(&mut self, now: Instant, job: Job) {
        let (kind, volume, key) = (job.request.kind, job.request.volume, self.jobs.insert(job));
        if kind != Kind::Extents {
            return self.advance(now, key);
        }
        let queries = &mut self.volumes[volume].queries;
        queries.push_back(key);
        if queries.len() == 1 {
            self.querying.push(volume);
        }
    }

    fn finish_on_disk(&mut self, now: Instant, key: usize, extents: usize) {
        let job = self.jobs.remove(key);
        let extents = self.caches.on_passed(&job.request, job.overlay, extents);
        self.finish(now, job, extents);
    }

    fn finish(&mut self, now: Instant, job: Job, extents: usize) {
        self.record(now, &job);
        let (request, result) = (job.request, job.failure.map_or(Ok(extents), Err));
        let Request { front, owner, .. } = request;
        match front {
            Front::Cache => self.caches.on_transferred(now, request, result.map(drop)),
            _ => self.finished[front as usize].push_back(Finished { owner, memory: request.memory, result }),
        }
    }

    /// If the job's step has ended, queues its next one or finishes it.
    fn advance(&mut self, now: Instant, key: usize) {
        let job = &mut self.jobs[key];
        let Some(op) = job.request.kind.op().filter(|_| job.is_between_steps()) else { return };
        let volume = &self.volumes[job.request.volume];
        let (backing, continues) = (&*volume.backing, job.step.is_some() || job.request.earlier_bytes > 0);
        let Some(step) = job.next_step(op, backing) else {
            return self.finish_on_disk(now, key, 0);
        };
        let mut request = sched::Request::new(
            key as u64,
            volume.group,
            step.op,
            backing.position() + step.offset,
            step.len,
        );
        let mergeable = matches!(step.op, Op::Read | Op::Write)
            && (step.offset | step.len) & (backing.alignment() - 1) == 0;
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
        let (key, backing) = (self.volumes[volume].queries[0], self.backing(volume));
        let Request { offset, len, memory, .. } = &self.jobs[key].request;
        let op =
            FileOp::Extents { offset: backing.locate(*offset), len: u32::try_from(*len).unwrap_or(u32::MAX) };
        driver.start_file(
            Token::Extents(key),
            backing.file(),
            op,
            memory.runs(0, usize::MAX).next().as_slice(),
        );
    }

    /// Counts and traces a job that has finished.
    fn record(&mut self, now: Instant, job: &Job) {
        let (request, volume) = (&job.request, &self.volumes[job.request.volume]);
        let Some(op) = request.kind.op() else { return };
        self.groups.record(now, volume.group, &job.counters(now, op), job.ends_request());
        let is_traced = request.last_piece && request.front != Front::Cache;
        let Some(tracer) = self.tracer.as_ref().filter(|_| is_traced) else { return };
        let (wait, disk_time) = job.times(now);
        let status = self.scheduler.group_status(now, volume.group).filter(|_| !wait.is_zero());
        let record = TraceRecord {
            place: Arc::clone(&volume.place),
            arrived: tracer.time_of(request.arrived),
            op,
            offset: request.offset - request.earlier_bytes,
            len: request.len + request.earlier_bytes,
            wait,
            disk_time,
            hold: status.map_or(Hold::Nothing, |status| status.hold),
            failed: job.failure.is_some(),
        };
        if !tracer.requests.send(record) {
            self.tracer = None;
        }
    }
}
