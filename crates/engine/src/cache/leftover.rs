//! A cache file that no daemon is using.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use iofair_disk::{Image, descriptor_path};
use iofair_sched::Dispatch;
use rustix::fs::{Advice, fadvise};

use super::end_mark::EndMark;
use super::format::{
    CHANGE_COUNTER_AT, END_MARK_AT, Entry, HEADER_BYTES, Label, entry_position, file_bytes, slot_position,
};
use super::identity::nanos;
use super::tracker::Edit;
use crate::memory::PAGE;
use crate::offline::Offline;

/// A write-out goes in parts that take about this long, so that a slow disk is never taken for a hung one.
const PART_TIME: Duration = Duration::from_millis(250);
const FIRST_PART_PAGES: usize = 32;
const MOST_PART_PAGES: usize = 1024;

/// Called for each part of a write-out, with its size and the function that writes it.
pub(crate) type RunPart<'a> = &'a dyn Fn(Edit, &mut dyn FnMut() -> io::Result<()>) -> io::Result<()>;

/// Entries with their slots.
type Entries = [(Entry, usize)];

pub(crate) struct Leftover {
    file: File,
    pub(super) label: Label,
    /// The highest reading that its daemon's writes explain.
    pub(super) change_counter: u64,
    pub(super) end_mark: u64,
    /// Entries and their slots, in the order of their pages.
    entries: Vec<(Entry, usize)>,
}

impl Leftover {
    /// Fails with what is wrong with the file.
    pub(crate) fn read(file: File) -> Result<Self, String> {
        let header = read_header(&file)?;
        let (label, change_counter) = Label::from_header(&header)?;
        let end_mark = header.get(END_MARK_AT..).and_then(<[u8]>::first_chunk);
        let end_mark = end_mark.map_or(EndMark::NONE, |word| u64::from_ne_bytes(*word));
        let change_counter = change_counter.max(EndMark::time_of(end_mark).map_or(0, nanos));
        let len = (&file).seek(SeekFrom::End(0)).map_err(|error| error.to_string())?;
        // Of two for one page, either will do.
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
        Ok(Self { file, label, change_counter, end_mark, entries: entries.into_values().collect() })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Records how far our own writes can have moved the image's change counter.
    pub(super) fn explain(&self, change_counter: u64, end_mark: u64) {
        for (word, position) in [(change_counter, CHANGE_COUNTER_AT), (end_mark, END_MARK_AT)] {
            // If this fails, a later start may take our own writes for someone else's, and ask.
            let _ = self.file.write_all_at(&word.to_ne_bytes(), position as u64);
        }
    }

    /// Writes it to its image and flushes that. Returns the number of bytes.
    pub(crate) fn write_out(&self, image: &Image, run_part: RunPart) -> io::Result<u64> {
        if self.label.is_qcow2 {
            let mut image = Offline::new(&self.label.volume, image)?;
            return self.in_parts(run_part, &mut |part| {
                self.replay_part(part, |data, position| image.write(data, position)).and(image.flush())
            });
        }
        let mut cached = File::options().write(true).open(descriptor_path(&image.file))?;
        let end =
            self.label.offset.checked_add(self.entries.last().map_or(0, |(entry, _)| entry.range().end));
        if !end.is_some_and(|end| cached.seek(SeekFrom::End(0)).is_ok_and(|length| end <= length)) {
            return Err(io::Error::other("the image is shorter than they need"));
        }
        let bytes = self.in_parts(run_part, &mut |part| self.write_part(part, image, &cached))?;
        fadvise(&cached, 0, None, Advice::DontNeed)?;
        Ok(bytes)
    }

    fn in_parts(
        &self,
        run_part: RunPart,
        write: &mut dyn FnMut(&Entries) -> io::Result<()>,
    ) -> io::Result<u64> {
        let (mut rest, mut pages) = (&self.entries[..], FIRST_PART_PAGES);
        while !rest.is_empty() {
            let part;
            (part, rest) = rest.split_at(pages.min(rest.len()));
            let (began, bytes) = (Instant::now(), (part.len() * rustix::param::page_size()) as u64);
            run_part(Edit { bytes, is_inexact: true }, &mut || write(part))?;
            pages =
                if began.elapsed() < PART_TIME { MOST_PART_PAGES.min(2 * pages) } else { pages.div_ceil(2) };
        }
        Ok(self.entries.iter().map(|(entry, _)| entry.bytes.len() as u64).sum())
    }

    #[cfg(test)]
    pub(crate) fn is_of_qcow2(&self) -> bool {
        self.label.is_qcow2
    }

    /// Gives `write` each range of data and its position in the image, in order.
    #[cfg(test)]
    pub(crate) fn replay(&self, write: impl FnMut(&[u8], u64) -> io::Result<()>) -> io::Result<()> {
        self.replay_part(&self.entries, write)
    }

    fn write_part(&self, part: &[(Entry, usize)], image: &Image, cached: &File) -> io::Result<()> {
        let [first, last] = [part.first(), part.last()].map(|it| it.map_or(0..0, |(entry, _)| entry.range()));
        // The page cache takes any alignment and writes many pages at once. But it writes pages whole, and the
        // first and the last may hold sectors of a neighbour that is being served.
        let page = if image.direct_alignment.is_some() { rustix::param::page_size() as u64 } else { 1 };
        let inner = (self.label.offset + first.start).next_multiple_of(page)
            ..(self.label.offset + last.end) / page * page;
        self.replay_part(part, |data, position| {
            let index = |edge: u64| edge.saturating_sub(position).min(data.len() as u64) as usize;
            let (from, to) = (index(inner.start), index(inner.end.max(inner.start)));
            patch_sectors(image, &data[..from], position)?;
            cached.write_all_at(&data[from..to], position + from as u64)?;
            patch_sectors(image, &data[to..], position + to as u64)
        })?;
        cached.sync_data()
    }

    fn replay_part(
        &self,
        part: &[(Entry, usize)],
        mut write: impl FnMut(&[u8], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut run, mut entries) = (Vec::new(), part.iter().peekable());
        while let Some((entry, slot)) = entries.next() {
            let (filled, end) = (run.len(), entry.range().end);
            run.resize(filled + entry.bytes.len(), 0);
            self.file.read_exact_at(&mut run[filled..], (slot_position(*slot) + entry.bytes.start) as u64)?;
            let len = run.len() as u64;
            if len >= Dispatch::MAX_BYTES || entries.peek().is_none_or(|(next, _)| next.range().start != end)
            {
                write(&run, self.label.offset + end - len)?;
                run.clear();
            }
        }
        Ok(())
    }
}

/// As much of it as the file has.
pub(super) fn read_header(mut file: &File) -> Result<Vec<u8>, String> {
    let mut header = Vec::with_capacity(HEADER_BYTES);
    let read = file.rewind().and_then(|()| file.take(HEADER_BYTES as u64).read_to_end(&mut header));
    read.map(|_| header).map_err(|error| error.to_string())
}

/// Writes past the page cache, and changes no sector but those that `data` lies in.
fn patch_sectors(image: &Image, mut data: &[u8], mut position: u64) -> io::Result<()> {
    #[repr(align(4096))]
    struct Aligned([u8; PAGE]);

    let (mut buffer, sector_bytes) = (Aligned([0; PAGE]), image.alignment() as usize);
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
