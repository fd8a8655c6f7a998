//! Walks the cgroup tree, and finds the cgroups to count and limit and the rules that they come under.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Rules;
use crate::kernel::{Hierarchy, Version, children, has_word, is_root, processes};

/// A cgroup that a rule names.
#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    /// An index into [`Rules::rules`].
    pub rule: usize,
    pub path: PathBuf,
    /// As a child of the rule's group.
    pub name: String,
}

#[derive(Default)]
pub struct Survey {
    pub matches: Vec<Match>,
    /// Cgroups whose counters and limits do not overlap, each with the matches at or above it, best first.
    pub(super) units: Vec<(PathBuf, Vec<Match>)>,
    pub(super) folders: Vec<PathBuf>,
    /// The daemon's own cgroup, if it would have come under a rule.
    pub spared: Option<PathBuf>,
    own: Option<PathBuf>,
    names: BTreeSet<String>,
}

impl Survey {
    /// Changes nothing. `visit` sees each folder before it is listed.
    pub fn take(rules: &Rules, visit: &mut dyn FnMut(&Path)) -> Survey {
        let own = rules.spares_own_cgroup.then(Hierarchy::own).and_then(Result::ok).map(|own| own.root);
        let mut survey = Survey { own, names: rules.groups.keys().cloned().collect(), ..Survey::default() };
        survey.walk(rules, &rules.hierarchy.root, &[], visit);
        survey
    }

    /// Returns whether the cgroup is, or holds, one that must be told from its neighbours.
    fn walk(&mut self, rules: &Rules, path: &Path, above: &[Match], visit: &mut dyn FnMut(&Path)) -> bool {
        visit(path);
        self.folders.push(path.into());
        let here = self.match_here(rules, path);
        let matches = [&here[..], above].concat();
        let units_before = self.units.len();
        let below = children(path);
        let holds_distinct =
            below.iter().fold(false, |any, child| self.walk(rules, child, &matches, visit) | any);
        let is_own = self.own.as_deref() == Some(path);
        let is_unit = match rules.hierarchy.version {
            Version::V1 => true,
            Version::V2 if is_root(path) => true,
            Version::V2 if holds_distinct => false,
            // On v2 a cgroup covers all below it. Outsiders are told apart as far as the kernel counts them.
            Version::V2 if !matches.is_empty() || !has_word(&path.join("cgroup.subtree_control"), "io") => {
                self.units.truncate(units_before);
                true
            }
            Version::V2 => below.is_empty(),
        };
        if is_own && !is_root(path) {
            self.spared = (!matches.is_empty()).then(|| path.into());
        } else if is_unit {
            self.units.push((path.into(), matches));
        }
        is_own || holds_distinct || !here.is_empty()
    }

    fn match_here(&mut self, rules: &Rules, path: &Path) -> Vec<Match> {
        let inside = path.strip_prefix(&rules.hierarchy.root).unwrap_or(path).to_string_lossy();
        let mut found = Vec::new();
        for (index, rule) in rules.rules.iter().enumerate().filter(|_| !inside.is_empty()) {
            let patterns = rule.patterns.iter().filter(|pattern| pattern.matches(&inside));
            let Some(pattern) = patterns.max_by_key(|pattern| pattern.exactness()) else { continue };
            let mut name = format!("{}/{}", rule.group, pattern.label(&inside));
            if self.names.contains(&name) {
                name = format!("{}/:{}", rule.group, inside.replace('/', ":"));
            }
            self.names.insert(name.clone());
            found.push((Reverse(pattern.exactness()), Match { rule: index, path: path.into(), name }));
        }
        found.sort_by_key(|(exactness, _)| *exactness);
        self.matches.extend(found.iter().map(|(_, found)| found.clone()));
        found.into_iter().map(|(_, found)| found).collect()
    }

    /// The cgroups whose children need a controller for the sake of the matches, from the top down.
    pub(super) fn parents(&self, root: &Path) -> BTreeSet<PathBuf> {
        let governed = self.units.iter().filter(|(_, matches)| !matches.is_empty());
        let above = governed.flat_map(|(path, _)| path.ancestors().skip(1));
        above.filter(|path| path.starts_with(root)).map(Path::to_owned).collect()
    }

    /// A cgroup above a match that has processes, so that v2 gives its children no I/O controller.
    pub fn obstacle(&self, hierarchy: &Hierarchy, found: &Match) -> Option<PathBuf> {
        let mut above = found.path.ancestors().skip(1).filter(|path| path.starts_with(&hierarchy.root));
        let is_stuck = |path: &&Path| {
            !is_root(path)
                && !has_word(&path.join("cgroup.subtree_control"), "io")
                && !processes(path).is_empty()
        };
        above.find(is_stuck).filter(|_| hierarchy.version == Version::V2).map(Path::to_owned)
    }
}
