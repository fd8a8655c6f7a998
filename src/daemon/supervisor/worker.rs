//! One worker as the supervisor sees it: its process, what it is to serve, and what it last said.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use iofair_disk::Location;
use iofair_engine::{DiskStats, Learned};
use iofair_link::Link;
use serde::{Deserialize, Serialize};

use super::route::{Held, Route};
use crate::daemon::process::{Outbox, Process};
use crate::daemon::worker::messages::{Change, Order, Outcome, Setup};

/// A worker that takes longer to give its figures is taken for hung.
pub const ANSWER_PATIENCE: Duration = Duration::from_millis(1400);

/// What was learned of a disk that is in use is saved this long after its first use, and then at this interval.
const SAVE_INTERVALS: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(600));

/// One process of a worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct Instance {
    pub process: Process,
    pub serves_ublk: bool,
    /// It was not started by a program before this one.
    #[serde(skip)]
    pub is_of_this_program: bool,
    #[serde(skip)]
    pub outbox: Option<Outbox<Order>>,
}

impl Instance {
    pub fn send(&self, order: Order) {
        if let Some(outbox) = &self.outbox {
            outbox.send(order);
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Worker {
    /// `None` between a death and the next start.
    pub current: Option<Instance>,
    /// Until the current one has said that it serves the disk. The previous one may have ended before that.
    pub is_taking_over: bool,
    pub previous: Option<Instance>,
    /// A new process is to take over once the disk answers, and this says whether that serves ublk.
    pub renewal: Option<bool>,
    /// The number of the last setup that the current one has dealt with, and of one that it has been sent since.
    done: u64,
    pending: Option<u64>,
    pub wanted: Setup,
    /// The number of the last setup that changed its volumes, and what came of that.
    pub applied: u64,
    pub served: BTreeMap<String, u64>,
    pub failures: BTreeMap<String, String>,
    pub deleted: BTreeSet<String>,
    pub is_hung: bool,
    #[serde(skip)]
    pub route: Arc<Route>,
    #[serde(skip)]
    pub session: Session,
}

/// What is under way with the current process. It starts afresh with the next, and after a restart.
#[derive(Clone, Default)]
pub struct Session {
    pub prepared: Option<Result<BTreeMap<String, String>, String>>,
    pub warnings: Vec<String>,
    /// It has been asked to say when its disk answers, for a renewal.
    pub awaits_disk: bool,
    pub stats: Vec<DiskStats>,
    pub stats_asked_at: Option<Instant>,
    /// Its last answer to that was late, or lacked a disk.
    pub is_silent: bool,
    pub awaits_records: bool,
    pub keeps_decisions: bool,
    /// When it last said that its disk is in use and answers.
    pub worked_at: Option<Instant>,
    pub stopped: Option<Result<(), String>>,
    next_save: Option<Instant>,
}

impl Session {
    /// The disk is in use. Returns whether it is time to save what was learned of it.
    fn is_save_due(&mut self, now: Instant) -> bool {
        let is_due = now >= *self.next_save.get_or_insert(now + SAVE_INTERVALS.0);
        if is_due {
            self.next_save = Some(now + SAVE_INTERVALS.1);
        }
        is_due
    }
}

impl Worker {
    pub fn has(&self, pid: i32) -> bool {
        self.is_current(pid) || self.previous.as_ref().is_some_and(|it| it.process.pid == pid)
    }

    pub fn is_current(&self, pid: i32) -> bool {
        self.current.as_ref().is_some_and(|it| it.process.pid == pid)
    }

    pub fn send(&self, order: Order) {
        if let Some(instance) = &self.current {
            instance.send(order);
        }
    }

    pub fn wants_ublk(&self) -> bool {
        self.wanted.volumes.iter().any(|volume| volume.ublk)
    }

    pub fn is_unresponsive(&self) -> bool {
        self.is_hung || self.session.is_silent
    }

    /// Makes a change to whether it responds, and logs it.
    pub fn note_response(&mut self, name: &str, change: impl FnOnce(&mut Worker)) {
        let was_unresponsive = self.is_unresponsive();
        change(self);
        match (was_unresponsive, self.is_unresponsive()) {
            (false, true) => {
                let volumes = &self.wanted.volumes;
                let names: Vec<_> =
                    volumes.iter().take(8).map(|it| format!("{:?}", it.plan.spec.name)).collect();
                let more = if volumes.len() > names.len() { " and more" } else { "" };
                let waiting = (!names.is_empty())
                    .then(|| format!("; requests wait for volume {}{more}", names.join(", ")));
                log::error!("disk {name} does not answer{}", waiting.unwrap_or_default());
            }
            (true, false) => log::info!("disk {name} answers again"),
            _ => {}
        }
    }

    /// Asks for its figures, or notes that it is late with them.
    pub fn check_on(&mut self, name: &str) {
        match self.session.stats_asked_at {
            Some(at) if at.elapsed() >= ANSWER_PATIENCE => {
                self.note_response(name, |it| it.session.is_silent = true)
            }
            None if self.current.is_some() => {
                self.session.stats_asked_at = Some(Instant::now());
                // One that is taking over is asked when it has.
                if !self.is_taking_over {
                    self.send(Order::Stats);
                }
            }
            _ => {}
        }
    }

    /// Its disk is in use.
    pub fn on_busy(&mut self, now: Instant) {
        self.session.worked_at = (!self.is_hung).then_some(now).or(self.session.worked_at);
        if self.current.as_ref().is_some_and(|it| it.is_of_this_program) && self.session.is_save_due(now) {
            self.send(Order::Learned);
        }
    }

    /// Keeps it for the next process too, in case this one dies.
    pub fn on_learned(&mut self, learned: Learned) {
        Arc::make_mut(&mut self.wanted.learned).extend(learned);
    }

    /// The latest that is known of each of its disks.
    pub fn learned(&self) -> impl Iterator<Item = (Location, Vec<u8>)> {
        self.wanted.learned.iter().filter_map(|(disk, learned)| {
            let volume = self.wanted.volumes.iter().find(|volume| volume.plan.disk == *disk)?;
            Some((volume.plan.location.clone(), learned.clone()))
        })
    }

    /// Whether it runs, and has nothing that it has yet to deal with.
    pub fn is_idle(&self) -> bool {
        self.current.is_some() && self.pending.is_none() && !self.is_taking_over
    }

    pub fn is_preparing(&self, number: u64) -> bool {
        self.pending == Some(number)
    }

    /// Goes on with another process, which has no clients, or with none. Returns the tickets that have ended.
    pub fn switch(&mut self, instance: Option<Instance>) -> Vec<u64> {
        self.talk_to(instance);
        self.renewal = None;
        self.end_handover(|_| false)
    }

    /// Has the current process hand over to this one.
    pub fn begin_handover(&mut self, successor: Instance) -> io::Result<()> {
        let (one, other) = Link::pair()?;
        // First, so that no client is sent to a process that has stopped taking them.
        self.route.hold(Held::new());
        self.send(Order::Change(Change::HandOver(one)));
        successor.send(Order::Change(Change::TakeOver(other)));
        (self.previous, self.is_taking_over) = (self.talk_to(Some(successor)), true);
        Ok(())
    }

    /// The current process serves the disk, and has the clients that it `keeps`. Returns the others' tickets.
    pub fn end_handover(&mut self, keeps: impl Fn(u64) -> bool) -> Vec<u64> {
        (self.previous, self.is_taking_over) = (None, false);
        self.route.open(self.current.as_ref().and_then(|it| it.outbox.clone()), keeps)
    }

    /// Returns the process that was current.
    pub fn talk_to(&mut self, instance: Option<Instance>) -> Option<Instance> {
        let stats = std::mem::take(&mut self.session.stats);
        (self.done, self.pending, self.session) = (0, None, Session { stats, ..Session::default() });
        std::mem::replace(&mut self.current, instance)
    }

    /// Has a new process take over, as soon as that holds up no client for long.
    pub fn renew(&mut self, serves_ublk: bool) {
        self.renewal = Some(serves_ublk || self.renewal == Some(true));
        self.catch_up();
    }

    pub fn prepare(&mut self, setup: &Setup) {
        self.session.prepared = None;
        self.begin(setup.number, Change::Prepare(setup.clone()));
    }

    /// Changes only the groups, if it has all else that is wanted.
    pub fn regroup(&mut self, setup: Setup) {
        if self.is_idle() && self.done >= self.wanted.number {
            self.begin(setup.number, Change::Regroup(setup.number, Arc::clone(&setup.groups)));
        }
        self.wanted = setup;
    }

    /// Sends what is wanted, if it lacks that and is free to take it.
    pub fn catch_up(&mut self) {
        if self.is_idle() && self.done < self.wanted.number {
            self.begin(self.wanted.number, Change::Apply(self.wanted.clone()));
        }
        if self.is_idle() && self.renewal.is_some() && !std::mem::replace(&mut self.session.awaits_disk, true)
        {
            self.send(Order::AwaitDisk);
        }
    }

    pub fn on_done(&mut self, number: u64, outcome: Option<Outcome>) {
        if self.pending.take_if(|pending| *pending == number).is_none() {
            return;
        }
        self.done = number;
        let Some(Outcome { served, failures, warnings, plans, .. }) = outcome else { return };
        (self.applied, self.served, self.failures, self.session.warnings) =
            (number, served, failures, warnings);
        let mut plans: BTreeMap<_, _> =
            plans.into_iter().map(|plan| (plan.spec.name.clone(), plan)).collect();
        // Or else the next process would create the image again.
        for volume in Arc::make_mut(&mut self.wanted.volumes) {
            if let Some(plan) = plans.remove(&volume.plan.spec.name).filter(|it| it.spec == volume.plan.spec)
            {
                volume.plan = plan;
            }
        }
    }

    fn begin(&mut self, number: u64, change: Change) {
        if self.is_idle() {
            (self.pending, self.session.awaits_disk) = (Some(number), false);
            self.send(Order::Change(change));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_disk_is_saved_soon_and_then_seldom() {
        let (mut session, start) = (Session::default(), Instant::now());
        let saves: Vec<_> =
            (0..1800).filter(|second| session.is_save_due(start + Duration::from_secs(*second))).collect();
        assert_eq!(saves, [60, 660, 1260]);
    }
}
