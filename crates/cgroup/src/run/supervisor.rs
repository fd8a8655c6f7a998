//! The loop that paces a running command.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use iofair_disk::{Device, DeviceNumber, Topology};
use iofair_sched::{GroupSettings, Priority};

use super::Summary;
use super::enclosure::Enclosure;
use super::grace::Grace;
use super::job::Job;
use super::meter::Meter;
use super::neighbours::Neighbours;
use super::signals::{self, Signals};
use crate::plan::Pace;
use crate::tasks::{Growth, Holder, has_pending, is_dying};
use crate::traffic::{Flow, Limits, Traffic};

/// A process can dirty a few megabytes in a millisecond, so that is how often a writer is looked at.
const WRITER_POLL: Duration = Duration::from_millis(1);
const POLL: Duration = Duration::from_millis(3);
const STEER: Duration = Duration::from_millis(50);
/// However many processes there are, watching them takes at most a tenth of the time.
const REST_PER_WORK: u32 = 9;
/// A process that has written this much since the last look is held before anything else is done.
const RUNAWAY_BYTES: u64 = 512 << 10;
/// For what seldom changes.
const CHECK: Duration = Duration::from_millis(250);
/// Descendants that outlive the command are paced until they have been quiet for this long.
const ORPHAN_QUIET: Duration = Duration::from_secs(1);

pub struct Supervisor {
    signals: Signals,
    pace: Pace,
    meter: Meter,
    holder: Holder,
    enclosure: Option<Enclosure>,
    neighbours: Option<Neighbours>,
    /// Loop devices, each with a disk that holds its file.
    stacked: Vec<(DeviceNumber, DeviceNumber)>,
    polled_at: Instant,
    steered_at: Instant,
    active_at: Instant,
    wrote_at: Instant,
    checked_at: Instant,
    grace: Grace,
    /// The kernel's limits are off, so that a process can get to a signal.
    is_lifted: bool,
    mean_work: Duration,
    /// Until the command has ended.
    job: Option<Job>,
    /// Somebody wants this to end, so nothing is waited for once the command has gone.
    is_ending: bool,
    has_warned: bool,
    summary: Summary,
}

impl Supervisor {
    pub fn new(
        settings: &GroupSettings,
        devices: &[Device],
        meter: Meter,
        enclosure: Option<Enclosure>,
        signals: Signals,
    ) -> Supervisor {
        let now = Instant::now();
        let watches = settings.watermark > 0.0 || settings.priority == Priority::Idle;
        Supervisor {
            signals,
            pace: Pace::new(settings, enclosure.is_some()),
            meter,
            holder: Holder::default(),
            summary: Summary { cgroup: enclosure.as_ref().map(|it| it.version), ..Summary::default() },
            enclosure,
            neighbours: watches.then(|| Neighbours::watch(devices)),
            stacked: devices.iter().filter_map(|it| Some((it.number, backing_disk(it)?))).collect(),
            polled_at: now,
            steered_at: now,
            active_at: now,
            wrote_at: now,
            checked_at: now,
            grace: Grace::default(),
            is_lifted: false,
            mean_work: Duration::ZERO,
            job: None,
            is_ending: false,
            has_warned: false,
        }
    }

    /// Sets the first limits, before the command starts.
    pub fn prepare(&mut self) {
        if self.neighbours.is_some() {
            std::thread::sleep(STEER);
        }
        self.steer(Instant::now());
        self.polled_at = Instant::now();
    }

    pub fn supervise(mut self, command: i32) -> Summary {
        self.job = Some(Job::new(command));
        while let Some(job) = &mut self.job {
            self.meter.helper = job.witness();
            self.tick();
        }
        self.active_at = Instant::now();
        self.poll(Instant::now());
        while !self.is_ending && self.meter.pids().next().is_some() && self.active_at.elapsed() < ORPHAN_QUIET
        {
            self.tick();
        }
        if let left @ 1.. = self.meter.pids().count() {
            log::info!("processes that the command left behind are no longer limited: {left}");
        }
        self.drain();
        self.summary
    }

