//! Commands: what the scheduler has dispatched and the disk has not yet finished.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use iofair_sched::{Dispatch, Instant, Op, Part, Ticket};
use rustix::io::Errno;

use super::FileDriver;
use super::bounce::Bounces;
use super::files::Files;
use super::memory::{Span, Stretch};
use super::overlap::{Change, Overlaps};
use super::transfer::{SPARE_BYTES, Transfer};
use super::volume::{Clearing, VolumeState};
use crate::cache::Edit;
use crate::driver::{FileOp, Outcome, Token};
use crate::memory::{Buffer, Pool, Region};

/// With this many on the disk, the scheduler is not asked for more.
const MAX_COMMANDS: usize = 512;

pub(super) struct Command {
    pub ticket: Ticket,
    pub op: Op,
    pub volume: usize,
    /// How it trims or zeroes.
    pub clearing: Option<Clearing>,
    /// The jobs that it serves.
    pub jobs: Vec<usize>,
    /// In the file.
    pub range: Range<u64>,
    /// Kept open for the kernel, even if a reload replaces the volume's.
    file: Option<Arc<File>>,
    file_key: usize,
    alignment: u64,
    transfer: Transfer,
    /// The jobs' memory, and what stands in for it if the disk cannot use it in place.
    stretches: Vec<Stretch>,
    bounce: Option<Buffer>,
    /// The bytes to write were gone when they were to be copied.
    lacks_data: bool,
}

pub(super) struct Commands {
    slots: Vec<Command>,
    free: Vec<usize>,
    spare: Region,
    bounces: Bounces,
    overlaps: Overlaps,
    unblocked: Vec<usize>,
    pub files: Files,
}

impl Commands {
    pub(super) fn new() -> io::Result<Self> {
        let unused = || Command {
            ticket: Ticket(0),
            op: Op::Flush,
            volume: 0,
            clearing: None,
            jobs: Vec::new(),
            range: 0..0,
            file: None,
            file_key: 0,
            alignment: 1,
            transfer: Transfer::default(),
            stretches: Vec::new(),
            bounce: None,
            lacks_data: false,
        };
        Ok(Self {
            slots: (0..MAX_COMMANDS).map(|_| unused()).collect(),
            free: (0..MAX_COMMANDS).rev().collect(),
            spare: Region::new(MAX_COMMANDS * SPARE_BYTES)?,
            bounces: Bounces::new()?,
            overlaps: Overlaps::default(),
            unblocked: Vec::new(),
            files: Files::default(),
        })
    }

    pub(super) fn is_full(&self) -> bool {
        self.free.is_empty() || self.bounces.is_used_up()
    }

    pub(super) fn bounce_pool(&mut self) -> &mut Pool {
        &mut self.bounces.pool
    }

    /// Keeps later changes behind those that the disk holds of the chosen jobs.
    pub(super) fn guard(&mut self, chosen: impl Fn(usize) -> bool) {
        self.overlaps.guard(|slot| self.slots[slot].jobs.iter().any(|&job| chosen(job)));
    }

    pub(super) fn get(&self, slot: usize) -> &Command {
        &self.slots[slot]
    }

    /// Starts a dispatch, once overlapping changes allow. `stretch` gives the memory for a part.
    ///
    /// # Safety
    /// That memory belongs to the command until it is released.
    pub(super) unsafe fn start(
        &mut self,
        now: Instant,
        dispatch: &Dispatch,
        (volume_key, volume): (usize, &VolumeState),
        clearing: Option<Clearing>,
        stretch: impl Fn(&Part) -> Stretch,
        driver: &mut impl FileDriver,
    ) {
        let slot = self.free.pop().expect("the scheduler is polled only while a slot is free");
        let (command, alignment) = (&mut self.slots[slot], volume.alignment());
        let start = dispatch.parts[0].offset - volume.image.disk_position;
        (command.ticket, command.op, command.clearing) = (dispatch.ticket, dispatch.op, clearing);
        (command.volume, command.alignment, command.range) = (volume_key, alignment, start..start);
        (command.file, command.file_key) = (Some(Arc::clone(&volume.image.file)), volume.file);
        command.lacks_data = false;
        command.jobs.clear();
        command.jobs.extend(dispatch.parts.iter().map(|part| part.tag as usize));
        command.range.end += dispatch.parts.iter().map(|part| part.len).sum::<u64>();
        if command.transfers() {
            command.stretches.clear();
            command.stretches.extend(dispatch.parts.iter().map(stretch));
            let must_copy = volume.needs_stable_memory() && !command.stretches.iter().all(Stretch::is_stable);
            // SAFETY: the caller lends the memory until release.
            unsafe { command.plan_transfer(must_copy, self.spare.at(slot * SPARE_BYTES), &mut self.bounces) };
        }
        let range = start & !(alignment - 1)..command.range.end.next_multiple_of(alignment);
        if command.changes_data() {
            self.files.on_edit_started(now, volume.file, command.edit());
        }
        let change = Change { command: slot, volume: volume_key, patches: range != command.range, range };
        let may_start = match command.op {
            Op::Read => true,
            // The page cache reports a lost write to each descriptor, so each must ask for itself.
            Op::Flush => {
                volume.image.direct_alignment.is_none() || self.files.all[volume.file].join_flush(slot)
            }
            _ => self.overlaps.enter(change),
        };
        if may_start {
            command.issue(slot, driver);
        }
    }

