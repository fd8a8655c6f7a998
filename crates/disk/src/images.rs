//! Opens and locks the images of one process, at its start and at every reload. Each file fails alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::candidate::{Candidate, OpenFile, Undo};
use crate::footprint::{FootprintFinder, Identity, Route};
use crate::image::slot_position;
use crate::lock::{Lock, LockError, LockNeeds, mark_writer};
use crate::{
    Change, Device, History, Image, ImageError, ImageSpec, Medium, Mount, Plan, Qcow2Info, SECTOR_BYTES,
    Topology, checksums, direct, format_notice,
};

const RETRY_PAUSE: Duration = Duration::from_millis(2);

/// How long to wait for a process that has just been killed: to let go of its locks, and for its last writes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    pub locks: Duration,
    pub writes: Duration,
}

/// The images being served. Their locks last until this is dropped, or go with it to another process.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Images {
    locks: BTreeMap<Identity, Lock>,
    files: BTreeMap<Identity, OpenFile>,
    positions_given: u64,
}

impl Images {
    /// Opens the plans' images, and creates empty those that are missing. The earlier ones stay locked until
    /// the commit. `progress` is called each time that a filesystem has answered.
    pub fn open(&mut self, plans: Vec<Plan>, patience: Patience, progress: &dyn Fn()) -> Opening<'_> {
        let mut by_file: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let bases: Vec<_> = plans.iter().flat_map(|plan| &plan.bases).cloned().collect();
        for plan in plans.into_iter().chain(bases) {
            by_file.entry(plan.identity.clone()).or_default().push(plan);
        }
        let mut opening = Opening { owner: self, candidates: Vec::new(), failures: BTreeMap::new() };
        let (mounts, began) = (Topology::system().mounts(), Instant::now());
        for plans in by_file.into_values() {
            let mut candidate =
                Candidate { plans, file: OpenFile::default(), undo: Vec::new(), notices: Vec::new() };
            match opening.owner.open_file(&mut candidate, &mounts, (began, patience), progress) {
                Ok(()) => opening.candidates.push(candidate),
                Err(predicate) => opening.failures.extend(candidate.errors(&predicate)),
            }
            progress();
        }
        opening
    }

    /// Makes this process the one to unlock the files that another has sent it.
    pub fn take_over(&mut self) {
        self.locks.values_mut().for_each(|lock| lock.is_lent = false);
    }

    /// An error is the rest of a sentence whose subject is the file's path.
    fn open_file(
        &mut self,
        candidate: &mut Candidate,
        mounts: &[Mount],
        wait: (Instant, Patience),
        progress: &dyn Fn(),
    ) -> Result<(), String> {
        let keys: BTreeSet<_> = candidate.plans.iter().map(key).collect();
        // A file that is served as before is not opened again, as it may have lost its path.
        if let Some(known) = self.files.get(candidate.identity()).filter(|it| it.ranges.keys().eq(&keys))
            && candidate.plans.iter().all(|plan| known.ranges[&key(plan)].disk == plan.disk)
            && known.ranges.values().any(|image| image.is_shared) == candidate.is_shared()
        {
            candidate.file = known.clone();
            return Ok(());
        }
        let is_new = candidate.plans[0].change == Some(Change::Create);
        if is_new {
            let path = candidate.plans[0].path.clone();
            let identity = create(&path).map_err(|error| format!("cannot be created: {error}"))?;
            candidate.plans.iter_mut().for_each(|plan| plan.identity = identity.clone());
            candidate.undo.push(Undo::Remove(path));
        }
        let (began, patience) = wait;
        loop {
            match self.lock(candidate) {
                Ok(()) => break,
                Err(LockError::StillWritten) if began.elapsed() < patience.writes => {}
                Err(LockError::Locked | LockError::Claimed) if began.elapsed() < patience.locks => progress(),
                Err(refusal) => {
                    // Whoever locked our new file before we could is using it now.
                    candidate.undo.pop_if(|_| matches!(refusal, LockError::Locked));
                    return Err(explain(&candidate.plans[0].spec, refusal));
                }
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        // In an overlay, a file gets its other name when it is created or first opened for writing.
        let finder = FootprintFinder { topology: &Topology::system(), mounts, filesystems: None };
        for plan in candidate.plans.iter_mut().filter(|plan| plan.device.is_none()) {
            plan.footprint = finder.path(&plan.path, plan.file_range());
        }
        self.lock_other_names(candidate)?;
        self.open_ranges(candidate, mounts)
    }

    fn lock(&mut self, candidate: &mut Candidate) -> Result<(), LockError> {
        let (plan, writes) = (&candidate.plans[0], candidate.plans.iter().any(|plan| !plan.spec.read_only));
        let (claims, shares) = (writes && plan.device.is_some(), candidate.is_shared());
        let hold = LockNeeds { writes, guards: true, claims, shares };
        match self.hold(&mut candidate.file, &plan.path, &plan.identity, hold) {
            Err(LockError::Unsupported(error)) if !shares => candidate
                .notices
                .push(plan.spec.says(format_args!(
                    "cannot be locked ({error}), so nothing keeps other programs off it"
                ))),
            outcome => outcome?,
        }
        let Some(lock) = self.locks.get(&plan.identity) else { return Ok(()) };
        if !self.files.contains_key(&plan.identity) && !lock.is_shared() {
            lock.expect_no_writes()?;
        }
        if plan.device.is_some() { lock.expect_unclaimed() } else { Ok(()) }
    }

    /// Locks the layers below a volume, and the partitions of a device.
    fn lock_other_names(&mut self, Candidate { plans, file, .. }: &mut Candidate) -> Result<(), String> {
        let mut names: BTreeMap<Identity, (PathBuf, LockNeeds)> = BTreeMap::new();
        let partitions: Vec<_> = plans[0].device.iter().flat_map(Device::partitions).collect();
        for plan in plans {
            let writes = !plan.spec.read_only;
            let alone = LockNeeds { writes, guards: true, claims: false, shares: plan.spec.is_shared };
            // A disk is shared with its other partitions, so there we only announce that we write.
            let below =
                plan.footprint.0.iter().skip(1).filter(|it| writes || it.route == Route::Alias).map(|it| {
                    (
                        it.identity.clone(),
                        it.path.clone(),
                        LockNeeds { guards: it.route == Route::Alias, ..alone },
                    )
                });
            let above = partitions.iter().map(|part| (Identity::Device(part.number), part.node(), alone));
            for (identity, path, hold) in below.chain(above) {
                let (_, needed) = names.entry(identity).or_insert((path, hold));
                *needed = needed.and(hold);
            }
        }
        for (identity, (path, hold)) in names {
            // These names may be out of our reach, as they are in a container. That is no reason to fail.
            if let Err(LockError::Locked) = self.hold(file, &path, &identity, hold) {
                return Err(format!("shares its bytes with {}, which is {LOCKED}", path.display()));
            }
        }
        Ok(())
    }

    fn hold(
        &mut self,
        file: &mut OpenFile,
        path: &Path,
        identity: &Identity,
        hold: LockNeeds,
    ) -> Result<(), LockError> {
        let lock = match self.locks.remove(identity) {
            Some(lock) => lock,
            None => Lock::open(path, identity).map_err(LockError::Failed)?,
        };
        let lock = self.locks.entry(identity.clone()).or_insert(lock);
        lock.path = path.into();
        let needed = file.holds.entry(identity.clone()).or_default();
        *needed = needed.and(hold);
        lock.raise(hold)
    }

    fn open_ranges(&mut self, candidate: &mut Candidate, mounts: &[Mount]) -> Result<(), String> {
        let first = &candidate.plans[0];
        // All volumes of a file use the page cache or none does: writing back a page that two of them
        // share would undo the other's direct writes.
        let ranges = candidate.plans.iter().filter(|plan| !plan.is_layer());
        let bounds: Vec<_> = ranges.flat_map(|plan| [plan.offset, plan.size]).collect();
        let location = match first.spec.disk {
            Some(_) => Topology::system().locate_among(mounts, &first.path).ok(),
            None => Some(first.location.clone()),
        };
        let medium = first.device.as_ref().map_or(Medium::File, |device| Medium::Device {
            offloads_zeroing: device.whole().count("queue/write_zeroes_max_bytes") > 0,
        });
        let before = self.files.get(&first.identity).map(|it| it.ranges.clone()).unwrap_or_default();
        let mut slot = before.values().next().map(|image| image.disk_position);
        let in_use = before.values().find_map(|image| image.direct_alignment);
        let (mut opened, mut has_checksums) = ([None, None], None);
        for plan in &candidate.plans {
            if plan.is_base && candidate.file.ranges.contains_key(&key(plan)) {
                continue;
            }
            let read_only = plan.spec.read_only;
            let open = || open_for_use(plan).map_err(|error| unopened(&plan.spec, &error));
            let (file, direct) = match &mut opened[usize::from(read_only)] {
                Some((file, direct @ Ok(_))) => (Arc::clone(file), direct.clone()),
                // The page cache reports a lost write once to each descriptor, so each volume has its own.
                Some((_, direct)) => (open()?, direct.clone()),
                unopened => {
                    let file = open()?;
                    let direct = direct::enable(&file, location.as_ref(), &bounds, in_use);
                    unopened.insert((file, direct)).clone()
                }
            };
            let direct_alignment = direct.as_ref().ok().copied();
            let earlier = earlier_image(&before, plan, direct_alignment);
            if earlier.is_none_or(|old| old.size != plan.size) {
                let cached = |why| plan.spec.says(format_args!("goes through the page cache: {why}"));
                candidate.notices.extend(plan.notices.iter().cloned().chain(direct.err().map(cached)));
                candidate.notices.extend(format_notice(plan));
            }
            let image = Image {
                has_checksums: *has_checksums
                    .get_or_insert_with(|| checksums::are_computed(&file, location.as_ref())),
                file: earlier.map_or(file, |old| old.file.clone()),
                medium,
                offset: plan.offset,
                size: plan.size,
                read_only,
                direct_alignment,
                disk: plan.disk.clone(),
                disk_position: self.position(plan, &mut slot),
                qcow2: None,
                is_shared: plan.spec.is_shared && !read_only,
            };
            candidate.file.ranges.insert(key(plan), image);
        }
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
            self.positions_given += 1;
            slot_position(self.positions_given)
        })
    }

    fn unlock_unused(&mut self) {
        let mut needed: BTreeMap<_, LockNeeds> = BTreeMap::new();
        for (identity, hold) in self.files.values().flat_map(|file| &file.holds) {
            needed.entry(identity).and_modify(|all| *all = all.and(*hold)).or_insert(*hold);
        }
        self.locks.retain(|identity, lock| needed.get(identity).map(|&hold| lock.lower(hold)).is_some());
    }
}

