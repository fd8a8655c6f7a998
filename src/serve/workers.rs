//! All the workers: keeps them running, hears their news, and offers their volumes to clients.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use iofair::policy::Policy;
use iofair::snapshot::{Past, Snapshot};
use iofair_engine::{Acceptor, Bell, Catalog, Tls, TraceRecord};

use super::lock;
use super::volumes::{Standing, Volume};
use super::worker::{ANSWER_PATIENCE, Instance, Worker};
use crate::process::{OWN_PROGRAM, Outbox, Process};
use crate::worker::messages::{Change, News, Order};

const TRACE_PATIENCE: Duration = Duration::from_millis(200);
/// Before the next try, if a worker has died without ever serving.
const START_PAUSE: Duration = Duration::from_secs(1);
/// The way out is given up after the first of these if the disk is hung, and after the second in any case.
const STOP_PATIENCE: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(80));

#[derive(Default)]
pub struct State {
    /// By the name of a disk that it serves or has served.
    pub all: BTreeMap<String, Worker>,
    pub volumes: BTreeMap<String, Volume>,
    pub tls: Option<Tls>,
    pub past: Past,
    pub is_stopping: bool,
    /// For the traces, with the number that were lost.
    records: (Vec<TraceRecord>, u64),
}

pub struct Workers {
    state: Mutex<State>,
    changed: Condvar,
    pub catalog: Arc<Catalog>,
    pub acceptor: Acceptor,
    /// Rings while any disk is in use.
    pub busy: Bell,
}

impl Workers {
    pub fn new() -> io::Result<Arc<Self>> {
        let (catalog, (state, changed)) = (Arc::new(Catalog::default()), Default::default());
        Ok(Arc::new(Self {
            state,
            changed,
            acceptor: Acceptor::start(Arc::clone(&catalog))?,
            catalog,
            busy: Bell::new()?,
        }))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Waits until no worker `is_awaited`, or the deadline.
    pub fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        deadline: Instant,
        is_awaited: impl Fn(&str, &Worker) -> bool,
    ) -> MutexGuard<'a, State> {
        let waits = |state: &mut State| state.all.iter().any(|(name, worker)| is_awaited(name, worker));
        let waited =
            self.changed.wait_timeout_while(state, deadline.saturating_duration_since(Instant::now()), waits);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Starts a process. It is heard once it is [`connect`](Self::connect)ed.
    pub fn start(name: &str, serves_ublk: bool) -> io::Result<Instance> {
        let arguments: Vec<_> =
            ["worker"].into_iter().chain(serves_ublk.then_some("--ublk")).chain([name]).collect();
        Ok(Instance { process: Process::start(OWN_PROGRAM, &arguments)?, serves_ublk, outbox: None })
    }

    /// Call it with the lock held, and give the instance to its worker before letting go.
    pub fn connect(self: &Arc<Self>, name: &str, mut instance: Instance) -> io::Result<Instance> {
        let (workers, name, pid) = (Arc::clone(self), name.to_owned(), instance.process.pid);
        instance.outbox = Some(Outbox::new(&instance.process.link)?);
        instance.process.listen(move |news| match news {
            Some(news) => workers.hear(&name, pid, news),
            None => workers.on_end(&name, pid),
        })?;
        Ok(instance)
    }

    /// Brings what clients are offered up to date.
    pub fn publish(&self, state: &State) {
        let volumes = || state.volumes.iter().filter(|_| !state.is_stopping);
        let offers = volumes().map(|(name, volume)| (name.clone(), volume.offer(name, &state.all)));
        let barred = self.catalog.update(offers.collect(), state.tls.clone());
        state.all.values().for_each(|worker| worker.route.evict(&barred));
        let served =
            volumes().filter(|(name, it)| matches!(it.standing(name, &state.all), Standing::Served(_)));
        self.acceptor
            .serve_vms(served.filter_map(|(name, it)| Some((name.clone(), it.vm_socket.clone()?))).collect());
        self.changed.notify_all();
    }

