//! A record's file: a [`Header`], then one [`Change`] a line, in JSON. Its owner holds a lock on it for life, so
//! one that can be locked was left by a process that died.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use super::change::{Change, Changes};

const VERSION: u32 = 1;
pub const EXTENSION: &str = "undo";

#[derive(Serialize, Deserialize, PartialEq)]
pub struct Header {
    version: u32,
    /// Kernel settings end with the boot, even if the folder does not.
    pub boot: String,
}

impl Header {
    pub fn current() -> Header {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Header { version: VERSION, boot: boot.trim().into() }
    }
}

pub struct RecordFile {
    pub path: PathBuf,
    file: File,
    pub lines: usize,
}

impl RecordFile {
    /// Writes it whole in one step, in `folder` or, if that is full, in its spare. Returns it locked.
    pub fn save(folder: &Path, name: &Path, changes: &Changes) -> io::Result<RecordFile> {
        let mut text = Vec::new();
        add_line(&mut text, &Header::current())?;
        changes.iter().try_for_each(|change| add_line(&mut text, change))?;
        let save_in = |folder: &Path, other: &Path| {
            make_private(folder)?;
            let (path, draft) = (folder.join(name), folder.join(name).with_extension("new"));
            let mut file =
                OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            flock(&file, FlockOperation::LockExclusive)?;
            file.write_all(&text).inspect_err(|_| drop(fs::remove_file(&draft)))?;
            fs::rename(draft, &path)?;
            let _ = fs::remove_file(other.join(name));
            io::Result::Ok(RecordFile { path, file, lines: changes.iter().count() })
        };
        let spare = spare_of(folder);
        save_in(folder, &spare).or_else(|error| match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                save_in(&spare, folder).or(Err(error))
            }
            _ => Err(error),
        })
    }

    /// After an error its last line may be torn, and nothing more may be added.
    pub fn append(&mut self, changes: &[Change]) -> io::Result<()> {
        let mut text = Vec::new();
        changes.iter().try_for_each(|change| add_line(&mut text, change))?;
        self.lines += changes.len();
        self.file.write_all(&text)
    }
}

fn add_line(text: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *text, value)?;
    text.write_all(b"\n")
}

/// A last line that was cut short is skipped: its change had not been made yet.
pub fn load(text: &str) -> Result<Changes, String> {
    let (mut lines, mut changes) = (text.lines(), Changes::default());
    match serde_json::from_str::<Header>(lines.next().unwrap_or_default()) {
        Ok(Header { version, .. }) if version != VERSION => {
            return Err(format!(
                "it has version {version}; run `iofair restore` of the release that wrote it"
            ));
        }
        Ok(header) if header != Header::current() => {}
        Ok(_) => lines.filter_map(|line| serde_json::from_str(line).ok()).for_each(|it| changes.add(it)),
        Err(error) => return Err(format!("{error}; remove it")),
    }
    Ok(changes)
}

/// Where records go while `folder` is full: another filesystem that is in memory, and so cannot hang.
pub fn spare_of(folder: &Path) -> PathBuf {
    Path::new("/dev/shm").join(folder.file_name().unwrap_or_default())
}

pub fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    open_private(folder).map(drop)
}

/// Records name files to write to, so nobody else may be able to plant one.
pub fn open_private(folder: &Path) -> io::Result<File> {
    let file =
        OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_DIRECTORY).open(folder)?;
    let owner = file.metadata()?;
    if owner.uid() != rustix::process::geteuid().as_raw() || owner.mode() & 0o022 != 0 {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "the folder is not private to this user",
        ));
    }
    Ok(file)
}
