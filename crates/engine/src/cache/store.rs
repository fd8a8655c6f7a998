//! One volume's cache file, as slots of a page each.
//!
//! A slot is filled once and then only read, until its last holder lets go. So a write never changes what
//! the disk or a reader is using, and a kill never leaves half a write in a published slot.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::format::{Entry, HEADER_BYTES, entry_position, file_bytes, set_word, slot_position};
use crate::memory::{PAGE, Region, Span};

/// The file grows by this many slots at a time.
const GROWTH_SLOTS: usize = 64;
static ZEROES: [u8; (GROWTH_SLOTS + 1) * PAGE] = [0; (GROWTH_SLOTS + 1) * PAGE];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot(u32);

/// A store's file, on its way to another process.
#[derive(Serialize, Deserialize)]
pub(super) struct StoreFile {
    #[serde(with = "iofair_link::owned")]
    file: File,
    #[serde(with = "iofair_link::path::optional")]
    path: Option<PathBuf>,
}

pub(super) struct Store {
    file: Option<File>,
    /// The file stays there when this is dropped, if any slot is published.
    path: Option<PathBuf>,
    pub(super) header: Arc<Span>,
    mapping: Option<Span>,
    /// For each slot that the file has.
    holders: Vec<u32>,
    /// Lowest first, so that neighbouring pages tend to get neighbouring slots.
    free: BinaryHeap<Reverse<u32>>,
    capacity: usize,
    used: usize,
    /// Slots in use beyond a capacity that has shrunk.
    beyond_capacity: usize,
    published: usize,
    /// The file could not grow, and is not asked again until it has been emptied.
    cannot_grow: bool,
}

impl Store {
    /// Takes a file that has its header and no slots.
    pub(super) fn new(file: File, path: Option<PathBuf>) -> io::Result<Self> {
        file.set_len(HEADER_BYTES as u64)?;
        Self::open(StoreFile { file, path })
    }

    /// Takes another process's store, and returns its published slots, each with one holder.
    pub(super) fn take_over(file: StoreFile) -> io::Result<(Self, Vec<(Slot, Entry)>)> {
        let len = file.file.metadata()?.len() as usize;
        let (mapping, mut store) = (Region::of_file(&file.file, len, true)?, Self::open(file)?);
        let entry = |slot| Entry::unpack(mapping.load(entry_position(slot)));
        let entries: Vec<_> = (0..).take_while(|slot| file_bytes(slot + 1) <= len).map(entry).collect();
        store.holders = entries.iter().map(|entry| entry.is_some().into()).collect();
        let published: Vec<_> =
            (0..).zip(entries).filter_map(|(slot, entry)| Some((Slot(slot), entry?))).collect();
        (store.used, store.published, store.mapping) = (published.len(), published.len(), Some(mapping));
        store.set_capacity(store.holders.len());
        Ok((store, published))
    }

    pub(super) fn hand_over(mut self) -> StoreFile {
        StoreFile { file: self.file.take().expect("it has its file until now"), path: self.path.take() }
    }

    fn open(StoreFile { file, path }: StoreFile) -> io::Result<Self> {
        Ok(Self {
            header: Arc::new(Region::of_file(&file, HEADER_BYTES, true)?),
            file: Some(file),
            path,
            mapping: None,
            holders: Vec::new(),
            free: BinaryHeap::new(),
            capacity: 0,
            used: 0,
            beyond_capacity: 0,
            published: 0,
            cannot_grow: false,
        })
    }

    pub(super) fn set_capacity(&mut self, slots: usize) {
        self.capacity = slots;
        let (within, beyond) = self.holders.split_at(slots.min(self.holders.len()));
        self.free =
            (0..within.len() as u32).filter(|&slot| within[slot as usize] == 0).map(Reverse).collect();
        self.beyond_capacity = beyond.iter().filter(|&&holders| holders > 0).count();
        if self.beyond_capacity == 0 {
            self.truncate(slots);
        }
    }

    pub(super) fn capacity(&self) -> usize {
        if self.cannot_grow { self.holders.len().min(self.capacity) } else { self.capacity }
    }

