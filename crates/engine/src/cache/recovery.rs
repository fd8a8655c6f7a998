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

use super::claim::{Claims, Labelled};
use super::end_mark::EndMark;
use super::folder::{FORCED_EXTENSION, Folder};
use super::format::Label;
use super::identity::{FileNumbers, Identity, boot};
use super::leftover::Leftover;
use super::tracker::Edit;
use crate::{Error, Volume};

/// A daemon that was just killed may let go of its images before its cache files.
const TEARDOWN: Duration = Duration::from_secs(5);

/// A thread that changes images behind the disks' threads, whose caches must know that the changes are ours.
pub(crate) trait Editor {
    fn begin(&self, file: FileNumbers, edit: Edit);

    fn end(&self, file: FileNumbers, edit: Edit);

    /// It is waiting, but not for the disk.
    fn note_progress(&self);
}

/// An image that lacks answered writes, and so must not be served.
pub(crate) struct Stuck {
    pub image: Image,
    pub error: Error,
}

/// An image, and what is to be written to it.
struct Target<'a> {
    volume: &'a Volume,
    identity: Identity,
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
        editor: &dyn Editor,
    ) -> Vec<Stuck> {
        self.write_out(arriving, editor, |path, targets, claims| {
            let unreadable = |why| {
                format!("cannot be read: {why}; start the iofair that wrote it, or delete it to lose them")
            };
            let file = match Labelled::open(path, geteuid().as_raw(), OFlags::RDWR) {
                Ok(Some(file)) => file,
                Ok(None) => return,
                Err(why) => {
                    let name = path.file_name().unwrap_or_default().to_string_lossy();
                    let named = targets.iter_mut().find(|target| name.starts_with(&target.identity.prefix()));
                    return named.map_or((), |target| target.refuse(path, &unreadable(why)));
                }
            };
            let (label, image) = (&file.label, &file.label.image);
            let same = targets.iter().position(|target| target.identity.is_same(image));
            let index = same.or_else(|| targets.iter().position(|target| target.identity.path == image.path));
            let is_its_own =
                |volume: &Volume| Identity::of(&volume.image.file).is_ok_and(|it| it.is_same(image));
            let is_in_use = || self.has_made(path) && served.get(&label.volume).is_some_and(is_its_own);
            let Some(target) = index.filter(|_| !is_in_use()).map(|index| &mut targets[index]) else {
                return;
            };
            match await_lock(&file, editor).map(|()| claims.take(path, file)) {
                // A live daemon has it, for another image that has had this path.
                Err(_) if same.is_none() => {}
                Ok(Ok(leftover)) => leftover.into_iter().for_each(|it| target.admit(path, it)),
                Ok(Err(why)) | Err(why) => target.refuse(path, &unreadable(why)),
            }
        })
    }

    /// For volumes that were served until now: writes out what their own caches still held.
    pub(crate) fn finish(&self, retired: &[Volume], editor: &dyn Editor) -> Vec<Stuck> {
        self.write_out(retired, editor, |path, targets, claims| {
            let opened = self.has_made(path).then(|| Labelled::open(path, geteuid().as_raw(), OFlags::RDWR));
            let Some(Ok(Some(file))) = opened else { return };
            let Label { volume, image, .. } = &file.label;
            let is_retired = targets.iter().any(|it| it.volume.name == *volume && it.identity.is_same(image));
            let Some(target) = targets.iter_mut().find(|it| is_retired && it.identity.is_same(image)) else {
                return;
            };
            match await_lock(&file, editor).and_then(|()| claims.take(path, file)) {
                Ok(leftover) => target.leftovers.extend(leftover.map(|it| (path.into(), it))),
                Err(why) => target.refuse(path, &format!("cannot be read: {why}; serve the volume again")),
            }
        })
    }

    /// `examine` gives each file to the first target that has its image. One image's trouble stops no other.
    fn write_out(
        &self,
        volumes: &[Volume],
        editor: &dyn Editor,
        examine: impl Fn(&Path, &mut [Target], &mut Claims),
    ) -> Vec<Stuck> {
        let (mut targets, mut stuck) = (Vec::new(), Vec::new());
        let mut give_up = |volume: &Volume, problem| {
            stuck.push(Stuck {
                image: volume.image.clone(),
                error: Error::Cache { volume: volume.name.clone(), problem },
            });
        };
        for volume in volumes {
            match Identity::of(&volume.image.file) {
                Ok(identity) => {
                    targets.push(Target { volume, identity, leftovers: Vec::new(), refusal: None })
                }
                Err(cause) => give_up(volume, format!("cannot examine its image: {cause}; check the disk")),
            }
        }
        targets.sort_by_key(|target| target.volume.image.read_only);
        let own_user = geteuid().as_raw();
        if !targets.is_empty() {
            let mut claims = Claims::default();
            for path in self.files_of(own_user) {
                examine(&path, &mut targets, &mut claims);
                editor.note_progress();
            }
        }
        let mut others = BTreeMap::new();
        for target in &mut targets {
            let owner = target.volume.image.file.metadata().map_or(own_user, |status| status.uid());
            if owner != own_user {
                target.look_for_owners(owner, others.entry(owner).or_insert_with(|| self.writes_of(owner)));
            }
        }
        for mut target in targets {
            if let Some(problem) = target.refusal.take().or_else(|| target.write_out(editor).err()) {
                give_up(target.volume, problem);
            }
        }
        stuck
    }

    /// Another user's cache files that hold writes, and their images.
    fn writes_of(&self, user: u32) -> Vec<(PathBuf, Identity)> {
        let read = |path: PathBuf| {
            let leftover = Leftover::read(Labelled::open(&path, user, OFlags::RDONLY).ok()??.file).ok()?;
            (!leftover.is_empty() && leftover.label.boot == boot()).then_some((path, leftover.label.image))
        };
        self.files_of(user).into_iter().filter_map(read).collect()
    }
}

