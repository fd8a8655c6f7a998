//! What a policy asks for, and why it may be refused.

use std::fmt::Display;
use std::path::PathBuf;

/// The stretch of a file or block device that one volume serves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ImageSpec {
    /// The volume's name, for messages.
    pub name: String,
    pub path: PathBuf,
    pub offset: u64,
    /// `None` for everything from `offset` on.
    pub size: Option<u64>,
    pub read_only: bool,
    /// A path on the disk that really holds it.
    pub disk: Option<PathBuf>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ImageError {
    /// The index of the volume at fault.
    pub volume: usize,
    /// The policy key to point at.
    pub key: &'static str,
    pub message: String,
    /// The policy is wrong. Otherwise the machine refused something, and may not next time.
    pub in_policy: bool,
}

/// One spec and its place among the others.
#[derive(Clone, Copy)]
pub(crate) struct Volume<'a> {
    pub index: usize,
    pub spec: &'a ImageSpec,
}

impl Volume<'_> {
    pub fn all(specs: &[ImageSpec]) -> impl Iterator<Item = Volume<'_>> {
        specs.iter().enumerate().map(|(index, spec)| Volume { index, spec })
    }

    /// A sentence whose subject is the volume's path.
    pub fn says(&self, predicate: impl Display) -> String {
        format!("volume {:?}: {} {predicate}", self.spec.name, self.spec.path.display())
    }

    pub fn wrong(&self, key: &'static str, predicate: impl Display) -> ImageError {
        ImageError { volume: self.index, key, message: self.says(predicate), in_policy: true }
    }

    pub fn refused(&self, predicate: impl Display) -> ImageError {
        ImageError { in_policy: false, ..self.wrong("path", predicate) }
    }
}
