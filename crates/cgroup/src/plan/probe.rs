//! Measures what a cgroup does while it has the disk to itself.
//!
//! The kernel tells neither a cgroup's queue depth nor its latency, so no model of the disk could answer
//! that. A probe takes a few tenths of a second, in which the disk goes on doing useful work.

use super::{Id, Load, Member, Solo};
use crate::traffic::{DiskSample, Flow, Speed};

/// The others' queued requests get this long to finish. Writeback can queue several seconds' worth.
const MAX_DRAIN_SECONDS: f64 = 8.0;
/// Writes go on inside a disk after they are answered, and a cache makes the first ones look cheap.
const SETTLE_SECONDS: f64 = 0.07;
/// A measurement ends between these times, once it has seen enough requests.
const MEASURE_SECONDS: (f64, f64) = (0.17, 0.37);
const ENOUGH_REQUESTS: f64 = 40.0;
/// Somebody else's write of this size spoils a measurement, which then starts afresh.
const SPOILING_BYTES: f64 = 2e6;
const DEEP_SECONDS: f64 = 0.09;

#[derive(Debug, Default)]
struct Measure {
    seconds: f64,
    own: Speed,
    others: Speed,
    disk: Speed,
    occupied_seconds: f64,
}

#[derive(Debug, Default)]
pub struct Probe {
    pub member: Id,
    pub waited_seconds: f64,
    restarts: u8,
    work_before: f64,
    /// Those that were on the disk when it began, and have not ended yet.
    earlier_requests: f64,
    earlier_bytes: f64,
    follows_writes: bool,
    queued_requests: f64,
    foreign_requests: f64,
    /// Once the others' requests have left the disk.
    settled_seconds: Option<f64>,
    /// The member's own, since the probe began.
    issued_bytes: f64,
    measure: Measure,
}

pub struct Finding {
    pub solo: Solo,
    /// Others that are never held back took a notable part of the disk.
    pub had_company: bool,
}

impl Probe {
    /// `work_before` is what it did among the others.
    pub fn new(member: Id, work_before: f64, disk: &DiskSample, load: &Load) -> Probe {
        Probe {
            member,
            work_before,
            earlier_requests: disk.in_flight as f64,
            earlier_bytes: load.backlog_bytes,
            follows_writes: load.speed[Flow::Writes] > 1.0,
            ..Probe::default()
        }
    }

    /// When it wants its next look. Looks cost CPU time, which may be the member's.
    pub fn step_seconds(&self) -> f64 {
        match self.settled_seconds {
            None => 0.0,
            Some(seconds) if self.follows_writes && seconds < SETTLE_SECONDS => SETTLE_SECONDS - seconds,
            Some(_) => MEASURE_SECONDS.0 / 2.0 + 0.005,
        }
    }

    /// `others` is what the other members did in this step. Returns each result, and goes on measuring.
    pub fn follow(
        &mut self,
        seconds: f64,
        disk: &DiskSample,
        load: &Load,
        member: &Member,
        others: &Speed,
    ) -> Option<Finding> {
        let (done, own) = (disk.traffic.per(1.0), member.fresh.per(1.0));
        self.issued_bytes += own.bytes();
        let Some(settled_seconds) = &mut self.settled_seconds else {
            self.follows_writes |= done[Flow::Writes] + own[Flow::Writes] > 0.0;
            self.settled_seconds = self.has_drained(seconds, disk, load, member, others).then_some(0.0);
            return None;
        };
        if *settled_seconds < SETTLE_SECONDS - 0.005 && self.follows_writes {
            *settled_seconds += seconds;
            return None;
        }
        *settled_seconds = SETTLE_SECONDS;
        if others[Flow::WriteBytes] > SPOILING_BYTES.max(0.2 * done.bytes()) && self.restarts < 2 {
            *self = Probe {
                waited_seconds: self.waited_seconds,
                restarts: self.restarts + 1,
                ..Probe::new(self.member, self.work_before, disk, load)
            };
            return None;
        }
        let measure = &mut self.measure;
        measure.seconds += seconds;
        measure.own += own;
        measure.others += *others;
        measure.disk += done;
        measure.occupied_seconds += disk.request_seconds.iter().sum::<f64>().min(disk.occupied_seconds);
        let is_few = measure.own.requests() < ENOUGH_REQUESTS;
        let enough_seconds = if is_few { MEASURE_SECONDS.1 } else { MEASURE_SECONDS.0 };
        (measure.seconds >= enough_seconds - 0.015).then(|| self.conclude(disk, member))
    }

    fn has_drained(
        &mut self,
        seconds: f64,
        disk: &DiskSample,
        load: &Load,
        member: &Member,
        others: &Speed,
    ) -> bool {
        let (done, own) = (disk.traffic.per(1.0), member.fresh.per(1.0));
        self.waited_seconds += seconds;
        let is_own = |&flow: &Flow| {
            done[flow] <= 1.3 * (own[flow] + others[flow]) + 0.05 * done.bytes()
                || flow == Flow::WriteBytes && member.is_bulk_writer()
        };
        self.earlier_requests -= done.requests();
        self.earlier_bytes += others[Flow::WriteBytes] - done[Flow::WriteBytes];
        if self.earlier_bytes.min(load.backlog_bytes) > SPOILING_BYTES / 4.0 {
            return self.waited_seconds > MAX_DRAIN_SECONDS;
        }
        let is_stalled = (done.bytes() == 0.0 || self.earlier_requests > 0.0) && disk.in_flight > 0;
        // Traffic that outlasts the queue comes from somebody beyond our reach.
        self.foreign_requests += done.requests() - own.requests() - others.requests();
        self.queued_requests = self.queued_requests.max(disk.in_flight as f64);
        let is_endless =
            self.foreign_requests > 3.0 * self.queued_requests || self.waited_seconds > MAX_DRAIN_SECONDS;
        Flow::BYTES.iter().all(is_own) && !is_stalled || is_endless
    }

    fn conclude(&mut self, disk: &DiskSample, member: &Member) -> Finding {
        let Measure { seconds, own, others, disk: done, occupied_seconds } =
            std::mem::take(&mut self.measure);
        // Requests are counted as they are made, and a deep queue or a cache takes them in gulps.
        let reached_bytes = (done.bytes() - others.bytes()).min(self.issued_bytes);
        let is_gulping = reached_bytes < 0.75 * own.bytes() || member.is_bulk_writer();
        let work = if is_gulping {
            reached_bytes / member.per_work(&Flow::BYTES).max(1e-9)
        } else {
            own.total_work()
        };
        let (work, requests) = (work / seconds, work / member.request_work().max(1.0));
        let solo = if work >= (0.7 * self.work_before).max(1.0) {
            let mut solo = Solo::new(member, work, occupied_seconds / seconds, requests);
            solo.is_deep = disk.in_flight as f64 > DEEP_SECONDS * requests / seconds;
            solo
        } else {
            Solo::without_gain(member, self.work_before)
        };
        Finding { solo, had_company: others.requests() > 0.1 * done.requests() && others.requests() > 3.0 }
    }
}
