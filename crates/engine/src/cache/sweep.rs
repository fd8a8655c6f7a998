//! Takes a cache file from the process that has left it.
//!
//! Its label is read first, with no lock. So a worker never holds the lock on another's file.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{FlockOperation, Mode, OFlags, flock};

use super::end_mark::EndMark;
use super::format::Label;
use super::identity::boot;
use super::leftover::{Leftover, read_header};

/// A cache file that a daemon may be using.
pub(super) struct CacheFile {
    pub file: File,
    pub label: Label,
}

impl CacheFile {
    /// `None` if it has gone.
    pub(super) fn open(path: &Path, owner: u32, access: OFlags) -> Result<Option<Self>, String> {
        let flags = access | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = match rustix::fs::open(path, flags, Mode::empty()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => File::from(opened.map_err(|error| error.to_string())?),
        };
        // Anyone else's file could put their data in our images.
        if !file.metadata().is_ok_and(|it| it.is_file() && it.uid() == owner && it.mode() & 0o022 == 0) {
            return Err("it is not this user's own, private file".to_owned());
        }
        let (label, _) = Label::from_header(&read_header(&file)?)?;
        Ok(Some(Self { file, label }))
    }

    pub(super) fn try_lock(&self) -> bool {
        flock(&self.file, FlockOperation::NonBlockingLockExclusive).is_ok()
    }
}

/// One pass over the cache files. Several can name one [`EndMark`], so the marks are removed when it is dropped.
#[derive(Default)]
pub(super) struct Sweep {
    marks: BTreeSet<u64>,
}

impl Sweep {
    /// Reads a file that is locked. `None` if it has gone, or is removed now as it holds nothing.
    pub(super) fn take(
        &mut self,
        path: &Path,
        CacheFile { file, .. }: CacheFile,
    ) -> Result<Option<Leftover>, String> {
        if file.metadata().is_ok_and(|it| it.nlink() == 0) {
            return Ok(None);
        }
        let leftover = Leftover::read(file)?;
        if leftover.label.boot == boot() {
            leftover.explain(leftover.change_counter, EndMark::NONE);
            self.marks.insert(leftover.end_mark);
            if !leftover.is_empty() {
                return Ok(Some(leftover));
            }
        } else if !leftover.is_empty() {
            let name = &leftover.label.volume;
            log::warn!("volume {name:?}: writes that were not flushed before the machine stopped are lost");
        }
        let _ = fs::remove_file(path);
        Ok(None)
    }
}

impl Drop for Sweep {
    fn drop(&mut self) {
        self.marks.iter().copied().for_each(EndMark::remove);
    }
}
