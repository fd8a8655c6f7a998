//! Which file or device an image is, and its change counter: a number that rises with every change to it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{SystemTime, UNIX_EPOCH};

use iofair_disk::descriptor_path;
use rustix::fs::{Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, futimens, major, minor};
use serde::{Deserialize, Serialize};

/// Unique among the files that are open.
pub(crate) type FileNumbers = (u64, Option<u64>);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct ImageIdentity {
    device: u64,
    /// `None` for a block device.
    inode: Option<u64>,
    /// Tells it from an earlier one with the same numbers, where the kernel knows.
    birth: Option<u64>,
    pub path: String,
    /// A name for its filesystem that outlasts a remount, unlike `device`, where there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    filesystem: Option<u64>,
}

impl ImageIdentity {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let status = file.metadata()?;
        let path = fs::read_link(descriptor_path(file)).unwrap_or_default().to_string_lossy().into_owned();
        if !status.file_type().is_block_device() {
            let birth = status.created().ok().map(nanos);
            let filesystem = rustix::fs::fstatvfs(file)
                .ok()
                .map(|it| it.f_fsid)
                .filter(|id| ![0, status.dev()].contains(id));
            return Ok(Self { device: status.dev(), inode: Some(status.ino()), birth, path, filesystem });
        }
        let device = status.rdev();
        let sequence = ["diskseq", "../diskseq"].into_iter().find_map(|name| attribute(device, name));
        Ok(Self {
            device,
            inode: None,
            birth: sequence.and_then(|text| text.trim().parse().ok()),
            path,
            filesystem: None,
        })
    }

    pub(crate) fn numbers(&self) -> FileNumbers {
        (self.device, self.inode)
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        let is_remounted =
            !self.is_device() && (&self.path, self.filesystem) == (&other.path, other.filesystem);
        (self.inode, self.birth) == (other.inode, other.birth)
            && (self.device == other.device || is_remounted)
            && (self.birth.is_some() || self.path == other.path)
    }

    pub(super) fn is_device(&self) -> bool {
        self.inode.is_none()
    }

    /// How the names of its cache files start.
    pub(super) fn prefix(&self) -> String {
        format!("{:x}-{:x}-", self.device, self.inode.unwrap_or(0))
    }

    /// For a file, the time of its last change. For a device, whose times udev touches, the sectors written
    /// and discarded. Zero if the kernel does not say.
    pub(super) fn change_counter(&self, file: &File) -> u64 {
        if self.is_device() { self.changed_sectors() } else { changed_at(file) }
    }

    /// The change counter of a device.
    pub(super) fn changed_sectors(&self) -> u64 {
        let counters = attribute(self.device, "stat").unwrap_or_default();
        let field = |index| counters.split_whitespace().nth(index)?.parse::<u64>().ok();
        [6, 13].into_iter().filter_map(field).sum()
    }
}

/// Whether another machine may stamp the file. A filesystem on a block device goes by our clock.
pub(crate) fn has_own_clock(file: &File) -> bool {
    file.metadata().is_ok_and(|status| status.is_file() && major(status.dev()) == 0)
}

/// By how many nanoseconds a file's clock is ahead of ours. It moves the change counter, and waits if that is frozen.
pub(crate) fn clock_lead(file: &File) -> u64 {
    // Setting the access time makes the filesystem show its clock.
    let before = nanos(SystemTime::now());
    let [last_access, last_modification] =
        [UTIME_NOW, UTIME_OMIT].map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
    let _ = futimens(file, &Timestamps { last_access, last_modification });
    changed_at(file).saturating_sub(before)
}

fn changed_at(file: &File) -> u64 {
    let changed = |status: fs::Metadata| {
        let seconds = u64::try_from(status.ctime()).unwrap_or(0);
        seconds.saturating_mul(1_000_000_000).saturating_add(status.ctime_nsec() as u64)
    };
    file.metadata().map_or(0, changed)
}

pub(super) fn boot() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

pub(super) fn nanos(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

fn attribute(device: u64, name: &str) -> Option<String> {
    fs::read_to_string(format!("/sys/dev/block/{}:{}/{name}", major(device), minor(device))).ok()
}
