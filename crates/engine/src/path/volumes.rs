//! The volumes that have a part on this disk, with their backing stores and their volume files here.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use iofair_disk::Image;
use iofair_sched::GroupId;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::files::Files;
use super::gate::{Gate, Held};
use super::volume_file::{Faults, VolumeFile};
use crate::backing::{
    self, Backing, FileName, FileRoute, OrderQueue, Payer, SnapshotState, SnapshotStore, TaskResources,
    WithSnapshots,
};
use crate::cache::Caches;
use crate::{Place, Volume};

pub(super) struct VolumeState {
    pub place: Arc<Place>,
    pub group: GroupId,
    pub image: Image,
    /// Another disk's thread serves it, and sends here what it needs of this disk.
    is_served_elsewhere: bool,
    /// A key for each of its files, or `None` for one that is on another disk.
    pub volume_files: Vec<Option<usize>>,
    /// Its own backing store. `backing` is the same, but keeps old data for the snapshots first.
    pub store: Rc<dyn Backing>,
    pub backing: Rc<dyn Backing>,
    pub snapshots: Vec<Rc<SnapshotStore>>,
    /// Set if the volume is a snapshot, with the key of its origin.
    pub snapshot: Option<(usize, Rc<SnapshotStore>)>,
    pub payer: Rc<Payer>,
    pub gate: Gate,
}

impl VolumeState {
    fn change_snapshots(&mut self, change: impl FnOnce(&mut Vec<Rc<SnapshotStore>>)) {
        change(&mut self.snapshots);
        let (volume, snapshots) = (Rc::clone(&self.store), self.snapshots.clone());
        self.backing =
            if snapshots.is_empty() { volume } else { Rc::new(WithSnapshots { volume, snapshots }) };
    }
}

/// What a restart must carry over of one volume.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct VolumeKnowledge {
    #[serde(flatten)]
    faults: Faults,
    #[serde(default)]
    snapshot: Option<SnapshotState>,
}

pub(crate) struct Volumes {
    pub(super) all: Slab<VolumeState>,
    pub keys: BTreeMap<String, usize>,
    pub(super) volume_files: Slab<VolumeFile>,
    pub order_queue: Arc<OrderQueue>,
    /// Those of the other disks, by name. Every file that is on none of them counts as being on this one.
    pub other_queues: BTreeMap<String, Arc<OrderQueue>>,
    pub(super) resources: Rc<TaskResources>,
    /// The volumes whose gates are to close.
    closing: Vec<usize>,
}

impl Volumes {
    pub(super) fn new(order_queue: Arc<OrderQueue>, resources: TaskResources) -> Self {
        let (all, keys, volume_files, other_queues, closing) = Default::default();
        Self { all, keys, volume_files, order_queue, other_queues, resources: Rc::new(resources), closing }
    }

    /// A snapshot comes after its volume.
    pub(super) fn add(&mut self, volume: &Volume, group: GroupId, files: &mut Files) -> io::Result<()> {
        let (name, image): (Arc<str>, _) = (volume.name.as_str().into(), &volume.image);
        let (mut volume_files, mut routes) = (Vec::new(), Vec::new());
        for (index, file) in volume.files().enumerate() {
            let elsewhere = self.other_queues.get(&file.disk);
            let mut add = || {
                let is_layer = file.qcow2.is_some() || index > 0;
                let length = is_layer.then(|| file.file.metadata()).transpose()?.map(|status| status.len());
                let volume_file =
                    VolumeFile::new(Arc::clone(&name), file.clone(), length, files.add_user(&file.file)?);
                io::Result::Ok(self.volume_files.insert(volume_file))
            };
            volume_files.push(if elsewhere.is_none() { Some(add()?) } else { None });
            routes.push(FileRoute {
                file: (Arc::clone(&name), index),
                order_queue: Arc::clone(elsewhere.unwrap_or(&self.order_queue)),
            });
        }
        let origin =
            volume.origin.as_ref().and_then(|it| Some((*self.keys.get(&it.volume)?, it.copies.is_none())));
        let snapshot = origin.map(|(key, is_reflink)| {
            let source = match is_reflink {
                true => backing::open(&name, image, routes.clone()),
                false => Rc::clone(&self.all[key].store),
            };
            let snapshot = Rc::new(SnapshotStore::new(image.size, source, is_reflink, routes[0].clone()));
            self.all[key].change_snapshots(|all| all.push(Rc::clone(&snapshot)));
            (key, snapshot)
        });
        let store = snapshot.as_ref().map_or_else(|| backing::open(&name, image, routes), |it| it.1.clone());
        let key = self.all.insert(VolumeState {
            place: place(volume),
            group,
            image: image.clone(),
            is_served_elsewhere: self.other_queues.contains_key(&image.disk),
            volume_files,
            backing: Rc::clone(&store),
            store,
            snapshots: Vec::new(),
            snapshot,
            payer: Rc::new(Payer::new(name, Rc::clone(&self.resources))),
            gate: if image.is_shared { Gate::closed() } else { Gate::default() },
        });
        self.keys.insert(volume.name.clone(), key);
        Ok(())
    }

