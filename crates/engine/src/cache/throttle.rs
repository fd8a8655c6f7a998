//! How much dirty data a volume may have, and how fast its writers go as they near that.
//!
//! The limit is the volume's memory, or what it can write out in `DRAIN_SECONDS` if that is less. From three
//! quarters of the limit on, writes are spaced out, until at seven eighths they match the write-out's speed.

use std::time::Duration;

use iofair_sched::{Dispatch, Instant};
use serde::{Deserialize, Serialize};

use super::Allowance;
use super::dirty::Load;
use crate::memory::PAGE;

/// Well within the 30 s after which clients give up on a flush, even if the volume's share then halves.
const DRAIN_SECONDS: f64 = 8.0;
/// Until a write-out has been timed, the disk may be crowded, or one that seeks.
const UNTIMED: Load = Load { pages: (64 << 20) / PAGE, runs: 1024 };
/// The measured speeds follow about this much of the time spent writing out.
const MEMORY_SECONDS: f64 = 2.0;
/// Beyond this part of the limit, write-out waits for nothing.
const PRESSED_FULLNESS: f64 = 0.25;
const SLOWED_FULLNESS: f64 = 0.75;
/// However full the volume is, writers keep this part of the write-out's speed, while there is room.
const SLOWEST_PACE: f64 = 0.25;
/// Writers may make up for this much lateness of a timer.
const SLACK: Duration = Duration::from_millis(2);
const RUN_PAGES: usize = Dispatch::MAX_BYTES as usize / PAGE;
/// Enough under way to fill a fast disk. What is under way can no longer absorb overwrites.
const WINDOW: Load = Load { pages: 4 * RUN_PAGES, runs: 64 };
/// A trim waits this long twice: for the dirty pages under it, and then for its own turn.
const WINDOW_SECONDS: f64 = 0.25;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Throttle {
    /// From the caps, if there are any.
    capped_pages: Option<usize>,
    capped_runs: Option<usize>,
    /// Fading sums over the write-outs.
    runs: f64,
    seconds: f64,
    pages_squared: f64,
    page_seconds: f64,
    /// When the next write may come in.
    #[serde(skip)]
    pub next_write: Instant,
}

impl Throttle {
    pub(super) fn set_caps(&mut self, allowance: &Allowance) {
        let drained = |per_second: f64| ((per_second * DRAIN_SECONDS) as usize).max(1);
        let capped_pages = allowance.write_bytes_per_second.map(|bytes| drained(bytes / PAGE as f64));
        let capped_runs = allowance.writes_per_second.map(drained);
        // What was measured under other caps says nothing now.
        if (capped_pages, capped_runs) != (self.capped_pages, self.capped_runs) {
            *self = Self { capped_pages, capped_runs, ..Self::default() };
        }
    }

    /// `took` is the time since the write-out before it ended, or since it started if that is later.
    pub(super) fn on_written(&mut self, pages: usize, took: Duration) {
        let (pages, seconds) = (pages as f64, took.as_secs_f64());
        let fading = (-seconds / MEMORY_SECONDS).exp();
        self.runs = self.runs * fading + 1.0;
        self.seconds = self.seconds * fading + seconds;
        self.pages_squared = self.pages_squared * fading + pages * pages;
        self.page_seconds = self.page_seconds * fading + pages * seconds;
    }

    /// Seconds for a page and for a run, once a write-out has been timed. The first is a least-squares fit, so
    /// long runs set it: what makes short ones slow is their number.
    fn prices(&self) -> Option<[f64; 2]> {
        (self.seconds > 0.0).then(|| [self.page_seconds / self.pages_squared, self.seconds / self.runs])
    }

    /// The limits that hold even before spacing has had time to work.
    pub(super) fn has_room_for(&self, load: Load) -> bool {
        self.capped_pages.is_none_or(|most| load.pages <= most)
            && self.capped_runs.is_none_or(|most| commands(load) <= most)
            && (self.seconds > 0.0 || (load.pages <= UNTIMED.pages && load.runs <= UNTIMED.runs))
    }

    /// `memory` is the part of the volume's memory that is in use.
    pub(super) fn is_pressed(&self, load: Load, memory: f64) -> bool {
        self.fullness(load, memory).into_iter().any(|fullness| fullness > PRESSED_FULLNESS)
    }

