//! The tables of a chain, through `imago`. Every method may block.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use imago::ShallowMapping;
use imago::format::PreallocateMode;
use imago::format::drivers::FormatDriverInstance;
use imago::qcow2::Qcow2;
use iofair_disk::{Clusters, Image, Outline};

use super::commit::Commit;
use super::file::{CompressedRead, SharedFile, TableFile};
use super::map::Source;
use super::thread::Reader;
use crate::memory::{Region, Span};
use crate::request::Failure;

/// `imago` keeps this many tables of an image, however large they are. So it is closed when they take too much.
const CACHED_TABLES: u64 = 160;
/// For the image's own tables, and for those of all its bases. With clusters of 64 KiB, the first is never reached.
const CACHE_BYTES: (u64, u64) = (10 << 20, 3 << 20);
/// For the L2 tables that one batch changes.
const DRAFT_BYTES: u64 = 2 << 20;

pub(super) enum TableEdit {
    /// The cluster that starts here.
    Allocate(u64),
    /// Whole clusters of one table.
    Zero(Range<u64>),
    /// The tables get room for this size, and the header keeps its own.
    Grow(u64),
    SetSize(u64),
}

struct TableLayer {
    file: SharedFile,
    clusters: Clusters,
    writes: bool,
    has_base: bool,
    open: Option<Qcow2<SharedFile>>,
}

pub(super) struct Tables {
    /// Only the last of a chain can be raw, and it has none.
    layers: Vec<TableLayer>,
    raw_base_size: u64,
}

impl Tables {
    pub(super) fn new(image: &Image, readers: Vec<Reader>) -> Self {
        let count = readers.len();
        let layer = |(index, (image, reader)): (usize, (&Image, _))| {
            let clusters = image.qcow2.as_ref()?.clusters;
            let file = SharedFile::new(TableFile::new(image.clone(), clusters, reader));
            Some(TableLayer {
                file,
                clusters,
                writes: !image.read_only,
                has_base: index + 1 < count,
                open: None,
            })
        };
        let layers = image.layers().zip(readers).enumerate().filter_map(layer).collect();
        Self { layers, raw_base_size: image.layers().find(|it| it.qcow2.is_none()).map_or(0, |raw| raw.size) }
    }

    pub(super) fn size(&mut self) -> io::Result<u64> {
        Ok(self.layers[0].file.lock().outline()?.size)
    }

    /// The packed source of each grain.
    pub(super) fn look_up(&mut self, range: Range<u64>, grain: u64) -> io::Result<Vec<u64>> {
        let mut entries = vec![Source::Zero.pack(); ((range.end - range.start) / grain) as usize];
        let mut note = |run: Range<u64>, source: Source| {
            for at in run.clone().step_by(grain as usize) {
                entries[((at - range.start) / grain) as usize] = source.skip(at - run.start).pack();
            }
        };
        let mut missing = vec![range.clone()];
        for (index, layer) in self.layers.iter_mut().enumerate() {
            missing = layer.look_up(index, missing, &mut note)?;
        }
        for Range { start, end } in missing {
            note(start..end.min(self.raw_base_size), Source::Shared(self.layers.len(), start));
        }
        Ok(entries)
    }

    /// Where a cluster's compressed data lies. `None` if it is not compressed.
    pub(super) fn find_compressed(&mut self, layer: usize, cluster: u64) -> io::Result<Option<Range<u64>>> {
        let layer = &mut self.layers[layer];
        let (outcome, compressed) = layer.read_compressed(cluster, &mut [0], CompressedRead::Wanted)?;
        match compressed {
            Some(CompressedRead::At(range)) if range.start < layer.file.lock().length()? => Ok(Some(range)),
            Some(CompressedRead::At(range)) => Err(misplaced(range.start)),
            _ => outcome.map(|_| None),
        }
    }

    /// `None` if it is no longer compressed.
    pub(super) fn decompress(
        &mut self,
        layer: usize,
        cluster: Range<u64>,
        compressed: &Span,
    ) -> io::Result<Option<Span>> {
        let (mut given, mut bytes) = (Vec::new(), vec![0; (cluster.end - cluster.start) as usize]);
        compressed.read_to_vec(&mut given);
        let is_decompressed =
            self.layers[layer].read_compressed(cluster.start, &mut bytes, CompressedRead::Given(given))?.0?;
        let copy = || Region::anonymous(bytes.len()).inspect(|memory| memory.write(0, &bytes));
        is_decompressed.then(copy).transpose()
    }

    /// Drafts the first edits, at least one. For each of those it gives the place of the cluster that it allocates.
    /// Call [`settle`](Self::settle) or [`forget`](Self::forget) afterwards.
    pub(super) fn edit(&mut self, edits: &[TableEdit]) -> io::Result<(Vec<Option<u64>>, Commit)> {
        let top = &mut self.layers[0];
        let (file, clusters, (mut places, mut tables)) =
            (top.file.clone(), top.clusters, (Vec::new(), BTreeSet::new()));
        let image = top.open()?;
        for edit in edits {
            places.push(match *edit {
                TableEdit::Allocate(start) => {
                    tables.insert(start / clusters.table_reach());
                    Some(allocate(image, &file, start..start + clusters.bytes)?)
                }
                TableEdit::Zero(Range { start, end }) => {
                    tables.insert(start / clusters.table_reach());
                    // Its own size may have bytes after the last whole sector.
                    let end = end.next_multiple_of(clusters.bytes).min(image.size());
                    image.ensure_zero_mapping(start, end - start).map(|_| None)?
                }
                TableEdit::Grow(size) => {
                    file.lock().coming_size = Some(size);
                    image.resize_grow(size, PreallocateMode::None).map(|()| None)?
                }
                TableEdit::SetSize(size) => {
                    let mut file = file.lock();
                    file.coming_size = None;
                    file.write(Outline::SIZE_FIELD.start as u64, &size.to_be_bytes()).map(|()| None)?
                }
            });
            if file.lock().has_freed || tables.len() as u64 * clusters.bytes >= DRAFT_BYTES {
                break;
            }
        }
        image.flush()?;
        Ok((places, file.lock().commit()?))
    }

