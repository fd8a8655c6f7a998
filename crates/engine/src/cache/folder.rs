//! The folder of cache files: makes new ones, and writes out those that a dead daemon has left.
//!
//! A file is named `DEVICE-INODE-DAEMON-NUMBER.cache`, and is locked for as long as its daemon uses it.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use iofair_disk::Medium;
use rustix::fs::{FlockOperation, MemfdFlags, flock, memfd_create};
use rustix::process::geteuid;

use super::format::{Entry, Label};
use super::identity::{Identity, boot};
use super::leftover::Leftover;
use super::store::Store;
use crate::memory::PAGE;
use crate::{Error, Volume};

const EXTENSION: &str = "cache";
/// The owner gives a file this extension to have it written out although its image has changed.
const FORCED_EXTENSION: &str = "force";
/// A daemon that was just killed may let go of its images before its cache files.
const TEARDOWN: Duration = Duration::from_secs(5);
const TMPFS_MAGIC: u64 = 0x0102_1994;

pub(crate) struct Folder {
    /// New files go in the first. An earlier daemon may have used another.
    paths: Vec<PathBuf>,
    daemon: String,
    files_made: u64,
}

impl Folder {
    pub(crate) fn new(paths: Vec<PathBuf>) -> Self {
        Self { paths, daemon: format!("-{:016x}-", RandomState::new().hash_one(())), files_made: 0 }
    }

    pub(crate) fn create(&mut self, volume: &Volume) -> Result<Store, Error> {
        let folder = self.paths.first().cloned().unwrap_or_default();
        let made = if volume.image.read_only {
            // It only reads ahead, so it has nothing to leave behind.
            memfd_create("iofair", MemfdFlags::CLOEXEC)
                .map_err(Into::into)
                .and_then(|file| Store::new(file.into(), None))
        } else {
            self.create_file(&folder, volume)
        };
        made.map_err(|cause| Error::Cache {
            volume: volume.name.clone(),
            problem: format!(
                "cannot make its cache file in {folder:?}: {cause}; mend that, or set cache = \"direct\""
            ),
        })
    }

    /// Writes out what was left for these volumes' images, which the caller has locked and does not serve.
    ///
    /// An image that the caller has `kept_locked` since then cannot have been changed by anyone else.
    pub(crate) fn recover(&self, volumes: &[Volume], kept_locked: bool) -> Result<(), Error> {
        if volumes.is_empty() {
            return Ok(());
        }
        let images = volumes.iter().map(|volume| Ok((volume, Identity::of(&volume.image.file)?)));
        let mut images = images.collect::<io::Result<Vec<_>>>().map_err(Error::system("examine an image"))?;
        images.sort_by_key(|(volume, _)| volume.image.read_only);
        let mut found = Vec::new();
        for path in self.files() {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let named = images.iter().find(|(_, identity)| name.starts_with(&identity.prefix()));
            let refuse = |volume: &Volume, problem: &str| Error::Cache {
                volume: volume.name.clone(),
                problem: format!("{path:?} holds answered writes that its image lacks, but {problem}"),
            };
            let opened = match open_locked(&path, named.is_some() && !name.contains(&self.daemon)) {
                Ok(Some(file)) => Leftover::read(file),
                Ok(None) => continue,
                Err(error) => Err(error.to_string()),
            };
            let leftover = match (opened, named) {
                (Ok(leftover), _) => leftover,
                (Err(why), Some((volume, _))) => {
                    let advice = "start the iofair that wrote it, or delete it to lose those writes";
                    return Err(refuse(volume, &format!("cannot be read: {why}; {advice}")));
                }
                (Err(why), None) => {
                    log::warn!("leaving the cache file {path:?} alone: {why}");
                    continue;
                }
            };
            let Label { boot: its_boot, volume: its_volume, image: its_image, .. } = &leftover.label;
            if leftover.is_empty() || *its_boot != boot() {
                if !leftover.is_empty() {
                    log::warn!(
                        "volume {its_volume:?}: writes that were not flushed before the machine stopped are lost"
                    );
                }
                let _ = fs::remove_file(&path);
                continue;
            }
            let same = images.iter().find(|(_, identity)| identity.is_same(its_image));
            let Some((volume, identity)) =
                same.or(images.iter().find(|(_, other)| other.path == its_image.path))
            else {
                if !kept_locked {
                    log::warn!(
                        "{path:?} holds answered writes to volume {its_volume:?}, which is not served; serve {:?} \
                         to have them written out, or delete the cache file to lose them",
                        its_image.path
                    );
                }
                continue;
            };
            let forced = path.with_extension(FORCED_EXTENSION);
            if !kept_locked
                && path != forced
                && (same.is_none() || identity.odometer(&volume.image.file) > leftover.odometer)
            {
                let how = match (same, volume.image.medium) {
                    (None, _) => "was replaced",
                    (_, Medium::File) => "has changed (in its data, size, name, owner or mode)",
                    (_, Medium::Device { .. }) => "has changed",
                };
                return Err(refuse(
                    volume,
                    &format!(
                        "the image {:?} {how} since iofair stopped. To keep the image as it is, delete the cache file; \
                     to write over it all the same, rename the cache file to {forced:?}",
                        identity.path
                    ),
                ));
            }
            if volume.image.read_only {
                return Err(refuse(volume, "it is read-only now; serve it once with read-only = false"));
            }
            found.push((path, leftover, volume, identity));
        }
        // One image may have several. Writing out any of them changes it, so all are told first.
        let vouch = |found: &[(_, Leftover, &&Volume, &Identity)], sure: bool| {
            for (_, leftover, volume, identity) in found {
                leftover.explain(if sure { identity.odometer(&volume.image.file) } else { u64::MAX });
            }
        };
        vouch(&found, false);
        while let Some((path, leftover, volume, _)) = found.last() {
            match leftover
                .write_out(&volume.image.file)
                .and_then(|bytes| fs::remove_file(path).map(|()| bytes))
            {
                Ok(bytes) => {
                    log::info!("volume {:?}: wrote out {bytes} bytes from its cache", leftover.label.volume)
                }
                Err(cause) => {
                    vouch(&found, true);
                    let problem = format!(
                        "cannot write out its cache: {cause}. The answered writes stay in {path:?}; mend the disk \
                         and serve the volume again before the machine restarts"
                    );
                    return Err(Error::Cache { volume: leftover.label.volume.clone(), problem });
                }
            }
            found.pop();
        }
        Ok(())
    }

