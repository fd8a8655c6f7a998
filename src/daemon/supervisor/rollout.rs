//! Brings a change to all the workers. It waits for each for as long as its disk answers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use iofair::policy::{Mode, Policy};
use iofair_disk::{Plan, disks_served_together};
use iofair_engine::{Group, Learned, Snapshot, Tls, divide_cache};

use super::vm_sockets::VmSockets;
use super::volumes::{Place, Volume, VolumeState, exclusive_volumes};
use super::worker::Worker;
use super::workers::{State, Workers};
use super::{file_requests, snapshots};
use crate::daemon::worker::messages::{self, Change, Order, Setup};

/// For a worker whose disk keeps answering, as while a large cache is written out.
const PATIENCE: Duration = Duration::from_secs(120);
/// For a disk to finish the commands that it held when its worker was to be renewed. That is put off afterwards.
const RENEWAL_PATIENCE: Duration = Duration::from_secs(3);
/// A worker that says nothing for this long is asked whether it lives.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// For each of a policy's volumes, in order: its plan, or why it has none.
pub type Plans = Vec<Result<Plan, String>>;

pub struct Rollout<'a> {
    pub workers: &'a Arc<Workers>,
    pub policy: &'a Policy,
    /// Until then, a hung disk is waited for too.
    pub patient_until: Instant,
    /// Disks that are known not to answer.
    pub silent: BTreeSet<String>,
}

/// Setups that the workers have prepared for. Dropping it takes that back.
pub struct Prepared<'a> {
    rollout: &'a Rollout<'a>,
    setups: BTreeMap<String, Setup>,
    places: BTreeMap<String, Result<Place, String>>,
    /// Some volumes' files must first be closed by another worker, which takes a second round.
    pub has_moves: bool,
}

