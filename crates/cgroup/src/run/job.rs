//! One step of pacing a job: count what it did, then set its limits and hold its tasks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use iofair_disk::Device;
use iofair_sched::{GroupSettings, GroupStatus, Hold as HeldBy};

use super::disks::Disks;
use super::exit_allowance::ExitAllowance;
use super::job_cgroup::JobCgroup;
use super::neighbours::Neighbours;
use super::pace::Pace;
use super::tail::Tail;
use super::{Options, Summary};
use crate::budget::CpuBudget;
use crate::govern::{Account, DiskReport, GroupReport, Report};
use crate::hold::{Cause, Hold, Holder};
use crate::kernel::{ProcessStat, SignalState, Version, every_disk, is_gone};
use crate::load::Load;
use crate::tasks::{Family, Host, Kind, Meter, Reading, SMOOTH_SECONDS, Storage, Throttle, Wait};
use crate::traffic::{Bound, Flow, Limits, PerFlow, Traffic};

/// The part of a core that watching takes at most. Holding takes some more.
const CPU_PART: f64 = 0.007;
/// A brief command's files must be seen while they are open, so no CPU time is saved for this long.
const OPENING: Duration = Duration::from_millis(80);
const STEER: Duration = Duration::from_millis(50);
/// For what seldom changes.
const CHECK: Duration = Duration::from_millis(200);
/// So many of the processes that have done I/O in this long are asked at each check whether they want to end.
const ASKED: (usize, Duration) = (8, Duration::from_secs(600));
/// Limits under which a job stands still for a moment.
const PAUSED: Limits = PerFlow([Some(4096), Some(4096), None, None]);

pub struct Job {
    // First, so that the kernel's limits are lifted before a held call is waited for.
    cgroup: Option<JobCgroup>,
    /// For a running job, whose cgroup is not ours alone: systemd switches off controllers that it did not enable.
    reopening: Option<(Options, Vec<Device>)>,
    holder: Holder,
    pace: Pace,
    throttle: Throttle,
    meter: Meter,
    host: Host,
    disks: Disks,
    neighbours: Neighbours,
    load: Load,
    exit_allowance: ExitAllowance,
    budget: CpuBudget,
    /// The job's own traffic, and the disks'.
    accounts: [Account; 2],
    /// What it has dirtied where the kernel charges the write-back to its cgroup.
    cached_bytes: f64,
    summary: Summary,
    tail: Option<Tail>,
    /// A process has a signal to act on, which it cannot while its requests wait for a limit.
    is_stuck: bool,
    has_held: bool,
    reported: BTreeSet<Cause>,
    started_at: Instant,
    polled_at: Instant,
    steered_at: Instant,
    checked_at: Instant,
    disk_busy_at: Instant,
}

impl Job {
    /// Puts the first limits in force.
    pub fn new(options: &Options) -> io::Result<Job> {
        let own_pid = std::process::id() as i32;
        File::open("/proc/self/io").map_err(|error| {
            let way_out = "mount /proc, on a kernel built with CONFIG_TASK_IO_ACCOUNTING";
            io::Error::other(format!("cannot read /proc/self/io: {error}; {way_out}"))
        })?;
        let are_chosen = !options.disks.is_empty();
        let devices = if are_chosen { options.disks.clone() } else { every_disk() };
        let cgroup = JobCgroup::around(options, &devices).inspect_err(|why| {
            log::debug!("holding tasks only: {why}");
            let GroupSettings { max, burst_max, .. } = options.settings;
            if burst_max.iops.is_some() || Bound::all(&max).iter().any(|bound| !bound.is_bytes()) {
                log::warn!("requests are estimated from read and write calls, for want of a cgroup: {why}");
            }
        });
        let family = Family::Tree { root: options.pid.unwrap_or(own_pid), except: options.ours().into() };
        let (host, now) = (Host::new(), Instant::now());
        let mut job = Job {
            throttle: Throttle::new(cgroup.is_ok()),
            reopening: (cgroup.is_ok() && options.pid.is_some()).then(|| (options.clone(), devices.clone())),
            cgroup: cgroup.ok(),
            holder: Holder::default(),
            pace: Pace::new(options.settings),
            meter: Meter::new(family, true),
            disks: Disks::watch(&devices, are_chosen, &host, options.pid.unwrap_or(own_pid)),
            host,
            neighbours: Neighbours::default(),
            load: Load::default(),
            exit_allowance: ExitAllowance::default(),
            budget: CpuBudget::new(CPU_PART),
            accounts: Default::default(),
            cached_bytes: 0.0,
            summary: Summary::default(),
            tail: None,
            is_stuck: false,
            has_held: false,
            reported: BTreeSet::new(),
            started_at: now,
            polled_at: now,
            steered_at: now,
            checked_at: now,
            disk_busy_at: now,
        };
        job.pace.apply(&mut job.throttle.allowance, false);
        job.limit(now, false);
        Ok(job)
    }

