//! Counts and holds processes for the I/O that no limit reaches: buffered writes on v1, and the root cgroup.
//! On v2 it slows a large buffered writer for another's sake.

mod processes;

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::time::{Duration, Instant};

use iofair_disk::{Device, DeviceNumber};

use self::processes::Processes;
pub use self::processes::Scope;
use super::health;
use crate::hold::{Cause, Hold, Refusal, Remote};
use crate::kernel::{Folder, ProcessStat};
use crate::tasks::{Host, Throttle};
use crate::traffic::{Limits, Traffic};
use crate::tree::Id;

/// How often the machine's count of dirtied pages is read, to catch a new writer: with few cgroups, and many.
const DIRTY_CHECK: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(50)];
const FEW_CGROUPS: usize = 32;
/// A search looks at every process. It may take this long at once, and this part of the time.
const SEARCH_BUDGET: Duration = Duration::from_millis(20);
const SEARCH_PART: f64 = 0.005;
/// Dirtying that no known writer explains starts a search: at once from this many bytes, else in a second.
const SEARCH_BYTES: f64 = (1 << 20) as f64;
const SEARCH_GAP: Duration = Duration::from_secs(1);
/// Following known writers takes at most a fortieth of the time, and more only when a hold ends.
const REST_PER_WORK: u32 = 39;

/// What a cgroup may do on a governed disk.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub device: &'a Device,
    pub limits: Limits,
    /// While its writes are slowed for another's sake.
    pub dirtying_rate: Option<f64>,
    /// Until then, while the policy puts another first: a little more than the disk can write. No limit could slow
    /// the write-back of what it dirtied beyond that.
    pub ceiling: Option<f64>,
    /// Since Linux 6.10, v1 counts nothing on a disk until somebody has written a limit for it.
    pub is_counted: bool,
}

/// Whose processes may be behind the traffic that no cgroup's counters show.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suspects {
    Nobody,
    /// Those of the cgroups that have no counters.
    Uncounted,
    Anybody,
}

pub struct ProcessLimiter {
    /// Every move of a process into a cgroup is told, so an idle cgroup need not be listed.
    pub hears_of_entries: bool,
    followed: BTreeMap<Id, Processes>,
    /// Each cgroup that is followed, and the one that its processes are counted with.
    cgroups: BTreeMap<Id, (Folder, Id)>,
    /// Those that are followed closely, or have something to tell.
    active: BTreeSet<Id>,
    entered: BTreeSet<Id>,
    widened: Vec<(Id, DeviceNumber)>,
    holder: Remote,
    host: Host,
    /// The machine's, when they were last read.
    dirtied_bytes: f64,
    dirty_bytes: Option<f64>,
    searched_newest_pid: u64,
    unexplained_bytes: f64,
    budget_seconds: f64,
    searched_at: Instant,
    checked_dirty_at: Instant,
    polled_at: Instant,
    poll_due: Option<Instant>,
    refusals: Vec<Refusal>,
    reported: BTreeSet<Cause>,
}

impl ProcessLimiter {
    pub fn new(holder: Command) -> ProcessLimiter {
        let now = Instant::now();
        ProcessLimiter {
            hears_of_entries: false,
            followed: BTreeMap::new(),
            cgroups: BTreeMap::new(),
            active: BTreeSet::new(),
            entered: BTreeSet::new(),
            widened: Vec::new(),
            holder: Remote::new(holder),
            host: Host::new(),
            dirtied_bytes: 0.0,
            dirty_bytes: None,
            searched_newest_pid: 0,
            unexplained_bytes: 0.0,
            budget_seconds: SEARCH_BUDGET.as_secs_f64(),
            searched_at: now,
            checked_dirty_at: now,
            polled_at: now,
            poll_due: None,
            refusals: Vec::new(),
            reported: BTreeSet::new(),
        }
    }

    /// Follows a cgroup by itself, or as part of another.
    pub fn follow(&mut self, id: Id, folder: &Folder, scope: Scope, with: Option<Id>) {
        let head = with.and_then(|with| self.head(with)).unwrap_or(id);
        if self.cgroups.get(&id).is_some_and(|it| (it.0.handle(), it.1) == (folder.handle(), head)) {
            return;
        }
        health::note_progress();
        self.forget(id);
        match self.followed.get_mut(&head) {
            Some(processes) => {
                processes.meter.process_set.joined_cgroups.insert(folder.handle().into());
            }
            None => drop(self.followed.insert(id, Processes::new(folder.handle(), scope))),
        }
        self.cgroups.insert(id, (folder.clone(), head));
        if head != id {
            self.entered.insert(head);
        }
    }

