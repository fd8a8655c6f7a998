//! Open files in a message. Each is written as its index in a list that travels beside the bytes.
//!
//! Serde passes no context along, so the list belongs to the thread while it packs or unpacks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

thread_local! {
    static PACKED: RefCell<BTreeMap<RawFd, usize>> = const { RefCell::new(BTreeMap::new()) };
    static UNPACKED: RefCell<Vec<Option<Arc<File>>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn pack(
    message: &impl Serialize,
    send: impl FnOnce(&[u8], &[BorrowedFd]) -> io::Result<()>,
) -> io::Result<()> {
    let (body, mut files) = (rmp_serde::to_vec_named(message), Vec::from_iter(PACKED.take()));
    files.sort_by_key(|&(_, index)| index);
    // SAFETY: the message owns each descriptor, and is borrowed until `send` has returned.
    let files: Vec<_> = files.iter().map(|&(raw, _)| unsafe { BorrowedFd::borrow_raw(raw) }).collect();
    send(&body.map_err(crate::invalid)?, &files)
}

pub(crate) fn unpack<T: DeserializeOwned>(body: &[u8], files: Vec<OwnedFd>) -> io::Result<T> {
    UNPACKED.set(files.into_iter().map(|file| Some(Arc::new(file.into()))).collect());
    let message = rmp_serde::from_slice(body);
    UNPACKED.take();
    message.map_err(crate::invalid)
}

const MISSING: &str = "a file is missing from the message";

/// For `#[serde(with)]`: a descriptor that has one owner.
pub mod owned {
    use super::*;

    pub fn serialize<S: Serializer>(file: &impl AsFd, serializer: S) -> Result<S::Ok, S::Error> {
        let index = PACKED.with_borrow_mut(|files| {
            let next = files.len();
            *files.entry(file.as_fd().as_raw_fd()).or_insert(next)
        });
        index.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: From<OwnedFd>>(deserializer: D) -> Result<T, D::Error> {
        let index = usize::deserialize(deserializer)?;
        let file = UNPACKED.with_borrow_mut(|files| Arc::into_inner(files.get_mut(index)?.take()?));
        file.map(|file| OwnedFd::from(file).into()).ok_or_else(|| D::Error::custom(MISSING))
    }
}

/// For `#[serde(with)]`: a file that several parts of a message share, before and after.
pub mod shared {
    pub use super::owned::serialize;
    use super::*;

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<File>, D::Error> {
        let index = usize::deserialize(deserializer)?;
        UNPACKED.with_borrow(|files| files.get(index)?.clone()).ok_or_else(|| D::Error::custom(MISSING))
    }
}

/// An [`owned`] descriptor inside a collection.
#[derive(Debug, Serialize, Deserialize)]
#[serde(bound(serialize = "T: AsFd", deserialize = "T: From<OwnedFd>"))]
pub struct Passed<T = OwnedFd>(#[serde(with = "owned")] pub T);
