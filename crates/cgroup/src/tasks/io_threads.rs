//! Finds the threads of a process that do its I/O, so that the others can be left alone.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Wait;
use super::process_set::Growth;
use crate::hold::{Cause, Evidence, Places, Target, is_waiting_at};
use crate::kernel::process::{ProcessStat, TaskIo, thread_io, threads};

/// A process that has done nothing for this long is left alone.
pub const RECENT: Duration = Duration::from_secs(2);
/// Counters that were read so lately show what a thread is doing now.
const FRESH: Duration = Duration::from_millis(100);
/// After a refusal its I/O passes for this long, unless it is refused again.
const REFUSAL: Duration = Duration::from_millis(300);
/// One fault of a mapped file moves at most about this much.
const FAULT_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub struct IoThreads {
    /// Its latest growth that cost anything.
    latest: Growth,
    /// The sides that it has used since its threads were last named.
    unnamed: [bool; 2],
    used_at: Option<Instant>,
    ran_at: Option<Instant>,
    /// Its threads that have had children, and when it was last seen with any.
    parents: (Vec<i32>, Option<Instant>),
    /// When it last lost a child, while it has several threads and no handler for that.
    lost_child_at: Option<Instant>,
    /// Each thread's counters and faults when they were last read.
    threads: BTreeMap<i32, (TaskIo, u64)>,
    read_at: Option<Instant>,
    named_at: Option<Instant>,
    refusal: Option<(Instant, Cause)>,
}

fn is_within(time: Option<Instant>, now: Instant, span: Duration) -> bool {
    time.is_some_and(|time| now.saturating_duration_since(time) < span)
}

impl IoThreads {
    /// `sides` are those on which the growth costs anything.
    pub fn note(&mut self, now: Instant, growth: Growth, sides: [bool; 2]) {
        self.ran_at = Some(now);
        if growth.is_threaded && !growth.hears_children && (growth.has_reaped || growth.loses_children) {
            self.lost_child_at = Some(now);
        }
        if !growth.parent_threads.is_empty() {
            self.parents = (growth.parent_threads.clone(), Some(now));
        } else if growth.has_reaped || growth.loses_children {
            self.parents.1 = Some(now);
        }
        if sides != [false; 2] {
            self.unnamed = [0, 1].map(|side| sides[side] || self.unnamed[side] && self.has_used(now, FRESH));
            (self.latest, self.used_at) = (growth, Some(now));
        }
    }

    pub fn has_used(&self, now: Instant, span: Duration) -> bool {
        is_within(self.used_at, now, span)
    }

    pub fn has_run(&self, now: Instant, span: Duration) -> bool {
        is_within(self.ran_at, now, span)
    }

    pub fn refuse(&mut self, now: Instant, cause: Cause) {
        self.refusal = Some((now, cause));
    }

    pub fn is_refused(&self, now: Instant) -> bool {
        is_within(self.refusal.map(|(time, _)| time), now, REFUSAL)
    }

    /// Takes out the threads that cannot be traced without exposing the others to a stream of ignored signals.
    /// Returns whether there were any.
    pub fn spare_parents(&self, pid: i32, now: Instant, targets: &mut Vec<Target>) -> bool {
        let is_parent = |it: &mut Target| it.thread == pid || self.parents.0.contains(&it.thread);
        is_within(self.lost_child_at, now, RECENT) && targets.extract_if(.., is_parent).count() > 0
    }

    /// The threads to add to a hold. `is_plain` says for each side that an open file shows its I/O.
    pub fn targets(
        &mut self,
        pid: i32,
        now: Instant,
        wait: &Wait,
        is_plain: [bool; 2],
        is_held: bool,
    ) -> Vec<Target> {
        if self.is_refused(now) && is_within(self.named_at, now, REFUSAL / 3) {
            return Vec::new();
        }
        let sides = [0, 1].map(|side| wait.sides[side] && self.unnamed[side] && self.has_used(now, RECENT));
        let mut targets = Vec::new();
        if sides != [false; 2] {
            self.named_at = Some(now);
            targets = self.users(pid, now, sides, is_plain);
            // A thread of the kernel's may have done the work, for one that cannot be caught at this moment.
            self.unnamed = if targets.is_empty() && !is_held { self.unnamed } else { [false; 2] };
        }
        let is_parent = sides != [false; 2] && self.latest.has_reaped
            || wait.blames_children && !is_held && is_within(self.parents.1, now, FRESH);
        if is_parent {
            let (places, threads) = (Places { children: true, ..Places::default() }, &self.parents.0);
            let threads = if threads.is_empty() { std::slice::from_ref(&pid) } else { threads };
            targets.extend(threads.iter().map(|&thread| Target {
                thread,
                places,
                evidence: Evidence::Ordinary,
            }));
        }
        if wait.blames_calls && !is_held && targets.is_empty() && self.has_run(now, FRESH) {
            targets = waiting_threads(pid, Places { writes: true, ..Places::default() });
        }
        // It may be back inside such a call whenever it runs.
        if self.refusal.is_some_and(|(time, cause)| cause == Cause::FragileCall && now - time < RECENT) {
            targets.iter_mut().for_each(|target| target.evidence = target.evidence.min(Evidence::Counted));
        }
        targets
    }

