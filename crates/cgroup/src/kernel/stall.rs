//! How long a cgroup's tasks wait for I/O.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};

use super::{KernelFile, TRACER_NAME, Version, is_root, subtree};

/// A look reads this many threads at most. Up to half are those that were last found waiting.
const THREADS_PER_LOOK: usize = 12;
/// Reading a thread takes up to 30 µs, so a look at many stands for several calls.
const REST_SECONDS_PER_THREAD: f64 = 0.022;
/// On v2 a cgroup covers those below it, and the threads of this many are listed.
const MAX_CGROUPS_LISTED: usize = 16;

/// It covers what the cgroup's limits cover, on all disks together: on v1 and for the root, no child.
pub struct Stall {
    /// `io.pressure`, and its last total in microseconds.
    pressure: Option<(KernelFile, u64)>,
    threads: Threads,
    /// The last look's answer, and for how much longer it stands.
    is_waiting: bool,
    rest_seconds: f64,
}

impl Stall {
    /// A cgroup that has gone never stalls.
    pub fn open(cgroup: &Path, version: Version) -> Stall {
        // The root's pressure is the whole machine's.
        let covers_children = version == Version::V2 && !is_root(cgroup);
        let file = covers_children.then(|| KernelFile::open(cgroup.join("io.pressure")).ok()).flatten();
        let threads = Threads {
            cgroup: cgroup.into(),
            list: if version == Version::V1 { "tasks" } else { "cgroup.threads" },
            covers_children,
            count: 0,
            unvisited: Vec::new(),
            waiters: VecDeque::new(),
        };
        let pressure = file.and_then(|file| total_microseconds(&file).map(|it| (file, it)));
        Stall { pressure, threads, is_waiting: false, rest_seconds: 0.0 }
    }

    /// For how much of the `seconds` since the last call some task waited. Without the kernel's count it is all or
    /// nothing, by the threads' latest states, so only a mean over many calls tells anything.
    pub fn sample(&mut self, seconds: f64) -> f64 {
        if let Some((file, last)) = &mut self.pressure
            && let Some(total) = total_microseconds(file)
        {
            return (total.saturating_sub(std::mem::replace(last, total)) as f64 / 1e6).min(seconds);
        }
        self.pressure = None;
        self.rest_seconds -= seconds;
        if self.rest_seconds <= 0.0 {
            self.is_waiting = self.threads.any(waits);
            // Not by how many were read: a wait is found early, and would then stand for less time than no wait.
            self.rest_seconds = self.threads.count.min(THREADS_PER_LOOK) as f64 * REST_SECONDS_PER_THREAD;
        }
        if self.is_waiting { seconds } else { 0.0 }
    }
}

fn total_microseconds(pressure: &KernelFile) -> Option<u64> {
    let text = pressure.read().ok()?;
    text.lines().find(|line| line.starts_with("some "))?.rsplit_once("total=")?.1.parse().ok()
}

/// Goes round a cgroup's threads, a few at each look.
struct Threads {
    cgroup: PathBuf,
    list: &'static str,
    covers_children: bool,
    count: usize,
    unvisited: Vec<i32>,
    /// The latest first. Of many threads, the same few usually do the I/O.
    waiters: VecDeque<i32>,
}

impl Threads {
    fn any(&mut self, waits: impl Fn(i32) -> bool) -> bool {
        if self.unvisited.is_empty() {
            let mut all = self.listed();
            self.count = all.len();
            self.waiters.retain(|thread| all.contains(thread));
            all.retain(|thread| !self.waiters.contains(thread));
            self.unvisited = all;
        }
        let rest = self.unvisited.len().saturating_sub(THREADS_PER_LOOK - self.waiters.len());
        let next = self.unvisited.split_off(rest);
        let Some(&found) = self.waiters.iter().chain(next.iter().rev()).find(|&&it| waits(it)) else {
            return false;
        };
        self.waiters.retain(|&thread| thread != found);
        self.waiters.push_front(found);
        self.waiters.truncate(THREADS_PER_LOOK / 2);
        true
    }

    fn listed(&self) -> Vec<i32> {
        let mut threads = Vec::new();
        for cgroup in subtree(&self.cgroup).take(if self.covers_children { MAX_CGROUPS_LISTED } else { 1 }) {
            // Opened anew, since v1 gives an open file the same list again.
            let text = fs::read_to_string(cgroup.join(self.list)).unwrap_or_default();
            threads.extend(text.lines().filter_map(|line| line.parse::<i32>().ok()).filter(|&it| it > 0));
        }
        threads
    }
}

/// Whether it sleeps uninterruptibly, as for a disk, a journal or a file's lock, or iofair holds it.
fn waits(thread: i32) -> bool {
    // Unlike `stat`, this file neither sums over the siblings nor waits for a thread that is inside `exec`.
    let status =
        KernelFile::open(format!("/proc/{thread}/status")).and_then(|it| it.read()).unwrap_or_default();
    let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    let tracer = || fs::read_to_string(format!("/proc/{}/comm", field("TracerPid:\t"))).unwrap_or_default();
    match field("State:\t").chars().next() {
        Some('D') => true,
        Some('t') => tracer().trim_end() == TRACER_NAME,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn cgroup(files: &[(&str, &str)]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        folder
    }

    #[test]
    fn the_kernels_count_is_used_where_there_is_one() {
        let pressure = |some| format!("some avg10=0.00 total={some}\nfull avg10=0.00 total=7\n");
        let folder = cgroup(&[("io.pressure", &pressure(5_000_000))]);
        let mut stall = Stall::open(folder.path(), Version::V2);
        fs::write(folder.path().join("io.pressure"), pressure(5_250_000)).unwrap();
        assert_eq!([stall.sample(1.0), stall.sample(1.0)], [0.25, 0.0]);
    }

    #[test]
    fn one_waiter_among_many_is_found_cheaply_and_watched_until_it_leaves() {
        let many: String = (100..1100).map(|thread| format!("{thread}\n")).collect();
        let folder = cgroup(&[("cgroup.threads", &many)]);
        let inner = folder.path().join("inner/cgroup.threads");
        fs::create_dir(inner.parent().unwrap()).unwrap();
        fs::write(&inner, "7\n").unwrap();
        let mut threads = Stall::open(folder.path(), Version::V2).threads;
        let mut look = |_| {
            let reads = Cell::new(0);
            let found = threads.any(|thread| {
                reads.set(reads.get() + 1);
                thread == 7
            });
            assert!(reads.get() <= THREADS_PER_LOOK);
            found
        };
        assert!((0..100).any(&mut look) && (0..200).all(&mut look));
        fs::write(&inner, "").unwrap();
        assert!(!(0..100).all(&mut look) && !(0..200).any(&mut look));
    }
}
