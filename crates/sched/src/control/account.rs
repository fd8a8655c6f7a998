//! A tenant's one account: what it has had against what it is due.

use core::ops::AddAssign;

use crate::tuning::{DEMAND_SPAN, LEEWAY_SCALE, RATE_SPAN, SMOOTHING, WAY};
use crate::units::{DeviceTime, SoloTime, Time, blend};

/// What a tenant, or all those under a group, did between two reviews.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub work: SoloTime,
    /// What the work is sure to have been worth.
    pub least: SoloTime,
    pub device: DeviceTime,
    /// Time with nothing outstanding, and time in which only caps kept it from the disk.
    pub paused: Time,
    pub capped: Time,
    /// The part of both that came in spells too long to wait for.
    pub rested: Time,
    /// By how much its pauses were longer than with the disk to itself.
    pub delayed: Time,
    /// What the requests took, and what they are known to take on an empty disk.
    pub latency: Time,
    pub unloaded: Time,
    /// By side.
    pub bytes: [f64; 2],
    pub requests: [f64; 2],
    /// What the slowest request took.
    pub slowest: Time,
    /// A request had to wait.
    pub waited: bool,
}

impl AddAssign<&Self> for Usage {
    fn add_assign(&mut self, other: &Self) {
        self.work += other.work;
        self.device += other.device;
        self.waited |= other.waited;
        for side in 0..2 {
            self.bytes[side] += other.bytes[side];
            self.requests[side] += other.requests[side];
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Account {
    /// How far its progress is ahead of its due.
    surplus: Time,
    /// The work that it may still send ahead of the order, and the most that it can save.
    allowance: SoloTime,
    most_allowance: SoloTime,
    /// Recent means, as parts of the time.
    work: f64,
    least: f64,
    idle: f64,
    rest: f64,
    delay: f64,
    /// How far it has lately fallen short of its due, as a part of that.
    lack: f64,
    latency: f64,
    unloaded: f64,
}

impl Account {
    /// For a tenant that comes from a rest, and may send this much at once.
    pub fn rested(allowance: SoloTime) -> Self {
        Self { allowance, most_allowance: allowance, rest: f64::EPSILON, ..Self::default() }
    }

    /// `round` is how long it may have to wait for its turn, and `saving` how much of its due it may save.
    pub fn review(
        &mut self,
        usage: &mut Usage,
        [due, margin]: [f64; 2],
        [elapsed, round, saving]: [Time; 3],
    ) {
        let (idle, news) = (usage.paused + usage.capped, elapsed.weight_in(DEMAND_SPAN + round * 2.0));
        blend(&mut self.work, usage.work.wall() / elapsed, news);
        blend(&mut self.least, usage.least.wall() / elapsed, news);
        blend(&mut self.idle, idle / elapsed, news);
        blend(&mut self.rest, usage.rested / elapsed, news);
        blend(&mut self.delay, usage.delayed / elapsed, news);
        blend(&mut self.latency, usage.latency / elapsed, news);
        blend(&mut self.unloaded, usage.unloaded / elapsed, news);
        // A deep queue pauses though it always has something out, and a client that waits for a CPU does not.
        let unseen = elapsed * (self.progress().0 - self.work - self.idle);
        usage.paused += unseen;
        let worth = (usage.work.wall() + idle + unseen) / due;
        blend(&mut self.lack, 1.0 - worth / elapsed, elapsed.weight_in(RATE_SPAN * 2.0 + round * 4.0));
        self.lack = self.lack.clamp(-1.0, 1.0);
        let gain = worth / margin - elapsed;
        self.surplus = (self.surplus + gain).min(LEEWAY_SCALE * 8.0).max(LEEWAY_SCALE * -4.0);
        self.most_allowance = (saving + round).alone() * due;
        self.allowance += elapsed.alone() * due;
        self.allowance = self.allowance.min(self.most_allowance).max(SoloTime::ZERO - self.most_allowance);
    }

    pub fn spend(&mut self, work: SoloTime) {
        self.allowance -= work;
    }

    pub fn has_allowance(&self) -> bool {
        self.allowance > SoloTime::ZERO
    }

    /// Whether it has lately asked for no more than its due.
    pub fn is_modest(&self) -> bool {
        self.allowance > self.most_allowance / 2.0
    }

    /// Whether it often has nothing to ask for. A small tenant that just keeps up has only short rests.
    pub fn rests(&self, is_bulk: bool) -> bool {
        self.rest * if is_bulk { 1.0 } else { 4.0 } > self.work
    }

    /// Its recent solo time a second.
    pub fn work(&self) -> f64 {
        self.work
    }

    /// Its recent speed as a part of its solo speed: as estimated, and at the least.
    pub fn progress(&self) -> (f64, f64) {
        // No client is slowed by more than its requests are. Test: seed 36.
        let ease = if self.latency > 0.0 { (self.unloaded / self.latency).min(1.0) } else { 0.0 };
        let bound = (1.0 - self.idle) * ease;
        let idle = self.idle * self.own_part();
        (self.work.max(bound) + idle, self.least.max(bound) + idle)
    }

    /// The part of its pauses that it would also make on a disk of its own, with no way to the scheduler and back.
    pub fn own_part(&self) -> f64 {
        let delay = self.delay.max(0.0) + (self.work * WAY).min((self.idle - self.rest).max(0.0));
        (1.0 - delay / (self.idle + f64::EPSILON)).max(0.0)
    }

    pub fn lack(&self) -> f64 {
        self.lack.clamp(0.0, 2.0 * SMOOTHING)
    }

    /// How many times their share of work the others may do for each step of its own. Test: the lab's totals.
    pub fn leeway(&self) -> f64 {
        let root = 1.0 + (self.surplus.max(Time::ZERO) / LEEWAY_SCALE).min(4.0);
        root * root
    }
}
