//! `deadline`: batches sorted by offset, reads before writes, and an expiry time against starvation.

use std::time::Duration;

use iofair_sched::{GroupId, GroupSettings, Instant};

use crate::discipline::{Discipline, Queued, READ, WRITE, class, direction, entry};
use crate::elevator::Elevator;

const EXPIRY: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(5)];
const BATCH: u32 = 16;
/// Read batches that may pass waiting writes.
const WRITES_STARVED: u32 = 2;
/// A request of a lower class goes first once it has waited this long.
const CLASS_AGING: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Class {
    queues: [Elevator; 2],
    direction: usize,
    batch_left: u32,
    starved: u32,
}

impl Class {
    fn pop(&mut self, now: Instant) -> Option<Queued> {
        if let Some(place) = self.queues[self.direction].ahead().filter(|_| self.batch_left > 0) {
            self.batch_left -= 1;
            return self.queues[self.direction].take(place);
        }
        let [reads, writes] = self.queues.each_ref().map(|queue| !queue.is_empty());
        self.direction = if reads && (!writes || self.starved < WRITES_STARVED) { READ } else { WRITE };
        self.starved = if writes && self.direction == READ { self.starved + 1 } else { 0 };
        let queue = &mut self.queues[self.direction];
        let place = queue
            .expired(now, EXPIRY[self.direction])
            .or_else(|| queue.ahead())
            .or_else(|| queue.oldest())?;
        self.batch_left = BATCH - 1;
        queue.take(place)
    }
}

#[derive(Default)]
pub struct Deadline {
    classes: [Class; 3],
    class_of_group: Vec<usize>,
}

impl Discipline for Deadline {
    fn configure(&mut self, group: GroupId, _: Option<GroupId>, settings: &GroupSettings) {
        *entry(&mut self.class_of_group, group.0 as usize) = class(settings.priority);
    }

    fn push(&mut self, _: Instant, queued: Queued) {
        self.classes[self.class_of_group[queued.group()]].queues[direction(&queued.request)].push(queued);
    }

    fn pop(&mut self, now: Instant, _: usize) -> Option<Queued> {
        let mut lower = self.classes[1..].iter_mut().flat_map(|class| &mut class.queues);
        let aged = lower.find_map(|queue| queue.take(queue.expired(now, CLASS_AGING)?));
        aged.or_else(|| self.classes.iter_mut().find_map(|class| class.pop(now)))
    }

    fn retain(&mut self, keep: &mut dyn FnMut(&Queued) -> bool) {
        self.classes.iter_mut().flat_map(|class| &mut class.queues).for_each(|queue| queue.retain(keep));
    }
}
