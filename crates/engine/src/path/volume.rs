//! One volume's state on the data path.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;

use iofair_disk::{Image, Medium};
use iofair_sched::{GroupId, Instant, Op};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::Failure;
use crate::cache::Cache;
use crate::driver::FileOp;
use crate::{Place, Volume};

pub(super) struct VolumeState {
    pub place: Arc<Place>,
    pub image: Image,
    /// The key of its file's state.
    pub file: usize,
    pub group: GroupId,
    pub cache: Option<Box<Cache>>,
    pub cache_timer: Option<Instant>,
    /// The log has said that its cache cannot be written out.
    cache_is_stuck: bool,
    /// Jobs that ask for extents; the first is under way. One at a time leaves workers for the others.
    pub queries: VecDeque<usize>,
    /// Kept open for the query under way, even if a reload replaces the image's.
    queried_file: Option<Arc<File>>,
    pub errors: u64,
    /// The page cache forgets the data of a failed flush, so no later flush may claim success.
    pub lost_writes: bool,
    /// Ways of clearing a range that the image has turned down.
    unsupported: Vec<Clearing>,
}

/// A way to trim or zero without sending data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Clearing {
    Discard,
    PunchHole,
    ZeroRange,
}

impl Clearing {
    pub(super) fn file_op(self, offset: u64, len: u64) -> FileOp {
        let mode = match self {
            Self::Discard => return FileOp::Discard { offset, len },
            Self::PunchHole => FallocateFlags::PUNCH_HOLE,
            Self::ZeroRange => FallocateFlags::ZERO_RANGE,
        };
        FileOp::Fallocate { mode: mode | FallocateFlags::KEEP_SIZE, offset, len }
    }
}

impl VolumeState {
    pub(super) fn new(volume: &Volume, file: usize, group: GroupId) -> Self {
        Self {
            place: place(volume),
            image: volume.image.clone(),
            file,
            group,
            cache: None,
            cache_timer: None,
            cache_is_stuck: false,
            queries: VecDeque::new(),
            queried_file: None,
            errors: 0,
            lost_writes: false,
            unsupported: Vec::new(),
        }
    }

    /// Queued requests name positions, so the volume keeps its own.
    pub(super) fn update(&mut self, volume: &Volume) {
        self.image = Image { disk_position: self.image.disk_position, ..volume.image.clone() };
        self.place = place(volume);
    }

    pub(super) fn begin_query(&mut self) -> &File {
        self.queried_file.insert(Arc::clone(&self.image.file))
    }

    /// Returns whether another one waits.
    pub(super) fn end_query(&mut self) -> bool {
        self.queried_file = None;
        self.queries.pop_front();
        !self.queries.is_empty()
    }

    /// What the offsets, lengths and addresses of transfers must be multiples of.
    pub(super) fn alignment(&self) -> u64 {
        self.image.direct_alignment.map_or(1, u64::from)
    }

    /// Whether memory that changes during a transfer would leave a wrong checksum, or fail the transfer.
    pub(super) fn needs_stable_memory(&self) -> bool {
        self.image.has_checksums && self.image.direct_alignment.is_some()
    }

    pub(super) fn is_aligned(&self, offset: u64, len: u64) -> bool {
        (offset | len) & (self.alignment() - 1) == 0
    }

    /// Where the volume starts on the scheduler's scale.
    pub(super) fn position(&self) -> u64 {
        self.image.disk_position + self.image.offset
    }

    /// What the offsets and lengths of trims and zeroing must be multiples of.
    pub(super) fn clearing_unit(&self) -> u64 {
        match self.image.medium {
            Medium::File => 1,
            Medium::Device { .. } => self.image.direct_alignment.map_or(4096, u64::from),
        }
    }

    pub(super) fn clearing(&self, op: Op, keep_allocated: bool) -> Option<Clearing> {
        let ways: &[Clearing] = match (self.image.medium, op, keep_allocated) {
            (Medium::File, Op::Trim, _) => &[Clearing::PunchHole],
            (Medium::Device { .. }, Op::Trim, _) => &[Clearing::Discard],
            // The kernel would write the zeroes itself, at nobody's expense.
            (Medium::Device { offloads_zeroing: false }, ..) => &[],
            (_, _, true) => &[Clearing::ZeroRange],
            (_, _, false) => &[Clearing::PunchHole, Clearing::ZeroRange],
        };
        ways.iter().copied().find(|way| !self.unsupported.contains(way))
    }

    /// Remembers it, and returns true, if the error means that this way of clearing never works here.
    pub(super) fn rules_out(&mut self, way: Clearing, errno: Errno) -> bool {
        let unsupported = matches!(errno, Errno::OPNOTSUPP | Errno::NOSYS | Errno::NOTTY | Errno::INVAL);
        if unsupported && !self.unsupported.contains(&way) {
            self.unsupported.push(way);
        }
        unsupported
    }

    pub(super) fn note_error(&mut self, op: Op, file_offset: u64, errno: Errno) -> Failure {
        self.errors += 1;
        self.lost_writes |= op == Op::Flush && self.image.direct_alignment.is_none();
        // A dead disk fails every request, so the log thins out.
        if self.errors.is_power_of_two() {
            let offset = file_offset.saturating_sub(self.image.offset);
            log::error!(
                "volume {:?}: {op:?} at byte {offset} failed: {errno} (error {})",
                self.place.volume,
                self.errors
            );
        }
        errno.into()
    }

    pub(super) fn note_failed_bytes(&mut self, bytes: u64) {
        let name = &self.place.volume;
        match (std::mem::replace(&mut self.cache_is_stuck, bytes > 0), bytes > 0) {
            (false, true) => log::error!(
                "volume {name:?}: a write-out from the cache failed. The data is kept and tried again, and \
                 flushes fail until it is on the disk; check the disk and its free space"
            ),
            (true, false) => {
                log::info!("volume {name:?}: the data whose write-out failed is on the disk now")
            }
            _ => {}
        }
    }

    pub(super) fn dirty_bytes(&self) -> u64 {
        self.cache.as_ref().map_or(0, |cache| cache.dirty_bytes())
    }
}

fn place(volume: &Volume) -> Arc<Place> {
    Arc::new(Place {
        disk: volume.image.disk.clone(),
        group: volume.group.clone(),
        volume: volume.name.clone(),
    })
}