impl Rollout<'_> {
    /// Fails if a volume that is served now would be lost to a mistake, or the `needed` one would not be served.
    pub fn prepare(&self, plans: &Plans, needed: Option<&str>) -> anyhow::Result<Prepared<'_>> {
        let prepared = self.divide(plans, &self.learned_of(plans))?;
        let wants_ublk = |setup: &Setup| setup.volumes.iter().any(|volume| volume.ublk);
        let mut is_renewing = false;
        for (name, setup) in prepared.setups.iter().filter(|(_, setup)| !setup.volumes.is_empty()) {
            self.workers.lock().all.entry(name.clone()).or_default();
            self.workers
                .revive(name, wants_ublk(setup))
                .with_context(|| format!("cannot start a worker for disk {name}"))?;
            let mut state = self.workers.lock();
            let lacks_ublk =
                |it: &&mut Worker| it.current.as_ref().is_some_and(|it| wants_ublk(setup) && !it.serves_ublk);
            if let Some(worker) = state.all.get_mut(name).filter(lacks_ublk) {
                worker.renew(true);
                is_renewing = true;
            }
        }
        let mut state = match is_renewing {
            true => self.await_renewals(),
            false => self.wait(self.workers.lock(), |worker| !worker.is_idle()),
        };
        for (name, worker) in &mut state.all {
            prepared.setups.get(name).into_iter().for_each(|setup| worker.prepare(setup));
        }
        let number = prepared.number();
        let state =
            self.wait(state, |worker| worker.is_preparing(number) && worker.session.prepared.is_none());
        let answers = state
            .all
            .values()
            .filter(|it| it.is_preparing(number))
            .filter_map(|it| it.session.prepared.as_ref());
        let mut refusals = answers.filter_map(|answer| match answer {
            Err(refusal) => Some((None, refusal)),
            Ok(failures) => failures
                .iter()
                .find(|(name, _)| is_served(&state, name) || needed == Some(name))
                .map(|(name, why)| (Some(name), why)),
        });
        let refusal =
            refusals.next().map(|(name, why)| name.map_or(why.clone(), |name| self.blame(name, why)));
        let unanswered = needed.and_then(|name| {
            let Place { worker, disk, .. } = prepared.places.get(name)?.as_ref().ok()?;
            let has_answered = state
                .all
                .get(worker)
                .is_some_and(|it| it.is_preparing(number) && it.session.prepared.is_some());
            (!has_answered)
                .then(|| format!("volume {name:?}: disk {disk} does not answer; try again when it does"))
        });
        drop(state);
        match refusal.or(unanswered) {
            Some(refusal) => bail!(refusal),
            None => Ok(prepared),
        }
    }

    /// Gives the workers the policy's groups, where nothing else has changed.
    pub fn regroup(&self) {
        let (mut state, groups) = (self.workers.lock(), self.groups());
        let number = next_number();
        for worker in state.all.values_mut() {
            worker.regroup(Setup { number, groups: Arc::clone(&groups), ..worker.wanted.clone() });
        }
        drop(self.wait(state, |worker| !worker.is_idle()));
    }

    /// Has each worker hand over to a new process. Returns why some have not.
    pub fn replace_all(&self) -> Vec<String> {
        let mut down = Vec::new();
        for (name, worker) in &mut self.workers.lock().all {
            match worker.current.as_ref().map(|it| (it.is_of_this_program, it.serves_ublk)) {
                None => down.push((name.clone(), worker.wants_ublk())),
                Some((false, serves_ublk)) => worker.renew(serves_ublk),
                Some((true, _)) => {}
            }
        }
        let revive = |(name, serves_ublk): (String, bool)| {
            let error = self.workers.revive(&name, serves_ublk).err()?;
            Some(format!("cannot start a worker for disk {name}: {error}"))
        };
        let mut errors: Vec<_> = down.into_iter().filter_map(revive).collect();
        let complaint = |(name, worker): (&String, &Worker)| {
            if worker.renewal.is_some() || worker.is_taking_over {
                return Some(format!(
                    "the old program serves disk {name} until all its requests are answered"
                ));
            }
            let is_old = !worker.current.as_ref()?.is_of_this_program;
            is_old.then(|| format!("the old program still serves disk {name}; see the daemon's log"))
        };
        errors.extend(self.await_renewals().all.iter().filter_map(complaint));
        errors
    }

    /// The volumes that have failed, each with its line and reason.
    pub fn failures(&self) -> Vec<String> {
        let state = self.workers.lock();
        let failure = |volume: &iofair::policy::Volume| {
            let name = &volume.image.name;
            Some(self.policy.at(volume.lines.of("path"), state.volumes.get(name)?.failure(name, &state.all)?))
        };
        self.policy.volumes.iter().filter_map(failure).collect()
    }

    /// The disks that the change may not have reached.
    pub fn hung_disks(&self) -> Vec<String> {
        let state = self.workers.lock();
        let is_hung = |(name, it): &(&String, &Worker)| {
            it.is_unresponsive() || !it.is_idle() && (self.silent.contains(*name) || it.current.is_some())
        };
        let describe = |(name, worker): (&String, &Worker)| {
            let volume =
                worker.wanted.volumes.first().map(|it| format!(" of volume {:?}", it.plan.spec.name));
            format!(
                "disk {name}{} does not answer; the change takes effect there when it does",
                volume.unwrap_or_default()
            )
        };
        state.all.iter().filter(is_hung).map(describe).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        self.workers
            .lock()
            .all
            .values_mut()
            .flat_map(|worker| std::mem::take(&mut worker.session.warnings))
            .collect()
    }

    /// Waits until the workers are idle, and for a while also for those that are to be renewed.
    fn await_renewals(&self) -> MutexGuard<'_, State> {
        let deadline = Instant::now() + RENEWAL_PATIENCE;
        self.wait(self.workers.lock(), |it| {
            !it.is_idle() || it.renewal.is_some() && Instant::now() < deadline
        })
    }

    /// What is known of the disks. That comes from their files for those that no worker has.
    fn learned_of(&self, plans: &Plans) -> Learned {
        let mut new: BTreeMap<_, _> =
            plans.iter().flatten().map(|it| (it.disk.as_str(), &it.location)).collect();
        let mut learned = Learned::new();
        for Worker { wanted, .. } in self.workers.lock().all.values() {
            wanted.volumes.iter().for_each(|volume| _ = new.remove(volume.plan.disk.as_str()));
            learned.extend(Learned::clone(&wanted.learned));
        }
        learned.extend(file_requests::load_learned(new.into_values().cloned().collect()));
        learned
    }

    /// Shares the volumes out among workers.
    fn divide(&self, plans: &Plans, learned: &Learned) -> anyhow::Result<Prepared<'_>> {
        let cached: Vec<_> = self.policy.volumes.iter().filter(|volume| volume.writeback).collect();
        let parts = divide_cache(
            self.policy.cache_bytes,
            &cached.iter().map(|it| it.group.as_str()).collect::<Vec<_>>(),
        );
        let mut parts = parts
            .map_err(|(index, why)| anyhow::anyhow!("volume {:?}: {why}", cached[index].image.name))?
            .into_iter();
        let (state, planned) = (self.workers.lock(), plans.iter().flatten().collect::<Vec<_>>());
        let mut owners = BTreeMap::new();
        for disks in disks_served_together(&planned) {
            let owner = disks.iter().find(|disk| state.all.contains_key(**disk)).or(disks.first()).copied();
            owners.extend(disks.into_iter().zip(std::iter::repeat(owner.unwrap_or_default())));
        }
        let mut shares: BTreeMap<_, Vec<_>> =
            state.all.keys().map(|name| (name.clone(), Vec::new())).collect();
        let (mut places, mut has_moves) = (BTreeMap::new(), false);
        for (volume, plan) in self.policy.volumes.iter().zip(plans) {
            let (name, cache_bytes) = (&volume.image.name, volume.writeback.then(|| parts.next()).flatten());
            let place = plan.as_ref().map_err(String::clone).map(|plan| {
                let worker = owners[plan.disk.as_str()].to_owned();
                let place =
                    Place { worker, disk: plan.disk.clone(), spec: plan.spec.clone(), size: plan.size };
                let is_new = state.volumes.get(name).is_none_or(|old| old.place.as_ref() != Ok(&place));
                let others = state.all.iter().filter(|(other, _)| is_new && **other != place.worker);
                let is_moving =
                    others.flat_map(|(_, it)| &*it.wanted.volumes).any(|it| it.plan.shares_a_lock_with(plan));
                let volume = messages::Volume {
                    plan: plan.clone(),
                    group: volume.group.clone(),
                    // A read-only volume loses its cache too, which the engine would let it keep.
                    cache_bytes: cache_bytes.filter(|_| !plan.spec.is_shared),
                    ublk: volume.ublk,
                };
                shares.entry(place.worker.clone()).or_default().extend((!is_moving).then_some(volume));
                has_moves |= is_moving;
                place
            });
            places.insert(name.clone(), place);
        }
        for snapshot in &self.policy.transient.snapshots {
            let origin = places.get(&snapshot.volume).and_then(|it| it.as_ref().ok()).and_then(|place| {
                let volume =
                    shares.get(&place.worker)?.iter().find(|it| it.plan.spec.name == snapshot.volume)?;
                Some((place, &volume.plan))
            });
            places.insert(snapshot.name.clone(), snapshots::place(snapshot, origin, &state));
        }
        let (number, groups) = (next_number(), self.groups());
        let setup = |worker: &str, volumes: Vec<messages::Volume>| {
            let is_here =
                |it: &&Snapshot| places[&it.name].as_ref().is_ok_and(|place| place.worker == worker);
            let volumes_elsewhere = planned.len() - volumes.len();
            let own = learned.iter().filter(|(disk, _)| volumes.iter().any(|it| it.plan.disk == **disk));
            let learned = Arc::new(own.map(|(disk, it)| (disk.clone(), it.clone())).collect());
            Setup {
                number,
                groups: Arc::clone(&groups),
                volumes: Arc::new(volumes),
                snapshots: self.policy.transient.snapshots.iter().filter(is_here).cloned().collect(),
                volumes_elsewhere,
                learned,
            }
        };
        let setups =
            shares.into_iter().map(|(name, volumes)| (name.clone(), setup(&name, volumes))).collect();
        Ok(Prepared { rollout: self, setups, places, has_moves })
    }

    fn groups(&self) -> Arc<Vec<Group>> {
        let groups = self.policy.groups.iter().filter(|(_, it)| it.match_keys.is_none());
        let enforced = groups.map(|(name, it)| match self.policy.mode_of(name) {
            Mode::Enforce => Group::new(name, it.settings),
            Mode::Watch => Group { is_watched: true, ..Group::new(name, Default::default()) },
        });
        Arc::new(enforced.collect())
    }

    fn blame(&self, name: &str, reason: &str) -> String {
        self.policy.volume(name).map_or(reason.to_owned(), |it| self.policy.at(it.lines.of("path"), reason))
    }

    fn wait<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        is_awaited: impl Fn(&Worker) -> bool,
    ) -> MutexGuard<'a, State> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let is_patient = Instant::now() < self.patient_until;
            let waits = |name: &str, it: &Worker| {
                it.current.is_some()
                    && is_awaited(it)
                    && (is_patient || !it.is_unresponsive() && !self.silent.contains(name))
            };
            if state.is_stopping
                || Instant::now() > deadline
                || !state.all.iter().any(|(name, it)| waits(name, it))
            {
                return state;
            }
            state = self.workers.wait(state, Instant::now() + CHECK_INTERVAL, waits);
            state.all.iter_mut().filter(|(_, it)| is_awaited(it)).for_each(|(name, it)| it.check_on(name));
        }
    }
}

