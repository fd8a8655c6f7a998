//! All the workers: keeps them running, hears their news, and offers their volumes to clients.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use iofair::policy::{Policy, cache_name};
use iofair::status::{Past, Status};
use iofair_disk::Plan;
use iofair_engine::{Acceptor, Bell, Catalog, Tls};

use super::recorded::Batch;
use super::volumes::{Volume, VolumeState};
use super::worker::{ANSWER_PATIENCE, Instance, Worker};
use super::{file_requests, lock};
use crate::daemon::process::{OWN_PROGRAM, Outbox, Process};
use crate::daemon::worker::messages::{Change, News, Order};

const TRACE_PATIENCE: Duration = Duration::from_millis(200);
/// Before the next try, if a worker has died without ever serving.
const START_PAUSE: Duration = Duration::from_secs(1);
/// On the way out, a worker is given up when its disk has done nothing for this long.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct State {
    /// By the name of a disk that it serves or has served.
    pub all: BTreeMap<String, Worker>,
    pub volumes: BTreeMap<String, Volume>,
    pub tls: Option<Tls>,
    pub past: Past,
    pub is_stopping: bool,
    records: Batch,
}

impl State {
    /// Those that the workers are to serve.
    pub fn plans(&self) -> impl Iterator<Item = &Plan> {
        self.all.values().flat_map(|worker| worker.wanted.volumes.iter().map(|volume| &volume.plan))
    }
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
    fn start(name: &str, serves_ublk: bool) -> io::Result<Instance> {
        let arguments: Vec<_> =
            ["worker"].into_iter().chain(serves_ublk.then_some("--ublk")).chain([name]).collect();
        Ok(Instance {
            process: Process::start(OWN_PROGRAM, &arguments)?,
            serves_ublk,
            is_of_this_program: true,
            outbox: None,
        })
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
            volumes().filter(|(name, it)| matches!(it.state(name, &state.all), VolumeState::Served(_)));
        self.acceptor
            .serve_vms(served.filter_map(|(name, it)| Some((name.clone(), it.vm_socket.clone()?))).collect());
        self.changed.notify_all();
    }