    /// On a disk that is in trouble, a program can take seconds to start.
    pub fn prepare(&mut self) {
        self.holder.prepare();
    }

    pub fn is_following(&self, id: Id) -> bool {
        self.head(id).is_some()
    }

    pub fn has_processes(&self, id: Id) -> bool {
        self.followed.get(&id).is_some_and(|it| it.meter.process_set.has_others())
    }

    pub fn throttle(&self, id: Id, disk: DeviceNumber) -> Option<&Throttle> {
        self.followed.get(&id)?.throttle(disk)
    }

    pub fn retain(&mut self, is_kept: impl Fn(Id) -> bool) {
        let unwanted: Vec<_> = self.cgroups.keys().copied().filter(|id| !is_kept(*id)).collect();
        unwanted.into_iter().for_each(|id| self.forget(id));
    }

    pub fn forget(&mut self, id: Id) {
        let Some((folder, head)) = self.cgroups.remove(&id) else { return };
        self.followed.remove(&id);
        self.followed
            .entry(head)
            .and_modify(|processes| _ = processes.meter.process_set.joined_cgroups.remove(folder.handle()));
    }

    fn head(&self, id: Id) -> Option<Id> {
        self.cgroups.get(&id).map(|(_, head)| *head).filter(|head| self.followed.contains_key(head))
    }

    /// A process has been moved into the cgroup.
    pub fn note_entry(&mut self, id: Id) {
        self.entered.extend(self.head(id));
    }

    /// Its processes are looked at, unless they are being followed closely anyway.
    pub fn look_soon(&mut self, id: Id) {
        self.entered.extend(self.followed.get(&id).filter(|it| !it.is_active(Instant::now())).map(|_| id));
    }

    /// Its processes are followed closely for a while, as if they had just written to the disk.
    pub fn expect_writes(&mut self, id: Id, disk: DeviceNumber) {
        self.followed.entry(id).and_modify(|it| it.expect_writes(disk));
    }

    pub fn held_seconds(&self) -> BTreeMap<i32, f64> {
        self.followed.values().flat_map(|processes| processes.meter.held_seconds()).collect()
    }

    /// Takes in what the kernel counted for a cgroup, and returns the part that is news.
    pub fn reconcile(&mut self, id: Id, disk: DeviceNumber, counted: Traffic) -> Traffic {
        let Some(head) = self.head(id) else { return counted };
        self.active.insert(head);
        self.followed.get_mut(&head).map_or(counted, |processes| processes.reconcile(disk, counted))
    }

    /// Since the last call: the I/O that the kernel's counters have not shown, and the bytes that passed a limit.
    pub fn take_traffic(&mut self) -> Vec<(Id, DeviceNumber, Traffic, u64)> {
        let (now, mut taken) = (Instant::now(), Vec::new());
        self.active.retain(|&id| {
            let Some(processes) = self.followed.get_mut(&id) else { return false };
            taken.extend(processes.take_traffic().map(|(disk, traffic, passed)| (id, disk, traffic, passed)));
            processes.is_active(now)
        });
        taken
    }

    /// A cgroup's limits, with room for data that has been paid for.
    pub fn widen(&self, id: Id, disk: DeviceNumber, limits: Limits) -> Limits {
        self.head(id)
            .and_then(|head| self.followed.get(&head))
            .map_or(limits, |processes| processes.widen(disk, limits))
    }

    /// Those for which that room has changed since the last call.
    pub fn take_widened(&mut self) -> Vec<(Id, DeviceNumber)> {
        let with_joined = |(head, disk): (Id, DeviceNumber)| {
            self.cgroups.iter().filter(move |(_, it)| it.1 == head).map(move |(id, _)| (*id, disk))
        };
        self.widened.drain(..).flat_map(with_joined).collect()
    }

