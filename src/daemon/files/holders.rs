//! The requests for the record of who holds the volumes. It need not outlast a power cut, as its clients do not.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use tempfile::NamedTempFile;

const MOST_BYTES: u64 = 16 << 20;

/// Only a file of our own counts, as others may be able to write in its folder.
pub fn load(file: &Path) -> Option<String> {
    let opened =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(file).ok()?;
    opened.metadata().ok().filter(|it| it.is_file() && it.uid() == rustix::process::geteuid().as_raw())?;
    io::read_to_string(opened.take(MOST_BYTES)).ok()
}

pub fn save(file: &Path, text: Option<&str>) -> anyhow::Result<()> {
    let Some(text) = text else {
        return Ok(fs::remove_file(file)
            .or_else(|it| if it.kind() == ErrorKind::NotFound { Ok(()) } else { Err(it) })?);
    };
    let mut draft = NamedTempFile::with_prefix_in(".iofair-", file.parent().unwrap_or(file))?;
    draft.write_all(text.as_bytes())?;
    Ok(draft.persist(file).map(drop).map_err(|it| it.error)?)
}
