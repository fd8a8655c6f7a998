//! The volumes that clients may open, and the limits on connections.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use iofair_nbd::{Export, Exports, Refusal, Session};

use crate::Volume;
use crate::disk_thread::Message;
use crate::mailbox::Mailbox;

const MAX_VOLUME_CONNECTIONS: usize = 128;
/// Past this many in all, only volumes that have no connection take one.
const CROWDED_CONNECTIONS: usize = 4096;
pub(super) const MAX_CONNECTIONS: usize = 2 * CROWDED_CONNECTIONS;

/// A volume for as long as its clients may stay connected.
struct Offer {
    name: String,
    disk: Mailbox<Message>,
    connections: AtomicUsize,
    withdrawn: AtomicBool,
}

/// The right to one connection.
pub(crate) struct Permit {
    offer: Arc<Offer>,
    all_connections: Arc<AtomicUsize>,
    /// How many connections there were before this one.
    pub(super) earlier_connections: usize,
}

impl Permit {
    /// `None` if a reload took the volume away during the handshake.
    pub(super) fn volume_name(&self) -> Option<&str> {
        (!self.offer.withdrawn.load(Ordering::SeqCst)).then_some(&self.offer.name)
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
    all_connections: Arc<AtomicUsize>,
}

impl Catalog {
    /// Adds a volume, or brings its size up to date.
    pub(crate) fn offer(&self, volume: &Volume, disk: &Mailbox<Message>) {
        let export = Export { size: volume.image.size, read_only: volume.image.read_only };
        let new = || {
            let (connections, withdrawn) = Default::default();
            (
                export,
                Arc::new(Offer { name: volume.name.clone(), disk: disk.clone(), connections, withdrawn }),
            )
        };
        self.offers().entry(volume.name.clone()).or_insert_with(new).0 = export;
    }

    pub(crate) fn withdraw(&self, name: &str) {
        if let Some((_, offer)) = self.offers().remove(name) {
            offer.withdrawn.store(true, Ordering::SeqCst);
        }
    }

    fn offers(&self) -> MutexGuard<'_, BTreeMap<String, (Export, Arc<Offer>)>> {
        self.offers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Exports for Catalog {
    type Opened = Permit;

    fn names(&self) -> Vec<String> {
        self.offers().keys().cloned().collect()
    }

    fn describe(&self, name: &str) -> Option<Export> {
        self.offers().get(name).map(|(export, _)| *export)
    }

    fn open(&self, name: &str) -> Result<(Export, Permit), Refusal> {
        let (export, offer) = self.offers().get(name).cloned().ok_or(Refusal::Unknown)?;
        let own = offer.connections.fetch_add(1, Ordering::SeqCst);
        let all = self.all_connections.fetch_add(1, Ordering::SeqCst);
        let permit =
            Permit { offer, all_connections: Arc::clone(&self.all_connections), earlier_connections: all };
        if own >= MAX_VOLUME_CONNECTIONS {
            return Err(Refusal::Policy(format!(
                "volume {name:?} has its limit of {own} connections; close one"
            )));
        }
        if all >= if own == 0 { MAX_CONNECTIONS } else { CROWDED_CONNECTIONS } {
            return Err(Refusal::Policy(format!("the server has its limit of {all} connections; close one")));
        }
        Ok((export, permit))
    }
}
