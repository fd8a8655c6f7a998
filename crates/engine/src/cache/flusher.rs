//! When a volume's dirty pages go to the disk.
//!
//! Left alone, pages gather for a second, which absorbs overwrites, and are then spread over the next one.
//! They go at once when a request waits for them or the volume is filling up. The disk's scheduler decides
//! when they really move, under their group's weight and caps.

use std::time::Duration;

use iofair_sched::Instant;

use super::dirty::{Dirty, Generation, Load, Run};
use super::store::Store;
use super::throttle::Throttle;

const GATHER: Duration = Duration::from_secs(1);
const SPREAD: Duration = Duration::from_secs(1);
/// The pause before failed pages are tried again doubles from the one to the other.
const FIRST_RETRY: Duration = Duration::from_millis(250);
const SLOWEST_RETRY: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct Flusher {
    /// Reused, so that they keep their room. One with no pages is free.
    runs: Vec<Run>,
    under_way: Load,
    /// Since when the write-outs under way have had the disk's attention without one ending.
    timed_from: Instant,
    /// Generations before these have finished gathering, and are awaited by a flush.
    due_before: Generation,
    awaited_before: Generation,
    gathering_since: Option<Instant>,
    next_start: Instant,
    pause_per_page: Duration,
    retry_at: Option<Instant>,
    retry_pause: Duration,
}

impl Flusher {
    pub(super) fn on_dirtied(&mut self, now: Instant) {
        self.gathering_since.get_or_insert(now);
    }

    /// Sends all that is dirty now, and returns the generation to wait for.
    pub(super) fn send_all(&mut self, dirty: &mut Dirty) -> Generation {
        dirty.retry();
        let generation = self.end_gathering(dirty);
        self.awaited_before = self.due_before;
        generation
    }

    /// Whether all up to this generation is written, or has failed.
    pub(super) fn has_passed(&self, generation: Generation, dirty: &Dirty) -> bool {
        dirty.first_queued().is_none_or(|(oldest, _)| oldest > generation)
            && self.runs.iter().all(|run| run.pages() == 0 || run.oldest > generation)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.under_way.runs == 0
    }

    /// The next write-out to start, and its key.
    pub(super) fn poll(
        &mut self,
        now: Instant,
        pressed: bool,
        throttle: &Throttle,
        dirty: &mut Dirty,
        store: &mut Store,
    ) -> Option<(usize, &mut Run)> {
        if self.retry_at.take_if(|at| now >= *at).is_some() {
            dirty.retry();
        }
        if !throttle.has_window(self.under_way) {
            return None;
        }
        let first = dirty.first_hurried().or_else(|| self.first_due(now, pressed, dirty))?;
        let key = self.runs.iter().position(|run| run.pages() == 0).unwrap_or_else(|| {
            self.runs.push(Run::default());
            self.runs.len() - 1
        });
        if self.is_idle() {
            self.timed_from = now;
        }
        let run = &mut self.runs[key];
        dirty.take_run(first, throttle.run_pages(), run, store);
        assert!(run.pages() > 0, "hurried and due pages are queued, in closed generations");
        self.under_way = Load { pages: self.under_way.pages + run.pages(), runs: self.under_way.runs + 1 };
        self.next_start = (self.next_start + self.pause_per_page * run.pages() as u32).min(now + SPREAD);
        Some((key, run))
    }

    pub(super) fn on_ended(
        &mut self,
        now: Instant,
        (key, written): (usize, bool),
        throttle: &mut Throttle,
        dirty: &mut Dirty,
        store: &mut Store,
    ) -> &mut Run {
        let run = &mut self.runs[key];
        self.under_way = Load { pages: self.under_way.pages - run.pages(), runs: self.under_way.runs - 1 };
        let took = now.since(std::mem::replace(&mut self.timed_from, now));
        if written {
            throttle.on_written(run.pages(), took);
        } else if self.retry_at.is_none() {
            self.retry_pause = (2 * self.retry_pause).clamp(FIRST_RETRY, SLOWEST_RETRY);
            self.retry_at = Some(now + self.retry_pause);
        }
        dirty.end_run(run, written, store);
        if dirty.failed_pages() == 0 {
            (self.retry_at, self.retry_pause) = (None, Duration::ZERO);
        }
        run
    }

    /// When to poll again, if no write-out ends first.
    pub(super) fn next_deadline(&self, throttle: &Throttle, dirty: &Dirty) -> Option<Instant> {
        let start = match dirty.first_queued().filter(|_| throttle.has_window(self.under_way)) {
            Some((generation, _)) if generation < self.due_before => Some(self.next_start),
            Some(_) => self.gathering_since.map(|since| since + GATHER),
            None => None,
        };
        [start, self.retry_at].into_iter().flatten().min()
    }

    fn first_due(&mut self, now: Instant, pressed: bool, dirty: &mut Dirty) -> Option<u64> {
        if dirty.is_empty() {
            self.gathering_since = None;
        }
        let (generation, page) = dirty.first_queued()?;
        if generation >= self.due_before {
            if !pressed && self.gathering_since.is_some_and(|since| now < since + GATHER) {
                return None;
            }
            self.end_gathering(dirty);
            self.next_start = now;
            self.pause_per_page = SPREAD.div_f64(dirty.load().pages as f64);
        }
        (pressed || generation < self.awaited_before || now >= self.next_start).then_some(page)
    }

    fn end_gathering(&mut self, dirty: &mut Dirty) -> Generation {
        let generation = dirty.close_generation();
        (self.due_before, self.gathering_since) = (generation + 1, None);
        generation
    }
}