    /// Sets when the next write may come in, after one that has changed the load.
    pub(super) fn on_write(&mut self, now: Instant, before: Load, after: Load, memory: f64) {
        let added = [after.pages.saturating_sub(before.pages), after.runs.saturating_sub(before.runs)];
        let dimensions =
            self.fullness(after, memory).into_iter().zip(added).zip(self.prices().unwrap_or_default());
        let pause = dimensions
            .filter(|&((fullness, _), _)| fullness > SLOWED_FULLNESS)
            .map(|((fullness, added), price)| {
                added as f64 * price / (8.0 * (1.0 - fullness)).max(SLOWEST_PACE)
            })
            .fold(0.0, f64::max);
        if pause > 0.0 {
            let pause = Duration::from_secs_f64(pause.min(DRAIN_SECONDS));
            self.next_write = (self.next_write + pause).max(now + pause.saturating_sub(SLACK));
        }
    }

    /// Whether writes must wait. A pause was reckoned from earlier write-outs, so it ends early if these
    /// ones prove quicker: one long write costs far less than as many pages in short ones.
    pub(super) fn holds_writes(&mut self, now: Instant, load: Load, memory: f64) -> bool {
        if now < self.next_write && self.fullness(load, memory).iter().all(|&part| part <= SLOWED_FULLNESS) {
            self.next_write = now;
        }
        now < self.next_write
    }

    /// Under a tight cap, long runs would free their room in lumps.
    pub(super) fn run_pages(&self) -> usize {
        self.capped_pages.map_or(RUN_PAGES, |most| (most / 32).clamp(1, RUN_PAGES))
    }

    /// Whether another write-out may join those under way. Flushes, trims and FUA writes wait behind them, so
    /// they stay brief, in pages and in runs.
    pub(super) fn has_window(&self, under_way: Load) -> bool {
        let brief = self.fullness(under_way, 0.0).iter().all(|&part| part * DRAIN_SECONDS <= WINDOW_SECONDS);
        under_way.runs < 2 || (brief && under_way.pages < WINDOW.pages && under_way.runs < WINDOW.runs)
    }

    /// The part of the limit that is reached, in pages and in runs.
    fn fullness(&self, load: Load, memory: f64) -> [f64; 2] {
        let of =
            |amount: usize, limit: Option<usize>| limit.map_or(0.0, |limit| amount as f64 / limit as f64);
        let [pages, runs] = match self.prices() {
            Some([page, run]) => {
                [load.pages as f64 * page, load.runs as f64 * run].map(|time| time / DRAIN_SECONDS)
            }
            None => [of(load.pages, Some(UNTIMED.pages)), of(load.runs, Some(UNTIMED.runs))],
        };
        let capped_runs = of(commands(load), self.capped_runs);
        [pages.max(memory).max(of(load.pages, self.capped_pages)).max(capped_runs), runs.max(capped_runs)]
    }
}

fn commands(load: Load) -> usize {
    load.runs + load.pages / RUN_PAGES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_ends_when_the_long_write_that_earned_it_has_gone_out() {
        let (mut throttle, now) = (Throttle::default(), Instant::default());
        (0..100).for_each(|_| throttle.on_written(1, Duration::from_millis(25)));
        let (few, more) = (Load { pages: 20, runs: 20 }, Load { pages: 276, runs: 21 });
        throttle.on_write(now, few, more, 0.0);
        assert!(throttle.holds_writes(now + Duration::from_secs(1), more, 0.0));
        assert!(!throttle.holds_writes(now + Duration::from_secs(1), few, 0.0));
    }

    #[test]
    fn short_write_outs_stay_brief_after_a_long_one() {
        let mut throttle = Throttle::default();
        for pages in [1, 1, 1, 256].repeat(25) {
            throttle.on_written(pages, Duration::from_millis(25));
        }
        let fits = |runs| throttle.has_window(Load { pages: runs, runs });
        assert_eq!((fits(9), fits(11)), (true, false));
    }

    #[test]
    fn a_long_write_among_mostly_short_ones_earns_a_short_pause() {
        let (mut throttle, now) = (Throttle::default(), Instant::default());
        for pages in [1, 1, 2, 1, 24].repeat(25) {
            throttle.on_written(pages, Duration::from_millis(25));
        }
        let (full, fuller) = (Load { pages: 1400, runs: 270 }, Load { pages: 1656, runs: 271 });
        throttle.on_write(now, full, fuller, 0.0);
        assert!(throttle.holds_writes(now, fuller, 0.0));
        assert!(!throttle.holds_writes(now + Duration::from_millis(100), fuller, 0.0));
    }
}