fn key(plan: &Plan) -> (u64, u64, bool) {
    (plan.offset, plan.size, plan.spec.read_only)
}

/// The image whose descriptor a plan goes on with: that of the same range, or else of one that it has grown from.
/// The access lock goes with the descriptor, so growth must not replace that.
fn earlier_image<'a>(
    before: &'a BTreeMap<(u64, u64, bool), Image>,
    plan: &Plan,
    direct_alignment: Option<u32>,
) -> Option<&'a Image> {
    let is_alike = |old: &&Image| old.direct_alignment == direct_alignment;
    let has_same_start = |old: &&Image| (old.offset, old.read_only) == (plan.offset, plan.spec.read_only);
    before.get(&key(plan)).filter(is_alike).or_else(|| before.values().find(has_same_start).filter(is_alike))
}

fn create(path: &Path) -> io::Result<Identity> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    Ok(Identity::of(&file.metadata()?))
}

fn open_for_use(plan: &Plan) -> io::Result<Arc<File>> {
    let flags = if plan.spec.read_only { OFlags::RDONLY } else { OFlags::RDWR };
    let file = direct::open(&plan.path, &plan.identity, flags)?;
    if !plan.spec.read_only {
        mark_writer(&file);
    }
    Ok(Arc::new(file))
}

const LOCKED: &str = "locked by another process, such as QEMU or another iofair; stop that process first";

