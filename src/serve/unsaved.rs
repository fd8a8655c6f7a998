//! The changes by `set` that the policy file lacks, and that a reload therefore drops.

use std::collections::BTreeSet;

use iofair::policy::{GroupKey, Policy};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Unsaved(BTreeSet<(String, GroupKey)>);

fn value(policy: &Policy, group: &str, key: GroupKey) -> Option<Vec<String>> {
    policy.groups.get(group).map(|group| key.show(&group.settings))
}

impl Unsaved {
    pub fn note(&mut self, group: &str, before: &Policy, after: &Policy) {
        let changed =
            GroupKey::ALL.into_iter().filter(|&key| value(before, group, key) != value(after, group, key));
        self.0.extend(changed.map(|key| (group.to_owned(), key)));
    }

    pub fn forget(&mut self, group: &str, keys: impl Iterator<Item = GroupKey>) {
        keys.for_each(|key| _ = self.0.remove(&(group.to_owned(), key)));
    }

    /// Returns a warning for each that the reloaded policy does not have.
    pub fn drop_for(&mut self, running: &Policy, reloaded: &Policy) -> Vec<String> {
        let warning = |(group, key): (String, GroupKey)| {
            let dropped =
                value(running, &group, key).filter(|it| Some(it) != value(reloaded, &group, key).as_ref())?;
            let (name, dropped) = (key.name(), dropped.join(","));
            Some(format!("group {group:?}: the reload drops {name}={dropped}, which was set without --save"))
        };
        std::mem::take(&mut self.0).into_iter().filter_map(warning).collect()
    }
}
