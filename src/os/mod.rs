//! What the commands need of the operating system, whatever the policy says.

pub mod accounts;
pub mod cache_folders;
pub mod descriptors;
pub mod exchange;
pub mod runtime;
pub mod signals;
pub mod socket;
