//! Follows the I/O counters of a changing set of processes, counting each byte once.
//!
//! A process that has not run cannot have done anything, so idle ones cost only a look at their CPU time.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::kernel::process::{
    Pages, children_of_thread, cpu_nanoseconds, has_memory, threads, uptime_seconds,
};
use crate::kernel::{KernelFile, ProcessStat, TaskIo, is_gone, processes, subtree};

/// The CPU time of a running process moves only with the clock's tick, so one that ran so lately is read anyway.
const WARM: Duration = Duration::from_millis(30);
/// The others are looked at in turn, so many a second, and so many at least.
const COLD_LOOKS: (f64, usize) = (2500.0, 16);
/// A listing can miss a process that is just being born, moved or handed to a new parent.
const RELIST: Duration = Duration::from_millis(250);
/// A process's start is dated in ticks.
const BIRTH_SECONDS: f64 = 0.02;
/// One fault in a file may map and dirty a folio of so many pages.
const FAULT_PAGES: u64 = 16;
/// A dead process's heir, the one that reaps it, is looked for this long.
const HEIR_PATIENCE: Duration = Duration::from_secs(1);
const MOST_CGROUPS: usize = 256;

/// Whose processes they are.
pub enum Family {
    /// A process and its descendants, but for some others and theirs.
    Tree { root: i32, except: Vec<i32> },
    /// Those in a cgroup, and if it `is_deep` below it, but for the kernel's threads, init, and this process and its
    /// children.
    Cgroup { path: PathBuf, is_deep: bool },
}

struct Member {
    stat: ProcessStat,
    /// `None` while it runs with other privileges, or descriptors are scarce.
    counters: Option<KernelFile>,
    total: TaskIo,
    /// `None` until it has been read.
    pages: Option<Pages>,
    cpu_nanoseconds: u64,
    ran_at: Instant,
    /// When its children were listed, and the machine's newest process number at the last two listings.
    listed_at: Instant,
    listed_newest: [u64; 2],
    /// Its children outside the family.
    outside_children: Vec<i32>,
    /// A child of its has ended, and left it nothing.
    loses_children: bool,
    reaped_at: Option<Instant>,
}

/// What a dead process had been charged. It turns up again in the counters of whoever reaps it.
struct DeadProcess {
    heirs: Vec<i32>,
    io: TaskIo,
    died_at: Instant,
}

/// What a process that has run did since the last poll.
#[derive(Clone, Debug, Default)]
pub struct Growth {
    pub pid: i32,
    pub io: TaskIo,
    /// Its page faults, with those of reaped children.
    pub faults: u64,
    /// About the most that those can have dirtied in mapped files.
    pub mapped_bytes: u64,
    pub is_threaded: bool,
    /// Part of it may be that of children who were never seen.
    pub has_reaped: bool,
    /// Its threads that were seen to have children.
    pub parent_threads: Vec<i32>,
    /// What its children do between two polls is counted nowhere.
    pub loses_children: bool,
    /// It has a handler for their ends.
    pub hears_children: bool,
}

pub struct ProcessSet {
    family: Family,
    /// Further cgroups whose processes count as the family's.
    pub joined_cgroups: BTreeSet<PathBuf>,
    members: BTreeMap<i32, Member>,
    /// The members were complete when their CPU times were last read.
    is_settled: bool,
    warm: BTreeSet<i32>,
    /// The cold member that was looked at last.
    cursor: i32,
    dead: Vec<DeadProcess>,
    /// Those in the cgroup that are not followed.
    exempt: BTreeSet<i32>,
    /// Those that cannot be admitted before their `exec` is over.
    starting: BTreeSet<i32>,
    own_read_at: Option<Instant>,
    polled_at: Instant,
    /// Processes born after this uptime are charged for all that they have done.
    listed_uptime_seconds: f64,
    /// The name of a process whose counters are hidden from us, as by a set-user-ID program.
    pub hidden: Option<String>,
}

