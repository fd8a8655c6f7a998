//! A real disk as a rig: one scratch file holds every job's data.
//!
//! The file has no name, so the kernel frees it however the process ends.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use iofair_disk::Image;
use iofair_engine::{Completion, Group, Layout, LocalDisk, Volume};
use iofair_sched::{GroupSettings, Instant, Op};
use rustix::fs::{FallocateFlags, fallocate, statfs, statvfs};
use rustix::io::Errno;

use crate::job::{Mix, Source, TRIM};
use crate::rig::{DEEP_QUEUE_DEPTH, Disk};
use crate::{Error, InputError, Plan, Progress, Rig, Scheduler};

const MIB: u64 = 1 << 20;
/// Left free for everybody else, or a tenth of the free space if that is less.
const RESERVE_BYTES: u64 = 64 * MIB;
/// A built-in workload makes do with the part of its files that can be written in this time.
const BUILTIN_FILL_TIME: Duration = Duration::from_secs(4);
const BUILTIN_FILE_BYTES: std::ops::RangeInclusive<u64> = 16 * MIB..=256 * MIB;
/// A trace may span a whole disk. Its offsets wrap round in a file of this size.
const TRACE_FILE_BYTES: u64 = 1024 * MIB;
const MAX_BYTES_IN_FLIGHT: u64 = 2048 * MIB;
const FILL_DEPTH: u64 = 4;
const TMPFS_MAGIC: u64 = 0x0102_1994;

pub struct Scratch {
    folder: PathBuf,
    image: Image,
}

impl Scratch {
    /// Makes and fills the file. It may shrink the files of a built-in workload or a trace.
    pub fn prepare(folder: &Path, plan: &mut Plan, progress: Progress) -> Result<Self, Error> {
        let failed = |cause: std::io::Error| {
            Error::Run(format!(
                "cannot make a scratch file in {}: {cause}; give --dir another folder",
                folder.display()
            ))
        };
        let space = statvfs(folder).map_err(|errno| failed(errno.into()))?;
        let free = space.f_bavail.saturating_mul(space.f_frsize);
        let usable = free - RESERVE_BYTES.min(free / 10);
        fit(plan, usable)?;
        if plan.disk_bytes > usable {
            return Err(Error::Run(format!(
                "not enough free space in {}: the jobs need {} MiB, with {} MiB to spare, and {} MiB are free; \
                 lower size or numjobs, give --dir another folder, or try iofair sim",
                folder.display(),
                plan.disk_bytes / MIB,
                (free - usable) / MIB,
                free / MIB,
            )));
        }
        let file = tempfile::tempfile_in(folder).map_err(failed)?;
        match fallocate(&file, FallocateFlags::empty(), 0, plan.disk_bytes) {
            Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS) => {}
            Err(errno) => return Err(failed(errno.into())),
        }
        let image = Image::scratch(file, 0, plan.disk_bytes).map_err(failed)?;
        let scratch = Self { folder: folder.to_owned(), image };
        let filled = scratch.fill(plan, progress)?;
        if filled < plan.disk_bytes {
            plan.shrink(builtin_file_bytes(plan, filled));
        }
        scratch.add_notes(plan);
        Ok(scratch)
    }

    /// Writes the file, since reading a hole would not touch the disk. Returns how much of it is written.
    fn fill(&self, plan: &Plan, progress: Progress) -> Result<u64, Error> {
        let groups = vec![Group::new("fill", GroupSettings::default())];
        let mut disk = self.attach(Scheduler::NONE, plan, groups, ["fill"].into_iter())?;
        let (began, least) = (disk.now(), plan.bytes_if_shrunk(*BUILTIN_FILE_BYTES.start()));
        let (mut sent, mut written, mut done, mut shown) = (0, 0, Vec::new(), None);
        loop {
            let late = plan.workload.builtin && disk.now().since(began) > BUILTIN_FILL_TIME && sent >= least;
            while !late && sent < plan.disk_bytes && sent - written < FILL_DEPTH * MIB {
                disk.submit(0, Op::Write, sent, MIB, 0)?;
                sent += MIB;
            }
            if written == sent {
                break;
            }
            let second = disk.now().since(began).as_secs();
            if shown.replace(second) != Some(second) {
                progress(&format!(
                    "writing a scratch file: {} of {} MiB",
                    written / MIB,
                    plan.disk_bytes / MIB
                ));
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

    fn add_notes(&self, plan: &mut Plan) {
        let (folder, workload) = (self.folder.display(), &mut plan.workload);
        if statfs(&self.folder).is_ok_and(|system| system.f_type as u64 == TMPFS_MAGIC) {
            workload
                .note(format!("{folder} is in memory, so no disk was measured; give --dir a folder on one"));
        } else if self.image.direct_alignment.is_none() {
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

    /// Each member is a volume that covers the whole file, in the group of that name.
    fn attach<'a>(
        &self,
        scheduler: Scheduler,
        plan: &Plan,
        groups: Vec<Group>,
        members: impl Iterator<Item = &'a str>,
    ) -> Result<RealDisk, Error> {
        let volume = |(index, group): (usize, &str)| {
            Volume::new(format!("scratch {index}"), group.to_owned(), self.image.clone())
        };
        let layout =
            Layout { groups, volumes: members.enumerate().map(volume).collect(), ..Layout::default() };
        let depth = fs::read_to_string(format!("/sys/block/{}/device/queue_depth", self.image.disk));
        let depth = depth.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(DEEP_QUEUE_DEPTH);
        let disk = LocalDisk::new(scheduler.build(depth, plan), layout, bytes_in_flight(plan) as usize)?;
        Ok(RealDisk { disk, completions: Vec::new() })
    }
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
fn bytes_in_flight(plan: &Plan) -> u64 {
    plan.workload.most_in_a_stage(|job| job.requests_at_once() * job.largest_read())
}

/// The largest size for each file that keeps them all within `bytes`, or else the smallest allowed.
fn builtin_file_bytes(plan: &Plan, bytes: u64) -> u64 {
    let mut sizes = BUILTIN_FILE_BYTES.rev().step_by(MIB as usize);
    sizes.find(|&size| plan.bytes_if_shrunk(size) <= bytes).unwrap_or(*BUILTIN_FILE_BYTES.start())
}

impl Rig for Scratch {
    type Disk = RealDisk;
    const SIMULATED: bool = false;

    fn name(&self) -> String {
        self.image.disk.clone()
    }

    fn open(&self, scheduler: Scheduler, plan: &Plan, _: u64) -> Result<RealDisk, Error> {
        let groups = plan.groups.iter().map(|group| Group::new(&group.name, group.settings));
        let members = plan.group_of_job.iter().map(|&group| plan.groups[group].name.as_str());
        self.attach(scheduler, plan, groups.collect(), members)
    }
}

pub struct RealDisk {
    disk: LocalDisk,
    completions: Vec<Completion>,
}

impl Disk for RealDisk {
    const TURNAROUND_NS: u64 = 1;

    fn now(&self) -> Instant {
        self.disk.now()
    }

    fn submit(&mut self, job: usize, op: Op, offset: u64, len: u64, tag: u64) -> Result<(), Error> {
        Ok(self.disk.submit(job, op, offset, len, tag)?)
    }

    fn wait(&mut self, until: Instant, done: &mut Vec<u64>) -> Result<(), Error> {
        self.disk.wait(Some(until), &mut self.completions);
        for Completion { tag, result } in self.completions.drain(..) {
            result
                .map_err(|failure| Error::Run(format!("a request to the scratch file failed: {failure}")))?;
            done.push(tag);
        }
        Ok(())
    }
}
