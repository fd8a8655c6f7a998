//! The policy's volumes as the supervisor offers and reports them, whether or not a worker serves them.

use std::collections::BTreeMap;
use std::sync::Arc;

use iofair::snapshot::Volume as Shown;
use iofair_engine::{Allowed, Destination, Offer, VmSocket};
use serde::{Deserialize, Serialize};

use super::worker::Worker;

#[derive(Clone)]
pub struct Volume {
    pub allowed: Allowed,
    pub vm_socket: Option<Arc<VmSocket>>,
    /// Or else why it has none.
    pub place: Result<Place, String>,
    /// The number of the first setup that has it as it is here.
    pub since: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub worker: String,
    pub disk: String,
    pub spec: iofair_disk::ImageSpec,
    pub size: u64,
}

pub enum Standing {
    /// With its size.
    Served(u64),
    /// Its worker has yet to take it on, and its clients wait for that.
    Starting(u64),
    Failed,
}

impl Volume {
    pub fn worker<'a>(&self, workers: &'a BTreeMap<String, Worker>) -> Option<&'a Worker> {
        workers.get(&self.place.as_ref().ok()?.worker)
    }

    pub fn standing(&self, name: &str, workers: &BTreeMap<String, Worker>) -> Standing {
        match self.worker(workers).zip(self.place.as_ref().ok()) {
            Some((worker, place)) if worker.applied < self.since => Standing::Starting(place.size),
            found => found
                .and_then(|(worker, _)| worker.served.get(name))
                .map_or(Standing::Failed, |&size| Standing::Served(size)),
        }
    }

    /// Why it is not served, or not as the policy says. A hung disk is left to the caller.
    pub fn failure(&self, name: &str, workers: &BTreeMap<String, Worker>) -> Option<String> {
        let told = || self.worker(workers).filter(|it| it.applied >= self.since)?.failures.get(name).cloned();
        self.place.as_ref().err().cloned().or_else(told)
    }

    pub fn offer(&self, name: &str, workers: &BTreeMap<String, Worker>) -> Offer {
        let size = match self.standing(name, workers) {
            Standing::Served(size) | Standing::Starting(size) => Some(size),
            Standing::Failed => None,
        };
        Offer {
            size: size.unwrap_or(0),
            read_only: self.place.as_ref().is_ok_and(|place| place.spec.read_only),
            allowed: self.allowed.clone(),
            takes_vms: self.vm_socket.is_some(),
            since: self.since,
            destination: size
                .and(self.worker(workers))
                .map(|it| Arc::clone(&it.route) as Arc<dyn Destination>),
        }
    }

    pub fn show(&self, name: &str, workers: &BTreeMap<String, Worker>, shown: &mut Shown) {
        let worker = self.worker(workers);
        shown.disk = self.place.as_ref().map(|place| place.disk.clone()).unwrap_or_default();
        shown.deleted = worker.is_some_and(|worker| worker.deleted.contains(name));
        let hung = || format!("volume {name:?}: disk {} does not answer; its requests wait", shown.disk);
        shown.failure =
            self.failure(name, workers).or_else(|| worker.is_some_and(Worker::is_unresponsive).then(hung));
        shown.state = match self.standing(name, workers) {
            _ if shown.failure.is_some() => "failed",
            Standing::Served(_) => "serving",
            Standing::Starting(_) => "starting",
            Standing::Failed => "failed",
        }
        .into();
    }
}
