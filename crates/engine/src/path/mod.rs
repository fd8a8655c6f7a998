//! The data path of one disk: requests go in, pass the scheduler and the disk, and come out finished.
//!
//! A request becomes a `job`. A job takes one or more steps through the scheduler (a FUA write is a
//! write, then a flush), which cuts and joins steps into the `command`s that the disk sees. On a
//! write-back volume, a request meets the cache first. Where its backing store needs more than one range of one file, a
//! `task` serves it, with jobs of its own.

mod bounce;
mod bypass;
mod command;
mod files;
mod gate;
mod groups;
mod job;
mod overlap;
mod pause;
mod tasks;
#[cfg(test)]
mod tests;
mod tracing;
mod transfer;
mod volume_file;
mod volumes;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::SyncSender;

use iofair_disk::Image;
use iofair_sched::{self as sched, DiskStatus, Instant, Op, Part, Schedule};
use rustix::io::Errno;
use slab::Slab;

use self::bypass::Bypass;
use self::command::Commands;
pub(crate) use self::gate::Held;
use self::groups::Groups;
use self::job::{Job, Routing};
use self::pause::Pause;
use self::tasks::Tasks;
pub(crate) use self::tasks::{EngineTask, EngineTaskKind};
use self::tracing::Tracing;
pub(crate) use self::volumes::VolumeKnowledge;
use self::volumes::Volumes;
use crate::backing::{Order, OrderQueue, TaskResources};
use crate::cache::{Action, CachePlans, Caches, Edit, FileNumbers};
use crate::driver::{Driver, FileOp, Outcome, Token};
use crate::mailbox::Bell;
use crate::memory::{Lease, Span};
use crate::request::{Failure, Finished, Front, Kind, Request};
use crate::{Error, GroupStats, Layout, VolumeStats};

/// The part of the driver that the data path uses. Tests put a disk that loses power in its place.
pub(crate) trait FileDriver {
    fn start_file(&mut self, token: Token, file: &Arc<File>, op: FileOp, memory: &[Span]);
}

impl FileDriver for Driver {
    fn start_file(&mut self, token: Token, file: &Arc<File>, op: FileOp, memory: &[Span]) {
        Driver::start_file(self, token, file, op, memory);
    }
}

/// Its queues hold only jobs, whose number the front ends bound.
pub(crate) struct DataPath {
    pub scheduler: Bypass,
    groups: Groups,
    pub volumes: Volumes,
    jobs: Slab<Job>,
    tasks: Tasks,
    commands: Commands,
    /// Volume files whose first query has yet to start.
    querying: Vec<usize>,
    /// The requests that each front end has yet to take back.
    finished: [VecDeque<Finished>; Front::WITH_CLIENTS.len()],
    pub caches: Caches,
    pub tracing: Tracing,
    pause: Pause,
}

impl DataPath {
    /// Other threads ring `bell` when they have something for it.
    pub(crate) fn new(scheduler: Box<dyn Schedule>, bell: Bell) -> io::Result<Self> {
        let order_queue = OrderQueue::new(bell);
        Ok(Self {
            scheduler: Bypass::new(scheduler),
            groups: Groups::default(),
            jobs: Slab::new(),
            tasks: Tasks::new(&order_queue),
            volumes: Volumes::new(order_queue, TaskResources::new()?),
            commands: Commands::new()?,
            querying: Vec::new(),
            finished: Default::default(),
            caches: Caches::default(),
            tracing: Tracing::default(),
            pause: Pause::default(),
        })
    }

