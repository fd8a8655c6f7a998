//! A qcow2 file as `imago` sees it. Its reads pass the scheduler, and its writes only make drafts.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use imago::Storage;
use imago::io_buffers::{IoVector, IoVectorMut};
use imago::storage::drivers::CommonStorageHelper;
use iofair_disk::{Clusters, Image, Outline, Role};

use super::commit::{Commit, changed};
use super::thread::Reader;
use crate::backing::work::cut;
use crate::request::Failure;

/// Tables as they are in the file are kept up to this, to tell which parts of a draft need writing.
const STORED_BYTES: u64 = 4 << 20;

/// A cluster as it is to become.
pub(super) struct Draft {
    /// `None` if no table lies there yet.
    pub old: Option<(Role, Vec<u8>)>,
    pub new: Vec<u8>,
}

/// A read of compressed data. The reader's task makes it, so `imago` is asked twice: for the place, then with the bytes.
pub(super) enum CompressedRead {
    Wanted,
    At(Range<u64>),
    Given(Vec<u8>),
}

pub(super) struct TableFile {
    image: Image,
    clusters: Clusters,
    reader: Reader,
    outline: Option<Outline>,
    drafts: BTreeMap<u64, Draft>,
    stored: BTreeMap<u64, Vec<u8>>,
    oldest_first: VecDeque<u64>,
    pub compressed: Option<CompressedRead>,
    /// A size that `imago` sees in the header, and that the file does not have yet.
    pub coming_size: Option<u64>,
    /// The size of the tables that `imago` has read or made.
    pub table_bytes: u64,
    /// `imago` has freed a cluster. It would give that away at once, while the file still points at it.
    pub has_freed: bool,
    /// How the last read has failed, since `imago` hides some errors.
    pub failure: Option<Failure>,
}

impl TableFile {
    pub(super) fn new(image: Image, clusters: Clusters, reader: Reader) -> Self {
        let (outline, drafts, stored, oldest_first, compressed, coming_size, table_bytes, has_freed, failure) =
            Default::default();
        Self {
            image,
            clusters,
            reader,
            outline,
            drafts,
            stored,
            oldest_first,
            compressed,
            coming_size,
            table_bytes,
            has_freed,
            failure,
        }
    }

    pub(super) fn length(&self) -> io::Result<u64> {
        (&*self.image.file).seek(SeekFrom::End(0))
    }

    pub(super) fn outline(&mut self) -> io::Result<&mut Outline> {
        let outline = self.outline.take().map_or_else(|| self.read_outline(), Ok)?;
        Ok(self.outline.insert(outline))
    }

    /// The guest's data in this cluster is not `imago`'s to copy.
    pub(super) fn drop_draft(&mut self, cluster: u64) {
        self.drafts.remove(&cluster);
    }

    pub(super) fn commit(&mut self) -> io::Result<Commit> {
        let Some(outline) = &mut self.outline else { return Commit::plan(&self.drafts) };
        for Draft { old, new } in self.drafts.values() {
            if let Some((table @ (Role::L1Table | Role::RefcountTable), old)) = old {
                changed(old, new, size_of::<u64>())
                    .try_for_each(|at| outline.add_entries(*table, &new[at], u64::MAX))?;
            }
        }
        Commit::plan(&self.drafts)
    }

    /// The drafts are in the file now.
    pub(super) fn settle(&mut self) {
        let drafts = std::mem::take(&mut self.drafts);
        let may_have_moved = |draft: &Draft| match draft.old {
            Some((Role::Header, _)) => true,
            Some((Role::L1Table, _)) => self.has_freed,
            _ => false,
        };
        if drafts.values().any(may_have_moved) {
            return self.forget();
        }
        self.has_freed = false;
        drafts.into_iter().for_each(|(at, draft)| self.store(at, || draft.new));
    }

    pub(super) fn forget(&mut self) {
        (self.outline, self.drafts, self.stored, self.oldest_first, self.has_freed) = Default::default();
    }

    fn read_outline(&mut self) -> io::Result<Outline> {
        let (file, writes) = (Arc::clone(&self.image.file), !self.image.read_only);
        let outline =
            Outline::read(&mut |range| self.read_file(range), &|| (&*file).seek(SeekFrom::End(0)), writes)?;
        match outline.clusters == self.clusters {
            true => Ok(outline),
            false => Err(io::Error::other("was replaced while being opened; reload")),
        }
    }

    fn read_file(&mut self, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.reader.read(range).map_err(|failure| io::Error::other(*self.failure.insert(failure)))
    }

