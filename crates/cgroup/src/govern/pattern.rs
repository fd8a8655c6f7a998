//! A cgroup path or glob, as typed in a policy.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use iofair_names::Exactness;
use serde::{Deserialize, Serialize};

use crate::kernel::Hierarchy;

const USUAL_ROOTS: [&str; 2] = ["/sys/fs/cgroup/blkio", "/sys/fs/cgroup"];
const WILDCARDS: [char; 3] = ['*', '?', '['];

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Pattern {
    /// Relative to the root.
    text: String,
    /// One for each level. `None` stands for any number of levels.
    parts: Vec<Option<glob::Pattern>>,
}

/// How many of a pattern's parts a path can have used up. A path is matched name by name, so depth costs nothing.
pub(super) type Positions = BTreeSet<usize>;

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> String {
        pattern.text
    }
}

impl TryFrom<String> for Pattern {
    type Error = glob::PatternError;

    fn try_from(text: String) -> Result<Pattern, Self::Error> {
        let mut names: Vec<_> = text.split('/').collect();
        // At the end it takes one level at least.
        names.extend((names.last() == Some(&"**")).then_some("*"));
        let part = |name| (name != "**").then(|| glob::Pattern::new(name)).transpose();
        Ok(Pattern { parts: names.into_iter().map(part).collect::<Result<_, _>>()?, text })
    }
}

impl Pattern {
    /// It may be written from the root of the tree, as in `/proc/PID/cgroup`, or as a folder.
    pub fn parse(typed: &str, hierarchy: &Hierarchy) -> Result<Pattern, String> {
        let path = Path::new(typed.trim());
        let mut roots = [hierarchy.root.as_path()].into_iter().chain(USUAL_ROOTS.map(Path::new));
        let inside = roots.find_map(|root| path.strip_prefix(root).ok()).unwrap_or(path);
        let mut parts = Vec::new();
        for part in inside.components() {
            match part {
                Component::Normal(name) => parts.push(name.to_string_lossy()),
                Component::ParentDir => {
                    return Err(format!("{typed:?} has \"..\"; write the path without it"));
                }
                _ => {}
            }
        }
        if parts.is_empty() {
            return Err(format!("{typed:?} is the root cgroup; write \"*\" for the cgroups below it"));
        }
        Pattern::try_from(parts.join("/"))
            .map_err(|error| format!("{typed:?} is not a valid glob: {}; write [[] for a bracket", error.msg))
    }

    /// At the root.
    pub(super) fn start(&self) -> Positions {
        self.onward(0).collect()
    }

    /// At a child of this name.
    pub(super) fn descend(&self, positions: &Positions, name: &str) -> Positions {
        let next = positions.iter().filter_map(|&at| match self.parts.get(at)? {
            Some(glob) => (glob.as_str() == name || glob.matches(name)).then_some(at + 1),
            None => Some(at),
        });
        next.flat_map(|at| self.onward(at)).collect()
    }

    pub(super) fn is_complete(&self, positions: &Positions) -> bool {
        positions.contains(&self.parts.len())
    }

    /// `**` may take no level.
    fn onward(&self, at: usize) -> impl Iterator<Item = usize> {
        at..=at + self.parts[at..].iter().take_while(|part| part.is_none()).count()
    }

    /// Of two patterns that match a cgroup, the more exact one has it.
    pub(super) fn exactness(&self) -> Exactness {
        let length = self.text.replace(WILDCARDS, "").len();
        if self.text.contains(WILDCARDS) { Exactness::PathGlob(length) } else { Exactness::Whole(length) }
    }

    /// What tells a match from the others: its path from the first wildcard on.
    pub(super) fn label(&self, cgroup: &str) -> String {
        let fixed = self.text.split('/').take_while(|part| !part.contains(WILDCARDS)).count();
        let parts: Vec<_> = cgroup.split('/').collect();
        parts[fixed.min(parts.len() - 1)..].join(":")
    }
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Version;

    fn parse(typed: &str) -> Result<Pattern, String> {
        Pattern::parse(typed, &Hierarchy { root: "/cg".into(), version: Version::V2 })
    }

    impl Pattern {
        fn matches(&self, cgroup: &str) -> bool {
            self.is_complete(&cgroup.split('/').fold(self.start(), |at, name| self.descend(&at, name)))
        }
    }

    #[test]
    fn two_stars_match_any_depth_and_a_name_is_never_a_glob() {
        let matches = |typed, cgroup: &str| parse(typed).unwrap().matches(cgroup);
        assert!(matches("a/**/b", "a/b") && matches("a/**/b", &format!("a/{}b", "b/".repeat(100_000))));
        assert!(matches("a/**", "a/b/c") && !matches("a/**", "a") && !matches("**/b", "b/c"));
        assert!(matches("a[1]", "a[1]") && matches("a*", "a[") && !matches("ab", "a*"));
    }

    #[test]
    fn every_usual_spelling_of_a_path_matches() {
        for typed in
            ["a/b", "/a/b/", "/cg/a/b", "/sys/fs/cgroup/a/b", "/sys/fs/cgroup/blkio/a//b", "*/?", "**/b"]
        {
            assert!(parse(typed).unwrap().matches("a/b"), "{typed}");
        }
        assert!(parse(r"machine-qemu\x2d*.scope").unwrap().matches(r"machine-qemu\x2d1.scope"));
        assert!(!parse("a*").unwrap().matches("a/b"));
        assert!(["/", "/cg", "a/../b", "a["].map(parse).iter().all(Result::is_err));
    }

    #[test]
    fn a_match_is_named_by_what_varies() {
        assert_eq!(parse("pods/*/app").unwrap().label("pods/7/app"), "7:app");
        assert_eq!(parse("system.slice/db.service").unwrap().label("system.slice/db.service"), "db.service");
    }
}
