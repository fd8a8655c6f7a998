//! `anticipatory`: an elevator that waits briefly after a read, in case the same client reads on nearby.
//!
//! A synchronous reader looks idle between its requests, so a busy elevator seeks away just before the
//! next one arrives (Iyer and Druschel's "deceptive idleness").

use std::time::Duration;

use iofair_sched::{GroupId, GroupSettings, Instant};

use crate::discipline::{Discipline, Queued, READ, WRITE, direction, entry};
use crate::elevator::{Elevator, Place};
use crate::habits::Habits;

const EXPIRY: [Duration; 2] = [Duration::from_millis(125), Duration::from_millis(250)];
/// How long one direction keeps the disk while the other waits.
const BATCH: [Duration; 2] = [Duration::from_millis(500), Duration::from_millis(125)];
const ANTICIPATION: Duration = Duration::from_millis(6);
/// It was made for disks without a command queue; a second request only hides the gap between two.
const MOST_IN_FLIGHT: usize = 2;

#[derive(Default)]
pub struct Anticipatory {
    queues: [Elevator; 2],
    readers: Vec<Habits>,
    last_reader: Option<usize>,
    direction: usize,
    batch_began: Instant,
    /// Expired requests are served at most once in an expiry time, or an overload would be all seeks.
    rescued: Instant,
    waiting_until: Option<Instant>,
}

impl Anticipatory {
    /// The reader whose next request is likely to be closer than `candidate`.
    fn awaited(&self, candidate: Option<Place>) -> Option<&Habits> {
        let group = self.last_reader.filter(|_| self.direction == READ)?;
        let (reads, reader) = (&self.queues[READ], &self.readers[group]);
        let beaten = candidate.is_some_and(|place| {
            reads.peek(place).group() == group || reads.distance(place) <= reader.seek_bytes
        });
        (!beaten && !reader.is_seeky() && reader.think_time < ANTICIPATION).then_some(reader)
    }
}

impl Discipline for Anticipatory {
    fn configure(&mut self, group: GroupId, _: Option<GroupId>, _: &GroupSettings) {
        entry(&mut self.readers, group.0 as usize);
    }

    fn push(&mut self, now: Instant, queued: Queued) {
        if direction(&queued.request) == READ {
            self.readers[queued.group()].arrive(now, &queued.request);
        }
        self.queues[direction(&queued.request)].push(queued);
    }

    fn pop(&mut self, now: Instant, in_flight: usize) -> Option<Queued> {
        self.waiting_until = None;
        if in_flight >= MOST_IN_FLIGHT {
            return None;
        }
        let (queue, expiry) = (&self.queues[self.direction], EXPIRY[self.direction]);
        let other_waits = !self.queues[1 - self.direction].is_empty();
        let batch_over = other_waits && now.since(self.batch_began) >= BATCH[self.direction];
        let expired = queue.expired(now, expiry).filter(|_| now.since(self.rescued) >= expiry);
        let mut place = expired.or_else(|| queue.sweep());
        if expired.is_some() {
            self.rescued = now;
        } else if let Some(reader) = self.awaited(place).filter(|_| !batch_over) {
            self.waiting_until = reader.idle_until(ANTICIPATION);
            if self.waiting_until.is_none_or(|until| now < until) {
                return None;
            }
            self.waiting_until = None;
        }
        if batch_over || (other_waits && place.is_none()) {
            self.direction = if self.direction == READ { WRITE } else { READ };
            self.batch_began = now;
            place = self.queues[self.direction].oldest();
        }
        let queued = self.queues[self.direction].take(place?)?;
        if self.direction == READ {
            self.readers[queued.group()].in_flight += 1;
            self.last_reader = Some(queued.group());
        }
        Some(queued)
    }

    fn finish(&mut self, now: Instant, queued: &Queued, _: Instant) {
        if direction(&queued.request) == READ {
            self.readers[queued.group()].finish(now);
        }
    }

    fn wake_at(&self) -> Option<Instant> {
        self.waiting_until
    }

    fn retain(&mut self, keep: &mut dyn FnMut(&Queued) -> bool) {
        self.queues.iter_mut().for_each(|queue| queue.retain(keep));
    }
}
