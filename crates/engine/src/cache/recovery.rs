//! Writes out cache files that no volume is using any more.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use iofair_disk::{Image, Medium};
use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::process::geteuid;

use super::folder::{FORCED_EXTENSION, Folder};
use super::identity::{Identity, boot};
use super::leftover::Leftover;
use crate::{Error, Volume};

/// A daemon that was just killed may let go of its images before its cache files.
const TEARDOWN: Duration = Duration::from_secs(5);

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
    pub(crate) fn recover(&self, arriving: &[Volume]) -> Vec<Stuck> {
        self.write_out(arriving, |path, targets| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let named = targets.iter_mut().find(|target| name.starts_with(&target.identity.prefix()));
            match (open(path, named.is_some() && !self.has_made(path)), named) {
                (Ok(Some(leftover)), _) => assign(path, leftover, targets),
                (Ok(None), _) => {}
                (Err(why), Some(target)) => target.refuse(
                    path,
                    &format!(
                        "cannot be read: {why}; start the iofair that wrote it, or delete it to lose them"
                    ),
                ),
                (Err(why), None) => log::warn!("leaving the cache file {path:?} alone: {why}"),
            }
        })
    }

    /// For volumes that were served until now: writes out what their own caches still held.
    pub(crate) fn finish(&self, retired: &[Volume]) -> Vec<Stuck> {
        self.write_out(retired, |path, targets| {
            let Some(leftover) = self.has_made(path).then(|| open(path, false).ok()?).flatten() else {
                return;
            };
            let is_its_image = |target: &Target| target.identity.is_same(&leftover.label.image);
            if targets
                .iter()
                .any(|target| target.volume.name == leftover.label.volume && is_its_image(target))
                && let Some(target) = targets.iter_mut().find(|target| is_its_image(target))
            {
                target.leftovers.push((path.into(), leftover));
            }
        })
    }

    /// `examine` gives each file to the first target that has its image. One image's trouble stops no other.
    fn write_out(&self, volumes: &[Volume], examine: impl Fn(&Path, &mut [Target])) -> Vec<Stuck> {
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
            self.files_of(own_user).iter().for_each(|path| examine(path, &mut targets));
        }
        let mut others = BTreeMap::new();
        for target in &mut targets {
            let owner = target.volume.image.file.metadata().map_or(own_user, |status| status.uid());
            if owner != own_user {
                target.look_for_owners(owner, others.entry(owner).or_insert_with(|| self.files_of(owner)));
            }
        }
        for mut target in targets {
            if let Some(problem) = target.refusal.take().or_else(|| target.write_out().err()) {
                give_up(target.volume, problem);
            }
        }
        stuck
    }
}

/// Gives a leftover to its image, if nobody has changed that since.
fn assign(path: &Path, leftover: Leftover, targets: &mut [Target]) {
    let (name, image) = (&leftover.label.volume, &leftover.label.image);
    if leftover.is_empty() || leftover.label.boot != boot() {
        if !leftover.is_empty() {
            log::warn!("volume {name:?}: writes that were not flushed before the machine stopped are lost");
        }
        let _ = fs::remove_file(path);
        return;
    }
    let same = targets.iter().position(|target| target.identity.is_same(image));
    let Some(index) = same.or_else(|| targets.iter().position(|target| target.identity.path == image.path))
    else {
        return log::warn!(
            "{path:?} holds answered writes to volume {name:?}, which is not served; serve {:?} to have them \
             written out, or delete the cache file to lose them",
            image.path
        );
    };
    let (target, forced) = (&mut targets[index], path.with_extension(FORCED_EXTENSION));
    let change = match target.volume.image.medium {
        _ if same.is_none() => Some("was replaced"),
        _ if target.odometer() <= leftover.odometer => None,
        Medium::File => Some("has changed (in its data, size, name, owner or mode)"),
        Medium::Device { .. } => Some("has changed"),
    };
    if let Some(change) = change.filter(|_| path != forced) {
        let problem = format!(
            "the image {:?} {change} since they were answered. To keep the image as it is, delete the cache file; \
             to write over it all the same, rename the cache file to {forced:?}",
            target.identity.path
        );
        target.refuse(path, &problem);
    } else if target.volume.image.read_only {
        target.refuse(path, "it is read-only now; serve it once with read-only = false");
    } else {
        target.leftovers.push((path.into(), leftover));
    }
}

impl Target<'_> {
    fn odometer(&self) -> u64 {
        self.identity.odometer(&self.volume.image.file)
    }

    /// Among the cache files of the user who owns the image, as before a start with `sudo`.
    fn look_for_owners(&mut self, owner: u32, files: &[PathBuf]) {
        let prefix = self.identity.prefix();
        let has_writes = |path: &&PathBuf| {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let file = rustix::fs::open(*path, flags, Mode::empty()).map(File::from).ok();
            let file = file.filter(|file| file.metadata().is_ok_and(|it| it.is_file() && it.uid() == owner));
            let leftover = file.and_then(|file| Leftover::read(file).ok());
            leftover.is_some_and(|it| {
                !it.is_empty() && it.label.boot == boot() && it.label.image.is_same(&self.identity)
            })
        };
        let is_named =
            |path: &&PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(&prefix));
        if let Some(path) = files.iter().filter(is_named).find(has_writes) {
            self.refuse(path, &format!("it belongs to user {owner}; serve the image once as that user"));
        }
    }

    fn refuse(&mut self, path: &Path, problem: &str) {
        self.refusal
            .get_or_insert(format!("{path:?} holds answered writes that its image lacks, but {problem}"));
    }

    fn write_out(&mut self) -> Result<(), String> {
        // Writing out any of them changes the image, which must not stop the next start after a kill.
        self.leftovers.iter().for_each(|(_, leftover)| leftover.explain(u64::MAX));
        let mut result = Ok(());
        self.leftovers.retain(|(path, leftover)| {
            let written = leftover.write_out(&self.volume.image);
            match written.and_then(|bytes| fs::remove_file(path).map(|()| bytes)) {
                Ok(bytes) => log::info!("volume {:?}: wrote out {bytes} bytes from its cache", leftover.label.volume),
                Err(cause) => {
                    result = Err(format!(
                        "cannot write out its cache: {cause}. The answered writes stay in {path:?}; mend the disk \
                         and serve the volume again before the machine restarts"
                    ));
                    return true;
                }
            }
            false
        });
        self.leftovers.iter().for_each(|(_, leftover)| leftover.explain(self.odometer()));
        result
    }
}

/// `None` if a live daemon has the file, or it has gone. If that daemon `must_be_dying`, its end is waited for.
fn open(path: &Path, must_be_dying: bool) -> Result<Option<Leftover>, String> {
    let file = match File::options().read(true).write(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened.map_err(|error| error.to_string())?,
    };
    // Anyone else's file could put their data in our images.
    let is_ours = |status: fs::Metadata| {
        status.is_file() && status.uid() == geteuid().as_raw() && status.mode() & 0o022 == 0
    };
    if !file.metadata().is_ok_and(is_ours) {
        return Err("it is not this user's own, private file".to_owned());
    }
    let deadline = Instant::now() + TEARDOWN;
    while flock(&file, FlockOperation::NonBlockingLockExclusive).is_err() {
        if !must_be_dying {
            return Ok(None);
        }
        if Instant::now() >= deadline {
            return Err("another process has it locked".to_owned());
        }
        sleep(Duration::from_millis(5));
    }
    Leftover::read(file).map(Some)
}