    pub fn snapshot(&self, policy: &Policy) -> Snapshot {
        let (mut state, now) = (self.lock(), Instant::now());
        state.all.iter_mut().for_each(|(name, worker)| worker.check_on(name));
        let is_asked = |worker: &Worker| worker.talk.snapshot_asked_at.is_some();
        let asked_at = state.all.values().filter_map(|it| it.talk.snapshot_asked_at).max().unwrap_or(now);
        state = self.wait(state, asked_at + ANSWER_PATIENCE, |_, it| is_asked(it) && !it.talk.is_silent);
        state.all.iter_mut().filter(|(_, it)| is_asked(it)).for_each(|(name, worker)| worker.check_on(name));
        self.changed.notify_all();
        let disks: Vec<_> = state.all.values().flat_map(|worker| worker.talk.snapshots.clone()).collect();
        let mut snapshot = Snapshot::gather(policy, &disks);
        for declared in &policy.volumes {
            let (name, Some(volume)) = (&declared.image.name, state.volumes.get(&declared.image.name)) else {
                continue;
            };
            let shown = snapshot.volumes.entry(name.clone()).or_default();
            (shown.group, shown.cache) = (declared.group.clone(), declared.cache().into());
            volume.show(name, &state.all, shown);
            if volume.worker(&state.all).is_some_and(Worker::is_unresponsive) {
                snapshot.disks.entry(shown.disk.clone()).or_default().hung = true;
            }
        }
        state.past.add_to(&mut snapshot);
        snapshot
    }

    /// Has the workers record requests, and returns what they have since the last call, and how many they lost.
    pub fn trace(&self) -> (Vec<TraceRecord>, u64) {
        let mut state = self.lock();
        let is_late: Vec<_> =
            state.all.iter().filter(|(_, it)| it.talk.awaits_records).map(|(name, _)| name.clone()).collect();
        for worker in state.all.values_mut().filter(|it| it.current.is_some() && !it.talk.awaits_records) {
            worker.talk.awaits_records = true;
            worker.send(Order::Trace);
        }
        let is_awaited =
            |name: &str, it: &Worker| it.talk.awaits_records && !is_late.iter().any(|late| late == name);
        std::mem::take(&mut self.wait(state, Instant::now() + TRACE_PATIENCE, is_awaited).records)
    }

    pub fn end_trace(&self) {
        self.lock().all.values().for_each(|worker| worker.send(Order::EndTrace));
    }

    /// Has each answer its clients, flush and end. One that does not is killed.
    pub fn stop(&self) -> Result<(), String> {
        let (mut state, began) = (self.lock(), Instant::now());
        state.is_stopping = true;
        self.publish(&state);
        state.all.values().for_each(|worker| worker.send(Order::Change(Change::Stop)));
        state = self.wait(state, began + STOP_PATIENCE.0, |_, it| it.current.is_some());
        while state.all.values().any(|it| it.current.is_some() && !it.is_unresponsive())
            && began.elapsed() < STOP_PATIENCE.1
        {
            // One that has been stopped by a signal does not say that it is hung.
            state.all.iter_mut().for_each(|(name, worker)| worker.check_on(name));
            state = self.wait(state, Instant::now() + ANSWER_PATIENCE, |_, it| it.current.is_some());
        }
        let failure = |(name, worker): (String, Worker)| {
            let lost = || format!("disk {name} has not answered, so what was not flushed there may be lost");
            worker
                .talk
                .stopped
                .unwrap_or_else(|| worker.served.is_empty().then_some(()).ok_or_else(lost))
                .err()
        };
        let failures: Vec<_> = std::mem::take(&mut state.all).into_iter().filter_map(failure).collect();
        if failures.is_empty() { Ok(()) } else { Err(failures.join("; ")) }
    }

