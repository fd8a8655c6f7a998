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
mod map;
mod tables;
mod thread;

use std::ops::Range;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use iofair_disk::{Clusters, Image};

use self::batch::{Batches, Change};
use self::chain::Chain;
use self::map::Source;
use super::work::{all, cut};
use super::{Backing, Io, Route, Served, Work};
use crate::request::{Failure, Kind};

pub(super) struct Qcow2 {
    chain: Chain,
    batches: Batches,
}

impl Qcow2 {
    pub(super) fn new(payer: &Arc<str>, image: &Image, clusters: Clusters, routes: Vec<Route>) -> Self {
        Self { chain: Chain::new(payer, image, clusters, routes), batches: Batches::default() }
    }

    /// A write, or zeroing that leaves the clusters as data.
    async fn write(&self, io: &Io, work: Work) -> Served {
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

    /// It lies in one cluster, or was in clusters of our own when it was cut.
    async fn write_piece(&self, io: &Io, mut work: Work) -> Served {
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
                (Source::Zero, Kind::Zero { .. }) => run.end,
                (_, Kind::Zero { fast: true, .. }) => return Err(Failure::Unsupported),
                _ => {
                    let change = Change::Fill(work.part(in_cluster.clone()));
                    if self.batches.join(chain, io, Some(chunk), change).await? {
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

    /// Trims or zeroes whole clusters.
    async fn clear(&self, io: &Io, kind: Kind, range: Range<u64>) -> Served {
        let chain = &self.chain;
        for part in cut(range, chain.map.chunk_bytes.min(chain.clusters.table_reach())) {
            loop {
                let chunk = chain.chunk(io, part.start).await?;
                let runs = chunk.runs(part.clone());
                let is_settled =
                    |source| source == Source::Zero || kind.keeps_room() && matches!(source, Source::Own(_));
                if !chain.clusters.can_be_zero || runs.iter().all(|&(_, source)| is_settled(source)) {
                    all(chain.own(runs).map(|own| io.run(chain.top(), Work::bare(kind, own)))).await?;
                    break;
                }
                if self.batches.join(chain, io, Some(chunk), Change::Clear(kind, part.clone())).await? {
                    break;
                }
            }
        }
        Ok(0)
    }

    async fn zero(&self, io: &Io, work: Work) -> Served {
        let whole = self.whole_clusters(&work.range);
        if whole.is_empty() || !self.chain.clusters.can_be_zero {
            return self.write(io, work).await;
        }
        // First, as only these can turn a fast one down.
        self.write(io, work.part(work.range.start..whole.start)).await?;
        self.write(io, work.part(whole.end..work.range.end)).await?;
        self.clear(io, work.kind, whole).await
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

    fn serve<'a>(&'a self, io: &'a Io, work: Work) -> LocalBoxFuture<'a, Served> {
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

    fn grow<'a>(&'a self, io: &'a Io, size: u64) -> LocalBoxFuture<'a, Served> {
        Box::pin(async move {
            let old_size = self.chain.tables.call(|tables| tables.size()).await?;
            while !self.batches.join(&self.chain, io, None, Change::Grow(size)).await? {}
            // Neither a longer base nor the rest of the last cluster may show.
            let end =
                self.chain.base_size().max(old_size).next_multiple_of(self.chain.clusters.bytes).min(size);
            let zero = Kind::Zero { keep_allocated: false, fast: false };
            self.zero(io, Work::bare(zero, old_size.min(end)..end)).await?;
            io.run(self.chain.top(), Work::flush()).await
        })
    }

    fn forget(&self) {
        self.chain.forget();
    }
}
