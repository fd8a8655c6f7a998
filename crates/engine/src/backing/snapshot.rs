//! What a volume held at one moment: a reflink of its file, or else the volume with copies of what it has changed.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

use super::waiting::{Condition, Semaphore};
use super::work::{all, cut, scratch};
use super::{Backing, FileRoute, Io, TaskResult, Work};
use crate::memory::{PAGE, Span};
use crate::request::{Extent, Failure, Kind};

/// The unit that is copied.
const CHUNK_BYTES: u64 = 64 << 10;
const COPYING_BYTES: u64 = 4 << 20;
/// A long change asks for holes, which need no copy, this far at a time.
const SURVEY_BYTES: u64 = 64 << 20;
const WORD: u64 = u64::BITS as u64;

/// What a restart must carry over.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SnapshotState {
    /// A bit for each chunk that is in the snapshot's file, by the word's number.
    kept: BTreeMap<u64, u64>,
    pub failure: Option<String>,
}

pub(crate) struct SnapshotStore {
    name: Arc<str>,
    size: u64,
    /// The reflink, or the volume itself.
    source: Rc<dyn Backing>,
    is_reflink: bool,
    /// The reflink, or the copies, which lie at their own offsets.
    file: FileRoute,
    pub state: RefCell<SnapshotState>,
    copying: RefCell<BTreeSet<u64>>,
    copy_budget: Semaphore,
    is_freeing: Cell<bool>,
    changed: Condition,
}

impl SnapshotStore {
    pub(crate) fn new(size: u64, source: Rc<dyn Backing>, is_reflink: bool, file: FileRoute) -> Self {
        let (state, copying, is_freeing, changed) = Default::default();
        let (name, copy_budget) = (Arc::clone(&file.file.0), Semaphore::new(COPYING_BYTES));
        Self { name, size, source, is_reflink, file, state, copying, copy_budget, is_freeing, changed }
    }

    /// Call it before another daemon changes the volume, as that keeps no copies for us.
    pub(crate) fn fail_unless_reflink(&self) {
        if !self.is_reflink {
            self.fail("its volume was handed to another daemon");
        }
    }

    /// Returns true once the volume has no more use for its file.
    pub(crate) fn close(&self) -> bool {
        self.state.borrow_mut().failure.get_or_insert_default();
        self.copying.borrow().is_empty() && !self.is_freeing.get()
    }

    pub(super) fn takes_room(&self) -> bool {
        !self.has_failed() || self.is_freeing.get()
    }

    /// Fails for good, and gives its room on the disk back.
    pub(super) async fn give_up(&self, io: &Io, why: &str) {
        if self.fail(why) {
            self.is_freeing.set(true);
            self.changed.until(|| self.copying.borrow().is_empty()).await;
            // A qcow2 file is somewhat longer than its disk. Whatever this leaves goes when the snapshot is removed.
            let _ = io.shared().run(&self.file, Work::bare(Kind::Trim, 0..self.size.saturating_mul(2))).await;
            self.is_freeing.set(false);
            self.changed.notify();
        }
        self.changed.until(|| !self.is_freeing.get()).await;
    }

    /// Copies what a change of the volume is about to replace, at the volume's expense. Only a cancellation fails it.
    pub(super) async fn keep(&self, io: &Io, range: Range<u64>) -> TaskResult {
        let range =
            range.start / CHUNK_BYTES * CHUNK_BYTES..range.end.next_multiple_of(CHUNK_BYTES).min(self.size);
        let io = io.uncounted();
        for part in cut(range, SURVEY_BYTES).take_while(|_| !self.is_reflink && !self.has_failed()) {
            if part.end - part.start > COPYING_BYTES {
                self.skip_holes(&io, part.clone()).await;
            }
            let wanted = cut(part, CHUNK_BYTES).filter(|chunk| !self.is_kept(chunk.start));
            match all(wanted.map(|chunk| {
                io.with_memory(&self.copy_budget, chunk.end - chunk.start, async |bytes| {
                    self.copy(&io, chunk, bytes).await
                })
            }))
            .await
            {
                Ok(_) => {}
                Err(Failure::Cancelled) => return Err(Failure::Cancelled),
                Err(failure) => self.give_up(&io, &format!("old data could not be kept, as {failure}")).await,
            }
        }
        Ok(0)
    }

    /// A hole that is not kept yet was one in the snapshot too, and is one in its file.
    async fn skip_holes(&self, io: &Io, mut range: Range<u64>) {
        let Ok(room) = scratch(PAGE as u64) else { return };
        let query = Work { kind: Kind::Extents, range: range.clone(), memory: vec![room.clone()] };
        let count = self.source.serve(io, query).await.unwrap_or(0);
        for extent in Extent::load_all(&room, count) {
            let end = range.start + u64::from(extent.len);
            let is_whole = |chunk: &Range<u64>| extent.is_hole() && chunk.end - chunk.start == CHUNK_BYTES;
            cut(range.start..end, CHUNK_BYTES).filter(is_whole).for_each(|chunk| self.note_kept(chunk.start));
            range.start = end;
        }
    }

