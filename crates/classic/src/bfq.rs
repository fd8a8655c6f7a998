//! `bfq`: each queue has the disk to itself until it has used a budget of bytes.
//!
//! A queue too slow to use its budget in time is charged for the time instead, at the disk's peak rate, so
//! seeky clients share time and sequential ones share bytes. The disk idles for the queue in service.
//! Injection fills that idle time with others' requests, for as long as they hardly delay it.

use std::collections::BTreeSet;
use std::time::Duration;

use iofair_sched::{GroupId, GroupSettings, Instant};

use crate::discipline::{Discipline, Queued, data_bytes, entry};
use crate::elevator::Elevator;
use crate::habits::Habits;
use crate::tree::{Tree, queue_of};

const TIMEOUT: Duration = Duration::from_millis(125);
const IDLE: Duration = Duration::from_millis(8);
const EXPIRY: [Duration; 2] = [Duration::from_millis(125), Duration::from_millis(250)];
/// Within a group, a byte written costs as much as this many read.
const WRITE_CHARGE: f64 = 3.0;
/// The largest budget until the disk's peak rate has been seen.
const FIRST_MAX_BUDGET: f64 = (8 << 20) as f64;
/// A shorter turn, unless it used its whole budget, says too little about the peak rate.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(20);

/// A queue that starts after a pause is taken for an application starting, and has its weight raised
/// until it has had the time or the bytes that this takes.
const RAISE_AFTER_PAUSE: Duration = Duration::from_secs(2);
const RAISE_FACTOR: f64 = 30.0;
const RAISE_TIME: Duration = Duration::from_secs(3);
const RAISE_BYTES: u64 = 120_000 * 512;

/// Injection may stretch a request's time on the disk by this factor.
const INJECTION_TOLERANCE: f64 = 1.5;
const INJECTION_REVIEW: Duration = Duration::from_millis(10);
/// A request of this size is injected only into an empty disk.
const LARGE_BYTES: u64 = 16 << 10;

#[derive(Default)]
struct Queue {
    requests: Elevator,
    habits: Habits,
    budget: f64,
    /// When the raise ends, and the bytes left of it.
    raise: Option<(Instant, u64)>,
    /// Others may be injected while fewer requests than this are on the disk.
    inject_limit: usize,
    reviewed: Instant,
    /// The least time that one of its requests has taken on the disk.
    base_time: Option<Duration>,
}

struct Turn {
    queue: usize,
    began: Instant,
    served: f64,
    /// When its last request completed: the time after that is idling, not service.
    last_finish: Instant,
}

#[derive(Default)]
pub struct Bfq {
    injects: bool,
    tree: Tree,
    queues: Vec<Queue>,
    waiting: BTreeSet<usize>,
    /// Raising overrides weights, so whoever sets one turns it off, as `low_latency=0` does in Linux.
    weights_are_set: bool,
    peak_bytes_per_second: Option<f64>,
    turn: Option<Turn>,
    last_injected: usize,
    /// The most requests on the disk since an inject limit was last reviewed.
    most_in_flight: usize,
    waiting_until: Option<Instant>,
}

impl Bfq {
    pub fn new(injects: bool) -> Self {
        Self { injects, ..Self::default() }
    }

    fn max_budget(&self) -> f64 {
        self.peak_bytes_per_second.map_or(FIRST_MAX_BUDGET, |peak| peak * TIMEOUT.as_secs_f64())
    }

    fn take(&mut self, now: Instant, index: usize, in_flight: usize) -> Option<Queued> {
        let Queue { requests, habits, .. } = &mut self.queues[index];
        let queued = requests.take(requests.expired(now, EXPIRY[index % 2]).or_else(|| requests.sweep())?)?;
        habits.in_flight += 1;
        if requests.is_empty() {
            self.waiting.remove(&index);
        }
        self.most_in_flight = self.most_in_flight.max(in_flight + 1);
        Some(queued)
    }

    fn inject(&mut self, now: Instant, host: usize, in_flight: usize) -> Option<Queued> {
        if !self.injects || in_flight >= self.queues[host].inject_limit || self.queues[host].raise.is_some() {
            return None;
        }
        let fits = |index: &usize| {
            let requests = &self.queues[*index].requests;
            in_flight == 0
                || requests.sweep().is_some_and(|place| requests.peek(place).request.len < LARGE_BYTES)
        };
        let in_rotation =
            self.waiting.range(self.last_injected + 1..).chain(self.waiting.range(..=self.last_injected));
        self.last_injected = in_rotation.copied().find(fits)?;
        self.take(now, self.last_injected, in_flight)
    }

