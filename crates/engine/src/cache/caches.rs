//! The caches of one disk's volumes, with their timers and what they have asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use iofair_sched::Instant;

use super::{Action, Actions, Allowance, Cache, ChangeTracker, ParkedCache};
use crate::request::{Failure, Request};

/// By the volume's name: its allowance if it is to be a write-back volume, and a cache if it lacks one.
pub(crate) type CachePlans = BTreeMap<String, (Option<Allowance>, Option<Cache>)>;

struct NamedCache {
    name: String,
    cache: Cache,
    timer: Option<Instant>,
    /// The log has said that it cannot be written out.
    is_stuck: bool,
}

#[derive(Default)]
pub(crate) struct Caches {
    /// By the data path's key.
    all: Vec<Option<Box<NamedCache>>>,
    /// The volumes whose caches are to be polled.
    ready: Vec<usize>,
    timers: BTreeSet<(Instant, usize)>,
    actions: Actions,
}

impl Caches {
    /// A cache that has no allowance is drained, and then dropped.
    pub(crate) fn configure(
        &mut self,
        now: Instant,
        (volume, name): (usize, &str),
        (allowance, new): (Option<Allowance>, Option<Cache>),
        volume_size: u64,
        tracker: &mut ChangeTracker,
    ) {
        if let Some(mut cache) = new.filter(|_| self.get(volume).is_none()) {
            cache.attach(now, volume, tracker);
            self.all.resize_with(self.all.len().max(volume + 1), || None);
            self.all[volume] =
                Some(Box::new(NamedCache { name: name.into(), cache, timer: None, is_stuck: false }));
        }
        match (self.mark_ready(volume), allowance) {
            (Some((cache, _)), Some(allowance)) => cache.open(&allowance, volume_size),
            (Some((cache, _)), None) => cache.drain(),
            (None, _) => {}
        }
    }

    /// Has a volume's cache written out, and then dropped.
    pub(crate) fn drain(&mut self, volume: usize) {
        self.mark_ready(volume).into_iter().for_each(|(cache, _)| cache.drain());
    }

    pub(crate) fn has(&self, volume: usize) -> bool {
        self.get(volume).is_some()
    }

    /// Gives the request back if its volume has no cache.
    pub(crate) fn submit(&mut self, now: Instant, request: Request) -> Option<Request> {
        let Some((cache, actions)) = self.mark_ready(request.volume) else { return Some(request) };
        cache.submit(now, request, actions);
        None
    }

    /// Takes the end of any request that went to the disk. Returns the number of extents, for a query.
    pub(crate) fn on_passed(&mut self, request: &Request, overlay: Option<usize>, extents: usize) -> usize {
        let cache = self.mark_ready(request.volume).filter(|_| request.front.has_clients());
        cache.map_or(extents, |(cache, _)| cache.on_passed(request, overlay, extents))
    }

    pub(crate) fn on_transferred(&mut self, now: Instant, request: Request, result: Result<(), Failure>) {
        let (cache, actions) = self.mark_ready(request.volume).expect("a cache outlives its transfers");
        cache.on_transferred(now, request, result, actions);
    }

    /// Fails the chosen requests, of those that wait here.
    pub(crate) fn cancel(&mut self, chosen: &impl Fn(&Request) -> bool) {
        self.all.iter_mut().flatten().for_each(|entry| entry.cache.cancel(chosen, &mut self.actions));
    }

    /// Empties the cache of a volume that has no clients left. Returns true once it has none.
    pub(crate) fn vacate(&mut self, now: Instant, volume: usize) -> bool {
        let Some(Some(entry)) = self.all.get_mut(volume) else { return true };
        self.ready.extend(entry.cache.close(now).then_some(volume));
        false
    }

    /// Has every cache start nothing more, until it is handed over.
    pub(crate) fn suspend(&mut self) {
        self.all.iter_mut().flatten().for_each(|entry| entry.cache.suspend());
    }

    /// By the volume's name, once they are suspended and the disk has finished their transfers.
    pub(crate) fn hand_over(&mut self) -> BTreeMap<String, ParkedCache> {
        std::mem::take(self).all.into_iter().flatten().map(|it| (it.name, it.cache.hand_over())).collect()
    }

    /// What a volume has dirty, and the part of that which the disk has refused.
    pub(crate) fn bytes(&self, volume: usize) -> (u64, u64) {
        self.get(volume).map_or((0, 0), |cache| (cache.dirty_bytes(), cache.failed_bytes()))
    }

    pub(crate) fn next_action(&mut self, now: Instant) -> Option<Action> {
        while self.actions.is_empty() {
            let due = self.timers.first().filter(|(at, _)| now >= *at).map(|&(_, volume)| volume);
            let volume = self.ready.pop().or(due)?;
            self.poll(now, volume);
        }
        self.actions.pop_front()
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        let has_work = !(self.ready.is_empty() && self.actions.is_empty());
        has_work.then_some(Instant::default()).or(self.timers.first().map(|&(at, _)| at))
    }

    fn get(&self, volume: usize) -> Option<&Cache> {
        Some(&self.all.get(volume)?.as_ref()?.cache)
    }

    /// Has a cache polled after whatever is done to it now.
    fn mark_ready(&mut self, volume: usize) -> Option<(&mut Cache, &mut Actions)> {
        let entry = self.all.get_mut(volume)?.as_mut()?;
        if self.ready.last() != Some(&volume) {
            self.ready.push(volume);
        }
        Some((&mut entry.cache, &mut self.actions))
    }

    fn poll(&mut self, now: Instant, volume: usize) {
        let Some(entry) = &mut self.all[volume] else { return };
        let (was_stopped, deadline) = (entry.cache.is_stopped(), entry.cache.poll(now, &mut self.actions));
        if entry.cache.is_suspended() {
            return self.timers.clear();
        }
        // The write-outs that a stop has cancelled are no failure of the disk.
        if !was_stopped {
            entry.tell_of_failures();
        }
        let is_over = entry.cache.is_over();
        // A timer that is early does no harm, and saves moving it for every request. One that is due already
        // waits for the next turn.
        let deadline = deadline.map(|at| at.max(now + Duration::from_nanos(1)));
        let timer = deadline.into_iter().chain(entry.timer.filter(|at| now < *at)).min().filter(|_| !is_over);
        if timer != entry.timer {
            entry.timer.inspect(|&old| _ = self.timers.remove(&(old, volume)));
            self.timers.extend(timer.map(|at| (at, volume)));
            entry.timer = timer;
        }
        self.all[volume].take_if(|_| is_over);
    }
}

impl NamedCache {
    fn tell_of_failures(&mut self) {
        let (name, is_stuck) = (&self.name, self.cache.failed_bytes() > 0);
        match (std::mem::replace(&mut self.is_stuck, is_stuck), is_stuck) {
            (false, true) => log::error!(
                "volume {name:?}: a write-out from the cache failed. The data is kept and tried again, and \
                 flushes fail until it is on the disk; check the disk and its free space"
            ),
            (true, false) => {
                log::info!("volume {name:?}: the data whose write-out failed is on the disk now")
            }
            _ => {}
        }
    }
}