    async fn copy(&self, io: &Io, chunk: Range<u64>, bytes: Span) -> TaskResult {
        self.changed.until(|| !self.copying.borrow().contains(&chunk.start)).await;
        if self.is_kept(chunk.start) || self.has_failed() {
            return Ok(0);
        }
        self.copying.borrow_mut().insert(chunk.start);
        let mut copied = self.source.serve(io, Work::transfer(Kind::Read, chunk.start, bytes.clone())).await;
        if copied.is_ok() && !is_zero(&bytes) {
            copied = io.run(&self.file, Work::transfer(Kind::Write, chunk.start, bytes)).await;
        }
        if copied.is_ok() {
            self.note_kept(chunk.start);
        }
        self.copying.borrow_mut().remove(&chunk.start);
        self.changed.notify();
        copied
    }

    async fn read(&self, io: &Io, work: Work) -> TaskResult {
        let piece = async |range: Range<u64>| {
            if !self.is_kept(range.start) {
                self.source.serve(io, work.part(range.clone())).await?;
            }
            // The volume does not wait for this read. But it keeps a chunk before it changes it.
            let kept = cut(range, CHUNK_BYTES).filter(|chunk| self.is_kept(chunk.start));
            all(kept.map(|chunk| io.run(&self.file, work.part(chunk)))).await
        };
        let mut rest = work.range.clone();
        let alike = std::iter::from_fn(|| {
            let run = self.first_run(rest.clone())?;
            rest.start = run.end;
            Some(run)
        });
        all(alike.map(piece)).await
    }

    async fn query(&self, io: &Io, work: Work) -> TaskResult {
        let Some(range) = self.first_run(work.range.clone()) else { return Ok(0) };
        let work = Work { range: range.clone(), ..work };
        if self.is_kept(range.start) {
            return io.run(&self.file, work).await;
        }
        let count = self.source.serve(io, work.clone()).await?;
        let is_unchanged = !self.is_kept(range.start) && self.first_run(range.clone()) == Some(range.clone());
        // What is in doubt counts as data.
        let doubtful = Extent::new(work.len().min(CHUNK_BYTES - range.start % CHUNK_BYTES) as u32, false);
        Ok(if is_unchanged { count } else { work.answer([doubtful]) })
    }

    /// The start of a range, as far as its chunks are all kept or all not.
    fn first_run(&self, range: Range<u64>) -> Option<Range<u64>> {
        let is_kept = self.is_kept(range.start);
        let last =
            cut(range.clone(), CHUNK_BYTES).take_while(|chunk| self.is_kept(chunk.start) == is_kept).last();
        Some(range.start..last?.end)
    }

    fn is_kept(&self, offset: u64) -> bool {
        let chunk = offset / CHUNK_BYTES;
        self.state.borrow().kept.get(&(chunk / WORD)).is_some_and(|word| word >> (chunk % WORD) & 1 == 1)
    }

    fn note_kept(&self, offset: u64) {
        let chunk = offset / CHUNK_BYTES;
        *self.state.borrow_mut().kept.entry(chunk / WORD).or_default() |= 1 << (chunk % WORD);
    }

    fn has_failed(&self) -> bool {
        self.state.borrow().failure.is_some()
    }

    /// Returns false if it had failed before.
    fn fail(&self, why: &str) -> bool {
        let is_news = !self.has_failed();
        if is_news {
            let failure = format!("snapshot {:?} has failed: {why}; remove it, and take another", self.name);
            log::error!("{failure}");
            self.state.borrow_mut().failure = Some(failure);
        }
        is_news
    }
}

impl Backing for SnapshotStore {
    fn serve<'a>(&'a self, io: &'a Io, work: Work) -> LocalBoxFuture<'a, TaskResult> {
        Box::pin(async move {
            let served = match work.kind {
                _ if self.has_failed() => Err(Failure::Io),
                Kind::Read => self.read(io, work).await,
                Kind::Extents => self.query(io, work).await,
                _ => Ok(0),
            };
            if self.has_failed() { Err(Failure::Io) } else { served }
        })
    }
}

fn is_zero(bytes: &Span) -> bool {
    let mut page = [0; PAGE];
    (0..bytes.len()).step_by(PAGE).all(|skip| {
        bytes.read(skip, &mut page[..PAGE.min(bytes.len() - skip)]);
        page == [0; PAGE]
    })
}
