//! Finds what a cgroup would get with the disk to itself, by briefly giving it the disk.
//!
//! The kernel tells neither a cgroup's queue depth nor its latency, so no model of the disk could answer
//! that. A probe takes a few tenths of a second, in which the disk goes on doing useful work.

use super::{Id, Member};
use crate::traffic::{DiskSample, Flow, Speed};

/// The others' queued requests get this long to finish. Writeback can queue several seconds' worth.
const MAX_DRAIN_SECONDS: f64 = 8.0;
/// Writes go on inside a disk after they are answered, and a cache makes the first ones look cheap.
const SETTLE_SECONDS: f64 = 0.07;
/// A measurement ends between these times, once it has seen enough requests.
const MEASURE_SECONDS: (f64, f64) = (0.17, 0.37);
const ENOUGH_REQUESTS: f64 = 40.0;
/// How long a result is trusted: at first, and once others have confirmed it.
const TRUST_SECONDS: (f64, f64) = (4.0, 100.0);
const DOUBT_SECONDS: f64 = 1.5;
/// Somebody else's write of this size spoils a measurement, which then starts afresh.
const SPOILING_BYTES: f64 = 2e6;
const DEEP_SECONDS: f64 = 0.09;
/// A cgroup that keeps the disk less occupied than this disturbs nobody.
const LIGHT_USAGE: f64 = 0.15;

/// What a cgroup does with the disk to itself.
#[derive(Clone, Debug)]
pub struct Solo {
    pub work: f64,
    /// The part of the time for which it keeps the disk occupied.
    pub usage: f64,
    /// False if it did worse without the others, as when it waits for them through a shared journal.
    pub gains: bool,
    /// It keeps more queued than the disk does in a short turn.
    pub is_deep: bool,
    pub age_seconds: f64,
    trust_seconds: f64,
    requests: f64,
    mix: Speed,
}

impl Solo {
    /// From a member's speed while nobody else used the disk, which took `requests` to measure.
    pub fn new(member: &Member, work: f64, usage: f64, requests: f64) -> Solo {
        // Under a cap it leaves the disk idle through no choice of its own.
        let usage = usage.clamp(0.01, 1.0);
        let (work, usage) =
            if work >= 0.75 * member.cap_work() { (work / usage, 1.0) } else { (work, usage) };
        let trust_seconds = TRUST_SECONDS.0;
        Solo {
            work,
            usage,
            gains: true,
            is_deep: true,
            age_seconds: 0.0,
            trust_seconds,
            requests,
            mix: member.mix,
        }
    }

    /// For a heavy writer, whose probe would take a floor from its owner for a second. It is promised nothing
    /// by this, since it may want less.
    pub fn of_writer(member: &Member, disk_work: f64) -> Solo {
        Solo {
            gains: false,
            usage: 1.0,
            work: disk_work,
            trust_seconds: TRUST_SECONDS.1,
            ..Solo::new(member, disk_work, 1.0, 0.0)
        }
    }

    /// Whether it was measured on requests like these.
    pub fn is_about(&self, mix: &Speed) -> bool {
        let size = |mix: &Speed| mix.total_work() / mix.requests().max(1e-9);
        let written = |mix: &Speed| mix.work()[1] / mix.total_work().max(1e-9);
        (size(mix) / size(&self.mix)).ln().abs() < 0.6 && (written(mix) - written(&self.mix)).abs() < 0.35
    }

    /// Probing one that is held back costs those who are not, so that is done less often.
    pub fn is_stale(&self, is_held: bool) -> bool {
        self.age_seconds >= self.trust_seconds * if is_held { 4.0 } else { 1.0 }
    }

    /// Whether the member has since shown that this no longer holds, or probably never did.
    pub fn is_doubted(&self) -> bool {
        self.trust_seconds <= DOUBT_SECONDS && self.is_stale(false)
    }

    pub fn is_light(&self) -> bool {
        self.usage < LIGHT_USAGE
    }

    pub fn doubted_if(self, is_in_doubt: bool) -> Solo {
        Solo { trust_seconds: if is_in_doubt { 0.0 } else { self.trust_seconds }, ..self }
    }

    /// The part of `work` that is surely not luck, since requests may come at random.
    pub fn confidence(&self) -> f64 {
        (1.0 - 1.5 / self.requests.max(1.0).sqrt()).clamp(0.3, 0.95)
    }

    /// Whether two results differ by no more than chance, as those of replicas of one job do.
    pub fn is_like(&self, other: &Solo) -> bool {
        let chance = 1.3 / self.requests.min(other.requests).max(16.0).sqrt();
        self.is_about(&other.mix) && (self.work / other.work).ln().abs() < chance
    }

    fn after(mut self, earlier: Option<&Solo>) -> Solo {
        if let Some(earlier) = earlier.filter(|earlier| (earlier.work / self.work).ln().abs() < 0.2) {
            self.work = (self.work + earlier.work) / 2.0;
            self.requests += earlier.requests / 2.0;
            self.trust_seconds = (earlier.trust_seconds * 4.0).clamp(TRUST_SECONDS.0, TRUST_SECONDS.1);
        } else if earlier
            .is_some_and(|earlier| self.work < earlier.work && earlier.trust_seconds > DOUBT_SECONDS)
        {
            // A hiccup must not leave it unprotected for long.
            self.trust_seconds = DOUBT_SECONDS;
        }
        self
    }
}

