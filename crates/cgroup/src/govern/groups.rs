//! Gives groups and matches their ids, and builds each disk's tree of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use iofair_disk::DeviceNumber;
use iofair_link::group::parent_name;
use iofair_sched::GroupSettings;

use super::cgroup_tree::CgroupTree;
use super::governed_cgroups::GovernedCgroups;
use super::{Match, Rules};
use crate::tree::{Id, Node, Role, Tree};

/// A match that has ended is shown for so long. If it is made anew meanwhile, its counters go on.
const SHOWN: Duration = Duration::from_secs(60);
const MOST_ENDED: usize = 1000;

#[derive(Default)]
pub struct Groups {
    /// Of groups and matches, by name.
    pub ids: BTreeMap<String, Id>,
    pub matches: BTreeMap<String, Match>,
    /// Those of the matches whose cgroups have gone, and since when.
    pub ended: BTreeMap<String, Instant>,
}

impl Groups {
    pub fn renew(&mut self, tree: &CgroupTree, matches: Vec<Match>, mut new_id: impl FnMut() -> Id) {
        let (rules, now) = (&tree.rules, Instant::now());
        let mut earlier = std::mem::take(&mut self.matches);
        for found in matches {
            // Of several with one name, the newest counts.
            if self.matches.get(&found.name).is_none_or(|other| other.inode <= found.inode) {
                self.matches.insert(found.name.clone(), found);
            }
        }
        for (name, found) in &self.matches {
            log_news(earlier.remove(name).as_ref(), found);
        }
        let has_ended = |found: &Match| {
            !tree.branches.contains_key(&found.inode)
                && !rules.groups.contains_key(&found.name)
                && rules.rules.iter().any(|rule| rule.group == found.group)
        };
        let since = |found: Match| (self.ended.get(&found.name).copied().unwrap_or(now), found);
        let mut ended: Vec<_> = earlier.into_values().filter(has_ended).map(since).collect();
        ended.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
        self.ended.clear();
        for (at, found) in ended.into_iter().take_while(|(at, _)| now - *at < SHOWN).take(MOST_ENDED) {
            self.ended.insert(found.name.clone(), at);
            self.matches.insert(found.name.clone(), found);
        }
        self.ids.retain(|name, _| rules.groups.contains_key(name) || self.matches.contains_key(name));
        for name in rules.groups.keys().chain(self.matches.keys()) {
            if !self.ids.contains_key(name) {
                self.ids.insert(name.clone(), new_id());
            }
        }
    }

    /// Whether a match that has ended has been shown for long enough.
    pub fn has_expired(&self, now: Instant) -> bool {
        self.ended.values().any(|at| now - *at >= SHOWN)
    }

    /// What is enforced. Watched groups are in it for their counters, with no settings.
    pub fn tree(&self, rules: &Rules, cgroups: &GovernedCgroups, disk: DeviceNumber) -> Tree {
        let mut tree = Tree::default();
        let node = |name: &str, parent: Option<&str>, settings: GroupSettings| {
            let parent = parent.and_then(|parent| self.ids.get(parent).copied());
            Some((*self.ids.get(name)?, Node { parent, role: Role::Group, settings }))
        };
        for rule in rules.rules.iter().filter(|rule| rule.covers(disk)) {
            let groups = rules.lineage(&rule.group);
            tree.0.extend(groups.filter_map(|(name, settings)| node(name, parent_name(name), settings)));
            let ended = self.ended.keys().filter(|name| self.matches[*name].group == rule.group);
            tree.0.extend(ended.filter_map(|name| node(name, Some(&rule.group), GroupSettings::default())));
        }
        for (id, cgroup) in cgroups.iter() {
            let found = rules.best(&cgroup.ruling, disk).and_then(|found| self.matches.get(&found.name));
            let role = match found {
                Some(found) if found.is_watched => Role::Bystander,
                Some(_) if cgroup.ruling.is_spared => Role::Protected,
                Some(_) => Role::Member,
                None if cgroup.ruling.is_spared || rules.watches_outsiders || cgroup.lacks_counters() => {
                    Role::Bystander
                }
                None => Role::Outsider,
            };
            let enforced =
                |found: &Match| if found.is_watched { GroupSettings::default() } else { found.settings };
            let found = found.and_then(|found| node(&found.name, Some(&found.group), enforced(found)));
            let parent = found.as_ref().map(|(id, _)| *id);
            tree.0.extend(found);
            tree.0.insert(id, Node { parent, role, settings: GroupSettings::default() });
        }
        tree
    }

    /// The groups and matches that have a latency target, enforced or not.
    pub fn timed(&self, rules: &Rules) -> BTreeSet<Id> {
        let all = rules.groups.iter().chain(self.matches.iter().map(|(name, found)| (name, &found.settings)));
        all.filter(|(_, it)| it.latency.is_some())
            .filter_map(|(name, _)| self.ids.get(name).copied())
            .collect()
    }
}

fn log_news(earlier: Option<&Match>, found: &Match) {
    let Match { name, path, owner, faults, .. } = found;
    let (earlier, is_told) =
        (earlier.filter(|it| it.inode == found.inode), found.is_selected || !faults.is_empty());
    if let Some(owner) = owner.as_ref().filter(|_| is_told && earlier.is_none()) {
        log::info!("group {name:?} is the {} {:?}, in {path:?}", owner.kind.name(), owner.name);
    }
    for fault in faults.iter().filter(|fault| earlier.is_none_or(|it| !it.faults.contains(fault))) {
        log::warn!("group {name:?}: {fault}");
    }
}
