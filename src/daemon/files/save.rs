//! Replaces the policy file's text, keeping its links, owner, mode and attributes.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::XattrFlags;
use tempfile::NamedTempFile;

/// The kernel's limit on a list of attribute names, and on one value.
const ATTRIBUTE_BYTES: usize = 64 << 10;

/// New text that is ready to take a file's place. Dropped, it leaves no trace.
pub struct Replacement {
    /// With links resolved.
    path: PathBuf,
    original: File,
    text: String,
    /// `None` where no other file can stand in: one with hard links, or whose folder or owner is not ours.
    copy: Option<NamedTempFile>,
}

impl Replacement {
    pub fn prepare(path: &Path, text: String) -> anyhow::Result<Self> {
        let path = fs::canonicalize(path)?;
        let original = OpenOptions::new().read(true).write(true).open(&path)?;
        let copy = match (original.metadata()?.nlink() == 1).then(|| write_copy(&path, &original, &text)) {
            Some(Err(error))
                if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) =>
            {
                None
            }
            copy => copy.transpose()?,
        };
        Ok(Self { path, original, text, copy })
    }

    pub fn commit(mut self) -> io::Result<()> {
        match self.copy.take().map(|copy| copy.persist(&self.path)) {
            Some(Ok(_)) => {
                sync_folder_of(&self.path);
                Ok(())
            }
            // Busy means a mount point, as when a container is given this one file.
            Some(Err(refusal)) if refusal.error.kind() != ErrorKind::ResourceBusy => Err(refusal.error),
            _ => self.overwrite(),
        }
    }

    /// Keeps the file whole at each step: it first grows by blank lines, which is what a full disk
    /// refuses, and then takes the text in one write.
    fn overwrite(&self) -> io::Result<()> {
        let (old_bytes, new_bytes) = (self.original.metadata()?.len(), self.text.len() as u64);
        let blank = |bytes: u64| vec![b'\n'; bytes as usize];
        if let Err(error) = self.original.write_all_at(&blank(new_bytes.saturating_sub(old_bytes)), old_bytes)
        {
            self.original.set_len(old_bytes)?;
            return Err(error);
        }
        let padded = [self.text.as_bytes(), &blank(old_bytes.saturating_sub(new_bytes))].concat();
        self.original.write_all_at(&padded, 0)?;
        self.original.set_len(new_bytes)?;
        self.original.sync_all()
    }
}

/// The change is made by then, and cannot be reported as failed.
pub fn sync_folder_of(path: &Path) {
    if let Some(Err(error)) = path.parent().map(|folder| File::open(folder)?.sync_all()) {
        log::warn!("the saved policy may not survive a power cut: {error}");
    }
}

fn write_copy(path: &Path, original: &File, text: &str) -> io::Result<NamedTempFile> {
    let mut copy = NamedTempFile::with_prefix_in(".iofair-", path.parent().unwrap_or(path))?;
    let meta = original.metadata()?;
    fchown(&copy, Some(meta.uid()), Some(meta.gid()))?;
    copy.as_file().set_permissions(meta.permissions())?;
    // Access lists and security labels. Those that only the kernel may set are its own business.
    let (mut names, mut value) = (vec![0; ATTRIBUTE_BYTES], vec![0; ATTRIBUTE_BYTES]);
    let listed = rustix::fs::flistxattr(original, &mut names[..]).unwrap_or(0);
    for name in names[..listed].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        if let Ok(length) = rustix::fs::fgetxattr(original, name, &mut value[..]) {
            let _ = rustix::fs::fsetxattr(&copy, name, &value[..length], XattrFlags::empty());
        }
    }
    copy.write_all(text.as_bytes())?;
    copy.as_file().sync_all()?;
    Ok(copy)
}
