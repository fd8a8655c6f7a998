//! What a policy says about cgroups.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use iofair_disk::{Device, DeviceNumber};
use iofair_link::group::lineage;
use iofair_names::{Kind, Selector, Sources};
use iofair_sched::GroupSettings;
use serde::{Deserialize, Serialize};

use super::ruling::Ruling;
use super::{Match, Pattern};
use crate::kernel::{Folder, Hierarchy};
use crate::traffic::{Bound, Limits, Speed};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rules {
    pub hierarchy: Hierarchy,
    /// Every group of the policy, by its full name.
    pub groups: BTreeMap<String, GroupSettings>,
    pub rules: Vec<Rule>,
    /// The daemon serves volumes, so its own cgroup must not be limited.
    pub spares_own_cgroup: bool,
    /// The groups whose settings are not enforced.
    #[serde(default)]
    pub watched: BTreeSet<String>,
    /// Those in no group follow the whole policy's mode.
    #[serde(default)]
    pub watches_outsiders: bool,
    /// By the name of the match.
    #[serde(default)]
    pub tables: BTreeMap<String, MatchTable>,
    /// `None` for the usual ones.
    #[serde(default)]
    pub container_sockets: Option<Vec<OsString>>,
}

/// What the policy says of one match.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MatchTable {
    pub settings: GroupSettings,
    /// Those that it sets. The rest is as in `each`.
    pub keys: Vec<String>,
    pub is_watched: Option<bool>,
}

/// One group's cgroups.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    pub group: String,
    pub patterns: Vec<Pattern>,
    #[serde(default)]
    pub selectors: Vec<Selector>,
    #[serde(default)]
    pub is_self_service: bool,
    pub each: GroupSettings,
    /// Empty for every disk.
    pub disks: Vec<Device>,
}

impl Rule {
    pub fn needs_names(&self) -> bool {
        self.selectors.iter().any(|it| it.key.kind() != Kind::Unit)
    }

    pub(super) fn covers_all(&self, other: &Rule) -> bool {
        self.disks.is_empty()
            || !other.disks.is_empty() && other.disks.iter().all(|disk| self.covers(disk.number))
    }

    pub(super) fn covers(&self, disk: DeviceNumber) -> bool {
        self.disks.is_empty() || self.disks.iter().any(|device| device.number == disk)
    }
}

impl Rules {
    pub(super) fn sources(&self) -> Sources {
        let selectors = self.rules.iter().flat_map(|rule| &rule.selectors);
        Sources {
            container_sockets: self
                .container_sockets
                .as_ref()
                .map(|all| all.iter().map(Into::into).collect()),
            selected: selectors.map(|it| it.key.kind()).collect(),
        }
    }

    /// Whether some of them match by a name that is not in a cgroup's path.
    pub(super) fn needs_names(&self) -> bool {
        self.rules.iter().any(Rule::needs_names)
    }

    pub(super) fn selects(&self, kind: Kind) -> bool {
        self.rules.iter().flat_map(|rule| &rule.selectors).any(|it| it.key.kind() == kind)
    }

    pub(super) fn has_watched(&self) -> bool {
        self.rules.iter().any(|rule| self.watched.contains(&rule.group))
            || self.tables.values().any(|table| table.is_watched == Some(true))
    }

    /// A cgroup's path from the top. Bytes that are not UTF-8 are spelled out, so that names stay apart.
    pub(super) fn inside(&self, folder: &Folder) -> String {
        let path = folder.path.strip_prefix(&self.hierarchy.root).unwrap_or(&folder.path);
        let chunks = path.as_os_str().as_bytes().utf8_chunks();
        chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
    }

    /// A group and those above it, each with the settings that are enforced.
    pub(super) fn lineage<'a>(&'a self, group: &'a str) -> impl Iterator<Item = (&'a str, GroupSettings)> {
        let enforced = |name| self.groups.get(name).filter(|_| !self.watched.contains(name)).copied();
        lineage(group).map(move |name| (name, enforced(name).unwrap_or_default()))
    }

    /// The one of a cgroup's matches that counts on a disk.
    pub(super) fn best<'a>(&self, ruling: &'a Ruling, disk: DeviceNumber) -> Option<&'a Match> {
        let covers = |found: &&Match| self.rules.get(found.rule).is_some_and(|rule| rule.covers(disk));
        ruling.matches.iter().map(|found| &**found).find(covers)
    }

    /// The most that the caps allow a cgroup that has them to itself.
    pub(super) fn caps(&self, ruling: &Ruling, disk: DeviceNumber) -> Limits {
        let Some(found) = self.best(ruling, disk).filter(|found| !found.is_watched && !ruling.is_spared)
        else {
            return Limits::default();
        };
        let settings = self.lineage(&found.group).map(|(_, settings)| settings).chain([found.settings]);
        let bounds: Vec<_> = settings.flat_map(|settings| Bound::all(&settings.max)).collect();
        Limits::of(&Speed::from_fn(|flow| {
            let covering = bounds.iter().filter(|bound| bound.flows.contains(&flow));
            covering.map(|bound| bound.per_second).fold(f64::INFINITY, f64::min)
        }))
    }
}
