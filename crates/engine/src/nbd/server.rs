//! All the NBD connections of one disk.

use std::io;

use iofair_sched::Instant;
use slab::Slab;

use super::Client;
use super::connection::Connection;
use super::exchange::{Shared, Turn};
use super::pieces::Pieces;
use crate::driver::{Driver, Outcome, Token};
use crate::memory::Pool;
use crate::path::{DataPath, Finished, Front};

struct Entry {
    connection: Connection,
    /// It is on the list of that name.
    stirred: bool,
    advanced: bool,
    /// It is counted in its volume's `fences`.
    fencing: bool,
}

#[derive(Clone, Copy, Default)]
struct VolumeClients {
    connections: usize,
    fences: usize,
}

pub(crate) struct Server {
    entries: Slab<Entry>,
    /// By the data path's key.
    volumes: Vec<VolumeClients>,
    shared: Shared,
    /// Connections to which something has happened.
    stirred: Vec<usize>,
    /// Connections that may have I/O to start.
    advanced: Vec<usize>,
}

impl Server {
    pub(crate) fn new() -> io::Result<Self> {
        let shared = Shared { pieces: Pieces::new()?, exchanges: Slab::new() };
        Ok(Self {
            entries: Slab::new(),
            volumes: Vec::new(),
            shared,
            stirred: Vec::new(),
            advanced: Vec::new(),
        })
    }

    /// Sets this disk's part of the buffer pages, and how many volumes share it.
    pub(crate) fn resize(&mut self, pages: usize, volumes: usize) {
        let pieces = &mut self.shared.pieces;
        if pages < pieces.budget.total_pages() {
            pieces.pool.shrink();
        }
        pieces.budget.resize(pages, volumes);
    }

    pub(crate) fn pool(&mut self) -> &mut Pool {
        &mut self.shared.pieces.pool
    }

    /// Closes the client's socket instead if its volume has gone.
    pub(crate) fn adopt(&mut self, client: Client, path: &DataPath) {
        let Some(&volume) = client.permit.volume_name().and_then(|name| path.volume_keys().get(name)) else {
            return;
        };
        if self.volumes.len() <= volume {
            self.volumes.resize(volume + 1, VolumeClients::default());
        }
        self.volumes[volume].connections += 1;
        self.shared.pieces.connections += 1;
        let key = self.entries.vacant_key();
        let connection = Connection::new(key, client, volume);
        self.entries.insert(Entry { connection, stirred: false, advanced: false, fencing: false });
        self.stir(key);
    }

    pub(crate) fn connections(&self, volume: usize) -> usize {
        self.volumes.get(volume).map_or(0, |clients| clients.connections)
    }

    /// Lets the connections of the chosen volumes answer what they have been sent, and close.
    pub(crate) fn wind_down(&mut self, chosen: impl Fn(usize) -> bool) {
        self.for_connections(chosen, Connection::wind_down);
    }

    /// The same for the clients that the policy no longer admits. Returns whether there are any.
    pub(crate) fn wind_down_unwelcome(&mut self) -> bool {
        self.for_unwelcome(Connection::wind_down)
    }

    pub(crate) fn disconnect_unwelcome(&mut self) {
        self.for_unwelcome(Connection::fail);
    }

    /// Closes the connections of the chosen volumes, and drops their queued requests.
    pub(crate) fn disconnect(&mut self, chosen: impl Fn(usize) -> bool) {
        self.for_connections(chosen, Connection::fail);
    }

    pub(crate) fn on_socket(&mut self, token: Token, outcome: Outcome) {
        let (Token::Receive(key) | Token::Send(key) | Token::Hangup(key)) = token else { return };
        let connection = &mut self.entries[key].connection;
        match token {
            Token::Receive(_) => connection.on_received(outcome),
            Token::Send(_) => connection.on_sent(outcome, &mut self.shared),
            _ => connection.on_hangup(outcome),
        }
        // At once, so that no other connection of this batch gets ahead of a fence.
        self.update_fence(key);
        self.stir(key);
    }

    /// Takes finished requests from the data path and gives it new ones, until neither is left.
    pub(crate) fn advance(&mut self, now: Instant, path: &mut DataPath) {
        loop {
            while let Some(Finished { owner, result }) = path.pop_finished(Front::Nbd) {
                let key = self.shared.pieces.all[owner].connection;
                self.entries[key].connection.replies.on_finished(owner, result, &mut self.shared);
                self.stir(key);
            }
            if self.stirred.is_empty() {
                return;
            }
            let batch = self.stirred.len();
            for index in 0..batch {
                self.advance_one(self.stirred[index], now, path);
            }
            self.stirred.drain(..batch);
        }
    }

    pub(crate) fn start_io(&mut self, driver: &mut Driver) {
        for key in self.advanced.drain(..) {
            let entry = &mut self.entries[key];
            entry.advanced = false;
            entry.connection.start_io(&self.shared, driver);
            if entry.connection.is_over() {
                self.volumes[entry.connection.volume()].connections -= 1;
                self.shared.pieces.connections -= 1;
                self.entries.remove(key);
            }
        }
    }

    fn advance_one(&mut self, key: usize, now: Instant, path: &mut DataPath) {
        let entry = &mut self.entries[key];
        entry.stirred = false;
        let fenced = self.volumes[entry.connection.volume()].fences > usize::from(entry.fencing);
        entry.connection.advance(fenced, &mut Turn { now, shared: &mut self.shared, path });
        if !std::mem::replace(&mut entry.advanced, true) {
            self.advanced.push(key);
        }
        self.update_fence(key);
    }

    fn update_fence(&mut self, key: usize) {
        let entry = &mut self.entries[key];
        if entry.fencing == entry.connection.fences() {
            return;
        }
        entry.fencing = !entry.fencing;
        let volume = entry.connection.volume();
        let fences = &mut self.volumes[volume].fences;
        *fences = if entry.fencing { *fences + 1 } else { *fences - 1 };
        if *fences == 0 {
            self.for_connections(|other| other == volume, |_| {});
        }
    }

    fn for_connections(&mut self, chosen: impl Fn(usize) -> bool, change: impl Fn(&mut Connection)) {
        for (key, entry) in self.entries.iter_mut().filter(|(_, entry)| chosen(entry.connection.volume())) {
            change(&mut entry.connection);
            entry.stir(key, &mut self.stirred);
        }
    }

    fn for_unwelcome(&mut self, change: impl Fn(&mut Connection)) -> bool {
        let mut any = false;
        for (key, entry) in self.entries.iter_mut().filter(|(_, entry)| !entry.connection.permit.is_welcome())
        {
            change(&mut entry.connection);
            entry.stir(key, &mut self.stirred);
            any = true;
        }
        any
    }

    fn stir(&mut self, key: usize) {
        self.entries[key].stir(key, &mut self.stirred);
    }
}

impl Entry {
    fn stir(&mut self, key: usize, stirred: &mut Vec<usize>) {
        if !std::mem::replace(&mut self.stirred, true) {
            stirred.push(key);
        }
    }
}
