//! Sends the jobs' requests to a disk, real or modelled, and records what comes back.
//!
//! Times are nanoseconds from the start of the run.

mod disk;
mod flows;
mod process;
mod stages;
mod stream;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use iofair_sched::{Instant, Op};
use serde::{Deserialize, Serialize};
use slab::Slab;

pub use self::disk::Disk;
use self::flows::Flows;
use self::process::{Process, Step};
pub use self::stages::{Stage, Stages};
use crate::Error;
use crate::job::Job;
use crate::record::Record;

/// A load that can be stopped from outside looks for that so often.
const STOP_CHECK_NS: u64 = 50_000_000;

pub fn nanos(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}

/// When a run stops, if its jobs have not ended by then.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Limit {
    pub time: Duration,
    /// It stops sooner, once it has lasted this long and completed this many requests.
    pub enough: Option<(Duration, u64)>,
}

/// Runs `jobs`. Each comes with its index in `starts`, which says where its processes' regions start.
pub fn run<D: Disk>(
    open: impl Fn() -> Result<D, Error>,
    starts: &[Vec<u64>],
    jobs: &[(usize, Job)],
    limit: Limit,
    seed: u64,
) -> Result<Record, Error> {
    let (mut load, mut stages) = (Load::new(open()?, starts, seed), Stages::new(jobs, limit.time));
    loop {
        let now = load.now();
        let Some((stage, time)) = stages.next(now) else { return Ok(load.finish().0) };
        if !load.sent.is_empty() {
            // What a stopped stage left queued must not compete with the next.
            load.disk = open()?;
            load.origin = (load.disk.now(), now);
            load.sent.clear();
        }
        load.run_stage(stage, now + time, limit.enough)?;
    }
}

/// Runs one process of a job, as job 0, unless it `is_stopped` sooner. Its region starts at `position`.
pub fn run_one<D: Disk>(
    disk: D,
    (job, position): (&Job, u64),
    limit: Limit,
    seed: u64,
    is_stopped: &AtomicBool,
) -> Result<(Record, D), Error> {
    let starts = [vec![position]];
    let mut load = Load { is_stopped: Some(is_stopped), ..Load::new(disk, &starts, seed) };
    load.run_stage(vec![(0, job)], nanos(limit.time), limit.enough)?;
    Ok(load.finish())
}

struct Sent {
    process: usize,
    op: Op,
    len: u64,
    at: u64,
    /// A write that ends only after a flush of its own.
    lacks_flush: bool,
}

struct Load<'a, D> {
    disk: D,
    /// One moment on the disk's clock and on the run's.
    origin: (Instant, u64),
    starts: &'a [Vec<u64>],
    is_stopped: Option<&'a AtomicBool>,
    record: Record,
    random: Rng,
    /// `None` once it has ended.
    processes: Vec<Option<Process<'a>>>,
    /// By process: its earliest timer.
    alarms: Vec<u64>,
    /// By job: its processes that have not ended, those yet to start included.
    running: Vec<u32>,
    alive: usize,
    /// Jobs of this stage that have not started.
    waiting: Stage<'a>,
    ready: VecDeque<usize>,
    timers: BinaryHeap<Reverse<(u64, usize)>>,
    sent: Slab<Sent>,
    flows: Flows,
    stage_end: u64,
}

impl<'a, D: Disk> Load<'a, D> {
    fn new(disk: D, starts: &'a [Vec<u64>], seed: u64) -> Self {
        Self {
            origin: (disk.now(), 0),
            disk,
            starts,
            is_stopped: None,
            record: Record::new(starts.len()),
            random: Rng::with_seed(seed),
            processes: Vec::new(),
            alarms: Vec::new(),
            running: vec![0; starts.len()],
            alive: 0,
            waiting: Vec::new(),
            ready: VecDeque::new(),
            timers: BinaryHeap::new(),
            sent: Slab::new(),
            flows: Flows::default(),
            stage_end: 0,
        }
    }

    fn finish(mut self) -> (Record, D) {
        self.record.extend_to(self.now());
        (self.record, self.disk)
    }

    fn now(&self) -> u64 {
        self.disk.now().as_nanos() - self.origin.0.as_nanos() + self.origin.1
    }

    fn run_stage(&mut self, jobs: Stage<'a>, end: u64, enough: Option<(Duration, u64)>) -> Result<(), Error> {
        let enough = enough.map(|(time, requests)| (nanos(time), requests));
        jobs.iter().for_each(|(index, job)| self.running[*index] = job.processes);
        (self.waiting, self.stage_end) = (jobs, end);
        let (mut now, mut done) = (self.now(), Vec::new());
        self.start_jobs(now);
        loop {
            while let Some(&Reverse((_, process))) = self.timers.peek().filter(|timer| timer.0.0 <= now) {
                self.timers.pop();
                self.alarms[process] = u64::MAX;
                self.ready.push_back(process);
            }
            while let Some(process) = self.ready.pop_front() {
                self.advance(now, process)?;
            }
            let sufficed =
                enough.is_some_and(|(time, requests)| now >= time && self.record.requests >= requests);
            let is_stopped = self.is_stopped.is_some_and(|flag| flag.load(Relaxed));
            if self.alive == 0 || now >= end || sufficed || is_stopped {
                self.stop_stage(now, !is_stopped);
                return Ok(());
            }
            let latest = self.is_stopped.map_or(end, |_| end.min(now + STOP_CHECK_NS));
            let until = self.timers.peek().map_or(latest, |timer| timer.0.0.min(latest));
            self.disk
                .wait(Instant::from_nanos(self.origin.0.as_nanos() + until - self.origin.1), &mut done)?;
            now = self.now();
            done.drain(..).try_for_each(|tag| self.complete(now, tag))?;
        }
    }

