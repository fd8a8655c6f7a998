//! Reaches an open file by a path.

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

/// A link to the file, whatever has become of its name. It holds for as long as the descriptor stays open.
pub fn descriptor_path(file: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}
