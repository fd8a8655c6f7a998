//! A cache file that no daemon is using.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use iofair_sched::Dispatch;
use rustix::fs::{Advice, fadvise};

use super::format::{Entry, HEADER_BYTES, Label, ODOMETER_AT, entry_position, file_bytes, slot_position};
use super::identity::reopening_path;

pub(crate) struct Leftover {
    file: File,
    pub(super) label: Label,
    /// The highest reading that its daemon's writes explain.
    pub(super) odometer: u64,
    /// Entries and their slots, by page. Of two for one page, either will do.
    entries: BTreeMap<u64, (Entry, usize)>,
}

impl Leftover {
    /// Fails with what is wrong with the file.
    pub(crate) fn read(file: File) -> Result<Self, String> {
        let mut header = Vec::new();
        (&file).take(HEADER_BYTES as u64).read_to_end(&mut header).map_err(|error| error.to_string())?;
        let (label, odometer) = Label::from_header(&header)?;
        let len = (&file).seek(SeekFrom::End(0)).map_err(|error| error.to_string())?;
        let mut entries = BTreeMap::new();
        for slot in 0.. {
            let mut word = [0; size_of::<u64>()];
            if file.read_exact_at(&mut word, entry_position(slot) as u64).is_err() {
                break;
            }
            let word = u64::from_ne_bytes(word);
            if word != Entry::NONE {
                let entry = Entry::unpack(word).filter(|_| file_bytes(slot + 1) as u64 <= len);
                let entry = entry.ok_or("it is damaged")?;
                entries.insert(entry.page, (entry, slot));
            }
        }
        Ok(Self { file, label, odometer, entries })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn explain(&self, odometer: u64) {
        // If this fails, a later start may take our own writes for someone else's, and ask.
        let _ = self.file.write_all_at(&odometer.to_ne_bytes(), ODOMETER_AT as u64);
    }

    /// Writes it to its image and flushes that. Returns the number of bytes.
    pub(super) fn write_out(&self, image: &File) -> io::Result<u64> {
        // Through the page cache, which takes any alignment and writes many pages at once.
        let mut image = File::options().write(true).open(reopening_path(image))?;
        let end = image.seek(SeekFrom::End(0))?;
        let last = self.entries.values().next_back().map_or(0, |(entry, _)| entry.range().end);
        if self.label.offset.checked_add(last).is_none_or(|needed| needed > end) {
            return Err(io::Error::other("the image is shorter than they need"));
        }
        let bytes = self.replay(|data, position| image.write_all_at(data, position))?;
        image.sync_data()?;
        fadvise(&image, 0, None, Advice::DontNeed)?;
        Ok(bytes)
    }

    /// Gives `write` each stretch of data and its position in the image, in order. Returns their length.
    pub(crate) fn replay(&self, mut write: impl FnMut(&[u8], u64) -> io::Result<()>) -> io::Result<u64> {
        let (mut stretch, mut total) = (Vec::new(), 0);
        let mut entries = self.entries.values().peekable();
        while let Some((entry, slot)) = entries.next() {
            let (filled, end) = (stretch.len(), entry.range().end);
            stretch.resize(filled + entry.bytes.len(), 0);
            self.file
                .read_exact_at(&mut stretch[filled..], (slot_position(*slot) + entry.bytes.start) as u64)?;
            let len = stretch.len() as u64;
            if len >= Dispatch::MAX_BYTES || entries.peek().is_none_or(|(next, _)| next.range().start != end)
            {
                write(&stretch, self.label.offset + end - len)?;
                total += len;
                stretch.clear();
            }
        }
        Ok(total)
    }
}
