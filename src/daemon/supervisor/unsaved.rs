//! The changes by `set` that the policy file lacks, and that a reload therefore drops.

use std::collections::BTreeSet;

use iofair::policy::{GroupKey, Mode, Policy};
use serde::{Deserialize, Serialize};

/// `None` stands for `mode`.
type Key = Option<GroupKey>;

/// By group, and with no name for the whole policy.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Unsaved(BTreeSet<(String, Key)>);

fn value(policy: &Policy, group: &str, key: Key) -> Option<String> {
    match key {
        Some(key) => policy.group_or_match(group).map(|group| key.show(&group.settings).join(",")),
        None => Some(policy.mode_of(group).name().to_owned()),
    }
}

impl Unsaved {
    pub fn note(&mut self, group: &str, before: &Policy, after: &Policy) {
        let keys = GroupKey::ALL.into_iter().map(Some).chain([None]);
        let changed = keys.filter(|&key| value(before, group, key) != value(after, group, key));
        self.0.extend(changed.map(|key| (group.to_owned(), key)));
    }

    pub fn forget(&mut self, group: &str, keys: impl Iterator<Item = Key>) {
        keys.for_each(|key| _ = self.0.remove(&(group.to_owned(), key)));
    }

    /// Returns a warning for each that the reloaded policy does not have.
    pub fn drop_for(&mut self, running: &Policy, reloaded: &Policy) -> Vec<String> {
        let warning = |(group, key): (String, Key)| {
            let dropped =
                value(running, &group, key).filter(|it| Some(it) != value(reloaded, &group, key).as_ref())?;
            let owner = if group.is_empty() { String::new() } else { format!("group {group:?}: ") };
            let name = key.map_or(Mode::KEY, GroupKey::name);
            Some(format!("{owner}the reload drops {name}={dropped}, which was set without --save"))
        };
        std::mem::take(&mut self.0).into_iter().filter_map(warning).collect()
    }
}
