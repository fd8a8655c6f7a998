//! Keeps the block device of an exclusive volume read-only while a client on a socket holds the volume.
//!
//! The kernel does not ask before it lets a process open the device, so that is all that can be done about one.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Catalog;
use crate::open_files::find_opener;
use crate::peer::Endpoint;

const BLKROSET: libc::Ioctl = 0x125d;
/// Between two looks, however often it is asked.
const PAUSE: Duration = Duration::from_millis(20);

/// The thread has the caller's privileges, and ends with the catalog.
pub(super) fn start(catalog: &Arc<Catalog>) -> io::Result<()> {
    let (listener, changes) = sync_channel(1);
    catalog.listen(listener);
    let catalog = Arc::downgrade(catalog);
    let work = move || {
        let (mut fenced, mut patience) = (BTreeSet::new(), Duration::MAX);
        while changes.recv_timeout(patience) != Err(RecvTimeoutError::Disconnected) {
            let is_unsettled = Weak::upgrade(&catalog).is_some_and(|catalog| settle(&catalog, &mut fenced));
            patience = if is_unsettled { 5 * PAUSE } else { Duration::MAX };
            std::thread::sleep(if is_unsettled { PAUSE } else { Duration::ZERO });
        }
    };
    std::thread::Builder::new().name("iofair-fence".into()).spawn(work).map(drop)
}

/// Returns whether to look again soon.
fn settle(catalog: &Catalog, fenced: &mut BTreeSet<PathBuf>) -> bool {
    let (devices, is_unsettled) = catalog.with_exclusive(|it| it.devices());
    // Their volumes are no longer exclusive.
    let freed = fenced.iter().filter(|link| devices.iter().all(|(_, other, _)| other != *link));
    freed.for_each(|link| lift(link));
    fenced.clear();
    for (volume, link, is_needed) in devices {
        let outcome = is_needed.then(|| raise(&link));
        // First, so that no client is let in on the strength of a fence that is coming down.
        catalog.with_exclusive(|it| it.note_device(&volume, outcome));
        if is_needed { _ = fenced.insert(link) } else { lift(&link) }
    }
    is_unsettled
}

/// The kernel's name for the device, and whether it is read-only. `None` if there is none.
fn examine(link: &Path) -> Option<(String, bool)> {
    let name = fs::read_link(link).ok()?.file_name()?.to_str()?.to_owned();
    let flag = fs::read_to_string(format!("/sys/block/{name}/ro")).ok()?;
    Some((name, flag.trim() == "1"))
}

/// Fails with how the device is used.
fn raise(link: &Path) -> Result<(), String> {
    let Some((name, false)) = examine(link) else { return Ok(()) };
    if name
        .strip_prefix("ublkb")
        .and_then(|id| id.parse().ok())
        .is_some_and(|id| crate::opened_devices().contains(&id))
    {
        let node = Path::new("/dev").join(name);
        return Err(match find_opener(&node).map(Endpoint::process) {
            Some(Endpoint::Process { pid, name }) => format!("open in process {pid} ({name:?})"),
            _ => "open".to_owned(),
        });
    }
    // Nobody can mount it in between.
    let claimed = File::options().read(true).custom_flags(libc::O_EXCL).open(link);
    claimed.and_then(|device| set_read_only(&device, true)).map_err(|error| match error.kind() {
        io::ErrorKind::ResourceBusy => "mounted, or under another device".to_owned(),
        _ => format!("perhaps in use, and cannot be made read-only ({error})"),
    })
}

fn lift(link: &Path) {
    if let Some((_, true)) = examine(link)
        && let Err(error) = File::open(link).and_then(|device| set_read_only(&device, false))
    {
        log::error!("{link:?} stays read-only: {error}; run `blockdev --setrw` on it");
    }
}

fn set_read_only(device: &File, is_read_only: bool) -> io::Result<()> {
    let flag = libc::c_int::from(is_read_only);
    // SAFETY: the call reads one integer, which outlives it.
    match unsafe { libc::ioctl(device.as_raw_fd(), BLKROSET, &raw const flag) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
