//! One cgroup's I/O counters and limits, alike on v1 and v2.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use iofair_disk::DeviceNumber;

use super::{KernelFile, Version, write_setting};
use crate::traffic::{Flow, Limits, PerFlow, Traffic};

/// The kernel hands out a limit's allowance at this interval, counted from when the limit was written.
pub const SLICE: Duration = Duration::from_millis(100);

const V1_LIMIT_FILES: PerFlow<&str> = PerFlow([
    "blkio.throttle.read_bps_device",
    "blkio.throttle.write_bps_device",
    "blkio.throttle.read_iops_device",
    "blkio.throttle.write_iops_device",
]);
const V2_LIMIT_KEYS: PerFlow<&str> = PerFlow(["rbps", "wbps", "riops", "wiops"]);
const V2_COUNTER_KEYS: PerFlow<&str> = PerFlow(["rbytes", "wbytes", "rios", "wios"]);

pub struct Cgroup {
    path: PathBuf,
    version: Version,
    /// On v1, of bytes only.
    counters: Option<KernelFile>,
    v1_requests: Option<KernelFile>,
    /// The text of `counters` when it was last read.
    seen: String,
}

impl Cgroup {
    pub fn open(path: &Path, version: Version) -> io::Result<Cgroup> {
        path.join(counter_file(version)).metadata()?;
        Ok(Cgroup { path: path.into(), version, counters: None, v1_requests: None, seen: String::new() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The totals for each disk, unless they are as at the last call. v1 counts a request before it is
    /// throttled and v2 after.
    pub fn new_traffic(&mut self) -> io::Result<Option<BTreeMap<DeviceNumber, Traffic>>> {
        let text = KernelFile::read_in(&mut self.counters, || self.path.join(counter_file(self.version)))?;
        if text == self.seen {
            return Ok(None);
        }
        let traffic = match self.version {
            Version::V1 => {
                let requests = || self.path.join("blkio.throttle.io_serviced");
                v1_traffic(&text, &KernelFile::read_in(&mut self.v1_requests, requests)?)
            }
            Version::V2 => v2_table(&text, V2_COUNTER_KEYS)
                .map(|(disk, values)| (disk, Traffic::from_fn(|flow| values[flow].unwrap_or(0))))
                .collect(),
        };
        self.seen = text;
        Ok(Some(traffic))
    }

    /// The limits in force on a disk. Only `flows` are sure to be read.
    pub fn limits(&mut self, disk: DeviceNumber, flows: &[Flow]) -> io::Result<Limits> {
        if self.version == Version::V2 {
            let text = self.read("io.max")?;
            let line = v2_table(&text, V2_LIMIT_KEYS).find(|(each, _)| *each == disk);
            return Ok(line.map(|(_, limits)| limits).unwrap_or_default());
        }
        let mut limits = Limits::default();
        for &flow in flows {
            let text = self.read(V1_LIMIT_FILES[flow])?;
            limits[flow] =
                rows(&text).find(|(each, _)| *each == disk).and_then(|(_, rest)| rest.parse().ok());
        }
        Ok(limits)
    }

    /// Writes what differs from `old`. Each write restarts the kernel's 100 ms slice, which leaks.
    pub fn set_limits(&self, disk: DeviceNumber, old: &Limits, new: &Limits) -> io::Result<()> {
        let changed: Vec<_> = Flow::ALL.into_iter().filter(|&flow| old[flow] != new[flow]).collect();
        let lines = limit_lines(self.version, disk, new, &changed);
        lines.iter().try_for_each(|(file, line)| write_setting(&self.path.join(file), line))
    }

    /// Makes the kernel count a disk: since Linux 6.10, v1 does so only once a limit has been written.
    pub fn start_counting(&mut self, disk: DeviceNumber) -> io::Result<()> {
        let flows = [Flow::ReadBytes];
        let lines = limit_lines(self.version, disk, &self.limits(disk, &flows)?, &flows);
        lines.iter().try_for_each(|(file, line)| write_setting(&self.path.join(file), line))
    }

    /// On v1 a limit does not cover children, so a child needs its own copy, for every disk.
    pub fn copy_v1_limits(&self, from: &Path) -> io::Result<()> {
        for file in V1_LIMIT_FILES.0 {
            let text = KernelFile::open(from.join(file))?.read()?;
            text.lines().try_for_each(|line| write_setting(&self.path.join(file), line))?;
        }
        Ok(())
    }

    fn read(&self, name: &str) -> io::Result<String> {
        KernelFile::open(self.path.join(name))?.read()
    }
}

fn counter_file(version: Version) -> &'static str {
    if version == Version::V1 { "blkio.throttle.io_service_bytes" } else { "io.stat" }
}

/// The files and lines that set some flows' limits.
pub fn limit_lines(
    version: Version,
    disk: DeviceNumber,
    limits: &Limits,
    flows: &[Flow],
) -> Vec<(&'static str, String)> {
    let v1 = |&flow: &Flow| (V1_LIMIT_FILES[flow], format!("{disk} {}", limits[flow].unwrap_or(0)));
    let v2 = |&flow: &Flow| match limits[flow] {
        Some(limit) => format!(" {}={limit}", V2_LIMIT_KEYS[flow]),
        None => format!(" {}=max", V2_LIMIT_KEYS[flow]),
    };
    match version {
        Version::V1 => flows.iter().map(v1).collect(),
        Version::V2 if flows.is_empty() => Vec::new(),
        Version::V2 => vec![("io.max", format!("{disk}{}", flows.iter().map(v2).collect::<String>()))],
    }
}

/// The lines that start with a device, and the rest of each.
fn rows(text: &str) -> impl Iterator<Item = (DeviceNumber, &str)> {
    text.lines().filter_map(|line| {
        let (disk, rest) = line.split_once(' ')?;
        Some((disk.parse().ok()?, rest))
    })
}

fn v2_table(text: &str, keys: PerFlow<&'static str>) -> impl Iterator<Item = (DeviceNumber, Limits)> {
    rows(text).map(move |(disk, rest)| {
        let pairs = || rest.split(' ').filter_map(|pair| pair.split_once('='));
        (disk, PerFlow::from_fn(|flow| pairs().find(|(key, _)| *key == keys[flow])?.1.parse().ok()))
    })
}

fn v1_traffic(bytes: &str, requests: &str) -> BTreeMap<DeviceNumber, Traffic> {
    let mut disks = BTreeMap::<_, Traffic>::new();
    for (text, [read, write]) in [(bytes, Flow::BYTES), (requests, Flow::REQUESTS)] {
        for (disk, rest) in rows(text) {
            let (flow, count) = match rest.split_once(' ') {
                Some(("Read", count)) => (read, count),
                Some(("Write", count)) => (write, count),
                _ => continue,
            };
            disks.entry(disk).or_default()[flow] = count.parse().unwrap_or(0);
        }
    }
    disks
}

#[cfg(test)]
mod tests {
    use super::*;

    const DISK: DeviceNumber = DeviceNumber { major: 7, minor: 1 };

    #[test]
    fn v2_lines_may_be_bare_or_have_more_keys() {
        let text = "8:0 \n7:1 rbytes=1 wbytes=2 rios=3 wios=4 dbytes=5 dios=6 cost.usage=9\n";
        let table: Vec<_> = v2_table(text, V2_COUNTER_KEYS).collect();
        assert_eq!(table[0].1, Limits::default());
        assert_eq!(table[1], (DISK, PerFlow([1, 2, 3, 4].map(Some))));
    }

    #[test]
    fn v1_totals_and_trims_are_not_counted_as_writes() {
        let bytes = "7:1 Read 10\n7:1 Write 20\n7:1 Discard 99\n7:1 Total 129\nTotal 129\n";
        let traffic = v1_traffic(bytes, "7:1 Read 1\n7:1 Write 2\nTotal 3\n");
        assert_eq!(traffic, BTreeMap::from([(DISK, PerFlow([10, 20, 1, 2]))]));
    }

    #[test]
    fn limits_are_written_as_plain_integers() {
        let limits = PerFlow([Some(10_485_760), None, None, None]);
        let lines = |version| limit_lines(version, DISK, &limits, &Flow::BYTES);
        assert_eq!(lines(Version::V2), [("io.max", "7:1 rbps=10485760 wbps=max".into())]);
        assert_eq!(lines(Version::V1)[1], ("blkio.throttle.write_bps_device", "7:1 0".into()));
    }
}
