//! What is known of one cgroup on one disk while it uses it.

use std::collections::BTreeMap;

use crate::load::{Load, MEMORY_SECONDS};
use crate::traffic::{Amount, DiskSample, Flow, PerFlow, Speed, Traffic, recency};
use crate::tree::Id;

const MIX_SECONDS: f64 = 1.0;
/// A member that is silent for longer has left, unless it may be waiting for its limit.
const ACTIVE_SECONDS: f64 = 0.6;
/// Write-back asks for about this much at a time, and a limit admits it whole or not at all.
const LUMP_BYTES: f64 = (8 << 20) as f64;
const BULK_REQUEST_BYTES: f64 = (256 << 10) as f64;
/// What was counted and never reaches the disk, such as a deleted file, is forgotten in this time.
const BACKLOG_SECONDS: f64 = 30.0;
pub const UNLIMITED: Speed = PerFlow([f64::INFINITY; 4]);

pub type Members = BTreeMap<Id, Member>;

/// What a cgroup did in one step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observed {
    pub traffic: Traffic,
    /// The time in which some task of its waited for I/O, on any disk.
    pub stalled_seconds: f64,
    /// Its buffered writes are slowed where they are made.
    pub is_held: bool,
    /// Its processes have lately had to wait for a cap on what they write.
    pub is_capped: bool,
    /// Its writes may be buffered ones, since it waits for those or much is dirty on the machine.
    pub may_buffer: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Member {
    /// What it has asked for: in the latest step, of late, and over long enough to show its kind of requests.
    pub fresh: Amount,
    pub speed: Speed,
    pub mix: Speed,
    /// What the disk has done for it: in the latest step, and of late.
    pub done: Amount,
    pub served: Speed,
    backlog: Amount,
    /// For how long it waited in the latest step.
    pub stalled_seconds: f64,
    /// Its recent reads and writes in flight, and its stalls, which include waits for the journal.
    waiting: [f64; 3],
    pub active_seconds: f64,
    pub is_held: bool,
    is_capped: bool,
    is_buffering: bool,
    idle_seconds: f64,
    last_bytes: f64,
    /// What its caps allow, with its part of its groups' caps; and what sharing allows.
    pub cap: Option<Speed>,
    pub ration: Option<Speed>,
}

/// Takes in a step. Cgroups count requests when they are made, which for buffered writes can be long before
/// the disk does them, so the disk's own count is divided by what each has outstanding.
pub fn observe(
    members: &mut Members,
    seconds: f64,
    disk: &DiskSample,
    load: &Load,
    seen: &BTreeMap<Id, Observed>,
) {
    for (id, member) in members.iter_mut() {
        member.ask(seconds, seen.get(id).copied().unwrap_or_default());
    }
    let backlog: Amount = members.values().map(|it| it.backlog).sum();
    let parts = Flow::BYTES.map(|flow| (disk.traffic[flow] as f64 / backlog[flow].max(1.0)).min(1.0));
    let mix: Speed = members.values().map(|it| it.mix).sum();
    // By Little's law, the requests in flight are the time that is spent waiting for them.
    let latencies = [0, 1].map(|side| {
        let requests = Flow::REQUESTS[side];
        load.depth[side] / mix[requests].max(load.speed[requests]).max(1e-3)
    });
    members.values_mut().for_each(|member| member.serve(seconds, parts, latencies));
}

impl Member {
    fn ask(&mut self, seconds: f64, seen: Observed) {
        (self.fresh, self.stalled_seconds) = (seen.traffic.amount(), seen.stalled_seconds);
        self.backlog = self.backlog.times(1.0 - recency(seconds, BACKLOG_SECONDS));
        self.backlog += self.fresh;
        self.active_seconds += seconds;
        (self.is_held, self.is_capped) = (seen.is_held, seen.is_capped);
        self.is_buffering =
            seen.is_held || seen.may_buffer && self.mix[Flow::WriteBytes] > self.mix[Flow::ReadBytes] / 4.0;
        let part = |memory| recency(seconds, memory).max(seconds / self.active_seconds);
        self.speed.blend(&seen.traffic.per(seconds), part(MEMORY_SECONDS));
        self.mix.blend(&seen.traffic.per(seconds), part(MIX_SECONDS));
        self.idle_seconds += seconds;
        if !seen.traffic.is_empty() {
            (self.idle_seconds, self.last_bytes) = (0.0, self.fresh.bytes().min(LUMP_BYTES));
        }
    }