impl Target<'_> {
    /// Takes a leftover, if nobody has changed the image since.
    fn admit(&mut self, path: &Path, leftover: Leftover) {
        let forced = path.with_extension(FORCED_EXTENSION);
        let change = match self.volume.image.medium {
            _ if !self.identity.is_same(&leftover.label.image) => Some("was replaced"),
            _ if self.identity.odometer(&self.volume.image.file) <= leftover.odometer => None,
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

    /// Among the cache files of the user who owns the image, as before a start with `sudo`.
    fn look_for_owners(&mut self, owner: u32, files: &[(PathBuf, Identity)]) {
        if let Some((path, _)) = files.iter().find(|(_, image)| image.is_same(&self.identity)) {
            self.refuse(path, &format!("it belongs to user {owner}; serve the image once as that user"));
        }
    }

    fn refuse(&mut self, path: &Path, problem: &str) {
        self.refusal
            .get_or_insert(format!("{path:?} holds answered writes that its image lacks, but {problem}"));
    }

    fn write_out(&self, editor: &dyn Editor) -> Result<(), String> {
        let (identity, image, mut result) = (&self.identity, &self.volume.image, Ok(()));
        // Writing out any of them changes the image, which must not stop the next start after a kill.
        let explain = |reading, mark| self.leftovers.iter().for_each(|(_, it)| it.explain(reading, mark));
        let end_mark = (!self.leftovers.is_empty() && !identity.is_device()).then(EndMark::new).flatten();
        let end_mark = end_mark.as_ref().map_or(EndMark::NONE, EndMark::word);
        for (path, leftover) in &self.leftovers {
            let written = leftover.write_out(image, &|edit, write| {
                explain(edit.highest_reading(identity, &image.file), end_mark);
                editor.begin(identity.numbers(), edit);
                let written = write();
                editor.end(identity.numbers(), edit);
                explain(identity.odometer(&image.file), EndMark::NONE);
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

fn await_lock(file: &Labelled, editor: &dyn Editor) -> Result<(), String> {
    let deadline = Instant::now() + TEARDOWN;
    while !file.try_lock() {
        if Instant::now() >= deadline {
            return Err("another process has it locked".to_owned());
        }
        editor.note_progress();
        sleep(Duration::from_millis(5));
    }
    Ok(())
}
