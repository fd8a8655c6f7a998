//! The volumes that clients may open, the clients that have, and the limits on their number.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use iofair_nbd::{Export, Exports, Refusal, Session, TlsRule};

use super::exclusive::Exclusive;
use super::writers::Verdict;
use super::{Allowed, Tls};
use crate::client::{Client, Connection, Ticket};
use crate::logging::is_logged;
use crate::nbd::MAX_CONNECTIONS;
use crate::peer::{Endpoint, Peer};
use crate::{clock, nbd, vhost};

const MAX_VOLUME_CONNECTIONS: usize = 128;
const MAX_VOLUME_VMS: usize = 64;
/// Up to this many in all, a connection gets a large receive buffer.
const ROOMY_CONNECTIONS: usize = 256;
/// Past this many, only volumes that have no connection take one.
const CROWDED_CONNECTIONS: usize = MAX_CONNECTIONS / 2;
/// Each may hold 80 KiB in the relay.
const MAX_TLS_CONNECTIONS: usize = 1024;

/// Where the clients of a volume are served.
pub trait Destination: Send + Sync {
    /// Never waits. Returns false if the client was dropped; otherwise [`Catalog::close`] must hear of its end.
    fn adopt(&self, since: u64, client: Client) -> bool;
}

#[derive(Clone)]
pub struct Offer {
    pub size: u64,
    pub read_only: bool,
    pub allowed: Allowed,
    pub takes_vms: bool,
    /// The number of the first layout that may serve its clients. In an earlier one, the name meant something else.
    pub since: u64,
    /// `None` while the volume has failed.
    pub destination: Option<Arc<dyn Destination>>,
}

#[derive(Default)]
struct State {
    offers: BTreeMap<String, Offer>,
    tls: Option<Tls>,
    tickets: BTreeMap<u64, Ticket>,
    /// By whether they are VMs, and the volume.
    counts: BTreeMap<(bool, String), usize>,
    nbd_connections: usize,
    last_id: u64,
    exclusive: Exclusive,
    /// It is about to be removed, and takes no client.
    closing: Option<String>,
    /// Any client can cause these, so the log thins out.
    refusals: u64,
}

#[derive(Default)]
pub struct Catalog {
    state: Mutex<State>,
    /// Each TLS connection has a clone for as long as it lasts.
    tls_slots: Arc<()>,
}

impl Catalog {
    /// Replaces the offers. Returns the tickets of the clients that are no longer admitted.
    pub fn update(&self, offers: BTreeMap<String, Offer>, tls: Option<Tls>) -> Vec<u64> {
        let mut state = self.lock();
        state.exclusive.on_served(|name| offers.get(name).is_some_and(|it| it.destination.is_some()));
        (state.offers, state.tls) = (offers, tls);
        let is_barred = |it: &&Ticket| {
            state.offers.contains_key(&it.volume) && state.find(&it.volume, &it.peer).is_none()
        };
        state.tickets.values().filter(is_barred).map(|ticket| ticket.id).collect()
    }

    pub fn tickets(&self, ids: impl IntoIterator<Item = u64>) -> Vec<Ticket> {
        let state = self.lock();
        ids.into_iter().filter_map(|id| state.tickets.get(&id).cloned()).collect()
    }

    /// Counts clients that an earlier process has let in. `takes_writes` says whether a volume is writable.
    pub fn restore(&self, tickets: Vec<Ticket>, takes_writes: impl Fn(&str) -> bool) {
        let mut state = self.lock();
        for ticket in tickets {
            if takes_writes(&ticket.volume) {
                state.exclusive.change(&ticket.volume, |writers, _| writers.restore(ticket.id, &ticket.peer));
            }
            state.insert(ticket);
        }
    }

    pub fn close(&self, ids: impl IntoIterator<Item = u64>) {
        let mut state = self.lock();
        ids.into_iter().for_each(|id| state.remove(id));
    }

    /// As [`close`](Self::close), for clients that may reconnect, and so keep their exclusive volumes for a while.
    pub fn cut_off(&self, ids: impl IntoIterator<Item = u64>) {
        let state = &mut *self.lock();
        for id in ids {
            if let Some(ticket) = state.tickets.get(&id).filter(|it| state.exclusive.contains(&it.volume)) {
                state.exclusive.change(&ticket.volume, |writers, now| writers.cut_off(id, now));
            }
            state.remove(id);
        }
    }

    /// Who has each connection, by volume.
    pub fn clients(&self) -> BTreeMap<String, Vec<String>> {
        let mut clients = BTreeMap::<_, Vec<_>>::new();
        for Ticket { volume, peer, .. } in self.lock().tickets.values() {
            clients.entry(volume.clone()).or_default().push(peer.to_string());
        }
        clients
    }

    pub fn has_nbd_clients(&self, volume: &str) -> bool {
        self.lock().count(false, volume) > 0
    }

