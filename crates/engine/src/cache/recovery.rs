//! Writes out cache files that no volume is using any more.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use iofair_disk::{Image, Medium};
use rustix::fs::OFlags;
use rustix::process::geteuid;

use super::end_mark::EndMark;
use super::folder::{FORCED_EXTENSION, Folder};
use super::format::Label;
use super::identity::{FileNumbers, ImageIdentity, boot};
use super::leftover::Leftover;
use super::sweep::{CacheFile, Sweep};
use super::tracker::Edit;
use crate::{Error, Volume};

/// A daemon that was just killed may let go of its images before its cache files.
const TEARDOWN: Duration = Duration::from_secs(5);

/// A thread that changes images behind the disks' threads, whose caches must know that the changes are ours.
pub(crate) trait EditNotifier {
    fn begin(&self, file: FileNumbers, edit: Edit);

    fn end(&self, file: FileNumbers, edit: Edit);

    /// The thread is busy or waiting, but not for the disk, so it must not count as hung.
    fn note_progress(&self);
}

/// An image that lacks answered writes, and so must not be served.
pub(crate) struct Stuck {
    pub image: Image,
    pub error: Error,
}

/// An image, and what is to be written to it.
struct Recovery<'a> {
    volume: &'a Volume,
    identity: ImageIdentity,
    leftovers: Vec<(PathBuf, Leftover)>,
    refusal: Option<String>,
}

impl Folder {
    /// For volumes whose images are locked and not served yet: writes out what any daemon has left for them.
    /// The caches of the `served` ones are in use.
    pub(crate) fn recover(
        &self,
        arriving: &[Volume],
        served: &BTreeMap<String, Volume>,
        notifier: &dyn EditNotifier,
    ) -> Vec<Stuck> {
        self.write_out(arriving, notifier, |path, recoveries, sweep| {
            let unreadable = |why| {
                format!("cannot be read: {why}; start the iofair that wrote it, or delete it to lose them")
            };
            let file = match CacheFile::open(path, geteuid().as_raw(), OFlags::RDWR) {
                Ok(Some(file)) => file,
                Ok(None) => return,
                Err(why) => {
                    let name = path.file_name().unwrap_or_default().to_string_lossy();
                    let named =
                        recoveries.iter_mut().find(|recovery| name.starts_with(&recovery.identity.prefix()));
                    return named.map_or((), |recovery| recovery.refuse(path, &unreadable(why)));
                }
            };
            let (label, image) = (&file.label, &file.label.image);
            let same = recoveries.iter().position(|recovery| recovery.identity.is_same(image));
            let index =
                same.or_else(|| recoveries.iter().position(|recovery| recovery.identity.path == image.path));
            let is_its_own =
                |volume: &Volume| ImageIdentity::of(&volume.image.file).is_ok_and(|it| it.is_same(image));
            let is_in_use = || self.has_made(path) && served.get(&label.volume).is_some_and(is_its_own);
            let Some(recovery) = index.filter(|_| !is_in_use()).map(|index| &mut recoveries[index]) else {
                return;
            };
            match await_lock(&file, notifier).map(|()| sweep.take(path, file)) {
                // A live daemon has it, for another image that has had this path.
                Err(_) if same.is_none() => {}
                Ok(Ok(leftover)) => leftover.into_iter().for_each(|it| recovery.admit(path, it)),
                Ok(Err(why)) | Err(why) => recovery.refuse(path, &unreadable(why)),
            }
        })
    }

    /// For volumes that were served until now: writes out what their own caches still held.
    pub(crate) fn finish(&self, retired: &[Volume], notifier: &dyn EditNotifier) -> Vec<Stuck> {
        self.write_out(retired, notifier, |path, recoveries, sweep| {
            let opened = self.has_made(path).then(|| CacheFile::open(path, geteuid().as_raw(), OFlags::RDWR));
            let Some(Ok(Some(file))) = opened else { return };
            let Label { volume, image, .. } = &file.label;
            let is_retired =
                recoveries.iter().any(|it| it.volume.name == *volume && it.identity.is_same(image));
            let Some(recovery) = recoveries.iter_mut().find(|it| is_retired && it.identity.is_same(image))
            else {
                return;
            };
            match await_lock(&file, notifier).and_then(|()| sweep.take(path, file)) {
                Ok(leftover) => recovery.leftovers.extend(leftover.map(|it| (path.into(), it))),
                Err(why) => recovery.refuse(path, &format!("cannot be read: {why}; serve the volume again")),
            }
        })
    }