    /// A command enters the job's cgroup by writing `0` to this.
    pub fn procs_file(&self) -> io::Result<Option<File>> {
        self.cgroup.as_ref().map(JobCgroup::procs_file).transpose()
    }

    /// This process has started or reaped a child.
    pub fn note_child(&mut self) {
        self.meter.process_set.note_own_child();
    }

    /// The command has been told to end.
    pub fn note_end_signal(&mut self, signal: i32) {
        // What it did before the signal must not use the exit allowance up.
        let now = Instant::now();
        self.count(now);
        self.exit_allowance.grant(now, signal);
    }

    pub fn has_been_told_to_end(&self) -> bool {
        self.exit_allowance.is_recent(Instant::now())
    }

    pub fn settings(&self) -> GroupSettings {
        self.pace.settings
    }

    pub fn set(&mut self, settings: GroupSettings) {
        let before = self.throttle.allowance.debt_seconds();
        self.pace.settings = settings;
        self.pace.apply(&mut self.throttle.allowance, self.neighbours.is_present());
        // A debt from a high cap must not become a stall under a low one.
        for bucket in &mut self.throttle.allowance.buckets {
            bucket.set_credit_seconds(bucket.credit_seconds().max(-before));
        }
        if let Some(tail) = self.tail.take() {
            self.begin_tail(tail.began);
        }
    }

    /// Does what is due, and returns how soon to be called again.
    pub fn work(&mut self) -> Duration {
        let now = Instant::now();
        self.count(now);
        if now - self.steered_at >= STEER {
            let seconds = (now - std::mem::replace(&mut self.steered_at, now)).as_secs_f64();
            self.load = self.disks.busiest(seconds);
            self.pace.steer(seconds, &self.load);
        }
        self.pace.apply(&mut self.throttle.allowance, self.neighbours.is_present() && self.tail.is_none());
        let is_paused = self.throttle.pauses(self.pace.is_idle() && self.neighbours.is_in_doubt());
        if !is_paused {
            self.neighbours.end_doubt();
        }
        self.limit(now, is_paused);
        self.hold(now);
        let pause = self.throttle.next_poll();
        // A neighbour must be noticed soon, and the end of the wait promptly.
        let is_alert = self.pace.watches_disks() || self.tail.is_some();
        let pause = if is_alert { pause.min(STEER / 4) } else { pause };
        let longest = if now - self.started_at < OPENING { pause } else { self.throttle.longest_rest() };
        self.budget.stretch(pause).min(longest).max(pause)
    }

    /// Whether the kernel's limits cover all I/O on this storage, so that no process need be touched for it.
    fn is_left_to_kernel(cgroup: Option<&JobCgroup>, storage: Option<Storage>) -> bool {
        cgroup.is_some_and(|it| it.sees_writeback) && storage.is_none_or(|it| it.kind == Kind::Charged)
    }

