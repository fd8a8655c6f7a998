//! One process that does I/O: where that goes, and what it will cost there.

use std::time::Instant;

use super::files::{OpenFile, OpenFiles};
use super::ledger::TaskUse;
use super::process_set::Growth;
use super::storage::{Filesystems, Kind, Storage};
use crate::kernel::TaskIo;
use crate::traffic::{Flow, recency};

/// Looking at a process's files takes at most this part of the time, however many there are.
const REST_PER_LOOK: u32 = 400;
/// A process whose calls have moved this much, with no I/O to show for it, may be using FUSE.
const UNEXPLAINED_BYTES: u64 = 64 << 10;
/// Data that was written in sequence reaches a disk in requests of about this size.
pub const WRITEBACK_BYTES: f64 = (1 << 20) as f64;
const PAGE_BYTES: f64 = 4096.0;
/// A dirty folio takes further writes for about this long.
const FOLIO_SECONDS: f64 = 10.0;

/// What one process did in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Use {
    pub pid: i32,
    pub side: usize,
    /// `None` if nothing tells.
    pub storage: Option<Storage>,
    pub tasks: TaskUse,
}

pub struct ProcessIo {
    pub files: OpenFiles,
    /// Where its latest reads, and writes, went.
    pub storage: [Option<Storage>; 2],
    /// Whether a file has shown that: it moved with them, or takes direct I/O.
    pub is_plain: [bool; 2],
    is_direct: bool,
    is_sequential: bool,
    is_appending: bool,
    /// The part of its calls' bytes that went to FUSE, and how much of that has been charged since the last look.
    fuse: [(f64, f64); 2],
    /// What the kernel has counted for whole folios, beyond what its calls wrote.
    pub folio_bytes: f64,
    unlooked: TaskIo,
    /// What its looks so far have placed.
    looked_bytes: u64,
    look_due: Instant,
    counted_at: Instant,
}

impl ProcessIo {
    pub fn new(now: Instant) -> ProcessIo {
        ProcessIo {
            files: OpenFiles::default(),
            storage: [None; 2],
            is_plain: [false; 2],
            is_direct: false,
            is_sequential: false,
            is_appending: false,
            fuse: [(0.0, 0.0); 2],
            folio_bytes: 0.0,
            unlooked: TaskIo::default(),
            looked_bytes: 0,
            look_due: now,
            counted_at: now,
        }
    }

    pub fn add(&mut self, io: &TaskIo) {
        self.unlooked = self.unlooked.plus(io);
    }

    pub fn has_unseen_writes(&self) -> bool {
        self.unlooked.bytes[1] > 0
    }

    /// Looks at its files if it has done anything, unless that would cost too much. Returns those that it may
    /// have written through the cache.
    pub fn look(
        &mut self,
        pid: i32,
        now: Instant,
        filesystems: &mut Filesystems,
        counts_fuse: bool,
        is_eager: bool,
    ) -> Vec<&OpenFile> {
        let may_use_fuse = counts_fuse && self.unlooked.called_bytes.iter().sum::<u64>() >= UNEXPLAINED_BYTES;
        let bytes = self.unlooked.bytes[0].saturating_add(self.unlooked.bytes[1]);
        // A glimpse of its start must not decide where much more I/O went.
        let is_due = now >= self.look_due
            || bytes / 4 > self.looked_bytes
            || is_eager && self.unlooked.bytes[1] as f64 >= WRITEBACK_BYTES;
        if !is_due || bytes == 0 && !may_use_fuse {
            return Vec::new();
        }
        let (cpu_before, io) = (crate::cpu_time(), std::mem::take(&mut self.unlooked));
        self.files.look(pid, filesystems);
        self.looked_bytes = self.looked_bytes.saturating_add(bytes);
        self.look_due = now + (crate::cpu_time() - cpu_before) * REST_PER_LOOK;
        for side in [0, 1] {
            let on_fuse = || self.files.on_side(side).filter(|file| file.storage.kind == Kind::Fuse);
            let (moved, called) =
                (on_fuse().map(|file| file.moved_bytes).sum::<u64>(), io.called_bytes[side]);
            // `pread` moves no position.
            let is_sole =
                on_fuse().any(|it| it.is_direct) && self.files.on_side(side).all(|it| it.moved_bytes == 0);
            let bytes = if is_sole { called } else { moved.min(called) } as f64;
            self.fuse[side] = (bytes / called.max(1) as f64, self.fuse[side].1 - bytes);
            if io.bytes[side] == 0 {
                continue;
            }
            let plain = self.files.plainly_used(side, io.bytes[side]);
            let likely = || self.files.on_side(side).filter(|file| !file.is_stream()).last();
            self.storage[side] = plain.or_else(likely).map(|file| file.storage).or(self.storage[side]);
            self.is_plain[side] = plain.is_some();
            if side == 1 && self.files.on_side(1).any(|file| !file.is_stream() || file.moved_bytes > 0) {
                self.is_direct = plain.is_some_and(|file| file.is_direct);
                self.is_sequential = plain.is_some_and(|file| file.moved_bytes > 0);
                self.is_appending = plain.is_some_and(|file| 2 * file.grown_bytes >= io.bytes[1]);
            }
        }
        let is_written = |file: &&OpenFile| {
            io.bytes[1] > 0
                && !file.is_direct
                && file.storage.is_local()
                && (file.moved_bytes > 0 || !file.is_stream())
        };
        self.files.on_side(1).filter(is_written).collect()
    }