    /// `examine` gives each file to the first target that has its image. One image's trouble stops no other.
    fn write_out(
        &self,
        volumes: &[Volume],
        notifier: &dyn EditNotifier,
        examine: impl Fn(&Path, &mut [Recovery], &mut Sweep),
    ) -> Vec<Stuck> {
        let (mut recoveries, mut stuck) = (Vec::new(), Vec::new());
        let mut give_up = |volume: &Volume, problem| {
            stuck.push(Stuck {
                image: volume.image.clone(),
                error: Error::Cache { volume: volume.name.clone(), problem },
            });
        };
        for volume in volumes {
            match ImageIdentity::of(&volume.image.file) {
                Ok(identity) => {
                    recoveries.push(Recovery { volume, identity, leftovers: Vec::new(), refusal: None })
                }
                Err(cause) => give_up(volume, format!("cannot examine its image: {cause}; check the disk")),
            }
        }
        recoveries.sort_by_key(|recovery| recovery.volume.image.read_only);
        let own_user = geteuid().as_raw();
        if !recoveries.is_empty() {
            let mut sweep = Sweep::default();
            for path in self.files_of(own_user) {
                examine(&path, &mut recoveries, &mut sweep);
                notifier.note_progress();
            }
        }
        let mut others = BTreeMap::new();
        for recovery in &mut recoveries {
            let owner = recovery.volume.image.file.metadata().map_or(own_user, |status| status.uid());
            if owner != own_user {
                recovery.look_for_owners(owner, others.entry(owner).or_insert_with(|| self.writes_of(owner)));
            }
        }
        for mut recovery in recoveries {
            if let Some(problem) = recovery.refusal.take().or_else(|| recovery.write_out(notifier).err()) {
                give_up(recovery.volume, problem);
            }
        }
        stuck
    }

    /// Another user's cache files that hold writes, and their images.
    fn writes_of(&self, user: u32) -> Vec<(PathBuf, ImageIdentity)> {
        let read = |path: PathBuf| {
            let leftover = Leftover::read(CacheFile::open(&path, user, OFlags::RDONLY).ok()??.file).ok()?;
            (!leftover.is_empty() && leftover.label.boot == boot()).then_some((path, leftover.label.image))
        };
        self.files_of(user).into_iter().filter_map(read).collect()
    }
}

impl Recovery<'_> {
    /// Takes a leftover, if nobody has changed the image since.
    fn admit(&mut self, path: &Path, leftover: Leftover) {
        let forced = path.with_extension(FORCED_EXTENSION);
        let change = match self.volume.image.medium {
            _ if !self.identity.is_same(&leftover.label.image) => Some("was replaced"),
            _ if self.identity.change_counter(&self.volume.image.file) <= leftover.change_counter => None,
            Medium::File => Some("has changed (in its data, size, name, owner or mode)"),
            Medium::Device { .. } => Some("has changed"),
        };
        if let Some(change) = change.filter(|_| path != forced) {
            let problem = format!(
                "the image {:?} {change} since they were answered. To keep the image as it is, delete the cache file; \
                 to write over it all the same, rename the cache file to {forced:?}",
                self.identity.path
            );
            self.refuse(path, &problem);
        } else if self.volume.image.read_only {
            self.refuse(path, "it is read-only now; serve it once with read-only = false");
        } else if leftover.label.is_qcow2 && self.volume.image.qcow2.is_none() {
            self.refuse(path, "it was served as qcow2 then; serve it once with format = \"qcow2\"");
        } else {
            self.leftovers.push((path.into(), leftover));
        }
    }

    /// Refuses an image whose owner has a cache file for it, as after a run without `sudo`.
    fn look_for_owners(&mut self, owner: u32, files: &[(PathBuf, ImageIdentity)]) {
        if let Some((path, _)) = files.iter().find(|(_, image)| image.is_same(&self.identity)) {
            self.refuse(path, &format!("it belongs to user {owner}; serve the image once as that user"));
        }
    }

    fn refuse(&mut self, path: &Path, problem: &str) {
        self.refusal
            .get_or_insert(format!("{path:?} holds answered writes that its image lacks, but {problem}"));
    }

    fn write_out(&self, notifier: &dyn EditNotifier) -> Result<(), String> {
        let (identity, image, mut result) = (&self.identity, &self.volume.image, Ok(()));
        // Writing out any of them changes the image, which must not stop the next start after a kill.
        let explain = |reading, mark| self.leftovers.iter().for_each(|(_, it)| it.explain(reading, mark));
        let end_mark = (!self.leftovers.is_empty() && !identity.is_device()).then(EndMark::new).flatten();
        let end_mark = end_mark.as_ref().map_or(EndMark::NONE, EndMark::word);
        for (path, leftover) in &self.leftovers {
            let written = leftover.write_out(image, &|edit, write| {
                explain(edit.highest_reading(identity, &image.file), end_mark);
                notifier.begin(identity.numbers(), edit);
                let written = write();
                notifier.end(identity.numbers(), edit);
                explain(identity.change_counter(&image.file), EndMark::NONE);
                written
            });
            match written.and_then(|bytes| fs::remove_file(path).map(|()| bytes)) {
                Ok(bytes) => {
                    log::info!("volume {:?}: wrote out {bytes} bytes from its cache", leftover.label.volume)
                }
                Err(cause) => {
                    result = Err(format!(
                        "cannot write out its cache: {cause}. The answered writes stay in {path:?}; mend the disk \
                         and serve the volume again before the machine restarts"
                    ));
                }
            }
        }
        result
    }
}

fn await_lock(file: &CacheFile, notifier: &dyn EditNotifier) -> Result<(), String> {
    let deadline = Instant::now() + TEARDOWN;
    while !file.try_lock() {
        if Instant::now() >= deadline {
            return Err("another process has it locked".to_owned());
        }
        notifier.note_progress();
        sleep(Duration::from_millis(5));
    }
    Ok(())
}