    /// Takes the same volume after a reload, which may have grown it.
    pub(super) fn update(&mut self, key: usize, volume: &Volume) {
        let state = &mut self.all[key];
        (state.place, state.image) = (place(volume), volume.image.clone());
        if let Some((volume_file, file)) = state.volume_files[0].zip(volume.files().next()) {
            let image = &mut self.volume_files[volume_file].image;
            *image = Image { disk_position: image.disk_position, ..file.clone() };
        }
    }

    /// The volume must have no jobs, and its snapshots must go with it. Returns false if it is known to have lost writes.
    pub(super) fn remove(&mut self, key: usize, files: &mut Files) -> bool {
        self.closing.retain(|&volume| volume != key);
        let volume = self.all.remove(key);
        self.keys.remove(&volume.place.volume);
        if let Some((origin, snapshot)) = &volume.snapshot
            && let Some(origin) = self.all.get_mut(*origin)
        {
            origin.change_snapshots(|all| all.retain(|other| !Rc::ptr_eq(other, snapshot)));
        }
        let volume_files = volume.volume_files.into_iter().flatten().map(|key| self.volume_files.remove(key));
        volume_files
            .inspect(|volume_file| files.remove_user(volume_file.file))
            .filter(|it| it.faults.lost_writes)
            .count()
            == 0
    }

    pub(crate) fn knowledge(&self, volume: usize) -> VolumeKnowledge {
        let volume = &self.all[volume];
        VolumeKnowledge {
            faults: volume.volume_files[0].map(|key| self.volume_files[key].faults).unwrap_or_default(),
            snapshot: volume.snapshot.as_ref().map(|(_, snapshot)| snapshot.state.borrow().clone()),
        }
    }

    pub(crate) fn inherit(&mut self, volume: usize, VolumeKnowledge { faults, snapshot }: VolumeKnowledge) {
        let volume = &self.all[volume];
        volume.volume_files[0].into_iter().for_each(|key| self.volume_files[key].faults = faults);
        volume
            .snapshot
            .iter()
            .zip(snapshot)
            .for_each(|((_, snapshot), state)| *snapshot.state.borrow_mut() = state);
    }

    pub(crate) fn is_waiting(&self, volume: usize) -> bool {
        !self.all[volume].gate.waiting.is_empty()
    }

    pub(crate) fn is_served_elsewhere(&self, volume: usize) -> bool {
        self.all[volume].is_served_elsewhere
    }

    /// Its number of errors, and why it has failed if it is a snapshot.
    pub(super) fn troubles(&self, volume: usize) -> (u64, Option<String>) {
        let volume = &self.all[volume];
        let of_disk: u64 =
            volume.volume_files.iter().flatten().map(|&it| self.volume_files[it].faults.errors).sum();
        let failure =
            volume.snapshot.as_ref().and_then(|(_, snapshot)| snapshot.state.borrow().failure.clone());
        (of_disk + volume.store.errors(), failure)
    }

    /// Returns true once no task has a use for it.
    pub(super) fn vacate(&self, volume: usize) -> bool {
        let volume = &self.all[volume];
        Rc::strong_count(&volume.payer) == 1
            && volume.snapshot.as_ref().is_none_or(|(_, snapshot)| snapshot.close())
    }

    pub(super) fn plan_to_close(&mut self, volume: usize, held: Held, done: SyncSender<()>) {
        self.all[volume].gate.plan_to_close(held, done);
        self.closing.push(volume);
    }

    /// Closes each planned gate once its volume's cache is gone.
    pub(super) fn close_gates(&mut self, caches: &Caches) {
        self.closing.retain(|&key| {
            let volume = &mut self.all[key];
            let is_closed = !caches.has(key) && volume.gate.close();
            volume
                .snapshots
                .iter()
                .filter(|_| volume.gate.holds_everything())
                .for_each(|it| it.fail_unless_reflink());
            !is_closed
        });
    }

    pub(super) fn volume_file_of(&self, (volume, index): &FileName) -> Option<usize> {
        *self.all[*self.keys.get(&**volume)?].volume_files.get(*index)?
    }
}

impl Drop for Volumes {
    fn drop(&mut self) {
        self.order_queue.close();
    }
}

fn place(volume: &Volume) -> Arc<Place> {
    Arc::new(Place {
        disk: volume.image.disk.clone(),
        group: volume.group.clone(),
        volume: volume.name.clone(),
    })
}