    fn end_turn(&mut self, now: Instant, turn: &Turn) {
        let busy = turn.last_finish.since(turn.began);
        let (seeky, ran_out) =
            (self.queues[turn.queue].habits.is_seeky(), turn.served >= self.queues[turn.queue].budget);
        // Only sequential turns show the peak rate.
        if !seeky && !busy.is_zero() && (ran_out || busy >= SHORTEST_SAMPLE) {
            let rate = turn.served / now.since(turn.began).as_secs_f64();
            // It follows a faster turn quickly and forgets it slowly.
            let follow = |peak: f64| peak + (rate - peak) / if rate > peak { 2.0 } else { 8.0 };
            self.peak_bytes_per_second = Some(self.peak_bytes_per_second.map_or(rate, follow));
        }
        let max_budget = self.max_budget();
        let queue = &mut self.queues[turn.queue];
        let timed_out = now.since(turn.began) >= TIMEOUT;
        let time_used = if timed_out { TIMEOUT } else { busy }.div_duration_f64(TIMEOUT) * max_budget;
        let slow = seeky || (timed_out && turn.served < queue.budget / 3.0);
        self.tree.charge(turn.queue, if slow { turn.served.max(time_used) } else { turn.served });

        // The next budget is a guess at what it will use.
        let factor = match (ran_out, timed_out) {
            (true, _) => 4.0,
            (false, true) => 2.0,
            (false, false) => 0.5,
        };
        queue.budget = (queue.budget * factor).clamp(max_budget / 32.0, max_budget);
        if let Some((until, bytes_left)) = queue.raise {
            let bytes_left = bytes_left.saturating_sub(turn.served as u64);
            queue.raise = (now < until && bytes_left > 0).then_some((until, bytes_left));
            self.tree.raise(turn.queue, queue.raise.map(|_| RAISE_FACTOR));
        }
        self.tree.set_budget(turn.queue, queue.budget);
        self.tree.set_backlogged(turn.queue, !queue.requests.is_empty());
    }
}

impl Discipline for Bfq {
    fn configure(&mut self, group: GroupId, parent: Option<GroupId>, settings: &GroupSettings) {
        entry(&mut self.queues, group.0 as usize * 2 + 1);
        self.weights_are_set |= settings.weight != GroupSettings::default().weight;
        self.tree.configure(group, parent, settings, WRITE_CHARGE);
    }

    fn push(&mut self, now: Instant, queued: Queued) {
        let (index, max_budget) = (queue_of(&queued), self.max_budget());
        let queue = &mut self.queues[index];
        let paused = queue.habits.last_finish.is_none_or(|finish| now.since(finish) >= RAISE_AFTER_PAUSE);
        if paused && queue.requests.is_empty() && queue.habits.in_flight == 0 {
            queue.budget = max_budget * 2.0 / 3.0;
            self.tree.set_budget(index, queue.budget);
            if !self.weights_are_set {
                queue.raise = Some((now + RAISE_TIME, RAISE_BYTES));
                self.tree.raise(index, Some(RAISE_FACTOR));
            }
        }
        queue.habits.arrive(now, &queued.request);
        queue.requests.push(queued);
        self.waiting.insert(index);
        self.tree.set_backlogged(index, true);
    }

    fn pop(&mut self, now: Instant, in_flight: usize) -> Option<Queued> {
        self.waiting_until = None;
        loop {
            let mut turn = match self.turn.take() {
                Some(turn) => turn,
                None => Turn { queue: self.tree.select(now)?, began: now, served: 0.0, last_finish: now },
            };
            let (index, timeout) = (turn.queue, turn.began + TIMEOUT);
            let queue = &self.queues[index];
            let idle_end = queue.habits.idle_until(IDLE).map_or(timeout, |until| until.min(timeout));
            if queue.requests.is_empty() {
                // Waiting even with its budget used up keeps a synchronous client among the contenders.
                let grace_end = queue.habits.idle_until(IDLE).filter(|_| now >= timeout);
                let until = grace_end.unwrap_or(idle_end);
                if now < until {
                    (self.turn, self.waiting_until) = (Some(turn), Some(until));
                    return self.inject(now, index, in_flight);
                }
            } else if now < timeout && turn.served < queue.budget {
                let queued = self.take(now, index, in_flight)?;
                turn.served += data_bytes(&queued.request).max(512) as f64;
                self.turn = Some(turn);
                return Some(queued);
            }
            self.end_turn(now, &turn);
        }
    }

    fn finish(&mut self, now: Instant, queued: &Queued, sent: Instant) {
        let index = queue_of(queued);
        let queue = &mut self.queues[index];
        queue.habits.finish(now);
        let Some(turn) = self.turn.as_mut().filter(|turn| turn.queue == index) else { return };
        turn.last_finish = now;
        let taken = now.since(sent);
        let base = *queue.base_time.insert(queue.base_time.map_or(taken, |base| base.min(taken)));
        if now.since(queue.reviewed) >= INJECTION_REVIEW {
            if taken >= base.mul_f64(INJECTION_TOLERANCE) {
                queue.inject_limit = queue.inject_limit.saturating_sub(1);
            } else if queue.inject_limit <= self.most_in_flight {
                queue.inject_limit += 1;
            }
            (queue.reviewed, self.most_in_flight) = (now, 0);
        }
    }

    fn wake_at(&self) -> Option<Instant> {
        self.waiting_until
    }

    fn retain(&mut self, keep: &mut dyn FnMut(&Queued) -> bool) {
        self.queues.iter_mut().for_each(|queue| queue.requests.retain(keep));
        self.waiting.retain(|index| !self.queues[*index].requests.is_empty());
    }
}
