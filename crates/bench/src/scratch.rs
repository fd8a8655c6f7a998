//! The folder of a real disk, and the files that hold the jobs' data there.
//!
//! They have no names, so the kernel frees them however the process ends.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use iofair_disk::Image;
use iofair_sched::Op;
use rustix::fs::{FallocateFlags, fallocate, statfs, statvfs};
use rustix::io::Errno;

use crate::engine_disk::EngineDisk;
use crate::job::{Mix, Source, TRIM};
use crate::load::Disk;
use crate::{Error, InputError, Plan, Progress};

pub const MIB: u64 = 1 << 20;
/// Left free for everybody else, or a tenth of the free space if that is less.
const RESERVE_BYTES: u64 = 64 * MIB;
/// A built-in workload makes do with the part of its files that can be written in this time.
pub const BUILTIN_FILL_TIME: Duration = Duration::from_secs(4);
pub const BUILTIN_FILE_BYTES: RangeInclusive<u64> = 16 * MIB..=256 * MIB;
/// A trace may span a whole disk. Its offsets wrap round in a file of this size.
const TRACE_FILE_BYTES: u64 = 1024 * MIB;
const MAX_BYTES_IN_FLIGHT: u64 = 2048 * MIB;
const FILL_DEPTH: u64 = 4;
const TMPFS_MAGIC: u64 = 0x0102_1994;

pub struct Scratch {
    pub folder: PathBuf,
}

/// Writing may stop after `time`, once there are `least_bytes`.
pub struct Hurry {
    pub time: Duration,
    pub least_bytes: u64,
}

impl Scratch {
    /// Checks that the folder has room for what the plan `needs`. It may shrink the files of a built-in workload
    /// or a trace.
    pub fn new(folder: &Path, plan: &mut Plan, needs: fn(&Plan) -> u64) -> Result<Self, Error> {
        let scratch = Self { folder: folder.to_owned() };
        let space = statvfs(folder).map_err(|errno| scratch.failed(errno.into()))?;
        let free = space.f_bavail.saturating_mul(space.f_frsize);
        let usable = free - RESERVE_BYTES.min(free / 10);
        fit(plan, usable)?;
        if needs(plan) > usable {
            return Err(Error::Run(format!(
                "not enough free space in {}: the jobs need {} MiB, with {} MiB to spare, and {} MiB are free; \
                 lower size or numjobs, give --dir another folder, or try iofair sim",
                folder.display(),
                needs(plan) / MIB,
                (free - usable) / MIB,
                free / MIB,
            )));
        }
        Ok(scratch)
    }

    pub fn failed(&self, cause: std::io::Error) -> Error {
        let folder = self.folder.display();
        Error::Run(format!("cannot make a scratch file in {folder}: {cause}; give --dir another folder"))
    }

    /// Makes a file and writes it, since reading a hole would not touch the disk. Also returns how much of it
    /// is written.
    pub fn make_file(
        &self,
        bytes: u64,
        hurry: Option<Hurry>,
        progress: Progress,
    ) -> Result<(Image, u64), Error> {
        let file = tempfile::tempfile_in(&self.folder).map_err(|error| self.failed(error))?;
        match fallocate(&file, FallocateFlags::empty(), 0, bytes) {
            Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS) => {}
            Err(errno) => return Err(self.failed(errno.into())),
        }
        let image = Image::scratch(file, 0, bytes).map_err(|error| self.failed(error))?;
        let written = fill(EngineDisk::plain(&image, 0)?, bytes, hurry, progress)?;
        Ok((image, written))
    }

    /// Says where the figures will not be the disk's. `image` is one of the files.
    pub fn add_notes(&self, image: &Image, plan: &mut Plan) {
        let (folder, workload) = (self.folder.display(), &mut plan.workload);
        if statfs(&self.folder).is_ok_and(|system| system.f_type as u64 == TMPFS_MAGIC) {
            workload
                .note(format!("{folder} is in memory, so no disk was measured; give --dir a folder on one"));
        } else if image.direct_alignment.is_none() {
            workload
                .note(format!("{folder} does not allow direct I/O, so the figures include the page cache"));
        }
        let trims = |source: &Source| matches!(source, Source::Pattern(pattern) if matches!(pattern.mix, Mix::Only(TRIM) | Mix::TrimWrite));
        if workload.jobs.iter().any(|job| trims(&job.source)) {
            workload.note(
                "Trimmed blocks are not written again between runs, so later runs find holes".to_owned(),
            );
        }
    }
}

fn fill(mut disk: EngineDisk, bytes: u64, hurry: Option<Hurry>, progress: Progress) -> Result<u64, Error> {
    let began = disk.now();
    let (mut sent, mut written, mut done, mut shown) = (0, 0, Vec::new(), None);
    loop {
        let taken = disk.now().since(began);
        let late = hurry.as_ref().is_some_and(|hurry| taken > hurry.time && sent >= hurry.least_bytes);
        while !late && sent < bytes && sent - written < FILL_DEPTH * MIB {
            disk.submit(0, Op::Write, sent, MIB, 0)?;
            sent += MIB;
        }
        if written == sent {
            break;
        }
        if shown.replace(taken.as_secs()) != Some(taken.as_secs()) {
            progress(&format!("writing a scratch file: {} of {} MiB", written / MIB, bytes / MIB));
        }
        disk.wait(disk.now() + Duration::from_secs(1), &mut done)?;
        written += done.drain(..).count() as u64 * MIB;
    }
    disk.submit(0, Op::Flush, 0, 0, 0)?;
    while done.is_empty() {
        disk.wait(disk.now() + Duration::from_secs(1), &mut done)?;
    }
    Ok(written)
}

/// Shrinks what may be shrunk, and refuses what would take too much memory.
fn fit(plan: &mut Plan, usable_bytes: u64) -> Result<(), InputError> {
    if plan.workload.builtin {
        plan.shrink(builtin_file_bytes(plan, usable_bytes / 2));
    } else if plan.shrink_traces(TRACE_FILE_BYTES) {
        plan.workload
            .note(format!("A trace's offsets wrap round in a file of {} MiB", TRACE_FILE_BYTES / MIB));
    }
    let bytes = bytes_in_flight(plan);
    if bytes > MAX_BYTES_IN_FLIGHT {
        let cause =
            format!("numjobs times iodepth times bs is {} MiB, past the limit of 2048 MiB", bytes / MIB);
        return Err(InputError::new(&plan.workload.name, cause));
    }
    Ok(())
}

/// The memory that all jobs together can be reading into.
pub fn bytes_in_flight(plan: &Plan) -> u64 {
    plan.workload.most_in_a_stage(|job| job.requests_at_once() * job.largest_read())
}

/// The largest size for each file that keeps them all within `bytes`, or else the smallest allowed.
pub fn builtin_file_bytes(plan: &Plan, bytes: u64) -> u64 {
    let mut sizes = BUILTIN_FILE_BYTES.rev().step_by(MIB as usize);
    sizes.find(|&size| plan.bytes_if_shrunk(size) <= bytes).unwrap_or(*BUILTIN_FILE_BYTES.start())
}
