//! The capabilities that each of the daemon's processes keeps, of those that it was started with.

use rustix::thread::{
    CapabilitySet as Set, CapabilitySets, capabilities, remove_capability_from_bounding_set, set_capabilities,
};

/// Other users' images.
const FILES: Set = Set::DAC_OVERRIDE.union(Set::DAC_READ_SEARCH);
/// Setting an image's access time, staying out of memory reclaim, and pinned buffers.
pub const WORKER: Set = FILES.union(Set::FOWNER).union(Set::SYS_RESOURCE).union(Set::IPC_LOCK);
pub const UBLK_WORKER: Set = WORKER.union(Set::SYS_ADMIN);
/// Device-mapper tables.
pub const INSPECTOR: Set = FILES.union(Set::SYS_ADMIN);
/// Giving a socket to `socket-group`, and a saved policy to its owner.
pub const FILE_REQUESTS: Set = FILES.union(Set::CHOWN).union(Set::FOWNER);
/// Counting and holding other users' processes, promptly.
pub const AGENT: Set = FILES.union(Set::SYS_PTRACE).union(Set::KILL).union(Set::SYS_NICE);
/// What it passes on, and for itself a port below 1024.
pub const SUPERVISOR: Set =
    UBLK_WORKER.union(AGENT).union(FILE_REQUESTS).union(Set::SETPCAP).union(Set::NET_BIND_SERVICE);

/// Call it before any thread is started.
pub fn keep_only(kept: Set) -> std::io::Result<()> {
    // Only a process that could gain capabilities may do this.
    Set::all().difference(kept).iter().for_each(|it| _ = remove_capability_from_bounding_set(it));
    let own = capabilities(None)?;
    let [effective, permitted, inheritable] =
        [own.effective, own.permitted, own.inheritable].map(|set| set & kept);
    Ok(set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?)
}
