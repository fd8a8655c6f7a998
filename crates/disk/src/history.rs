//! Remembers which files were served, so that an unmounted disk is never mistaken for a new volume.
//!
//! The record is a version line and then paths, each ended by a zero byte, least recently served first.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, thread};

use rustix::fs::{Access, FlockOperation, access, flock};
use rustix::process::geteuid;

const NAME: &str = "served-images";
const HEADER: &[u8] = b"iofair served images, version 1\n";
const MAX_PATHS: usize = 8192;
/// When the record is full, paths in these folders are forgotten first.
const TEMPORARY: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", "/run"];
/// Another daemon holds the record for one small write. One that was stopped meanwhile must not hang us.
const LOCK_TRIES: u32 = 500;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub struct History {
    /// All are read; the first that suits is written.
    folders: Vec<PathBuf>,
}

impl History {
    pub fn in_folders(folders: Vec<PathBuf>) -> Self {
        Self { folders }
    }

    /// In the folders that the manual lists.
    pub fn standard() -> Self {
        let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let user = geteuid();
        let folders = [
            variable("XDG_STATE_HOME").map(|state| state.join("iofair")),
            user.is_root().then(|| "/var/lib/iofair".into()),
            variable("STATE_DIRECTORY"),
            variable("HOME").map(|home| home.join(".local/state/iofair")),
            Some(format!("/var/tmp/iofair-{}", user.as_raw()).into()),
        ];
        Self::in_folders(folders.into_iter().flatten().collect())
    }

    /// The first of its folders that can be written, for other things that outlast the daemon. It is made if missing.
    pub fn writable_folder(&self) -> Option<&Path> {
        let is_writable = |folder: &&Path| make(folder).is_ok() && access(*folder, Access::WRITE_OK).is_ok();
        self.folders.iter().map(PathBuf::as_path).find(is_writable)
    }

    /// The names under which files were served. An error means that nobody can tell.
    pub(crate) fn paths(&self) -> io::Result<BTreeSet<PathBuf>> {
        let mut paths = BTreeSet::new();
        for folder in self.folders.iter().filter(|folder| is_ours(folder)) {
            paths.extend(read(folder)?);
        }
        Ok(paths)
    }

    pub(crate) fn add(&self, paths: &[PathBuf]) -> io::Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        // A record on a data disk would go missing along with the images.
        let parents: HashSet<_> = paths.iter().filter_map(|path| Some(path.parent()?.as_os_str())).collect();
        let mut removable: BTreeSet<_> =
            parents.into_iter().filter_map(|it| filesystem(Path::new(it))).collect();
        removable.retain(|&data| Some(data) != filesystem(Path::new("/")));
        let mut folders: Vec<_> = self.folders.iter().collect();
        folders.sort_by_key(|folder| filesystem(folder).is_some_and(|found| removable.contains(&found)));

        let mut failures = Vec::new();
        for folder in folders {
            match add_in(folder, paths) {
                Ok(()) => return Ok(()),
                Err(error) => failures.push(format!("{}: {error}", folder.display())),
            }
        }
        Err(io::Error::other(failures.join("; ")))
    }
}

/// The filesystem that holds a path, or would if it existed.
fn filesystem(path: &Path) -> Option<u64> {
    // Folders only: an overlay gives its files the numbers of their layers.
    let mut folders =
        path.ancestors().filter_map(|path| fs::metadata(path).ok()).filter(fs::Metadata::is_dir);
    folders.next().map(|folder| folder.dev())
}

/// Anyone can make a folder, or a link to one, under our name in `/var/tmp`.
fn is_ours(folder: &Path) -> bool {
    let trusted = [0, geteuid().as_raw()];
    let owners = [fs::symlink_metadata(folder), fs::metadata(folder)];
    owners.iter().all(|found| found.as_ref().is_ok_and(|found| trusted.contains(&found.uid())))
}

