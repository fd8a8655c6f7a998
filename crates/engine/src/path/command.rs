//! Commands: what the scheduler has dispatched and the disk has not yet finished.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use iofair_sched::{Dispatch, Op, Ticket};
use rustix::io::Errno;

use super::overlap::{Change, Overlaps};
use super::transfer::{SPARE_BYTES, Transfer};
use super::volume::{Clearing, VolumeState};
use crate::driver::{Driver, FileOp, Outcome, Token};
use crate::memory::Region;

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
    alignment: u64,
    transfer: Transfer,
}

pub(super) struct Commands {
    slots: Vec<Command>,
    free: Vec<usize>,
    spare: Region,
    overlaps: Overlaps,
    unblocked: Vec<usize>,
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
            alignment: 1,
            transfer: Transfer::default(),
        };
        Ok(Self {
            slots: (0..MAX_COMMANDS).map(|_| unused()).collect(),
            free: (0..MAX_COMMANDS).rev().collect(),
            spare: Region::new(MAX_COMMANDS * SPARE_BYTES)?,
            overlaps: Overlaps::default(),
            unblocked: Vec::new(),
        })
    }

    pub(super) fn is_full(&self) -> bool {
        self.free.is_empty()
    }

    pub(super) fn get(&self, slot: usize) -> &Command {
        &self.slots[slot]
    }

    /// Starts a dispatch, once overlapping changes allow. `address` gives a job's memory at a position.
    ///
    /// # Safety
    /// That memory belongs to the command until it is released.
    pub(super) unsafe fn start(
        &mut self,
        dispatch: &Dispatch,
        (volume_key, volume): (usize, &VolumeState),
        clearing: Option<Clearing>,
        address: impl Fn(usize, u64) -> *mut u8,
        driver: &mut Driver,
    ) {
        let slot = self.free.pop().expect("the scheduler is polled only while a slot is free");
        let (command, alignment) = (&mut self.slots[slot], volume.alignment());
        let start = dispatch.parts[0].offset - volume.image.disk_position;
        (command.ticket, command.op, command.clearing) = (dispatch.ticket, dispatch.op, clearing);
        (command.volume, command.alignment, command.range) = (volume_key, alignment, start..start);
        command.file = Some(Arc::clone(&volume.image.file));
        command.jobs.clear();
        command.transfer.begin(dispatch.op == Op::Write, start, alignment);
        for part in dispatch.parts {
            let (job, range) = (part.tag as usize, command.range.end..command.range.end + part.len);
            command.jobs.push(job);
            command.range.end = range.end;
            if command.transfers() {
                let spare = self.spare.at(slot * SPARE_BYTES);
                command.transfer.append(address(job, part.offset), range, alignment, spare);
            }
        }
        let range = start & !(alignment - 1)..command.range.end.next_multiple_of(alignment);
        let change = Change { command: slot, volume: volume_key, patches: range != command.range, range };
        if !command.changes_data() || self.overlaps.enter(change) {
            command.issue(slot, driver);
        }
    }

    /// Takes what the kernel said of a command's last step. Returns the result, unless a step follows.
    pub(super) fn advance(
        &mut self,
        slot: usize,
        outcome: Outcome,
        driver: &mut Driver,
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
        Some(complete.map(drop))
    }

    pub(super) fn release(&mut self, slot: usize, driver: &mut Driver) {
        self.slots[slot].file = None;
        self.free.push(slot);
        if self.slots[slot].changes_data() {
            self.overlaps.leave(slot, &mut self.unblocked);
            for waiting in self.unblocked.drain(..) {
                self.slots[waiting].issue(waiting, driver);
            }
        }
    }
}

impl Command {
    fn transfers(&self) -> bool {
        matches!(self.op, Op::Read | Op::Write)
    }

    fn changes_data(&self) -> bool {
        !matches!(self.op, Op::Read | Op::Flush)
    }

    fn issue(&self, slot: usize, driver: &mut Driver) {
        let op = match self.clearing {
            Some(way) => way.file_op(self.range.start, self.range.end - self.range.start),
            None if self.transfers() => self.transfer.next_op(),
            None => FileOp::Sync,
        };
        let file = self.file.as_ref().expect("a command has its file until it is released");
        // SAFETY: the slot owns the file and the vectors, and has the jobs' memory on loan, until it is
        // released, which happens only after the driver has reported this step.
        unsafe { driver.start_file(Token::Command(slot), file.as_raw_fd(), op) };
    }
}