    fn count(&mut self, now: Instant) {
        let seconds = (now - std::mem::replace(&mut self.polled_at, now)).as_secs_f64();
        // From the disk upwards, so that no counter has seen what an earlier stage's has not.
        let [disk, elsewhere] = self.disks.sample();
        self.count_cgroup();
        self.host.refresh(now);
        let (cgroup, disks, writeout) = (self.cgroup.as_ref(), &self.disks, &mut self.throttle.writeout);
        let uses = self.meter.poll(now, &mut self.host, false, &mut |file| {
            if disks.covers(Some(file.storage)) && !Job::is_left_to_kernel(cgroup, Some(file.storage)) {
                writeout.note(now, file);
            }
        });
        for it in &uses {
            if !self.disks.covers(it.storage) {
                continue;
            }
            it.storage
                .and_then(|storage| storage.disk)
                .into_iter()
                .for_each(|disk| self.disks.note_use(disk));
            if Job::is_left_to_kernel(cgroup, it.storage) {
                self.cached_bytes += it.tasks.buffered.bytes() - it.tasks.cancelled_bytes;
            } else {
                self.throttle.add(it, self.meter.is_refused(now, it));
            }
        }
        self.throttle.unlinked_bytes = self.meter.unlinked_bytes(&|storage| self.disks.covers(Some(storage)));
        let is_check = now - self.checked_at >= CHECK;
        let wants_counts = is_check && self.throttle.ledger.dirty.bytes() > 0.0;
        let can_hold = !cgroup.is_some_and(|it| it.sees_writeback);
        let reading = Reading {
            seconds,
            disk: Some(disk),
            ownerless_bytes: self.meter.ownerless_bytes.filter(|_| can_hold),
            machine_dirty_bytes: wants_counts.then(|| self.host.page_counts()).flatten().map(|it| it.dirty),
            has_run: self.meter.has_run && can_hold,
            ..Reading::default()
        };
        let was_ahead = self.meter.is_holding() || self.throttle.allowance.debt_seconds() > 0.0;
        let mut entry = self.throttle.enter(now, reading);
        entry.unexplained += elsewhere.traffic.amount();
        self.pace.observe(seconds, &entry.charged);
        self.neighbours.update(seconds, &entry);
        let is_ahead = self.throttle.allowance.debt_seconds() > 0.0;
        self.exit_allowance.spend(
            now,
            entry.charged.bytes().max(0.0) as u64,
            !is_ahead && !self.meter.is_holding(),
        );
        let is_held = was_ahead || self.is_at_cap();
        self.summary.held_seconds += if is_held { seconds } else { 0.0 };
        let total = Traffic::from_fn(|flow| self.throttle.ledger.total[flow] as u64);
        self.accounts[0].add(seconds, &total.since(&self.accounts[0].total), is_held);
        self.accounts[0].stall(seconds, if is_held { seconds } else { 0.0 });
        self.accounts[1].add(seconds, &disk.traffic, false);
        if !disk.traffic.is_empty() || disk.in_flight > 0 {
            self.disk_busy_at = now;
        }
        if is_check {
            self.check(now);
        }
    }

    fn count_cgroup(&mut self) {
        match self.cgroup.as_mut().map(JobCgroup::new_traffic) {
            Some(Ok(disks)) => {
                disks.iter().for_each(|(number, _)| self.disks.note_use(*number));
                for (_, traffic) in disks.iter().filter(|(number, _)| !self.disks.is_below_used(*number)) {
                    self.throttle.ledger.count_kernel(&traffic.amount());
                }
            }
            Some(Err(error)) => self.lose_cgroup(&error),
            None => {}
        }
    }

    fn lose_cgroup(&mut self, error: &io::Error) {
        self.cgroup = None;
        // A cgroup that was the job's own goes with its last process.
        if self.has_processes() {
            let reopening = self.reopening.as_ref();
            self.cgroup = reopening.and_then(|(options, disks)| JobCgroup::around(options, disks).ok());
            match self.cgroup {
                Some(_) => log::info!("somebody took the job's limits away, and they have been put back"),
                None => {
                    log::warn!("cannot use the job's cgroup any more, so its tasks are held instead: {error}")
                }
            }
        }
        self.throttle.ledger.has_cgroup = self.cgroup.is_some();
    }

