//! The loop that paces a running command.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use iofair_disk::{Device, DeviceNumber, Topology};
use iofair_sched::{GroupSettings, Priority};

use super::Summary;
use super::enclosure::Enclosure;
use super::meter::Meter;
use super::neighbours::Neighbours;
use super::signals::{self, Signals};
use crate::plan::Pace;
use crate::tasks::{Holder, is_dying};
use crate::traffic::{Flow, Limits, Traffic};

/// A process can dirty a few megabytes in a millisecond, so that is how often a writer is looked at.
const WRITER_POLL: Duration = Duration::from_millis(1);
const POLL: Duration = Duration::from_millis(3);
const STEER: Duration = Duration::from_millis(50);
/// However many processes there are, watching them takes at most a tenth of the time.
const REST_PER_WORK: u32 = 9;
/// Time in which a command that has been told to end runs without limits.
const GRACE: Duration = Duration::from_millis(250);
/// The grace also ends after this much I/O, since the signal may only ask for a reload.
const GRACE_BYTES: u64 = 2 << 20;
/// A stop this soon after the terminal's is taken for its answer.
const SUSPEND: Duration = Duration::from_secs(2);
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
    lifted_until: Instant,
    grace_bytes: u64,
    suspends_until: Instant,
    mean_work: Duration,
    command: Option<i32>,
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
            lifted_until: now,
            grace_bytes: 0,
            suspends_until: now,
            mean_work: Duration::ZERO,
            command: None,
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
        self.command = Some(command);
        while self.command.is_some() {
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
        }
        let wait = Duration::try_from_secs_f64(self.pace.wait_seconds()).unwrap_or(STEER);
        self.meter.writeback.push(wait, false);
        let must_hold = (!wait.is_zero() || self.meter.writeback.is_behind()) && !self.is_in_grace(now);
        let wanted =
            if must_hold { self.meter.active_pids(now, self.holder.held()) } else { BTreeSet::new() };
        let all_held = must_hold && wanted.len() == self.meter.pids().count();
        for (pid, error) in self.holder.hold(wanted) {
            self.warn_once(format_args!("cannot hold process {pid}: {error}"));
        }
        if must_hold {
            self.active_at = now;
        }
        // A writer that has just been released must be watched closely again.
        if must_hold && self.meter.writeback.dirty_bytes() + self.summary.written_bytes > 0 {
            self.wrote_at = now;
        }
        let poll = if now - self.wrote_at < 4 * STEER && !must_hold { WRITER_POLL } else { POLL };
        let pause = if all_held && !wait.is_zero() { wait.min(STEER) } else { poll };
        // One costly look, such as the first, must not leave a writer unwatched.
        self.mean_work = (self.mean_work * 31 + (crate::cpu_time() - cpu_before)) / 32;
        self.wait(pause.max((self.mean_work * REST_PER_WORK).min(STEER)));
    }

    fn poll(&mut self, now: Instant) {
        let kernel = self.enclosure.as_mut().map(|enclosure| {
            let disks = enclosure.new_traffic();
            self.meter.used_disks.extend(disks.iter().map(|(number, _)| number));
            let mut total = Traffic::default();
            let own = disks.iter().filter(|(number, _)| !is_below_used(&self.stacked, &self.meter, *number));
            own.for_each(|(_, traffic)| total += *traffic);
            total
        });
        let traffic = self.meter.poll(now, kernel);
        let elapsed = now.saturating_duration_since(std::mem::replace(&mut self.polled_at, now));
        let debt = Duration::try_from_secs_f64(self.pace.debt_seconds()).unwrap_or_default();
        self.summary.held += if self.holder.held().is_empty() { elapsed.min(debt) } else { elapsed };
        self.grace_bytes = self.grace_bytes.saturating_sub(traffic.bytes());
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
        // A killed process cannot go before its requests have passed the kernel's throttle.
        let is_lifted =
            self.is_in_grace(now) || self.meter.active_pids(now, &BTreeSet::new()).into_iter().any(is_dying);
        self.limit(&if is_lifted { Limits::default() } else { self.pace.limits() });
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
            self.is_ending |= signal.is_final() && self.command.is_none();
            if signal.is_final() {
                (self.lifted_until, self.grace_bytes) = (Instant::now() + GRACE, GRACE_BYTES);
            } else if signal.number == libc::SIGTSTP {
                self.suspends_until = Instant::now() + SUSPEND;
            }
            match self.command {
                Some(pid) if !signal.reached_command => drop(signals::send(pid, signal.number)),
                _ => {}
            }
            return;
        }
    }

    /// Returns whether the command has ended.
    fn reap(&mut self) -> bool {
        let command = self.command;
        for (_, status) in self.holder.reap().into_iter().filter(|(pid, _)| Some(*pid) == command) {
            let status = ExitStatus::from_raw(status);
            match status.stopped_signal() {
                Some(signal @ (libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU)) => {
                    self.holder.hold(BTreeSet::new());
                    signals::mirror(signal);
                }
                // Programs such as top answer Ctrl-Z by stopping themselves in this way.
                Some(_) if Instant::now() < self.suspends_until => {
                    self.suspends_until = Instant::now();
                    signals::mirror(libc::SIGTSTP);
                }
                Some(_) => {}
                None => {
                    self.is_ending = status.signal().is_some() || Instant::now() < self.lifted_until;
                    (self.command, self.summary.status) = (None, status);
                }
            }
        }
        self.command != command
    }

    fn is_in_grace(&self, now: Instant) -> bool {
        now < self.lifted_until && self.grace_bytes > 0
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
