//! Gives groups and matches their ids, and builds each disk's tree of them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use iofair_disk::DeviceNumber;
use iofair_link::group::parent_name;
use iofair_sched::GroupSettings;

use super::units::Units;
use super::{Match, Rules};
use crate::tree::{Id, Node, Role, Tree};

#[derive(Default)]
pub struct Groups {
    /// Of groups and matches, by name.
    pub ids: BTreeMap<String, Id>,
    /// Each match's folder and settings, by name.
    pub matches: BTreeMap<String, (PathBuf, GroupSettings)>,
}

impl Groups {
    pub fn renew(&mut self, rules: &Rules, matches: Vec<Match>, mut new_id: impl FnMut() -> Id) {
        let each = |found: Match| (found.name, (found.path, rules.rules[found.rule].each));
        self.matches = matches.into_iter().map(each).collect();
        self.ids.retain(|name, _| rules.groups.contains_key(name) || self.matches.contains_key(name));
        for name in rules.groups.keys().chain(self.matches.keys()) {
            if !self.ids.contains_key(name) {
                self.ids.insert(name.clone(), new_id());
            }
        }
    }

    pub fn tree(&self, rules: &Rules, units: &Units, disk: DeviceNumber) -> Tree {
        let mut tree = Tree::default();
        let node = |name: &str, settings: GroupSettings| {
            let parent = parent_name(name).and_then(|parent| self.ids.get(parent).copied());
            Some((*self.ids.get(name)?, Node { parent, role: Role::Group, settings }))
        };
        for rule in rules.rules.iter().filter(|rule| rule.covers(disk)) {
            tree.0.extend(rules.lineage(rule).filter_map(|(name, settings)| node(name, *settings)));
        }
        for (id, unit) in units.iter() {
            let found =
                rules.best(&unit.matches, disk).and_then(|(found, rule)| node(&found.name, rule.each));
            let role = if found.is_some() { Role::Member } else { Role::Outsider };
            let parent = found.as_ref().map(|(id, _)| *id);
            tree.0.extend(found);
            tree.0.insert(id, Node { parent, role, settings: GroupSettings::default() });
        }
        tree
    }
}
