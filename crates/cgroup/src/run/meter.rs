//! Counts the I/O of a command and all its descendants.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use iofair_disk::{DeviceNumber, Topology};

use crate::kernel::Gauge;
use crate::tasks::{Census, DiskFinder, Growth, Identity, OpenFile, OpenFiles, Writeback, descendants};
use crate::traffic::{Flow, Traffic};

/// A process that has done no I/O for this long is left running while the others are held.
const ACTIVE: Duration = Duration::from_secs(2);
/// No disk takes more in one request.
const MAX_REQUEST_BYTES: u64 = 1 << 20;
/// A process whose calls have moved this much, with no I/O to show for it, may be using FUSE.
const UNEXPLAINED_BYTES: u64 = 64 << 10;

struct Worker {
    files: OpenFiles,
    active_at: Instant,
    /// Its calls' bytes since its files were last looked at.
    called_bytes: [u64; 2],
}

pub struct Meter {
    pub writeback: Writeback,
    /// A child of ours that is not part of the command.
    pub helper: Option<i32>,
    buffered_at: Option<Instant>,
    /// The disks on which the command has been seen to have a file.
    pub used_disks: BTreeSet<DeviceNumber>,
    /// Empty for all.
    only: Vec<DeviceNumber>,
    census: Census,
    workers: BTreeMap<i32, Worker>,
    finder: DiskFinder,
    /// It ends with the newest process number, which tells when to look for new descendants.
    load_average: Gauge,
    newest_pid: String,
    searched_at: Instant,
    own_pid: i32,
    reported_hidden: bool,
    /// The latest writes that could be placed went to a disk that is not covered.
    writes_elsewhere: bool,
    /// Written bytes that have not been counted as a request yet.
    unrequested_bytes: u64,
    /// I/O in this poll whose requests no cgroup counts in time: on network and FUSE filesystems, and scattered
    /// buffered writes.
    unseen: Traffic,
}

impl Meter {
    pub fn new(only: Vec<DeviceNumber>) -> io::Result<Meter> {
        let own_pid = std::process::id() as i32;
        let mut census = Census::default();
        // We reap the command and its orphans, so their last I/O turns up in our own counters.
        census.admit(&[own_pid], f64::INFINITY);
        if census.len() == 0 {
            return Err(io::Error::other(
                "cannot read /proc/self/io; mount /proc, on a kernel built with CONFIG_TASK_IO_ACCOUNTING",
            ));
        }
        Ok(Meter {
            writeback: Writeback::default(),
            helper: None,
            unseen: Traffic::default(),
            buffered_at: None,
            used_disks: BTreeSet::new(),
            only,
            census,
            workers: BTreeMap::new(),
            finder: DiskFinder::new(Topology::system()),
            load_average: Gauge::open("/proc/loadavg")?,
            newest_pid: String::new(),
            searched_at: Instant::now(),
            own_pid,
            reported_hidden: false,
            writes_elsewhere: false,
            unrequested_bytes: 0,
        })
    }

    /// Reads the processes' counters, which is quick.
    pub fn sample(&mut self, now: Instant) -> Vec<Growth> {
        self.find_descendants(now);
        let grown = self.census.poll();
        let hidden = self.census.newly_hidden.take();
        self.report_hidden(hidden);
        grown
    }

    /// The bytes that will probably count as written.
    pub fn likely_written(&self, grown: &[Growth]) -> u64 {
        if self.writes_elsewhere { 0 } else { grown.iter().map(|it| it.traffic[Flow::WriteBytes]).sum() }
    }

    /// The I/O that counts. `kernel` is what the command's cgroup counted, if it has one.
    pub fn count(&mut self, now: Instant, grown: Vec<Growth>, kernel: Option<Traffic>) -> Traffic {
        let mut total = Traffic::default();
        self.unseen = Traffic::default();
        for growth in grown {
            total += self.attribute(now, growth);
        }
        let living: BTreeSet<_> = self.census.pids().collect();
        self.workers.retain(|pid, _| living.contains(pid));
        if let Some(kernel) = kernel {
            if !self.only.is_empty() {
                total[Flow::ReadBytes] = kernel[Flow::ReadBytes];
            }
            // The kernel sees buffered writes late or never.
            self.unrequested_bytes += total[Flow::WriteBytes].saturating_sub(self.unseen[Flow::WriteBytes]);
            let writes = kernel[Flow::Writes].max(self.unrequested_bytes / MAX_REQUEST_BYTES);
            self.unrequested_bytes = self.unrequested_bytes.saturating_sub(writes * MAX_REQUEST_BYTES);
            total[Flow::Reads] = kernel[Flow::Reads].max(self.unseen[Flow::Reads]);
            total[Flow::Writes] = writes.max(self.unseen[Flow::Writes]);
        }
        total
    }

    pub fn is_buffering(&self, now: Instant) -> bool {
        self.buffered_at.is_some_and(|time| now - time < 5 * ACTIVE)
    }

    /// The descendants that are alive.
    pub fn pids(&self) -> impl Iterator<Item = i32> {
        self.census.pids().filter(|&pid| pid != self.own_pid && Some(pid) != self.helper)
    }

    /// Those to hold. I/O by processes too brief to be seen counts against the parent that reaps them.
    pub fn active_pids(&self, now: Instant, held: &BTreeSet<i32>) -> BTreeSet<i32> {
        let is_active = |pid: &i32| self.workers.get(pid).is_some_and(|it| now - it.active_at < ACTIVE);
        // What we reap ourselves could have been started by any of them.
        let all = is_active(&self.own_pid);
        self.pids().filter(|pid| all || held.contains(pid) || is_active(pid)).collect()
    }

