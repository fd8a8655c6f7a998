//! What is known of one cgroup on one disk.

use super::{Debt, Id, Load, Solo};
use crate::traffic::{Flow, Limits, PerFlow, Speed, Traffic, recency};

/// The kernel lets a limited cgroup go in bursts 100 ms apart, so speeds are averaged over a few of them.
const SPEED_SECONDS: f64 = 0.35;
const MIX_SECONDS: f64 = 1.0;
const STEADY_SECONDS: f64 = 5.0;
const ACTIVE_SECONDS: f64 = 0.6;
/// Writeback pauses while its writer makes the next lump, which must not find the limit gone.
const LUMPY_ACTIVE_SECONDS: f64 = 4.0;
const LUMP_WORK: f64 = (3 << 20) as f64;
/// After a pause this long, it may be doing another job.
const FORGET_SECONDS: f64 = 1.5;
/// It aims this much above a floor, since any stretch of time may end just before it catches up.
const FLOOR_MARGIN: f64 = 1.05;
const MAX_GULP_WORK: f64 = (16 << 20) as f64;
const BULK_REQUEST_WORK: f64 = (256 << 10) as f64;
pub const UNLIMITED: Speed = PerFlow([f64::INFINITY; 4]);

/// The members that take part in sharing a disk.
pub type Active<'a> = [(Id, &'a mut Member)];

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

impl Due {
    /// The part of the disk's time that it may use when everybody gets just their due.
    pub fn part(&self) -> f64 {
        self.share.max(self.portion)
    }
}

#[derive(Clone, Debug)]
pub struct Member {
    /// Its I/O in the latest step.
    pub fresh: Traffic,
    pub speed: Speed,
    /// A longer average, for its kind of requests and for reports.
    pub mix: Speed,
    /// Its work over several rounds of turns, by which its promises are judged.
    pub steady_work: f64,
    pub idle_seconds: f64,
    pub active_seconds: f64,
    /// How long a request of its may be on the disk, during which it shows no I/O.
    wait_seconds: f64,
    /// The most work that it has lately done in one step, and what it has left of its limits' allowance.
    gulp_work: f64,
    unspent_work: Option<f64>,
    /// The largest write that it has lately got through a limit in one piece. The kernel admits a whole
    /// `bio` or nothing and splits it afterwards, and writeback builds them of many megabytes.
    pub lump_work: f64,
    pub solo: Option<Solo>,
    /// The most that the disk has done of its kind of work.
    disk_work: f64,
    pub due: Due,
    /// What its caps allow, and its part of its groups' caps.
    pub cap: Speed,
    /// The work that sharing allows it, if it is held back.
    pub allowed_work: Option<f64>,
    /// A bound on its written bytes that is well above what the disk takes.
    pub write_ceiling: Option<f64>,
    /// The part of its floor that it is to get.
    pub floor_goal_work: f64,
    pub floor_debt: Debt,
    pub share_debt: Debt,
    /// What it has left of the level's allowance, and whether that allowance is its limit.
    pub unused: Debt,
    pub is_held: bool,
}

impl Default for Member {
    fn default() -> Member {
        Member {
            fresh: Traffic::default(),
            speed: Speed::default(),
            mix: Speed::default(),
            steady_work: 0.0,
            idle_seconds: f64::INFINITY,
            active_seconds: 0.0,
            wait_seconds: 0.0,
            gulp_work: 0.0,
            unspent_work: None,
            lump_work: 0.0,
            solo: None,
            disk_work: 1.0,
            due: Due::default(),
            cap: UNLIMITED,
            allowed_work: None,
            write_ceiling: None,
            floor_goal_work: 0.0,
            floor_debt: Debt::default(),
            share_debt: Debt::default(),
            unused: Debt::default(),
            is_held: false,
        }
    }
}

