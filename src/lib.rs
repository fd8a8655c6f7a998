//! Internal to iofair: what its commands share. Nothing here is a stable interface.
//!
//! [`policy`] reads and edits the policy's files, and [`cgroups`] checks their cgroups against this machine. [`control`]
//! is the protocol of the control socket, and [`status`] the figures that the daemon reports over it.

pub mod cgroups;
pub mod control;
pub mod os;
pub mod policy;
pub mod status;
pub mod table;
pub mod text;
pub mod units;

/// Wrong usage or a wrong policy. Anywhere in an error's chain, it makes the exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

impl Usage {
    pub fn caused(error: &anyhow::Error) -> bool {
        error.is::<Self>() || error.chain().any(|cause| cause.is::<Self>())
    }
}
