//! The thread that serves one disk.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use iofair_sched::{Fair, Instant, Schedule};

use crate::backing::OrderQueue;
use crate::driver::{Driver, Token};
use crate::front::{Chosen, FrontEnd, Turn};
use crate::mailbox::{Bell, Mailbox};
use crate::message::{Callback, DiskContact, Knowledge, Message, ParkedDisk, RELOAD_GRACE};
use crate::path::DataPath;
use crate::wait_timer::WaitTimer;
use crate::{DiskStats, clock, nbd, ublk, vhost};

/// A disk that has been quiet for this long gives its buffers' memory back, and then sleeps for good.
const QUIET_TIME: Duration = Duration::from_secs(2);

/// Dropping it ends the thread, whose volumes must have been retired or handed over.
pub(crate) struct DiskHandle {
    pub contact: DiskContact,
    pub order_queue: Arc<OrderQueue>,
    thread: Option<JoinHandle<()>>,
}

impl DiskHandle {
    /// Its scheduler starts from what was `learned`, if it can use that.
    pub(crate) fn start(name: &str, learned: &[u8], wait_timer: Arc<WaitTimer>) -> io::Result<Self> {
        let mut scheduler = Box::new(Fair::new());
        scheduler.load(clock::now(), learned);
        let bell = Bell::new()?;
        let (mailbox, messages) = Mailbox::new(bell.clone());
        let (report, started) = sync_channel(1);
        let (name, contact) = (Arc::from(name), DiskContact { mailbox, wait_timer: Arc::clone(&wait_timer) });
        let thread =
            thread::Builder::new().name("iofair-disk".into()).spawn(move || {
                match DiskThread::new(name, scheduler, bell, messages, wait_timer) {
                    Ok(disk) => {
                        let _ = report.send(Ok(Arc::clone(&disk.path.volumes.order_queue)));
                        disk.run();
                    }
                    Err(error) => drop(report.send(Err(error))),
                }
            })?;
        let order_queue = started.recv().map_err(io::Error::other)??;
        Ok(Self { contact, order_queue, thread: Some(thread) })
    }
}