impl ProcessSet {
    /// What the processes have done so far is not counted.
    pub fn new(family: Family) -> ProcessSet {
        let mut process_set = ProcessSet {
            family,
            joined_cgroups: BTreeSet::new(),
            members: BTreeMap::new(),
            is_settled: false,
            warm: BTreeSet::new(),
            cursor: 0,
            dead: Vec::new(),
            exempt: BTreeSet::new(),
            starting: BTreeSet::new(),
            own_read_at: None,
            polled_at: Instant::now(),
            listed_uptime_seconds: f64::INFINITY,
            hidden: None,
        };
        if let Family::Tree { root, .. } = process_set.family {
            process_set.admit(root, Instant::now());
        }
        process_set.poll(Instant::now(), 0, true);
        if let Family::Cgroup { path, .. } = &process_set.family {
            process_set.is_settled = process_set.listing(path).into_iter().eq(process_set.pids());
        }
        process_set.listed_uptime_seconds = uptime_seconds() - BIRTH_SECONDS;
        process_set
    }

    fn pids(&self) -> impl Iterator<Item = i32> {
        self.members.keys().copied()
    }

    /// Whether there is any process but this one.
    pub fn has_others(&self) -> bool {
        !self.starting.is_empty() || self.pids().any(|pid| pid as u32 != std::process::id())
    }

    pub fn contains(&self, pid: i32) -> bool {
        self.members.contains_key(&pid)
    }

    /// This process has started or reaped a child. It runs at every poll, so it is otherwise seldom read.
    pub fn note_own_child(&mut self) {
        self.own_read_at = None;
    }

    /// Stands in for a thorough poll, at a tenth of the cost, if it returns true: nobody has run since the last.
    /// The caller must know that no process has been moved in.
    pub fn confirm_idle(&mut self) -> bool {
        let is_still = |(pid, member): (&i32, &Member)| cpu_nanoseconds(*pid) == Some(member.cpu_nanoseconds);
        let is_idle = self.is_settled && self.members.iter().all(is_still);
        if is_idle {
            self.listed_uptime_seconds = uptime_seconds() - BIRTH_SECONDS;
        }
        is_idle
    }

    /// `newest_pid` is the machine's. If `is_thorough`, every process is looked at, and the cgroup is listed.
    pub fn poll(&mut self, now: Instant, newest_pid: u64, is_thorough: bool) -> Vec<Growth> {
        let seconds = (now - std::mem::replace(&mut self.polled_at, now)).as_secs_f64();
        if is_thorough {
            self.list_cgroup(now);
        }
        std::mem::take(&mut self.starting).into_iter().for_each(|pid| self.admit(pid, now));
        let count = if is_thorough { usize::MAX } else { (COLD_LOOKS.0 * seconds) as usize + COLD_LOOKS.1 };
        let in_turn = self.members.range(self.cursor + 1..).chain(self.members.range(..=self.cursor));
        let cold: Vec<_> = in_turn.map(|(pid, _)| *pid).take(count).collect();
        self.cursor = cold.last().copied().unwrap_or(0);
        let mut due: Vec<_> = cold.into_iter().filter(|pid| !self.warm.contains(pid)).collect();
        due.extend(self.warm.iter().rev());
        if self.own_read_at.is_some_and(|time| now - time < RELIST) {
            due.retain(|&pid| pid as u32 != std::process::id());
        } else {
            self.own_read_at = Some(now);
        }
        let (mut grown, members_before) = (Vec::new(), self.members.len());
        while let Some(pid) = due.pop() {
            let mut growth = self.read(pid, now);
            let is_cooling =
                self.members.get(&pid).is_none_or(|it| now - it.ran_at > WARM) && self.warm.remove(&pid);
            if growth.is_some() || is_cooling {
                let children = self.new_children(pid, growth.as_mut(), now, newest_pid);
                due.extend(self.admit_children(pid, children, now));
            }
            grown.extend(growth);
        }
        if grown.iter().any(|growth| growth.has_reaped && growth.io.has_used_storage()) {
            self.note_reaped(now);
        }
        self.is_settled = is_thorough
            && grown.is_empty()
            && self.members.len() == members_before
            && self.starting.is_empty()
            && self.exempt.is_empty();
        let is_heir =
            |pid| self.members.get(&pid).and_then(|it| it.reaped_at).is_some_and(|time| now - time < WARM);
        self.dead.retain(|process| {
            !process.deduct_from_heir(&mut grown, is_heir) && now - process.died_at < HEIR_PATIENCE
        });
        grown
    }

