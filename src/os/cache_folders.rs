//! Where write-back caches are, whatever the environment of the daemon that made them.
//!
//! The runtime folder depends on that environment. So a daemon leaves a link to it in a place that does not.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::process::geteuid;

use crate::os::runtime;

/// Like the caches, it ends with the boot, and every user can write in it.
const SHARED_MEMORY: &str = "/dev/shm";

fn links_of(user: u32) -> PathBuf {
    Path::new(SHARED_MEMORY).join(format!("iofair-{user}.caches"))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Makes the folder for new caches, and the link to it.
pub fn prepare() -> anyhow::Result<()> {
    let folder = runtime::folder();
    runtime::make(&folder, "set XDG_RUNTIME_DIR to a folder for the write-back cache")?;
    if let Err(error) = link_to(&folder) {
        log::warn!(
            "after a kill, only a start with the runtime folder {folder:?} is sure to find the cache: {error:#}"
        );
    }
    Ok(())
}

fn link_to(folder: &Path) -> anyhow::Result<()> {
    let links = links_of(geteuid().as_raw());
    runtime::make(&links, "mount a tmpfs at /dev/shm")?;
    for link in entries(&links).filter(|link| !link.try_exists().unwrap_or(true)) {
        let _ = fs::remove_file(link);
    }
    let mut name = DefaultHasher::new();
    folder.hash(&mut name);
    match std::os::unix::fs::symlink(folder, links.join(format!("{:016x}", name.finish()))) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made.with_context(|| format!("cannot make a link in {links:?}")),
    }
}

/// Where a daemon of this user may have left caches.
pub fn of_user(user: u32) -> Vec<PathBuf> {
    let usual = [format!("/run/user/{user}/iofair"), format!("/tmp/iofair-{user}")].map(PathBuf::from);
    let mut folders: Vec<_> =
        usual.into_iter().chain((user == 0).then(|| runtime::SYSTEM_FOLDER.into())).collect();
    folders.extend(entries(&links_of(user)));
    folders.extend(runtime::candidates().into_iter().filter(|_| user == geteuid().as_raw()));
    let mut folders: Vec<_> = folders.into_iter().filter_map(|folder| folder.canonicalize().ok()).collect();
    folders.sort();
    folders.dedup();
    folders
}
