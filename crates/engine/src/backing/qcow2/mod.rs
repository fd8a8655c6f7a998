//! A qcow2 image on its backing files.
//!
//! The `imago` crate reads and edits the tables, on a thread of its own, since it blocks (`tables`). What it finds is
//! remembered here (`map`), so that most requests go straight to their file. A change that needs the tables to change
//! joins a `batch`. It is answered once those are in the file, which is why it survives a kill.
//!
//! A cluster that has held data never moves and is never given to another: a trim marks it as zero and punches a
//! hole. So no request under way has to be waited for.

mod batch;
mod chain;
mod commit;
mod file;
mod locks;
mod map;
mod tables;
mod thread;

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use iofair_disk::{Clusters, Image};

use self::batch::{Batches, TableChange};
use self::chain::BackingChain;
use self::locks::ClusterLocks;
use self::map::{Chunk, Source};
use super::waiting::Semaphore;
use super::work::{all, cut};
use super::{Backing, FileRoute, Io, TaskResult, Work};
use crate::request::{Failure, Kind};

/// For the old bytes of clusters that are being filled.
const FILLING_BYTES: u64 = 4 << 20;

pub(super) struct Qcow2 {
    chain: BackingChain,
    locks: ClusterLocks,
    batches: Batches,
    old_bytes: Semaphore,
}

impl Qcow2 {
    pub(super) fn new(payer: &Arc<str>, image: &Image, clusters: Clusters, routes: Vec<FileRoute>) -> Self {
        Self {
            chain: BackingChain::new(payer, image, clusters, routes),
            locks: ClusterLocks::default(),
            batches: Batches::default(),
            old_bytes: Semaphore::new(FILLING_BYTES),
        }
    }

    /// A write, or zeroing that leaves the clusters as data.
    async fn write(&self, io: &Io, work: Work) -> TaskResult {
        let chain = &self.chain;
        for part in cut(work.range.clone(), chain.map.chunk_bytes) {
            let runs = chain.chunk(io, part.start).await?.runs(part);
            // The runs of a base may end inside a cluster of ours.
            let mut pieces: Vec<Range<u64>> = Vec::new();
            for (range, source) in runs {
                let unit = if matches!(source, Source::Own(_)) {
                    chain.map.chunk_bytes
                } else {
                    chain.clusters.bytes
                };
                for piece in cut(range, unit) {
                    match pieces.last_mut().filter(|_| piece.start % chain.clusters.bytes != 0) {
                        Some(last) => last.end = piece.end,
                        None => pieces.push(piece),
                    }
                }
            }
            all(pieces.into_iter().map(|piece| self.write_piece(io, work.part(piece)))).await?;
        }
        Ok(0)
    }

    /// The piece lies in one cluster, or was in clusters of our own when it was cut.
    async fn write_piece(&self, io: &Io, mut work: Work) -> TaskResult {
        let chain = &self.chain;
        while !work.range.is_empty() {
            let chunk = chain.chunk(io, work.range.start).await?;
            let (run, source) = chunk.run(work.range.clone());
            let in_cluster =
                run.start..(run.start + 1).next_multiple_of(chain.clusters.bytes).min(work.range.end);
            let done_until = match (source, work.kind) {
                (Source::Own(offset), _) => {
                    io.run(chain.top(), work.part(run.clone()).at(offset)).await.map(|_| run.end)?
                }
                (Source::Zero, Kind::Zero { .. }) if self.locks.are_free(&run) => run.end,
                (Source::Zero, Kind::Zero { .. }) => self.locks.wait_for(&run).map(|()| run.start).await,
                (_, Kind::Zero { fast: true, .. }) => return Err(Failure::Unsupported),
                _ => {
                    if self.fill(io, chunk, work.part(in_cluster.clone())).await? {
                        in_cluster.end
                    } else {
                        run.start
                    }
                }
            };
            work = work.part(done_until..work.range.end);
        }
        Ok(0)
    }

    /// Gives a cluster a place of its own, with a write and what that leaves of its old bytes. Returns false if that
    /// must be planned again.
    async fn fill(&self, io: &Io, chunk: Rc<Chunk>, work: Work) -> Result<bool, Failure> {
        let (chain, unit, reading) = (&self.chain, self.chain.clusters.bytes, io.uncounted());
        let start = work.range.start / unit * unit;
        let sides = [start..work.range.start, work.range.end..start + unit];
        let has_data =
            sides.clone().map(|side| chunk.runs(side).iter().any(|(_, source)| *source != Source::Zero));
        let bytes = if has_data.contains(&true) { unit } else { 0 };
        let change = io.with_memory(&self.old_bytes, bytes, async |memory| {
            let old = |index: usize| {
                let (side, len) = (&sides[index], sides[index].end - sides[index].start);
                (len, has_data[index].then(|| vec![memory.part((side.start - start) as usize, len as usize)]))
            };
            let read = |index: usize| {
                Some(Work { kind: Kind::Read, range: sides[index].clone(), memory: old(index).1? })
            };
            all([0, 1].into_iter().filter_map(read).map(|side| chain.read(&reading, side))).await?;
            let new = (work.len(), (work.kind == Kind::Write).then(|| work.memory.clone()));
            self.batches
                .join(chain, io, TableChange::Fill(chunk, start..start + unit, [old(0), new, old(1)]))
                .await
        });
        self.locks.with(start..start + unit, change).await
    }

