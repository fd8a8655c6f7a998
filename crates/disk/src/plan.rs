//! A volume as it would be served, and whether two may be served side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::footprint::{Footprint, Identity, NamedRange, Route};
use crate::{Clusters, Device, ImageError, ImageSpec, Location};

/// The most that `offset` or `size` may be, so that their sum is always a valid number.
pub(crate) const MAX_END_BYTES: u64 = 1 << 62;
pub(crate) const WHOLE_FILE: Range<u64> = 0..MAX_END_BYTES;

/// What serving a volume does to its file first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Create,
    Grow { from_bytes: u64 },
}

/// A volume as it would be served.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub spec: ImageSpec,
    /// With links resolved.
    #[serde(with = "iofair_link::path")]
    pub path: PathBuf,
    pub offset: u64,
    pub size: u64,
    /// What lies under `path`, or under the spec's `disk`.
    pub location: Location,
    /// The name of the disk whose scheduler it shares.
    pub disk: String,
    pub change: Option<Change>,
    /// Whole sentences about what is allowed but may surprise.
    pub notices: Vec<String>,
    pub(crate) identity: Identity,
    /// Set if `path` is a block device.
    pub(crate) device: Option<Device>,
    pub(crate) footprint: Footprint,
    #[serde(default)]
    pub(crate) bases: Vec<Plan>,
    /// It is one of a volume's `bases`, and has that volume's name.
    #[serde(default)]
    pub(crate) is_base: bool,
    /// Set exactly if its spec's format is qcow2.
    #[serde(default)]
    pub(crate) clusters: Option<Clusters>,
}

impl Plan {
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.size
    }

    /// Whether it is part of a qcow2 chain, and so takes its whole file, however long that gets.
    pub(crate) fn is_layer(&self) -> bool {
        self.is_base || self.spec.is_qcow2()
    }

    pub(crate) fn file_range(&self) -> Range<u64> {
        if self.is_layer() { WHOLE_FILE } else { self.offset..self.end() }
    }

    /// Itself, and its backing files.
    pub fn layers(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.bases)
    }

    /// Its backing files, nearest first.
    pub fn backing_paths(&self) -> impl Iterator<Item = &Path> {
        self.bases.iter().map(|base| base.path.as_path())
    }

    /// Keeps the backing files of the `served` plan. A guest's disk must not change because a backing file's name now
    /// means another file. Returns a sentence if one does.
    pub fn keep_bases(&mut self, served: &Self) -> Option<String> {
        let is_same_image =
            self.identity == served.identity && self.spec.is_qcow2() && served.spec.is_qcow2();
        let differs = |(new, old): &(&Self, &Self)| new.identity != old.identity;
        let (_, replaced) = self.bases.iter().zip(&served.bases).find(differs).filter(|_| is_same_image)?;
        let notice = self.spec.says(format_args!(
            "keeps the backing file that it has open, but {:?} is another one now; put the old one back before the \
             daemon stops",
            replaced.path
        ));
        self.bases.clone_from(&served.bases);
        Some(notice)
    }

    /// Refuses an overlap that could corrupt data or serve stale data, and adds a notice for any other.
    pub fn check_beside(&mut self, other: &Self) -> Result<(), ImageError> {
        for (top, writer) in [(&*self, other), (other, self)].into_iter().filter(|(_, it)| !it.spec.read_only)
        {
            if top.bases.iter().any(|base| base.footprint.overlap(&writer.footprint).is_some()) {
                let (path, top, writer) = (writer.spec.path.display(), &top.spec.name, &writer.spec.name);
                return Err(self.spec.refused(format_args!(
                "cannot be served, as volume {writer:?} writes {path}, which is a backing file of volume {top:?}; \
                 set `read-only = true` for {writer:?}"
            )));
            }
        }
        let Some(shared) = self.footprint.overlap(&other.footprint) else { return Ok(()) };
        let (name, path, layer) = (&other.spec.name, other.spec.path.display(), shared.path.display());
        let overlap = format!("overlaps volume {name:?} ({path}) in {layer}");
        match (self.spec.read_only, other.spec.read_only) {
            (true, true) => {}
            // Through two layers there would be two caches, and the reader could get old data.
            (true, false) | (false, true)
                if self.identity == other.identity && !self.spec.is_qcow2() && !other.spec.is_qcow2() =>
            {
                self.notices.push(
                    self.spec.says(format_args!("{overlap}, so the read-only one sees the other's writes")),
                );
            }
            _ => {
                let advice = "part them with `offset` and `size`, or make both read-only";
                return Err(self.spec.wrong("path", format_args!("{overlap}; {advice}")));
            }
        }
        Ok(())
    }

    /// Whether they name the same file or device, or one lies in the other.
    pub fn shares_a_lock_with(&self, other: &Self) -> bool {
        let meet = |ours: &NamedRange, theirs: &NamedRange| {
            ours.identity == theirs.identity && ours.route.min(theirs.route) == Route::Alias
        };
        let is_met = |ours| other.layers().flat_map(|it| &it.footprint.0).any(|theirs| meet(ours, theirs));
        // Those that only read never keep each other out.
        self.footprint.0.iter().any(is_met)
            || self.bases.iter().flat_map(|base| &base.footprint.0).any(|ours| {
                !other.spec.read_only && other.footprint.0.iter().any(|theirs| meet(ours, theirs))
            })
    }
}

/// The disks of these plans, in sets that one process must serve because their locks cover the same bytes,
/// or one has the backing files of another.
pub fn disks_served_together<'a>(plans: &[&'a Plan]) -> Vec<BTreeSet<&'a str>> {
    let ranges = || plans.iter().flat_map(|plan| plan.footprint.0.iter().map(|it| (it, plan.disk.as_str())));
    let guarded = ranges().filter(|(named, _)| named.route == Route::Alias);
    let guarded: BTreeMap<_, _> = guarded.map(|(named, disk)| (&named.identity, disk)).collect();
    let mut pairs: BTreeSet<_> =
        ranges().map(|(named, disk)| [disk, guarded.get(&named.identity).unwrap_or(&disk)]).collect();
    pairs.extend(plans.iter().flat_map(|plan| plan.bases.iter().map(|base| [&*plan.disk, &*base.disk])));
    let mut sets: Vec<BTreeSet<_>> = Vec::new();
    for pair in pairs {
        let joined = sets.extract_if(.., |set| pair.iter().any(|disk| set.contains(disk)));
        let joined = joined.flatten().chain(pair).collect();
        sets.push(joined);
    }
    sets
}
