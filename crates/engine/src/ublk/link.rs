//! The names of a device: the kernel's, which change, and the link in `/dev/iofair`, which does not.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

pub(super) const FOLDER: &str = "/dev/iofair";

pub(super) fn block_device(id: u32) -> PathBuf {
    format!("/dev/ublkb{id}").into()
}

pub(super) fn server_device(id: u32) -> PathBuf {
    format!("/dev/ublkc{id}").into()
}

pub(super) fn path(volume: &str) -> PathBuf {
    Path::new(FOLDER).join(volume)
}

/// The device that a link names.
pub(super) fn target(link: &Path) -> Option<u32> {
    fs::read_link(link).ok()?.to_str()?.strip_prefix("../ublkb")?.parse().ok()
}

pub(super) fn create(volume: &str, id: u32) -> io::Result<()> {
    let link = path(volume);
    if target(&link) == Some(id) {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o755).create(FOLDER)?;
    // If it is there and cannot be removed, making the new one says so.
    let _ = fs::remove_file(&link);
    symlink(format!("../ublkb{id}"), link)?;
    // Has udev look again, for its rule to find the link. The device works without that.
    let _ = fs::write(format!("/sys/block/ublkb{id}/uevent"), "change");
    Ok(())
}

/// Removes the links to a device, before its number can go to another.
pub(super) fn remove_all(id: u32) {
    for link in fs::read_dir(FOLDER).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if target(&link) == Some(id)
            && let Err(error) = fs::remove_file(&link)
        {
            log::warn!("cannot remove {link:?}: {error}");
        }
    }
    // It fails while there are others.
    let _ = fs::remove_dir(FOLDER);
}