    fn hear(&self, name: &str, pid: i32, news: News) {
        let opened = matches!(news, News::AskOpenedDevices).then(iofair_engine::opened_devices);
        let state = &mut *self.lock();
        let Some(worker) = state.all.get_mut(name).filter(|worker| worker.has(pid)) else { return };
        match news {
            News::Closed(id) => {
                worker.route.remove(id);
                self.catalog.close([id]);
            }
            News::Busy => self.busy.ring(),
            News::Hung(is_hung) => worker.note_response(name, |it| it.is_hung = is_hung),
            News::AskOpenedDevices => {
                let asker = worker.current.iter().chain(&worker.previous).find(|it| it.process.pid == pid);
                asker.zip(opened).into_iter().for_each(|(it, ids)| it.send(Order::OpenedDevices(ids)));
            }
            _ if !worker.is_current(pid) => {}
            News::Snapshot(snapshots) => {
                worker.note_response(name, |it| it.talk.is_silent = snapshots.is_none());
                worker.talk.snapshot_asked_at = None;
                snapshots.into_iter().for_each(|snapshots| worker.talk.snapshots = snapshots);
            }
            News::Records(records, lost) => {
                worker.talk.awaits_records = false;
                state.records.0.extend(records);
                state.records.1 += lost;
            }
            News::Deleted(names) => {
                for name in names.difference(&worker.deleted) {
                    log::error!(
                        "volume {name:?}: its image has been deleted; copy its data out before it is closed"
                    );
                }
                worker.deleted = names;
            }
            News::Prepared(prepared) => worker.talk.prepared = Some(prepared),
            News::Done(number, outcome) => {
                if let Some(outcome) = &outcome {
                    outcome.failures.values().for_each(|failure| log::error!("{failure}"));
                    outcome.warnings.iter().for_each(|warning| log::warn!("{warning}"));
                    state.past.add(&outcome.gone);
                }
                worker.on_done(number, outcome);
                worker.catch_up();
                // Dropping it ends the process, which has nothing left to flush.
                if worker.is_idle() && worker.wanted.volumes.is_empty() {
                    self.catalog.close(worker.switch(None));
                    state.all.remove(name);
                }
                self.publish(state);
            }
            News::TookOver(tickets, last_snapshots) => {
                self.catalog.close(worker.talk.inherited.take().unwrap_or_default());
                worker.route.add(tickets.iter().map(|ticket| ticket.id));
                self.catalog.restore(tickets);
                let known = std::mem::take(&mut worker.talk.snapshots);
                state.past.add(if last_snapshots.is_empty() { &known } else { &last_snapshots });
                worker.note_response(name, |it| (it.is_hung, it.talk.is_silent) = (false, false));
                worker.catch_up();
                worker.talk.snapshot_asked_at.iter().for_each(|_| worker.send(Order::Snapshot));
                self.publish(state);
            }
            News::Stopped(flushed) => worker.talk.stopped = Some(flushed),
        }
        self.changed.notify_all();
    }

    fn on_end(self: &Arc<Self>, name: &str, pid: i32) {
        let mut guard = self.lock();
        let state = &mut *guard;
        let Some(worker) = state.all.get_mut(name).filter(|worker| worker.has(pid)) else { return };
        let previous = worker.previous.take();
        if state.is_stopping && worker.is_current(pid) {
            worker.current = None;
        }
        if !worker.is_current(pid) {
            return self.changed.notify_all();
        }
        let (inherited, has_served) = (worker.talk.inherited.take(), worker.applied > 0);
        let snapshots = std::mem::take(&mut worker.talk.snapshots);
        // Unless the other had let go, it is taking its clients back.
        self.catalog.close(worker.switch(previous.filter(|_| inherited.is_some())));
        worker.route.add(inherited.into_iter().flatten());
        if worker.current.is_some() {
            worker.catch_up();
            return self.publish(state);
        }
        log::error!("the worker for disk {name} has died, and is started again");
        self.catalog.close(worker.switch(None));
        state.past.add(&snapshots);
        (worker.applied, worker.is_hung) = (0, false);
        self.publish(state);
        drop(guard);
        std::thread::sleep(if has_served { Duration::ZERO } else { START_PAUSE });
        while let Err(error) = self.revive(name) {
            log::error!("cannot start the worker for disk {name}: {error}");
            std::thread::sleep(START_PAUSE);
        }
    }

    fn revive(self: &Arc<Self>, name: &str) -> io::Result<()> {
        let is_dead = |worker: &&mut Worker| worker.current.is_none();
        let wants_ublk = |worker: &mut Worker| worker.wanted.volumes.iter().any(|volume| volume.ublk);
        let Some(serves_ublk) = self.lock().all.get_mut(name).filter(is_dead).map(wants_ublk) else {
            return Ok(());
        };
        let instance = Self::start(name, serves_ublk)?;
        let mut state = self.lock();
        let is_stopping = state.is_stopping;
        let instance = self.connect(name, instance)?;
        if let Some(worker) = state.all.get_mut(name).filter(is_dead).filter(|_| !is_stopping) {
            worker.switch(Some(instance));
            worker.catch_up();
        }
        Ok(())
    }
}
