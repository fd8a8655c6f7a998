//! A cache file that no daemon is using.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use iofair_disk::Image;
use iofair_sched::Dispatch;
use rustix::fs::{Advice, fadvise};

use super::format::{Entry, HEADER_BYTES, Label, ODOMETER_AT, entry_position, file_bytes, slot_position};
use super::identity::reopening_path;
use crate::memory::PAGE;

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
    pub(crate) fn write_out(&self, image: &Image) -> io::Result<u64> {
        let mut cached = File::options().write(true).open(reopening_path(&image.file))?;
        let range = |(entry, _): &(Entry, usize)| entry.range();
        let [first, last] = [self.entries.values().next(), self.entries.values().next_back()]
            .map(|it| it.map_or(0..0, range));
        let Some(end) = self
            .label
            .offset
            .checked_add(last.end)
            .filter(|end| cached.seek(SeekFrom::End(0)).is_ok_and(|length| *end <= length))
        else {
            return Err(io::Error::other("the image is shorter than they need"));
        };
        // The page cache takes any alignment and writes many pages at once. But it writes pages whole, and the
        // first and the last may hold sectors of a neighbour that is being served.
        let page = if image.direct_alignment.is_some() { rustix::param::page_size() as u64 } else { 1 };
        let inner = (self.label.offset + first.start).next_multiple_of(page)..end / page * page;
        let bytes = self.replay(|data, position| {
            let index = |edge: u64| edge.saturating_sub(position).min(data.len() as u64) as usize;
            let (from, to) = (index(inner.start), index(inner.end.max(inner.start)));
            patch_sectors(image, &data[..from], position)?;
            cached.write_all_at(&data[from..to], position + from as u64)?;
            patch_sectors(image, &data[to..], position + to as u64)
        })?;
        cached.sync_data()?;
        fadvise(&cached, 0, None, Advice::DontNeed)?;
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

/// Writes past the page cache, and changes no sector but those that `data` lies in.
fn patch_sectors(image: &Image, mut data: &[u8], mut position: u64) -> io::Result<()> {
    #[repr(align(4096))]
    struct Aligned([u8; PAGE]);

    let (mut buffer, sector_bytes) = (Aligned([0; PAGE]), image.direct_alignment.unwrap_or(1) as usize);
    while !data.is_empty() {
        let (sector, skipped) = (&mut buffer.0[..sector_bytes], position as usize % sector_bytes);
        let (part, rest) = data.split_at(data.len().min(sector_bytes - skipped));
        if part.len() < sector_bytes {
            image.file.read_exact_at(sector, position - skipped as u64)?;
        }
        sector[skipped..][..part.len()].copy_from_slice(part);
        image.file.write_all_at(sector, position - skipped as u64)?;
        (data, position) = (rest, position + part.len() as u64);
    }
    Ok(())
}