    fn files(&self) -> Vec<PathBuf> {
        let entries = self.paths.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
        let is_ours =
            |path: &PathBuf| path.extension().is_some_and(|end| end == EXTENSION || end == FORCED_EXTENSION);
        entries.map(|entry| entry.path()).filter(is_ours).collect()
    }

    fn create_file(&mut self, folder: &Path, volume: &Volume) -> io::Result<Store> {
        if volume.image.size / PAGE as u64 >= Entry::PAGES {
            return Err(io::Error::other("the volume has 2 PiB or more"));
        }
        let image = Identity::of(&volume.image.file)?;
        let path =
            folder.join(format!("{}{}{}.{EXTENSION}", image.prefix(), &self.daemon[1..], self.files_made));
        let label = Label { boot: boot(), volume: volume.name.clone(), image, offset: volume.image.offset };
        let header = label.header(0).ok_or(io::Error::other("its name or path is too long"))?;
        // It gets its name only when it is whole and locked.
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        flock(draft.as_file(), FlockOperation::NonBlockingLockExclusive)?;
        draft.as_file().write_all_at(&header, 0)?;
        if self.files_made == 0 && rustix::fs::fstatfs(draft.as_file())?.f_type as u64 != TMPFS_MAGIC {
            log::warn!(
                "the runtime folder {folder:?} is not in memory, so the kernel may copy the write-back cache to a \
                 disk at nobody's expense; mount a tmpfs there, or set XDG_RUNTIME_DIR to one"
            );
        }
        self.files_made += 1;
        Store::new(draft.persist(&path)?, Some(path))
    }
}

/// `None` if a live daemon has the file, or it has gone. If it `must_be_dead`, that is waited for.
fn open_locked(path: &Path, must_be_dead: bool) -> io::Result<Option<File>> {
    let file = match File::options().read(true).write(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    // Anyone else's file could put their data in our images.
    let status = file.metadata()?;
    if !status.is_file() || status.uid() != geteuid().as_raw() || status.mode() & 0o022 != 0 {
        return Err(io::Error::other("it is not this user's own, private file"));
    }
    let deadline = Instant::now() + TEARDOWN;
    while flock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
        if !must_be_dead {
            return Ok(None);
        }
        if Instant::now() >= deadline {
            return Err(io::Error::other("another process has it locked"));
        }
        sleep(Duration::from_millis(5));
    }
    Ok(Some(file))
}
