//! The image and its backing files as one disk, to be read.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use iofair_disk::{Clusters, Image};

use super::map::{Chunk, Map, Source};
use super::thread::TableThread;
use crate::backing::waiting::{Condition, Semaphore};
use crate::backing::work::{all, cut, scratch};
use crate::backing::{FileRoute, Io, TaskResult, Work, fill_with_zeroes};
use crate::memory::Span;
use crate::request::{Extent, Failure, Kind};

struct Layer {
    route: FileRoute,
    size: u64,
    /// `None` for a raw one.
    cluster_bytes: Option<u64>,
}

pub(super) struct BackingChain {
    pub size: Cell<u64>,
    pub clusters: Clusters,
    pub map: Map,
    pub tables: TableThread,
    /// The tables are ahead of the file and the map.
    pub is_editing: Cell<bool>,
    pub edited: Condition,
    layers: Vec<Layer>,
    /// Lets one task at a time look a chunk up.
    looking_up: Semaphore,
    /// The last such cluster, by its layer and offset. Small reads come back for the same one.
    last_decompressed: RefCell<Option<((usize, u64), Span)>>,
}

impl BackingChain {
    pub(super) fn new(payer: &Arc<str>, image: &Image, clusters: Clusters, routes: Vec<FileRoute>) -> Self {
        let tables = TableThread::new(payer, image, &routes);
        let layer = |(image, route): (&Image, _)| Layer {
            route,
            size: image.size,
            cluster_bytes: image.qcow2.as_ref().map(|format| format.clusters.bytes),
        };
        let layers: Vec<_> = image.layers().zip(routes).map(layer).collect();
        let grain = layers.iter().filter_map(|layer| layer.cluster_bytes).fold(clusters.bytes, u64::min);
        let ends = (1..=layers.len())
            .map(|count| layers[1..count].iter().map(|it| it.size).fold(u64::MAX, u64::min));
        let (map, (is_editing, edited, last_decompressed)) =
            (Map::new(grain, clusters.bytes, ends.collect()), Default::default());
        Self {
            size: image.size.into(),
            clusters,
            map,
            tables,
            is_editing,
            edited,
            layers,
            looking_up: Semaphore::new(1),
            last_decompressed,
        }
    }

    pub(super) fn top(&self) -> &FileRoute {
        &self.layers[0].route
    }

    pub(super) fn base_size(&self) -> u64 {
        self.layers.get(1).map_or(0, |base| base.size)
    }

    /// Those of the runs that may be written, as ranges of the image's file.
    pub(super) fn own(&self, runs: Vec<(Range<u64>, Source)>) -> impl Iterator<Item = Range<u64>> + use<> {
        runs.into_iter().filter_map(|(range, source)| match source {
            Source::Own(offset) => Some(offset..offset + (range.end - range.start)),
            _ => None,
        })
    }

    /// Goes back to what the files say.
    pub(super) fn forget(&self) {
        self.tables.tell(|tables| tables.forget());
        self.map.clear();
        self.last_decompressed.take();
    }

    pub(super) async fn chunk(&self, io: &Io, offset: u64) -> Result<Rc<Chunk>, Failure> {
        match self.map.get(offset) {
            Some(chunk) => Ok(chunk),
            None => self.looking_up.with(1, self.look_up(io, offset)).await,
        }
    }

    async fn look_up(&self, io: &Io, offset: u64) -> Result<Rc<Chunk>, Failure> {
        loop {
            if let Some(chunk) = self.map.get(offset) {
                return Ok(chunk);
            }
            if io.is_cancelled() {
                return Err(Failure::Cancelled);
            }
            let (start, epoch) = (self.map.chunk_start(offset), self.map.epoch.get());
            let (range, grain) = (start..start + self.map.chunk_bytes, self.map.grain);
            let entries = self.tables.call(move |tables| tables.look_up(range, grain)).await?;
            if self.map.epoch.get() == epoch {
                return Ok(self.map.insert(start, entries));
            }
        }
    }

