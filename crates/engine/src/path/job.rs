//! A request on its way through the scheduler and the disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use iofair_sched::{Dispatch, Instant, Op};

use super::volume_file::{Clearing, VolumeFile};
use crate::activity::Counters;
use crate::backing::{Answer, Order};
use crate::memory::{Lease, PAGE, Span};
use crate::request::{Failure, Front, Kind, Request};

/// One pass through the scheduler.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub op: Op,
    pub clearing: Option<Clearing>,
    pub offset: u64,
    pub len: u64,
    /// Bytes that follow in one more step of the same kind.
    rest: u64,
}

impl Step {
    fn new(op: Op, clearing: Option<Clearing>, offset: u64, len: u64) -> Self {
        Self { op, clearing, offset, len, rest: 0 }
    }

    /// The scheduler cuts at whole pages from a step's start, and a block that is cut in two is never freed. So a
    /// long trim or zeroing first goes as far as the next page of the file.
    fn up_to_a_page(self, volume_file: &VolumeFile) -> Self {
        let start = volume_file.locate(self.offset);
        let head = start.next_multiple_of(PAGE as u64) - start;
        let is_cut_badly = self.clearing.is_some() && head > 0 && self.len > Dispatch::MAX_BYTES;
        if is_cut_badly { Self { len: head, rest: self.len - head, ..self } } else { self }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Routing {
    /// It is at its volume's gate, or has needed nothing of the disk.
    Waiting,
    /// Its backing store serves it with requests of its own.
    Task,
    /// It goes to the disk as it is, to this offset in this volume file.
    Direct { volume_file: usize, offset: u64 },
}

pub(super) struct Job {
    pub request: Request,
    pub routing: Routing,
    /// Set for a task, and shared with the jobs that it orders.
    pub is_cancelled: Option<Arc<AtomicBool>>,
    /// Where the answer goes, if a backing store has ordered the job.
    pub reply: Option<Box<dyn FnOnce(Answer) + Send>>,
    /// It is a later part of a request that a cap in IOPS has already counted.
    pub continues: bool,
    /// The step under way, or the last one.
    pub step: Option<Step>,
    /// Bytes of the step that the scheduler still holds, if it holds the step at all.
    pub queued: Option<u64>,
    /// The image has turned down the step's way of clearing, so it needs another.
    pub turned_down: bool,
    pub failure: Option<Failure>,
    /// What the cache has to lay over the answer.
    pub overlay: Option<usize>,
    parts_in_flight: u32,
    on_disk_since: Instant,
    disk_time: Duration,
    /// Zeroing that had to write counts as written bytes.
    wrote: bool,
}

impl Job {
    pub(super) fn new(request: Request) -> Self {
        Self {
            on_disk_since: request.arrived,
            continues: request.earlier_bytes > 0,
            request,
            routing: Routing::Waiting,
            is_cancelled: None,
            reply: None,
            overlay: None,
            step: None,
            queued: None,
            turned_down: false,
            failure: None,
            parts_in_flight: 0,
            disk_time: Duration::ZERO,
            wrote: false,
        }
    }

    /// One that the cache has passed on.
    pub(super) fn under(overlay: Option<usize>, request: Request) -> Self {
        Self { overlay, ..Self::new(request) }
    }

    pub(super) fn ordered(now: Instant, order: Order, payer: usize, volume_file: usize) -> Self {
        let Order { work, counts, is_cancelled, reply, .. } = order;
        let (routing, memory) =
            (Routing::Direct { volume_file, offset: work.range.start }, Lease::Scattered(work.memory));
        let request = Request::new((Front::Backing, 0), payer, work.kind, work.range, memory, now);
        Self { routing, is_cancelled, reply: Some(reply), continues: !counts, ..Self::new(request) }
    }

    /// One that needs nothing of the disk.
    pub(super) fn answered(request: Request, result: Result<(), Failure>) -> Self {
        Self { failure: result.err(), ..Self::new(request) }
    }

    /// The volume file, and where it starts there.
    pub(super) fn target(&self) -> (usize, u64) {
        let Routing::Direct { volume_file, offset } = self.routing else {
            unreachable!("it does not go to the disk")
        };
        (volume_file, offset)
    }

    pub(super) fn was_cancelled(&self) -> bool {
        self.is_cancelled.as_ref().is_some_and(|flag| flag.load(Ordering::Acquire))
    }

    /// A cancelled request may be repeated, which must not hide the disk's error.
    pub(super) fn note_failure(&mut self, failure: Option<Failure>) {
        self.failure = self.failure.filter(|it| *it != Failure::Cancelled).or(failure).or(self.failure);
    }

    /// What its task has ordered may have been on the disk side by side.
    pub(super) fn on_task_ended(&mut self, now: Instant, failure: Option<Failure>, disk_time: Duration) {
        self.note_failure(failure);
        self.disk_time = disk_time.min(now.since(self.request.arrived));
    }

    /// Moves on to the next step. `None` when the job has finished.
    pub(super) fn next_step(&mut self, op: Op, volume_file: &VolumeFile) -> Option<Step> {
        if self.failure.is_some() {
            return None;
        }
        let flush = Step::new(Op::Flush, None, 0, 0);
        let step = match self.step {
            None if op == Op::Flush => (!volume_file.image.read_only).then_some(flush),
            None => self.main_step(op, volume_file),
            Some(_) if std::mem::take(&mut self.turned_down) => self.main_step(op, volume_file),
            Some(Step { op: Op::Flush, .. }) => None,
            Some(Step { op, clearing, offset, len, rest: rest @ 1.. }) => {
                Some(Step::new(op, clearing, offset + len, rest))
            }
            Some(_) => (self.request.fua && self.request.kind.changes_data()).then_some(flush),
        };
        let step = step?.up_to_a_page(volume_file);
        self.wrote |= step.op == Op::Write;
        (self.step, self.queued) = (Some(step), Some(step.len));
        Some(step)
    }

    fn main_step(&mut self, op: Op, volume_file: &VolumeFile) -> Option<Step> {
        let ((_, offset), len) = (self.target(), self.request.len);
        let unit = volume_file.clearing_unit();
        match self.request.kind {
            // A trim is a hint: what cannot be trimmed is left as it is.
            Kind::Trim => {
                let (start, end) = (offset.next_multiple_of(unit), (offset + len) / unit * unit);
                let clearing = volume_file.clearing(op, false).filter(|_| start < end)?;
                Some(Step::new(op, Some(clearing), start, end - start))
            }
            Kind::Zero { keep_allocated, fast } => {
                let clearing =
                    volume_file.clearing(op, keep_allocated).filter(|_| (offset | len) % unit == 0);
                if clearing.is_none() && fast {
                    self.failure = Some(Failure::Unsupported);
                    return None;
                }
                Some(Step::new(if clearing.is_some() { op } else { Op::Write }, clearing, offset, len))
            }
            _ => Some(Step::new(op, None, offset, len)),
        }
    }

    /// The memory for `len` of the volume file's bytes from `offset` on.
    pub(super) fn memory(&self, offset: u64, len: u64, alignment: u64) -> impl Iterator<Item = Span> {
        let skip = match self.request.memory {
            Lease::Pattern(_) => offset % alignment,
            _ => offset - self.target().1,
        };
        self.request.memory.runs(skip as usize, len as usize)
    }

    pub(super) fn on_dispatch(&mut self, now: Instant, len: u64) {
        self.queued = self.queued.map(|queued| queued - len).filter(|&left| left > 0);
        if self.parts_in_flight == 0 {
            self.on_disk_since = now;
        }
        self.parts_in_flight += 1;
    }

    pub(super) fn on_complete(&mut self, now: Instant) {
        self.parts_in_flight -= 1;
        if self.parts_in_flight == 0 {
            self.disk_time += now.since(self.on_disk_since);
        }
    }

    pub(super) fn is_between_steps(&self) -> bool {
        self.queued.is_none() && self.parts_in_flight == 0
    }

    /// What a finished job adds to its group's counters.
    pub(super) fn counters(&self, now: Instant, op: Op) -> Counters {
        let mut done = Counters::default();
        let for_client = self.request.front.has_clients();
        let [client, disk] =
            [for_client, self.step.is_some()].map(|moved| if moved { self.request.len } else { 0 });
        match self.failure {
            Some(failure) => {
                done.errors = (for_client && matches!(failure, Failure::Io | Failure::NoSpace)).into()
            }
            None if op == Op::Read => (done.read_bytes, done.disk_read_bytes) = (client, disk),
            None if op == Op::Write || self.wrote => {
                (done.write_bytes, done.disk_write_bytes) = (client, disk)
            }
            None => {}
        }
        if self.ends_request() {
            done.count_request(op);
            (done.wait_time, done.disk_time) = self.times(now);
        }
        done
    }

    /// How long it has waited, and been on the disk.
    pub(super) fn times(&self, now: Instant) -> (Duration, Duration) {
        (now.since(self.request.arrived).saturating_sub(self.disk_time), self.disk_time)
    }

    /// Whether it completes a client's request.
    pub(super) fn ends_request(&self) -> bool {
        self.request.last_piece && self.failure.is_none() && self.request.front.has_clients()
    }
}
