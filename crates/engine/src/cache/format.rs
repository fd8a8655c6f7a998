//! The cache file, version 1. Numbers are in the machine's byte order, as the file never outlives a boot.
//!
//! | Bytes | Hold |
//! |---|---|
//! | 0 to 16 | `MAGIC` |
//! | 16 to 24 | the version |
//! | 24 to 32 | the highest reading of the image's change counter that iofair's own writes can explain |
//! | 32 to 32,760 | the [`Label`] as JSON, then zeroes |
//! | 32,760 to 32,768 | zero, or a mark that tells when its process has ended; changes until then are explained too |
//! | from there on | blocks: a page of 512 [`Entry`]s, then the 512 slots of a page each that they describe |

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use super::identity::ImageIdentity;
use crate::memory::{PAGE, Span};

const MAGIC: &[u8; 16] = b"iofair cache\n\0\0\0";
const VERSION: u64 = 1;
pub(super) const CHANGE_COUNTER_AT: usize = 24;
const LABEL_AT: usize = 32;
pub(super) const HEADER_BYTES: usize = 8 * PAGE;
pub(super) const END_MARK_AT: usize = HEADER_BYTES - size_of::<u64>();
const ENTRY_BYTES: usize = size_of::<u64>();
const BLOCK_SLOTS: usize = PAGE / ENTRY_BYTES;

/// Whose writes a cache file holds.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Label {
    pub boot: String,
    pub volume: String,
    pub image: ImageIdentity,
    /// Where the volume starts in the image.
    pub offset: u64,
    /// Its pages are those of the disk inside the image.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_qcow2: bool,
}

impl Label {
    /// `None` if the names are too long for it.
    pub(super) fn header(&self, change_counter: u64) -> Option<Vec<u8>> {
        let label = serde_json::to_vec(self).ok()?;
        let header = [MAGIC, &VERSION.to_ne_bytes()[..], &change_counter.to_ne_bytes(), &label].concat();
        (header.len() < END_MARK_AT).then_some(header)
    }

    /// The label and the change counter's reading, or what is wrong with the file.
    pub(super) fn from_header(header: &[u8]) -> Result<(Self, u64), String> {
        let number = |at: usize| Some(u64::from_ne_bytes(*header.get(at..)?.first_chunk()?));
        let numbers =
            number(MAGIC.len()).zip(number(CHANGE_COUNTER_AT)).filter(|_| header.starts_with(MAGIC));
        let (version, change_counter) = numbers.ok_or("it is damaged")?;
        if version != VERSION {
            return Err(format!("it has version {version}, and this iofair reads version {VERSION}"));
        }
        let text = header[LABEL_AT..].split(|&byte| byte == 0).next().unwrap_or_default();
        Ok((serde_json::from_slice(text).map_err(|_| "it is damaged")?, change_counter))
    }
}

/// Which bytes of the volume a slot holds. It fits in one word, so a kill never leaves half of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub page: u64,
    pub bytes: Range<usize>,
}

impl Entry {
    /// The word of a slot that holds nothing to write out.
    pub(super) const NONE: u64 = 0;
    /// Volumes reach 2 PiB.
    pub(super) const PAGES: u64 = 1 << 39;

    pub(super) fn pack(&self) -> u64 {
        self.page << 25 | (self.bytes.start as u64) << 13 | self.bytes.end as u64
    }

    /// `None` for a word that `pack` never gives.
    pub(super) fn unpack(word: u64) -> Option<Self> {
        let bytes = (word >> 13 & 0xfff) as usize..(word & 0x1fff) as usize;
        (!bytes.is_empty() && bytes.end <= PAGE).then_some(Self { page: word >> 25, bytes })
    }

    /// In the volume.
    pub(super) fn range(&self) -> Range<u64> {
        let start = self.page * PAGE as u64;
        start + self.bytes.start as u64..start + self.bytes.end as u64
    }
}

/// Stores a word in one step, after all earlier stores and before all later ones.
pub(super) fn set_word(file: &Span, position: usize, word: u64) {
    file.atomic::<AtomicU64>(position).swap(word, Ordering::AcqRel);
}

pub(super) fn entry_position(slot: usize) -> usize {
    HEADER_BYTES + slot / BLOCK_SLOTS * (BLOCK_SLOTS + 1) * PAGE + slot % BLOCK_SLOTS * ENTRY_BYTES
}

pub(super) fn slot_position(slot: usize) -> usize {
    HEADER_BYTES + (slot + slot / BLOCK_SLOTS + 1) * PAGE
}

pub(super) fn file_bytes(slots: usize) -> usize {
    slots.checked_sub(1).map_or(HEADER_BYTES, |last| slot_position(last) + PAGE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_layout() {
        assert_eq!([0, 511, 512].map(entry_position), [32_768, 36_856, 2_134_016]);
        assert_eq!([0, 511, 512].map(slot_position), [36_864, 2_129_920, 2_138_112]);
        let last = Entry { page: Entry::PAGES - 1, bytes: 4095..4096 };
        for (entry, word) in [(Entry { page: 3, bytes: 512..4096 }, 0x640_1000), (last, u64::MAX - 0xfff)] {
            assert_eq!((entry.pack(), Entry::unpack(word)), (word, Some(entry)));
        }
        assert_eq!([Entry::NONE, 0x1001].map(Entry::unpack), [None, None]);

        let label =
            br#"{"boot":"b","volume":"v","image":{"device":1,"inode":2,"birth":3,"path":"/i"},"offset":4}"#;
        let header = [b"iofair cache\n\0\0\0", &1u64.to_ne_bytes()[..], &9u64.to_ne_bytes(), label].concat();
        let (read, change_counter) = Label::from_header(&header).unwrap();
        assert_eq!(read.header(change_counter), Some(header));
    }
}
