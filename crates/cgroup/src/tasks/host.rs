//! What all tenants' meters need to know about the machine.

use std::time::{Duration, Instant};

use iofair_disk::Topology;

use super::storage::Filesystems;
use crate::kernel::KernelFile;
use crate::kernel::process::number_after;

/// Mounts are looked up anew after this long.
const MOUNT_MEMORY: Duration = Duration::from_secs(3);
const VMSTAT: &str = "/proc/vmstat";

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct PageCounts {
    /// Since boot.
    pub dirtied: f64,
    /// With what is being written back.
    pub dirty: f64,
    /// What has been written back since boot, or still will be: unlike `dirtied`, it leaves out deleted data.
    pub kept: f64,
}

impl PageCounts {
    pub fn now() -> Option<PageCounts> {
        PageCounts::read(&KernelFile::open(VMSTAT).ok()?)
    }

    fn read(vmstat: &KernelFile) -> Option<PageCounts> {
        let text = vmstat.read().ok()?;
        let bytes = |key| Some(number_after(&text, key)? as f64 * rustix::param::page_size() as f64);
        let dirty = bytes("nr_dirty ")? + bytes("nr_writeback ")?;
        Some(PageCounts { dirtied: bytes("nr_dirtied ")?, dirty, kept: dirty + bytes("nr_written ")? })
    }
}

pub struct Host {
    pub filesystems: Filesystems,
    /// A change shows that a process or thread has been born.
    pub newest_pid: u64,
    load_average: Option<KernelFile>,
    vmstat: Option<KernelFile>,
    forgot_at: Instant,
}

impl Host {
    pub fn new() -> Host {
        Host {
            filesystems: Filesystems::new(Topology::system()),
            newest_pid: 0,
            load_average: KernelFile::open("/proc/loadavg").ok(),
            vmstat: KernelFile::open(VMSTAT).ok(),
            forgot_at: Instant::now(),
        }
    }

    /// Call it before each round of polls.
    pub fn refresh(&mut self, now: Instant) {
        let text = self.load_average.as_ref().and_then(|file| file.read().ok()).unwrap_or_default();
        let newest = text.split_whitespace().last().and_then(|word| word.parse().ok());
        self.newest_pid = newest.unwrap_or(self.newest_pid + 1);
        if now - self.forgot_at > MOUNT_MEMORY {
            self.forgot_at = now;
            self.filesystems.forget();
        }
    }

    pub fn page_counts(&self) -> Option<PageCounts> {
        PageCounts::read(self.vmstat.as_ref()?)
    }
}
