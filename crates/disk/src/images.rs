//! Opens and locks all of a daemon's images, all or nothing, at the start and at every reload.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::OFlags;

use crate::footprint::{Identity, Route};
use crate::image::slot_position;
use crate::lock::{Hold, Lock, Refusal, mark_writer};
use crate::record::Record;
use crate::spec::Volume;
use crate::{
    Change, Device, Image, ImageError, ImageSpec, Medium, Mount, Plan, SECTOR_BYTES, Topology, checksums,
    direct, plan,
};

/// The images being served. Their locks last until this is dropped.
#[derive(Debug)]
pub struct Images {
    topology: Topology,
    record: Record,
    locks: BTreeMap<Identity, Lock>,
    served: Served,
    positions_given: u64,
}

/// One policy's worth of images.
#[derive(Debug, Default)]
struct Served {
    images: Vec<Image>,
    /// Each file's or device's images, by offset, size and whether they are read-only.
    stretches: BTreeMap<Identity, BTreeMap<(u64, u64, bool), Image>>,
    holds: BTreeMap<Identity, Hold>,
    /// Every name of every regular file.
    files: BTreeSet<PathBuf>,
}

impl Default for Images {
    fn default() -> Self {
        Self::new()
    }
}

impl Images {
    pub fn new() -> Self {
        Self::with(Topology::system(), Record::standard())
    }

    /// Keeps the record of served images in the first of `state_folders` that suits.
    pub fn in_folders(topology: Topology, state_folders: Vec<PathBuf>) -> Self {
        Self::with(topology, Record::in_folders(state_folders))
    }

    fn with(topology: Topology, record: Record) -> Self {
        Self { topology, record, locks: BTreeMap::new(), served: Served::default(), positions_given: 0 }
    }

    /// What [`open`](Self::open) would do. It ignores locks, so it passes while a daemon serves the images.
    pub fn inspect(&self, specs: &[ImageSpec]) -> Result<Vec<Plan>, ImageError> {
        plan::inspect(&self.topology, &self.record, specs)
    }

    /// Opens a whole policy's images, and creates those that are missing empty. Those of the last policy stay locked until the commit.
    pub fn open(&mut self, specs: &[ImageSpec]) -> Result<Opening<'_>, ImageError> {
        let mut plans = self.inspect(specs)?;
        let (mounts, next) = (self.topology.mounts(), Served::default());
        let mut opening =
            Opening { owner: self, next, mounts, short: Vec::new(), undo: Vec::new(), notices: Vec::new() };
        let mut created = BTreeMap::new();
        for (volume, plan) in Volume::all(specs).zip(&mut plans) {
            let is_new = plan.change == Some(Change::Create) && !created.contains_key(&plan.identity);
            if is_new {
                let identity =
                    create(&plan.path).map_err(|e| volume.refused(format_args!("cannot be created: {e}")))?;
                created.insert(plan.identity.clone(), identity);
                opening.undo.push(Undo::Remove(plan.path.clone()));
            }
            plan.identity = created.get(&plan.identity).unwrap_or(&plan.identity).clone();
            if let Err(refusal) = opening.lock(volume, plan) {
                // Whoever locked our new file before we could is using it now.
                opening.undo.pop_if(|_| is_new && matches!(refusal, Refusal::Locked));
                return Err(explain(volume, refusal));
            }
            opening.lock_other_names(volume, plan)?;
        }
        let mut by_file: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (volume, plan) in Volume::all(specs).zip(&plans) {
            by_file.entry(&plan.identity).or_default().push((volume, plan));
        }
        let mut images = Vec::new();
        for sharers in by_file.values() {
            opening.add(sharers, &mut images)?;
        }
        images.sort_by_key(|(index, _)| *index);
        opening.next.images = images.into_iter().map(|(_, image)| image).collect();
        Ok(opening)
    }
}

fn create(path: &Path) -> io::Result<Identity> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    Ok(Identity::of(&file.metadata()?))
}

fn open_for_use(plan: &Plan, read_only: bool) -> io::Result<Arc<File>> {
    let file =
        direct::open(&plan.path, &plan.identity, if read_only { OFlags::RDONLY } else { OFlags::RDWR })?;
    if !read_only {
        mark_writer(&file);
    }
    Ok(Arc::new(file))
}

const LOCKED: &str = "locked by another process, such as QEMU or another iofair; stop that process first";

fn explain(volume: Volume, refusal: Refusal) -> ImageError {
    match refusal {
        Refusal::Locked => volume.refused(format_args!("is {LOCKED}")),
        Refusal::Claimed => volume.refused(
            "is in use: it or its disk is mounted, or locked by a program such as another iofair; release \
             it first. Changing between a disk and its partitions takes two reloads",
        ),
        Refusal::StillWritten => volume.refused(
            "still has requests of a killed iofair under way, which could land on newer data; try again \
             when its disk answers",
        ),
        Refusal::Unsupported(error) | Refusal::Failed(error) => unopened(volume, &error),
    }
}

