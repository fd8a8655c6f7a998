//! What is known of one cgroup on one disk.

use super::Solo;
use crate::traffic::{Flow, Limits, PerFlow, Speed, Traffic, recency};

/// The kernel lets a limited cgroup go in bursts 100 ms apart, so speeds are averaged over a few of them.
const SPEED_SECONDS: f64 = 0.35;
const MIX_SECONDS: f64 = 1.0;
const ACTIVE_SECONDS: f64 = 0.6;
/// After a pause this long, it may be doing another job.
const FORGET_SECONDS: f64 = 1.5;
/// What it is owed is made up over this long.
const REPAY_SECONDS: f64 = 2.0;
const OWED_SECONDS: (f64, f64) = (-0.8, 0.6);
const MAX_GULP_WORK: f64 = (16 << 20) as f64;
pub const UNLIMITED: Speed = PerFlow([f64::INFINITY; 4]);

/// What the policy gives a member while it is active. Amounts of work are for a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Due {
    /// The part of its speed alone that priorities and weights promise.
    pub share: f64,
    /// The part of the disk's time that is left for it, given what the others need.
    pub portion: f64,
    pub floor_work: f64,
    pub latency_seconds: Option<f64>,
    pub is_outsider: bool,
}

#[derive(Clone, Debug)]
pub struct Member {
    /// Its I/O in the latest step.
    pub fresh: Traffic,
    pub speed: Speed,
    /// A longer average, for its kind of requests and for reports.
    pub mix: Speed,
    pub idle_seconds: f64,
    pub active_seconds: f64,
    /// How long a request of its may be on the disk, during which it shows no I/O.
    wait_seconds: f64,
    /// The most work that it has lately done in one step, and what it has left of its limits' allowance.
    gulp_work: f64,
    unspent_work: Option<f64>,
    pub solo: Option<Solo>,
    pub due: Due,
    /// What its caps allow, and its part of its groups' caps.
    pub cap: Speed,
    /// The work that sharing allows it, if it is held back.
    pub allowed_work: Option<f64>,
    /// A bound on its written bytes that is well above what the disk takes.
    pub write_ceiling: Option<f64>,
    /// Seconds of its due that it has missed, or had in advance.
    pub owed_seconds: f64,
    /// For how long it has stayed well under `allowed_work`.
    pub slack_seconds: f64,
}

impl Default for Member {
    fn default() -> Member {
        Member {
            fresh: Traffic::default(),
            speed: Speed::default(),
            mix: Speed::default(),
            idle_seconds: f64::INFINITY,
            active_seconds: 0.0,
            wait_seconds: 0.0,
            gulp_work: 0.0,
            unspent_work: None,
            solo: None,
            due: Due::default(),
            cap: UNLIMITED,
            allowed_work: None,
            write_ceiling: None,
            owed_seconds: 0.0,
            slack_seconds: 0.0,
        }
    }
}

impl Member {
    /// Takes in a step's I/O. `is_probing` says that its speed is not what it usually gets.
    pub fn observe(&mut self, seconds: f64, fresh: Traffic, disk_latency_seconds: f64, is_probing: bool) {
        self.fresh = fresh;
        if self.is_active() {
            self.wait_seconds = disk_latency_seconds;
        }
        let (work, limit) =
            (fresh.per(1.0).total_work(), self.allowed_work.unwrap_or(f64::INFINITY).min(self.cap_work()));
        let unspent =
            (self.unspent_work.unwrap_or(0.0) + limit * seconds - work).clamp(0.0, 2.5 * self.gulp_work);
        self.unspent_work = limit.is_finite().then_some(unspent);
        if work > 0.0 {
            // Writeback's next request can be far larger than its last.
            let least = if fresh[Flow::WriteBytes] >= 1 << 19 { MAX_GULP_WORK / 4.0 } else { 0.0 };
            self.gulp_work = work.clamp(least, MAX_GULP_WORK).max(0.9 * self.gulp_work);
        }
        if let Some(solo) = &mut self.solo {
            solo.age_seconds += seconds;
        }
        if fresh.is_empty() && !self.is_active() {
            let idle_seconds = self.idle_seconds + seconds;
            let solo = self.solo.take().map(|solo| solo.doubted_if(idle_seconds > FORGET_SECONDS));
            *self = Member { idle_seconds, solo, cap: self.cap, ..Member::default() };
            return;
        }
        if !fresh.is_empty() {
            self.idle_seconds = 0.0;
        } else if !is_probing || self.allowed_work.is_none() {
            self.idle_seconds += seconds;
        }
        if is_probing && self.active_seconds > 0.0 {
            return;
        }
        self.active_seconds += seconds;
        let part = |memory| recency(seconds, memory).max(seconds / self.active_seconds);
        self.speed.blend(&fresh.per(seconds), part(SPEED_SECONDS));
        self.mix.blend(&fresh.per(seconds), part(MIX_SECONDS));
        self.solo.take_if(|solo| !fresh.is_empty() && !solo.is_about(&self.mix));
    }

