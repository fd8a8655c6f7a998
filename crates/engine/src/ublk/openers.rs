//! Which devices somebody has open. The kernel does not say, so this looks for them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatxFlags, open, statx};
use rustix::io::Errno;

use super::link;
use crate::open_files::{self, entries};

/// udev opens a device for a moment after each change, so one that seems open gets further looks.
const LOOKS: usize = 4;
const PAUSE: Duration = Duration::from_millis(100);

/// Gives the [`opened_devices`], which takes a privilege that the caller may lack.
pub(super) type Openers<'a> = &'a dyn Fn() -> BTreeSet<u32>;

pub(super) fn in_use(ids: impl IntoIterator<Item = u32>, openers: Openers) -> BTreeSet<u32> {
    let mut suspects: BTreeSet<u32> = ids.into_iter().collect();
    for look in 0..LOOKS {
        if suspects.is_empty() {
            break;
        }
        if look > 0 {
            std::thread::sleep(PAUSE);
        }
        let opened = openers();
        suspects.retain(|id| opened.contains(id) || is_claimed(*id));
    }
    suspects
}

/// Mounts, swap and stacked devices claim a device, in whichever namespace they are.
fn is_claimed(id: u32) -> bool {
    open(link::block_device(id), OFlags::EXCL | OFlags::CLOEXEC, Mode::empty()).err() == Some(Errno::BUSY)
}

/// The ublk devices that a process or a loop device has open, whole or by a partition.
pub fn opened_devices() -> BTreeSet<u32> {
    let files = open_files::all().map(|(_, link)| link);
    let looped =
        entries("/sys/block").filter_map(|disk| fs::read_to_string(disk.join("loop/backing_file")).ok());
    files.chain(looped.map(|path| path.trim_end().into())).filter_map(|path| device_at(&path)).collect()
}

fn device_at(path: &Path) -> Option<u32> {
    // A file on a network filesystem that has gone must not hold us up.
    let status = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).ok()?;
    if FileType::from_raw_mode(status.stx_mode.into()) != FileType::BlockDevice {
        return None;
    }
    let place =
        fs::read_link(format!("/sys/dev/block/{}:{}", status.stx_rdev_major, status.stx_rdev_minor)).ok()?;
    place.iter().find_map(|part| part.to_str()?.strip_prefix("ublkb")?.parse().ok())
}
