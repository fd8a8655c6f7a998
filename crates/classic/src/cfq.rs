//! `cfq`: each queue has the disk to itself for a slice of time, and slices are dealt out by weight.
//!
//! The disk idles briefly when the queue in service runs dry, so that a synchronous client keeps its slice.

use std::time::Duration;

use iofair_sched::{GroupId, GroupSettings, Instant};

use crate::discipline::{Discipline, Queued, entry};
use crate::elevator::Elevator;
use crate::habits::Habits;
use crate::tree::{Tree, queue_of};

/// For reads and for writes, as are the expiry times.
const SLICE: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(40)];
const EXPIRY: [Duration; 2] = [Duration::from_millis(125), Duration::from_millis(250)];
const IDLE: Duration = Duration::from_millis(8);
/// The most requests on the disk while another queue waits.
const QUANTUM: usize = 8;

#[derive(Default)]
struct Queue {
    requests: Elevator,
    habits: Habits,
}

#[derive(Default)]
pub struct Cfq {
    tree: Tree,
    queues: Vec<Queue>,
    waiting_queues: usize,
    /// The queue in service, and since when.
    slice: Option<(usize, Instant)>,
    waiting_until: Option<Instant>,
}

impl Discipline for Cfq {
    fn configure(&mut self, group: GroupId, parent: Option<GroupId>, settings: &GroupSettings) {
        entry(&mut self.queues, group.0 as usize * 2 + 1);
        self.tree.configure(group, parent, settings, SLICE[0].div_duration_f64(SLICE[1]));
    }

    fn push(&mut self, now: Instant, queued: Queued) {
        let index = queue_of(&queued);
        let queue = &mut self.queues[index];
        self.waiting_queues += usize::from(queue.requests.is_empty());
        queue.habits.arrive(now, &queued.request);
        queue.requests.push(queued);
        self.tree.set_budget(index, SLICE[index % 2].as_secs_f64());
        self.tree.set_backlogged(index, true);
    }

    fn pop(&mut self, now: Instant, in_flight: usize) -> Option<Queued> {
        self.waiting_until = None;
        loop {
            let (index, began) = match self.slice {
                Some(slice) => slice,
                None => *self.slice.insert((self.tree.select(now)?, now)),
            };
            let Queue { requests, habits } = &mut self.queues[index];
            let slice_end = began + SLICE[index % 2];
            if now < slice_end {
                if let Some(place) = requests.expired(now, EXPIRY[index % 2]).or_else(|| requests.sweep()) {
                    if in_flight >= QUANTUM && self.waiting_queues > 1 {
                        return None;
                    }
                    habits.in_flight += 1;
                    let queued = requests.take(place);
                    self.waiting_queues -= usize::from(requests.is_empty());
                    return queued;
                }
                let until = habits.idle_until(IDLE).map_or(slice_end, |until| until.min(slice_end));
                if now < until && habits.think_time < IDLE {
                    self.waiting_until = Some(until);
                    return None;
                }
            }
            self.tree.charge(index, now.min(slice_end).since(began).as_secs_f64());
            self.tree.set_backlogged(index, !requests.is_empty());
            self.slice = None;
        }
    }

    fn finish(&mut self, now: Instant, queued: &Queued, _: Instant) {
        self.queues[queue_of(queued)].habits.finish(now);
    }

    fn wake_at(&self) -> Option<Instant> {
        self.waiting_until
    }

    fn retain(&mut self, keep: &mut dyn FnMut(&Queued) -> bool) {
        self.queues.iter_mut().for_each(|queue| queue.requests.retain(keep));
        self.waiting_queues = self.queues.iter().filter(|queue| !queue.requests.is_empty()).count();
    }
}
