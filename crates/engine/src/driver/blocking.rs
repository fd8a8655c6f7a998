//! File operations as plain system calls.

use std::os::fd::{BorrowedFd, RawFd};
use std::slice;

use rustix::fs::{FileType, SeekFrom, fallocate, fdatasync, fstat, seek};
use rustix::io::Errno;

use super::{FileOp, Outcome, outcome};

const BLKDISCARD: rustix::ioctl::Opcode = rustix::ioctl::opcode::none(0x12, 119);

/// A run of data, or a hole, that follows the extent before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Extent {
    pub len: u32,
    /// Not a `bool`, so that any bytes are an extent.
    hole: u32,
}

impl Extent {
    pub(crate) fn new(len: u32, hole: bool) -> Self {
        Self { len, hole: hole.into() }
    }

    pub(crate) fn is_hole(self) -> bool {
        self.hole != 0
    }
}

/// # Safety
/// The descriptor and the memory that `op` names are lent for the call.
pub(super) unsafe fn run(raw: RawFd, op: FileOp) -> Outcome {
    // SAFETY: the caller lends the descriptor and the memory for the call.
    unsafe {
        let file = BorrowedFd::borrow_raw(raw);
        match op {
            FileOp::Read { vectors, count, offset } => {
                outcome(libc::preadv(raw, vectors, count as _, offset as _))
            }
            FileOp::Write { vectors, count, offset } => {
                outcome(libc::pwritev(raw, vectors, count as _, offset as _))
            }
            FileOp::Fail(errno) => Err(errno),
            FileOp::Sync => fdatasync(file).map(|()| 0),
            FileOp::Fallocate { mode, offset, len } => fallocate(file, mode, offset, len).map(|()| 0),
            FileOp::Discard { offset, len } => {
                outcome(libc::ioctl(raw, BLKDISCARD as _, &[offset, len]) as isize)
            }
            FileOp::Extents { into, capacity, offset, len } => {
                find_extents(file, offset, len, slice::from_raw_parts_mut(into, capacity))
            }
        }
    }
}

/// A false hole loses data in a copy, so whatever is in doubt counts as data.
fn find_extents(file: BorrowedFd, mut offset: u64, len: u32, extents: &mut [Extent]) -> Outcome {
    let end = offset + u64::from(len);
    let status = fstat(file)?;
    if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile {
        extents[0] = Extent::new(len, false);
        return Ok(1);
    }
    // Past the end of a file that someone has cut short, everything would look like a hole.
    if (status.st_size as u64) < end {
        return Err(Errno::IO);
    }
    let mut count = 0;
    while offset < end && count < extents.len() {
        let (next, hole) = match seek(file, SeekFrom::Data(offset)) {
            Ok(data) if data > offset => (data, true),
            Err(Errno::NXIO) => (end, true),
            _ => {
                (seek(file, SeekFrom::Hole(offset)).ok().filter(|&hole| hole > offset).unwrap_or(end), false)
            }
        };
        extents[count] = Extent::new((next.min(end) - offset) as u32, hole);
        (offset, count) = (next, count + 1);
    }
    Ok(count)
}