    fn listing(&self, cgroup: &Path) -> BTreeSet<i32> {
        let is_deep = matches!(self.family, Family::Cgroup { is_deep: true, .. });
        let own = subtree(cgroup).take(if is_deep { MOST_CGROUPS } else { 1 });
        self.joined_cgroups.iter().cloned().chain(own).flat_map(|it| processes(&it)).collect()
    }

    fn list_cgroup(&mut self, now: Instant) {
        let Family::Cgroup { path, .. } = &self.family else { return };
        let (uptime_seconds, listing) = (uptime_seconds(), self.listing(path));
        // One that is ending is no longer listed, but its parent has yet to inherit its counters.
        for pid in self.pids().filter(|pid| !listing.contains(pid) && has_memory(*pid)).collect::<Vec<_>>() {
            let parent = self.members.remove(&pid).map_or(0, |member| member.stat.parent);
            self.members.entry(parent).and_modify(|parent| parent.outside_children.push(pid));
        }
        self.exempt.retain(|pid| listing.contains(pid));
        listing.into_iter().for_each(|pid| self.admit(pid, now));
        self.listed_uptime_seconds = self.listed_uptime_seconds.max(uptime_seconds - BIRTH_SECONDS);
    }

    /// Returns those that have become members.
    fn admit_children(&mut self, parent: i32, mut children: Vec<i32>, now: Instant) -> Vec<i32> {
        match &self.family {
            _ if children.is_empty() => {}
            Family::Tree { except, .. } => children.retain(|child| !except.contains(child)),
            Family::Cgroup { path, .. } => {
                let listing = self.listing(path);
                let outside_children =
                    children.extract_if(.., |child| !listing.contains(child) && has_memory(*child));
                self.members
                    .entry(parent)
                    .and_modify(|parent| parent.outside_children.extend(outside_children));
            }
        }
        children.iter().for_each(|&child| self.admit(child, now));
        children.retain(|&child| self.contains(child));
        children
    }

    fn admit(&mut self, pid: i32, now: Instant) {
        if self.contains(pid) || self.exempt.contains(&pid) {
            return;
        } else if Pages::of(pid).is_starting() {
            self.starting.insert(pid);
            return;
        }
        let Some(stat) = ProcessStat::of(pid) else { return };
        let is_ours = [pid, stat.parent].contains(&(std::process::id() as i32));
        if matches!(self.family, Family::Cgroup { .. }) && (pid == 1 || stat.is_kernel_thread || is_ours) {
            self.exempt.insert(pid);
            return;
        }
        self.members.entry(stat.parent).and_modify(|parent| parent.outside_children.retain(|it| *it != pid));
        let mut member = Member {
            counters: None,
            total: TaskIo::default(),
            pages: None,
            cpu_nanoseconds: u64::MAX,
            ran_at: now,
            listed_at: now,
            listed_newest: [u64::MAX; 2],
            outside_children: Vec::new(),
            loses_children: false,
            reaped_at: None,
            stat: ProcessStat { faults: 0, reaped_faults: 0, ..stat.clone() },
        };
        if stat.born_seconds < self.listed_uptime_seconds {
            (member.total, member.stat) = (member.read_counters(pid).unwrap_or_default(), stat);
        }
        self.members.insert(pid, member);
        self.warm.insert(pid);
    }

