//! `low-limit`: the `io.low` of Linux 4.11 to 6.9, which held every group to its floor to protect one.
//!
//! The disk is in one of two states. While it is *low*, each floor acts as a cap. It leaves that state when
//! every group is either held at its floor or idle, and the caps then rise by half a floor each slice. A
//! group that is under its floor and not idle halves the rise, and at zero the disk is low again.
//!
//! `io.low` had no floor for both directions together, so `min` sets one for each, and a group counts as
//! held only if it is held in both. The thresholds for idleness are those of Valente's tests.
//!
//! His script moves only the I/O controller to cgroup v2. Without the memory controller there, Linux charges the
//! page cache's writes to the root group, which has no limit and counts in no decision. So does this model.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::time::Duration;

use iofair_sched::{GroupId, GroupSettings, Instant, Rate};

use crate::discipline::{Discipline, Queued, WRITE, data_bytes, direction, entry};

const SLICE: Duration = Duration::from_millis(20);
const MOST_RISE: u32 = 4096;
/// A group is idle if it thinks longer than this on average, or four times as long just now.
const IDLE_THINK: Duration = Duration::from_millis(1);
/// It is also taken for idle while four requests in five are at most this much slower than usual.
const LATENCY_SLACK: Duration = Duration::from_micros(100);
/// What a group with no floor may do while the disk is low.
const LEAST_BYTES_PER_SECOND: f64 = (320 << 10) as f64;
const LEAST_IOPS: f64 = 10.0;
/// Usual latencies are kept for sizes of 4 KiB, 8 KiB and so on, and renewed this often from this many samples.
const SIZE_CLASSES: usize = 9;
const RENEWAL: Duration = Duration::from_secs(1);
const LEAST_SAMPLES: u32 = 32;

/// One direction of a group.
#[derive(Default)]
struct Limiter {
    floor: Rate,
    queue: VecDeque<Queued>,
    /// The allowance counts from here, and this much of it is used, in time at the floor.
    start: Instant,
    spent: Duration,
    last_sent: Instant,
    /// Its first request is held until then.
    held_until: Option<Instant>,
    /// When it was last held, or seen running at its floor.
    at_floor: Option<Instant>,
    /// The time that its floor allows for what it has sent since the last check.
    sent: Duration,
}

impl Limiter {
    fn has_floor(&self) -> bool {
        self.floor != Rate::default()
    }

    /// How long a request takes at the floor.
    fn price(&self, queued: &Queued) -> Duration {
        let bytes = data_bytes(&queued.request) as f64;
        let requests = f64::from(u8::from(!queued.request.continues));
        let over =
            |amount: f64, rate: Option<NonZeroU64>| rate.map_or(0.0, |rate| amount / rate.get() as f64);
        Duration::from_secs_f64(match self.has_floor() {
            true => over(bytes, self.floor.bytes_per_second).max(over(requests, self.floor.iops)),
            false => (bytes / LEAST_BYTES_PER_SECOND).max(requests / LEAST_IOPS),
        })
    }

    /// Each slice's allowance is handed out at its start. The present cap applies to earlier slices too.
    fn is_due(&self, now: Instant, queued: &Queued, rise: u32) -> Result<(), Instant> {
        let needed = (self.spent + self.price(queued)) * 2 / (2 + rise);
        if needed <= SLICE * (slices(now.since(self.start)) + 1) { Ok(()) } else { Err(self.start + needed) }
    }

    fn charge(&mut self, now: Instant, queued: &Queued, rise: u32) {
        let (price, past) = (self.price(queued), SLICE * slices(now.since(self.start)));
        self.spent = (self.spent + price).saturating_sub(past * (2 + rise) / 2);
        (self.start, self.last_sent, self.sent) = (self.start + past, now, self.sent.saturating_add(price));
    }
}

fn slices(time: Duration) -> u32 {
    (time.as_nanos() / SLICE.as_nanos()) as u32
}

#[derive(Default)]
struct Group {
    limiters: [Limiter; 2],
    checked: Instant,
    last_finish: Option<Instant>,
    /// The mean time from its last completion to its next request, even while others are on the disk.
    think_time: Duration,
    is_thinking: bool,
    /// Recent requests, the slow ones among them, and when both were last halved.
    requests: u32,
    slow_requests: u32,
    halved: Instant,
}