    /// Whether it goes as fast as a cap allows, as it does under the kernel's limits.
    fn is_at_cap(&self) -> bool {
        let speed = &self.accounts[0].speed;
        self.throttle.allowance.buckets.iter().any(|it| {
            let Bound { flows, per_second } = it.bound;
            speed.sum(flows) > 0.6 * per_second && it.credit_seconds() < SMOOTH_SECONDS
                || self.throttle.ledger.queued().sum(flows) > SMOOTH_SECONDS * per_second
        })
    }

    fn check(&mut self, now: Instant) {
        self.checked_at = now;
        if let Some(name) =
            self.meter.process_set.hidden.take().filter(|_| self.throttle.is_seen() != [true; 2])
            && self.reported.insert(Cause::Forbidden)
        {
            log::warn!("{name} runs with other privileges, so it cannot be held; run iofair as root");
        }
        let Some(cgroup) = &mut self.cgroup else { return };
        cgroup.inherit();
        let users: Vec<_> = self.meter.users(now, ASKED.1).collect();
        let rounds = users.len().div_ceil(ASKED.0).max(1);
        let round = (now - self.started_at).div_duration_f64(CHECK) as usize % rounds;
        let wants_to_end = |pid: &i32| SignalState::of(*pid).is_some_and(|it| it.has_urgent());
        // Only for a moment: it may be stuck for another reason.
        self.is_stuck = users.iter().skip(round).step_by(rounds).any(wants_to_end);
    }

    fn limit(&mut self, now: Instant, is_paused: bool) {
        let Some(cgroup) = &mut self.cgroup else { return };
        let is_seen = self.throttle.is_seen();
        let mut limits = self.pace.limits(&mut self.throttle.allowance, self.disks.used_count(), is_seen);
        limits = self.throttle.widen(limits);
        if std::mem::take(&mut self.is_stuck) || self.exit_allowance.is_on(now) {
            limits = Limits::default();
        } else if is_paused && cgroup.sees_writeback {
            limits = PAUSED;
        }
        if let Err(error) = cgroup.limit(&limits, |number| self.disks.is_below_used(number)) {
            self.reopening.take_if(|_| !is_gone(&error));
            self.lose_cgroup(&error);
        }
    }

    fn hold(&mut self, now: Instant) {
        for refusal in self.holder.refusals().into_iter().chain(std::mem::take(&mut self.meter.refusals)) {
            self.meter.refuse(now, &refusal);
            if let Some(process) =
                ProcessStat::of(refusal.process).filter(|_| self.reported.insert(refusal.cause))
            {
                log::warn!(
                    "{} is not held, so its I/O can pass the cap: {}",
                    process.name,
                    refusal.cause.explain()
                );
            }
        }
        let (wait, cgroup) =
            (self.throttle.wait().filter(|_| !self.exit_allowance.is_on(now)), self.cgroup.as_ref());
        let orders = self.meter.orders(now, &|storage| {
            let must_wait = storage.map(|it| self.disks.covers(it) && !Job::is_left_to_kernel(cgroup, it));
            let wait = wait
                .map(|wait| Wait { sides: [0, 1].map(|side| wait.sides[side] && must_wait[side]), ..wait });
            wait.filter(|wait| wait.sides != [false; 2])
        });
        self.has_held |= !orders.is_empty();
        self.holder.order(orders);
    }

    pub fn has_processes(&self) -> bool {
        self.meter.process_set.has_others()
    }

    fn dirty_bytes(&self) -> f64 {
        let cached = self.cgroup.as_ref().filter(|it| it.sees_writeback).map_or(0, JobCgroup::dirty_bytes);
        self.throttle.ledger.dirty.bytes() + self.cached_bytes.clamp(0.0, cached as f64)
    }

    /// Puts the kernel's settings back. Dropping the job does too, and lets its tasks go.
    pub fn lift(&mut self) {
        self.cgroup = None;
    }