    /// Asks the workers for their figures.
    pub fn refresh(&self) -> MutexGuard<'_, State> {
        let (mut state, now) = (self.lock(), Instant::now());
        state.all.iter_mut().for_each(|(name, worker)| worker.check_on(name));
        let is_asked = |worker: &Worker| worker.session.stats_asked_at.is_some();
        let asked_at = state.all.values().filter_map(|it| it.session.stats_asked_at).max().unwrap_or(now);
        state = self.wait(state, asked_at + ANSWER_PATIENCE, |_, it| is_asked(it) && !it.session.is_silent);
        state.all.iter_mut().filter(|(_, it)| is_asked(it)).for_each(|(name, worker)| worker.check_on(name));
        self.changed.notify_all();
        state
    }

    pub fn status(&self, policy: &Policy) -> Status {
        let state = self.refresh();
        let disks: Vec<_> = state.all.values().flat_map(|worker| worker.session.stats.clone()).collect();
        let mut status = Status::gather(policy, &disks);
        let cached = policy.volumes.iter().filter(|it| it.writeback && !it.image.is_shared);
        let cached: BTreeSet<_> = cached.map(|it| it.image.name.as_str()).collect();
        for (name, group) in policy.exports() {
            let Some(volume) = state.volumes.get(name) else { continue };
            let shown = status.volumes.entry(name.to_owned()).or_default();
            (shown.group, shown.cache) = (group.to_owned(), cache_name(cached.contains(name)).into());
            volume.show(name, &state.all, shown);
            if volume.worker(&state.all).is_some_and(Worker::is_unresponsive) {
                status.disks.entry(shown.disk.clone()).or_default().hung = true;
            }
        }
        state.past.add_to(&mut status);
        status
    }

    /// Has the workers record requests, and returns what they have since the last call.
    pub fn trace(&self, with_decisions: bool) -> Batch {
        let mut state = self.lock();
        let is_late: Vec<_> = state
            .all
            .iter()
            .filter(|(_, it)| it.session.awaits_records)
            .map(|(name, _)| name.clone())
            .collect();
        for worker in state.all.values_mut().filter(|it| it.current.is_some() && !it.session.awaits_records) {
            if std::mem::replace(&mut worker.session.keeps_decisions, with_decisions) != with_decisions {
                worker.send(Order::KeepDecisions(with_decisions));
            }
            worker.session.awaits_records = true;
            worker.send(Order::Trace);
        }
        let is_awaited =
            |name: &str, it: &Worker| it.session.awaits_records && !is_late.iter().any(|late| late == name);
        std::mem::take(&mut self.wait(state, Instant::now() + TRACE_PATIENCE, is_awaited).records)
    }

    pub fn end_trace(&self) {
        for worker in self.lock().all.values_mut() {
            worker.session.keeps_decisions = false;
            worker.send(Order::EndTrace);
        }
    }

    /// Has each answer its clients, flush and end. One that does not is killed.
    pub fn stop(&self) -> Result<(), String> {
        let (mut state, began) = (self.lock(), Instant::now());
        state.is_stopping = true;
        self.publish(&state);
        state.all.values().for_each(|worker| worker.send(Order::Change(Change::Stop)));
        let deadline = |it: &Worker| it.session.worked_at.map_or(began, |at| at.max(began)) + STOP_PATIENCE;
        let is_awaited = |it: &Worker| it.current.is_some() && Instant::now() < deadline(it);
        while let Some(next) = state.all.values().filter(|it| is_awaited(it)).map(deadline).min() {
            state = self.wait(state, next, |_, it| is_awaited(it));
        }
        let failure = |(name, worker): (String, Worker)| {
            let lost = || format!("disk {name} has not answered, so what was not flushed there may be lost");
            worker
                .session
                .stopped
                .unwrap_or_else(|| worker.served.is_empty().then_some(()).ok_or_else(lost))
                .err()
        };
        let learned = state.all.values().flat_map(Worker::learned).collect();
        let failures: Vec<_> = std::mem::take(&mut state.all).into_iter().filter_map(failure).collect();
        drop(state);
        file_requests::save_learned(learned);
        if failures.is_empty() { Ok(()) } else { Err(failures.join("; ")) }
    }

    fn hear(self: &Arc<Self>, name: &str, pid: i32, news: News) {
        let opened = matches!(news, News::AskOpenedDevices).then(iofair_engine::opened_devices);
        let state = &mut *self.lock();
        let Some(worker) = state.all.get_mut(name).filter(|worker| worker.has(pid)) else { return };
        match news {
            News::Closed(id) => {
                worker.route.remove(id);
                self.catalog.close([id]);
            }
            News::Busy => {
                worker.on_busy(Instant::now());
                self.busy.ring();
            }
            News::Hung(is_hung) => worker.note_response(name, |it| it.is_hung = is_hung),
            News::AskOpenedDevices => {
                let asker = worker.current.iter().chain(&worker.previous).find(|it| it.process.pid == pid);
                asker.zip(opened).into_iter().for_each(|(it, ids)| it.send(Order::OpenedDevices(ids)));
            }
            _ if !worker.is_current(pid) => {}
            News::Stats(stats) => {
                worker.note_response(name, |it| it.session.is_silent = stats.is_none());
                worker.session.stats_asked_at = None;
                stats.into_iter().for_each(|stats| worker.session.stats = stats);
            }
            News::Learned(learned) => {
                worker.on_learned(learned);
                // On the way out, all are saved together.
                if !state.is_stopping {
                    let disks = worker.learned().collect();
                    self.in_background(name, move |_, _| file_requests::save_learned(disks));
                }
            }
            News::Records(records, lost) => {
                worker.session.awaits_records = false;
                state.records.requests.extend(records);
                state.records.lost.requests += lost;
            }
            News::Decisions(decisions, lost) => {
                state.records.decisions.extend(decisions);
                state.records.lost.decisions += lost;
            }
            News::Deleted(names) => {
                for name in names.difference(&worker.deleted) {
                    log::error!(
                        "volume {name:?}: its image has been deleted; copy its data out before it is closed"
                    );
                }
                worker.deleted = names;
            }
            News::Prepared(prepared) => worker.session.prepared = Some(prepared),
            News::Done(number, outcome) => {
                if let Some(outcome) = &outcome {
                    outcome.failures.values().for_each(|failure| log::error!("{failure}"));
                    outcome.warnings.iter().for_each(|warning| log::warn!("{warning}"));
                    state.past.add(&outcome.gone);
                }
                worker.on_done(number, outcome);
                state.drop_refused_snapshots(name);
                let Some(worker) = state.all.get_mut(name) else { return };
                worker.catch_up();
                // Dropping it ends the process, which has nothing left to flush.
                if worker.is_idle() && worker.wanted.volumes.is_empty() {
                    self.catalog.close(worker.switch(None));
                    state.all.remove(name);
                }
                self.publish(state);
            }
            News::TookOver(tickets, last_stats) => {
                let ended = worker.end_handover(|id| tickets.contains(&id));
                // Its predecessor has died before it could hand anything over.
                if last_stats.is_empty() {
                    self.catalog.cut_off(ended);
                    state.on_worker_died(name);
                } else {
                    self.catalog.close(ended);
                }
                let Some(worker) = state.all.get_mut(name) else { return };
                let known = std::mem::take(&mut worker.session.stats);
                state.past.add(if last_stats.is_empty() { &known } else { &last_stats });
                worker.note_response(name, |it| (it.is_hung, it.session.is_silent) = (false, false));
                worker.catch_up();
                worker.session.stats_asked_at.iter().for_each(|_| worker.send(Order::Stats));
                self.publish(state);
            }
            News::DiskAnswered => {
                if let Some(serves_ublk) = worker.renewal {
                    self.in_background(name, move |workers, name| {
                        workers.start_successor(name, pid, serves_ublk)
                    });
                }
            }
            News::Declined => worker.renew(worker.current.as_ref().is_some_and(|it| it.serves_ublk)),
            News::Stopped(flushed) => worker.session.stopped = Some(flushed),
        }
        self.changed.notify_all();
    }

    fn on_end(self: &Arc<Self>, name: &str, pid: i32) {
        let state = &mut *self.lock();
        let Some(worker) = state.all.get_mut(name).filter(|worker| worker.has(pid)) else { return };
        let previous = worker.previous.take();
        if !worker.is_current(pid) {
            return;
        }
        if previous.is_some() {
            // Unless it had let go, it is taking its clients back.
            worker.talk_to(previous);
            worker.end_handover(|_| true);
            if state.is_stopping { worker.send(Order::Change(Change::Stop)) } else { worker.catch_up() }
        } else if state.is_stopping {
            worker.current = None;
        } else {
            log::error!("the worker for disk {name} has died, and is started again");
            self.catalog.cut_off(worker.switch(None));
            state.past.add(&std::mem::take(&mut worker.session.stats));
            self.revive_after(name, if worker.applied > 0 { Duration::ZERO } else { START_PAUSE });
            (worker.applied, worker.is_hung) = (0, false);
            state.on_worker_died(name);
        }
        self.publish(state);
    }

    /// For what waits for another process, which those who hear news must not.
    fn in_background(self: &Arc<Self>, name: &str, work: impl FnOnce(&Arc<Self>, &str) + Send + 'static) {
        let (workers, name) = (Arc::clone(self), name.to_owned());
        std::thread::spawn(move || work(&workers, &name));
    }

    fn start_successor(self: &Arc<Self>, name: &str, predecessor: i32, serves_ublk: bool) {
        let started = Self::start(name, serves_ublk);
        let mut state = self.lock();
        let (successor, is_stopping) = (started.and_then(|it| self.connect(name, it)), state.is_stopping);
        let Some(worker) = state.all.get_mut(name).filter(|it| it.is_current(predecessor) && !is_stopping)
        else {
            return;
        };
        worker.session.awaits_disk = false;
        if worker.is_idle() && worker.renewal.take_if(|wanted| *wanted == serves_ublk).is_some() {
            if let Err(error) = successor.and_then(|it| worker.begin_handover(it)) {
                log::error!("cannot start a new worker for disk {name}: {error}");
            }
        } else {
            worker.catch_up();
        }
        self.changed.notify_all();
    }

    /// Keeps trying until the worker has a process.
    pub fn revive_after(self: &Arc<Self>, name: &str, pause: Duration) {
        self.in_background(name, move |workers, name| {
            std::thread::sleep(pause);
            let wants_ublk = || workers.lock().all.get(name).is_some_and(Worker::wants_ublk);
            while let Err(error) = workers.revive(name, wants_ublk()) {
                log::error!("cannot start the worker for disk {name}: {error}");
                std::thread::sleep(START_PAUSE);
            }
        });
    }

    /// Starts a process for a worker that has none.
    pub fn revive(self: &Arc<Self>, name: &str, serves_ublk: bool) -> io::Result<()> {
        let is_dead = |worker: &&mut Worker| worker.current.is_none();
        if self.lock().all.get_mut(name).filter(is_dead).is_none() {
            return Ok(());
        }
        let instance = Self::start(name, serves_ublk)?;
        let mut state = self.lock();
        let is_stopping = state.is_stopping;
        let instance = self.connect(name, instance)?;
        if let Some(worker) = state.all.get_mut(name).filter(is_dead).filter(|_| !is_stopping) {
            worker.switch(Some(instance));
            worker.catch_up();
        }
        self.changed.notify_all();
        Ok(())
    }
}