impl Group {
    /// Waiting for the disk or for its cap looks just like having nothing to do.
    fn is_idle(&self, now: Instant) -> bool {
        self.last_finish.is_none_or(|finish| now.since(finish) > 4 * IDLE_THINK)
            || self.think_time > IDLE_THINK
            || self.slow_requests * 5 < self.requests
    }

    fn is_under_floor(&self, now: Instant) -> bool {
        let mut floored = self.limiters.iter().filter(|limiter| limiter.has_floor());
        floored.any(|limiter| limiter.at_floor.is_none_or(|time| now.since(time) >= SLICE))
    }

    fn needs_no_protection(&self, now: Instant) -> bool {
        let unused = self.limiters.iter().all(|limiter| limiter.at_floor.is_none());
        let held = self.limiters.iter().all(|limiter| !limiter.has_floor() || !limiter.queue.is_empty());
        unused || held || (self.is_under_floor(now) && self.is_idle(now))
    }
}

/// The disk's latency for one direction and size, while it is low.
#[derive(Clone, Copy, Default)]
struct Usual {
    latency: Duration,
    is_known: bool,
    total: Duration,
    samples: u32,
}

#[derive(Default)]
pub struct LowLimit {
    groups: Vec<Group>,
    any_floor: bool,
    is_low: bool,
    /// When the disk became low, or the moment from which the rise counts.
    since: Instant,
    usual: [[Usual; SIZE_CLASSES]; 2],
    renewed: Instant,
    writing_back: Vec<GroupId>,
    for_root: VecDeque<Queued>,
}

impl LowLimit {
    pub fn new(writing_back: &[GroupId]) -> Self {
        Self { writing_back: writing_back.to_vec(), ..Self::default() }
    }

    fn is_roots(&self, queued: &Queued) -> bool {
        direction(&queued.request) == WRITE && self.writing_back.contains(&queued.request.group)
    }

    fn rise(&self, now: Instant) -> u32 {
        if self.is_low { 0 } else { slices(now.since(self.since)).min(MOST_RISE) }
    }

    /// `held` has just been held back, and so needs no protection itself.
    fn consider_leaving_low(&mut self, now: Instant, held: Option<usize>) {
        let content = |(index, group): (usize, &Group)| Some(index) == held || group.needs_no_protection(now);
        if self.is_low && now.since(self.since) >= SLICE && self.groups.iter().enumerate().all(content) {
            (self.is_low, self.since) = (false, now);
            self.groups
                .iter_mut()
                .flat_map(|group| &mut group.limiters)
                .for_each(|limiter| limiter.held_until = None);
        }
    }

    /// Once a slice, as a group sends requests.
    fn check(&mut self, now: Instant, index: usize) {
        let rise = self.rise(now);
        let group = &mut self.groups[index];
        let elapsed = now.since(group.checked);
        if elapsed < SLICE {
            return;
        }
        group.checked = now;
        for limiter in &mut group.limiters {
            if std::mem::take(&mut limiter.sent) >= elapsed {
                limiter.at_floor = Some(now);
            }
        }
        if rise > 0 && group.is_under_floor(now) && !group.is_idle(now) {
            let earlier = (SLICE * (rise / 2)).as_nanos() as u64;
            (self.is_low, self.since) = (rise / 2 == 0, Instant::from_nanos(now.as_nanos() - earlier));
        }
        self.consider_leaving_low(now, None);
    }

    /// A larger request is never expected to be quicker than a smaller one.
    fn renew_usual_latencies(&mut self) {
        for sizes in &mut self.usual {
            let mut least = Duration::ZERO;
            for usual in sizes {
                if usual.samples >= LEAST_SAMPLES {
                    let mean = usual.total / usual.samples;
                    let latency = if usual.is_known { (usual.latency * 7 + mean) / 8 } else { mean };
                    least = least.max(latency);
                    *usual = Usual { latency, is_known: true, ..Usual::default() };
                }
                usual.latency = usual.latency.max(least);
            }
        }
    }

    fn is_free(&self, limiter: &Limiter) -> bool {
        !self.any_floor || !(self.is_low || limiter.has_floor())
    }
}