    /// The command has ended. Returns how long its caps will take to catch up with it, and its dirty bytes.
    pub fn end(&mut self) -> (Duration, u64) {
        let now = Instant::now();
        self.count(now);
        self.summary.dirty_bytes_at_exit = self.dirty_bytes() as u64;
        (self.begin_tail(now), self.summary.dirty_bytes_at_exit)
    }

    fn begin_tail(&mut self, began: Instant) -> Duration {
        self.pace.apply(&mut self.throttle.allowance, false);
        let cached_bytes = self.dirty_bytes() - self.throttle.ledger.dirty.bytes();
        let tail =
            *self.tail.insert(Tail::new(began, &self.throttle, self.started_at.elapsed(), cached_bytes));
        if tail.is_bound() && !self.has_processes() {
            self.throttle.writeout.hurry();
            self.cgroup.iter().filter(|_| tail.awaits_writeback).for_each(JobCgroup::prompt_writeback);
        }
        tail.debt(Instant::now())
    }

    /// After [`Job::end`]: whether the caps have caught up, and the data that could be sent is on the disk.
    pub fn has_drained(&mut self) -> bool {
        let Some(tail) = self.tail.filter(Tail::is_bound) else { return true };
        let now = Instant::now();
        // What was only suspected may have been taken back since.
        let is_paid = tail.debt(now).is_zero()
            || self.dirty_bytes() == 0.0 && self.throttle.allowance.debt_seconds() == 0.0;
        if !is_paid || self.has_processes() {
            return is_paid;
        }
        if self.throttle.writeout.finish() {
            self.disk_busy_at = now;
            return tail.is_overdue(now);
        }
        self.count(now);
        if self.throttle.ledger.awaited_bytes() == 0.0 || Tail::has_landed(now, self.disk_busy_at) {
            self.throttle.ledger.note_all_sent();
            return true;
        }
        tail.is_overdue(now)
    }

    /// Ends the wait that [`Job::end`] began. Descendants stay limited for as long as [`Job::work`] is called.
    pub fn summary(&mut self) -> Summary {
        if let Some(tail) = self.tail.take() {
            self.summary.held_seconds =
                self.summary.held_seconds.max(tail.waited(Instant::now()).as_secs_f64());
        }
        let (total, dirty_bytes) = (self.throttle.ledger.total, self.dirty_bytes());
        Summary {
            read_bytes: total[Flow::ReadBytes] as u64,
            written_bytes: (total[Flow::WriteBytes] + dirty_bytes - self.throttle.ledger.dirty.bytes())
                as u64,
            dirty_bytes: dirty_bytes as u64,
            passed_bytes: self.throttle.passed_bytes as u64,
            mechanism: self.mechanism().into(),
            ..self.summary.clone()
        }
    }

    pub fn mechanism(&self) -> &'static str {
        match self.cgroup.as_ref().map(|it| (it.place.version, it.sees_writeback && !self.has_held)) {
            Some((Version::V1, _)) => "cgroup v1 limits and holding tasks",
            Some((Version::V2, true)) => "cgroup v2 limits",
            Some((Version::V2, false)) => "cgroup v2 limits and holding tasks",
            None => "holding tasks",
        }
    }

    /// As the daemon would report it, for one group.
    pub fn report(&self, group: &str) -> Report {
        let mut status = GroupStatus::default();
        if self.throttle.is_bound() || self.is_at_cap() {
            status.hold = if self.pace.is_yielding() { HeldBy::OtherPromise } else { HeldBy::Cap };
        }
        let account = Account { passed_bytes: self.throttle.passed_bytes as u64, ..self.accounts[0] };
        let disk = DiskReport {
            name: self.disks.name(),
            busy: self.load.busy(),
            occupied: self.load.occupied,
            in_flight: 0,
            taking_turns: false,
            account: self.accounts[1],
            groups: BTreeMap::from([(group.to_owned(), GroupReport { account, status, p99_seconds: None })]),
        };
        Report { disks: vec![disk], held_tasks: self.meter.held_seconds().collect(), ..Report::default() }
    }
}
