//! File operations as plain system calls.

use std::fs::File;
use std::os::fd::AsRawFd;

use rustix::fs::{FileType, SeekFrom, fallocate, fdatasync, fstat, seek};
use rustix::io::Errno;

use super::{FileOp, Outcome, outcome};
use crate::memory::Span;
use crate::request::Extent;

const BLKDISCARD: rustix::ioctl::Opcode = rustix::ioctl::opcode::none(0x12, 119);

pub(crate) fn run(file: &File, op: FileOp, memory: &[Span]) -> Outcome {
    let (raw, vectors) = (file.as_raw_fd(), memory.iter().map(Span::vector).collect::<Vec<_>>());
    let (list, count) = (vectors.as_ptr(), vectors.len() as _);
    // SAFETY: the spans keep the memory, and the range to discard is a local. All are borrowed for the call.
    outcome(unsafe {
        match op {
            FileOp::Read { offset } => libc::preadv(raw, list, count, offset as _),
            FileOp::Write { offset } => libc::pwritev(raw, list, count, offset as _),
            FileOp::Discard { offset, len } => libc::ioctl(raw, BLKDISCARD as _, &[offset, len]) as isize,
            FileOp::Fail(errno) => return Err(errno),
            FileOp::Sync => return fdatasync(file).map(|()| 0),
            FileOp::Fallocate { mode, offset, len } => return fallocate(file, mode, offset, len).map(|()| 0),
            FileOp::Extents { offset, len } => return find_extents(file, offset, len, &memory[0]),
        }
    })
}

/// A false hole loses data in a copy, so whatever is in doubt counts as data.
fn find_extents(file: &File, mut offset: u64, len: u32, room: &Span) -> Outcome {
    let end = offset + u64::from(len);
    let status = fstat(file)?;
    if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile {
        return Ok(Extent::store_all(room, [Extent::new(len, false)]));
    }
    // Past the end of a file that someone has cut short, everything would look like a hole.
    if (status.st_size as u64) < end {
        return Err(Errno::IO);
    }
    let next = || {
        (offset < end).then_some(())?;
        let (next, hole) = match seek(file, SeekFrom::Data(offset)) {
            Ok(data) if data > offset => (data, true),
            Err(Errno::NXIO) => (end, true),
            _ => {
                (seek(file, SeekFrom::Hole(offset)).ok().filter(|&hole| hole > offset).unwrap_or(end), false)
            }
        };
        Some(Extent::new((next.min(end) - std::mem::replace(&mut offset, next)) as u32, hole))
    };
    Ok(Extent::store_all(room, std::iter::from_fn(next)))
}