impl Prepared<'_> {
    /// Puts it in force, with who may connect and how. Returns why some snapshots end with it.
    pub fn commit(mut self, vm_sockets: &VmSockets, tls: Option<Tls>) -> Vec<String> {
        let (Rollout { workers, policy, .. }, number) = (self.rollout, self.number());
        let (mut state, mut live) = (workers.lock(), Vec::new());
        for Snapshot { name, .. } in &policy.transient.snapshots {
            match (state.volumes.get(name).map(|it| &it.place), self.places.get_mut(name)) {
                // Its worker may have died since it was placed.
                (Some(Err(why)), Some(place)) => *place = Err(why.clone()),
                (_, place) => {
                    place.into_iter().filter_map(|it| it.as_ref().err()).for_each(|why| log::error!("{why}"));
                    live.push(name);
                }
            }
        }
        let volume = |(name, mut volume): (String, Volume)| {
            let is_same = |old: &&Volume| {
                (&old.place, &old.allowed) == (&volume.place, &volume.allowed) && is_served(&state, &name)
            };
            volume.since = state.volumes.get(&name).filter(is_same).map_or(number, |old| old.since);
            (name, volume)
        };
        let volumes = Volume::all_of(policy, vm_sockets, |name| Some((self.places.remove(name)?, number)));
        (state.volumes, state.tls) = (volumes.into_iter().map(volume).collect(), tls);
        for (name, mut setup) in std::mem::take(&mut self.setups) {
            let has_failed =
                |it: &mut Snapshot| state.volumes.get(&it.name).is_none_or(|it| it.place.is_err());
            // What a new process has prepared would take these anew.
            let is_stale = setup.snapshots.extract_if(.., has_failed).count() > 0;
            setup.number += u64::from(is_stale);
            let Some(worker) = state.all.get_mut(&name) else { continue };
            worker.wanted = setup;
            if worker.is_preparing(number) {
                worker.send(Order::Change(Change::Decide(!is_stale)));
            }
            worker.catch_up();
        }
        workers.catalog.set_exclusive(exclusive_volumes(policy));
        workers.publish(&state);
        let mut state = self.rollout.wait(state, |worker| !worker.is_idle());
        state.past.keep_groups(|name| policy.groups.contains_key(name));
        live.into_iter().filter_map(|name| state.volumes.get(name)?.place.clone().err()).collect()
    }

    fn number(&self) -> u64 {
        self.setups.values().next().map_or(0, |setup| setup.number)
    }
}

impl Drop for Prepared<'_> {
    fn drop(&mut self) {
        let (mut state, number) = (self.rollout.workers.lock(), self.number());
        state.all.retain(|_, worker| {
            !((worker.is_idle() || worker.current.is_none()) && worker.wanted.volumes.is_empty())
        });
        let asked = state.all.values().filter(|worker| worker.is_preparing(number));
        asked.for_each(|worker| worker.send(Order::Change(Change::Decide(false))));
        drop(self.rollout.wait(state, |worker| worker.is_preparing(number)));
    }
}

pub fn is_served(state: &State, name: &str) -> bool {
    state
        .volumes
        .get(name)
        .is_some_and(|volume| matches!(volume.state(name, &state.all), VolumeState::Served(_)))
}

/// By the clock, so that it goes on rising in the next program.
fn next_number() -> u64 {
    iofair_engine::since_boot().as_nanos() as u64
}
