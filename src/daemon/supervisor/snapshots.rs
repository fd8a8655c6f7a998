//! A snapshot lives in the worker that took it. One that is lost stays failed: taken anew, it would hold later data.

use iofair_disk::{Format, ImageSpec, Plan};
use iofair_engine::Snapshot;

use super::volumes::Place;
use super::workers::State;

/// Where it is served once its volume has this place and plan, or why it is not.
pub fn place(snapshot: &Snapshot, origin: Option<(&Place, &Plan)>, state: &State) -> Result<Place, String> {
    let Snapshot { name, volume, .. } = snapshot;
    let (place, plan) = match (state.volumes.get(name).map(|it| &it.place), origin) {
        (Some(Err(why)), _) => return Err(why.clone()),
        (_, None) => return Err(lost(name, &format!("volume {volume:?} was removed, or has moved"))),
        (_, Some(origin)) => origin,
    };
    let Some(Ok(taken)) = state.volumes.get(name).map(|it| &it.place) else {
        let spec = ImageSpec { name: name.clone(), read_only: true, ..place.spec.clone() };
        return Ok(Place { spec, ..place.clone() });
    };
    let layout = |it: &Plan| (it.offset, it.spec.format.unwrap_or(Format::Raw));
    let is_same = |old: &Plan| old.shares_a_lock_with(plan) && layout(old) == layout(plan);
    match taken.worker == place.worker && state.plans().any(|old| old.spec.name == *volume && is_same(old)) {
        true => Ok(taken.clone()),
        false => Err(lost(name, &format!("volume {volume:?} was given another image or disk"))),
    }
}

fn lost(name: &str, cause: &str) -> String {
    format!("snapshot {name:?} is lost, as {cause}; remove it, and take a new one")
}

impl State {
    pub fn on_worker_died(&mut self, worker: &str) {
        let Some(snapshots) = self.all.get_mut(worker).map(|it| std::mem::take(&mut it.wanted.snapshots))
        else {
            return;
        };
        for Snapshot { name, .. } in snapshots {
            let why = lost(&name, &format!("the worker for disk {worker} has died"));
            log::error!("{why}");
            self.volumes.get_mut(&name).into_iter().for_each(|it| it.place = Err(why.clone()));
        }
    }

    /// Keeps those that the worker has turned down out of its later setups.
    pub fn drop_refused_snapshots(&mut self, worker: &str) {
        let Some(worker) = self.all.get_mut(worker) else { return };
        worker.wanted.snapshots.retain(|Snapshot { name, volume: origin, .. }| {
            let Some(volume) = self.volumes.get_mut(name).filter(|it| worker.applied >= it.since) else {
                return true;
            };
            let unserved = || {
                (!worker.served.contains_key(name))
                    .then(|| lost(name, &format!("volume {origin:?} has failed")))
            };
            worker.failures.get(name).cloned().or_else(unserved).map(|why| volume.place = Err(why)).is_none()
        });
    }
}
