//! What `/proc` says about a process.

use std::fs;

use crate::traffic::{PerFlow, Traffic};

/// The counters of `/proc/PID/io`, which include the children that the process has reaped.
///
/// Bytes are those that reach storage: reads that miss the cache, and writes as they dirty it. The
/// request flows count system calls, to any kind of file.
pub struct TaskIo;

impl TaskIo {
    pub fn parse(text: &str) -> Traffic {
        PerFlow(["read_bytes", "write_bytes", "syscr", "syscw"].map(|key| number(text, key, 10).unwrap_or(0)))
    }

    /// The bytes that its read calls, and its write calls, have moved to and from any kind of file.
    pub(super) fn called_bytes(text: &str) -> [u64; 2] {
        ["rchar", "wchar"].map(|key| number(text, key, 10).unwrap_or(0))
    }
}

/// The number after `key:` in a file of such lines.
pub(super) fn number(text: &str, key: &str, radix: u32) -> Option<u64> {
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

#[derive(Debug, PartialEq)]
pub struct Identity {
    pub name: String,
    pub parent: i32,
    /// Seconds after boot.
    pub born_seconds: f64,
    pub is_zombie: bool,
}

impl Identity {
    pub fn of(pid: i32) -> Option<Identity> {
        Identity::parse(&read(pid, "stat")?)
    }

    fn parse(stat: &str) -> Option<Identity> {
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<_> = rest.split(' ').collect();
        let born_ticks: u64 = fields.get(19)?.parse().ok()?;
        Some(Identity {
            name: name.into(),
            parent: fields.get(1)?.parse().ok()?,
            born_seconds: born_ticks as f64 / rustix::param::clock_ticks_per_second() as f64,
            is_zombie: fields[0] == "Z",
        })
    }
}

/// The clock of [`Identity::born_seconds`].
pub fn uptime_seconds() -> f64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
}

pub(super) fn numbered_entries(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub(super) fn threads(pid: i32) -> impl Iterator<Item = i32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

/// A process and all below it, parents first.
pub fn descendants(root: i32) -> Vec<i32> {
    // Without CONFIG_PROC_CHILDREN, every process has to be asked for its parent.
    let parents: Option<Vec<_>> = read(root, &format!("task/{root}/children")).is_none().then(|| {
        numbered_entries("/proc").filter_map(|pid| Some((pid, Identity::of(pid)?.parent))).collect()
    });
    let mut found = vec![root];
    let mut next = 0;
    while let Some(&pid) = found.get(next) {
        next += 1;
        if let Some(parents) = &parents {
            found.extend(parents.iter().filter(|(_, parent)| *parent == pid).map(|(child, _)| child));
            continue;
        }
        for children in threads(pid).filter_map(|thread| read(pid, &format!("task/{thread}/children"))) {
            found.extend(children.split_whitespace().filter_map(|child| child.parse::<i32>().ok()));
        }
    }
    found
}

/// Whether one of these signals waits for a process that will act on it.
pub fn has_pending(pid: i32, signals: &[i32]) -> bool {
    let status = read(pid, "status").unwrap_or_default();
    let mask = |key| number(&status, key, 16).unwrap_or(0);
    let pending = (mask("SigPnd") | mask("ShdPnd")) & !mask("SigBlk") & !mask("SigIgn");
    signals.iter().any(|signal| pending >> (signal - 1) & 1 == 1)
}

/// The signals that wait for a process, blocked or not, with signal 1 as the lowest bit.
pub fn pending_signals(pid: i32) -> u64 {
    read(pid, "status").and_then(|status| number(&status, "ShdPnd", 16)).unwrap_or(0)
}

/// Whether it has been killed and cannot go yet, as when it waits for throttled I/O.
pub fn is_dying(pid: i32) -> bool {
    has_pending(pid, &[libc::SIGKILL]) && Identity::of(pid).is_some_and(|process| !process.is_zombie)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_brackets_and_blanks() {
        let stat = "7 (a) Z (b) S 42 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 0 1000 10";
        let identity = Identity::parse(stat).unwrap();
        assert_eq!((identity.name.as_str(), identity.parent, identity.is_zombie), ("a) Z (b", 42, false));
    }

    #[test]
    fn cancelled_writes_are_not_mistaken_for_writes() {
        let text = "rchar: 9\nwchar: 9\nsyscr: 3\nsyscw: 4\nread_bytes: 1\ncancelled_write_bytes: 7\nwrite_bytes: 2\n";
        assert_eq!(TaskIo::parse(text), PerFlow([1, 2, 3, 4]));
    }
}
