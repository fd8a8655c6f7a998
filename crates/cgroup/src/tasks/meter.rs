//! Counts the I/O of one tenant's processes, and turns its debts into orders to hold them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::files::OpenFile;
use super::io_threads::{IoThreads, RECENT};
use super::process_io::ProcessIo;
use super::process_set::ProcessSet;
use super::{Family, Host, Storage, Use, Wait};
use crate::hold::{self, Cause, Order, Refusal};

/// A hold lapses after this long unless it is renewed, so a meter that is stuck holds nobody.
const LEASE: Duration = Duration::from_millis(600);
/// The end of a hold is not moved for less.
const LEASE_STEP: Duration = Duration::from_millis(5);
/// A process that uses no grant for so long is let go. Until then it may be waiting for the disk.
const GRANT_LIFE: Duration = Duration::from_secs(4);

struct Process {
    usage: ProcessIo,
    io_threads: IoThreads,
    /// Where its latest reads, and writes, were charged.
    charged_on: [Option<Storage>; 2],
    /// On [`hold::clock`].
    held_until: Duration,
    held_seconds: f64,
    /// When it was first granted bytes that it has not used.
    granted_at: Option<Instant>,
}

pub struct Meter {
    pub process_set: ProcessSet,
    processes: BTreeMap<i32, Process>,
    /// Where the tenant's latest reads and writes went that could be placed.
    latest_storage: [Option<Storage>; 2],
    counts_fuse: bool,
    /// What its processes write is to be written out at once, so their files are looked at for each megabyte.
    pub is_eager: bool,
    /// Counted for processes that died inside a write, whose call shows only in their heir's counters.
    inherited_bytes: f64,
    /// The machine's count of dirtied bytes, while the tenant has children whose counters are thrown away.
    dirtied_bytes: Option<f64>,
    pub losing_parent: Option<i32>,
    lost_children_at: Option<Instant>,
    /// Of the latest poll.
    pub has_run: bool,
    pub ownerless_bytes: Option<f64>,
    pub counted_write_bytes: u64,
    /// Those that it has not even tried to hold, for its owner to take.
    pub refusals: Vec<Refusal>,
    is_holding: bool,
    has_granted: bool,
    polled_at: Instant,
}

impl Meter {
    pub fn new(family: Family, counts_fuse: bool) -> Meter {
        Meter {
            process_set: ProcessSet::new(family),
            processes: BTreeMap::new(),
            latest_storage: [None; 2],
            counts_fuse,
            is_eager: false,
            inherited_bytes: 0.0,
            dirtied_bytes: None,
            losing_parent: None,
            lost_children_at: None,
            has_run: false,
            ownerless_bytes: None,
            counted_write_bytes: 0,
            refusals: Vec::new(),
            is_holding: false,
            has_granted: false,
            polled_at: Instant::now(),
        }
    }

    /// What the processes have done since the last poll. `on_file` sees the files that they may have dirtied.
    pub fn poll(
        &mut self,
        now: Instant,
        host: &mut Host,
        is_thorough: bool,
        on_file: &mut dyn FnMut(&OpenFile),
    ) -> Vec<Use> {
        let own_pid = std::process::id() as i32;
        let mut grown = self.process_set.poll(now, host.newest_pid, is_thorough);
        grown.retain(|growth| growth.pid != own_pid || growth.has_reaped);
        self.keep_time(now);
        self.has_run = !grown.is_empty() && (!self.is_holding || self.has_granted);
        self.counted_write_bytes = grown.iter().map(|growth| growth.io.bytes[1]).sum();
        if let Some(growth) = grown.iter().find(|growth| growth.loses_children) {
            (self.losing_parent, self.lost_children_at) = (Some(growth.pid), Some(now));
        }
        let cancelled_bytes: u64 = grown.iter().map(|growth| growth.io.cancelled_bytes).sum();
        self.count_ownerless(now, host, self.counted_write_bytes as f64 - cancelled_bytes as f64);
        for growth in &grown {
            let new = || Process {
                usage: ProcessIo::new(now),
                io_threads: IoThreads::default(),
                charged_on: [None; 2],
                held_until: Duration::ZERO,
                held_seconds: 0.0,
                granted_at: None,
            };
            self.processes.entry(growth.pid).or_insert_with(new).usage.add(&growth.io);
        }
        let has_grown = |pid: &i32| grown.iter().any(|growth| growth.pid == *pid);
        let processes = self.processes.iter_mut().filter(|(pid, _)| **pid != own_pid);
        for (&pid, Process { usage, .. }) in
            processes.filter(|(pid, it)| it.usage.has_unseen_writes() || has_grown(pid))
        {
            usage
                .look(pid, now, &mut host.filesystems, self.counts_fuse, self.is_eager)
                .into_iter()
                .for_each(&mut *on_file);
            let has_reaped = grown.iter().any(|growth| growth.pid == pid && growth.has_reaped);
            for side in (0..2).filter(|&side| usage.is_plain[side] && !has_reaped) {
                self.latest_storage[side] = usage.storage[side];
            }
        }
        // What a command asks of its own FUSE server is counted when the server does it.
        let has_server = self.processes.values().any(|it| it.usage.files.is_fuse_server);
        let mut uses = Vec::new();
        for growth in grown {
            let Some(process) = self.processes.get_mut(&growth.pid) else { continue };
            let inherited_bytes =
                if growth.has_reaped { std::mem::take(&mut self.inherited_bytes) } else { 0.0 };
            let mut its = process.usage.count(now, &growth, self.latest_storage, inherited_bytes);
            its.retain(|it| {
                !(has_server && it.storage.is_some_and(|storage| storage.kind == super::Kind::Fuse))
            });
            let costs = |it: &Use| {
                it.tasks.direct.bytes() + it.tasks.buffered.bytes() + it.tasks.remote.bytes() > 0.0
            };
            process.io_threads.note(
                now,
                growth,
                [0, 1].map(|side| its.iter().any(|it| it.side == side && costs(it))),
            );
            process.granted_at.take_if(|_| its.iter().any(costs));
            its.iter().for_each(|it| process.charged_on[it.side] = it.storage);
            uses.append(&mut its);
        }
        uses
    }

