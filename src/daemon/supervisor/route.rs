//! Passes new clients on to a worker, and knows which it has. It has a lock of its own, as the catalog calls it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use iofair_engine::{Client, Destination};

use super::lock;
use crate::daemon::process::Outbox;
use crate::daemon::worker::messages::Order;

/// Each with the number of the first setup that may serve it. The catalog bounds them.
pub type Held = Vec<(u64, Client)>;

#[derive(Default)]
pub struct Route(Mutex<Clients>);

#[derive(Default)]
struct Clients {
    entrance: Entrance,
    /// Their tickets, and whether each has been told to leave.
    tickets: BTreeMap<u64, bool>,
}

#[derive(Default)]
enum Entrance {
    #[default]
    Closed,
    Open(Outbox<Order>),
    /// Until it is known which of two processes serves the disk.
    Held(Held),
}

impl Destination for Route {
    fn adopt(&self, since: u64, client: Client) -> bool {
        let (mut clients, id) = (lock(&self.0), client.ticket.id);
        match &mut clients.entrance {
            Entrance::Closed => return false,
            Entrance::Open(outbox) => outbox.send(Order::Adopt(since, client)),
            Entrance::Held(held) => held.push((since, client)),
        }
        clients.tickets.insert(id, false);
        true
    }
}

impl Route {
    /// Sends the held clients and all new ones to a process, or drops them. Of the earlier ones it has those that
    /// it `keeps`. Returns the tickets that have ended.
    pub fn open(&self, outbox: Option<Outbox<Order>>, keeps: impl Fn(u64) -> bool) -> Vec<u64> {
        let mut clients = lock(&self.0);
        let (mut tickets, held) = (BTreeMap::new(), clients.take_held());
        if let Some(outbox) = &outbox {
            for (since, client) in held {
                tickets.insert(client.ticket.id, false);
                outbox.send(Order::Adopt(since, client));
            }
        }
        tickets.extend(clients.tickets.keys().filter(|&&id| keeps(id)).map(|&id| (id, false)));
        let ended = clients.tickets.keys().copied().filter(|id| !tickets.contains_key(id)).collect();
        *clients = Clients { entrance: outbox.map_or(Entrance::Closed, Entrance::Open), tickets };
        ended
    }

    /// New clients wait behind these until it is opened.
    pub fn hold(&self, mut held: Held) {
        let mut clients = lock(&self.0);
        held.extend(clients.take_held());
        clients.entrance = Entrance::Held(held);
    }

    pub fn take_held(&self) -> Held {
        lock(&self.0).take_held()
    }

    pub fn tickets(&self) -> Vec<u64> {
        lock(&self.0).tickets.keys().copied().collect()
    }

    pub fn add(&self, ids: impl IntoIterator<Item = u64>) {
        lock(&self.0).tickets.extend(ids.into_iter().map(|id| (id, false)));
    }

    pub fn remove(&self, id: u64) {
        lock(&self.0).tickets.remove(&id);
    }

    pub fn evict(&self, ids: &[u64]) {
        let Clients { entrance: Entrance::Open(outbox), tickets } = &mut *lock(&self.0) else { return };
        let is_news = |id: &u64| tickets.get_mut(id).is_some_and(|told| !std::mem::replace(told, true));
        let ids: BTreeSet<_> = ids.iter().copied().filter(is_news).collect();
        if !ids.is_empty() {
            outbox.send(Order::Evict(ids));
        }
    }
}

impl Clients {
    fn take_held(&mut self) -> Held {
        if let Entrance::Held(held) = &mut self.entrance { std::mem::take(held) } else { Held::new() }
    }
}