fn explain(spec: &ImageSpec, refusal: LockError) -> String {
    match refusal {
        LockError::Locked => format!("is {LOCKED}"),
        LockError::Claimed => "is in use: it or its disk is mounted, or locked by a program such as another \
            iofair; release it first. Changing between a disk and its partitions takes two reloads"
            .into(),
        LockError::StillWritten => {
            "still has requests of a killed iofair under way, which could land on newer \
            data; try again when its disk answers"
                .into()
        }
        LockError::Unsupported(error) | LockError::Failed(error) => unopened(spec, &error),
    }
}

fn unopened(spec: &ImageSpec, error: &io::Error) -> String {
    let denied = matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem);
    let advice = if denied && !spec.read_only { "; allow writing, or set `read-only = true`" } else { "" };
    format!("cannot be opened: {error}{advice}")
}

/// Images that are open and locked, but not yet in service. Dropping it undoes everything.
#[derive(Debug)]
#[must_use = "call commit once the images are in service"]
pub struct Opening<'a> {
    owner: &'a mut Images,
    candidates: Vec<Candidate>,
    /// The volumes that could not be opened, by name.
    pub failures: BTreeMap<String, ImageError>,
}

impl Opening<'_> {
    /// By the volume's name.
    pub fn images(&self) -> BTreeMap<&str, Image> {
        let files: BTreeMap<_, _> = self.candidates.iter().map(|it| (it.identity(), &it.file)).collect();
        let layer = |plan: &Plan, bases| {
            let must_grow = matches!(plan.change, Some(Change::Grow { from_bytes: 1.. }));
            let qcow2 = plan.clusters.map(|clusters| Qcow2Info { clusters, bases, must_grow });
            Some(Image { qcow2, ..files.get(&plan.identity)?.ranges[&key(plan)].clone() })
        };
        let volumes = self.candidates.iter().flat_map(|it| &it.plans).filter(|plan| !plan.is_base);
        let image = |plan: &Plan| {
            layer(plan, plan.bases.iter().map(|base| layer(base, Vec::new())).collect::<Option<_>>()?)
        };
        volumes.filter_map(|plan| Some((plan.spec.name.as_str(), image(plan)?))).collect()
    }

    /// Makes the files as long as the wanted volumes need, and returns those that are left short.
    pub fn grow(
        &mut self,
        is_wanted: &dyn Fn(&str) -> bool,
        progress: &dyn Fn(),
    ) -> BTreeMap<String, ImageError> {
        let mut failures = BTreeMap::new();
        for candidate in &mut self.candidates {
            let is_short = |plan: &&Plan| plan.change.is_some() && is_wanted(&plan.spec.name);
            let Some(end) = candidate.plans.iter().filter(is_short).map(Plan::end).max() else { continue };
            if let Err(error) = candidate.lengthen(end) {
                let refuse =
                    |plan: &Plan| plan.spec.refused(format_args!("cannot grow to {end} bytes: {error}"));
                let short = candidate.plans.iter().filter(is_short);
                failures.extend(short.map(|plan| (plan.spec.name.clone(), refuse(plan))));
            }
            progress();
        }
        failures
    }

    /// Keeps the files that have a volume in service, logs what is notable about them, and unlocks all others.
    /// `served_bytes` gives a volume's size. Returns the plans that had a change, as they are now.
    pub fn commit(mut self, history: &History, served_bytes: &dyn Fn(&str) -> Option<u64>) -> Vec<Plan> {
        let (mut names, mut changed) = (Vec::new(), Vec::new());
        self.owner.files.clear();
        for mut candidate in std::mem::take(&mut self.candidates) {
            for plan in &candidate.plans {
                let Some(size) = served_bytes(&plan.spec.name) else { continue };
                candidate.undo.clear();
                self.owner.files.entry(plan.identity.clone()).or_insert_with(|| candidate.file.clone());
                candidate.notices.drain(..).for_each(|notice| log::warn!("{notice}"));
                changed.extend(plan.change.map(|_| Plan { change: None, size, ..plan.clone() }));
                if plan.device.is_none() && !plan.is_base {
                    names.extend(std::path::absolute(&plan.spec.path).into_iter().chain([plan.path.clone()]));
                }
            }
        }
        if let Err(error) = history.add(&names) {
            log::warn!(
                "cannot keep the record of served images ({error}), so one that goes missing will be created \
                 blank; set XDG_STATE_HOME to a writable folder"
            );
        }
        changed
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.candidates.clear();
        self.owner.unlock_unused();
    }
}