impl Drop for DiskHandle {
    fn drop(&mut self) {
        self.contact.mailbox.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Volumes on their way out.
struct Retirement {
    volumes: BTreeMap<usize, String>,
    done: SyncSender<Vec<String>>,
}

struct DiskThread {
    name: Arc<str>,
    messages: Receiver<Message>,
    driver: Driver,
    path: DataPath,
    /// In the order of [`Front`](crate::request::Front).
    fronts: [Box<dyn FrontEnd>; 3],
    wait_timer: Arc<WaitTimer>,
    retirement: Option<Retirement>,
    /// Connections that are winding down, and when they are cut off.
    deadlines: Vec<(Instant, Chosen)>,
    awaited: Option<(Vec<Token>, Callback)>,
    pausing: Option<SyncSender<()>>,
    is_suspended: bool,
    successor: Option<SyncSender<ParkedDisk>>,
    last_busy: Instant,
    stopping: bool,
}

impl DiskThread {
    fn new(
        name: Arc<str>,
        scheduler: Box<Fair>,
        bell: Bell,
        messages: Receiver<Message>,
        wait_timer: Arc<WaitTimer>,
    ) -> io::Result<Self> {
        // A client on this machine may be writing out memory through us, so reclaim must not wait on it.
        // That takes a privilege; without it, the warning in the docs applies.
        let _ = rustix::process::configure_io_flusher_behavior(true);
        // The scheduler paces in fractions of a millisecond.
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
        let mut driver = Driver::new(bell.clone())?;
        Ok(Self {
            name,
            messages,
            fronts: [
                Box::new(nbd::Server::new(&mut driver)?),
                Box::new(vhost::Server::new()?),
                Box::new(ublk::Server::default()),
            ],
            driver,
            path: DataPath::new(scheduler, bell)?,
            wait_timer,
            retirement: None,
            deadlines: Vec::new(),
            awaited: None,
            pausing: None,
            is_suspended: false,
            successor: None,
            last_busy: Instant::default(),
            stopping: false,
        })
    }

    fn run(mut self) {
        let mut ended = Vec::new();
        while !self.stopping {
            let now = clock::now();
            let (mut has_mail, mut was_answered) = (false, false);
            for (token, outcome) in ended.drain(..) {
                was_answered |= matches!(token, Token::Command(_) | Token::Extents(_));
                self.awaited.iter_mut().for_each(|(tokens, _)| tokens.retain(|it| *it != token));
                match token {
                    Token::Bell => has_mail = true,
                    Token::Command(slot) => self.path.on_command(now, slot, outcome, &mut self.driver),
                    Token::Extents(job) => self.path.on_extents(now, job, outcome),
                    Token::Front(front, key) => self.fronts[front as usize].on_event(key, outcome),
                }
            }
            while has_mail && let Ok(message) = self.messages.try_recv() {
                self.on_message(now, message);
            }
            let mut turn = Turn { now, path: &mut self.path, driver: &mut self.driver };
            for (_, late) in self.deadlines.extract_if(.., |(deadline, _)| now >= *deadline) {
                self.fronts.iter_mut().for_each(|front| front.disconnect(&late, &mut turn));
            }
            self.fronts.iter_mut().for_each(|front| front.advance(&mut turn));
            self.path.keep_wanted_decisions();
            self.path.dispatch(now, &mut self.driver);
            self.path.trace_decisions(&self.name);
            self.fronts.iter_mut().for_each(|front| front.start_io(&mut self.driver));
            self.wait_timer.note(now, self.driver.on_disk() > 0, was_answered);
            self.end_retirement(now);
            self.end_waits();
            self.end_hand_over(now);
            let deadlines = [
                self.note_activity(now),
                self.path.next_deadline(),
                self.deadlines.iter().map(|(deadline, _)| *deadline).min(),
                self.stopping.then_some(now),
            ];
            let deadline = deadlines
                .into_iter()
                .chain(self.fronts.iter().map(|front| front.next_deadline()))
                .flatten()
                .min();
            self.driver.poll_or_wait(
                deadline.map(|deadline| deadline.since(now)),
                &mut self.fronts,
                &mut ended,
            );
        }
    }

    /// An answer that nobody waits for any longer is dropped.
    fn on_message(&mut self, now: Instant, message: Message) {
        let mut turn = Turn { now, path: &mut self.path, driver: &mut self.driver };
        match message {
            Message::Configure { mut layout, caches, other_queues, inherited, done } => {
                turn.path.volumes.other_queues = other_queues;
                let result = turn.path.configure(now, &layout);
                turn.path.configure_caches(now, caches);
                layout.volumes.retain(|volume| *volume.image.disk == *self.name);
                self.fronts.iter_mut().for_each(|front| front.configure(&layout, &mut turn));
                drop(layout);
                inherited.into_iter().for_each(|knowledge| self.inherit(now, knowledge));
                let _ = done.send(result);
            }
            Message::Adopt(connection, ticket_guard, done) => {
                let name = ticket_guard.ticket.volume.clone();
                let is_open = |key: &usize| {
                    !self.is_suspended
                        && self.retirement.as_ref().is_none_or(|it| !it.volumes.contains_key(key))
                };
                let Some(volume) = turn.path.volumes.keys.get(&name).copied().filter(is_open) else {
                    return;
                };
                match (
                    self.fronts[connection.front() as usize].adopt(
                        connection,
                        volume,
                        ticket_guard,
                        &mut turn,
                    ),
                    done,
                ) {
                    (result, Some(done)) => drop(done.send(result)),
                    (Err(error), None) => {
                        log::warn!("volume {name:?} cannot take another connection: {error}")
                    }
                    (Ok(()), None) => {}
                }
            }
            Message::Evict(ids) => self.wind_down(now + RELOAD_GRACE, Chosen::Clients(ids)),
            Message::Retire { volumes, grace, done } => {
                let keys = &self.path.volumes.keys;
                let volumes: BTreeMap<_, _> =
                    volumes.into_iter().filter_map(|name| Some((*keys.get(&name)?, name))).collect();
                self.wind_down(now + grace, Chosen::OfVolumes(volumes.keys().copied().collect()));
                self.retirement = Some(Retirement { volumes, done });
            }
            Message::Edit { file, edit, has_ended, done } => {
                self.path.on_other_edit(now, file, edit, has_ended);
                let _ = done.send(());
            }
            Message::Hold { volume, held, done } => {
                self.with_volume(&volume, |path, key| path.hold(key, held, done))
            }
            Message::IsWaiting { volume, answer } => {
                self.with_volume(&volume, |path, key| _ = answer.send(path.volumes.is_waiting(key)));
            }
            Message::Release(volume) => self.with_volume(&volume, |path, key| path.release(now, key)),
            Message::Run(volume, task) => self.with_volume(&volume, |path, key| path.run(key, task)),
            Message::LiftLimits => self.path.lift_limits(now),
            Message::Stats(answer) => drop(answer.send(self.stats(now))),
            Message::Learned(answer) => {
                drop(answer.send((self.name.to_string(), self.path.scheduler.save())))
            }
            Message::Trace(tracer) => self.path.tracing.start(tracer),
            Message::AwaitCommands(callback) => self.awaited = Some((self.driver.tokens_on_disk(), callback)),
            Message::Pause(done) => {
                self.path.pause(now);
                self.pausing = Some(done);
            }
            Message::Resume => {
                self.path.resume();
                self.pausing = None;
            }
            Message::Suspend(done) => {
                self.fronts.iter_mut().for_each(|front| front.suspend());
                self.driver.cancel_socket_operations();
                self.path.caches.suspend();
                self.is_suspended = true;
                let _ = done.send(());
            }
            Message::HandOver(successor) => {
                self.path.abandon(now);
                self.successor = Some(successor);
            }
            Message::Stop => self.stopping = true,
        }
    }

    fn inherit(&mut self, now: Instant, Knowledge { learned, volumes }: Knowledge) {
        self.path.scheduler.load(now, &learned);
        for (name, knowledge) in volumes {
            self.with_volume(&name, |path, key| path.volumes.inherit(key, knowledge));
        }
    }

    fn with_volume(&mut self, name: &str, act: impl FnOnce(&mut DataPath, usize)) {
        if let Some(&key) = self.path.volumes.keys.get(name) {
            act(&mut self.path, key);
        }
    }

    fn wind_down(&mut self, deadline: Instant, chosen: Chosen) {
        self.fronts.iter_mut().for_each(|front| front.wind_down(&chosen));
        self.deadlines.push((deadline, chosen));
    }

    fn end_retirement(&mut self, now: Instant) {
        let Some(retirement) = self.retirement.take() else { return };
        // Not `all`, so that every cache starts to empty at once.
        let is_in_use = |&&key: &&usize| self.connections(key) > 0 || !self.path.vacate(now, key);
        if retirement.volumes.keys().filter(is_in_use).count() > 0 {
            self.retirement = Some(retirement);
        } else {
            // The keys will be given to other volumes.
            self.deadlines.retain(|(_, chosen)| !matches!(chosen, Chosen::OfVolumes(_)));
            let Retirement { mut volumes, done } = retirement;
            volumes.retain(|&key, _| !self.path.remove_volume(key));
            let _ = done.send(volumes.into_values().collect());
        }
    }

    fn end_waits(&mut self) {
        if let Some((_, callback)) = self.awaited.take_if(|(tokens, _)| tokens.is_empty()) {
            callback.release();
        }
        if let Some(done) = self.pausing.take_if(|_| self.path.is_paused() && self.driver.on_disk() == 0) {
            let _ = done.send(());
        }
    }

    fn end_hand_over(&mut self, now: Instant) {
        let is_at_rest = |_: &mut _| {
            self.path.is_idle()
                && !self.path.has_finished()
                && self.fronts.iter().all(|front| front.is_suspended())
        };
        let Some(successor) = self.successor.take_if(is_at_rest) else { return };
        let volumes = self
            .path
            .volumes
            .keys
            .iter()
            .map(|(name, &key)| (name.clone(), self.path.volumes.knowledge(key)))
            .collect();
        let _ = successor.send(ParkedDisk {
            last_stats: self.stats(now),
            knowledge: Knowledge { learned: self.path.scheduler.save(), volumes },
            caches: self.path.caches.hand_over(),
            clients: self.fronts.iter_mut().flat_map(|front| front.hand_over()).collect(),
        });
        self.stopping = true;
    }

    fn connections(&self, volume: usize) -> usize {
        self.fronts.iter().map(|front| front.connections(volume)).sum()
    }

    /// Returns when the disk will have been quiet long enough to give memory back.
    fn note_activity(&mut self, now: Instant) -> Option<Instant> {
        if !self.path.is_idle() {
            self.last_busy = now;
            return None;
        }
        if now >= self.last_busy + QUIET_TIME && self.can_shrink() {
            self.path.shrink();
            self.fronts.iter_mut().for_each(|front| front.shrink(&mut self.driver));
            self.last_busy = now;
        }
        self.can_shrink().then(|| self.last_busy + QUIET_TIME)
    }

    fn can_shrink(&mut self) -> bool {
        self.path.can_shrink() || self.fronts.iter().any(|front| front.can_shrink())
    }

    fn stats(&mut self, now: Instant) -> DiskStats {
        let volumes = self
            .path
            .volumes
            .keys
            .iter()
            .filter(|(_, key)| !self.path.volumes.is_served_elsewhere(**key))
            .map(|(name, &key)| (name.clone(), self.path.volume_stats(key, self.connections(key))));
        DiskStats {
            name: self.name.to_string(),
            driver: self.driver.name().into(),
            status: self.path.disk_status(now),
            volumes: volumes.collect(),
            groups: self.path.group_stats(now),
        }
    }
}
