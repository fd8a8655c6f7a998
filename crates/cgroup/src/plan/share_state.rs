//! What one member gets and may have of a shared disk, and the rates that its part of the disk comes to.

use iofair_sched::internal::SURPRISE;

use super::Member;
use super::member::UNLIMITED;
use super::trial::Response;
use crate::load::Load;
use crate::price::Price;
use crate::traffic::{Flow, Speed, recency};

/// Limits begin once somebody is this far behind.
pub const BEHIND_SECONDS: f64 = 0.5;
/// A promise is judged over this long.
pub const JUDGE_SECONDS: f64 = 3.0;
/// A member that uses this much of its limit wants more. One that has not for so long loses the limit.
const PRESSING: f64 = 0.7;
const LINGER_SECONDS: f64 = 10.0;
/// A response is trusted for this long after it was measured.
const TRUST_SECONDS: f64 = 30.0;
/// So much of its limit that a member has missed or overdrawn is made up for, by up to half of the limit.
const CREDIT_SECONDS: f64 = 6.0;
/// With requests of this size, a member alone could reach the best speed that the disk has shown.
const STREAM_BYTES: f64 = 65536.0;
/// A limit admits a lump of write-back whole, and only a limit on requests spreads its pieces out.
const SPREAD: f64 = 1.5;
/// Write-back that waits for a limit holds up the journal, and so everybody's commits. So a writer that is slowed
/// where it dirties has no limit, until it is rid of what it had dirty and still writes too much in other ways.
const BACKSTOP: f64 = 1.5;
const DRAIN_SECONDS: f64 = 3.0;

/// It outlasts the member's pauses.
#[derive(Debug, Default)]
pub struct ShareState {
    /// Its speed as a part of its speed alone, at the least: now, and over long enough to judge it.
    pub progress: f64,
    pub mean_progress: f64,
    pub behind_seconds: f64,
    /// The part of the disk's time that it may use, and whether it would use more.
    pub allowed: Option<f64>,
    pub is_pressing: bool,
    /// The same as the kernel's limits, and in the bytes a second that it may dirty.
    pub ration: Option<Speed>,
    pub dirtying_rate: Option<f64>,
    /// The latest, and how long ago it was measured.
    pub response: Option<(Response, f64)>,
    /// The bound on its sensitivity that its waits gave while nobody was limited.
    pub bound: Option<f64>,
    /// Since it last used up its limit.
    pub slack_seconds: f64,
    credit_seconds: f64,
    /// What it dirtied before it was slowed is passing its limit, as write-back does on v1.
    is_flooding: bool,
    /// For how long it has been slowed where it dirties, and how far its writes have got ahead all the same.
    held_seconds: f64,
    escaped_seconds: f64,
}

impl ShareState {
    pub fn sensitivity(&self) -> f64 {
        self.response.map_or(self.bound.unwrap_or(1.0), |(it, _)| it.sensitivity).max(1e-3)
    }

    pub fn is_behind(&self) -> bool {
        self.behind_seconds >= BEHIND_SECONDS
    }

    /// Returns whether it is worth keeping for a member that is away.
    pub fn age(&mut self, seconds: f64) -> bool {
        self.response = self.response.map(|(it, age)| (it, age + seconds)).filter(|it| it.1 < TRUST_SECONDS);
        self.slack_seconds += seconds;
        if self.slack_seconds > LINGER_SECONDS {
            self.release();
        }
        self.allowed.is_some() || self.response.is_some()
    }

    /// Without a new test, a member that seems less sensitive has more likely changed its work.
    pub fn learn(&mut self, mut response: Response, is_retold: bool) {
        if let Some((earlier, age)) = self.response.filter(|_| is_retold) {
            response.sensitivity = response.sensitivity.max(earlier.sensitivity - age / TRUST_SECONDS);
        }
        self.response = Some((response, 0.0));
    }

    pub fn release(&mut self) {
        (self.allowed, self.ration, self.dirtying_rate) = (None, None, None);
        (self.credit_seconds, self.held_seconds) = (0.0, 0.0);
    }

