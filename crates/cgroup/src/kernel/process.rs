//! What `/proc` says about a process.

use std::fs;
use std::sync::LazyLock;

/// The name of the threads that hold tasks. By this, one iofair knows the holds of another.
pub const TRACER_NAME: &str = "iofair-tracer";

/// The counters of `/proc/PID/io`, which include the children that the process has reaped. Each pair is for
/// reads and for writes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TaskIo {
    /// What reaches storage: reads that miss the cache, and writes as they dirty it, in whole folios.
    pub bytes: [u64; 2],
    /// Dirty data that it has deleted.
    pub cancelled_bytes: u64,
    /// Its read and write calls on any kind of file, and what they have moved.
    pub calls: [u64; 2],
    pub called_bytes: [u64; 2],
}

impl TaskIo {
    pub fn parse(text: &str) -> TaskIo {
        let count = |key| number(text, key, 10).unwrap_or(0);
        TaskIo {
            bytes: ["read_bytes", "write_bytes"].map(count),
            cancelled_bytes: count("cancelled_write_bytes"),
            calls: ["syscr", "syscw"].map(count),
            called_bytes: ["rchar", "wchar"].map(count),
        }
    }

    pub fn since(&self, earlier: &TaskIo) -> TaskIo {
        self.zip(earlier, u64::saturating_sub)
    }

    pub(crate) fn plus(&self, other: &TaskIo) -> TaskIo {
        self.zip(other, u64::saturating_add)
    }

    fn zip(&self, other: &TaskIo, join: fn(u64, u64) -> u64) -> TaskIo {
        let pair = |ours: [u64; 2], theirs: [u64; 2]| [0, 1].map(|side| join(ours[side], theirs[side]));
        TaskIo {
            bytes: pair(self.bytes, other.bytes),
            cancelled_bytes: join(self.cancelled_bytes, other.cancelled_bytes),
            calls: pair(self.calls, other.calls),
            called_bytes: pair(self.called_bytes, other.called_bytes),
        }
    }

    pub(crate) fn has_used_storage(&self) -> bool {
        self.bytes != [0; 2] || self.cancelled_bytes > 0
    }
}

/// The number after `key:` in a file of such lines.
pub(crate) fn number(text: &str, key: &str, radix: u32) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    u64::from_str_radix(value.split_whitespace().next()?, radix).ok()
}

/// The number on the line that starts with `start`.
pub fn number_after(text: &str, start: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(start))?.parse().ok()
}

fn read(pid: i32, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}

/// From `/proc/PID/stat`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessStat {
    pub name: String,
    pub parent: i32,
    /// Seconds after boot.
    pub born_seconds: f64,
    /// As `ps` shows it.
    pub state: char,
    pub is_kernel_thread: bool,
    pub threads: u64,
    pub faults: u64,
    /// Those of the children that it has reaped. Every child has some, so this shows each reaping.
    pub reaped_faults: u64,
    /// The kernel then throws its children's counters away.
    pub ignores_children: bool,
    pub hears_children: bool,
}

impl ProcessStat {
    pub fn of(pid: i32) -> Option<ProcessStat> {
        ProcessStat::parse(&read(pid, "stat")?)
    }

    pub fn of_thread(thread: i32) -> Option<ProcessStat> {
        ProcessStat::parse(&read(thread, &format!("task/{thread}/stat"))?)
    }

    fn parse(stat: &str) -> Option<ProcessStat> {
        const KERNEL_THREAD: u64 = 0x0020_0000;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        let field = |index: usize| fields.get(index).and_then(|field| field.parse::<u64>().ok()).unwrap_or(0);
        Some(ProcessStat {
            name: name.into(),
            parent: fields.get(1)?.parse().ok()?,
            born_seconds: field(19) as f64 / rustix::param::clock_ticks_per_second() as f64,
            state: rest.chars().next()?,
            is_kernel_thread: field(6) & KERNEL_THREAD != 0,
            threads: field(17),
            faults: field(7) + field(9),
            reaped_faults: field(8) + field(10),
            ignores_children: field(30) & bit(libc::SIGCHLD) != 0,
            hears_children: field(31) & bit(libc::SIGCHLD) != 0,
        })
    }

    /// A process whose first thread has ended shows as a zombie while the others run.
    pub fn has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X') && self.threads <= 1
    }
}

/// The clock of [`ProcessStat::born_seconds`].
pub fn uptime_seconds() -> f64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
}

