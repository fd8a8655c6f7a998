//! The processes of one cgroup: which disk each one's I/O goes to, and when they must wait.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use iofair_disk::DeviceNumber;

use crate::kernel::processes;
use crate::plan::Bucket;
use crate::tasks::{Census, DiskFinder, Growth, Identity, OpenFile, OpenFiles, Writeback, uptime_seconds};
use crate::traffic::{Flow, Limits, Traffic};

const ACTIVE: Duration = Duration::from_secs(2);
const RELIST: Duration = Duration::from_millis(20);
/// How often processes are read while they run under a limit, and otherwise.
const POLL: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(50)];
/// Buffered writes reach a disk in requests of about this size.
const WRITEBACK_BYTES: u64 = 1 << 20;

/// What a cgroup is allowed on a disk.
#[derive(Clone, Copy)]
pub struct Terms {
    pub limits: Limits,
    /// Others have promises there, which a flood of dirty data would break.
    pub is_shared: bool,
}

#[derive(Default)]
struct Worker {
    files: OpenFiles,
    /// Where its latest reads and writes went, and when.
    disks: [Option<(DeviceNumber, Instant)>; 2],
}

/// A cgroup's I/O on one disk.
#[derive(Default)]
struct Lane {
    /// How far the processes' count of written bytes is ahead of the kernel's. The larger one is charged.
    lead_bytes: i64,
    uncounted: Traffic,
    /// Bytes read and written that the buckets have yet to be charged.
    unpaid: [u64; 2],
    buckets: [Option<Bucket>; 2],
    writeback: Writeback,
    active_at: Option<Instant>,
}

pub struct Crew {
    pub is_root: bool,
    path: PathBuf,
    census: Census,
    workers: BTreeMap<i32, Worker>,
    lanes: BTreeMap<DeviceNumber, Lane>,
    /// Kernel threads, init and the daemon itself.
    exempt: BTreeSet<i32>,
    listed_at: Instant,
    listed_uptime_seconds: f64,
    enforced_at: Instant,
}

impl Crew {
    pub fn new(path: &Path, is_root: bool) -> Crew {
        let mut crew = Crew {
            is_root,
            path: path.into(),
            census: Census::default(),
            workers: BTreeMap::new(),
            lanes: BTreeMap::new(),
            exempt: BTreeSet::new(),
            listed_at: Instant::now(),
            listed_uptime_seconds: f64::INFINITY,
            enforced_at: Instant::now(),
        };
        crew.list();
        crew
    }

    pub fn is_active(&self, now: Instant) -> bool {
        self.lanes.values().any(|lane| lane.is_active(now))
    }

    pub fn reconcile(&mut self, disk: DeviceNumber, mut counted: Traffic) -> Traffic {
        let lane = self.lanes.entry(disk).or_default();
        if !lane.is_active(Instant::now()) {
            lane.lead_bytes = lane.lead_bytes.min(0);
        }
        let known = counted[Flow::WriteBytes].min(lane.lead_bytes.max(0) as u64);
        lane.lead_bytes -= counted[Flow::WriteBytes] as i64;
        counted[Flow::WriteBytes] -= known;
        counted[Flow::Writes] = counted[Flow::Writes].saturating_sub(known / WRITEBACK_BYTES);
        lane.unpaid[1] += if lane.buckets[1].is_some() { counted[Flow::WriteBytes] } else { 0 };
        counted
    }

    pub fn take_traffic(&mut self) -> impl Iterator<Item = (DeviceNumber, Traffic)> {
        let taken = self.lanes.iter_mut().map(|(disk, lane)| (*disk, std::mem::take(&mut lane.uncounted)));
        taken.filter(|(_, traffic)| !traffic.is_empty())
    }

    fn list(&mut self) {
        let (uptime_seconds, mut pids) = (uptime_seconds(), processes(&self.path));
        let known: BTreeSet<_> = self.census.pids().collect();
        let is_kernel =
            |pid: i32| pid <= 2 || Identity::of(pid).is_none_or(|it| it.parent == 2 && self.is_root);
        let is_exempt = |pid: &i32| {
            !known.contains(pid)
                && (self.exempt.contains(pid) || *pid as u32 == std::process::id() || is_kernel(*pid))
        };
        self.exempt = pids.iter().copied().filter(is_exempt).collect();
        pids.retain(|pid| !self.exempt.contains(pid));
        self.census.keep_only(&pids);
        self.census.admit(&pids, self.listed_uptime_seconds);
        // Births are dated in ticks.
        (self.listed_at, self.listed_uptime_seconds) = (Instant::now(), uptime_seconds - 0.02);
    }

    /// Reads the processes' counters. Returns the bytes written.
    pub fn poll(
        &mut self,
        now: Instant,
        finder: &mut DiskFinder,
        terms: &dyn Fn(DeviceNumber) -> Option<Terms>,
        must_list: bool,
    ) -> u64 {
        if must_list || now - self.listed_at > RELIST {
            self.list();
        }
        let mut written = 0;
        for growth in self.census.poll() {
            written += growth.traffic[Flow::WriteBytes];
            if self.is_root && growth.traffic.bytes() > 0 || growth.traffic[Flow::WriteBytes] > 0 {
                self.attribute(now, growth, finder, terms);
            }
        }
        let living: BTreeSet<_> = self.census.pids().collect();
        self.workers.retain(|pid, _| living.contains(pid));
        // What the kernel has counted and no process has was written by one that we never saw.
        self.lanes.values_mut().for_each(|lane| lane.lead_bytes = lane.lead_bytes.max(0));
        written
    }

