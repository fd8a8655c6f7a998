//! Picks from the cgroup tree the cgroups to count and limit.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::cgroup_tree::CgroupTree;
use super::watcher::Watcher;
use super::{Match, Rules, health};
use crate::kernel::{Hierarchy, Version, has_word, is_root, processes};

/// Cgroups are given by their inodes.
#[derive(Default)]
pub struct Survey {
    pub matches: Vec<Match>,
    /// The daemon's own cgroup, if it would have come under a rule.
    pub spared: Option<PathBuf>,
    /// Cgroups whose counters and limits do not overlap. Parents come first.
    pub(super) units: Vec<u64>,
    /// On v2, those whose children need a controller for the sake of the matches, from the top down.
    pub(super) parents: Vec<u64>,
}

impl Survey {
    /// Changes nothing.
    pub fn take(rules: &Rules) -> Survey {
        let mut tree = CgroupTree::new(Arc::new(rules.clone()), Watcher::default());
        tree.scan();
        Survey::of(&tree)
    }

    pub(super) fn of(tree: &CgroupTree) -> Survey {
        let (mut survey, is_v1) = (Survey::default(), tree.rules.hierarchy.version == Version::V1);
        let is_distinct =
            |inode: &u64| tree.spared == Some(*inode) || tree.branches[inode].own_matches().count() > 0;
        let must_split =
            ancestors(tree, tree.branches.keys().copied().filter(|it| !is_v1 && is_distinct(it)));
        let (mut order, mut waiting) = (Vec::new(), Vec::from_iter(tree.top));
        while let Some(inode) = waiting.pop() {
            health::note_progress();
            let Some(branch) = tree.branches.get(&inode) else { continue };
            survey.matches.extend(branch.own_matches().map(|found| Match::clone(found)));
            let is_flat = is_v1 || tree.kernel_root == Some(inode);
            // On v2 a cgroup covers all below it. Outsiders are told apart as far as the kernel counts them.
            let is_whole = !is_flat
                && !must_split.contains(&inode)
                && (branch.children.is_empty()
                    || !branch.matches.is_empty()
                    || !has_word(&branch.folder.handle().join("cgroup.subtree_control"), "io"));
            if tree.spared == Some(inode) {
                survey.spared = (!branch.matches.is_empty()).then(|| branch.folder.path.clone());
            } else if is_flat || is_whole {
                survey.units.push(inode);
            }
            if !is_whole {
                order.push(inode);
                waiting.extend(branch.children.values().rev());
            }
        }
        let governed =
            survey.units.iter().copied().filter(|it| !is_v1 && !tree.branches[it].matches.is_empty());
        let parents = ancestors(tree, governed);
        order.retain(|inode| parents.contains(inode));
        Survey { parents: order, ..survey }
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
