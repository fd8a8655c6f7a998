//! How much of a policy one change looks at, and how long it waits.

use std::time::Duration;

/// A start waits this long even for a disk that does not answer, as that may only be flushing a cache.
const START_PATIENCE: Duration = Duration::from_secs(3);
/// A volume on a mount that is silent for longer fails, until the mount has answered.
pub const LOOK_PATIENCE: Duration = Duration::from_secs(1);
/// For a mount that has answered late, and for a start that has nothing else to serve.
pub const LATE_PATIENCE: Duration = Duration::from_secs(5);

/// One go at putting a policy in force.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub scope: Scope<'a>,
    pub mount_patience: Duration,
    /// For a disk that is known not to answer.
    pub disk_patience: Duration,
}

/// The volumes whose paths are looked at. The others stay as they are.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    All,
    Failed,
    /// Unless the policy no longer has this volume or snapshot, nothing changes if it cannot be served.
    One {
        name: &'a str,
        touches_cgroups: bool,
    },
}

impl Attempt<'_> {
    pub const RELOAD: Self =
        Self { scope: Scope::All, mount_patience: LOOK_PATIENCE, disk_patience: Duration::ZERO };
    pub const START: Self = Self { disk_patience: START_PATIENCE, ..Self::RELOAD };
}

impl<'a> Scope<'a> {
    pub fn only(self) -> Option<&'a str> {
        if let Self::One { name, .. } = self { Some(name) } else { None }
    }

    pub fn touches_cgroups(self) -> bool {
        !matches!(self, Self::One { touches_cgroups: false, .. })
    }
}