    fn attribute(
        &mut self,
        now: Instant,
        Growth { pid, traffic, .. }: Growth,
        finder: &mut DiskFinder,
        terms: &dyn Fn(DeviceNumber) -> Option<Terms>,
    ) {
        let busiest = self.lanes.iter().filter(|(_, lane)| lane.is_active(now)).map(|(disk, _)| *disk).next();
        let worker = self.workers.entry(pid).or_default();
        worker.files.follow(pid, traffic, finder);
        for (side, (bytes, requests)) in Flow::SIDES.into_iter().enumerate() {
            let is_write = side == 1;
            if traffic[bytes] == 0 || !(is_write || self.is_root) {
                continue;
            }
            let files =
                || worker.files.files.iter().filter(|it| if is_write { it.writable } else { it.readable });
            let disk_of = |file: &OpenFile| file.disks.first().copied();
            let moved = if is_write { worker.files.written() } else { files().find(|it| it.moved_bytes > 0) };
            let disk = match moved.or_else(|| files().find(|file| file.direct)) {
                Some(file) => disk_of(file),
                None => worker.disks[side]
                    .map(|(disk, _)| disk)
                    .or_else(|| files().rfind(|file| !file.is_stream()).and_then(disk_of))
                    // A process of the root cgroup is held only on the evidence of an open file.
                    .or_else(|| busiest.or_else(|| finder.working_disk(pid)).filter(|_| !self.is_root)),
            };
            worker.disks[side] = disk.map(|disk| (disk, now));
            let Some(disk) = disk.filter(|disk| terms(*disk).is_some()) else { continue };
            let lane = self.lanes.entry(disk).or_default();
            let mut amount = traffic[bytes];
            if is_write {
                amount = amount.saturating_sub((-lane.lead_bytes).max(0) as u64);
                let is_buffered =
                    amount > 0 && lane.writeback.note(amount, files().filter(|it| it.disks.contains(&disk)));
                if !(is_buffered || self.is_root || lane.is_active(now)) {
                    // The kernel counts and limits it.
                    lane.lead_bytes += (traffic[bytes] - amount) as i64;
                    continue;
                }
                lane.lead_bytes += traffic[bytes] as i64;
            }
            lane.active_at = Some(now);
            lane.unpaid[side] += amount;
            lane.uncounted[bytes] += amount;
            lane.uncounted[requests] += amount.div_ceil(WRITEBACK_BYTES);
        }
    }

    /// Adds the processes that must wait to `wanted`. Returns how soon to look again.
    pub fn enforce(
        &mut self,
        now: Instant,
        terms: &dyn Fn(DeviceNumber) -> Option<Terms>,
        held: &BTreeSet<i32>,
        wanted: &mut BTreeSet<i32>,
    ) -> Option<Duration> {
        let seconds = (now - std::mem::replace(&mut self.enforced_at, now)).as_secs_f64();
        let mut pause = None::<Duration>;
        self.lanes.retain(|disk, _| terms(*disk).is_some());
        for (&disk, lane) in self.lanes.iter_mut().filter(|(_, lane)| lane.is_active(now)) {
            let Some(terms) = terms(disk) else { continue };
            let wait = lane.charge(seconds, &terms.limits);
            let is_watched = terms.is_shared || lane.buckets.iter().any(Option::is_some);
            if is_watched {
                lane.writeback.push(wait, false);
            } else {
                lane.writeback = Writeback::default();
            }
            let must_wait = !wait.is_zero() || lane.writeback.is_behind();
            if must_wait {
                lane.active_at = Some(now);
                let uses = |pid: &i32, worker: &Worker| {
                    worker
                        .disks
                        .iter()
                        .flatten()
                        .any(|it| it.0 == disk && (now - it.1 < ACTIVE || held.contains(pid)))
                };
                wanted.extend(
                    self.workers.iter().filter(|(pid, worker)| uses(pid, worker)).map(|(pid, _)| *pid),
                );
            }
            let next = if !is_watched { POLL[1] } else { wait.clamp(POLL[0], RELIST) };
            pause = pause.into_iter().chain([next]).min();
        }
        pause
    }
}

impl Lane {
    fn is_active(&self, now: Instant) -> bool {
        self.active_at.is_some_and(|time| now.saturating_duration_since(time) < ACTIVE)
    }

    /// Returns how long the processes have to wait.
    fn charge(&mut self, seconds: f64, limits: &Limits) -> Duration {
        for (side, (bytes, requests)) in Flow::SIDES.into_iter().enumerate() {
            let by_requests = limits[requests].map(|limit| limit.saturating_mul(WRITEBACK_BYTES));
            let amount = std::mem::take(&mut self.unpaid[side]) as f64;
            self.buckets[side] = limits[bytes].into_iter().chain(by_requests).min().map(|limit| {
                let mut bucket = self.buckets[side].take().unwrap_or_default();
                bucket.per_second = limit as f64;
                bucket.spend(seconds, amount);
                bucket
            });
        }
        let wait_seconds = self.buckets.iter().flatten().map(Bucket::wait_seconds).fold(0.0, f64::max);
        Duration::try_from_secs_f64(wait_seconds).unwrap_or_default()
    }
}