    /// Drops a response that leaves it little protection and no longer fits what it does. Returns whether it did.
    pub fn outgrow(&mut self, member: &Member, others: f64) -> bool {
        let is_outgrown = |it: &Response| {
            let (part, expected) = (member.mix.total_work() / it.alone, 1.0 - it.sensitivity * others);
            it.sensitivity < 0.9 && (part > SURPRISE || member.waiting() > 0.5 && part * SURPRISE < expected)
        };
        self.response.take_if(|(it, _)| is_outgrown(it)).is_some()
    }

    /// `others` is the part of the disk's time that it has not taken itself.
    pub fn measure(&mut self, seconds: f64, member: &Member, price: &Price, others: f64) {
        let (own, allowed) = (price.of(&member.served), self.allowed.unwrap_or(0.0));
        if own.max(price.of(&member.speed)) >= PRESSING * allowed {
            self.slack_seconds = 0.0;
        }
        self.is_pressing = allowed > 0.0 && self.slack_seconds < BEHIND_SECONDS + member.limit_wait_seconds();
        let is_over = own > 2.0 * allowed && member.backlog_bytes() > member.served.bytes() / 2.0;
        self.is_flooding = is_over && (self.is_flooding || allowed == 0.0);
        if allowed > 0.0 && !self.is_flooding && member.is_busy() {
            let unused_seconds = seconds - price.of(&member.fresh) / allowed;
            self.credit_seconds =
                (self.credit_seconds + unused_seconds).clamp(-CREDIT_SECONDS / 2.0, CREDIT_SECONDS);
        }
        if let Some(rate) = self.dirtying_rate.filter(|_| member.is_held) {
            self.held_seconds += seconds;
            let excess = member.fresh[Flow::WriteBytes] / rate - seconds * (1.0 + BACKSTOP) / 2.0;
            let most = if self.held_seconds < DRAIN_SECONDS { 0.0 } else { DRAIN_SECONDS };
            self.escaped_seconds = (self.escaped_seconds + excess).clamp(0.0, most);
        }
        self.progress = if self.is_pressing { own } else { own.max(1.0 - self.sensitivity() * others) };
        let news = recency(seconds, JUDGE_SECONDS).max(seconds / member.active_seconds);
        self.mean_progress += (self.progress - self.mean_progress) * news;
    }

    /// The factor on its part that makes up for what it has lately missed or overdrawn.
    pub fn repayment(&self, member: &Member, is_paced: bool) -> f64 {
        // One that is held pays for its overdrafts there.
        let (least, most) = (if member.is_held { 1.0 } else { 0.5 }, if is_paced { 1.0 } else { 1.5 });
        if self.is_flooding { 0.0 } else { (1.0 + self.credit_seconds / CREDIT_SECONDS).clamp(least, most) }
    }

    /// Sets the rates at which its kind of requests take `part` of the disk's time, and no less than `least`.
    pub fn ration(&mut self, [part, least]: [f64; 2], member: &Member, price: &Price, load: &Load) {
        let mut rates = UNLIMITED;
        for (side, bytes) in Flow::BYTES.into_iter().enumerate() {
            let other = price.of_side(1 - side, &member.mix);
            let size = member.request_bytes(side);
            // On a disk that seeks, mixing hides most of a stream's speed alone.
            let known = if size >= STREAM_BYTES { least * load.best_bytes(side) } else { 0.0 };
            let rate = (part - other).max(part / 2.0).max(least) * size / price.of_requests(side, size, 1.0);
            rates[bytes] = rate.max(known);
        }
        self.dirtying_rate = Some(rates[Flow::WriteBytes]);
        if member.is_held {
            rates[Flow::WriteBytes] *=
                if self.escaped_seconds > DRAIN_SECONDS / 2.0 { BACKSTOP } else { f64::INFINITY };
        }
        if member.is_bulk_writer() {
            rates[Flow::Writes] = (SPREAD * rates[Flow::WriteBytes] / member.request_bytes(1)).ceil();
        }
        self.ration = Some(rates);
    }
}