    fn serve(&mut self, seconds: f64, parts: [f64; 2], latencies: [f64; 2]) {
        self.done = Amount::from_fn(|flow| self.backlog[flow] * parts[flow.side()]);
        self.backlog += self.done.times(-1.0);
        self.served.blend(&self.done.times(1.0 / seconds), recency(seconds, MEMORY_SECONDS));
        let mut waits = [0, 1].map(|side| self.mix[Flow::REQUESTS[side]] * latencies[side]);
        // The disk times a read only when it ends, which can take seconds.
        waits[0] = waits[0].max(self.backlog[Flow::Reads].min(1.0));
        let (waits, news) =
            ([waits[0], waits[1], self.stalled_seconds / seconds], recency(seconds, MEMORY_SECONDS));
        self.waiting.iter_mut().zip(waits).for_each(|(mean, wait)| *mean += (wait - *mean) * news);
        // The kernel sees no stall in a wait for asynchronous reads.
        self.stalled_seconds =
            self.stalled_seconds.max((self.mix[Flow::Reads] * latencies[0]).min(1.0) * seconds);
    }

    /// Whether it still takes part. One that the disk keeps waiting asks for nothing new.
    pub fn is_active(&self) -> bool {
        let is_waiting = self.waiting() > 0.5 && self.idle_seconds < BACKLOG_SECONDS / 3.0;
        is_waiting
            || self.is_held
            || self.is_capped
            || self.idle_seconds < ACTIVE_SECONDS + self.limit_wait_seconds()
    }

    /// Whether it asks for I/O or waits for some, rather than pausing by its own choice.
    pub fn is_busy(&self) -> bool {
        self.idle_seconds < ACTIVE_SECONDS / 2.0 + self.wait_seconds(self.last_bytes)
            || self.waiting[2] > 0.5
            || self.done.bytes() > 0.0
    }

    /// How long its limits may keep its next request waiting.
    pub fn limit_wait_seconds(&self) -> f64 {
        self.wait_seconds(if self.is_bulk_writer() { LUMP_BYTES } else { self.last_bytes })
    }

    fn wait_seconds(&self, bytes: f64) -> f64 {
        let side = usize::from(self.mix[Flow::WriteBytes] > self.mix[Flow::ReadBytes]);
        let rate = |flow| [self.cap, self.ration].iter().flatten().fold(f64::INFINITY, |a, b| b[flow].min(a));
        (bytes / rate(Flow::BYTES[side])).max(1.0 / rate(Flow::REQUESTS[side])) * 1.5
    }

    pub fn backlog_bytes(&self) -> f64 {
        self.backlog.bytes()
    }

    pub fn in_flight(&self) -> f64 {
        self.waiting[0] + self.waiting[1]
    }

    /// The most of its time that it can lately have spent waiting.
    pub fn waiting(&self) -> f64 {
        self.in_flight().max(self.waiting[2]).min(1.0)
    }

    /// Whether a good part of its waits are for reads, or for writes.
    pub fn waits_for(&self, side: usize) -> bool {
        self.waiting[side] > 0.25 * self.waiting[1 - side].min(1.0)
    }

    /// The mean size of its reads or writes. Until it has made some, they are taken to be large.
    pub fn request_bytes(&self, side: usize) -> f64 {
        let (bytes, requests) = Flow::SIDES[side];
        if self.mix[requests] > 1e-3 { (self.mix[bytes] / self.mix[requests]).max(512.0) } else { LUMP_BYTES }
    }

    pub fn is_bulk_writer(&self) -> bool {
        self.mix[Flow::Writes] > 1e-3 && self.request_bytes(1) > BULK_REQUEST_BYTES
    }

    /// Whether its large writes pass its limit all the time. Any that had to save up for long would not survive rewrites.
    pub fn is_streaming_writes(&self) -> bool {
        self.is_bulk_writer() && !self.is_held && self.idle_seconds < ACTIVE_SECONDS
    }

    /// Whether it has a limit for another's sake that shows on the disk only after seconds.
    pub fn lags(&self) -> bool {
        self.is_buffering && self.ration.is_some()
    }

    pub fn is_at_cap(&self) -> bool {
        let cap = self.cap.unwrap_or(UNLIMITED);
        self.is_capped || Flow::ALL.into_iter().any(|flow| self.mix[flow] >= 0.8 * cap[flow])
    }
}
