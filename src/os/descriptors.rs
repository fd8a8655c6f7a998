//! The limit on open files.

use rustix::process::{Resource, Rlimit};

/// Each volume and connection takes a descriptor, and the usual soft limit is 1024.
pub fn raise_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    if let Err(error) = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        log::warn!("cannot raise the limit on open files: {error}");
    }
}
