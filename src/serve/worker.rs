//! One worker as the supervisor sees it: its process, what it is to serve, and what it last said.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use iofair_engine::{Client, Destination, DiskSnapshot};
use iofair_link::Link;
use serde::{Deserialize, Serialize};

use super::lock;
use crate::process::{Outbox, Process};
use crate::worker::messages::{Change, Order, Outcome, Setup};

/// A worker that takes longer to give its figures is taken for hung.
pub const ANSWER_PATIENCE: Duration = Duration::from_millis(1400);

/// One process of a worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct Instance {
    pub process: Process,
    pub serves_ublk: bool,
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

/// The way for its clients. It has a lock of its own, as the catalog calls it.
#[derive(Default)]
pub struct Route(Mutex<Clients>);

#[derive(Default)]
struct Clients {
    outbox: Option<Outbox<Order>>,
    /// Their tickets, and whether each has been told to leave.
    tickets: BTreeMap<u64, bool>,
}

impl Destination for Route {
    fn adopt(&self, since: u64, client: Client) -> bool {
        let Clients { outbox: Some(outbox), tickets } = &mut *lock(&self.0) else { return false };
        tickets.insert(client.ticket.id, false);
        outbox.send(Order::Adopt(since, client));
        true
    }
}

impl Route {
    /// Sends new clients to this process. Returns the tickets of the earlier ones.
    fn switch(&self, instance: Option<&Instance>) -> Vec<u64> {
        let clients = Clients { outbox: instance.and_then(|it| it.outbox.clone()), tickets: BTreeMap::new() };
        std::mem::replace(&mut *lock(&self.0), clients).tickets.into_keys().collect()
    }

    pub fn add(&self, ids: impl IntoIterator<Item = u64>) {
        lock(&self.0).tickets.extend(ids.into_iter().map(|id| (id, false)));
    }

    pub fn remove(&self, id: u64) {
        lock(&self.0).tickets.remove(&id);
    }

    pub fn evict(&self, ids: &[u64]) {
        let Clients { outbox: Some(outbox), tickets } = &mut *lock(&self.0) else { return };
        let is_news = |id: &u64| tickets.get_mut(id).is_some_and(|told| !std::mem::replace(told, true));
        let ids: BTreeSet<_> = ids.iter().copied().filter(is_news).collect();
        if !ids.is_empty() {
            outbox.send(Order::Evict(ids));
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Worker {
    /// `None` between a death and the next start.
    pub current: Option<Instance>,
    /// While it is handing over to the current one.
    pub previous: Option<Instance>,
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
    pub talk: Talk,
}

/// What is under way with the current process.
#[derive(Clone, Default)]
pub struct Talk {
    /// The number of the last setup that it has dealt with, and of one that it has been sent since.
    done: u64,
    pending: Option<u64>,
    pub prepared: Option<Result<BTreeMap<String, String>, String>>,
    pub warnings: Vec<String>,
    /// While it is taking over: the tickets of its predecessor's clients.
    pub inherited: Option<Vec<u64>>,
    pub snapshots: Vec<DiskSnapshot>,
    pub snapshot_asked_at: Option<Instant>,
    /// Its last answer to that was late, or lacked a disk.
    pub is_silent: bool,
    pub awaits_records: bool,
    pub stopped: Option<Result<(), String>>,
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

    pub fn is_unresponsive(&self) -> bool {
        self.is_hung || self.talk.is_silent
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
        match self.talk.snapshot_asked_at {
            Some(at) if at.elapsed() >= ANSWER_PATIENCE => {
                self.note_response(name, |it| it.talk.is_silent = true)
            }
            None if self.current.is_some() => {
                self.talk.snapshot_asked_at = Some(Instant::now());
                // One that is taking over is asked when it has.
                if self.talk.inherited.is_none() {
                    self.send(Order::Snapshot);
                }
            }
            _ => {}
        }
    }

    /// Whether it runs, and has nothing that it has yet to deal with.
    pub fn is_idle(&self) -> bool {
        self.current.is_some() && self.talk.pending.is_none() && self.talk.inherited.is_none()
    }

    pub fn is_preparing(&self, number: u64) -> bool {
        self.talk.pending == Some(number)
    }

    /// Goes on with another process, or none. Returns the tickets of the earlier one's clients.
    pub fn switch(&mut self, instance: Option<Instance>) -> Vec<u64> {
        (self.current, self.talk) = (instance, Talk::default());
        self.route.switch(self.current.as_ref())
    }

    /// Has the current process hand over to this one.
    pub fn replace(&mut self, successor: Instance) -> io::Result<()> {
        let (one, other) = Link::pair()?;
        successor.send(Order::Change(Change::TakeOver(other)));
        let snapshots = std::mem::take(&mut self.talk.snapshots);
        self.previous = self.current.take();
        // First, so that no client is sent to a process that has stopped taking them.
        self.talk.inherited = Some(self.switch(Some(successor)));
        self.talk.snapshots = snapshots;
        if let Some(previous) = &self.previous {
            previous.send(Order::Change(Change::HandOver(one)));
        }
        Ok(())
    }

    pub fn prepare(&mut self, setup: &Setup) {
        self.talk.prepared = None;
        self.begin(setup.number, Change::Prepare(setup.clone()));
    }

    /// Changes only the groups, if it has all else that is wanted.
    pub fn regroup(&mut self, setup: Setup) {
        if self.is_idle() && self.talk.done >= self.wanted.number {
            self.begin(setup.number, Change::Regroup(setup.number, Arc::clone(&setup.groups)));
        }
        self.wanted = setup;
    }

    /// Sends what is wanted, if it lacks that and is free to take it.
    pub fn catch_up(&mut self) {
        if self.is_idle() && self.talk.done < self.wanted.number {
            self.begin(self.wanted.number, Change::Apply(self.wanted.clone()));
        }
    }

    pub fn on_done(&mut self, number: u64, outcome: Option<Outcome>) {
        if self.talk.pending.take_if(|pending| *pending == number).is_none() {
            return;
        }
        self.talk.done = number;
        let Some(Outcome { served, failures, warnings, plans, .. }) = outcome else { return };
        (self.applied, self.served, self.failures, self.talk.warnings) = (number, served, failures, warnings);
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
            self.talk.pending = Some(number);
            self.send(Order::Change(change));
        }
    }
}