    pub(super) fn settle(&mut self) {
        self.layers[0].file.lock().settle();
    }

    /// Also after a failure, which leaves `imago` with a size that the file does not have.
    pub(super) fn end_growth(&mut self) {
        self.layers[0].file.lock().coming_size = None;
        self.layers[0].close();
    }

    pub(super) fn forget(&mut self) {
        self.layers[0].close();
        self.layers[0].file.lock().forget();
    }

    /// After each call: gives memory back, and returns how a read has failed.
    pub(super) fn tidy(&mut self) -> Option<Failure> {
        let (top, bases) = self.layers.split_at_mut(1);
        for (layers, limit) in [(top, CACHE_BYTES.0), (bases, CACHE_BYTES.1)] {
            while layers.iter().map(TableLayer::cached_bytes).sum::<u64>() > limit {
                layers
                    .iter_mut()
                    .max_by_key(|layer| layer.cached_bytes())
                    .into_iter()
                    .for_each(TableLayer::close);
            }
        }
        self.layers.iter().filter_map(|layer| layer.file.lock().failure.take()).last()
    }
}

impl TableLayer {
    fn open(&mut self) -> io::Result<&Qcow2<SharedFile>> {
        // First, as `imago` trusts more of a file than it should.
        if self.file.lock().outline()?.base.is_some() != self.has_base {
            return Err(io::Error::other("was given another backing file while being opened; reload"));
        }
        let open = || {
            Qcow2::open_image(self.file.clone(), self.writes).inspect(|_| self.file.lock().table_bytes = 0)
        };
        let image = self.open.take().map_or_else(open, Ok)?;
        Ok(self.open.insert(image))
    }

    fn close(&mut self) {
        self.open = None;
    }

    fn cached_bytes(&self) -> u64 {
        self.open
            .as_ref()
            .map_or(0, |_| self.file.lock().table_bytes.min(CACHED_TABLES * self.clusters.bytes))
    }

    /// Notes what it has of these ranges, and returns what it leaves to its base.
    fn look_up(
        &mut self,
        index: usize,
        ranges: Vec<Range<u64>>,
        note: &mut impl FnMut(Range<u64>, Source),
    ) -> io::Result<Vec<Range<u64>>> {
        let (file, unit, mut missing) = (self.file.clone(), self.clusters.bytes, Vec::new());
        let Some(image) = (!ranges.is_empty()).then(|| self.open()).transpose()? else { return Ok(missing) };
        let length = file.lock().length()?;
        for Range { mut start, end } in ranges {
            while start < end.min(image.size()) {
                let (mapping, len) = image.get_mapping(start, end - start)?;
                let run = start..start + len;
                match mapping {
                    ShallowMapping::Raw { offset, writable, .. } => {
                        let mut file = file.lock();
                        let outline = file.outline()?;
                        let mut clusters = (offset / unit * unit..offset + len).step_by(unit as usize);
                        clusters
                            .find(|&at| at >= length || outline.role(at).is_some())
                            .map_or(Ok(()), |at| Err(misplaced(at)))?;
                        note(
                            run,
                            if writable && index == 0 {
                                Source::Own(offset)
                            } else {
                                Source::Shared(index, offset)
                            },
                        );
                    }
                    ShallowMapping::Special { .. } => note(run, Source::Compressed(index)),
                    ShallowMapping::Zero { explicit: false, .. } => missing.push(run),
                    _ => {}
                }
                start += len.max(1);
            }
        }
        Ok(missing)
    }

    /// Returns whether the cluster was compressed, and what has become of `compressed`.
    fn read_compressed(
        &mut self,
        cluster: u64,
        into: &mut [u8],
        compressed: CompressedRead,
    ) -> io::Result<(io::Result<bool>, Option<CompressedRead>)> {
        let file = self.file.clone();
        let image = self.open()?;
        // With the table at hand, the one read that follows is that of the data.
        image.get_mapping(cluster, 1)?;
        file.lock().compressed = Some(compressed);
        let outcome = image.try_readv_special(into.into(), cluster).map(|rest| rest.is_none());
        Ok((outcome, file.lock().compressed.take()))
    }
}

fn allocate(image: &Qcow2<SharedFile>, file: &SharedFile, cluster: Range<u64>) -> io::Result<u64> {
    let mapping = image.prepare_data_mapping(
        cluster.start,
        cluster.end.min(image.size()).saturating_sub(cluster.start),
        true,
    )?;
    let place = mapping.offset();
    if mapping.length() == 0 || file.lock().outline()?.role(place).is_some() {
        return Err(misplaced(place));
    }
    file.lock().drop_draft(place);
    image.commit_data_mapping(mapping).map(|()| place)
}

fn misplaced(offset: u64) -> io::Error {
    io::Error::other(format!(
        "is damaged: data at byte {offset} would lie past its end or on a table; examine it with `qemu-img check`"
    ))
}