    pub(super) async fn read(&self, io: &Io, work: Work) -> TaskResult {
        for part in cut(work.range.clone(), self.map.chunk_bytes) {
            let runs = self.chunk(io, part.start).await?.runs(part);
            all(runs.into_iter().map(|(range, source)| self.read_run(io, work.part(range), source))).await?;
        }
        Ok(0)
    }

    async fn read_run(&self, io: &Io, work: Work, source: Source) -> TaskResult {
        match source {
            Source::Zero => {
                work.memory.iter().for_each(fill_with_zeroes);
                Ok(0)
            }
            Source::Own(offset) => io.run(self.top(), work.at(offset)).await,
            Source::Shared(layer, offset) => io.run(&self.layers[layer].route, work.at(offset)).await,
            Source::Compressed(layer) => {
                let unit = self.layers[layer].cluster_bytes.ok_or(Failure::Io)?;
                all(cut(work.range.clone(), unit)
                    .map(|part| self.read_compressed(io, work.part(part), layer, unit)))
                .await
            }
        }
    }

    async fn read_compressed(&self, io: &Io, work: Work, layer: usize, unit: u64) -> TaskResult {
        let start = work.range.start / unit * unit;
        if let Some(cluster) =
            io.payer.decompressing.with(2 * unit, self.decompress(io, layer, start..start + unit)).await?
        {
            let part = cluster.part((work.range.start - start) as usize, work.len() as usize);
            work.fill_from(&part);
            return Ok(0);
        }
        // A write has taken its place, which the map shows when that is in the file.
        self.edited.until(|| !self.is_editing.get()).await;
        Box::pin(self.read(io, work)).await
    }

    /// `None` if it is no longer compressed.
    async fn decompress(&self, io: &Io, layer: usize, cluster: Range<u64>) -> Result<Option<Span>, Failure> {
        let (start, epoch) = (cluster.start, self.map.epoch.get());
        if let Some((_, bytes)) = self.last_decompressed.borrow().as_ref().filter(|it| it.0 == (layer, start))
        {
            return Ok(Some(bytes.clone()));
        }
        let Some(place) = self.tables.call(move |tables| tables.find_compressed(layer, start)).await? else {
            return Ok(None);
        };
        // Here and not on that thread, so that it is this reader who is charged, and who waits.
        let compressed = Work::transfer(Kind::Read, place.start, scratch(place.end - place.start)?);
        io.run(&self.layers[layer].route, compressed.clone()).await?;
        let bytes =
            self.tables.call(move |tables| tables.decompress(layer, cluster, &compressed.memory[0])).await?;
        if self.map.epoch.get() == epoch {
            self.last_decompressed.replace(bytes.clone().map(|bytes| ((layer, start), bytes)));
        }
        Ok(bytes)
    }

    pub(super) async fn query(&self, io: &Io, work: Work) -> TaskResult {
        let (most, mut extents) = (work.memory[0].len() / size_of::<Extent>(), Vec::<Extent>::new());
        let end = work.range.end.min(work.range.start + u64::from(u32::MAX));
        for part in cut(work.range.start..end, self.map.chunk_bytes) {
            let runs = self.chunk(io, part.start).await?.runs(part);
            for (range, source) in runs {
                let (len, is_hole) = ((range.end - range.start) as u32, source == Source::Zero);
                // Only its filesystem knows the holes of a raw base.
                let raw = match source {
                    Source::Shared(layer, _) => {
                        Some(&self.layers[layer]).filter(|it| it.cluster_bytes.is_none())
                    }
                    _ => None,
                };
                let count = extents.len();
                match (raw, extents.last_mut()) {
                    (Some(raw), None) => return io.run(&raw.route, Work { range, ..work }).await,
                    (None, Some(last)) if last.is_hole() == is_hole => last.len += len,
                    (None, _) if count < most => extents.push(Extent::new(len, is_hole)),
                    _ => return Ok(work.answer(extents)),
                }
            }
        }
        Ok(work.answer(extents))
    }
}
