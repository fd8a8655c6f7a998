//! Reading and writing the kernel's small text files.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};

/// A file that is read again and again. Keeping it open makes that several times cheaper, and ties it to
/// one process or cgroup even if the name is reused.
pub struct KernelFile(File);

impl KernelFile {
    pub fn open(path: impl AsRef<Path>) -> io::Result<KernelFile> {
        File::open(path).map(KernelFile)
    }

    /// Reads the file in `slot`, or else opens it, and leaves it there if descriptors are plentiful.
    pub fn read_in(slot: &mut Option<KernelFile>, path: impl FnOnce() -> PathBuf) -> io::Result<String> {
        let file = slot.take().map_or_else(|| KernelFile::open(path()), Ok)?;
        let text = file.read();
        *slot = may_stay_open(&file.0).then_some(file);
        text
    }

    pub fn read(&self) -> io::Result<String> {
        const CHUNK_BYTES: usize = 4096;
        let mut text = Vec::new();
        loop {
            let mut chunk = [0; CHUNK_BYTES];
            let length = self.0.read_at(&mut chunk, text.len() as u64)?;
            text.extend_from_slice(&chunk[..length]);
            // The kernel hands out whole lines, so only a well-filled chunk can have a sequel.
            if length < CHUNK_BYTES / 2 {
                return Ok(String::from_utf8_lossy(&text).into_owned());
            }
        }
    }
}

/// There can be more cgroups and processes than descriptors, so files that are merely handy get only half of them.
/// The kernel gives out the lowest free number.
pub(super) fn may_stay_open(file: &impl AsRawFd) -> bool {
    static HALF: LazyLock<u64> =
        LazyLock::new(|| getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2);
    (file.as_raw_fd() as u64) < *HALF
}

/// Writes one value to a control file. The error keeps its number, for [`is_gone`].
pub fn write_setting(path: &Path, value: &str) -> io::Result<()> {
    OpenOptions::new().write(true).open(path)?.write_all(value.as_bytes())
}

/// Whether the cgroup, disk or process behind a file has vanished.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::ENXIO | libc::ESRCH))
}
