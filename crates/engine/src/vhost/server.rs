//! All the vhost-user sockets and connections of one disk.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use iofair_sched::Instant;
use rustix::event::PollFlags;
use slab::Slab;

use super::blk::Status;
use super::connection::{Connection, Grant, Turn};
use super::exchange::Exchanges;
use super::foreign::Foreign;
use super::shield;
use super::socket::{VmSocket, has_left};
use super::watch::{Source, Watched, Watcher};
use crate::driver::{Driver, Queues, SocketOp, Token};
use crate::export::{Terms, fingerprint};
use crate::path::{DataPath, Finished, Front};
use crate::{Layout, peer_user};

/// One more is closed at once.
const MAX_VOLUME_CONNECTIONS: usize = 64;
/// How long clients wait in the backlog when the system cannot give us another socket.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

struct Offer {
    terms: Terms,
    grant: Grant,
    listener: Watched<Arc<VmSocket>>,
    /// The Unix users that may connect. If there are none, all that can.
    users: Vec<u32>,
    refusals: u64,
}

impl Offer {
    fn admits(&self, socket: &Foreign) -> bool {
        self.users.is_empty() || peer_user(socket).is_some_and(|user| self.users.contains(&user))
    }
}

struct Entry {
    connection: Connection,
    /// It is on the list of that name.
    active: bool,
}

pub(crate) struct Server {
    watcher: Watcher,
    /// The driver will report the watcher's next event.
    watching: bool,
    /// By the data path's key, as is `counts`.
    offers: BTreeMap<usize, Offer>,
    counts: BTreeMap<usize, usize>,
    /// Volumes whose listeners may have a client waiting, and when to look.
    knocked: Vec<usize>,
    accept_at: Instant,
    entries: Slab<Entry>,
    /// Connections that need a turn.
    active: Vec<usize>,
    /// No connection's announcement is due before this.
    announce_at: Option<Instant>,
    exchanges: Exchanges,
    seen_losses: usize,
}