fn unopened(volume: Volume, error: &io::Error) -> ImageError {
    let denied = matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem);
    let advice =
        if denied && !volume.spec.read_only { "; allow writing, or set `read-only = true`" } else { "" };
    volume.refused(format_args!("cannot be opened: {error}{advice}"))
}

#[derive(Debug)]
enum Undo {
    Remove(PathBuf),
    /// Nobody has been served the bytes that go.
    Truncate(File, u64),
}

/// Images that are open and locked, but not yet in service. Dropping it undoes everything.
#[derive(Debug)]
#[must_use = "call commit once the images are in service"]
pub struct Opening<'a> {
    owner: &'a mut Images,
    next: Served,
    mounts: Vec<Mount>,
    /// For each file that must grow, the volume that ends last, with its index.
    short: Vec<(usize, ImageSpec, Plan)>,
    undo: Vec<Undo>,
    notices: Vec<String>,
}

impl Opening<'_> {
    /// In the order of the specs.
    pub fn images(&self) -> &[Image] {
        &self.next.images
    }

    /// Keeps these images, logs what is notable about them, and unlocks those that they replace.
    pub fn commit(mut self) {
        self.undo.clear();
        self.notices.iter().for_each(|notice| log::warn!("{notice}"));
        self.owner.served = std::mem::take(&mut self.next);
        if let Err(error) = self.owner.record.add(&self.owner.served.files) {
            log::warn!(
                "cannot keep the record of served images ({error}), so one that goes missing will be created \
                 blank; set XDG_STATE_HOME to a writable folder"
            );
        }
    }

    fn lock(&mut self, volume: Volume, plan: &Plan) -> Result<(), Refusal> {
        let writes = !volume.spec.read_only;
        let hold = Hold { writes, guards: true, claims: writes && plan.device.is_some() };
        match self.hold(&plan.path, &plan.identity, hold) {
            Err(Refusal::Unsupported(error)) => self
                .notices
                .push(volume.says(format_args!(
                    "cannot be locked ({error}), so nothing keeps other programs off it"
                ))),
            outcome => outcome?,
        }
        let Some(lock) = self.owner.locks.get(&plan.identity) else { return Ok(()) };
        if !self.owner.served.stretches.contains_key(&plan.identity) {
            lock.await_last_writes()?;
        }
        if plan.device.is_some() { lock.expect_unclaimed() } else { Ok(()) }
    }

    /// Locks the layers below a volume, and the partitions of a device.
    fn lock_other_names(&mut self, volume: Volume, plan: &Plan) -> Result<(), ImageError> {
        let writes = !volume.spec.read_only;
        let alone = Hold { writes, guards: true, claims: false };
        // A disk is shared with its other partitions, so there we only announce that we write.
        let below =
            plan.footprint.0.iter().skip(1).filter(|extent| writes || extent.route == Route::Alias).map(
                |extent| {
                    let hold = Hold { guards: extent.route == Route::Alias, ..alone };
                    (extent.path.clone(), extent.identity.clone(), hold)
                },
            );
        let partitions = plan.device.iter().flat_map(Device::partitions);
        let above = partitions.map(|part| (part.node(), Identity::Device(part.number), alone));
        for (path, identity, hold) in below.chain(above) {
            // These names may be out of our reach, as they are in a container. That is no reason to fail.
            if let Err(Refusal::Locked) = self.hold(&path, &identity, hold) {
                let path = path.display();
                return Err(volume.refused(format_args!("shares its bytes with {path}, which is {LOCKED}")));
            }
        }
        Ok(())
    }

    fn hold(&mut self, path: &Path, identity: &Identity, hold: Hold) -> Result<(), Refusal> {
        let lock = match self.owner.locks.remove(identity) {
            Some(lock) => lock,
            None => Lock::open(path, identity).map_err(Refusal::Failed)?,
        };
        let lock = self.owner.locks.entry(identity.clone()).or_insert(lock);
        lock.path = path.into();
        let needed = self.next.holds.entry(identity.clone()).or_default();
        *needed = needed.and(hold);
        lock.raise(hold)
    }

    /// Makes the files as long as their images need. Call it before the images are used.
    pub fn grow(&mut self) -> Result<(), ImageError> {
        for (index, spec, plan) in std::mem::take(&mut self.short) {
            let (volume, end) = (Volume { index, spec: &spec }, plan.end());
            self.lengthen(&plan)
                .map_err(|e| volume.refused(format_args!("cannot grow to {end} bytes: {e}")))?;
        }
        Ok(())
    }

    fn lengthen(&mut self, plan: &Plan) -> io::Result<()> {
        let file = direct::open(&plan.path, &plan.identity, OFlags::WRONLY)?;
        let length = file.metadata()?.len();
        if length >= plan.end() {
            return Ok(());
        }
        self.undo.push(Undo::Truncate(file.try_clone()?, length));
        file.set_len(plan.end())?;
        file.sync_all()?;
        // A flush of a new file is worthless until its name is on the disk too.
        match plan.path.parent().map(File::open) {
            Some(Ok(folder)) => folder.sync_all().or_else(|error| match error.kind() {
                io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported => Ok(()),
                _ => Err(error),
            }),
            _ => Ok(()),
        }
    }

    /// Opens the volumes of one file or device, and adds each to `images` with its index.
    fn add(
        &mut self,
        sharers: &[(Volume, &Plan)],
        images: &mut Vec<(usize, Image)>,
    ) -> Result<(), ImageError> {
        let Some(&(last, furthest)) = sharers.iter().max_by_key(|(_, plan)| plan.end()) else {
            return Ok(());
        };
        if furthest.change.is_some() {
            self.short.push((last.index, last.spec.clone(), furthest.clone()));
        }
        // All volumes of a file use the page cache or none does: writing back a page that two of them
        // share would undo the other's direct writes.
        let bounds: Vec<_> = sharers.iter().flat_map(|(_, plan)| [plan.offset, plan.size]).collect();
        let location = self.owner.topology.locate_among(&self.mounts, &furthest.path).ok();
        let medium = furthest.device.as_ref().map_or(Medium::File, |device| Medium::Device {
            offloads_zeroing: device.whole().count("queue/write_zeroes_max_bytes") > 0,
        });
        let mut has_checksums = None;
        let before = self.owner.served.stretches.get(&furthest.identity).cloned().unwrap_or_default();
        let earlier_position = before.values().next().map(|image| image.disk_position);
        let (mut stretches, mut opened, mut slot) = (BTreeMap::new(), [None, None], earlier_position);
        for &(volume, plan) in sharers {
            let read_only = volume.spec.read_only;
            let open = || open_for_use(plan, read_only).map_err(|error| unopened(volume, &error));
            let (file, direct) = match &mut opened[usize::from(read_only)] {
                Some((file, direct @ Ok(_))) => (Arc::clone(file), direct.clone()),
                // The page cache reports a lost write once to each descriptor, so each volume has its own.
                Some((_, direct)) => (open()?, direct.clone()),
                unopened => {
                    let file = open()?;
                    let direct = direct::enable(&file, location.as_ref(), &bounds);
                    unopened.insert((file, direct)).clone()
                }
            };
            let (key, direct_alignment) =
                ((plan.offset, plan.size, read_only), direct.as_ref().ok().copied());
            let known = before.get(&key).filter(|old| old.direct_alignment == direct_alignment);
            if known.is_none() {
                self.notices.extend(plan.notices.iter().cloned());
                self.notices.extend(
                    direct.err().map(|why| volume.says(format_args!("goes through the page cache: {why}"))),
                );
            }
            let image = Image {
                has_checksums: *has_checksums
                    .get_or_insert_with(|| checksums::are_computed(&file, location.as_ref())),
                file: known.map_or(file, |old| old.file.clone()),
                medium,
                offset: plan.offset,
                size: plan.size,
                read_only,
                direct_alignment,
                disk: plan.disk.clone(),
                disk_position: self.position(plan, &mut slot),
            };
            stretches.insert(key, image.clone());
            images.push((volume.index, image));
            if plan.device.is_none() {
                let given =
                    std::path::absolute(&volume.spec.path).map_err(|error| unopened(volume, &error))?;
                self.next.files.extend([plan.path.clone(), given]);
            }
        }
        self.next.stretches.insert(furthest.identity.clone(), stretches);
        Ok(())
    }

    /// `slot` is the file's place, once it has been given one.
    fn position(&mut self, plan: &Plan, slot: &mut Option<u64>) -> u64 {
        if let Some(device) = &plan.device
            && device.whole().name == plan.disk
        {
            return device.count("start").saturating_mul(SECTOR_BYTES) / 4096 * 4096;
        }
        *slot.get_or_insert_with(|| {
            self.owner.positions_given += 1;
            slot_position(self.owner.positions_given)
        })
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        for undo in self.undo.drain(..).rev() {
            let outcome = match &undo {
                Undo::Remove(path) => fs::remove_file(path),
                Undo::Truncate(file, length) => file.set_len(*length),
            };
            if let Err(error) = outcome {
                log::warn!("cannot take back the creation or growth of an image ({undo:?}): {error}");
            }
        }
        let Images { locks, served, .. } = &mut *self.owner;
        locks.retain(|identity, lock| served.holds.get(identity).map(|&hold| lock.lower(hold)).is_some());
    }
}