    /// Adds and updates volumes and groups. Volumes that are not in the layout must be removed first.
    pub(crate) fn configure(&mut self, now: Instant, layout: &Layout) -> Result<(), Error> {
        let declared = groups::by_name(&layout.groups);
        for volume in &layout.volumes {
            let group = self.groups.ensure(now, &volume.group, &declared, &mut self.scheduler)?;
            let Some(&key) = self.volumes.keys.get(&volume.name) else {
                self.volumes
                    .add(volume, group, &mut self.commands.files)
                    .map_err(Error::system("examine an image"))?;
                continue;
            };
            self.volumes.update(key, volume);
            let old_group = std::mem::replace(&mut self.volumes.all[key].group, group);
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
        for (key, volume) in &self.volumes.all {
            let Some(volume_file) = volume.volume_files[0] else { continue };
            let (name, file) = (&volume.place.volume, self.volumes.volume_files[volume_file].file);
            let (plan, tracker) =
                (plans.remove(name).unwrap_or_default(), &mut self.commands.files.all[file].tracker);
            self.caches.configure(now, (key, name), plan, volume.image.size, tracker);
        }
        self.commands.files.renew(now, true);
    }

    /// For a volume that has no clients left. Returns true once it may be removed.
    pub(crate) fn vacate(&mut self, now: Instant, volume: usize) -> bool {
        self.caches.vacate(now, volume) && self.volumes.vacate(volume)
    }

    /// Returns false if it is known to have lost writes.
    pub(crate) fn remove_volume(&mut self, key: usize) -> bool {
        self.volumes.remove(key, &mut self.commands.files)
    }

    /// Has the volume's cache written out, and then holds its requests. Answers when none of those is under way.
    pub(crate) fn hold(&mut self, volume: usize, held: Held, done: SyncSender<()>) {
        self.caches.drain(volume);
        self.volumes.plan_to_close(volume, held, done);
    }

    /// Ends a [`hold`](Self::hold).
    pub(crate) fn release(&mut self, now: Instant, volume: usize) {
        let state = &mut self.volumes.all[volume];
        if state.gate.holds_everything() {
            state.store.forget();
        }
        state.gate.open().into_iter().for_each(|job| self.route(now, job));
    }

    pub(crate) fn run(&mut self, volume: usize, task: EngineTask) {
        self.tasks.run(&self.volumes.all[volume], task);
    }

    /// Soon gives the disk no more commands, until [`resume`](Self::resume).
    pub(crate) fn pause(&mut self, now: Instant) {
        self.volumes.resources.hold_commits(true);
        self.pause.request(now);
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.pause.has_begun()
    }

    pub(crate) fn resume(&mut self) {
        self.volumes.resources.hold_commits(false);
        self.pause = Pause::No;
    }

    /// Cancels all that it has, and all that its backing stores would start for that.
    pub(crate) fn abandon(&mut self, now: Instant) {
        self.volumes.order_queue.close();
        self.volumes.resources.hold_commits(false);
        self.cancel(now, |_| true);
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

    pub(crate) fn image(&self, volume: usize) -> &Image {
        &self.volumes.all[volume].image
    }

    /// How far past a page boundary the memory of a transfer at this offset must start.
    pub(crate) fn skew(&self, volume: usize, offset: u64) -> usize {
        (offset & (self.image(volume).alignment() - 1)) as usize
    }

    pub(crate) fn submit(&mut self, now: Instant, request: Request) {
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
        let (mut gates, mut has_tasks) = (BTreeSet::new(), false);
        for (_, job) in self.jobs.iter_mut().filter(|(_, job)| chosen(&job.request)) {
            job.failure.get_or_insert(Failure::Cancelled);
            match (job.routing, &job.is_cancelled) {
                (Routing::Waiting, _) => _ = gates.insert(job.request.volume),
                (Routing::Task, Some(flag)) => {
                    flag.store(true, Ordering::Release);
                    has_tasks = true;
                }
                _ => {}
            }
        }
        for volume in gates {
            let waiting = &mut self.volumes.all[volume].gate.waiting;
            let cancelled: Vec<_> =
                waiting.extract_if(.., |&mut key| self.jobs[key].failure.is_some()).collect();
            cancelled.into_iter().for_each(|key| self.end(now, key, 0));
        }
        self.volumes
            .other_queues
            .values()
            .filter(|_| has_tasks)
            .for_each(|order_queue| order_queue.note_cancellations());
        self.withdraw_cancelled(now, &|job| chosen(&job.request) || job.was_cancelled());
    }

    fn withdraw_cancelled(&mut self, now: Instant, chosen: &dyn Fn(&Job) -> bool) {
        self.commands.guard(|key| chosen(&self.jobs[key]));
        let mut groups = BTreeSet::new();
        for (_, job) in self.jobs.iter_mut().filter(|(_, job)| chosen(job)) {
            job.failure.get_or_insert(Failure::Cancelled);
            groups.insert(self.volumes.all[job.request.volume].group);
        }
        for group in groups {
            for queued in self.withdraw(now, group, chosen) {
                self.jobs[queued.tag as usize].queued = None;
                self.advance(now, queued.tag as usize);
            }
        }
    }

    /// Runs the backing stores' tasks, and starts what they order, until all wait.
    fn settle_tasks(&mut self, now: Instant) {
        while self.has_tasks_to_run() && self.volumes.order_queue.take_notified() {
            if self.volumes.order_queue.take_cancellations() {
                self.withdraw_cancelled(now, &Job::was_cancelled);
            }
            while let Some((key, (served, disk_time))) = self.tasks.pop_ended() {
                self.jobs[key].on_task_ended(now, served.err(), disk_time);
                self.end(now, key, served.unwrap_or(0));
            }
            self.volumes.order_queue.take().into_iter().for_each(|order| self.start_order(now, order));
            self.settle_caches(now);
        }
    }

    /// After a restart, another disk's thread may send orders before this one has its volumes.
    fn has_tasks_to_run(&self) -> bool {
        self.volumes.order_queue.is_notified() && !self.volumes.all.is_empty()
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
        self.settle_tasks(now);
        self.volumes.close_gates(&self.caches);
        self.pause.begin_if_due(now, || self.volumes.resources.is_committing());
        while self.takes_commands()
            && let Some(dispatch) = self.scheduler.poll(now)
        {
            for part in dispatch.parts {
                self.jobs[part.tag as usize].on_dispatch(now, part.len);
            }
            let first = &self.jobs[dispatch.parts[0].tag as usize];
            let ((key, _), clearing) = (first.target(), first.step.and_then(|step| step.clearing));
            let volume_file = &self.volumes.volume_files[key];
            let (position, alignment) = (volume_file.position(), volume_file.image.alignment());
            let memory = |part: &Part| {
                self.jobs[part.tag as usize].memory(part.offset - position, part.len, alignment)
            };
            self.commands.start(
                now,
                &dispatch,
                (key, volume_file),
                clearing,
                dispatch.parts.iter().flat_map(memory),
                driver,
            );
        }
        while let Some(volume_file) = self.querying.pop() {
            let key = self.volumes.volume_files[volume_file].queries[0];
            if self.jobs[key].failure.is_some() {
                self.end_query(now, key, 0);
            } else if self.pause.has_begun() {
                return self.querying.push(volume_file);
            } else {
                self.start_query(volume_file, driver);
            }
        }
    }

    /// Call it before a dispatch.
    pub(crate) fn keep_wanted_decisions(&mut self) {
        self.tracing.keep_wanted_decisions(&mut self.scheduler);
    }

    /// Call it after each dispatch, which takes fewer decisions than the scheduler keeps.
    pub(crate) fn trace_decisions(&mut self, disk: &Arc<str>) {
        self.tracing.record_decisions(disk, &mut self.scheduler, &self.groups);
    }

    fn takes_commands(&self) -> bool {
        !self.pause.has_begun() && !self.commands.is_full()
    }

    /// When to dispatch again or take finished requests, if nothing else happens first.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let scheduler = self.scheduler.next_deadline().filter(|_| self.takes_commands());
        let at_once = (self.has_tasks_to_run() || self.has_finished()).then(Instant::default);
        [
            scheduler,
            at_once,
            self.pause.deadline(),
            self.caches.next_deadline(),
            self.commands.files.next_renewal(),
        ]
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
        let volume_file = &mut self.volumes.volume_files[command.volume_file];
        let turned_down =
            result.err().zip(command.clearing).is_some_and(|(errno, way)| volume_file.rules_out(way, errno));
        let failure = match result {
            Ok(()) => {
                self.scheduler.complete(now, command.ticket);
                volume_file.least_length =
                    volume_file.least_length.map(|length| length.max(command.length_after()));
                (command.op == Op::Flush && volume_file.faults.lost_writes).then_some(Failure::Io)
            }
            Err(errno) => {
                self.scheduler.abandon(now, command.ticket);
                (!turned_down).then(|| volume_file.note_error(command.op, command.offset, errno))
            }
        };
        for index in 0..command.jobs.len() {
            let key = self.commands.get(slot).jobs[index];
            let job = &mut self.jobs[key];
            job.on_complete(now);
            job.turned_down |= turned_down;
            job.note_failure(failure);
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
            let group = self.volumes.all[job.request.volume].group;
            self.scheduler.withdraw(now, group, &mut |request| request.tag == key as u64);
        }
    }

    pub(crate) fn on_extents(&mut self, now: Instant, key: usize, outcome: Outcome) {
        self.jobs[key].failure = outcome.err().map(Failure::from);
        self.end_query(now, key, outcome.unwrap_or(0));
    }

    fn end_query(&mut self, now: Instant, key: usize, extents: usize) {
        let (volume_file, _) = self.jobs[key].target();
        self.end(now, key, extents);
        let queries = &mut self.volumes.volume_files[volume_file].queries;
        queries.pop_front();
        self.querying.extend((!queries.is_empty()).then_some(volume_file));
    }

    pub(crate) fn pop_finished(&mut self, front: Front) -> Option<Finished> {
        self.finished[front as usize].pop_front()
    }

    pub(crate) fn has_finished(&self) -> bool {
        self.finished.iter().any(|queue| !queue.is_empty())
    }

    /// Whether it has memory that an idle disk can give back.
    pub(crate) fn can_shrink(&mut self) -> bool {
        self.commands.bounce_pool().can_shrink() || self.volumes.resources.pool.borrow().can_shrink()
    }

    pub(crate) fn shrink(&mut self) {
        self.commands.bounce_pool().shrink();
        self.volumes.resources.pool.borrow_mut().shrink();
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.tasks.is_empty()
    }

    pub(crate) fn disk_status(&self, now: Instant) -> DiskStatus {
        self.scheduler.disk_status(now)
    }

    pub(crate) fn group_stats(&mut self, now: Instant) -> BTreeMap<String, GroupStats> {
        let dirty =
            self.volumes.all.iter().map(|(key, volume)| (&*volume.place.group, self.caches.bytes(key).0));
        self.groups.stats(now, &self.scheduler, dirty)
    }

    pub(crate) fn volume_stats(&self, key: usize, connections: usize) -> VolumeStats {
        let ((errors, failure), (dirty_bytes, failed_bytes)) =
            (self.volumes.troubles(key), self.caches.bytes(key));
        VolumeStats { connections, errors, dirty_bytes, failed_bytes, failure }
    }

    /// Sends a job of a client or a cache on its way.
    fn start(&mut self, now: Instant, job: Job) {
        let key = self.jobs.insert(job);
        self.route(now, key);
    }

    /// Takes a job through its volume's gate, and then straight to its file or to a task.
    fn route(&mut self, now: Instant, key: usize) {
        let job = &mut self.jobs[key];
        let (request, volume) = (&job.request, &mut self.volumes.all[job.request.volume]);
        if !volume.gate.enter(key, request.kind) {
            return;
        }
        let located = volume.backing.locate(request.kind, request.range());
        match located.and_then(|(layer, offset)| {
            Some(Routing::Direct { volume_file: volume.volume_files[layer]?, offset })
        }) {
            Some(routing) => {
                job.routing = routing;
                self.send(now, key);
            }
            None => {
                (job.is_cancelled, job.routing) =
                    (Some(self.tasks.serve(key, request, volume)), Routing::Task)
            }
        }
    }

    fn start_order(&mut self, now: Instant, order: Order) {
        let Some((&payer, volume_file)) =
            self.volumes.keys.get(&*order.payer).zip(self.volumes.volume_file_of(&order.file))
        else {
            return order.fail(Failure::Io);
        };
        let mut job = Job::ordered(now, order, payer, volume_file);
        job.failure = job.was_cancelled().then_some(Failure::Cancelled);
        let key = self.jobs.insert(job);
        self.send(now, key);
    }

    /// Sends a job that has a place in a file on to that file's disk.
    fn send(&mut self, now: Instant, key: usize) {
        let job = &mut self.jobs[key];
        if matches!(job.request.kind, Kind::Zero { .. }) {
            job.request.memory = Lease::Pattern(self.volumes.resources.zeroes.clone());
        }
        if job.request.kind != Kind::Extents {
            return self.advance(now, key);
        }
        let (volume_file, _) = job.target();
        let queries = &mut self.volumes.volume_files[volume_file].queries;
        queries.push_back(key);
        if queries.len() == 1 {
            self.querying.push(volume_file);
        }
    }

    /// Takes a job out, however far it has come, and finishes its request.
    fn end(&mut self, now: Instant, key: usize, extents: usize) {
        let job = self.jobs.remove(key);
        if job.routing != Routing::Waiting && job.request.front != Front::Backing {
            self.volumes.all[job.request.volume].gate.leave(job.request.kind);
        }
        let extents = self.caches.on_passed(&job.request, job.overlay, extents);
        self.finish(now, job, extents);
    }

    /// Counts a request, and gives it back to whoever sent it.
    fn finish(&mut self, now: Instant, job: Job, extents: usize) {
        self.record(now, &job);
        let ((_, disk_time), result) = (job.times(now), job.failure.map_or(Ok(extents), Err));
        let Job { request: request @ Request { front, owner, .. }, reply, .. } = job;
        match (reply, front) {
            (Some(reply), _) => reply((result, disk_time)),
            (_, Front::Cache) => self.caches.on_transferred(now, request, result.map(drop)),
            _ => self.finished[front as usize].push_back(Finished { owner, memory: request.memory, result }),
        }
    }

    /// If the job's step has ended, queues its next one or finishes it.
    fn advance(&mut self, now: Instant, key: usize) {
        let job = &mut self.jobs[key];
        let Some(op) = job.request.kind.op().filter(|_| job.is_between_steps()) else { return };
        let ((volume_file_key, _), continues) = (job.target(), job.step.is_some() || job.continues);
        let (volume_file, group) =
            (&self.volumes.volume_files[volume_file_key], self.volumes.all[job.request.volume].group);
        let Some(step) = job.next_step(op, volume_file) else {
            return self.end(now, key, 0);
        };
        let mut request =
            sched::Request::new(key as u64, group, step.op, volume_file.position() + step.offset, step.len);
        let mergeable = matches!(step.op, Op::Read | Op::Write)
            && (step.offset | step.len) & (volume_file.image.alignment() - 1) == 0;
        request.merge_key = mergeable.then_some(volume_file_key as u32);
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

    fn start_query(&mut self, volume_file: usize, driver: &mut impl FileDriver) {
        let volume_file = &self.volumes.volume_files[volume_file];
        let (key, job) = (volume_file.queries[0], &self.jobs[volume_file.queries[0]]);
        let (offset, len) =
            (volume_file.locate(job.target().1), u32::try_from(job.request.len).unwrap_or(u32::MAX));
        let room = job.request.memory.runs(0, usize::MAX).next();
        driver.start_file(
            Token::Extents(key),
            &volume_file.image.file,
            FileOp::Extents { offset, len },
            room.as_slice(),
        );
    }

    /// Counts and traces a job that has finished.
    fn record(&mut self, now: Instant, job: &Job) {
        let (request, volume) = (&job.request, &self.volumes.all[job.request.volume]);
        let Some(op) = request.kind.op() else { return };
        self.groups.record(now, volume.group, &job.counters(now, op), job.ends_request());
        self.tracing.record_request(now, job, op, volume, &self.scheduler);
    }
}