    pub(super) fn used(&self) -> usize {
        self.used
    }

    pub(super) fn has_memory(&self) -> bool {
        !self.holders.is_empty() || self.cannot_grow
    }

    /// Gives the memory back, if no slot is in use.
    pub(super) fn shrink(&mut self) {
        if self.used == 0 {
            self.truncate(0);
            (self.free, self.cannot_grow) = (BinaryHeap::new(), false);
        }
    }

    /// A slot with one holder.
    pub(super) fn take(&mut self) -> Option<Slot> {
        if self.free.is_empty()
            && self.holders.len() < self.capacity()
            && let Err(error) = self.grow()
        {
            let (path, bytes) = (self.path.clone().unwrap_or_default(), self.holders.len() * PAGE);
            log::warn!(
                "the cache file {path:?} cannot grow beyond {bytes} bytes: {error}; make room in its folder, or \
                 lower cache-size"
            );
            self.cannot_grow = true;
        }
        let Reverse(slot) = self.free.pop()?;
        self.holders[slot as usize] = 1;
        self.used += 1;
        Some(Slot(slot))
    }

    pub(super) fn hold(&mut self, slot: Slot) {
        self.holders[slot.0 as usize] += 1;
    }

    pub(super) fn release(&mut self, Slot(slot): Slot) {
        self.holders[slot as usize] -= 1;
        if self.holders[slot as usize] > 0 {
            return;
        }
        self.used -= 1;
        if (slot as usize) < self.capacity {
            return self.free.push(Reverse(slot));
        }
        self.beyond_capacity -= 1;
        if self.beyond_capacity == 0 {
            self.truncate(self.capacity);
        }
    }

    /// From now on, a restart writes these bytes of the slot to the image.
    pub(super) fn publish(&mut self, slot: Slot, entry: &Entry) {
        self.published += 1;
        self.amend(slot, entry);
    }

    pub(super) fn amend(&self, slot: Slot, entry: &Entry) {
        set_word(self.mapping(), entry_position(slot.0 as usize), entry.pack());
    }

    pub(super) fn unpublish(&mut self, slot: Slot) {
        self.published -= 1;
        set_word(self.mapping(), entry_position(slot.0 as usize), Entry::NONE);
    }

    /// Some bytes of a slot. They stay the slot's for as long as it is held.
    pub(super) fn span(&self, slot: Slot, bytes: Range<usize>) -> Span {
        self.mapping().part(slot_position(slot.0 as usize) + bytes.start, bytes.len())
    }

    fn mapping(&self) -> &Span {
        self.mapping.as_ref().expect("a file with slots is mapped")
    }

    fn file(&self) -> &File {
        self.file.as_ref().expect("it has its file until it is handed over")
    }

    /// Writes the new slots, because touching a hole in a full filesystem would end the process.
    fn grow(&mut self) -> io::Result<()> {
        let slots = self.holders.len()..self.capacity.min(self.holders.len() + GROWTH_SLOTS);
        let (start, end) = (file_bytes(slots.start), file_bytes(slots.end));
        if self.mapping.as_ref().is_none_or(|mapping| mapping.len() < end) {
            self.mapping = Some(Region::of_file(self.file(), file_bytes(self.capacity), true)?);
        }
        self.file().write_all_at(&ZEROES[..end - start], start as u64)?;
        self.mapping().part(start, end - start).populate();
        self.holders.resize(slots.end, 0);
        self.free.extend(slots.map(|slot| Reverse(slot as u32)));
        Ok(())
    }

    fn truncate(&mut self, slots: usize) {
        if slots < self.holders.len() {
            self.holders.truncate(slots);
            // If this fails, the memory stays in use, and nothing else is amiss.
            let _ = self.file().set_len(file_bytes(slots) as u64);
        }
        if slots == 0 {
            self.mapping = None;
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Some(path) = self.path.as_ref().filter(|_| self.published == 0) {
            // The next start removes a file that is left with nothing in it.
            let _ = fs::remove_file(path);
        }
    }
}