fn read(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let file = folder.join(NAME);
    let unreadable =
        |cause: &dyn ToString| io::Error::other(format!("{}: {}", file.display(), cause.to_string()));
    let bytes = match fs::read(&file) {
        Ok(bytes) => bytes,
        // What this user cannot reach, it never wrote.
        Err(e)
            if matches!(
                e.kind(),
                ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied
            ) =>
        {
            return Ok(Vec::new());
        }
        Err(error) => return Err(unreadable(&error)),
    };
    let body = bytes.strip_prefix(HEADER).ok_or_else(|| unreadable(&"damaged, or from a newer iofair"))?;
    let paths = body.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    Ok(paths.map(|path| OsStr::from_bytes(path).into()).collect())
}

fn make(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    if is_ours(folder) { Ok(()) } else { Err(io::Error::other("it belongs to another user")) }
}

fn add_in(folder: &Path, served: &[PathBuf]) -> io::Result<()> {
    make(folder)?;
    let folder_handle = File::open(folder)?;
    take_turn(&folder_handle)?;
    let before = read(folder)?;
    let after = merged(&before, served);
    if after == before {
        return Ok(());
    }
    let mut bytes = HEADER.to_vec();
    for path in &after {
        bytes.extend(path.as_os_str().as_bytes());
        bytes.push(0);
    }
    let draft = folder.join(NAME).with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(&bytes)?;
    file.sync_all()?;
    fs::rename(draft, folder.join(NAME))?;
    folder_handle.sync_all()
}

fn take_turn(folder: &File) -> io::Result<()> {
    for _ in 0..LOCK_TRIES {
        match flock(folder, FlockOperation::NonBlockingLockExclusive) {
            Err(rustix::io::Errno::WOULDBLOCK) => thread::sleep(LOCK_PAUSE),
            // Where folders cannot be locked, a rare lost update beats keeping no record.
            _ => return Ok(()),
        }
    }
    Err(io::Error::other("another process keeps it locked"))
}

/// Puts `served` last, and forgets what no longer fits. What is being served always fits.
fn merged(before: &[PathBuf], served: &[PathBuf]) -> Vec<PathBuf> {
    // As bytes, since comparing thousands of paths by their parts is slow.
    let mut names = HashSet::new();
    let served: Vec<_> = served.iter().filter(|path| names.insert(path.as_os_str())).collect();
    let mut paths: Vec<_> = before.iter().filter(|path| !names.contains(path.as_os_str())).cloned().collect();
    let mut excess = (paths.len() + served.len()).saturating_sub(MAX_PATHS);
    let temporary = env::temp_dir();
    paths.retain(|path| {
        let forget =
            excess > 0 && TEMPORARY.iter().map(Path::new).chain([&*temporary]).any(|t| path.starts_with(t));
        excess -= usize::from(forget);
        !forget
    });
    paths.into_iter().skip(excess).chain(served.into_iter().cloned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(folder: &str, count: usize) -> impl Iterator<Item = PathBuf> {
        (0..count).map(move |n| format!("{folder}/{n}").into())
    }

    #[test]
    fn temporary_images_never_push_out_real_ones() {
        let before: Vec<_> = numbered("/srv", 10).chain(numbered("/tmp", MAX_PATHS - 10)).collect();
        let after = merged(&before, &numbered("/tmp/more", 100).collect::<Vec<_>>());
        assert_eq!(after.len(), MAX_PATHS);
        assert_eq!(after[..10], before[..10]);
        assert_eq!(after[10], Path::new("/tmp/100"));
    }

    #[test]
    fn the_least_recently_served_goes_first() {
        let before: Vec<_> = numbered("/srv", MAX_PATHS).collect();
        let after = merged(&before, &["/srv/0".into(), "/srv/new".into()]);
        assert_eq!(after.len(), MAX_PATHS);
        assert!(after.contains(&"/srv/0".into()) && !after.contains(&"/srv/1".into()));
    }
}