    /// Waits until the caps have caught up with the command, and its data is on the disk.
    fn drain(&mut self) {
        self.summary.dirty_bytes_at_exit = self.meter.writeback.dirty_bytes();
        let debt = Duration::try_from_secs_f64(self.pace.debt_seconds()).unwrap_or_default();
        if !self.is_ending && self.summary.dirty_bytes_at_exit > 0 && debt > Duration::from_millis(200) {
            let megabytes = self.summary.dirty_bytes_at_exit as f64 / 1e6;
            log::info!("the command has ended; waiting for {megabytes:.1} MB that is still dirty");
        }
        let began = Instant::now();
        let left = || debt.saturating_sub(began.elapsed());
        while !self.is_ending && (self.meter.writeback.push(left(), true) || !left().is_zero()) {
            self.holder.hold(BTreeSet::new());
            self.wait(POLL);
        }
        self.summary.held += began.elapsed().min(debt);
        self.summary.dirty_bytes = self.meter.writeback.dirty_bytes();
        self.limit(&Limits::default());
    }

    fn tick(&mut self) {
        let (now, cpu_before) = (Instant::now(), crate::cpu_time());
        self.poll(now);
        if now - self.steered_at >= STEER {
            self.steer(now);
        } else if self.is_lifted {
            self.set_limits(now);
        }
        let wait = Duration::try_from_secs_f64(self.pace.wait_seconds()).unwrap_or(STEER);
        self.meter.writeback.push(wait, false);
        let must_hold = (!wait.is_zero() || self.meter.writeback.is_behind()) && !self.grace.is_on(now);
        let wanted =
            if must_hold { self.meter.active_pids(now, self.holder.held()) } else { BTreeSet::new() };
        let all_held = must_hold && wanted.len() == self.meter.pids().count();
        self.hold(wanted);
        if must_hold {
            self.active_at = now;
        }
        // A writer that has just been released must be watched closely again.
        if must_hold && self.meter.writeback.dirty_bytes() + self.summary.written_bytes > 0 {
            self.wrote_at = now;
        }
        let poll = if now - self.wrote_at < 4 * STEER && !must_hold { WRITER_POLL } else { POLL };
        let pause = if all_held && !wait.is_zero() && !self.is_lifted { wait.min(STEER) } else { poll };
        // One costly look, such as the first, must not leave a writer unwatched.
        self.mean_work = (self.mean_work * 31 + (crate::cpu_time() - cpu_before)) / 32;
        self.wait(pause.max((self.mean_work * REST_PER_WORK).min(STEER)));
    }

    fn hold(&mut self, wanted: BTreeSet<i32>) {
        for (pid, error) in self.holder.hold(wanted) {
            self.warn_once(format_args!("cannot hold process {pid}: {error}"));
        }
    }

    /// Finding out where writes went can take milliseconds, in each of which the writer makes megabytes.
    fn hold_runaways(&mut self, now: Instant, grown: &[Growth]) {
        let written = self.meter.likely_written(grown);
        if written >= RUNAWAY_BYTES && !self.pace.can_write(written) && !self.grace.is_on(now) {
            let writers = grown.iter().filter(|it| it.traffic[Flow::WriteBytes] > 0).map(|it| it.pid);
            let writers = writers.filter(|&pid| pid as u32 != std::process::id());
            self.hold(writers.chain(self.holder.held().iter().copied()).collect());
        }
    }

    fn poll(&mut self, now: Instant) {
        let grown = self.meter.sample(now);
        self.hold_runaways(now, &grown);
        let kernel = self.enclosure.as_mut().map(|enclosure| {
            let disks = enclosure.new_traffic();
            self.meter.used_disks.extend(disks.iter().map(|(number, _)| number));
            let mut total = Traffic::default();
            let own = disks.iter().filter(|(number, _)| !is_below_used(&self.stacked, &self.meter, *number));
            own.for_each(|(_, traffic)| total += *traffic);
            total
        });
        let traffic = self.meter.count(now, grown, kernel);
        let elapsed = now.saturating_duration_since(std::mem::replace(&mut self.polled_at, now));
        let debt = Duration::try_from_secs_f64(self.pace.debt_seconds()).unwrap_or_default();
        self.summary.held += if self.holder.held().is_empty() { elapsed.min(debt) } else { elapsed };
        self.grace.spend(
            now,
            traffic.bytes(),
            self.pace.wait_seconds() == 0.0 && self.holder.held().is_empty(),
        );
        self.pace.set_buffering(self.meter.is_buffering(now));
        self.pace.charge(elapsed.as_secs_f64(), &traffic);
        self.summary.read_bytes += traffic[Flow::ReadBytes];
        self.summary.written_bytes += traffic[Flow::WriteBytes];
        if let Some(neighbours) = &mut self.neighbours {
            neighbours.own += traffic;
        }
        if !traffic.is_empty() || !debt.is_zero() {
            self.active_at = now;
        }
        if traffic[Flow::WriteBytes] > 0 {
            self.wrote_at = now;
        }
    }

