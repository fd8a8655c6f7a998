//! Latency targets, stated or implied.
//!
//! A tenant that is mostly absent cannot clock the others' work with its own round trips. They are
//! paced by the clock instead, in small pieces, so that the disk holds little whenever it arrives.
//! Each such tenant steers the pace by its own latency, and the slowest pace applies.

use crate::Op;
use crate::time::{MICROSECOND, MILLISECOND, SECOND, blend};

/// A light tenant with no target is given this many times its unloaded latency,
const IMPLIED_LATENCIES: f64 = 8.0;
/// or this, which even a fast disk needs in flight to ride out a late wake-up.
const LEAST_IMPLIED_NS: f64 = 2.0 * MILLISECOND as f64;
/// An implied target may cost the others no more than a tenth, and a stated one three quarters.
const SLOWEST_IMPLIED_PACE: f64 = 0.9;
const SLOWEST_PACE: f64 = 0.25;
/// At this pace nothing is paced. It is above 1 because device times are estimates.
const FREE_PACE: f64 = 1.3;
/// A late request cuts the pace by this, and a timely one adds an 800th as much: in balance, one in 800
/// is late at full pace, and one in 200 at the slowest.
const CUT: f64 = 0.14;
const RISE: f64 = CUT / 800.0;
/// While all recent requests take less than this part of the target, the pace rises quickly.
const ROOMY: f64 = 0.75;
const ROOMY_AFTER_CUT: f64 = 0.6;
const QUICK_RISE: f64 = 0.01;
/// "Recent" is then the last one or two hundred requests.
const PEAK_DECAY: f64 = 0.995;
/// The rest of a target is left for the time outside the scheduler.
const AIM: f64 = 0.96;
const COMMIT_AIM: f64 = 0.84;
/// After this many late requests at the slowest pace, with hardly a timely one, pacing is given up for a while.
const FUTILE_REQUESTS: f64 = 50.0;
const RESPITE_NS: u64 = 30 * SECOND;
/// How long after exceeding its share a tenant still counts as beyond it.
const EXCESS_NS: u64 = 200 * MILLISECOND;

/// One tenant's demands on the others.
#[derive(Debug)]
pub(crate) struct Guard {
    /// The tightest target of its group and those above.
    pub stated_ns: Option<u64>,
    pace: f64,
    unloaded_ns: f64,
    /// The last latency over the target, and a slowly falling maximum of that.
    load: f64,
    peak: f64,
    last_cut: u64,

    futility: f64,
    respite_until: Option<u64>,
    excess_since: u64,
    excess_until: u64,
    last_write: u64,
    /// When the write came that the latest flush makes durable, or else the flush itself.
    commit_began: u64,
}

impl Default for Guard {
    fn default() -> Self {
        Self {
            stated_ns: None,
            pace: 0.9,
            unloaded_ns: 0.0,
            load: 0.0,
            peak: ROOMY,
            last_cut: 0,
            futility: 0.0,
            respite_until: None,
            excess_since: 0,
            excess_until: 0,
            last_write: 0,
            commit_began: 0,
        }
    }
}

impl Guard {
    /// `follows` says that the client sent it in answer to its last reply.
    #[inline]
    pub fn on_write(&mut self, now: u64, op: Op, follows: bool) {
        if op == Op::Flush {
            let window = self.stated_ns.unwrap_or(0).saturating_mul(2);
            let paired = follows || now.saturating_sub(self.last_write) < window;
            self.commit_began =
                if paired && self.last_write > self.commit_began { self.last_write } else { now };
        } else {
            self.last_write = now;
        }
    }

    /// The stated target, unless holding the others back cannot meet it.
    fn usable_ns(&self) -> Option<u64> {
        self.stated_ns.filter(|&stated| self.unloaded_ns < stated as f64 && self.respite_until.is_none())
    }

    /// Notes that the tenant wanted more than its share, where its target does not hold.
    pub fn on_excess(&mut self, now: u64) {
        if now >= self.excess_until {
            self.excess_since = now;
        }
        self.excess_until = now + EXCESS_NS;
    }

    pub fn target_ns(&self) -> f64 {
        let implied = || (IMPLIED_LATENCIES * self.unloaded_ns).max(LEAST_IMPLIED_NS);
        self.usable_ns().map_or_else(implied, |stated| stated as f64)
    }

