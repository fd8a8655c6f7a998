//! What a cgroup does with the disk to itself, and how far that is to be trusted.

use super::Member;
use crate::traffic::Speed;

/// How long a result is trusted: at first, and once others have confirmed it.
const TRUST_SECONDS: (f64, f64) = (4.0, 100.0);
const DOUBT_SECONDS: f64 = 1.5;
/// A cgroup that keeps the disk less occupied than this disturbs nobody.
const LIGHT_USAGE: f64 = 0.15;
/// Larger requests are all alike: the kernel splits them, and writeback sizes them by chance.
const LARGE_WORK: f64 = (384 << 10) as f64;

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

/// Whether two speeds are made of the same kind of requests.
pub fn are_alike(one: &Speed, other: &Speed) -> bool {
    let size = |mix: &Speed| (mix.total_work() / mix.requests().max(1e-9)).min(LARGE_WORK);
    let written = |mix: &Speed| mix.work()[1] / mix.total_work().max(1e-9);
    (size(one) / size(other)).ln().abs() < 0.6 && (written(one) - written(other)).abs() < 0.35
}

impl Solo {
    /// From a member's speed while nobody else used the disk, which took `requests` to measure.
    pub fn new(member: &Member, work: f64, usage: f64, requests: f64) -> Solo {
        // Under a cap it leaves the disk idle through no choice of its own.
        let usage = usage.clamp(0.01, 1.0);
        let (work, usage) =
            if work >= 0.75 * member.cap_work() { (work / usage, 1.0) } else { (work, usage) };
        Solo {
            work,
            usage,
            gains: true,
            is_deep: true,
            age_seconds: 0.0,
            trust_seconds: TRUST_SECONDS.0,
            requests,
            mix: member.mix,
        }
    }

    /// For a member that did worse alone. It may only have paused, which tells nothing of how much it
    /// disturbs others.
    pub fn without_gain(member: &Member, work_before: f64) -> Solo {
        Solo {
            gains: false,
            trust_seconds: DOUBT_SECONDS,
            ..Solo::new(member, work_before.max(1.0), 1.0, 0.0)
        }
    }

    /// For a member that behaves like the one that was measured.
    pub fn lent_to(&self, member: &Member) -> Solo {
        Solo { mix: member.mix, ..self.clone() }
    }

    /// Whether it was measured on requests like these.
    pub fn is_about(&self, mix: &Speed) -> bool {
        are_alike(mix, &self.mix)
    }

    /// Probing one that is held back costs those who are not, so that is done less often.
    pub fn is_stale(&self, is_held: bool) -> bool {
        self.age_seconds >= self.trust_seconds * if is_held { 6.0 } else { 1.0 }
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

    /// Weighs a new result against the one before. Disturbances only ever make a result too low.
    pub fn after(mut self, earlier: Option<&Solo>) -> Solo {
        let Some(earlier) = earlier.filter(|it| self.gains && it.gains && it.trust_seconds > 0.0) else {
            return self;
        };
        let ratio = self.work / earlier.work;
        if ratio.ln().abs() < 0.2 {
            self.work = earlier.work + (self.work - earlier.work) * if ratio > 1.0 { 0.6 } else { 0.2 };
            self.requests += earlier.requests / 2.0;
            self.trust_seconds = (earlier.trust_seconds * 4.0).clamp(TRUST_SECONDS.0, TRUST_SECONDS.1);
        } else if ratio < 1.0 && earlier.trust_seconds > DOUBT_SECONDS {
            // A hiccup must not leave it unprotected for long.
            self.work = (self.work * earlier.work).sqrt().min(2.0 * self.work);
            self.trust_seconds = DOUBT_SECONDS;
        }
        self
    }
}