impl Member {
    /// Takes in a step's I/O. `is_probing` says that its speed is not what it usually gets.
    pub fn observe(&mut self, seconds: f64, fresh: Traffic, load: &Load, is_probing: bool) {
        self.fresh = fresh;
        let was_active = self.is_active();
        if was_active {
            self.wait_seconds = load.latency_seconds();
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
        let written = fresh[Flow::WriteBytes] as f64;
        // A limit gives out a slice's allowance ahead.
        if written > 2.0 * limit * (seconds + 0.1) || !was_active && written >= MAX_GULP_WORK / 4.0 {
            self.lump_work = written.min(MAX_GULP_WORK).max(0.97 * self.lump_work);
        } else if fresh[Flow::Reads] > 0 && written == 0.0 {
            self.lump_work *= 0.93;
        } else if written < 0.5 * self.lump_work {
            self.lump_work -= written / 4.0;
        }
        if let Some(solo) = &mut self.solo {
            solo.age_seconds += seconds;
        }
        if fresh.is_empty() && !self.is_active() {
            let idle_seconds = self.idle_seconds + seconds;
            let solo = self.solo.take().filter(|solo| solo.gains);
            let solo = solo.map(|solo| solo.doubted_if(idle_seconds > FORGET_SECONDS));
            let lump_work = self.lump_work * (1.0 - recency(seconds, 5.0));
            *self = Member { idle_seconds, solo, lump_work, cap: self.cap, ..Member::default() };
            return;
        }
        if !fresh.is_empty() {
            self.idle_seconds = 0.0;
        } else if !is_probing || self.allowed_work.is_none() {
            self.idle_seconds += seconds;
        }
        self.disk_work = if self.is_bulk_writer() { load.best_write_work() } else { load.best_work() };
        if is_probing && self.active_seconds > 0.0 {
            return;
        }
        self.active_seconds += seconds;
        let part = |memory| recency(seconds, memory).max(seconds / self.active_seconds);
        self.speed.blend(&fresh.per(seconds), part(SPEED_SECONDS));
        self.mix.blend(&fresh.per(seconds), part(MIX_SECONDS));
        self.steady_work += (work / seconds - self.steady_work) * part(STEADY_SECONDS);
        self.solo.take_if(|solo| !fresh.is_empty() && !solo.is_about(&self.mix));
    }

    pub fn is_active(&self) -> bool {
        let patience_seconds = if self.is_lumpy() { LUMPY_ACTIVE_SECONDS } else { ACTIVE_SECONDS };
        self.idle_seconds < patience_seconds + 1.5 * self.wait_seconds || self.may_be_waiting()
    }

    /// Whether its limit may have yet to admit its next request. Writeback's are many megabytes.
    pub fn may_be_waiting(&self) -> bool {
        self.unspent_work.is_some_and(|unspent| unspent < 2.0 * self.gulp_work)
    }

    pub fn request_work(&self) -> f64 {
        self.mix.total_work() / self.mix.requests().max(1e-9)
    }

    /// The least that it can get at a time.
    pub fn grain_work(&self) -> f64 {
        self.request_work().max(self.lump_work)
    }

    pub fn is_lumpy(&self) -> bool {
        self.lump_work > LUMP_WORK
    }

    pub fn is_bulk_writer(&self) -> bool {
        self.per_work(&[Flow::WriteBytes]) > 0.7 && self.request_work() > BULK_REQUEST_WORK
    }

    /// Its speed alone, if it is known and holding others back brings it nearer.
    pub fn sure_solo(&self) -> Option<&Solo> {
        self.solo.as_ref().filter(|solo| solo.gains)
    }

    /// Its speed alone. Until that is known, it is taken to fill the disk as well as anybody.
    pub fn solo_work(&self) -> f64 {
        self.sure_solo().map_or(self.disk_work, |solo| solo.work)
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

    /// The work that `times` its share comes to, as far as it has a use for that.
    pub fn promised_work(&self, times: f64) -> Option<f64> {
        let solo = self.sure_solo().filter(|_| !self.due.is_outsider)?;
        Some((times * self.due.part() * solo.work).min(times.min(1.0) * self.reach(solo)))
    }

    /// The part of its floor that it has a use for.
    pub fn wanted_floor_work(&self) -> f64 {
        self.sure_solo().map_or(0.0, |solo| (FLOOR_MARGIN * self.due.floor_work).min(self.reach(solo)))
    }

    fn reach(&self, solo: &Solo) -> f64 {
        (solo.work * solo.confidence()).min(0.9 * self.cap_work())
    }

    /// Its latest step's work and its grain, as the time that each would take at this much work a second.
    pub fn step_in_seconds_of(&self, work: f64) -> (f64, f64) {
        (self.fresh.per(1.0).total_work() / work, self.grain_work() / work)
    }

    /// It no longer competes with anybody.
    pub fn release(&mut self) {
        (self.allowed_work, self.is_held, self.floor_goal_work) = (None, false, 0.0);
        (self.floor_debt, self.share_debt, self.unused) = Default::default();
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