    /// Steers by a request that came at `arrived` and went ahead of the order.
    pub fn on_reply(&mut self, now: u64, op: Op, arrived: u64, unloaded_ns: f64) {
        let weight = if self.unloaded_ns == 0.0 { 1.0 } else { 0.125 };
        blend(&mut self.unloaded_ns, unloaded_ns, weight);
        let began = if op == Op::Flush { self.commit_began.min(arrived) } else { arrived };
        let load = now.saturating_sub(began) as f64
            / (if began < arrived { COMMIT_AIM } else { AIM } * self.target_ns());
        // While latency falls from one request to the next, the last cut is still at work.
        let before = core::mem::replace(&mut self.load, load);
        self.peak = (self.peak * PEAK_DECAY).max(load.min(1.5));
        self.respite_until.take_if(|until| now >= *until);
        let slowest = if self.usable_ns().is_some() { SLOWEST_PACE } else { SLOWEST_IMPLIED_PACE };
        if now < self.excess_until {
            // The target does not hold now. The pace is kept for when the tenant has caught up.
        } else if load <= 1.0 {
            self.pace *= 1.0
                + if self.peak < if self.last_cut == 0 { ROOMY } else { ROOMY_AFTER_CUT } {
                    QUICK_RISE
                } else {
                    RISE / self.pace
                };
            self.futility *= 0.9;
        } else if self.pace <= slowest {
            self.futility += 1.0;
        } else if began >= self.last_cut && load >= before {
            self.pace = self.pace.min(1.0) * (1.0 - CUT);
            self.last_cut = now;
        }
        if self.futility >= FUTILE_REQUESTS && self.usable_ns().is_some() {
            (self.futility, self.respite_until) = (0.0, Some(now + RESPITE_NS));
        }
        self.pace = self.pace.clamp(slowest, FREE_PACE);
    }

    /// How long after its last request the others are still kept ready for its next.
    pub fn linger_ns(&self, last_gap_ns: u64) -> u64 {
        let longest_ns = if self.stated_ns.is_some() { 10 * SECOND } else { 3 * SECOND };
        let expected_ns = if last_gap_ns < longest_ns { 3 * last_gap_ns } else { 0 };
        expected_ns.clamp(500 * MILLISECOND, longest_ns)
    }

    /// `commits` says that the tenant flushes its writes, so that two requests must fit in the target.
    pub fn demand(&self, now: u64, commits: bool, is_bulk: bool) -> Option<Demand> {
        if is_bulk && now < self.excess_until && now >= self.excess_since + SECOND {
            return None;
        }
        let stated = self.usable_ns().is_some();
        let target_ns = self.target_ns() / if commits && stated { 2.0 } else { 1.0 };
        (self.unloaded_ns > 0.0 || stated).then_some(Demand { target_ns, pace: self.pace, stated })
    }
}

/// What guards ask of the other tenants.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub target_ns: f64,
    /// Device time a second.
    pub pace: f64,
    pub stated: bool,
}

impl Demand {
    pub fn and(self, other: Self) -> Self {
        Self {
            target_ns: self.target_ns.min(other.target_ns),
            pace: self.pace.min(other.pace),
            stated: self.stated || other.stated,
        }
    }
}

/// Spaces dispatches out.
#[derive(Debug, Default)]
pub(crate) struct Pacer {
    demand: Option<Demand>,
    pub next: u64,
    /// It has held a dispatch back since this was last cleared.
    pub held: bool,
}

impl Pacer {
    pub fn set(&mut self, demand: Option<Demand>) {
        self.demand = demand.filter(|demand| demand.pace < FREE_PACE);
        if self.demand.is_none() {
            self.next = 0;
        }
    }

    pub fn pace(&self) -> f64 {
        self.demand.map_or(1.0, |demand| demand.pace.min(1.0))
    }

    #[inline]
    pub fn charge(&mut self, now: u64, device_ns: f64) {
        if let Some(Demand { target_ns, pace, stated }) = self.demand {
            // A late timer is made good, with a burst that is small beside the target.
            let credit_ns = ((target_ns / if stated { 16.0 } else { 4.0 }) as u64).max(200 * MICROSECOND);
            // Turns may go ahead of the pace, and that runs up no debt.
            self.next = self.next.clamp(now.saturating_sub(credit_ns), now) + (device_ns / pace) as u64;
        }
    }
}

/// Counts of requests and of late ones, for each of the last ten seconds.
#[derive(Debug, Default)]
pub(crate) struct Record {
    seconds: [(u64, u64, u64); 10],
    pub late: u64,
}

impl Record {
    pub fn add(&mut self, now: u64, requests: u64, late: bool) {
        let second = now / SECOND;
        let slot = &mut self.seconds[(second % 10) as usize];
        if slot.0 != second {
            *slot = (second, 0, 0);
        }
        let late = if late { requests } else { 0 };
        (slot.1, slot.2, self.late) = (slot.1 + requests, slot.2 + late, self.late + late);
    }

    pub fn is_met(&self, now: u64) -> Option<bool> {
        let recent = self.seconds.iter().filter(|slot| slot.0 + 10 > now / SECOND);
        let (requests, late) = recent.fold((0, 0), |sums, slot| (sums.0 + slot.1, sums.1 + slot.2));
        (requests > 0).then_some(late * 100 <= requests)
    }
}
