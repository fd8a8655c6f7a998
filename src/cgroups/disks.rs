//! Looks for the disks that groups name, giving up on mounts that hang.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use iofair_cgroup::covered_disks;
use iofair_disk::{Device, LookThreads, Topology, look_at};

use crate::policy::Policy;

/// What is under the paths of the `disk` keys.
pub struct FoundDisks {
    /// Those on a mount that does not answer are missing.
    pub(super) by_path: BTreeMap<PathBuf, Result<Vec<Device>, String>>,
    /// For the groups that have such a path: the disks that each has had so far. `None` makes it an error.
    pub earlier: Option<BTreeMap<String, Vec<Device>>>,
    pub is_whole: bool,
}

impl FoundDisks {
    /// It gives up on a mount that is silent for `patience`.
    pub fn look(policy: &Policy, patience: Duration) -> io::Result<(Self, LookThreads)> {
        let cgroups = policy.groups.values().filter_map(|group| group.cgroups.as_ref());
        let paths: Vec<_> = cgroups.flat_map(|cgroups| cgroups.disks.clone()).collect();
        let (topology, copy) = (Topology::system(), paths.clone());
        let mounts = topology.mounts();
        let look =
            move |index| covered_disks(&topology, &copy[index..=index]).map_err(|error| error.to_string());
        let (found, threads) = look_at(paths.clone(), &mounts, patience, look)?;
        let is_whole = found.iter().all(Option::is_some);
        let by_path = paths.into_iter().zip(found).filter_map(|(path, found)| Some((path, found?))).collect();
        Ok((Self { by_path, earlier: None, is_whole }, threads))
    }
}
