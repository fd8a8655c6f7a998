//! `low-limit`: the `io.low` of Linux 4.11 to 6.9, which held every group to its floor to protect one.
//!
//! The disk is in one of two states. While it is *low*, each floor acts as a cap. It leaves that state when
//! every group is either held at its floor or idle, and the caps then rise by half a floor each slice. A
//! group that is under its floor and not idle halves the rise, and at zero the disk is low again.
//!
//! `io.low` had no floor for both directions together, so `min` sets one for each, and a group counts as
//! held only if it is held in both. The thresholds for idleness are those of Valente's tests.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::time::Duration;

use iofair_sched::{GroupId, GroupSettings, Instant, Rate};

use crate::discipline::{Discipline, Queued, data_bytes, direction, entry};
use crate::habits::Habits;

const SLICE: Duration = Duration::from_millis(20);
const MOST_RISE: u32 = 4096;
/// A group is idle if it thinks longer than this on average, or four times as long just now.
const IDLE_THINK: Duration = Duration::from_millis(1);
/// It is also taken for idle while four requests in five are at most this much slower than usual.
const LATENCY_SLACK: Duration = Duration::from_micros(100);
/// What a group with no floor may do while the disk is low.
const LEAST_BYTES_PER_SECOND: f64 = (320 << 10) as f64;
const LEAST_IOPS: f64 = 10.0;
/// Usual latencies are kept for sizes of 4 KiB, 8 KiB and so on.
const SIZE_CLASSES: usize = 9;

/// One direction of a group.
#[derive(Default)]
struct Lane {
    floor: Rate,
    queue: VecDeque<Queued>,
    /// The requests sent so far have used the allowance up to this time.
    paid_until: Instant,
    /// When it was last held, or seen running at its floor.
    at_floor: Option<Instant>,
    /// The time that its floor allows for what it has sent since the last check.
    sent: Duration,
}

impl Lane {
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

    /// Each slice's allowance is handed out at its start.
    fn may_send_at(&self) -> Instant {
        slice_start(self.paid_until)
    }
}

fn slice_start(moment: Instant) -> Instant {
    Instant::from_nanos(moment.as_nanos() - moment.as_nanos() % SLICE.as_nanos() as u64)
}

#[derive(Default)]
struct Group {
    lanes: [Lane; 2],
    habits: Habits,
    checked: Instant,
    /// Recent requests, and the slow ones among them.
    requests: f64,
    slow_requests: f64,
}

impl Group {
    fn is_idle(&self, now: Instant) -> bool {
        self.habits.last_finish.is_none_or(|finish| now.since(finish) > 4 * IDLE_THINK)
            || self.habits.think_time > IDLE_THINK
            || self.slow_requests * 5.0 < self.requests
    }

    fn is_under_floor(&self, now: Instant) -> bool {
        let mut floored = self.lanes.iter().filter(|lane| lane.has_floor());
        floored.any(|lane| lane.at_floor.is_none_or(|time| now.since(time) >= SLICE))
    }

    fn needs_no_protection(&self, now: Instant) -> bool {
        let unused = self.lanes.iter().all(|lane| lane.at_floor.is_none());
        let held = self.lanes.iter().all(|lane| !lane.has_floor() || !lane.queue.is_empty());
        unused || held || (self.is_under_floor(now) && self.is_idle(now))
    }
}

#[derive(Default)]
pub struct LowLimit {
    groups: Vec<Group>,
    any_floor: bool,
    is_low: bool,
    /// When the disk became low, or the moment from which the rise counts.
    since: Instant,
    usual_latency: [[Option<Duration>; SIZE_CLASSES]; 2],
}

impl LowLimit {
    fn rise(&self, now: Instant) -> u32 {
        if self.is_low { 0 } else { (now.since(self.since).div_duration_f64(SLICE) as u32).min(MOST_RISE) }
    }

