//! What a policy asks for, and why it may be refused.

use std::fmt::Display;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The range of a file or block device that one volume serves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageSpec {
    /// The volume's name, for messages.
    pub name: String,
    #[serde(with = "iofair_link::path")]
    pub path: PathBuf,
    pub offset: u64,
    /// `None` for everything from `offset` on.
    pub size: Option<u64>,
    pub read_only: bool,
    /// A path on the disk that really holds it.
    #[serde(with = "iofair_link::path::optional")]
    pub disk: Option<PathBuf>,
    /// `None` is raw, with a warning if it looks like something else.
    #[serde(default)]
    pub format: Option<Format>,
    /// Where backing files may lie, besides the image's own folder.
    #[serde(default, with = "iofair_link::path::list")]
    pub backing_folders: Vec<PathBuf>,
    /// Another daemon may have it open too, while a VM moves between them.
    #[serde(default)]
    pub is_shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Raw,
    Qcow2,
}

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct ImageError {
    /// The policy key to point at.
    pub key: String,
    pub message: String,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The policy is wrong.
    Policy,
    /// Either that, or the image or its disk is not yet as the policy expects.
    Missing,
    /// The machine refused something, and may not next time.
    Refused,
    /// The filesystem or device did not answer in time.
    Silent,
}

impl ImageSpec {
    pub(crate) fn is_qcow2(&self) -> bool {
        self.format == Some(Format::Qcow2)
    }

    /// A sentence whose subject is the volume's path.
    pub(crate) fn says(&self, predicate: impl Display) -> String {
        format!("volume {:?}: {} {predicate}", self.name, self.path.display())
    }

    pub(crate) fn error(&self, cause: Cause, key: &str, predicate: impl Display) -> ImageError {
        ImageError { key: key.to_owned(), message: self.says(predicate), cause }
    }

    pub(crate) fn wrong(&self, key: &str, predicate: impl Display) -> ImageError {
        self.error(Cause::Policy, key, predicate)
    }

    pub(crate) fn refused(&self, predicate: impl Display) -> ImageError {
        self.error(Cause::Refused, "path", predicate)
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use iofair_link::Link;

    use super::*;

    #[test]
    fn a_spec_reaches_another_process_whatever_its_paths() {
        let ((one, other), path) = (Link::pair().unwrap(), PathBuf::from(OsStr::from_bytes(b"/caf\xe9")));
        let (disk, backing_folders) = (Some(path.clone()), vec![path.clone()]);
        let spec = ImageSpec { path, disk, backing_folders, ..ImageSpec::default() };
        one.send(&spec).unwrap();
        assert_eq!(other.receive::<ImageSpec>().unwrap(), spec);
    }
}