impl Server {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            watcher: Watcher::new()?,
            watching: false,
            offers: BTreeMap::new(),
            counts: BTreeMap::new(),
            knocked: Vec::new(),
            accept_at: Instant::default(),
            entries: Slab::new(),
            active: Vec::new(),
            announce_at: None,
            exchanges: Exchanges::default(),
            seen_losses: 0,
        })
    }

    /// Takes on the layout's sockets and sizes, after the data path has.
    pub(crate) fn configure(&mut self, now: Instant, layout: &Layout, path: &DataPath) {
        // First, because a socket may have moved to another volume.
        let mut grants: BTreeMap<_, _> =
            std::mem::take(&mut self.offers).into_iter().map(|(key, offer)| (key, offer.grant)).collect();
        for volume in &layout.volumes {
            let (Some(listener), Some(&key)) =
                (&volume.exports.vhost_user, path.volume_keys().get(&volume.name))
            else {
                continue;
            };
            let mut offer = || {
                let grant = match grants.remove(&key) {
                    Some(grant) => grant,
                    None => Grant {
                        fingerprint: fingerprint(&volume.image)?,
                        quota: Default::default(),
                        closer: Default::default(),
                    },
                };
                let listener = self.watcher.watch(Arc::clone(listener), Source::Listener { volume: key })?;
                listener.file.resume()?;
                let (terms, users) = (Terms::new(volume, key), volume.allowed.users.clone());
                io::Result::Ok(Offer { terms, grant, listener, users, refusals: 0 })
            };
            match offer() {
                Ok(offer) => drop(self.offers.insert(key, offer)),
                Err(error) => log::error!("volume {:?} takes no vhost-user clients: {error}", volume.name),
            }
        }
        for (key, entry) in &mut self.entries {
            let connection = &mut entry.connection;
            match self
                .offers
                .get(&connection.terms.volume)
                .filter(|offer| offer.admits(&connection.socket.file))
            {
                Some(offer) if offer.terms.size == connection.terms.size => {}
                Some(offer) => {
                    connection.terms.size = offer.terms.size;
                    connection.announce_at.get_or_insert(now);
                    self.announce_at = Some(now);
                }
                None => entry.activate(key, &mut self.active).wind_down(),
            }
        }
    }

    pub(crate) fn connections(&self, volume: usize) -> usize {
        self.counts.get(&volume).copied().unwrap_or(0)
    }

    /// Lets the connections of the chosen volumes answer what they have taken, and close.
    pub(crate) fn wind_down(&mut self, chosen: impl Fn(usize) -> bool) {
        self.offers
            .iter()
            .filter(|(volume, _)| chosen(**volume))
            .for_each(|(_, offer)| offer.listener.file.pause());
        self.offers.retain(|&volume, _| !chosen(volume));
        self.for_connections(chosen, Connection::wind_down);
    }

    /// Closes the connections of the chosen volumes, and drops their queued requests.
    pub(crate) fn disconnect(&mut self, chosen: impl Fn(usize) -> bool) {
        self.for_connections(chosen, Connection::fail);
    }

    pub(crate) fn on_events(&mut self) {
        self.watching = false;
        self.watcher.collect(|source, hung_up| match source {
            Source::Listener { volume } if self.knocked.contains(&volume) => {}
            Source::Listener { volume } => self.knocked.push(volume),
            Source::Control { connection: key } => {
                let connection = self.entries[key].activate(key, &mut self.active);
                connection.readable = true;
                if hung_up {
                    connection.fail();
                }
            }
            Source::Kick { connection: key, queue } => {
                self.entries[key].activate(key, &mut self.active).on_kick(queue)
            }
        });
    }

    /// Answers finished requests, obeys messages, and passes new requests to the data path.
    pub(crate) fn advance(&mut self, now: Instant, path: &mut DataPath) {
        // First, because a copy into lost memory looks like a success.
        self.notice_losses();
        while let Some(Finished { owner, result }) = path.pop_finished(Front::Vhost) {
            let exchange = &self.exchanges[owner];
            let connection =
                self.entries[exchange.connection].activate(exchange.connection, &mut self.active);
            connection.on_finished(exchange, result.map_or_else(Status::from, |_| Status::Ok));
            self.exchanges.release(owner);
        }
        self.advance_active(now, path);
        if self.notice_losses() {
            self.advance_active(now, path);
        }
        if now >= self.accept_at {
            self.accept_clients(now);
        }
        if self.announce_at.is_some_and(|at| now >= at) {
            self.entries.iter_mut().for_each(|(_, entry)| entry.connection.announce_size(now));
            self.announce_at =
                self.entries.iter().filter_map(|(_, entry)| entry.connection.announce_at).min();
        }
    }

    pub(crate) fn start_io(&mut self, driver: &mut Driver) {
        if !std::mem::replace(&mut self.watching, true) {
            // SAFETY: no memory is lent, and the server keeps the descriptor for as long as the driver lives.
            unsafe {
                driver.start_socket(Token::Vhost, self.watcher.descriptor(), SocketOp::Poll(PollFlags::IN))
            };
        }
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        (!self.knocked.is_empty()).then_some(self.accept_at).into_iter().chain(self.announce_at).min()
    }

    fn notice_losses(&mut self) -> bool {
        let losses = shield::losses();
        let are_new = std::mem::replace(&mut self.seen_losses, losses) != losses;
        if are_new {
            self.for_connections(|_| true, Connection::fail_if_memory_is_lost);
        }
        are_new
    }

    fn advance_active(&mut self, now: Instant, path: &mut DataPath) {
        let mut turn = Turn {
            now,
            path,
            exchanges: &mut self.exchanges,
            watcher: &self.watcher,
            seen_losses: self.seen_losses,
        };
        self.active.retain(|&key| {
            let entry = &mut self.entries[key];
            entry.connection.advance(&mut turn);
            self.announce_at = self.announce_at.or(entry.connection.announce_at);
            if entry.connection.is_over() {
                *self.counts.entry(entry.connection.terms.volume).or_default() -= 1;
                self.entries.remove(key);
                return false;
            }
            entry.active = entry.connection.is_polled();
            entry.active
        });
    }

    /// One for each volume and turn, so that a flood of them holds up no requests.
    fn accept_clients(&mut self, now: Instant) {
        self.knocked.retain(|&volume| {
            let Some(offer) = self.offers.get_mut(&volume) else { return false };
            let (key, count) = (self.entries.vacant_key(), self.counts.entry(volume).or_default());
            let closer = &offer.grant.closer;
            let accepted =
                closer.check().map_err(io::Error::other).and_then(|()| offer.listener.file.accept());
            let refusal = match accepted.and_then(|socket| {
                self.watcher.watch(closer.adopt(socket), Source::Control { connection: key })
            }) {
                Ok(socket) if has_left(&socket.file) => return true,
                Ok(socket) if !offer.admits(&socket.file) => "its user is not in allow-users".to_owned(),
                Ok(socket) if *count < MAX_VOLUME_CONNECTIONS => {
                    *count += 1;
                    self.entries.insert(Entry {
                        connection: Connection::new(key, offer.terms.clone(), offer.grant.clone(), socket),
                        active: false,
                    });
                    return true;
                }
                Ok(_) => format!("it has its limit of {MAX_VOLUME_CONNECTIONS}; close one"),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) => {
                    self.accept_at = now + ACCEPT_PAUSE;
                    error.to_string()
                }
            };
            offer.refusals += 1;
            if offer.refusals.is_power_of_two() {
                log::warn!(
                    "volume {:?} cannot take another vhost-user connection: {refusal}",
                    offer.terms.name
                );
            }
            true
        });
    }

    fn for_connections(&mut self, chosen: impl Fn(usize) -> bool, change: impl Fn(&mut Connection)) {
        for (key, entry) in self.entries.iter_mut().filter(|(_, entry)| chosen(entry.connection.terms.volume))
        {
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