    fn users(&mut self, pid: i32, now: Instant, sides: [bool; 2], is_plain: [bool; 2]) -> Vec<Target> {
        if !self.latest.is_threaded {
            let Growth { io, faults, has_reaped, .. } = &self.latest;
            let mut target = judge(pid, io, if *has_reaped { 0 } else { *faults }, sides, is_plain);
            if !self.has_used(now, FRESH) {
                target.evidence = Evidence::Counted;
            }
            return vec![target];
        }
        let (before, read_at) = (std::mem::take(&mut self.threads), self.read_at.replace(now));
        let (mut targets, mut has_helpers) = (Vec::new(), false);
        for (thread, total) in threads(pid).filter_map(|thread| Some((thread, thread_io(thread)?))) {
            let (earlier, earlier_faults) = before.get(&thread).copied().unwrap_or_default();
            let io = total.since(&earlier);
            let its = [0, 1].map(|side| {
                sides[side]
                    && (io.bytes[side] > 0 || self.latest.io.bytes[side] == 0 && io.called_bytes[side] > 0)
            });
            let stat = (its != [false; 2]).then(|| ProcessStat::of_thread(thread)).flatten();
            self.threads.insert(thread, (total, stat.as_ref().map_or(earlier_faults, |it| it.faults)));
            has_helpers |= stat.as_ref().is_some_and(is_helper);
            let Some(stat) = stat.filter(|it| read_at.is_some() && !is_helper(it)) else { continue };
            let mut target = judge(thread, &io, stat.faults.saturating_sub(earlier_faults), its, is_plain);
            if !is_within(read_at, now, FRESH) {
                target.evidence = Evidence::Counted;
            }
            targets.push(target);
        }
        let places = Places { reads: sides[0], writes: sides[1], ..Places::default() };
        if has_helpers {
            // Any of its own threads may have asked for their I/O.
            let is_own = |thread: &i32| ProcessStat::of_thread(*thread).is_some_and(|it| !is_helper(&it));
            let own: Vec<_> = threads(pid).filter(is_own).collect();
            let evidence = if own.len() == 1 { Evidence::Ordinary } else { Evidence::Suspected };
            targets.extend(own.into_iter().map(|thread| Target { thread, places, evidence }));
        } else if read_at.is_none() {
            targets = waiting_threads(pid, places);
        }
        targets
    }
}

/// A thread that the kernel has started for io_uring.
fn is_helper(thread: &ProcessStat) -> bool {
    thread.name.starts_with("iou-")
}

/// Where and when to hold a thread, from what it has just done.
fn judge(thread: i32, io: &TaskIo, faults: u64, sides: [bool; 2], is_plain: [bool; 2]) -> Target {
    let on_any = |test: &dyn Fn(usize) -> bool| (0..2).any(|side| sides[side] && test(side));
    // Read-ahead can be many times what a call asks for.
    let is_uncalled =
        |side: usize| if side == 0 { io.calls[0] == 0 } else { io.called_bytes[1] < io.bytes[1] / 2 };
    let memory = on_any(&|side| {
        !is_plain[side]
            && is_uncalled(side)
            && faults > io.calls[side]
            && faults * FAULT_BYTES >= io.bytes[side]
    });
    let is_ordinary = memory || on_any(&|side| io.calls[side] > 0 || is_plain[side]);
    Target {
        thread,
        places: Places { reads: sides[0], writes: sides[1], children: false, memory },
        evidence: if is_ordinary { Evidence::Ordinary } else { Evidence::Counted },
    }
}

fn waiting_threads(pid: i32, places: Places) -> Vec<Target> {
    let waiting = threads(pid).filter(|&thread| is_waiting_at(thread, places));
    waiting.map(|thread| Target { thread, places, evidence: Evidence::Suspected }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_running_thread_is_interrupted_only_if_calls_or_faults_explain_its_io() {
        let judged = |calls, faults| {
            let io = TaskIo { bytes: [1 << 20, 0], calls: [calls, 9], ..TaskIo::default() };
            let target = judge(7, &io, faults, [true, false], [false; 2]);
            (target.evidence, target.places.memory)
        };
        assert_eq!(judged(3, 0), (Evidence::Ordinary, false));
        assert_eq!(judged(0, 16), (Evidence::Ordinary, true));
        // As `btrfs send`, which reads and writes from inside one ioctl.
        assert_eq!(judged(0, 0), (Evidence::Counted, false));
    }
}
