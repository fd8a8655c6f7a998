//! All the vhost-user connections of one disk.

use std::collections::BTreeMap;
use std::io;

use iofair_sched::Instant;
use rustix::event::PollFlags;
use slab::Slab;

use super::connection::{Connection, Context, VolumeResources};
use super::parked::Parked;
use super::pending::PendingRequests;
use super::watch::{EventSource, Watcher};
use crate::client::{self, Client, TicketGuard};
use crate::driver::{Driver, Outcome, Queues, SocketOp, Token};
use crate::front::{Chosen, FrontEnd, Terms, Turn, fingerprint};
use crate::request::{Finished, Front};
use crate::{Layout, memory};

struct Entry {
    connection: Connection,
    /// The connection is on the server's list of the same name.
    active: bool,
}

pub(crate) struct Server {
    watcher: Watcher,
    /// The driver will report the watcher's next event, or we no longer want to hear it.
    watching: bool,
    suspended: bool,
    /// By the data path's key and the fingerprint, since keys are reused.
    resources_by_volume: BTreeMap<(usize, u64), VolumeResources>,
    counts: BTreeMap<usize, usize>,
    entries: Slab<Entry>,
    /// Connections that need a turn.
    active: Vec<usize>,
    /// No connection's announcement is due before this.
    announce_at: Option<Instant>,
    pending_requests: PendingRequests,
    seen_losses: usize,
}

impl FrontEnd for Server {
    fn configure(&mut self, _: &Layout, turn: &mut Turn) {
        for (_, Entry { connection, .. }) in &mut self.entries {
            let size = turn.path.image(connection.terms.volume).size;
            if std::mem::replace(&mut connection.terms.size, size) != size {
                connection.announce_at.get_or_insert(turn.now);
                self.announce_at = Some(turn.now);
            }
        }
        self.resources_by_volume.retain(|(volume, _), resources| {
            self.counts.get(volume).is_some_and(|count| *count > 0) || resources.closer.is_busy()
        });
    }

    fn adopt(
        &mut self,
        connection: client::Connection,
        volume: usize,
        ticket_guard: TicketGuard,
        turn: &mut Turn,
    ) -> io::Result<()> {
        let client::Connection::Vhost(Parked { socket, setup }) = connection else {
            unreachable!("it is of another kind")
        };
        let (image, key) = (turn.path.image(volume), self.entries.vacant_key());
        let fingerprint = fingerprint(&image.file, image.offset)?;
        let new = || VolumeResources { fingerprint, quota: Default::default(), closer: Default::default() };
        let resources = self.resources_by_volume.entry((volume, fingerprint)).or_insert_with(new).clone();
        let socket = resources.closer.adopt(socket);
        resources.closer.check().map_err(io::Error::other)?;
        let socket = self.watcher.watch(socket, EventSource::Control { connection: key })?;
        let terms = Terms::new(&ticket_guard.ticket.volume, volume, turn.path);
        let mut connection = Connection::new(key, ticket_guard, terms, resources, socket);
        let (now, path, watcher, seen_losses) = (turn.now, &mut *turn.path, &self.watcher, self.seen_losses);
        let mut context =
            Context { now, path, pending_requests: &mut self.pending_requests, watcher, seen_losses };
        if let Err(violation) = setup.restore(&mut connection, &mut context) {
            connection.fail_for(&violation);
        }
        *self.counts.entry(volume).or_default() += 1;
        self.entries.insert(Entry { connection, active: false });
        self.entries[key].activate(key, &mut self.active);
        Ok(())
    }

    fn on_event(&mut self, _: usize, _: Outcome) {
        self.watching = self.suspended;
        self.watcher.collect(|source, hung_up| match source {
            EventSource::Control { connection: key } => {
                let connection = self.entries[key].activate(key, &mut self.active);
                connection.readable = true;
                if hung_up {
                    connection.fail();
                }
            }
            EventSource::Kick { connection: key, queue } => {
                self.entries[key].activate(key, &mut self.active).on_kick(queue)
            }
        });
    }

