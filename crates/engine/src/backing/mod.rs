//! Backing stores: where a volume's bytes lie, and what can be done to them there.

mod raw;

use std::fs::File;
use std::sync::Arc;

use iofair_disk::Image;
use iofair_sched::Op;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::driver::FileOp;

pub(crate) trait Backing {
    /// Takes the same image after a reload, which may have grown it.
    fn update(&mut self, image: &Image);

    fn size(&self) -> u64;

    fn is_read_only(&self) -> bool;

    fn file(&self) -> &Arc<File>;

    /// Where a byte of the volume lies in the file.
    fn locate(&self, offset: u64) -> u64;

    /// Where the volume starts on the scheduler's scale. It never changes, as queued requests name positions.
    fn position(&self) -> u64;

    /// What the offsets, lengths and addresses of transfers must be multiples of.
    fn alignment(&self) -> u64;

    /// Whether it goes through the kernel's page cache, which forgets the data of a failed flush.
    fn is_cached(&self) -> bool;

    /// Whether memory that changes during a transfer would leave a wrong checksum, or fail the transfer.
    fn needs_stable_memory(&self) -> bool;

    /// What the offsets and lengths of trims and zeroing must be multiples of.
    fn clearing_unit(&self) -> u64;

    fn clearing(&self, op: Op, keep_allocated: bool) -> Option<Clearing>;

    /// Remembers it, and returns true, if the error means that this way of clearing never works here.
    fn rules_out(&mut self, way: Clearing, errno: Errno) -> bool;
}

pub(crate) fn open(image: &Image) -> Box<dyn Backing> {
    Box::new(raw::Raw::new(image))
}

/// A way to trim or zero without sending data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Clearing {
    Discard,
    PunchHole,
    ZeroRange,
}

impl Clearing {
    pub(crate) fn file_op(self, offset: u64, len: u64) -> FileOp {
        let mode = match self {
            Self::Discard => return FileOp::Discard { offset, len },
            Self::PunchHole => FallocateFlags::PUNCH_HOLE,
            Self::ZeroRange => FallocateFlags::ZERO_RANGE,
        };
        FileOp::Fallocate { mode: mode | FallocateFlags::KEEP_SIZE, offset, len }
    }
}
