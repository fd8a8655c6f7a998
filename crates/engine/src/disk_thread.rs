//! The thread that serves one disk.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use iofair_sched::{Fair, Instant};

use crate::clock;
use crate::driver::{Driver, Token};
use crate::engine::RELOAD_GRACE;
use crate::mailbox::{Bell, Mailbox};
use crate::nbd::{Client, Server};
use crate::path::{CachePlans, DataPath};
use crate::trace::Tracer;
use crate::{DiskSnapshot, Error, Layout, ublk, vhost};

/// A disk that has been quiet for this long gives its buffers' memory back, and then sleeps for good.
const QUIET_TIME: Duration = Duration::from_secs(2);
/// Of NBD's buffers, enough for 512 small requests. A guest's memory is never pinned: it may give pages away.
const REGISTERED_BYTES: usize = 2 << 20;

pub(crate) enum Message {
    /// The layout has this disk's volumes only, and all that it still serves.
    Configure {
        layout: Layout,
        caches: CachePlans,
        buffer_pages: usize,
        done: SyncSender<Result<(), Error>>,
    },
    Adopt(Client),
    Attach(ublk::Attachment, SyncSender<io::Result<()>>),
    /// Answered, once the volumes are gone, with those that are known to have lost writes.
    Retire {
        volumes: Vec<String>,
        grace: Duration,
        done: SyncSender<Vec<String>>,
    },
    LiftLimits,
    /// The engine's own thread begins or ceases to grow images, or to write caches out to them.
    ExcuseChanges(bool, SyncSender<()>),
    Snapshot(SyncSender<DiskSnapshot>),
    WakeWhenBusy(Arc<OwnedFd>),
    Trace(Tracer),
    /// Only when it has no volumes.
    Stop,
}

/// Dropping it ends the thread, whose volumes must have been retired.
pub(crate) struct DiskHandle {
    pub mailbox: Mailbox<Message>,
    thread: Option<JoinHandle<()>>,
}

impl DiskHandle {
    pub(crate) fn start(name: &str) -> io::Result<Self> {
        let bell = Bell::new()?;
        let (mailbox, messages) = Mailbox::new(bell.clone());
        let (report, started) = sync_channel(1);
        let name = name.to_owned();
        let thread =
            thread::Builder::new().name("iofair-disk".into()).spawn(move || {
                match DiskThread::new(name, bell, messages) {
                    Ok(disk) => {
                        let _ = report.send(Ok(()));
                        disk.run();
                    }
                    Err(error) => drop(report.send(Err(error))),
                }
            })?;
        started.recv().map_err(io::Error::other)??;
        Ok(Self { mailbox, thread: Some(thread) })
    }
}