    /// `None` if it has not run, or has gone.
    fn read(&mut self, pid: i32, now: Instant) -> Option<Growth> {
        let member = self.members.get_mut(&pid)?;
        let Some(cpu) = cpu_nanoseconds(pid) else { return self.note_death(pid, now) };
        let has_run = std::mem::replace(&mut member.cpu_nanoseconds, cpu) != cpu;
        if has_run {
            member.ran_at = now;
        } else if now - member.ran_at > WARM {
            return None;
        }
        self.warm.insert(pid);
        let pages = Pages::of(pid);
        if pages.is_starting() {
            member.cpu_nanoseconds = u64::MAX;
            return None;
        }
        let total = match member.read_counters(pid) {
            Ok(total) => total,
            Err(error) if is_gone(&error) => return self.note_death(pid, now),
            Err(_) if has_memory(pid) => {
                self.hidden = ProcessStat::of(pid).map(|it| it.name).or(self.hidden.take());
                member.total
            }
            Err(_) => member.total,
        };
        if !has_run && total == member.total {
            return None;
        }
        let is_same = |it: &ProcessStat| it.born_seconds == member.stat.born_seconds && it.state != 'X';
        let Some(stat) = ProcessStat::of(pid).filter(is_same) else { return self.note_death(pid, now) };
        let before = std::mem::replace(&mut member.stat, stat);
        let ProcessStat { faults, reaped_faults, threads, ignores_children, hears_children, .. } =
            member.stat;
        let mut growth = Growth {
            pid,
            io: total.since(&std::mem::replace(&mut member.total, total)),
            faults: (faults + reaped_faults).saturating_sub(before.faults + before.reaped_faults),
            mapped_bytes: 0,
            is_threaded: threads > 1,
            has_reaped: reaped_faults != before.reaped_faults,
            parent_threads: Vec::new(),
            hears_children,
            loses_children: ignores_children || member.loses_children && reaped_faults == 0,
        };
        let dirtied_pages = match member.pages.replace(pages).filter(|_| !growth.has_reaped) {
            // A program's start has many faults, and they are not told apart here.
            None => growth.faults,
            Some(before) => {
                let in_files = growth.faults.saturating_sub(pages.anonymous.saturating_sub(before.anonymous));
                (in_files * FAULT_PAGES).max(pages.of_files.saturating_sub(before.of_files))
            }
        };
        growth.mapped_bytes = dirtied_pages * rustix::param::page_size() as u64;
        if growth.has_reaped {
            member.reaped_at = Some(now);
            let count = member.outside_children.len();
            member.outside_children.retain(|&child| ProcessStat::of(child).is_some_and(|it| it.state != 'X'));
            if member.outside_children.len() < count {
                // What a container's monitor inherits from it has been charged to the container. The
                // counters are read again, since the reaping may have come after the first reading.
                member.total = member.read_counters(pid).unwrap_or(total);
                growth.io = TaskIo::default();
            }
        }
        Some(growth)
    }

    /// Without `growth`, the process has stopped running, and this is its last listing for now.
    fn new_children(
        &mut self,
        pid: i32,
        growth: Option<&mut Growth>,
        now: Instant,
        newest_pid: u64,
    ) -> Vec<i32> {
        let Some(member) = self.members.get_mut(&pid) else { return Vec::new() };
        let has_reaped = growth.as_ref().is_some_and(|growth| growth.has_reaped);
        // A child has its number before it is listed, so each new number is worth two listings.
        let is_fresh = member.listed_newest == [newest_pid; 2] && now - member.listed_at < RELIST;
        if is_fresh && !has_reaped && growth.is_some() {
            return Vec::new();
        }
        (member.listed_at, member.listed_newest) = (now, [member.listed_newest[1], newest_pid]);
        let (mut children, mut parent_threads) = (Vec::new(), Vec::new());
        for thread in if member.stat.threads > 1 { threads(pid).collect() } else { vec![pid] } {
            let its = children_of_thread(pid, thread);
            parent_threads.extend((!its.is_empty()).then_some(thread));
            children.extend(its);
        }
        if let Some(growth) = growth {
            growth.parent_threads = parent_threads;
        }
        children.retain(|child| !member.outside_children.contains(child));
        // An orphan goes to the root without waking it.
        if let (Family::Tree { root, .. }, true) = (&self.family, has_reaped) {
            children.extend(children_of_thread(*root, *root));
        }
        children.retain(|child| !self.contains(*child));
        children.sort_unstable();
        children.dedup();
        children
    }