    /// Starts the jobs that wait for no other.
    fn start_jobs(&mut self, now: u64) {
        let is_free = |job: &Job| job.span.waits_for.is_none_or(|awaited| self.running[awaited] == 0);
        let (free, waiting): (Vec<_>, _) = self.waiting.iter().partition(|(_, job)| is_free(job));
        self.waiting = waiting;
        // Processes start within about the time that they take to fill their queues, so some mingle and some do
        // not. That order lasts while the queues stay full, and decides a rotating disk's seeks.
        let spread = (D::TURNAROUND_NS - 1) * free.iter().map(|(_, job)| job.requests_at_once()).sum::<u64>();
        for (index, job) in free {
            for &position in &self.starts[index] {
                let began = now + self.random.u64(nanos(job.span.delay.0)..=nanos(job.span.delay.1));
                self.processes.push(Some(Process::new(job, index, position, began..self.stage_end)));
                self.alarms.push(u64::MAX);
                self.alive += 1;
                let first = began + self.random.u64(..=spread);
                self.sleep(self.processes.len() - 1, first);
            }
        }
    }

    fn sleep(&mut self, process: usize, until: u64) {
        if until < self.alarms[process] {
            self.alarms[process] = until;
            self.timers.push(Reverse((until, process)));
        }
    }

    /// Lets a process do all that it can do now.
    fn advance(&mut self, now: u64, index: usize) -> Result<(), Error> {
        while let Some(process) = &mut self.processes[index] {
            let (job, flow) = (process.job, process.job.pace.flow);
            let ahead = flow.is_some_and(|flow| self.flows.is_ahead(flow, index));
            match process.step(now, ahead, &mut self.random)? {
                Step::Send(access) => {
                    let (op, len) = (access.op, access.len);
                    let lacks_flush = op == Op::Write && process.has_durable_writes();
                    let tag = self.sent.insert(Sent { process: index, op, len, at: now, lacks_flush }) as u64;
                    self.disk.submit(process.job_index, op, process.position + access.offset, len, tag)?;
                    if process.is_filling() {
                        process.not_before = now + self.random.u64(..D::TURNAROUND_NS);
                    }
                    if let Some(flow) = flow.filter(|_| op != Op::Flush) {
                        self.flows.advance(flow, index, &mut self.ready);
                    }
                    continue;
                }
                Step::Sleep(until) => self.sleep(index, until),
                Step::Wait => {}
                Step::Yield => {
                    let end = process.window.end;
                    flow.into_iter().for_each(|flow| self.flows.park(flow, index));
                    self.sleep(index, end);
                }
                Step::End => {
                    self.end(now, index, false);
                    if job.span.ends_stage {
                        self.stop_stage(now, false);
                    }
                    self.start_jobs(now);
                }
            }
            break;
        }
        Ok(())
    }

    fn complete(&mut self, now: u64, tag: u64) -> Result<(), Error> {
        let sent = &mut self.sent[tag as usize];
        if let Some(process) =
            self.processes[sent.process].as_ref().filter(|_| std::mem::take(&mut sent.lacks_flush))
        {
            return self.disk.submit(process.job_index, Op::Flush, 0, 0, tag);
        }
        let Sent { process: index, op, len, at, .. } = self.sent.remove(tag as usize);
        let Some(process) = &mut self.processes[index] else { return Ok(()) };
        let latency = process.window.contains(&now).then_some(now - at);
        self.record.add(now, process.job_index, op, len, latency);
        if now >= process.window.end {
            // Too late to count for its speed, but a stall must not go unseen.
            self.record.tally_mut(process.job_index).latency.saturating_record(now - at);
        }
        process.on_finished(now, op);
        if process.in_flight == 0 {
            process.not_before = now + self.random.u64(1..=D::TURNAROUND_NS);
        }
        self.ready.push_back(index);
        Ok(())
    }

    fn end(&mut self, now: u64, index: usize, by_limit: bool) {
        let Some(mut process) = self.processes[index].take() else { return };
        self.alive -= 1;
        self.running[process.job_index] -= 1;
        if let Some(flow) = process.job.pace.flow {
            self.flows.leave(flow, index, &mut self.ready);
        }
        let tally = self.record.tally_mut(process.job_index);
        tally.cut |= by_limit && now < process.window.end;
        if process.began < now {
            let window = process.window.start..process.window.end.min(now);
            process.tally_restraint(&window, tally);
            tally.cover(process.began, window);
        }
    }

    fn stop_stage(&mut self, now: u64, by_limit: bool) {
        for (_, sent) in &self.sent {
            if let Some(process) = self.processes[sent.process].as_ref().filter(|it| it.window.start < now) {
                // It would have taken at least this long.
                self.record.tally_mut(process.job_index).latency.saturating_record(now - sent.at);
            }
        }
        (0..self.processes.len()).for_each(|process| self.end(now, process, by_limit));
        for (job, _) in std::mem::take(&mut self.waiting) {
            self.running[job] = 0;
            self.record.tally_mut(job).cut |= by_limit;
        }
    }
}