    /// Keeps new clients off a volume that is about to be removed.
    pub fn set_closing(&self, volume: Option<&str>) {
        self.lock().closing = volume.map(str::to_owned);
    }

    /// The volumes that take one writer, each with the link to its block device if it has one.
    pub fn set_exclusive(&self, volumes: BTreeMap<String, Option<PathBuf>>) {
        self.lock().exclusive.set_volumes(volumes);
    }

    /// Lets one more writer come until a time since the machine's start, or takes that back.
    pub fn allow_second_writer(&self, volume: &str, until: Option<Duration>) {
        self.lock().exclusive.change(volume, |writers, _| writers.allow_second(until));
    }

    pub fn takes_second_writer(&self, volume: &str) -> bool {
        self.lock().exclusive.takes_second(volume)
    }

    /// An exclusive volume that moves to another daemon with its writer takes no other.
    pub fn set_leaving(&self, volume: &str, is_leaving: bool) {
        self.lock().exclusive.change(volume, |writers, now| writers.set_leaving(is_leaving, now));
    }

    /// Who holds the exclusive volumes, if anybody does.
    pub fn save_writers(&self) -> Option<String> {
        self.lock().exclusive.save()
    }

    /// The writers count as [`cut_off`](Self::cut_off), unless their tickets are then [`restore`](Self::restore)d.
    pub fn load_writers(&self, saved: &str) {
        self.lock().exclusive.load(saved);
    }

    /// The listener hears whenever [`save_writers`](Self::save_writers) may have changed.
    pub fn listen(&self, listener: SyncSender<()>) {
        self.lock().exclusive.listen(listener);
    }

    pub(super) fn with_exclusive<T>(&self, act: impl FnOnce(&mut Exclusive) -> T) -> T {
        act(&mut self.lock().exclusive)
    }

    pub fn tls_connections(&self) -> usize {
        Arc::strong_count(&self.tls_slots) - 1
    }

    pub(super) fn tls(&self) -> Option<Tls> {
        self.lock().tls.clone()
    }

    /// Passes a VM on, says why not, or gives its socket back if it must wait.
    pub(super) fn admit_vm(
        &self,
        volume: &str,
        peer: &Peer,
        waited: Duration,
        socket: OwnedFd,
    ) -> Result<Option<OwnedFd>, String> {
        let mut state = self.lock();
        let writes = !state.find(volume, peer).ok_or("its user is not in allow-users")?.read_only;
        match state.judge(volume, peer, waited) {
            Verdict::Admit => {}
            Verdict::Wait => return Ok(Some(socket)),
            Verdict::Refuse(why) => return Err(format!("it {why}")),
        }
        if state.count(true, volume) >= MAX_VOLUME_VMS {
            return Err(format!("it has its limit of {MAX_VOLUME_VMS}; close one"));
        }
        let id = state.issue(volume, peer, writes);
        state.pass_on(id, Connection::Vhost(vhost::Parked::new(socket)), |_| true);
        Ok(None)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn find(&self, name: &str, peer: &Peer) -> Option<&Offer> {
        let admits = |offer: &&Offer| {
            offer.allowed.admits(peer, self.tls.is_some()) && (offer.takes_vms || !peer.is_vm)
        };
        self.offers.get(name).filter(admits)
    }

    fn judge(&mut self, volume: &str, peer: &Peer, waited: Duration) -> Verdict {
        if self.closing.as_deref() == Some(volume) {
            return Verdict::Refuse("is being removed".to_owned());
        }
        self.exclusive.judge(volume, peer, waited)
    }

    fn count(&self, is_vm: bool, volume: &str) -> usize {
        self.counts.get(&(is_vm, volume.to_owned())).copied().unwrap_or(0)
    }

    fn issue(&mut self, volume: &str, peer: &Peer, writes: bool) -> u64 {
        // By the clock, so that it differs from those of an earlier program.
        self.last_id = (self.last_id + 1).max(clock::since_boot().as_nanos() as u64);
        self.insert(Ticket { id: self.last_id, volume: volume.to_owned(), peer: peer.clone() });
        if writes {
            self.exclusive.add(volume, self.last_id, peer);
        }
        self.last_id
    }

    fn insert(&mut self, ticket: Ticket) {
        if self.tickets.contains_key(&ticket.id) {
            return;
        }
        *self.counts.entry((ticket.peer.is_vm, ticket.volume.clone())).or_default() += 1;
        self.nbd_connections += usize::from(!ticket.peer.is_vm);
        self.tickets.insert(ticket.id, ticket);
    }

    fn remove(&mut self, id: u64) {
        let Some(Ticket { volume, peer, .. }) = self.tickets.remove(&id) else { return };
        self.exclusive.change(&volume, |writers, _| writers.remove(id));
        self.nbd_connections -= usize::from(!peer.is_vm);
        let key = (peer.is_vm, volume);
        if let Some(left @ 1..) = self.counts.remove(&key).map(|count| count - 1) {
            self.counts.insert(key, left);
        }
    }

    /// Gives a client to its destination, or drops it if a reload has changed the offer since the ticket was issued.
    fn pass_on(&mut self, id: u64, connection: Connection, fits: impl Fn(&&Offer) -> bool) {
        let passed = self.tickets.get(&id).and_then(|ticket| {
            let offer = self.find(&ticket.volume, &ticket.peer).filter(fits)?;
            Some(
                offer.destination.as_ref()?.adopt(offer.since, Client { ticket: ticket.clone(), connection }),
            )
        });
        if passed != Some(true) {
            self.remove(id);
        }
    }
}

/// The right to one NBD connection, until its handshake is over.
pub(super) struct Permit {
    catalog: Arc<Catalog>,
    id: Option<u64>,
    is_roomy: bool,
    pub tls_slot: Option<Arc<()>>,
}

impl Permit {
    pub(super) fn pass_on(mut self, socket: OwnedFd, session: Session) {
        let (Some(id), Export { size, read_only }) = (self.id.take(), session.export) else { return };
        let connection = Connection::Nbd(nbd::Parked::new(socket, session, self.is_roomy));
        self.catalog
            .lock()
            .pass_on(id, connection, |offer| offer.size >= size && offer.read_only == read_only);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.catalog.close(self.id);
    }
}

/// The catalog as one client sees it. A volume that it may not open does not exist.
pub(super) struct View<'a> {
    pub catalog: &'a Arc<Catalog>,
    pub peer: &'a Peer,
    pub tls_rule: TlsRule,
    /// Since it first asked for the volume.
    pub waited: Duration,
    /// Its process is yet to be looked for, if that is needed.
    pub lacks_owner: bool,
    /// Set to the volume when a refusal only means that the client must wait.
    pub awaited: Cell<Option<String>>,
}