    /// Takes out one more command that has ended with this one, because they shared a flush.
    pub(super) fn pop_sharer(&mut self, slot: usize) -> Option<usize> {
        self.files.all[self.slots[slot].file_key].pop_sharer(slot)
    }

    /// Takes what the kernel said of a command's last step. Returns the result, unless a step follows.
    pub(super) fn advance(
        &mut self,
        slot: usize,
        outcome: Outcome,
        driver: &mut impl FileDriver,
    ) -> Option<Result<(), Errno>> {
        let command = &mut self.slots[slot];
        let complete = match outcome {
            // SAFETY: the caller of `start` lends the memory until release, and the step has ended.
            Ok(count) if command.transfers() => unsafe { command.transfer.advance(count, command.alignment) },
            Ok(_) => Ok(true),
            Err(Errno::INTR | Errno::AGAIN) => Ok(false),
            Err(errno) => Err(errno),
        };
        if complete == Ok(false) {
            command.issue(slot, driver);
            return None;
        }
        if complete.is_ok() && command.op == Op::Read {
            // SAFETY: as above.
            unsafe { command.copy_bounced() };
        }
        Some(complete.map(drop))
    }

    pub(super) fn release(&mut self, slot: usize, driver: &mut impl FileDriver) {
        self.slots[slot].file = None;
        if let Some(buffer) = self.slots[slot].bounce.take() {
            self.bounces.give_back(buffer);
        }
        self.free.push(slot);
        let file = &mut self.files.all[self.slots[slot].file_key];
        if self.slots[slot].changes_data() {
            file.witness.on_edit_ended(self.slots[slot].edit());
            self.overlaps.leave(slot, &mut self.unblocked);
        } else {
            self.unblocked.extend(file.leave_flush(slot));
        }
        for waiting in self.unblocked.drain(..) {
            self.slots[waiting].issue(waiting, driver);
        }
    }
}

impl Command {
    /// # Safety
    /// The stretches are on loan.
    unsafe fn plan_transfer(&mut self, must_copy: bool, spare: *mut u8, bounces: &mut Bounces) {
        let (mut offset, alignment) = (self.range.start, self.alignment);
        self.transfer.begin(self.op == Op::Write, offset, alignment);
        // SAFETY: the caller lends the stretches. Only a sole one can start off a sector boundary.
        let is_reachable = |stretch: &Stretch| unsafe { stretch.is_reachable(offset, alignment) };
        if !must_copy && self.stretches.iter().all(is_reachable) {
            for stretch in &self.stretches {
                // SAFETY: as above.
                for Span { for_kernel, len, .. } in unsafe { stretch.memory.runs(stretch.skip, stretch.len) }
                {
                    self.transfer.append(for_kernel, offset..offset + len as u64, alignment, spare);
                    offset += len as u64;
                }
            }
            return;
        }
        let buffer = self.bounce.insert(bounces.take(self.skew() + (self.range.end - offset) as usize));
        let start = buffer.start().wrapping_add(self.skew());
        self.transfer.append(start, self.range.clone(), alignment, spare);
        if self.op == Op::Write {
            // SAFETY: as above, and the kernel has not seen the buffer yet.
            unsafe { self.copy_bounced() };
        }
    }

    /// Fills the bounce buffer of a write, or empties that of a read, if there is one.
    ///
    /// # Safety
    /// The stretches are on loan, and the kernel does not hold the buffer.
    unsafe fn copy_bounced(&mut self) {
        let Some(buffer) = &self.bounce else { return };
        let mut bounced = buffer.start().wrapping_add(self.skew());
        for &Stretch { memory, skip, len } in &self.stretches {
            // SAFETY: the caller lends the stretches, and the command owns a buffer as long as them all.
            unsafe {
                match self.op {
                    Op::Write => self.lacks_data |= !memory.copy_out(skip, bounced, len),
                    _ => memory.copy_in(skip, bounced, len),
                }
            }
            bounced = bounced.wrapping_add(len);
        }
    }

    fn skew(&self) -> usize {
        (self.range.start & (self.alignment - 1)) as usize
    }

    fn transfers(&self) -> bool {
        matches!(self.op, Op::Read | Op::Write)
    }

    fn edit(&self) -> Edit {
        let bytes = self.range.end.next_multiple_of(self.alignment) - self.range.start + self.skew() as u64;
        Edit { bytes, is_clearing: self.clearing.is_some() }
    }

    fn changes_data(&self) -> bool {
        !matches!(self.op, Op::Read | Op::Flush)
    }

    fn issue(&self, slot: usize, driver: &mut impl FileDriver) {
        let op = match self.clearing {
            Some(way) => way.file_op(self.range.start, self.range.end - self.range.start),
            None if self.lacks_data => FileOp::Fail(Errno::FAULT),
            None if self.transfers() => self.transfer.next_op(),
            None => FileOp::Sync,
        };
        let file = self.file.as_ref().expect("a command has its file until it is released");
        // SAFETY: the slot owns the file and the vectors, and has the jobs' memory on loan, until it is
        // released, which happens only after the driver has reported this step.
        unsafe { driver.start_file(Token::Command(slot), file.as_raw_fd(), op) };
    }
}
