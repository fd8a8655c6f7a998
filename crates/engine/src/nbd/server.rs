//! All the NBD connections of one disk.

use std::collections::BTreeMap;
use std::io;

use slab::Slab;

use super::connection::{Connection, OPERATIONS};
use super::pieces::{BUFFER_PAGES, Pieces};
use super::replies::Shared;
use crate::Layout;
use crate::client::{self, Client, TicketGuard};
use crate::driver::{Driver, Outcome, Queues};
use crate::front::{Chosen, FrontEnd, Turn};
use crate::memory::Span;
use crate::request::{Finished, Front};

/// Of the buffers, enough for 512 small requests. A guest's memory is never pinned: it may give pages away.
const PINNED_BYTES: usize = 2 << 20;

struct Entry {
    connection: Connection,
    /// The connection is on the server's list of the same name.
    ready: bool,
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
    ready: Vec<usize>,
    /// Connections that may have I/O to start.
    advanced: Vec<usize>,
    /// Reused, so that it keeps its room.
    spans: Vec<Span>,
}

impl Queues for Server {}

impl FrontEnd for Server {
    fn configure(&mut self, layout: &Layout, _: &mut Turn) {
        let (pieces, volumes) = (&mut self.shared.pieces, layout.volumes.len());
        let pages = BUFFER_PAGES * volumes / (volumes + layout.volumes_elsewhere).max(1);
        if pages < pieces.budget.total_pages() {
            pieces.pool.shrink();
        }
        pieces.budget.resize(pages, volumes);
    }

    fn adopt(
        &mut self,
        connection: client::Connection,
        volume: usize,
        ticket_guard: TicketGuard,
        _: &mut Turn,
    ) -> io::Result<()> {
        let client::Connection::Nbd(parked) = connection else { unreachable!("it is of another kind") };
        let key = self.entries.vacant_key();
        let connection = Connection::new(key, parked, volume, ticket_guard)?;
        self.volumes.resize(self.volumes.len().max(volume + 1), VolumeClients::default());
        self.volumes[volume].connections += 1;
        self.shared.pieces.connections += 1;
        self.entries.insert(Entry { connection, ready: false, advanced: false, fencing: false });
        self.mark_ready(key);
        Ok(())
    }

    fn on_event(&mut self, key: usize, outcome: Outcome) {
        let (key, operation) = (key / OPERATIONS, key % OPERATIONS);
        self.entries[key].connection.on_event(operation, outcome, &mut self.shared);
        // At once, so that no other connection of this batch gets ahead of a fence.
        self.update_fence(key);
        self.mark_ready(key);
    }

    fn advance(&mut self, turn: &mut Turn) {
        loop {
            while let Some(Finished { owner, result, .. }) = turn.path.pop_finished(Front::Nbd) {
                let key = self.shared.pieces.all[owner].connection;
                self.entries[key].connection.replies.on_finished(owner, result, &mut self.shared);
                self.mark_ready(key);
            }
            if self.ready.is_empty() {
                return;
            }
            let batch = self.ready.len();
            for index in 0..batch {
                self.advance_one(self.ready[index], turn);
            }
            self.ready.drain(..batch);
        }
    }

    fn start_io(&mut self, driver: &mut Driver) {
        for key in self.advanced.drain(..) {
            let entry = &mut self.entries[key];
            entry.advanced = false;
            entry.connection.start_io(&self.shared, &mut self.spans, driver);
            if entry.connection.is_over() {
                self.volumes[entry.connection.volume()].connections -= 1;
                self.shared.pieces.connections -= 1;
                self.entries.remove(key);
            }
        }
    }

    fn connections(&self, volume: usize) -> usize {
        self.volumes.get(volume).map_or(0, |clients| clients.connections)
    }

    fn wind_down(&mut self, chosen: &Chosen) {
        self.for_connections(|it| chosen.has(it.volume(), Some(&it.ticket_guard)), Connection::wind_down);
    }

    fn disconnect(&mut self, chosen: &Chosen, _: &mut Turn) {
        self.for_connections(|it| chosen.has(it.volume(), Some(&it.ticket_guard)), Connection::fail);
    }

    fn suspend(&mut self) {
        self.for_connections(|_| true, |it| it.replies.suspended = true);
    }

    fn is_suspended(&self) -> bool {
        !self.entries.iter().any(|(_, entry)| entry.connection.is_busy())
    }

    fn hand_over(&mut self) -> Vec<Client> {
        let mut pending_requests: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.shared
            .pending_requests
            .iter()
            .for_each(|(key, it)| pending_requests.entry(it.connection).or_default().push(key));
        let park = |(key, entry): (usize, Entry)| {
            entry.connection.hand_over(&pending_requests.remove(&key).unwrap_or_default(), &self.shared)
        };
        std::mem::take(&mut self.entries).into_iter().filter_map(park).collect()
    }

    fn can_shrink(&self) -> bool {
        self.shared.pieces.pool.can_shrink()
    }

    fn shrink(&mut self, _: &mut Driver) {
        self.shared.pieces.pool.shrink();
    }
}

impl Server {
    pub(crate) fn new(driver: &mut Driver) -> io::Result<Self> {
        let mut shared = Shared { pieces: Pieces::new()?, pending_requests: Slab::new() };
        driver.pin_when_used(shared.pieces.pool.keep_first(PINNED_BYTES));
        let (entries, volumes, ready, advanced, spans) = Default::default();
        Ok(Self { entries, volumes, shared, ready, advanced, spans })
    }

    fn advance_one(&mut self, key: usize, turn: &mut Turn) {
        let entry = &mut self.entries[key];
        entry.ready = false;
        let fenced = self.volumes[entry.connection.volume()].fences > usize::from(entry.fencing);
        entry.connection.advance(fenced, &mut self.shared, turn);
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
            self.for_connections(|other| other.volume() == volume, |_| {});
        }
    }

    fn for_connections(&mut self, chosen: impl Fn(&Connection) -> bool, change: impl Fn(&mut Connection)) {
        for (key, entry) in self.entries.iter_mut().filter(|(_, entry)| chosen(&entry.connection)) {
            change(&mut entry.connection);
            entry.mark_ready(key, &mut self.ready);
        }
    }

    fn mark_ready(&mut self, key: usize) {
        self.entries[key].mark_ready(key, &mut self.ready);
    }
}

impl Entry {
    fn mark_ready(&mut self, key: usize, ready: &mut Vec<usize>) {
        if !std::mem::replace(&mut self.ready, true) {
            ready.push(key);
        }
    }
}