    /// Trims or zeroes whole clusters.
    async fn clear(&self, io: &Io, kind: Kind, range: Range<u64>) -> TaskResult {
        let chain = &self.chain;
        for part in cut(range, chain.map.chunk_bytes.min(chain.clusters.table_reach())) {
            loop {
                // A write whose client has gone must not land afterwards.
                self.locks.wait_for(&part).await;
                let chunk = chain.chunk(io, part.start).await?;
                let runs = chunk.runs(part.clone());
                let is_settled =
                    |source| source == Source::Zero || kind.keeps_room() && matches!(source, Source::Own(_));
                if !chain.clusters.can_be_zero || runs.iter().all(|&(_, source)| is_settled(source)) {
                    all(chain.own(runs).map(|own| io.run(chain.top(), Work::bare(kind, own)))).await?;
                    break;
                }
                let change = self.batches.join(chain, io, TableChange::Clear(chunk, part.clone(), kind));
                if self.locks.with(part.clone(), change).await? {
                    break;
                }
            }
        }
        Ok(0)
    }

    async fn zero(&self, io: &Io, work: Work) -> TaskResult {
        let whole = self.whole_clusters(&work.range);
        if whole.is_empty() || !self.chain.clusters.can_be_zero {
            return self.write(io, work).await;
        }
        // First, as only these can turn a fast one down.
        self.write(io, work.part(work.range.start..whole.start)).await?;
        self.write(io, work.part(whole.end..work.range.end)).await?;
        self.clear(io, work.kind, whole).await
    }

    /// The header gets the size last, so that a crash never shows a longer base, or the rest of the last cluster.
    async fn extend(&self, io: &Io, old_size: u64, size: u64) -> TaskResult {
        let (chain, zero) = (&self.chain, Kind::Zero { keep_allocated: false, fast: false });
        while !self.batches.join(chain, io, TableChange::Grow(size)).await? {}
        let end = chain.base_size().max(old_size).next_multiple_of(chain.clusters.bytes).min(size);
        self.zero(io, Work::bare(zero, old_size..end)).await?;
        io.run(chain.top(), Work::flush()).await?;
        while !self.batches.join(chain, io, TableChange::SetSize(size)).await? {}
        io.run(chain.top(), Work::flush()).await
    }

    /// The last cluster is whole as far as the disk goes.
    fn whole_clusters(&self, range: &Range<u64>) -> Range<u64> {
        let unit = self.chain.clusters.bytes;
        let end = if range.end == self.chain.size.get() { range.end } else { range.end / unit * unit };
        range.start.next_multiple_of(unit).min(end)..end
    }
}

impl Backing for Qcow2 {
    fn locate(&self, kind: Kind, range: Range<u64>) -> Option<(usize, u64)> {
        if kind == Kind::Flush {
            return Some((0, 0));
        }
        match (self.chain.map.sole_source(range)?, kind) {
            (Source::Own(offset), Kind::Read | Kind::Write) => Some((0, offset)),
            (Source::Shared(layer, offset), Kind::Read) => Some((layer, offset)),
            _ => None,
        }
    }

    fn serve<'a>(&'a self, io: &'a Io, work: Work) -> LocalBoxFuture<'a, TaskResult> {
        match work.kind {
            Kind::Read => Box::pin(self.chain.read(io, work)),
            Kind::Extents => Box::pin(self.chain.query(io, work)),
            Kind::Flush => Box::pin(io.run(self.chain.top(), work)),
            Kind::Write => Box::pin(self.write(io, work)),
            Kind::Zero { .. } => Box::pin(self.zero(io, work)),
            // As in QEMU, which has no way there to hide the base.
            Kind::Trim if !self.chain.clusters.can_be_zero && self.chain.base_size() > 0 => {
                Box::pin(async { Ok(0) })
            }
            Kind::Trim => Box::pin(self.clear(io, work.kind, self.whole_clusters(&work.range))),
        }
    }

    fn grow<'a>(&'a self, io: &'a Io, size: u64) -> LocalBoxFuture<'a, TaskResult> {
        Box::pin(async move {
            let old_size = self.chain.tables.call(|tables| tables.size()).await?;
            if old_size >= size {
                return Ok(0);
            }
            let grown = self.extend(io, old_size, size).await;
            self.chain.tables.tell(|tables| tables.end_growth());
            grown.inspect_err(|_| self.chain.size.set(old_size))
        })
    }

    fn forget(&self) {
        self.chain.forget();
    }

    fn errors(&self) -> u64 {
        self.chain.tables.errors.get()
    }
}