    fn find_descendants(&mut self, now: Instant) {
        let text = self.load_average.read().unwrap_or_default();
        let newest = text.split_whitespace().last().unwrap_or_default();
        // A search can miss a process that is just being born or handed to a new parent.
        if newest == self.newest_pid && now - self.searched_at < Duration::from_millis(20) {
            return;
        }
        (self.newest_pid, self.searched_at) = (newest.into(), now);
        let hidden = self.census.admit(&descendants(self.own_pid), 0.0);
        self.report_hidden(hidden);
    }

    fn report_hidden(&mut self, hidden: impl IntoIterator<Item = i32>) {
        if self.reported_hidden {
            return;
        }
        // One that is exiting is hidden too, but has no memory.
        let has_memory = |pid: &i32| {
            std::fs::read_to_string(format!("/proc/{pid}/statm")).is_ok_and(|it| !it.starts_with('0'))
        };
        if let Some(process) = hidden.into_iter().find(has_memory).and_then(Identity::of) {
            self.reported_hidden = true;
            log::warn!(
                "{} runs with other privileges, so it cannot be held; run iofair as root",
                process.name
            );
        }
    }

    /// The part of a process's I/O that counts, with an estimate of its requests.
    fn attribute(&mut self, now: Instant, Growth { pid, mut traffic, called_bytes }: Growth) -> Traffic {
        let new_worker =
            || Worker { files: OpenFiles::default(), active_at: now - ACTIVE, called_bytes: [0; 2] };
        let worker = self.workers.entry(pid).or_insert_with(new_worker);
        worker.called_bytes = [0, 1].map(|side| worker.called_bytes[side] + called_bytes[side]);
        let may_use_fuse =
            self.only.is_empty() && worker.called_bytes.iter().sum::<u64>() >= UNEXPLAINED_BYTES;
        if traffic.bytes() == 0 && !may_use_fuse {
            return Traffic::default();
        }
        let has_looked = pid != self.own_pid && worker.files.follow(pid, traffic, &mut self.finder);
        if has_looked {
            let called_bytes = std::mem::take(&mut worker.called_bytes);
            if self.only.is_empty() {
                add_uncounted(&mut traffic, called_bytes, &worker.files.files);
            }
        }
        let files = &worker.files.files;
        let is_covered = |file: &&OpenFile| {
            self.only.is_empty()
                || file.disks.is_empty()
                || file.disks.iter().any(|it| self.only.contains(it))
        };
        if traffic[Flow::WriteBytes] > 0 {
            // A write is counted before it moves the position, and the last ones after the file is closed.
            let targets = files.iter().filter(|file| file.writable && !file.is_stream());
            let by_open_files = targets.map(|file| !is_covered(&file)).min();
            let by_movement = worker.files.written().map(|file| !is_covered(&file));
            self.writes_elsewhere = by_movement.or(by_open_files).unwrap_or(self.writes_elsewhere);
            if self.writes_elsewhere {
                traffic[Flow::WriteBytes] = 0;
            }
        }
        let readable = || files.iter().filter(|file| file.readable);
        if readable().any(|file| file.has_moved) && !readable().any(|file| is_covered(&file)) {
            traffic[Flow::ReadBytes] = 0;
        }
        let written = traffic[Flow::WriteBytes];
        // A write is counted before it moves its file.
        let is_news = written > 0 || has_looked && self.writeback.dirty_bytes() > 0;
        let is_buffered = is_news && self.writeback.note(written, files.iter().filter(is_covered));
        if is_buffered {
            self.buffered_at = Some(now);
        }
        self.used_disks.extend(files.iter().filter(|file| file.has_moved).flat_map(|file| &file.disks));
        if traffic.bytes() > 0 {
            worker.active_at = now;
        }
        let traffic = estimate_requests(traffic);
        let is_remote = self.only.is_empty() && files.iter().any(|it| it.disks.is_empty() && !it.is_stream());
        let is_unseen = [is_remote, is_remote || is_buffered && !worker.files.is_sequential];
        for ((bytes, requests), _) in
            Flow::SIDES.into_iter().zip(is_unseen).filter(|(_, is_unseen)| *is_unseen)
        {
            self.unseen[bytes] += traffic[bytes];
            self.unseen[requests] += traffic[requests];
        }
        traffic
    }
}

/// Counts the calls of a process on FUSE files, where nothing tells whether they were served from a cache.
fn add_uncounted(traffic: &mut Traffic, called_bytes: [u64; 2], files: &[OpenFile]) {
    for ((bytes, _), called) in Flow::SIDES.into_iter().zip(called_bytes) {
        let is_write = bytes == Flow::WriteBytes;
        let open = || files.iter().filter(|file| if is_write { file.writable } else { file.readable });
        let moved: u64 = open().filter(|file| file.is_uncounted).map(|file| file.moved_bytes).sum();
        // `pread` moves no position.
        let is_sole =
            open().any(|file| file.is_uncounted && file.direct) && open().all(|file| !file.has_moved);
        traffic[bytes] = traffic[bytes].max(if is_sole { called } else { moved.min(called) });
    }
}

/// Of the calls that a process made, those that moved at least a sector can have been requests. Without
/// any calls it uses asynchronous I/O or mapped files, and each page counts.
fn estimate_requests(mut traffic: Traffic) -> Traffic {
    for (bytes, calls) in Flow::SIDES {
        traffic[calls] = match traffic[calls] {
            0 => traffic[bytes].div_ceil(4096),
            calls => calls.min(traffic[bytes].div_ceil(512)),
        };
    }
    traffic
}