    fn steer(&mut self, now: Instant) {
        let seconds = (now - std::mem::replace(&mut self.steered_at, now)).as_secs_f64();
        if let Some(neighbours) = &mut self.neighbours {
            let is_dirty = self.meter.writeback.dirty_bytes() > 0;
            let mut used = self.meter.used_disks.clone();
            used.retain(|&number| !is_below_used(&self.stacked, &self.meter, number));
            let (load, has_company) = neighbours.look(seconds, &used, is_dirty);
            self.pace.steer(seconds, &load, has_company);
        }
        if now - self.checked_at >= CHECK {
            self.enclosure.iter_mut().for_each(Enclosure::inherit);
            self.job.iter_mut().for_each(Job::check_witness);
            self.checked_at = now;
        }
        self.set_limits(now);
    }

    fn set_limits(&mut self, now: Instant) {
        // A process gets to a signal only when its requests have passed the kernel's throttle.
        let is_stuck = |pid| is_dying(pid) || has_pending(pid, &signals::FINAL);
        let is_ending = self.grace.is_on(now) && self.pace.debt_seconds() > 0.0;
        self.is_lifted = self.enclosure.is_some()
            && (is_ending || self.meter.active_pids(now, &BTreeSet::new()).into_iter().any(is_stuck));
        self.limit(&if self.is_lifted { Limits::default() } else { self.pace.limits() });
    }

    fn limit(&mut self, limits: &Limits) {
        let Some(enclosure) = &mut self.enclosure else { return };
        if let Err(error) =
            enclosure.limit(limits, |number| is_below_used(&self.stacked, &self.meter, number))
        {
            self.warn_once(format_args!("cannot set a kernel limit, so tasks are held instead: {error}"));
        }
    }

    /// Sleeps, passing on signals and collecting children meanwhile.
    fn wait(&mut self, pause: Duration) {
        let until = Instant::now() + pause;
        while let Some(signal) = self.signals.wait(until.saturating_duration_since(Instant::now())) {
            if signal.number == libc::SIGCHLD {
                if self.reap() || Instant::now() >= until {
                    return;
                }
                continue;
            }
            self.is_ending |= signal.is_final() && self.job.is_none();
            if signal.is_final() {
                self.grace.grant(Instant::now(), signal.number);
            }
            if let Some(job) = &mut self.job {
                job.pass_on(&signal);
            }
            return;
        }
    }

    /// Returns whether the command has ended.
    fn reap(&mut self) -> bool {
        let command = self.job.as_ref().map(|job| job.command);
        for (pid, status) in self.holder.reap().into_iter().filter(|(pid, _)| Some(*pid) == command) {
            let status = ExitStatus::from_raw(status);
            match status.stopped_signal() {
                Some(libc::SIGSTOP) if self.holder.has_stopped(pid) => {}
                Some(signal) => {
                    self.holder.hold(BTreeSet::new());
                    self.job.iter().for_each(|job| job.follow_stop(signal));
                }
                None => {
                    self.is_ending = status.signal().is_some() || self.grace.is_recent(Instant::now());
                    (self.job, self.summary.status) = (None, status);
                }
            }
        }
        command.is_some() && self.job.is_none()
    }

    fn warn_once(&mut self, message: std::fmt::Arguments<'_>) {
        if !std::mem::replace(&mut self.has_warned, true) {
            log::warn!("{message}");
        }
    }
}

/// The I/O of a loop device is charged again on the disk that holds its file, and must not count twice.
fn is_below_used(stacked: &[(DeviceNumber, DeviceNumber)], meter: &Meter, disk: DeviceNumber) -> bool {
    stacked.iter().any(|(upper, lower)| *lower == disk && meter.used_disks.contains(upper))
}

fn backing_disk(device: &Device) -> Option<DeviceNumber> {
    let location = Topology::system().locate(device.attribute("loop/backing_file")?.as_ref()).ok()?;
    location.limit_devices().first().map(|device| device.number)
}