impl View<'_> {
    pub(super) fn must_wait(&self, volume: &str) -> bool {
        self.judge(&mut self.catalog.lock(), volume) == Verdict::Wait
    }

    fn judge(&self, state: &mut State, volume: &str) -> Verdict {
        match self.peer.endpoint {
            Endpoint::Local { .. } if self.lacks_owner && state.exclusive.contains(volume) => Verdict::Wait,
            _ => state.judge(volume, self.peer, self.waited),
        }
    }
}

fn export(offer: &Offer) -> Option<Export> {
    offer.destination.is_some().then_some(Export { size: offer.size, read_only: offer.read_only })
}

impl Exports for View<'_> {
    type Opened = Permit;

    fn names(&self) -> Vec<String> {
        let state = self.catalog.lock();
        state
            .offers
            .keys()
            .filter(|name| state.find(name, self.peer).and_then(export).is_some())
            .cloned()
            .collect()
    }

    fn describe(&self, name: &str) -> Option<Export> {
        self.catalog.lock().find(name, self.peer).and_then(export)
    }

    fn open(&self, name: &str) -> Result<(Export, Permit), Refusal> {
        let mut state = self.catalog.lock();
        let failed =
            || Refusal::Policy(format!("volume {name:?} has failed; `iofair stat` on its host says why"));
        let export = export(state.find(name, self.peer).ok_or(Refusal::Unknown)?).ok_or_else(failed)?;
        let verdict = self.judge(&mut state, name);
        self.awaited.set((verdict == Verdict::Wait).then(|| name.to_owned()));
        match verdict {
            Verdict::Admit => {}
            Verdict::Wait => {
                return Err(Refusal::Policy(format!("volume {name:?} is changing hands; try again")));
            }
            Verdict::Refuse(why) => {
                state.refusals += 1;
                if is_logged(state.refusals, 64) {
                    log::warn!("refused {}: volume {name:?} {why}", self.peer);
                }
                return Err(Refusal::Policy(format!("volume {name:?} {why}")));
            }
        }
        let (own, all) = (state.count(false, name), state.nbd_connections);
        let full = |whose: &str, count: usize, kind: &str| {
            Err(Refusal::Policy(format!("{whose} has its limit of {count} {kind}connections; close one")))
        };
        if own >= MAX_VOLUME_CONNECTIONS {
            return full(&format!("volume {name:?}"), own, "");
        }
        if all >= if own == 0 { MAX_CONNECTIONS } else { CROWDED_CONNECTIONS } {
            return full("the server", all, "");
        }
        if self.peer.certificate.is_some() && self.catalog.tls_connections() >= MAX_TLS_CONNECTIONS {
            return full("the server", MAX_TLS_CONNECTIONS, "TLS ");
        }
        let permit = Permit {
            catalog: Arc::clone(self.catalog),
            id: Some(state.issue(name, self.peer, !export.read_only)),
            is_roomy: all < ROOMY_CONNECTIONS,
            tls_slot: self.peer.certificate.as_ref().map(|_| Arc::clone(&self.catalog.tls_slots)),
        };
        Ok((export, permit))
    }

    fn tls_rule(&self) -> TlsRule {
        self.tls_rule
    }
}
