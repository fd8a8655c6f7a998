//! Counts and holds processes for the I/O that no limit reaches: buffered writes on v1, and the root cgroup.

mod crew;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use iofair_disk::{DeviceNumber, Topology};

use self::crew::Crew;
pub use self::crew::Terms;
use crate::kernel::Gauge;
use crate::plan::Id;
use crate::tasks::{DiskFinder, Holder, Identity, number_after};
use crate::traffic::Traffic;

/// How often the machine's count of dirtied pages is read, to catch a new writer: with few cgroups, and many.
const LOOKOUT: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(50)];
const FEW_CGROUPS: usize = 32;
/// A search reads every process of every cgroup. It may take this long at once, and this part of the time.
const SEARCH_BUDGET: Duration = Duration::from_millis(60);
const SEARCH_PART: f64 = 0.005;
/// Dirtying that no known writer explains starts a search: at once from this many bytes, else in a second.
const SEARCH_BYTES: f64 = (1 << 20) as f64;
/// Following known writers takes at most a twentieth of the time.
const REST_PER_WORK: u32 = 19;

pub struct Workers {
    crews: BTreeMap<Id, Crew>,
    holder: Holder,
    finder: DiskFinder,
    held_seconds: BTreeMap<i32, f64>,
    vmstat: Option<Gauge>,
    dirtied_pages: u64,
    unexplained_bytes: f64,
    budget_seconds: f64,
    searched_at: Instant,
    looked_out_at: Instant,
    polled_at: Instant,
    mean_work: Duration,
    has_warned: bool,
}

impl Workers {
    pub fn new() -> Workers {
        let now = Instant::now();
        Workers {
            crews: BTreeMap::new(),
            holder: Holder::default(),
            finder: DiskFinder::new(Topology::system()),
            held_seconds: BTreeMap::new(),
            vmstat: Gauge::open("/proc/vmstat").ok(),
            dirtied_pages: 0,
            unexplained_bytes: 0.0,
            budget_seconds: SEARCH_BUDGET.as_secs_f64(),
            searched_at: now,
            looked_out_at: now,
            polled_at: now,
            mean_work: Duration::ZERO,
            has_warned: false,
        }
    }

    /// Follows exactly these cgroups. Of a root cgroup, reads are followed too.
    pub fn follow<'a>(&mut self, cgroups: impl Iterator<Item = (Id, &'a Path, bool)>) {
        let mut earlier = std::mem::take(&mut self.crews);
        let crew =
            |(id, path, is_root)| (id, earlier.remove(&id).unwrap_or_else(|| Crew::new(path, is_root)));
        self.crews = cgroups.map(crew).collect();
    }

    /// Forgets processes that have ended, and which disks lie under which filesystems.
    pub fn tidy(&mut self) {
        self.finder.forget();
        self.held_seconds.retain(|&pid, _| Identity::of(pid).is_some());
    }

    pub fn held_seconds(&self) -> &BTreeMap<i32, f64> {
        &self.held_seconds
    }

    /// Takes in what the kernel counted for a cgroup, and returns the part that is news.
    pub fn reconcile(&mut self, id: Id, disk: DeviceNumber, counted: Traffic) -> Traffic {
        self.crews.get_mut(&id).map_or(counted, |crew| crew.reconcile(disk, counted))
    }

    /// The I/O that only the processes' own counters have shown, since the last call.
    pub fn take_traffic(&mut self) -> Vec<(Id, DeviceNumber, Traffic)> {
        let of = |(id, crew): (&Id, &mut Crew)| -> Vec<_> {
            crew.take_traffic().map(|(disk, it)| (*id, disk, it)).collect()
        };
        self.crews.iter_mut().flat_map(of).collect()
    }

    /// Counts, holds and releases. `terms` is `None` for a disk that is not governed. `suspect_root` says that
    /// a disk has traffic from no cgroup. Returns when to be called again.
    pub fn poll(
        &mut self,
        terms: &dyn Fn(Id, DeviceNumber) -> Option<Terms>,
        suspect_root: bool,
    ) -> Option<Instant> {
        let (now, cpu_before) = (Instant::now(), crate::cpu_time());
        let elapsed = now - std::mem::replace(&mut self.polled_at, now);
        self.holder.reap();
        self.holder
            .held()
            .iter()
            .for_each(|&pid| *self.held_seconds.entry(pid).or_default() += elapsed.as_secs_f64());
        self.budget_seconds =
            (self.budget_seconds + SEARCH_PART * elapsed.as_secs_f64()).min(SEARCH_BUDGET.as_secs_f64());
        let lookout = self
            .crews
            .values()
            .any(|crew| !crew.is_root)
            .then(|| LOOKOUT[usize::from(self.crews.len() > FEW_CGROUPS)]);
        let is_dirtied = lookout.is_some_and(|pause| self.look_out(now, pause));
        let suspect_root = suspect_root && now - self.searched_at > Duration::from_millis(300);
        let is_search = self.budget_seconds > 0.0 && (is_dirtied || suspect_root);
        let (mut wanted, mut pause) = (BTreeSet::new(), None::<Duration>);
        for (&id, crew) in &mut self.crews {
            if crew.is_active(now) || (is_search && (is_dirtied || crew.is_root)) {
                let terms = |disk| terms(id, disk);
                self.unexplained_bytes -= crew.poll(now, &mut self.finder, &terms, is_search) as f64;
                pause =
                    pause.into_iter().chain(crew.enforce(now, &terms, self.holder.held(), &mut wanted)).min();
            }
        }
        for (pid, error) in self.holder.hold(wanted) {
            if !std::mem::replace(&mut self.has_warned, true) {
                log::warn!("cannot hold process {pid}, so its buffered writes escape their limit: {error}");
            }
        }
        let work = crate::cpu_time() - cpu_before;
        if is_search {
            self.budget_seconds -= work.as_secs_f64();
            (self.searched_at, self.unexplained_bytes) = (now, 0.0);
        } else {
            self.mean_work = (self.mean_work * 15 + work) / 16;
        }
        let releasing = self.holder.is_releasing().then_some(LOOKOUT[0]);
        let pause = pause.map(|pause| pause.max(self.mean_work * REST_PER_WORK));
        pause.into_iter().chain(lookout).chain(releasing).min().map(|pause| now + pause)
    }

    /// Whether somebody has dirtied pages that the known writers do not account for.
    fn look_out(&mut self, now: Instant, pause: Duration) -> bool {
        if now - self.looked_out_at < pause {
            return false;
        }
        self.looked_out_at = now;
        let text = self.vmstat.as_ref().and_then(|vmstat| vmstat.read().ok());
        let pages =
            text.and_then(|text| number_after(&text, "nr_dirtied ")).unwrap_or(self.dirtied_pages + 1);
        let grown = pages.saturating_sub(std::mem::replace(&mut self.dirtied_pages, pages));
        self.unexplained_bytes = (self.unexplained_bytes + grown as f64 * rustix::param::page_size() as f64)
            .max(-8.0 * SEARCH_BYTES);
        let is_overdue = now - self.searched_at > Duration::from_secs(1);
        self.unexplained_bytes > if is_overdue { 0.0 } else { SEARCH_BYTES }
    }
}