    pub fn is_active(&self) -> bool {
        self.idle_seconds < ACTIVE_SECONDS + 1.5 * self.wait_seconds || self.may_be_waiting()
    }

    /// Whether its limit may have yet to admit its next request. Writeback's are many megabytes.
    pub fn may_be_waiting(&self) -> bool {
        self.unspent_work.is_some_and(|unspent| unspent < 2.0 * self.gulp_work)
    }

    pub fn request_work(&self) -> f64 {
        self.mix.total_work() / self.mix.requests().max(1e-9)
    }

    pub fn work(&self) -> f64 {
        self.speed.total_work()
    }

    /// How much of some flows there is in one unit of its work.
    pub fn per_work(&self, flows: &[Flow]) -> f64 {
        self.mix.sum(flows) / self.mix.total_work().max(1e-9)
    }

    pub fn cap_work(&self) -> f64 {
        Flow::ALL
            .map(|flow| self.cap[flow] / self.per_work(&[flow]))
            .into_iter()
            .fold(f64::INFINITY, f64::min)
    }

    pub fn is_at_cap(&self) -> bool {
        Flow::ALL.into_iter().any(|flow| self.mix[flow] >= 0.75 * self.cap[flow])
    }

    /// The work that its share comes to, if it is known and holding others back can bring it about.
    pub fn promised_work(&self) -> Option<f64> {
        let solo = self.solo.as_ref().filter(|solo| solo.gains && !self.due.is_outsider)?;
        Some((self.due.share.max(self.due.portion) * solo.work).min(self.reach(solo, solo.confidence())))
    }

    /// The part of its floor that it has a use for.
    pub fn wanted_floor_work(&self) -> f64 {
        let solo = self.solo.as_ref().filter(|solo| solo.gains);
        solo.map_or(0.0, |solo| self.due.floor_work.min(self.reach(solo, solo.confidence().max(0.9))))
    }

    fn reach(&self, solo: &Solo, confidence: f64) -> f64 {
        (solo.work * confidence).min(0.9 * self.cap_work())
    }

    /// Notes how its latest step compares with the work that it should have done in a second.
    pub fn settle(&mut self, seconds: f64, due_work: f64, may_be_ahead: bool) {
        let done_seconds = self.fresh.per(1.0).total_work() / due_work.max(1.0);
        let least = if may_be_ahead { OWED_SECONDS.0 } else { 0.0 };
        self.owed_seconds = (self.owed_seconds + seconds - done_seconds).clamp(least, OWED_SECONDS.1);
    }

    /// The factor on its due that makes up for what it is owed.
    pub fn repayment(&self) -> f64 {
        1.0 + self.owed_seconds / REPAY_SECONDS
    }

    pub fn limits(&self) -> Limits {
        let mut rates = self.cap;
        rates[Flow::WriteBytes] = rates[Flow::WriteBytes].min(self.write_ceiling.unwrap_or(f64::INFINITY));
        if let Some(allowed) = self.allowed_work {
            for ((bytes, _), work) in Flow::SIDES.into_iter().zip(self.mix.work()) {
                // Each direction has room to grow, and repayment keeps their sum.
                let part = (1.15 * work / self.mix.total_work().max(1e-9)).clamp(0.3, 1.0);
                let bytes_per_work = if self.mix[bytes] > 1.0 { self.mix[bytes] / work } else { 1.0 };
                rates[bytes] = rates[bytes].min((allowed * part * bytes_per_work).max(2048.0));
            }
        }
        Limits::of(&rates)
    }
}
