//! What is at a volume's path now, or may be created there.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::footprint::Identity;
use crate::{Cause, Device, ImageError, ImageSpec, Topology, shell_word};

pub(crate) struct Target {
    pub path: PathBuf,
    pub identity: Identity,
    pub device: Option<Device>,
    /// `None` if it is missing. For qcow2 it becomes what the guest sees.
    pub length: Option<u64>,
}

/// Reads the record of served images, when it is first needed.
pub(crate) type ServedPaths<'a> = dyn Fn() -> &'a io::Result<BTreeSet<PathBuf>> + 'a;

pub(crate) fn find(
    volume: &ImageSpec,
    topology: &Topology,
    history: &ServedPaths,
) -> Result<Target, ImageError> {
    let found = fs::canonicalize(&volume.path).and_then(|path| Ok((fs::metadata(&path)?, path)));
    let (metadata, path) = match found {
        Ok(found) => found,
        Err(error) if error.kind() == ErrorKind::NotFound => return find_place(volume, history()),
        Err(error) => {
            return Err(volume.error(Cause::Missing, "path", format_args!("cannot be reached: {error}")));
        }
    };
    let identity = Identity::of(&metadata);
    let device = match identity {
        Identity::Device(number) => {
            Some(topology.device(number).map_err(|e| volume.refused(format_args!("is unusable: {e}")))?)
        }
        _ if metadata.is_file() => None,
        _ => {
            let kind = describe(&metadata);
            return Err(volume.wrong("path", format_args!("is {kind}; name a file or a block device")));
        }
    };
    let length = device.as_ref().map_or(metadata.len(), |device| device.size_bytes);
    Ok(Target { path, identity, device, length: Some(length) })
}

fn describe(metadata: &Metadata) -> &'static str {
    match metadata.file_type() {
        kind if kind.is_dir() => "a directory",
        kind if kind.is_fifo() => "a named pipe",
        kind if kind.is_socket() => "a socket",
        _ => "a character device",
    }
}

/// Decides whether a missing image may be created, and where.
fn find_place(volume: &ImageSpec, history: &io::Result<BTreeSet<PathBuf>>) -> Result<Target, ImageError> {
    let given = &volume.path;
    let missing = |advice: &str| volume.error(Cause::Missing, "path", format_args!("does not exist{advice}"));
    if let Ok(target) = fs::read_link(given) {
        let target = target.display();
        return Err(missing(&format!(": it links to {target}, which is missing. Is its disk mounted?")));
    }
    let name = given.file_name().filter(|_| !given.as_os_str().as_bytes().ends_with(b"/"));
    let parent = given.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let folder = fs::canonicalize(parent).and_then(|folder| Ok((fs::metadata(&folder)?, folder)));
    let (Some(name), Ok((metadata, folder))) = (name, folder) else {
        return Err(missing(", nor does its folder. Mount its disk, or create the folder"));
    };
    let path = folder.join(name);
    if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
        return Err(missing(". Is the device attached? iofair creates no files in /dev"));
    }
    let history = match history.as_ref().map(|served| served.contains(given) || served.contains(&path)) {
        Ok(false) => None,
        Ok(true) => Some("iofair has served it before".to_owned()),
        Err(error) => Some(format!("iofair may have served it before ({error})")),
    };
    if let Some(history) = history {
        let quoted = shell_word(&given.to_string_lossy());
        return Err(volume.refused(format_args!(
            "is missing, and {history}. Is its disk mounted? To start afresh with a blank volume, \
             create an empty file there: install -m 600 /dev/null {quoted}"
        )));
    }
    if volume.size.is_none() {
        return Err(missing("; correct the path, or set `size` to have it created"));
    }
    let identity =
        Identity::Planned { filesystem: metadata.dev(), folder_inode: metadata.ino(), name: name.into() };
    Ok(Target { path, identity, device: None, length: None })
}