    /// An idle process is looked at seldom, but its death must be known when its heir's counters grow.
    fn note_reaped(&mut self, now: Instant) {
        let is_reaped = |pid: i32| !has_memory(pid) && ProcessStat::of(pid).is_none_or(|it| it.state == 'X');
        let dead = self.members.iter().filter(|(pid, it)| it.total.has_used_storage() && is_reaped(**pid));
        for pid in dead.map(|(pid, _)| *pid).collect::<Vec<_>>() {
            self.note_death(pid, now);
        }
    }

    fn note_death(&mut self, pid: i32, now: Instant) -> Option<Growth> {
        let member = self.members.remove(&pid)?;
        let parent = member.stat.parent;
        self.members.entry(parent).and_modify(|parent| parent.loses_children = true);
        if member.total.has_used_storage() {
            // Its parent may have gone first, and left it or its counters to anybody above.
            let line = std::iter::successors(Some(parent), |pid| Some(self.members.get(pid)?.stat.parent));
            let heirs = line.take(self.members.len() + 1).filter(|pid| self.contains(*pid)).collect();
            self.dead.push(DeadProcess { heirs, io: member.total, died_at: now });
        }
        for process in &mut self.dead {
            process.heirs.retain(|heir| *heir != pid);
        }
        None
    }
}

impl Member {
    fn read_counters(&mut self, pid: i32) -> io::Result<TaskIo> {
        KernelFile::read_in(&mut self.counters, || format!("/proc/{pid}/io").into())
            .map(|text| TaskIo::parse(&text))
    }
}

impl DeadProcess {
    /// Takes what has been charged already off its heir's growth. Returns whether it found one.
    fn deduct_from_heir(&self, grown: &mut [Growth], has_reaped: impl Fn(i32) -> bool) -> bool {
        // An heir inherits everything at once, which tells it from a process with I/O of its own.
        let is_heir =
            |growth: &&mut Growth| has_reaped(growth.pid) && self.io.since(&growth.io) == TaskIo::default();
        let rank = |pid| self.heirs.iter().position(|heir| *heir == pid).unwrap_or(usize::MAX);
        let heir = grown.iter_mut().filter(is_heir).min_by_key(|growth| rank(growth.pid));
        heir.map(|heir| heir.io = heir.io.since(&self.io)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wrote(pid: i32, bytes: u64) -> Growth {
        Growth { pid, io: TaskIo { bytes: [0, bytes], ..TaskIo::default() }, ..Growth::default() }
    }

    fn process(bytes: u64) -> DeadProcess {
        DeadProcess { heirs: vec![2, 1], io: wrote(3, bytes).io, died_at: Instant::now() }
    }

    #[test]
    fn a_parent_is_charged_only_for_what_its_child_had_not_been() {
        let mut grown = [wrote(1, 5), wrote(2, 130), wrote(9, 500)];
        assert!(process(100).deduct_from_heir(&mut grown, |_| true));
        assert_eq!(grown.map(|growth| growth.io.bytes[1]), [5, 30, 500]);
    }

    #[test]
    fn a_child_that_nobody_inherits_from_hides_no_later_writes() {
        let mut grown = [wrote(2, 100)];
        assert!(!process(100).deduct_from_heir(&mut grown, |_| false));
        assert_eq!(grown[0].io.bytes[1], 100);
    }
}
