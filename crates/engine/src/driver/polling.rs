//! Whether to poll for a moment before going to sleep.
//!
//! Sleeping and waking add to a request's latency, and polling in vain wastes a core that a client may be
//! waiting for. So the thread polls for as long as that keeps finding work, and backs off when it does not.

use std::time::Duration;

/// Less than sleeping and waking cost, and it spares a VM its next kick.
const BRIEF: Duration = Duration::from_micros(10);
/// Covers a read from fast flash, or a client's turn, for a load that waits for each answer.
const PATIENT: Duration = Duration::from_micros(100);
/// Even a load that never repays polling gets one attempt in this many waits.
const MAX_BACK_OFF: u32 = 255;

/// Queues in shared memory. While they are polled, their clients send no notifications.
pub(crate) trait Queues {
    fn are_polled(&self) -> bool {
        false
    }

    fn have_work(&self) -> bool {
        false
    }

    /// Asks for notifications again. Returns false if work has come meanwhile, for which there may be none.
    fn stop_polling(&mut self) -> bool {
        true
    }
}

impl<Q: Queues + ?Sized, const N: usize> Queues for [Box<Q>; N] {
    fn are_polled(&self) -> bool {
        self.iter().any(|queues| queues.are_polled())
    }

    fn have_work(&self) -> bool {
        self.iter().any(|queues| queues.have_work())
    }

    fn stop_polling(&mut self) -> bool {
        self.iter_mut().all(|queues| queues.stop_polling())
    }
}

#[derive(Default)]
pub(super) struct PollBudget {
    /// The most commands that the disk has held lately.
    depth: usize,
    back_off: u32,
    waits_to_skip: u32,
}

impl PollBudget {
    /// How long to poll before this wait, if at all.
    pub(super) fn allow(&mut self, on_disk: usize, has_queues: bool) -> Option<Duration> {
        self.depth = on_disk.max(self.depth * 7 / 8);
        if let Some(left) = self.waits_to_skip.checked_sub(1) {
            self.waits_to_skip = left;
            return None;
        }
        // A deep load hides the latency of sleep, and gets larger batches from it.
        match (self.depth <= 1, has_queues) {
            (true, _) => Some(PATIENT),
            (false, true) => Some(BRIEF),
            (false, false) => None,
        }
    }

    /// One miss outweighs about five finds.
    pub(super) fn on_outcome(&mut self, found_work: bool) {
        if found_work {
            self.back_off = self.back_off * 7 / 8;
        } else {
            self.back_off = (2 * self.back_off + 1).min(MAX_BACK_OFF);
            self.waits_to_skip = self.back_off;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 10,000 waits, how many begin with polling, if one attempt in `period` finds nothing.
    fn attempts(budget: &mut PollBudget, period: usize) -> usize {
        let mut attempts = 0;
        for _ in 0..10_000 {
            if budget.allow(1, true).is_some() {
                attempts += 1;
                budget.on_outcome(attempts % period != 0);
            }
        }
        attempts
    }

    #[test]
    fn polling_stops_while_it_misses_often_and_resumes_when_it_pays() {
        let mut budget = PollBudget::default();
        assert!(attempts(&mut budget, 1) < 50);
        assert!(attempts(&mut budget, 2) < 100);
        assert!(attempts(&mut budget, 50) > 9000);
    }

    #[test]
    fn a_deep_load_on_sockets_is_not_polled_even_between_its_batches() {
        let mut budget = PollBudget::default();
        assert!([32, 0, 0, 16, 1, 0].iter().all(|&on_disk| budget.allow(on_disk, false).is_none()));
    }
}
