//! Commands: what the scheduler has dispatched and the disk has not yet finished.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use iofair_sched::{Dispatch, Instant, Op, Ticket};
use rustix::io::Errno;

use super::FileDriver;
use super::bounce::Bounces;
use super::files::Files;
use super::overlap::{ChangedRange, Overlaps};
use super::transfer::{SPARE_BYTES, Transfer};
use super::volume_file::{Clearing, VolumeFile};
use crate::cache::Edit;
use crate::driver::{FileOp, Outcome, Token};
use crate::memory::{Buffer, Lease, Pool, Region, Span};

/// With this many on the disk, the scheduler is not asked for more.
const MAX_COMMANDS: usize = 512;

pub(super) struct Command {
    pub ticket: Ticket,
    pub op: Op,
    pub volume_file: usize,
    /// How it trims or zeroes.
    pub clearing: Option<Clearing>,
    /// The jobs that it serves.
    pub jobs: Vec<usize>,
    /// Where it starts in the volume file.
    pub offset: u64,
    /// In the file.
    range: Range<u64>,
    /// Kept open for the kernel, even if a reload replaces the volume's.
    file: Option<Arc<File>>,
    file_key: usize,
    alignment: u64,
    transfer: Transfer,
    /// The jobs' memory, while a buffer stands in for it because the disk cannot use it in place.
    bounce: Option<(Lease, Buffer)>,
    /// The bytes to write were gone when they were to be copied.
    lacks_data: bool,
}

pub(super) struct Commands {
    slots: Vec<Command>,
    free: Vec<usize>,
    spare: Span,
    /// Reused, so that it keeps its room.
    memory: Vec<Span>,
    bounces: Bounces,
    overlaps: Overlaps,
    unblocked: Vec<usize>,
    pub files: Files,
}

