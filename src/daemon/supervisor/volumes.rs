//! The policy's volumes and snapshots as the supervisor offers and reports them, whether or not a worker serves them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use iofair::policy::Policy;
use iofair::status::Volume as Shown;
use iofair_engine::{Allowed, Destination, Offer, VmSocket};
use serde::{Deserialize, Serialize};

use super::vm_sockets::VmSockets;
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

pub enum VolumeState {
    /// With its size.
    Served(u64),
    /// Its worker has yet to take it on, and its clients wait for that.
    Starting(u64),
    Failed,
}

/// Those that take one writer, each with its block device if it has one.
pub fn exclusive_volumes(policy: &Policy) -> BTreeMap<String, Option<PathBuf>> {
    let volumes = policy.volumes.iter().filter(|it| it.exclusive && !it.image.read_only);
    volumes.map(|it| (it.image.name.clone(), it.device())).collect()
}

impl Volume {
    /// `placed` gives the `place` and `since` of each.
    pub fn all_of(
        policy: &Policy,
        vm_sockets: &VmSockets,
        mut placed: impl FnMut(&str) -> Option<(Result<Place, String>, u64)>,
    ) -> BTreeMap<String, Self> {
        let volumes = policy.volumes.iter().map(|it| (&it.image.name, Some(it), vm_sockets.of(it)));
        let snapshots =
            policy.transient.snapshots.iter().map(|it| (&it.name, policy.volume(&it.volume), None));
        let mut all = BTreeMap::new();
        for (name, declared, vm_socket) in volumes.chain(snapshots) {
            let Some((place, since)) = placed(name) else { continue };
            // A snapshot that has lost its volume has failed, and takes nobody.
            let allowed = declared.map(|it| it.allowed.clone()).unwrap_or_default();
            all.insert(name.clone(), Self { allowed, vm_socket, place, since });
        }
        all
    }

    pub fn worker<'a>(&self, workers: &'a BTreeMap<String, Worker>) -> Option<&'a Worker> {
        workers.get(&self.place.as_ref().ok()?.worker)
    }

    pub fn takes_writes(&self) -> bool {
        self.place.as_ref().is_ok_and(|place| !place.spec.read_only)
    }

    pub fn state(&self, name: &str, workers: &BTreeMap<String, Worker>) -> VolumeState {
        match self.worker(workers).zip(self.place.as_ref().ok()) {
            Some((worker, place)) if worker.applied < self.since => VolumeState::Starting(place.size),
            found => found
                .and_then(|(worker, _)| worker.served.get(name))
                .map_or(VolumeState::Failed, |&size| VolumeState::Served(size)),
        }
    }

    /// Why it is not served, or not as the policy says. A hung disk is left to the caller.
    pub fn failure(&self, name: &str, workers: &BTreeMap<String, Worker>) -> Option<String> {
        let told = || self.worker(workers).filter(|it| it.applied >= self.since)?.failures.get(name).cloned();
        self.place.as_ref().err().cloned().or_else(told)
    }

    pub fn offer(&self, name: &str, workers: &BTreeMap<String, Worker>) -> Offer {
        let size = match self.state(name, workers) {
            VolumeState::Served(size) | VolumeState::Starting(size) => Some(size),
            VolumeState::Failed => None,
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
        let counted = || {
            let mut disks = worker?.session.stats.iter();
            disks.find_map(|disk| disk.volumes.get(name)?.failure.clone())
        };
        let failure = self.failure(name, workers).or_else(counted);
        shown.failure = failure.or_else(|| worker.is_some_and(Worker::is_unresponsive).then(hung));
        shown.state = match self.state(name, workers) {
            _ if shown.failure.is_some() => "failed",
            VolumeState::Served(_) => "serving",
            VolumeState::Starting(_) => "starting",
            VolumeState::Failed => "failed",
        }
        .into();
    }
}
