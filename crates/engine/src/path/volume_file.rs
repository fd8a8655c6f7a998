//! A volume's part of one file or device: where it lies, and what can be done to it there.

use std::collections::VecDeque;
use std::sync::Arc;

use iofair_disk::{Image, Medium};
use iofair_sched::Op;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::Failure;
use crate::driver::FileOp;
use crate::logging::is_logged;

/// A way to trim or zero without sending data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Clearing {
    Discard,
    PunchHole,
    ZeroRange,
    /// The same, and the file grows to hold the range.
    Extend,
}

impl Clearing {
    pub(super) fn file_op(self, offset: u64, len: u64) -> FileOp {
        let mode = match self {
            Self::Discard => return FileOp::Discard { offset, len },
            Self::PunchHole => FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            Self::ZeroRange => FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE,
            Self::Extend => FallocateFlags::ZERO_RANGE,
        };
        FileOp::Fallocate { mode, offset, len }
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Faults {
    pub errors: u64,
    /// The page cache forgets the data of a failed flush, so no later flush may claim success.
    pub lost_writes: bool,
}

pub(super) struct VolumeFile {
    volume: Arc<str>,
    pub image: Image,
    /// Set for a layer of a qcow2 chain, which reads as zeroes past its end and may be written there. If it ends before
    /// this, somebody has cut it short.
    pub least_length: Option<u64>,
    /// The key of its file's state.
    pub file: usize,
    /// Jobs that ask for extents; the first is under way. One at a time leaves threads for the others.
    pub queries: VecDeque<usize>,
    pub faults: Faults,
    /// Ways of clearing a range that the image has turned down.
    unsupported: Vec<Clearing>,
}

impl VolumeFile {
    pub(super) fn new(volume: Arc<str>, image: Image, least_length: Option<u64>, file: usize) -> Self {
        let (queries, faults, unsupported) = Default::default();
        Self { volume, image, least_length, file, queries, faults, unsupported }
    }

    /// Where one of its bytes lies in the file.
    pub(super) fn locate(&self, offset: u64) -> u64 {
        self.image.offset + offset
    }

    /// Where it starts on the scheduler's scale. It never changes, as queued requests name positions.
    pub(super) fn position(&self) -> u64 {
        self.image.disk_position + self.image.offset
    }

    /// Whether it goes through the kernel's page cache, which forgets the data of a failed flush.
    pub(super) fn is_cached(&self) -> bool {
        self.image.direct_alignment.is_none()
    }

    /// Whether memory that changes during a transfer would leave a wrong checksum, or fail the transfer.
    pub(super) fn needs_stable_memory(&self) -> bool {
        self.image.has_checksums && !self.is_cached()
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
            (Medium::File, _, true) if self.least_length.is_some() => &[Clearing::Extend],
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

    pub(super) fn note_error(&mut self, op: Op, offset: u64, errno: Errno) -> Failure {
        self.faults.errors += 1;
        self.faults.lost_writes |= op == Op::Flush && self.is_cached();
        // A dead disk fails every request, so the log thins out.
        let errors = self.faults.errors;
        if is_logged(errors, 1) {
            log::error!("volume {:?}: {op:?} at byte {offset} failed: {errno} (error {errors})", self.volume);
        }
        errno.into()
    }
}