    /// Counts and holds. Returns when to be called again.
    pub fn poll<'a>(
        &mut self,
        terms: &dyn Fn(Id, DeviceNumber) -> Option<Terms<'a>>,
        suspects: Suspects,
    ) -> Option<Instant> {
        let (now, cpu_before) = (Instant::now(), crate::cpu_time());
        // Most calls come for an event that has nothing to do with tasks.
        if self.entered.is_empty() && self.poll_due.is_some_and(|due| now < due) {
            return self.poll_due;
        }
        let elapsed = now - std::mem::replace(&mut self.polled_at, now);
        self.budget_seconds =
            (self.budget_seconds + SEARCH_PART * elapsed.as_secs_f64()).min(SEARCH_BUDGET.as_secs_f64());
        let dirty_check = self
            .followed
            .values()
            .any(|it| matches!(it.scope, Scope::Writes | Scope::Uncounted))
            .then(|| DIRTY_CHECK[usize::from(self.followed.len() > FEW_CGROUPS)]);
        self.host.refresh(now);
        let is_due = dirty_check.is_some_and(|pause| self.should_search(now, pause));
        let is_suspicious =
            suspects != Suspects::Nobody && now - self.searched_at > Duration::from_millis(300);
        let is_search = self.budget_seconds > 0.0 && (is_due || is_suspicious);
        self.hear_refusals(now);
        let (mut orders, mut next) = (Vec::new(), None::<Instant>);
        let mut listed = std::mem::take(&mut self.entered);
        if is_search {
            let is_suspect = |scope: Scope| is_due || suspects == Suspects::Anybody || !scope.has_counters();
            for (&id, processes) in self.followed.iter_mut().filter(|(_, it)| is_suspect(it.scope)) {
                let hears_of_entries = self.hears_of_entries && processes.scope != Scope::Uncounted;
                if !(hears_of_entries && !listed.contains(&id) && processes.meter.process_set.confirm_idle())
                {
                    listed.insert(id);
                }
            }
        }
        self.active.extend(&listed);
        for &id in &self.active {
            let is_listed = listed.contains(&id);
            let Some(processes) = self.followed.get_mut(&id).filter(|it| is_listed || it.is_active(now))
            else {
                continue;
            };
            if !is_listed && processes.due.is_some_and(|due| now < due) {
                next = next.into_iter().chain(processes.due).min();
                continue;
            }
            health::note_progress();
            let cpu_before = crate::cpu_time();
            processes.count(now, &mut self.host, &|disk| terms(id, disk), is_listed, self.dirty_bytes);
            self.unexplained_bytes -= processes.meter.counted_write_bytes as f64;
            orders.extend(processes.orders(now));
            processes.mean_work = (processes.mean_work * 15 + crate::cpu_time() - cpu_before) / 16;
            processes.plan_poll(now, processes.mean_work * REST_PER_WORK * self.active.len() as u32);
            next = next.into_iter().chain(processes.due).min();
            self.widened.extend(processes.widened.drain(..).map(|disk| (id, disk)));
            self.refusals.append(&mut processes.meter.refusals);
        }
        self.holder.order(orders);
        let work = crate::cpu_time() - cpu_before;
        if is_search {
            self.budget_seconds -= work.as_secs_f64();
            (self.searched_at, self.unexplained_bytes, self.searched_newest_pid) =
                (now, 0.0, self.host.newest_pid);
        }
        self.poll_due = next.into_iter().chain(dirty_check.map(|pause| now + pause)).min();
        self.poll_due
    }

    fn hear_refusals(&mut self, now: Instant) {
        for refusal in self.holder.refusals().into_iter().chain(self.refusals.drain(..)) {
            let is_known = self.followed.values_mut().any(|processes| processes.meter.refuse(now, &refusal));
            if let Some(process) =
                ProcessStat::of(refusal.process).filter(|_| is_known && self.reported.insert(refusal.cause))
            {
                let (name, pid, why) = (process.name, refusal.process, refusal.cause.explain());
                log::warn!(
                    "{name} (process {pid}) is not held, so its buffered writes can pass its limit: {why}"
                );
            }
        }
    }

    /// Whether to search: somebody has dirtied pages that the known writers do not account for, or there are new
    /// processes, whose parents must be known before they inherit their counters.
    fn should_search(&mut self, now: Instant, pause: Duration) -> bool {
        if now - self.checked_dirty_at < pause {
            return false;
        }
        self.checked_dirty_at = now;
        let counts = self.host.page_counts();
        self.dirty_bytes = counts.map(|counts| counts.dirty);
        let dirtied = counts.map_or(self.dirtied_bytes + 1.0, |counts| counts.dirtied);
        let grown = dirtied - std::mem::replace(&mut self.dirtied_bytes, dirtied);
        self.unexplained_bytes = (self.unexplained_bytes + grown).max(-8.0 * SEARCH_BYTES);
        let has_news = self.unexplained_bytes > 0.0 || self.host.newest_pid != self.searched_newest_pid;
        self.unexplained_bytes > SEARCH_BYTES || has_news && now - self.searched_at > SEARCH_GAP
    }
}
