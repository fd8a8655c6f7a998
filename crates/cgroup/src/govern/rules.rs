//! What a policy says about cgroups.

use std::collections::BTreeMap;
use std::sync::Arc;

use iofair_disk::{Device, DeviceNumber};
use iofair_link::group::lineage;
use iofair_sched::GroupSettings;
use serde::{Deserialize, Serialize};

use super::{Match, Pattern};
use crate::kernel::Hierarchy;
use crate::traffic::{Bound, Limits, Speed};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rules {
    pub hierarchy: Hierarchy,
    /// Every group of the policy, by its full name.
    pub groups: BTreeMap<String, GroupSettings>,
    pub rules: Vec<Rule>,
    /// The daemon serves volumes, so its own cgroup must not be limited.
    pub spares_own_cgroup: bool,
}

/// One group's cgroups.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    pub group: String,
    pub patterns: Vec<Pattern>,
    pub each: GroupSettings,
    /// Empty for every disk.
    pub disks: Vec<Device>,
}

impl Rule {
    pub(super) fn covers(&self, disk: DeviceNumber) -> bool {
        self.disks.is_empty() || self.disks.iter().any(|device| device.number == disk)
    }
}

impl Rules {
    /// A rule's group, and those above it.
    pub(super) fn lineage<'a>(
        &'a self,
        rule: &'a Rule,
    ) -> impl Iterator<Item = (&'a String, &'a GroupSettings)> {
        lineage(&rule.group).filter_map(|name| self.groups.get_key_value(name))
    }

    /// The one of a cgroup's matches that counts on a disk.
    pub(super) fn best<'a>(
        &self,
        matches: &'a [Arc<Match>],
        disk: DeviceNumber,
    ) -> Option<(&'a Match, &Rule)> {
        let mut ruled = matches.iter().filter_map(|found| Some((&**found, self.rules.get(found.rule)?)));
        ruled.find(|(_, rule)| rule.covers(disk))
    }

    /// The most that the caps allow a cgroup that has them to itself.
    pub(super) fn caps(&self, matches: &[Arc<Match>], disk: DeviceNumber) -> Limits {
        let Some((_, rule)) = self.best(matches, disk) else { return Limits::default() };
        let settings = self.lineage(rule).map(|(_, settings)| settings).chain([&rule.each]);
        let bounds: Vec<_> = settings.flat_map(|settings| Bound::all(&settings.max)).collect();
        Limits::of(&Speed::from_fn(|flow| {
            let covering = bounds.iter().filter(|bound| bound.flows.contains(&flow));
            covering.map(|bound| bound.per_second).fold(f64::INFINITY, f64::min)
        }))
    }
}
