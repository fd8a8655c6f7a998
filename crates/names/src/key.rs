//! What a cgroup's path gives in place of a name.

use std::path::PathBuf;

/// What a name is looked up by.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// With the runtime that the cgroup's name suggests.
    Container(Runtime, String),
    /// Its UID, or the hash of a static pod.
    Pod(String),
    /// The cgroup of a libvirt domain, and what libvirt has left of its name there.
    Domain(PathBuf, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Runtime {
    Docker,
    Podman,
}
