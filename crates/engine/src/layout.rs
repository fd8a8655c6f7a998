//! What the engine is to serve.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use iofair_disk::Image;
use iofair_link::group::parent_name;
use iofair_sched::{Fair, GroupSettings, Instant, Schedule};
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    /// Parents come before their children.
    pub groups: Vec<Group>,
    pub volumes: Vec<Volume>,
    #[serde(default)]
    pub snapshots: Vec<Snapshot>,
    /// How many volumes other disks serve, which have their part of the buffers.
    pub volumes_elsewhere: usize,
    /// Rises from layout to layout, so that a client can wait for the one that has its volume.
    pub number: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Group {
    /// A path such as `batch/backup`.
    pub name: String,
    pub settings: GroupSettings,
    /// Its own volumes' requests go round the scheduler.
    #[serde(default)]
    pub is_watched: bool,
}

impl Group {
    pub fn new(name: impl Into<String>, settings: GroupSettings) -> Self {
        Self { name: name.into(), settings, is_watched: false }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub name: String,
    pub group: String,
    pub image: Image,
    /// If this is set, the volume answers writes from a cache of this size, and reads ahead.
    pub cache_bytes: Option<u64>,
    /// It is also a local block device, linked from `/dev/iofair/NAME`.
    pub ublk: bool,
    /// The engine sets it, for a snapshot that it has taken.
    #[serde(default)]
    pub origin: Option<Origin>,
}

/// What makes a volume a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub(crate) volume: String,
    /// Where the old data is kept. Without it, the snapshot's image is a reflink.
    pub(crate) copies: Option<Image>,
}

/// A read-only export of what a volume held when this first came in a layout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub name: String,
    pub volume: String,
    /// The group that the snapshot's readers are charged to.
    pub group: String,
}

/// What a layout that is in force still lacks. The next change tries again.
#[derive(Debug, Default)]
pub struct Shortfalls {
    /// Why each of these volumes is not served, or not as the layout says.
    pub failures: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

impl Layout {
    /// Finds beforehand whatever would stop a disk from taking it on.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let mut declared = BTreeSet::new();
        let missing =
            |member: &str, group: &str| Error::MissingGroup { member: member.into(), group: group.into() };
        let mut trial = Fair::new();
        for Group { name, settings, .. } in &self.groups {
            if let Some(parent) = parent_name(name).filter(|parent| !declared.contains(parent)) {
                return Err(missing(name, parent));
            }
            trial
                .add_group(Instant::default(), None, settings)
                .map_err(|cause| Error::Group { name: name.clone(), cause })?;
            declared.insert(name.as_str());
        }
        let volumes = self.volumes.iter().map(|it| (&it.name, &it.group));
        let mut members = volumes.chain(self.snapshots.iter().map(|it| (&it.name, &it.group)));
        match members.find(|(_, group)| !declared.contains(group.as_str())) {
            Some((name, group)) => Err(missing(name, group)),
            None => Ok(()),
        }
    }

    /// For each disk, the volumes that it serves or has files of, in order. A volume writes its snapshots' copies.
    pub(crate) fn by_disk(&self) -> BTreeMap<&str, Vec<Volume>> {
        let mut copies: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for origin in self.volumes.iter().filter_map(|volume| volume.origin.as_ref()) {
            copies.entry(&origin.volume).or_default().extend(&origin.copies);
        }
        let mut by_disk: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for volume in &self.volumes {
            let of_copies = copies.get(&volume.name).into_iter().flatten().map(|file| file.disk.as_str());
            let disks: BTreeSet<_> = volume.disks().chain(of_copies).collect();
            disks.into_iter().for_each(|disk| by_disk.entry(disk).or_default().push(volume.clone()));
        }
        by_disk
    }
}

impl Volume {
    /// A volume with no cache and no block device.
    pub fn new(name: impl Into<String>, group: impl Into<String>, image: Image) -> Self {
        Self { name: name.into(), group: group.into(), image, cache_bytes: None, ublk: false, origin: None }
    }

    /// The disks that have its files, or those of a snapshot's origin.
    pub fn disks(&self) -> impl Iterator<Item = &str> {
        self.image.layers().chain(self.files()).map(|file| file.disk.as_str())
    }

    /// The files that it reads and writes itself. For a snapshot by copies, that is the copies' file.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Image> {
        self.origin.as_ref().and_then(|origin| origin.copies.as_ref()).unwrap_or(&self.image).layers()
    }

    /// Whether clients of `old` can carry on with this volume: same bytes, perhaps with more after them.
    pub(crate) fn succeeds(&self, old: &Self) -> bool {
        let (new, old) = (&self.image, &old.image);
        new.layers().zip(old.layers()).all(|(new, old)| same_file(new, old) && new.disk == old.disk)
            && new.size >= old.size
            && (new.offset, new.read_only, new.direct_alignment)
                == (old.offset, old.read_only, old.direct_alignment)
            && new.qcow2.is_some() == old.qcow2.is_some()
    }
}

pub(crate) fn same_file(one: &Image, other: &Image) -> bool {
    let identity = |image: &Image| image.file.metadata().ok().map(|status| (status.dev(), status.ino()));
    Arc::ptr_eq(&one.file, &other.file) || identity(one).is_some_and(|id| Some(id) == identity(other))
}