    fn advance(&mut self, turn: &mut Turn) {
        // First, because a copy into lost memory looks like a success.
        self.notice_losses();
        while let Some(Finished { owner, memory, result }) = turn.path.pop_finished(Front::Vhost) {
            let pending = self.pending_requests.all.remove(owner);
            let key = pending.connection;
            self.entries[key].activate(key, &mut self.active).on_finished(&pending, &memory, result);
            self.pending_requests.take_back(memory);
        }
        self.advance_active(turn);
        if self.notice_losses() {
            self.advance_active(turn);
        }
        if self.announce_at.is_some_and(|at| turn.now >= at) {
            self.entries.iter_mut().for_each(|(_, entry)| entry.connection.announce_size(turn.now));
            self.announce_at =
                self.entries.iter().filter_map(|(_, entry)| entry.connection.announce_at).min();
        }
    }

    fn start_io(&mut self, driver: &mut Driver) {
        if !std::mem::replace(&mut self.watching, true) {
            let token = Token::Front(Front::Vhost, 0);
            driver.start_socket(token, self.watcher.descriptor(), SocketOp::Poll(PollFlags::IN), []);
        }
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.announce_at
    }

    fn connections(&self, volume: usize) -> usize {
        self.counts.get(&volume).copied().unwrap_or(0)
    }

    fn wind_down(&mut self, chosen: &Chosen) {
        self.for_connections(|it| chosen.has(it.terms.volume, Some(&it.ticket_guard)), Connection::wind_down);
    }

    fn disconnect(&mut self, chosen: &Chosen, _: &mut Turn) {
        self.for_connections(|it| chosen.has(it.terms.volume, Some(&it.ticket_guard)), Connection::fail);
    }

    fn suspend(&mut self) {
        self.suspended = true;
        self.for_connections(|_| true, Connection::suspend);
    }

    fn hand_over(&mut self) -> Vec<Client> {
        let park = |Entry { mut connection, .. }| {
            let warn = |error: &io::Error| {
                log::warn!("volume {:?}: a VM must reconnect: {error}", connection.terms.name)
            };
            let parked = Parked::of(&connection).inspect_err(warn).ok().filter(|_| connection.let_go())?;
            Some(connection.ticket_guard.hand_over(client::Connection::Vhost(parked)))
        };
        self.active.clear();
        self.entries.drain().filter_map(park).collect()
    }
}

impl Server {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            watcher: Watcher::new()?,
            watching: false,
            suspended: false,
            resources_by_volume: BTreeMap::new(),
            counts: BTreeMap::new(),
            entries: Slab::new(),
            active: Vec::new(),
            announce_at: None,
            pending_requests: PendingRequests::default(),
            seen_losses: 0,
        })
    }

    fn notice_losses(&mut self) -> bool {
        let losses = memory::losses();
        let are_new = std::mem::replace(&mut self.seen_losses, losses) != losses;
        if are_new {
            self.for_connections(|_| true, Connection::fail_if_memory_is_lost);
        }
        are_new
    }

    fn advance_active(&mut self, turn: &mut Turn) {
        let (now, path, watcher, seen_losses) = (turn.now, &mut *turn.path, &self.watcher, self.seen_losses);
        let mut context =
            Context { now, path, pending_requests: &mut self.pending_requests, watcher, seen_losses };
        self.active.retain(|&key| {
            let entry = &mut self.entries[key];
            entry.connection.advance(&mut context);
            self.announce_at = self.announce_at.or(entry.connection.announce_at);
            if entry.connection.is_over() {
                *self.counts.entry(entry.connection.terms.volume).or_default() -= 1;
                self.entries.remove(key);
                return false;
            }
            entry.active = entry.connection.is_polled();
            entry.active
        });
        self.pending_requests.chain.clear();
    }

    fn for_connections(&mut self, chosen: impl Fn(&Connection) -> bool, change: impl Fn(&mut Connection)) {
        for (key, entry) in self.entries.iter_mut().filter(|(_, entry)| chosen(&entry.connection)) {
            change(entry.activate(key, &mut self.active));
        }
    }
}

impl Queues for Server {
    fn are_polled(&self) -> bool {
        !self.active.is_empty()
    }

    fn have_work(&self) -> bool {
        self.active.iter().any(|&key| self.entries[key].connection.has_work())
    }

    fn stop_polling(&mut self) -> bool {
        self.active.retain(|&key| {
            let entry = &mut self.entries[key];
            entry.connection.stop_polling();
            entry.active = entry.connection.is_polled();
            entry.active
        });
        self.active.is_empty()
    }
}

impl Entry {
    fn activate(&mut self, key: usize, active: &mut Vec<usize>) -> &mut Connection {
        if !std::mem::replace(&mut self.active, true) {
            active.push(key);
        }
        &mut self.connection
    }
}
