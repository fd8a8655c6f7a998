//! The cache files that are left when every volume has had its own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::process::geteuid;

use super::folder::files_in;
use super::leftover::Leftover;
use super::sweep::{CacheFile, Sweep};

/// Removes those that hold nothing, and names the others in the log. Those of `images` are left to their volumes.
pub fn report_unserved_caches(folders: Vec<PathBuf>, images: &BTreeSet<&Path>) {
    let mut sweep = Sweep::default();
    for path in files_in(folders) {
        let is_free = |it: &CacheFile| !images.contains(Path::new(&it.label.image.path)) && it.try_lock();
        let opened = CacheFile::open(&path, geteuid().as_raw(), OFlags::RDWR);
        match opened.and_then(|file| file.filter(is_free).map_or(Ok(None), |file| sweep.take(&path, file))) {
            Ok(None) => {}
            Ok(Some(Leftover { label, .. })) => log::warn!(
                "{path:?} holds answered writes to volume {:?}, which is not served; serve {:?} to have them written \
                 out, or delete the cache file to lose them",
                label.volume,
                label.image.path
            ),
            Err(why) => log::warn!("leaving the cache file {path:?} alone: {why}"),
        }
    }
}