    /// `held` has just been held back, and so needs no protection itself.
    fn consider_leaving_low(&mut self, now: Instant, held: Option<usize>) {
        let content = |(index, group): (usize, &Group)| Some(index) == held || group.needs_no_protection(now);
        if self.is_low && now.since(self.since) >= SLICE && self.groups.iter().enumerate().all(content) {
            (self.is_low, self.since) = (false, now);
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
        group.requests /= 2.0;
        group.slow_requests /= 2.0;
        for lane in &mut group.lanes {
            if std::mem::take(&mut lane.sent) >= elapsed {
                lane.at_floor = Some(now);
            }
        }
        if rise > 0 && group.is_under_floor(now) && !group.is_idle(now) {
            let earlier = (SLICE * (rise / 2)).as_nanos() as u64;
            (self.is_low, self.since) = (rise / 2 == 0, Instant::from_nanos(now.as_nanos() - earlier));
        }
        self.consider_leaving_low(now, None);
    }

    fn is_free(&self, lane: &Lane) -> bool {
        !self.any_floor || !(self.is_low || lane.has_floor())
    }
}

impl Discipline for LowLimit {
    fn configure(&mut self, group: GroupId, _: Option<GroupId>, settings: &GroupSettings) {
        let lanes = &mut entry(&mut self.groups, group.0 as usize).lanes;
        for (lane, own) in lanes.iter_mut().zip([settings.min.read, settings.min.write]) {
            lane.floor = if own == Rate::default() { settings.min.total } else { own };
        }
        self.any_floor = self.groups.iter().flat_map(|group| &group.lanes).any(Lane::has_floor);
    }

    fn push(&mut self, now: Instant, queued: Queued) {
        let index = queued.group();
        self.groups[index].habits.arrive(now, &queued.request);
        self.check(now, index);
        let lane = &mut self.groups[index].lanes[direction(&queued.request)];
        let held = lane.queue.is_empty() && now < lane.may_send_at();
        if held || !lane.queue.is_empty() || lane.at_floor.is_none() {
            lane.at_floor = Some(now);
        }
        lane.queue.push_back(queued);
        if held {
            self.consider_leaving_low(now, Some(index));
        }
    }

    fn pop(&mut self, now: Instant, _: usize) -> Option<Queued> {
        let ready = |lane: &Lane| !lane.queue.is_empty() && (self.is_free(lane) || lane.may_send_at() <= now);
        let mut groups = self.groups.iter().enumerate();
        let (index, side) =
            groups.find_map(|(index, group)| Some((index, group.lanes.iter().position(ready)?)))?;
        let (free, rise) = (self.is_free(&self.groups[index].lanes[side]), self.rise(now));
        let Group { lanes, habits, .. } = &mut self.groups[index];
        let lane = &mut lanes[side];
        let queued = lane.queue.pop_front()?;
        let price = lane.price(&queued);
        lane.sent = lane.sent.saturating_add(price);
        lane.paid_until =
            if free { now } else { lane.paid_until.max(slice_start(now)) + price * 2 / (2 + rise) };
        habits.in_flight += 1;
        Some(queued)
    }

    fn finish(&mut self, now: Instant, queued: &Queued, sent: Instant) {
        let size_class = (queued.request.len / 4096).max(1).ilog2() as usize;
        let usual = &mut self.usual_latency[direction(&queued.request)][size_class.min(SIZE_CLASSES - 1)];
        let latency = now.since(sent);
        if self.is_low {
            *usual = Some(usual.map_or(latency, |usual| (usual * 63 + latency) / 64));
        }
        let group = &mut self.groups[queued.group()];
        group.habits.finish(now);
        group.requests += 1.0;
        if latency > usual.unwrap_or_default() + LATENCY_SLACK {
            group.slow_requests += 1.0;
        }
    }

    fn wake_at(&self) -> Option<Instant> {
        let lanes = self.groups.iter().flat_map(|group| &group.lanes);
        lanes.filter(|lane| !lane.queue.is_empty()).map(Lane::may_send_at).min()
    }

    fn retain(&mut self, keep: &mut dyn FnMut(&Queued) -> bool) {
        self.groups
            .iter_mut()
            .flat_map(|group| &mut group.lanes)
            .for_each(|lane| lane.queue.retain(&mut *keep));
    }
}
