//! Carries out what the volumes' caches ask for, and keeps their timers.

use std::collections::{BTreeMap, BTreeSet};

use iofair_sched::Instant;

use super::job::Job;
use super::{DataPath, Front, Memory, Request};
use crate::Failure;
use crate::cache::{Action, Allowance, Cache, Store};

/// For each write-back volume, by name. A store comes along when the volume was not one before.
pub(crate) type CachePlans = BTreeMap<String, (Allowance, Option<Store>)>;

#[derive(Default)]
pub(super) struct Caching {
    /// Volumes whose caches are to be polled.
    stirred: Vec<usize>,
    timers: BTreeSet<(Instant, usize)>,
    pub actions: Vec<Action>,
    /// The ends of the caches' own transfers: the request, and how it went.
    pub transferred: Vec<(Request, Result<(), Failure>)>,
}

impl Caching {
    pub(super) fn stir(&mut self, volume: usize) {
        if self.stirred.last() != Some(&volume) {
            self.stirred.push(volume);
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let has_work = !(self.stirred.is_empty() && self.transferred.is_empty());
        has_work.then_some(Instant::default()).or(self.timers.first().map(|&(at, _)| at))
    }
}

impl DataPath {
    /// The cache of a volume that has no plan is drained, and then dropped.
    pub(crate) fn configure_caches(&mut self, now: Instant, mut plans: CachePlans) {
        for (key, volume) in &mut self.volumes {
            match plans.remove(&volume.place.volume) {
                Some((allowance, store)) => {
                    let witness = &mut self.commands.files.all[volume.file].witness;
                    let new = || Some(Box::new(Cache::new(store?, witness, &volume.image.file)));
                    volume.cache = volume.cache.take().or_else(new);
                    volume.cache.iter_mut().for_each(|cache| cache.open(&allowance, volume.image.size));
                }
                None => volume.cache.iter_mut().for_each(|cache| cache.drain()),
            }
            self.caching.stir(key);
        }
        self.commands.files.renew(now, true);
    }

    /// Empties the cache of a volume that has no clients left. Returns true once it may be removed.
    pub(crate) fn vacate(&mut self, now: Instant, volume: usize) -> bool {
        let Some(cache) = &mut self.volumes[volume].cache else { return true };
        if cache.close(now) {
            self.caching.stir(volume);
        }
        false
    }

    pub(super) fn ring_cache_timers(&mut self, now: Instant) {
        while let Some(&(_, volume)) = self.caching.timers.first().filter(|(at, _)| now >= *at) {
            self.set_cache_timer(volume, None);
            self.caching.stir(volume);
        }
    }

    /// Lets the caches move on until none has more to do.
    pub(super) fn settle_caches(&mut self, now: Instant) {
        loop {
            if let Some((request, result)) = self.caching.transferred.pop() {
                let cache =
                    self.volumes[request.volume].cache.as_mut().expect("a cache outlives its transfers");
                cache.on_transferred(now, (request.kind, request.owner), result, &mut self.caching.actions);
                self.carry_out(now, request.volume);
            } else if let Some(volume) = self.caching.stirred.pop() {
                self.poll_cache(now, volume);
            } else {
                return;
            }
        }
    }

    /// Carries out the actions that a volume's cache has just asked for, and has it polled.
    pub(super) fn carry_out(&mut self, now: Instant, volume: usize) {
        self.caching.stir(volume);
        self.take_actions(now, volume);
    }

    fn poll_cache(&mut self, now: Instant, key: usize) {
        let Some(volume) = self.volumes.get_mut(key) else { return };
        let Some(cache) = &mut volume.cache else { return };
        let deadline = cache.poll(now, &mut self.caching.actions);
        let failed_bytes = cache.failed_bytes();
        let is_over = volume.cache.take_if(|cache| cache.is_over()).is_some();
        // A timer that is early does no harm, and saves moving it for every request.
        let earliest = [deadline, volume.cache_timer].into_iter().flatten().min();
        volume.note_failed_bytes(failed_bytes);
        self.set_cache_timer(key, earliest.filter(|_| !is_over));
        self.take_actions(now, key);
    }

    fn set_cache_timer(&mut self, volume: usize, at: Option<Instant>) {
        let old = std::mem::replace(&mut self.volumes[volume].cache_timer, at);
        if old != at {
            old.inspect(|&old| _ = self.caching.timers.remove(&(old, volume)));
            self.caching.timers.extend(at.map(|at| (at, volume)));
        }
    }

    fn take_actions(&mut self, now: Instant, volume: usize) {
        let mut actions = std::mem::take(&mut self.caching.actions);
        for action in actions.drain(..) {
            match action {
                Action::Finish(job, result) => {
                    self.jobs[job].failure = result.err();
                    self.finish(now, job, 0);
                }
                Action::Pass(job) => self.start(now, job),
                Action::Transfer { kind, key, range, vectors } => {
                    let job = self.jobs.insert(Job::new(Request {
                        front: Front::Cache,
                        owner: key,
                        volume,
                        kind,
                        offset: range.start,
                        len: range.end - range.start,
                        memory: Memory::Scattered(vectors),
                        fua: false,
                        arrived: now,
                        earlier_bytes: 0,
                        last_piece: true,
                    }));
                    self.start(now, job);
                }
                Action::CancelTransfers => self.cancel_jobs(now, Front::Cache, volume, |_| true),
            }
        }
        self.caching.actions = actions;
    }
}