impl Discipline for LowLimit {
    fn configure(&mut self, group: GroupId, _: Option<GroupId>, settings: &GroupSettings) {
        let limiters = &mut entry(&mut self.groups, group.0 as usize).limiters;
        for (limiter, own) in limiters.iter_mut().zip([settings.min.read, settings.min.write]) {
            limiter.floor = if own == Rate::default() { settings.min.total } else { own };
        }
        self.any_floor = self.groups.iter().flat_map(|group| &group.limiters).any(Limiter::has_floor);
        self.is_low = self.any_floor;
    }

    fn push(&mut self, now: Instant, queued: Queued) {
        if self.is_roots(&queued) {
            return self.for_root.push_back(queued);
        }
        if now.since(self.renewed) >= RENEWAL {
            self.renewed = now;
            self.renew_usual_latencies();
        }
        let (index, side) = (queued.group(), direction(&queued.request));
        let group = &mut self.groups[index];
        if let Some(finish) = group.last_finish.filter(|_| std::mem::take(&mut group.is_thinking)) {
            group.think_time = (group.think_time * 7 + now.since(finish)) / 8;
        }
        self.check(now, index);
        let (rise, is_free) = (self.rise(now), self.is_free(&self.groups[index].limiters[side]));
        let limiter = &mut self.groups[index].limiters[side];
        if is_free || limiter.queue.is_empty() && now.since(limiter.last_sent) > 2 * SLICE {
            (limiter.start, limiter.spent) = (now, Duration::ZERO);
        }
        let held = !is_free && limiter.queue.is_empty() && limiter.is_due(now, &queued, rise).is_err();
        if held || !limiter.queue.is_empty() || limiter.at_floor.is_none() {
            limiter.at_floor = Some(now);
        }
        limiter.queue.push_back(queued);
        if held {
            self.consider_leaving_low(now, Some(index));
        }
    }

    fn pop(&mut self, now: Instant, _: usize) -> Option<Queued> {
        if !self.for_root.is_empty() {
            return self.for_root.pop_front();
        }
        if self.wake_at().is_some_and(|time| time <= now) {
            self.consider_leaving_low(now, None);
        }
        for (index, side) in (0..self.groups.len()).flat_map(|index| [(index, 0), (index, 1)]) {
            let limiter = &self.groups[index].limiters[side];
            let Some(first) = limiter.queue.front().filter(|_| limiter.held_until <= Some(now)) else {
                continue;
            };
            let (rise, is_free) = (self.rise(now), self.is_free(limiter));
            let held_until = limiter.is_due(now, first, rise).err().filter(|_| !is_free);
            let limiter = &mut self.groups[index].limiters[side];
            limiter.held_until = held_until;
            if held_until.is_none() {
                let queued = limiter.queue.pop_front()?;
                limiter.charge(now, &queued, rise);
                return Some(queued);
            }
        }
        None
    }

    fn finish(&mut self, now: Instant, queued: &Queued, sent: Instant) {
        if self.is_roots(queued) {
            return;
        }
        let size_class = queued.request.len.div_ceil(4096).next_power_of_two().ilog2() as usize;
        let usual = &mut self.usual[direction(&queued.request)][size_class.min(SIZE_CLASSES - 1)];
        if self.is_low {
            (usual.total, usual.samples) = (usual.total + now.since(sent), usual.samples + 1);
        }
        let group = &mut self.groups[queued.group()];
        (group.last_finish, group.is_thinking) = (Some(now), true);
        group.requests += 1;
        // The wait for its cap counts too.
        group.slow_requests += u32::from(now.since(queued.arrived) > usual.latency + LATENCY_SLACK);
        if now.since(group.halved) > SLICE {
            (group.halved, group.requests, group.slow_requests) =
                (now, group.requests / 2, group.slow_requests / 2);
        }
    }

    fn wake_at(&self) -> Option<Instant> {
        let limiters = self.groups.iter().flat_map(|group| &group.limiters);
        limiters.filter(|limiter| !limiter.queue.is_empty()).filter_map(|limiter| limiter.held_until).min()
    }

    fn retain(&mut self, keep: &mut dyn FnMut(&Queued) -> bool) {
        self.for_root.retain(&mut *keep);
        self.groups
            .iter_mut()
            .flat_map(|group| &mut group.limiters)
            .for_each(|limiter| limiter.queue.retain(&mut *keep));
    }
}