pub(crate) fn numbered_entries(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn threads(pid: i32) -> impl Iterator<Item = i32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

pub(crate) fn thread_io(thread: i32) -> Option<TaskIo> {
    read(thread, &format!("task/{thread}/io")).map(|text| TaskIo::parse(&text))
}

pub fn children_of_thread(pid: i32, thread: i32) -> Vec<i32> {
    static IS_LISTED: LazyLock<bool> =
        LazyLock::new(|| fs::exists("/proc/thread-self/children").unwrap_or(false));
    if !*IS_LISTED {
        // Without CONFIG_PROC_CHILDREN, every process has to be asked for its parent.
        let is_child = |other: &i32| ProcessStat::of(*other).is_some_and(|it| it.parent == pid);
        return if thread == pid { numbered_entries("/proc").filter(is_child).collect() } else { Vec::new() };
    }
    let children = read(pid, &format!("task/{thread}/children")).unwrap_or_default();
    children.split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// A process and all below it, parents first.
pub fn descendants(root: i32) -> Vec<i32> {
    let mut found = vec![root];
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        next += 1;
        found.extend(threads(pid).flat_map(|thread| children_of_thread(pid, thread)));
    }
    found
}

/// The CPU time that a process has used, or `None` once it has been reaped. It is the cheapest sign of life.
pub(crate) fn cpu_nanoseconds(pid: i32) -> Option<u64> {
    const SCHEDULER_CLOCK: i32 = 2;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is ours and outlives the call that fills it.
    let status = unsafe { libc::clock_gettime(!pid << 3 | SCHEDULER_CLOCK, &mut time) };
    (status == 0).then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// From `/proc/PID/statm`, which unlike most of `/proc` takes no lock.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pages {
    mapped: u64,
    program: u64,
    /// Those in memory.
    pub of_files: u64,
    pub anonymous: u64,
}

impl Pages {
    pub fn of(pid: i32) -> Pages {
        let text = read(pid, "statm").unwrap_or_default();
        let mut fields = text.split(' ').map(|field| field.parse().unwrap_or(0));
        let [mapped, resident, of_files, program]: [u64; 4] =
            std::array::from_fn(|_| fields.next().unwrap_or(0));
        Pages { mapped, program, of_files, anonymous: resident.saturating_sub(of_files) }
    }

    /// Whether it is inside `exec`, where it may wait for a file while its counters are locked.
    pub fn is_starting(&self) -> bool {
        self.mapped > 0 && self.program == 0
    }
}

/// One that is exiting has none.
pub(crate) fn has_memory(pid: i32) -> bool {
    Pages::of(pid).mapped > 0
}

/// Whether it is an x86-64 program. One that cannot be asked is taken to be.
pub fn is_native(pid: i32) -> bool {
    // In a 32-bit program, the first key would be followed by its value.
    let is_wide = |vector: Vec<u8>| vector.get(4..8).is_none_or(|half| half == [0; 4]);
    cfg!(target_arch = "x86_64") && fs::read(format!("/proc/{pid}/auxv")).map_or(true, is_wide)
}

const fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// The signals that ask a program to end.
pub const FINAL_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// From `/proc/TID/status`. Signal 1 is the lowest bit of each set.
pub struct SignalState {
    pub is_alive: bool,
    pub tracer: u64,
    /// Those that wait for its process, blocked or not.
    pub shared: u64,
    /// Those that this thread would take now.
    due: u64,
    caught: u64,
    ignored: u64,
}

impl SignalState {
    pub fn of(thread: i32) -> Option<SignalState> {
        const IGNORED_BY_DEFAULT: u64 =
            bit(libc::SIGCHLD) | bit(libc::SIGCONT) | bit(libc::SIGURG) | bit(libc::SIGWINCH);
        let status = read(thread, "status")?;
        let set = |key| number(&status, key, 16).unwrap_or(0);
        Some(SignalState {
            is_alive: !["\nState:\tZ", "\nState:\tX"].iter().any(|state| status.contains(state)),
            tracer: number(&status, "TracerPid", 10).unwrap_or(0),
            shared: set("ShdPnd"),
            due: (set("SigPnd") | set("ShdPnd")) & !set("SigBlk"),
            caught: set("SigCgt"),
            ignored: set("SigIgn") | IGNORED_BY_DEFAULT & !set("SigCgt"),
        })
    }

    pub fn ignores(&self, signal: i32) -> bool {
        self.ignored & bit(signal) != 0
    }

    pub fn has_ignored(&self) -> bool {
        self.due & self.ignored != 0
    }

    /// Whether one waits that ends or stops it, or asks it to.
    pub fn has_urgent(&self) -> bool {
        let asking = FINAL_SIGNALS.iter().fold(bit(libc::SIGTSTP), |set, &signal| set | bit(signal));
        self.is_alive && self.due & !self.ignored & (asking | !self.caught) != 0
    }
}

/// Whether it has been killed and cannot go yet, as when it waits for throttled I/O.
pub fn is_dying(pid: i32) -> bool {
    SignalState::of(pid).is_some_and(|it| it.is_alive && it.due & bit(libc::SIGKILL) != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_brackets_and_blanks() {
        let stat = "7 (a) Z (b) S 42 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 0 1000 10";
        let stat = ProcessStat::parse(stat).unwrap();
        assert_eq!((stat.name.as_str(), stat.parent, stat.has_ended()), ("a) Z (b", 42, false));
    }

    #[test]
    fn cancelled_writes_are_not_mistaken_for_writes() {
        let text = "rchar: 9\nwchar: 9\nsyscr: 3\nsyscw: 4\nread_bytes: 1\ncancelled_write_bytes: 7\nwrite_bytes: 2\n";
        let io = TaskIo::parse(text);
        assert_eq!((io.bytes, io.cancelled_bytes, io.calls), ([1, 2], 7, [3, 4]));
    }
}
