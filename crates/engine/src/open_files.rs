//! The files that this machine's processes have open, as far as `/proc` shows them to us.

use std::fs;
use std::path::{Path, PathBuf};

/// Each descriptor's process, and its link in `/proc`. High process numbers come first, as a client is most often new.
pub(crate) fn all() -> impl Iterator<Item = (i32, PathBuf)> {
    let mut pids: Vec<i32> =
        entries("/proc").filter_map(|it| it.file_name()?.to_str()?.parse().ok()).collect();
    pids.sort_unstable();
    pids.into_iter().rev().flat_map(|pid| entries(format!("/proc/{pid}/fd")).map(move |link| (pid, link)))
}

/// A process that has a descriptor whose link reads as `target`. Reading those links touches no filesystem.
pub(crate) fn find_opener(target: &Path) -> Option<i32> {
    all().find(|(_, link)| fs::read_link(link).is_ok_and(|found| found == target)).map(|(pid, _)| pid)
}

/// None, if the folder cannot be read.
pub(crate) fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