impl Commands {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            slots: Vec::new(),
            free: Vec::new(),
            spare: Region::anonymous(MAX_COMMANDS * SPARE_BYTES)?,
            memory: Vec::new(),
            bounces: Bounces::new()?,
            overlaps: Overlaps::default(),
            unblocked: Vec::new(),
            files: Files::default(),
        })
    }

    pub(super) fn is_full(&self) -> bool {
        self.slots.len() - self.free.len() == MAX_COMMANDS || self.bounces.is_used_up()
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

    /// Starts a dispatch, once overlapping changes allow. A transfer uses `memory`.
    pub(super) fn start(
        &mut self,
        now: Instant,
        dispatch: &Dispatch,
        (volume_file_key, volume_file): (usize, &VolumeFile),
        clearing: Option<Clearing>,
        memory: impl Iterator<Item = Span>,
        driver: &mut impl FileDriver,
    ) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Command::unused(self.spare.part(self.slots.len() * SPARE_BYTES, SPARE_BYTES)));
            self.slots.len() - 1
        });
        let command = &mut self.slots[slot];
        command.offset = dispatch.parts[0].offset - volume_file.position();
        let (start, alignment) = (volume_file.locate(command.offset), volume_file.image.alignment());
        (command.ticket, command.op, command.clearing) = (dispatch.ticket, dispatch.op, clearing);
        (command.volume_file, command.alignment, command.range) = (volume_file_key, alignment, start..start);
        (command.file, command.file_key) = (Some(Arc::clone(&volume_file.image.file)), volume_file.file);
        (command.lacks_data, command.transfer.earliest_end) = (false, volume_file.least_length);
        command.jobs.clear();
        command.jobs.extend(dispatch.parts.iter().map(|part| part.tag as usize));
        command.range.end += dispatch.parts.iter().map(|part| part.len).sum::<u64>();
        if command.transfers() {
            self.memory.extend(memory);
            command.plan_transfer(&mut self.memory, volume_file.needs_stable_memory(), &mut self.bounces);
        }
        let range = start & !(alignment - 1)..command.range.end.next_multiple_of(alignment);
        if command.changes_data() {
            self.files.on_edit_started(now, volume_file.file, command.edit());
        }
        let change = ChangedRange {
            command: slot,
            volume_file: volume_file_key,
            patches: range != command.range,
            range,
        };
        let may_start = match command.op {
            Op::Read => true,
            // The page cache reports a lost write to each descriptor, so each must ask for itself.
            Op::Flush => volume_file.is_cached() || self.files.all[volume_file.file].join_flush(slot),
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
            Ok(count) if command.transfers() => command.transfer.advance(count),
            Ok(_) => Ok(true),
            Err(Errno::INTR | Errno::AGAIN) => Ok(false),
            Err(errno) => Err(errno),
        };
        if complete == Ok(false) {
            command.issue(slot, driver);
            return None;
        }
        if let Some((lease, buffer)) =
            command.bounce.as_ref().filter(|_| complete.is_ok() && command.op == Op::Read)
        {
            lease.copy_in(0, &buffer.span.part(command.skew(), command.len()));
        }
        Some(complete.map(drop))
    }

    pub(super) fn release(&mut self, slot: usize, driver: &mut impl FileDriver) {
        self.slots[slot].file = None;
        self.slots[slot].transfer.end();
        if let Some((lease, buffer)) = self.slots[slot].bounce.take() {
            self.memory = lease.into_list();
            self.bounces.give_back(buffer);
        }
        self.free.push(slot);
        let file = &mut self.files.all[self.slots[slot].file_key];
        if self.slots[slot].changes_data() {
            file.tracker.on_edit_ended(self.slots[slot].edit());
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
    fn unused(spare: Span) -> Self {
        Self {
            ticket: Ticket(0),
            op: Op::Flush,
            volume_file: 0,
            clearing: None,
            jobs: Vec::new(),
            offset: 0,
            range: 0..0,
            file: None,
            file_key: 0,
            alignment: 1,
            transfer: Transfer::new(spare),
            bounce: None,
            lacks_data: false,
        }
    }

    /// Empties `memory`.
    fn plan_transfer(&mut self, memory: &mut Vec<Span>, needs_stable_memory: bool, bounces: &mut Bounces) {
        let (is_write, offset, alignment) = (self.op == Op::Write, self.range.start, self.alignment);
        let is_aligned = |number: usize| number as u64 & (alignment - 1) == 0;
        let is_reachable = match &memory[..] {
            // Its partial sectors are patched in by the transfer.
            [sole] if !sole.is_foreign() => is_aligned(sole.address().wrapping_sub(offset as usize)),
            // A guest changes pages that are being written, and may name one page twice in a read.
            all => all.iter().all(|span| {
                is_aligned(offset as usize | span.address() | span.len())
                    && !(needs_stable_memory && span.is_foreign())
            }),
        };
        if is_reachable {
            return self.transfer.begin(is_write, offset, alignment, memory.drain(..));
        }
        let buffer = bounces.take(self.skew() + self.len());
        let (bounced, lease) =
            (buffer.span.part(self.skew(), self.len()), Lease::Scattered(std::mem::take(memory)));
        self.lacks_data = is_write && !lease.copy_out(0, &bounced);
        self.transfer.begin(is_write, offset, alignment, [bounced].into_iter());
        self.bounce = Some((lease, buffer));
    }

    /// How long the file is at least, once it has succeeded.
    pub(super) fn length_after(&self) -> u64 {
        if self.op == Op::Write || self.clearing == Some(Clearing::Extend) { self.range.end } else { 0 }
    }

    fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    fn skew(&self) -> usize {
        (self.range.start & (self.alignment - 1)) as usize
    }

    fn transfers(&self) -> bool {
        matches!(self.op, Op::Read | Op::Write)
    }

    fn edit(&self) -> Edit {
        let bytes = self.range.end.next_multiple_of(self.alignment) - self.range.start + self.skew() as u64;
        Edit { bytes, is_inexact: self.clearing.is_some() }
    }

    fn changes_data(&self) -> bool {
        !matches!(self.op, Op::Read | Op::Flush)
    }

    fn issue(&self, slot: usize, driver: &mut impl FileDriver) {
        let (op, memory) = match self.clearing {
            Some(way) => (way.file_op(self.range.start, self.range.end - self.range.start), &[][..]),
            None if self.lacks_data => (FileOp::Fail(Errno::FAULT), &[][..]),
            None if self.transfers() => self.transfer.next_op(),
            None => (FileOp::Sync, &[][..]),
        };
        let file = self.file.as_ref().expect("a command has its file until it is released");
        driver.start_file(Token::Command(slot), file, op, memory);
    }
}