/// The work left to a member while it is another's turn. If iofair is killed just then, it crawls on.
pub fn trickle(member: &Member, disk: &Speed, crowd: usize) -> Option<f64> {
    let is_small = |flows: &[Flow]| member.mix.sum(flows) < 0.03 * disk.sum(flows);
    let is_light =
        member.solo.as_ref().map_or(is_small(&Flow::BYTES) && is_small(&Flow::REQUESTS), Solo::is_light);
    let work =
        member.solo.as_ref().map_or(disk.total_work().min(8.0 * member.mix.total_work()), |it| it.work);
    // On a rotating disk each stray request costs two seeks, however small a part of the work it is.
    let most = member.request_work() * (0.002 * disk.requests()).max(0.4);
    (!is_light && member.due.latency_seconds.is_none()).then(|| most.min(0.03 * work / crowd.max(3) as f64))
}

#[derive(Debug, Default)]
pub struct Probe {
    pub member: Id,
    pub waited_seconds: f64,
    work_before: f64,
    /// Those that were on the disk when it began, and have not ended yet.
    earlier_requests: f64,
    follows_writes: bool,
    queued_requests: f64,
    foreign_requests: f64,
    /// Once the others' requests have left the disk.
    settled_seconds: Option<f64>,
    seconds: f64,
    work: f64,
    bytes: f64,
    disk_bytes: f64,
    requests: f64,
    occupied_seconds: f64,
}

impl Probe {
    /// `work_before` is what it did among the others.
    pub fn new(member: Id, work_before: f64, in_flight: u64, follows_writes: bool) -> Probe {
        Probe { member, work_before, earlier_requests: in_flight as f64, follows_writes, ..Probe::default() }
    }

    /// `others` is what the other members did in this step. Returns the result once there is one.
    pub fn follow(
        &mut self,
        seconds: f64,
        disk: &DiskSample,
        member: &Member,
        others: &Speed,
    ) -> Option<Solo> {
        let (done, own) = (disk.traffic.per(1.0), member.fresh.per(1.0));
        self.follows_writes |= self.seconds == 0.0 && done[Flow::Writes] + own[Flow::Writes] > 0.0;
        let Some(settled_seconds) = &mut self.settled_seconds else {
            self.waited_seconds += seconds;
            let is_drained =
                |&flow: &Flow| done[flow] <= 1.3 * (own[flow] + others[flow]) + 0.05 * done.bytes();
            self.earlier_requests -= done.requests();
            let is_stalled = (done.bytes() == 0.0 || self.earlier_requests > 0.0) && disk.in_flight > 0;
            // Traffic that outlasts the queue comes from somebody beyond our reach.
            self.foreign_requests += done.requests() - own.requests() - others.requests();
            self.queued_requests = self.queued_requests.max(disk.in_flight as f64);
            let is_endless =
                self.foreign_requests > 3.0 * self.queued_requests || self.waited_seconds > MAX_DRAIN_SECONDS;
            if Flow::BYTES.iter().all(is_drained) && !is_stalled || is_endless {
                self.settled_seconds = Some(0.0);
            }
            return None;
        };
        if *settled_seconds < SETTLE_SECONDS && self.follows_writes {
            *settled_seconds += seconds;
            return None;
        }
        if others[Flow::WriteBytes] > SPOILING_BYTES && self.waited_seconds < 1.0 {
            let (member, work_before) = (self.member, self.work_before);
            *self = Probe {
                waited_seconds: self.waited_seconds + 0.5,
                ..Probe::new(member, work_before, disk.in_flight, true)
            };
            return None;
        }
        self.seconds += seconds;
        self.work += own.total_work();
        self.bytes += own.bytes();
        self.disk_bytes += done.bytes() - others.bytes();
        self.requests += own.requests();
        self.occupied_seconds += disk.request_seconds.iter().sum::<f64>().min(disk.occupied_seconds);
        let enough_seconds =
            if self.requests < ENOUGH_REQUESTS { MEASURE_SECONDS.1 } else { MEASURE_SECONDS.0 };
        (self.seconds >= enough_seconds).then(|| {
            // Requests are counted as they are made, and a deep queue or a cache takes them in gulps.
            let reached = self.disk_bytes / self.bytes.max(1.0);
            let is_gulping = reached < 0.75 || reached < 1.5 && member.per_work(&[Flow::WriteBytes]) > 0.5;
            let work = self.work / self.seconds * if is_gulping { reached } else { 1.0 };
            let gains = work >= 0.7 * self.work_before;
            // One that did worse may only have paused, which tells nothing of how much it disturbs others.
            let usage = if gains { self.occupied_seconds / self.seconds } else { 1.0 };
            let solo =
                Solo::new(member, if gains { work.max(1.0) } else { self.work_before }, usage, self.requests);
            Solo {
                gains,
                is_deep: disk.in_flight as f64 > DEEP_SECONDS * self.requests / self.seconds,
                trust_seconds: if gains { solo.trust_seconds } else { DOUBT_SECONDS },
                ..solo
            }
            .after(member.solo.as_ref())
        })
    }
}
