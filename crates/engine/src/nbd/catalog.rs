//! The volumes that clients may open, and the limits on connections.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use iofair_nbd::{Export, Exports, Refusal, Session, TlsRule};

use super::access::{Door, Peer};
use crate::disk_thread::Message;
use crate::mailbox::Mailbox;
use crate::{Layout, Tls, Volume};

const MAX_VOLUME_CONNECTIONS: usize = 128;
/// Past this many in all, only volumes that have no connection take one.
const CROWDED_CONNECTIONS: usize = 4096;
pub(super) const MAX_CONNECTIONS: usize = 2 * CROWDED_CONNECTIONS;
/// Each may hold 80 KiB in the relay.
const MAX_TLS_CONNECTIONS: usize = 1024;

/// A volume for as long as its clients may stay connected.
struct Offer {
    name: String,
    disk: Mailbox<Message>,
    door: Mutex<Door>,
    connections: AtomicUsize,
    withdrawn: AtomicBool,
}

impl Offer {
    fn admits(&self, peer: &Peer) -> bool {
        lock(&self.door).admits(peer)
    }
}

/// The right to one connection.
pub(crate) struct Permit {
    offer: Arc<Offer>,
    peer: Peer,
    all_connections: Arc<AtomicUsize>,
    tls_seat: Option<Arc<()>>,
    /// How many connections there were before this one.
    pub(super) earlier_connections: usize,
}

impl Permit {
    /// `None` if a reload took the volume away, or closed it to this client, during the handshake.
    pub(super) fn volume_name(&self) -> Option<&str> {
        (!self.offer.withdrawn.load(Ordering::SeqCst) && self.is_welcome()).then_some(&self.offer.name)
    }

    pub(super) fn is_welcome(&self) -> bool {
        self.offer.admits(&self.peer)
    }

    pub(super) fn tls_seat(&self) -> Option<Arc<()>> {
        self.tls_seat.clone()
    }

    /// Passes the client to its disk's thread.
    pub(super) fn hand_over(self, socket: OwnedFd, session: Session) {
        let offer = Arc::clone(&self.offer);
        offer.disk.send(Message::Adopt(Client { socket, session, permit: self }));
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.offer.connections.fetch_sub(1, Ordering::SeqCst);
        self.all_connections.fetch_sub(1, Ordering::SeqCst);
    }
}

/// A client that has finished its handshake.
pub(crate) struct Client {
    pub(super) socket: OwnedFd,
    pub(super) session: Session,
    pub(super) permit: Permit,
}

#[derive(Default)]
pub(crate) struct Catalog {
    offers: Mutex<BTreeMap<String, (Export, Arc<Offer>)>>,
    tls: Mutex<Option<Tls>>,
    all_connections: Arc<AtomicUsize>,
    /// Each TLS connection has a clone for as long as it lasts.
    tls_seats: Arc<()>,
}

impl Catalog {
    /// Sets who may come in, and who may open the volumes that are on offer already.
    pub(crate) fn restrict(&self, layout: &Layout) {
        *lock(&self.tls) = layout.tls.clone();
        let offers = lock(&self.offers);
        for volume in &layout.volumes {
            if let Some((_, offer)) = offers.get(&volume.name) {
                *lock(&offer.door) = self.door(volume);
            }
        }
    }

    /// Adds a volume, or brings its size up to date.
    pub(crate) fn offer(&self, volume: &Volume, disk: &Mailbox<Message>) {
        let export = Export { size: volume.image.size, read_only: volume.image.read_only };
        let new = || {
            let (connections, withdrawn) = Default::default();
            let (name, disk, door) = (volume.name.clone(), disk.clone(), Mutex::new(self.door(volume)));
            (export, Arc::new(Offer { name, disk, door, connections, withdrawn }))
        };
        lock(&self.offers).entry(volume.name.clone()).or_insert_with(new).0 = export;
    }

    pub(crate) fn withdraw(&self, name: &str) {
        if let Some((_, offer)) = lock(&self.offers).remove(name) {
            offer.withdrawn.store(true, Ordering::SeqCst);
        }
    }

    pub(super) fn tls(&self) -> Option<Tls> {
        lock(&self.tls).clone()
    }

    fn door(&self, volume: &Volume) -> Door {
        Door { allowed: volume.allowed.clone(), has_tls: lock(&self.tls).is_some() }
    }
}

/// The catalog as one client sees it. A volume that it may not open does not exist.
pub(super) struct View<'a> {
    pub catalog: &'a Catalog,
    pub peer: &'a Peer,
    pub tls_rule: TlsRule,
}

impl View<'_> {
    fn find(&self, name: &str) -> Option<(Export, Arc<Offer>)> {
        lock(&self.catalog.offers).get(name).filter(|(_, offer)| offer.admits(self.peer)).cloned()
    }
}

impl Exports for View<'_> {
    type Opened = Permit;

    fn names(&self) -> Vec<String> {
        let offers = lock(&self.catalog.offers);
        offers
            .values()
            .filter(|(_, offer)| offer.admits(self.peer))
            .map(|(_, offer)| offer.name.clone())
            .collect()
    }

    fn describe(&self, name: &str) -> Option<Export> {
        self.find(name).map(|(export, _)| export)
    }

    fn open(&self, name: &str) -> Result<(Export, Permit), Refusal> {
        let Catalog { all_connections, tls_seats, .. } = self.catalog;
        let (export, offer) = self.find(name).ok_or(Refusal::Unknown)?;
        let own = offer.connections.fetch_add(1, Ordering::SeqCst);
        let all = all_connections.fetch_add(1, Ordering::SeqCst);
        let permit = Permit {
            offer,
            peer: self.peer.clone(),
            all_connections: Arc::clone(all_connections),
            tls_seat: self.peer.certificate.as_ref().map(|_| Arc::clone(tls_seats)),
            earlier_connections: all,
        };
        let full = |whose: &str, count: usize, kind: &str| {
            Err(Refusal::Policy(format!("{whose} has its limit of {count} {kind}connections; close one")))
        };
        if own >= MAX_VOLUME_CONNECTIONS {
            return full(&format!("volume {name:?}"), own, "");
        }
        if all >= if own == 0 { MAX_CONNECTIONS } else { CROWDED_CONNECTIONS } {
            return full("the server", all, "");
        }
        if permit.tls_seat.is_some() && Arc::strong_count(tls_seats) - 1 > MAX_TLS_CONNECTIONS {
            return full("the server", MAX_TLS_CONNECTIONS, "TLS ");
        }
        Ok((export, permit))
    }

    fn tls_rule(&self) -> TlsRule {
        self.tls_rule
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