    fn read(&mut self, range: Range<u64>) -> io::Result<Vec<u8>> {
        match self.compressed.take() {
            Some(CompressedRead::Given(bytes)) if bytes.len() as u64 == range.end - range.start => {
                return Ok(bytes);
            }
            Some(_) => {
                self.compressed = Some(CompressedRead::At(range));
                return Err(io::ErrorKind::WouldBlock.into());
            }
            None => {}
        }
        let (unit, len) = (self.clusters.bytes, range.end - range.start);
        let is_table = len == unit && range.start.is_multiple_of(unit);
        self.table_bytes += len;
        let mut bytes = match self.stored.get(&range.start).filter(|_| is_table) {
            Some(stored) => stored.clone(),
            None => self.read_file(range.clone())?,
        };
        let is_new = is_table && !self.image.read_only && !self.stored.contains_key(&range.start);
        if is_new && self.outline()?.role(range.start).is_some() {
            self.outline()?.check_refcounts(range.start, &bytes)?;
            self.store(range.start, || bytes.clone());
        }
        for (&at, draft) in self.drafts.range(range.start / unit * unit..range.end) {
            let (from, to) = (at.max(range.start), (at + unit).min(range.end));
            let part = |start: u64| (from - start) as usize..(to - start) as usize;
            bytes[part(range.start)].copy_from_slice(&draft.new[part(at)]);
        }
        let size_field = bytes.get_mut(Outline::SIZE_FIELD).filter(|_| range.start == 0);
        size_field
            .zip(self.coming_size)
            .into_iter()
            .for_each(|(field, size)| field.copy_from_slice(&size.to_be_bytes()));
        Ok(bytes)
    }

    pub(super) fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let unit = self.clusters.bytes;
        for part in cut(offset..offset + bytes.len() as u64, unit) {
            let (at, within) = (part.start / unit * unit, |start: u64| {
                (part.start - start) as usize..(part.end - start) as usize
            });
            let mut draft = self.drafts.remove(&at).map_or_else(|| self.new_draft(at), Ok)?;
            draft.new[within(at)].copy_from_slice(&bytes[within(offset)]);
            if let (Some((Role::Header, old)), Some(_)) = (&draft.old, self.coming_size) {
                draft.new[Outline::SIZE_FIELD].copy_from_slice(&old[Outline::SIZE_FIELD]);
            }
            self.drafts.insert(at, draft);
        }
        Ok(())
    }

    fn new_draft(&mut self, at: u64) -> io::Result<Draft> {
        let Some(role) = self.outline()?.role(at) else {
            self.table_bytes += self.clusters.bytes;
            return Ok(Draft { old: None, new: vec![0; self.clusters.bytes as usize] });
        };
        self.oldest_first.retain(|&other| other != at);
        let old = self.stored.remove(&at).map_or_else(|| self.read_file(at..at + self.clusters.bytes), Ok)?;
        Ok(Draft { new: old.clone(), old: Some((role, old)) })
    }

    fn store(&mut self, at: u64, bytes: impl FnOnce() -> Vec<u8>) {
        if !self.stored.contains_key(&at) {
            // Drafts have the same room.
            while (self.stored.len() + self.drafts.len()) as u64 * self.clusters.bytes >= STORED_BYTES
                && let Some(oldest) = self.oldest_first.pop_front()
            {
                self.stored.remove(&oldest);
            }
            self.oldest_first.push_back(at);
        }
        self.stored.insert(at, bytes());
    }
}

#[derive(Clone)]
pub(super) struct SharedFile(Arc<(Mutex<TableFile>, CommonStorageHelper)>);

impl SharedFile {
    pub(super) fn new(file: TableFile) -> Self {
        Self(Arc::new((Mutex::new(file), CommonStorageHelper::default())))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, TableFile> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Its unsafe methods only ask their callers for alignment, of which it needs none.
impl Storage for SharedFile {
    fn size(&self) -> io::Result<u64> {
        self.lock().length()
    }

    unsafe fn pure_readv(&self, mut into: IoVectorMut<'_>, offset: u64) -> io::Result<()> {
        into.copy_from_slice(&self.lock().read(offset..offset + into.len())?);
        Ok(())
    }

    unsafe fn pure_writev(&self, from: IoVector<'_>, offset: u64) -> io::Result<()> {
        let write =
            |at: u64, slice: &io::IoSlice| self.lock().write(at, slice).map(|()| at + slice.len() as u64);
        from.into_inner().iter().try_fold(offset, write).map(drop)
    }

    /// `imago` only zeroes the rest of a data cluster, which the batch does itself.
    unsafe fn pure_write_zeroes(&self, _: u64, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    /// `imago` calls this before it frees a cluster.
    fn settle_writes(&self) -> io::Result<()> {
        self.lock().has_freed = true;
        Ok(())
    }

    unsafe fn invalidate_cache(&self) -> io::Result<()> {
        Ok(())
    }

    fn get_storage_helper(&self) -> &CommonStorageHelper {
        &self.0.1
    }
}

impl fmt::Display for SharedFile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("the image")
    }
}

impl fmt::Debug for SharedFile {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}
