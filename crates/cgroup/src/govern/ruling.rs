//! What the rules make of a cgroup.

use std::path::PathBuf;
use std::sync::Arc;

use iofair_names::Owner;
use iofair_sched::GroupSettings;

/// A cgroup that a rule names.
#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    /// An index into [`Rules::rules`](super::Rules::rules).
    pub rule: usize,
    pub group: String,
    pub path: PathBuf,
    /// As a child of the group. Cgroups whose owners have one name share it, as while a container is replaced.
    pub name: String,
    pub owner: Option<Arc<Owner>>,
    pub settings: GroupSettings,
    pub faults: Vec<String>,
    pub is_watched: bool,
    /// By a selector, and not by its path.
    pub is_selected: bool,
    /// It is never slowed.
    pub is_spared: bool,
    pub(super) inode: u64,
}

/// What the rules make of one cgroup.
#[derive(Clone, Default)]
pub struct Ruling {
    /// The nearest match of each rule, at or above it. The best comes first.
    pub matches: Vec<Arc<Match>>,
    /// Its own, or the nearest above.
    pub owner: Option<Arc<Owner>>,
    /// Some match that counts on some disk is not just watched.
    pub is_enforced: bool,
    pub is_spared: bool,
    /// Inside a pod: whether that must not be slowed.
    pub is_critical: Option<bool>,
}