    /// The cost of its latest growth. `elsewhere` stands in for storage that its own files do not show.
    /// `inherited_bytes` are the [`ProcessIo::folio_bytes`] of the children that it has just reaped.
    pub fn count(
        &mut self,
        now: Instant,
        growth: &Growth,
        elsewhere: [Option<Storage>; 2],
        inherited_bytes: f64,
    ) -> Vec<Use> {
        let Growth { pid, io, .. } = *growth;
        let mut uses = Vec::new();
        for (side, (bytes, requests)) in Flow::SIDES.into_iter().enumerate() {
            // A shell's script and log say nothing about its children's files.
            let own = self.storage[side].filter(|_| !growth.has_reaped);
            let (mut tasks, mut storage) = (TaskUse::default(), own.or(elsewhere[side]));
            let is_buffered = side == 1 && !self.is_direct;
            let mut amount = if is_buffered {
                self.dirtied_bytes(now, growth, inherited_bytes)
            } else {
                io.bytes[side] as f64
            };
            let (part, charged) = &mut self.fuse[side];
            let on_fuse = *part * io.called_bytes[side] as f64 - charged.min(0.0);
            *charged = charged.max(0.0) + *part * io.called_bytes[side] as f64;
            if on_fuse > amount {
                let file = self.files.on_side(side).find(|file| file.storage.kind == Kind::Fuse);
                (amount, storage) =
                    (on_fuse, Some(file.map_or(Storage { kind: Kind::Fuse, disk: None }, |it| it.storage)));
            }
            let account = match storage {
                Some(storage) if !storage.is_local() => &mut tasks.remote,
                _ if is_buffered => &mut tasks.buffered,
                _ => &mut tasks.direct,
            };
            account[bytes] = amount;
            // Without any calls it uses asynchronous I/O or mapped files, and each page counts.
            account[requests] = match io.calls[side] as f64 {
                _ if is_buffered && self.is_sequential => amount / WRITEBACK_BYTES,
                0.0 => amount / PAGE_BYTES,
                calls => calls.min(amount / if is_buffered { PAGE_BYTES } else { 512.0 }),
            };
            tasks.cancelled_bytes = if side == 1 { io.cancelled_bytes as f64 } else { 0.0 };
            uses.extend((amount + tasks.cancelled_bytes > 0.0).then_some(Use { pid, side, storage, tasks }));
        }
        uses
    }

    /// The kernel counts a whole folio, of up to megabytes, when a write first dirties it. The disk gets only
    /// the blocks that were written.
    fn dirtied_bytes(
        &mut self,
        now: Instant,
        Growth { io, mapped_bytes, .. }: &Growth,
        inherited_bytes: f64,
    ) -> f64 {
        let seconds = (now - std::mem::replace(&mut self.counted_at, now)).as_secs_f64();
        self.folio_bytes = self.folio_bytes * (1.0 - recency(seconds, FOLIO_SECONDS)) + io.bytes[1] as f64;
        let written = match io.calls[1] {
            _ if self.is_appending => f64::INFINITY,
            0 => io.bytes[1] as f64,
            _ if io.bytes[1] == 0 && inherited_bytes == 0.0 && self.files.on_side(1).next().is_none() => 0.0,
            calls => {
                // Each call can start and end inside a page.
                let called = io.called_bytes[1] as f64 + PAGE_BYTES * calls as f64;
                // Most faults dirty nothing, so they count only where they explain the rest.
                let has_mapped = 2.0 * (called + *mapped_bytes as f64) >= io.bytes[1] as f64;
                if has_mapped { called.max(io.bytes[1] as f64) } else { called }
            }
        };
        let bytes = (self.folio_bytes + inherited_bytes).min(written).floor();
        self.folio_bytes = (self.folio_bytes - bytes).max(0.0);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes charged for growths of counted bytes, calls and called bytes.
    fn charged(growths: &[(u64, u64, u64)]) -> f64 {
        let (now, mut total) = (Instant::now(), 0.0);
        let mut process_io = ProcessIo::new(now);
        for &(counted, calls, called) in growths {
            let io = TaskIo {
                bytes: [0, counted],
                calls: [0, calls],
                called_bytes: [0, called],
                cancelled_bytes: 0,
            };
            let uses = process_io.count(now, &Growth { io, ..Growth::default() }, [None; 2], 0.0);
            total += uses.iter().map(|it| it.tasks.buffered.bytes()).sum::<f64>();
        }
        total
    }

    #[test]
    fn small_writes_are_not_charged_for_their_large_folios() {
        assert_eq!(charged(&[(100 << 20, 50, 50 * 4096)]), 100.0 * 4096.0);
    }

    #[test]
    fn one_large_write_is_charged_whole_though_its_call_is_counted_last() {
        assert_eq!(
            charged(&[(30 << 20, 1, 10), (20 << 20, 0, 0), (14 << 20, 1, 64 << 20)]),
            f64::from(64 << 20)
        );
    }
}
