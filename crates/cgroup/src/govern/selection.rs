//! Picks from the cgroup tree the cgroups to count and limit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use iofair_names::Key;

use super::cgroup_tree::CgroupTree;
use super::{Match, MatchSettings, Rules, health};
use crate::kernel::{Hierarchy, Version, has_word, is_root, processes};

/// Cgroups are given by their inodes.
#[derive(Default)]
pub struct Selection {
    pub matches: Vec<Match>,
    /// The daemon's own cgroup, if it would have come under a rule.
    pub spared: Option<PathBuf>,
    /// Those that were asked for names, and why each did not answer.
    pub sources: BTreeMap<String, Option<String>>,
    /// Cgroups whose counters and limits do not overlap. Parents come first.
    pub(super) cgroups: Vec<u64>,
    /// On v2, those whose children need a controller for the sake of the matches, from the top down.
    pub(super) parents: Vec<u64>,
}

impl Selection {
    /// Changes nothing. It waits so long for names, and with no time at all asks for none.
    pub fn take(rules: &Rules, match_settings: MatchSettings, patience: Duration) -> Selection {
        let tree = CgroupTree::once(rules, match_settings, patience);
        Selection { sources: tree.matcher.directory.sources.clone(), ..Selection::of(&tree) }
    }

    pub(super) fn of(tree: &CgroupTree) -> Selection {
        let (mut selection, is_v1) = (Selection::default(), tree.rules.hierarchy.version == Version::V1);
        let is_distinct = |inode: &u64| {
            let branch = &tree.branches[inode];
            let is_spared_pod = matches!(branch.place.key, Some(Key::Pod(_))) && branch.ruling.is_spared;
            tree.spared == Some(*inode) || branch.own_matches().count() > 0 || is_spared_pod
        };
        let must_split =
            ancestors(tree, tree.branches.keys().copied().filter(|it| !is_v1 && is_distinct(it)));
        let (mut order, mut waiting) = (Vec::new(), Vec::from_iter(tree.top));
        while let Some(inode) = waiting.pop() {
            health::note_progress();
            let Some(branch) = tree.branches.get(&inode) else { continue };
            selection.matches.extend(branch.own_matches().map(|found| Match::clone(found)));
            let is_flat = is_v1 || tree.kernel_root == Some(inode);
            // On v2 a cgroup covers all below it. Outsiders are told apart as far as the kernel counts them.
            let is_whole = !is_flat
                && !must_split.contains(&inode)
                && (branch.children.is_empty()
                    || !branch.ruling.matches.is_empty()
                    || !has_word(&branch.folder.handle().join("cgroup.subtree_control"), "io"));
            if tree.spared == Some(inode) {
                selection.spared = branch.ruling.is_enforced.then(|| branch.folder.path.clone());
            } else if is_flat || is_whole {
                selection.cgroups.push(inode);
            }
            if !is_whole {
                order.push(inode);
                waiting.extend(branch.children.values().rev());
            }
        }
        let governed =
            selection.cgroups.iter().copied().filter(|it| !is_v1 && tree.branches[it].ruling.is_enforced);
        let parents = ancestors(tree, governed);
        order.retain(|inode| parents.contains(inode));
        Selection { parents: order, ..selection }
    }

    /// A cgroup above a match that has processes, so that v2 gives its children no I/O controller.
    pub fn obstacle(&self, hierarchy: &Hierarchy, found: &Match) -> Option<PathBuf> {
        let mut above = found.path.ancestors().skip(1).filter(|path| path.starts_with(&hierarchy.root));
        let is_stuck = |path: &&Path| {
            hierarchy.version == Version::V2
                && !is_root(path)
                && !has_word(&path.join("cgroup.subtree_control"), "io")
                && !processes(path).is_empty()
        };
        above.find(is_stuck).map(Path::to_owned)
    }
}

fn ancestors(tree: &CgroupTree, inodes: impl Iterator<Item = u64>) -> BTreeSet<u64> {
    let mut found = BTreeSet::new();
    for mut inode in inodes {
        while let Some(parent) =
            tree.branches.get(&inode).and_then(|it| it.parent).filter(|it| found.insert(*it))
        {
            inode = parent;
        }
    }
    found
}
