//! The folder of cache files.
//!
//! A file is named `DEVICE-INODE-DAEMON-NUMBER.cache`, and is locked for as long as its daemon uses it.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, MemfdFlags, flock, memfd_create};
use serde::{Deserialize, Serialize};

use super::Cache;
use super::end_mark::EndMark;
use super::format::{END_MARK_AT, Entry, Label};
use super::identity::{ImageIdentity, boot};
use super::store::Store;
use crate::memory::PAGE;
use crate::{Error, Volume};

const EXTENSION: &str = "cache";
/// The owner gives a file this extension to have it written out although its image has changed.
pub(super) const FORCED_EXTENSION: &str = "force";
const TMPFS_MAGIC: u64 = 0x0102_1994;

/// The folders in which a user's daemons may have left cache files.
pub type CacheSearch = fn(u32) -> Vec<PathBuf>;

pub(crate) struct Folder {
    path: PathBuf,
    search: CacheSearch,
    pub names: Names,
}

/// How this process, and those that it took over from, have named their files.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Names {
    daemon: String,
    files_made: u64,
}

impl Folder {
    pub(crate) fn new(path: PathBuf, search: CacheSearch) -> Self {
        let daemon = format!("-{:016x}-", RandomState::new().hash_one(()));
        Self { path, search, names: Names { daemon, files_made: 0 } }
    }

    pub(crate) fn create(&mut self, volume: &Volume) -> Result<Cache, Error> {
        let folder = self.path.clone();
        let made = if volume.image.read_only {
            // It only reads ahead, so it has nothing to leave behind.
            memfd_create("iofair", MemfdFlags::CLOEXEC)
                .map_err(Into::into)
                .and_then(|file| Store::new(file.into(), None))
        } else {
            self.create_file(&folder, volume)
        };
        made.map(Cache::new).map_err(|cause| Error::Cache {
            volume: volume.name.clone(),
            problem: format!(
                "cannot make its cache file in {folder:?}: {cause}; mend that, or set cache = \"direct\""
            ),
        })
    }

    pub(super) fn has_made(&self, path: &Path) -> bool {
        path.file_name().is_some_and(|name| name.to_string_lossy().contains(&self.names.daemon))
    }

    pub(super) fn files_of(&self, user: u32) -> Vec<PathBuf> {
        files_in((self.search)(user))
    }

    fn create_file(&mut self, folder: &Path, volume: &Volume) -> io::Result<Store> {
        if volume.image.size / PAGE as u64 >= Entry::PAGES {
            return Err(io::Error::other("the volume has 2 PiB or more"));
        }
        let image = ImageIdentity::of(&volume.image.file)?;
        let path = folder.join(format!(
            "{}{}{}.{EXTENSION}",
            image.prefix(),
            &self.names.daemon[1..],
            self.names.files_made
        ));
        let (offset, is_qcow2) = (volume.image.offset, volume.image.qcow2.is_some());
        let label = Label { boot: boot(), volume: volume.name.clone(), image, offset, is_qcow2 };
        let header = label.header(0).ok_or(io::Error::other("its name or path is too long"))?;
        // It gets its name only when it is whole and locked.
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        flock(draft.as_file(), FlockOperation::NonBlockingLockExclusive)?;
        draft.as_file().write_all_at(&header, 0)?;
        // Touching a hole in a full filesystem would end the process.
        draft.as_file().write_all_at(&EndMark::NONE.to_ne_bytes(), END_MARK_AT as u64)?;
        if self.names.files_made == 0 && rustix::fs::fstatfs(draft.as_file())?.f_type as u64 != TMPFS_MAGIC {
            log::warn!(
                "the runtime folder {folder:?} is not in memory, so the kernel may copy the write-back cache to a \
                 disk at nobody's expense; mount a tmpfs there, or set XDG_RUNTIME_DIR to one"
            );
        }
        self.names.files_made += 1;
        Store::new(draft.persist(&path)?, Some(path))
    }
}

pub(super) fn files_in(folders: Vec<PathBuf>) -> Vec<PathBuf> {
    let entries = folders.into_iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
    let is_ours =
        |path: &PathBuf| path.extension().is_some_and(|end| end == EXTENSION || end == FORCED_EXTENSION);
    entries.map(|entry| entry.path()).filter(is_ours).collect()
}