    fn keep_time(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(std::mem::replace(&mut self.polled_at, now));
        let began = hold::clock().saturating_sub(elapsed);
        self.is_holding = false;
        self.processes.retain(|&pid, process| {
            process.held_seconds += process.held_until.saturating_sub(began).min(elapsed).as_secs_f64();
            self.is_holding |= process.held_until > began + elapsed;
            let has_history = process.held_seconds > 0.0 || process.io_threads.has_used(now, Duration::MAX);
            let is_alive = self.process_set.contains(pid);
            self.inherited_bytes += if is_alive { 0.0 } else { process.usage.folio_bytes };
            is_alive && (has_history || process.io_threads.has_run(now, RECENT))
        });
    }

    fn count_ownerless(&mut self, now: Instant, host: &Host, counted_bytes: f64) {
        let is_losing = self.lost_children_at.is_some_and(|time| now - time < RECENT);
        let dirtied = is_losing.then(|| host.page_counts()).flatten().map(|counts| counts.kept);
        let before = std::mem::replace(&mut self.dirtied_bytes, dirtied);
        self.ownerless_bytes = dirtied.zip(before).map(|(now, before)| now - before - counted_bytes);
    }

    /// Whether its process could not be held, so that it passes.
    pub fn is_refused(&self, now: Instant, it: &Use) -> bool {
        self.processes.get(&it.pid).is_some_and(|process| process.io_threads.is_refused(now))
    }

    /// Returns whether it was about one of this tenant's.
    pub fn refuse(&mut self, now: Instant, refusal: &Refusal) -> bool {
        self.processes.get_mut(&refusal.process).map(|it| it.io_threads.refuse(now, refusal.cause)).is_some()
    }

    /// `wait` says how long a process has to wait whose reads and writes go to this storage.
    pub fn orders(
        &mut self,
        now: Instant,
        wait: &dyn Fn([Option<Storage>; 2]) -> Option<Wait>,
    ) -> Vec<Order> {
        let (clock, own_pid) = (hold::clock(), std::process::id() as i32);
        // An orphan that ended before it was seen could have been started by any of them.
        let has_orphans = self.processes.get(&own_pid).is_some_and(|it| it.io_threads.has_used(now, RECENT));
        let mut orders = Vec::new();
        for (&pid, process) in self.processes.iter_mut().filter(|(pid, _)| **pid != own_pid) {
            let is_held = process.held_until > clock;
            let storage = [0, 1].map(|side| process.charged_on[side].or(self.latest_storage[side]));
            let is_done = process.granted_at.is_some_and(|time| now - time > GRANT_LIFE);
            let is_busy = is_held && !is_done || process.io_threads.has_run(now, RECENT);
            let Some(mut wait) = is_busy.then(|| wait(storage)).flatten() else {
                orders.extend(is_held.then(|| Order::release(pid)));
                process.held_until = process.held_until.min(clock);
                continue;
            };
            wait.blames_children |= has_orphans;
            let mut targets = process.io_threads.targets(pid, now, &wait, process.usage.is_plain, is_held);
            if process.io_threads.spare_parents(pid, now, &mut targets) && targets.is_empty() {
                self.refusals.push(Refusal { process: pid, cause: Cause::BriefChildren });
            }
            let (time, grant_bytes) = wait.grant_bytes.map_or((wait.time, 0), |bytes| (LEASE, bytes));
            let until = clock + time.min(LEASE);
            let is_stale =
                until.abs_diff(process.held_until) > if time >= LEASE { LEASE / 2 } else { LEASE_STEP };
            if !targets.is_empty() || is_held && (is_stale || grant_bytes > 0) {
                process.granted_at = process.granted_at.or((grant_bytes > 0).then_some(now));
                if !process.io_threads.is_refused(now) {
                    process.held_until = until;
                }
                orders.push(Order { process: pid, targets, until, grant_bytes });
            }
        }
        let takers = orders.iter().filter(|it| it.grant_bytes > 0).count() as u64;
        orders.iter_mut().for_each(|it| it.grant_bytes = it.grant_bytes.div_ceil(takers.max(1)));
        self.has_granted = takers > 0;
        orders
    }

    /// The size of the nameless files that its processes were last seen to have open for writing on some storage.
    pub fn unlinked_bytes(&self, is_there: &dyn Fn(Storage) -> bool) -> f64 {
        let files = self.processes.values().flat_map(|it| it.usage.files.on_side(1));
        files
            .filter(|it| it.is_unlinked && !it.is_direct && is_there(it.storage))
            .map(|it| it.size as f64)
            .sum()
    }

    pub fn is_holding(&self) -> bool {
        self.is_holding
    }

    /// Those that have done I/O within so long.
    pub fn users(&self, now: Instant, span: Duration) -> impl Iterator<Item = i32> {
        self.processes.iter().filter(move |(_, it)| it.io_threads.has_used(now, span)).map(|(pid, _)| *pid)
    }

    /// The seconds for which each living process has been held.
    pub fn held_seconds(&self) -> impl Iterator<Item = (i32, f64)> {
        self.processes.iter().map(|(pid, it)| (*pid, it.held_seconds)).filter(|(_, seconds)| *seconds > 0.0)
    }
}