impl Drop for DiskHandle {
    fn drop(&mut self) {
        self.mailbox.send(Message::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Volumes on their way out.
struct Retirement {
    volumes: BTreeMap<usize, String>,
    /// When their clients are cut off, if that has not happened yet.
    deadline: Option<Instant>,
    done: SyncSender<Vec<String>>,
}

struct DiskThread {
    name: String,
    messages: Receiver<Message>,
    driver: Driver,
    path: DataPath,
    nbd: Server,
    vhost: vhost::Server,
    ublk: ublk::Server,
    retirement: Option<Retirement>,
    /// When the clients that a reload has barred are cut off.
    eviction: Option<Instant>,
    waker: Option<Arc<OwnedFd>>,
    last_busy: Instant,
    stopping: bool,
}

impl DiskThread {
    fn new(name: String, bell: Bell, messages: Receiver<Message>) -> io::Result<Self> {
        // A client on this machine may be writing out memory through us, so reclaim must not wait on it.
        // That takes a privilege; without it, the warning in the docs applies.
        let _ = rustix::process::configure_io_flusher_behavior(true);
        // The scheduler paces in fractions of a millisecond.
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
        let (mut driver, mut nbd) = (Driver::new(bell)?, Server::new()?);
        // SAFETY: the pool keeps those pages, and lives as long as this thread.
        unsafe { driver.favour(nbd.pool().keep_first(REGISTERED_BYTES)) };
        Ok(Self {
            name,
            messages,
            driver,
            path: DataPath::new(Box::new(Fair::new()))?,
            nbd,
            vhost: vhost::Server::new()?,
            ublk: ublk::Server::default(),
            retirement: None,
            eviction: None,
            waker: None,
            last_busy: Instant::default(),
            stopping: false,
        })
    }

    fn run(mut self) {
        let mut ended = Vec::new();
        while !self.stopping {
            let now = clock::now();
            let mut has_mail = false;
            for (token, outcome) in ended.drain(..) {
                match token {
                    Token::Bell => has_mail = true,
                    Token::Command(slot) => self.path.on_command(now, slot, outcome, &mut self.driver),
                    Token::Extents(job) => self.path.on_extents(now, job, outcome),
                    Token::Vhost => self.vhost.on_events(),
                    Token::Ublk(tag) => self.ublk.on_tag(tag, outcome),
                    Token::Receive(_) | Token::Send(_) | Token::Hangup(_) => {
                        self.nbd.on_socket(token, outcome)
                    }
                }
            }
            while has_mail && let Ok(message) = self.messages.try_recv() {
                self.on_message(now, message);
            }
            self.cut_off_late_clients(now);
            self.nbd.advance(now, &mut self.path);
            self.vhost.advance(now, &mut self.path);
            self.ublk.advance(now, &mut self.path, &mut self.driver);
            self.path.dispatch(now, &mut self.driver);
            self.nbd.start_io(&mut self.driver);
            self.vhost.start_io(&mut self.driver);
            self.end_retirement(now);
            let deadlines = [
                self.note_activity(now),
                self.path.next_deadline(),
                self.vhost.next_deadline(),
                self.retirement.as_ref().and_then(|retirement| retirement.deadline),
                self.eviction,
                (self.stopping || self.path.has_finished()).then_some(now),
            ];
            let deadline = deadlines.into_iter().flatten().min();
            self.driver.poll_or_wait(
                deadline.map(|deadline| deadline.since(now)),
                &mut self.vhost,
                &mut ended,
            );
        }
        // The ring must close after this thread has gone. Otherwise Linux may hand the thread a request that
        // it never takes back, and the device hangs for good.
        if self.ublk.has_devices() {
            std::mem::forget(self.driver);
        }
    }

    /// An answer that nobody waits for any longer is dropped.
    fn on_message(&mut self, now: Instant, message: Message) {
        match message {
            Message::Configure { layout, caches, buffer_pages, done } => {
                self.nbd.resize(buffer_pages, layout.volumes.len());
                let result = self.path.configure(now, &layout);
                self.path.configure_caches(now, caches);
                self.vhost.configure(now, &layout, &self.path);
                self.ublk.configure(&layout);
                self.eviction =
                    self.eviction.or(self.nbd.wind_down_unwelcome().then_some(now + RELOAD_GRACE));
                drop(layout);
                let _ = done.send(result);
            }
            Message::Adopt(client) => self.nbd.adopt(client, &self.path),
            Message::Attach(device, done) => {
                drop(done.send(self.ublk.attach(device, &self.path, &mut self.driver)))
            }
            Message::Retire { volumes, grace, done } => {
                let keys = self.path.volume_keys();
                let volumes: BTreeMap<_, _> =
                    volumes.into_iter().filter_map(|name| Some((*keys.get(&name)?, name))).collect();
                let leaves = |volume| volumes.contains_key(&volume);
                self.nbd.wind_down(leaves);
                self.vhost.wind_down(leaves);
                self.ublk.wind_down(leaves);
                self.retirement = Some(Retirement { volumes, deadline: Some(now + grace), done });
            }
            Message::ExcuseChanges(is_on, done) => {
                self.path.excuse_changes(is_on);
                let _ = done.send(());
            }
            Message::LiftLimits => self.path.lift_limits(now),
            Message::Snapshot(answer) => drop(answer.send(self.snapshot(now))),
            Message::WakeWhenBusy(waker) => self.waker = Some(waker),
            Message::Trace(tracer) => self.path.tracer = Some(tracer),
            Message::Stop => self.stopping = true,
        }
    }

    fn cut_off_late_clients(&mut self, now: Instant) {
        if self.eviction.take_if(|deadline| now >= *deadline).is_some() {
            self.nbd.disconnect_unwelcome();
        }
        if let Some(retirement) = &mut self.retirement
            && retirement.deadline.take_if(|deadline| now >= *deadline).is_some()
        {
            let leaves = |volume| retirement.volumes.contains_key(&volume);
            self.nbd.disconnect(leaves);
            self.vhost.disconnect(leaves);
            self.ublk.disconnect(now, leaves, &mut self.path);
        }
    }

    fn end_retirement(&mut self, now: Instant) {
        let Some(retirement) = self.retirement.take() else { return };
        // Not `all`, so that every cache starts to empty at once.
        let is_in_use = |&&key: &&usize| self.connections(key) > 0 || !self.path.vacate(now, key);
        if retirement.volumes.keys().filter(is_in_use).count() > 0 {
            self.retirement = Some(retirement);
        } else {
            let Retirement { mut volumes, done, .. } = retirement;
            volumes.retain(|&key, _| !self.path.remove_volume(key));
            let _ = done.send(volumes.into_values().collect());
        }
    }

    fn connections(&self, volume: usize) -> usize {
        self.nbd.connections(volume) + self.vhost.connections(volume) + self.ublk.connections(volume)
    }

    /// Returns when the disk will have been quiet long enough to give memory back.
    fn note_activity(&mut self, now: Instant) -> Option<Instant> {
        if !self.path.is_idle() {
            self.last_busy = now;
            if let Some(waker) = self.waker.take() {
                let _ = rustix::io::write(&*waker, &1u64.to_ne_bytes());
            }
            return None;
        }
        let mut pools = [self.nbd.pool(), self.path.bounce_pool()];
        if (self.ublk.can_shrink() || pools.iter().any(|pool| pool.can_shrink()))
            && now >= self.last_busy + QUIET_TIME
        {
            pools.iter_mut().for_each(|pool| pool.shrink());
            self.ublk.shrink(&mut self.driver);
            self.last_busy = now;
        }
        (self.ublk.can_shrink() || pools.iter().any(|pool| pool.can_shrink()))
            .then(|| self.last_busy + QUIET_TIME)
    }

    fn snapshot(&mut self, now: Instant) -> DiskSnapshot {
        let volumes = self
            .path
            .volume_keys()
            .iter()
            .map(|(name, &key)| (name.clone(), self.path.volume_snapshot(key, self.connections(key))));
        DiskSnapshot {
            name: self.name.clone(),
            driver: self.driver.name(),
            status: self.path.disk_status(now),
            volumes: volumes.collect(),
            groups: self.path.group_snapshots(now),
        }
    }
}
