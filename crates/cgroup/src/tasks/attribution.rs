//! Tells a tenant's part of a counter that everybody moves, such as a disk's journal writes.
//!
//! No counter says who caused a journal write. But what goes on while the tenant stands still is somebody
//! else's. So whatever is unexplained while it works is suspected to be its own, less that background, and the
//! suspicion is confirmed or dropped when it next stands still.

use crate::traffic::recency;

/// The background counts this many times over, so that a neighbour's ups and downs are not taken for the tenant's.
const MARGIN: f64 = 1.5;
/// It is judged by about the last half second of stillness, and forgotten if there is none for some ten seconds.
const STILL_MEMORY_SECONDS: f64 = 0.5;
const MEMORY_SECONDS: f64 = 5.0;
const LEAST_STILL_SECONDS: f64 = 0.002;
/// A rate is taken over at least this long.
const LEAST_RATE_SECONDS: f64 = 0.005;
/// The rate and the trust fade in this time while nothing is unexplained, and in this while something is.
const QUICK_FADE_SECONDS: f64 = 0.05;
const SLOW_FADE_SECONDS: f64 = 1.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Attribution {
    /// What the tenant is known to have done, and the counter has yet to show.
    pub expected: f64,
    /// A neighbour's burst can be over before the tenant stands still. So only this much is suspected at
    /// first, and more as it keeps coming, by the rate that it has reached and by what the last verdict confirmed.
    lump: f64,
    rate: f64,
    trust: f64,
    /// Since the last verdict: what was unexplained while it worked, and for how long it worked.
    unexplained: f64,
    worked_seconds: f64,
    /// Amounts and seconds of stillness: of late, and since it last worked.
    background: (f64, f64),
    stretch: (f64, f64),
}

impl Attribution {
    pub fn new(lump: f64) -> Attribution {
        Attribution { lump, ..Attribution::default() }
    }

    /// The tenant has done this much, which the counter may have shown already.
    pub fn expect(&mut self, amount: f64) {
        let shown = amount.min(self.suspected());
        self.unexplained -= shown;
        self.expected = (self.expected + amount - shown).max(0.0);
    }

    /// Takes in the counter's growth. Returns the part that is not expected.
    pub fn observe(&mut self, seconds: f64, growth: f64, is_still: bool) -> f64 {
        let others = if is_still { 0.0 } else { self.background_rate() * seconds };
        let explained = self.expected.min((growth - others).max(0.0));
        self.expected -= explained;
        let rest = growth - explained;
        let kept = 1.0 - recency(seconds, if is_still { STILL_MEMORY_SECONDS } else { MEMORY_SECONDS });
        self.background = (self.background.0 * kept, self.background.1 * kept);
        if is_still {
            self.background = (self.background.0 + rest, self.background.1 + seconds);
            self.stretch = (self.stretch.0 + rest, self.stretch.1 + seconds);
        } else {
            self.stretch = (0.0, 0.0);
            let plausible = rest.min(others + self.lump + MARGIN * self.rate * seconds + self.trust);
            let kept =
                1.0 - recency(seconds, if rest > others { SLOW_FADE_SECONDS } else { QUICK_FADE_SECONDS });
            self.rate = (self.rate * kept).max((plausible - others) / seconds.max(LEAST_RATE_SECONDS));
            self.trust *= kept;
            // Dirty data falls when anybody deletes some, and a neighbour's must not pay for what is to come.
            (self.unexplained, self.worked_seconds) =
                ((self.unexplained + plausible).max(0.0), self.worked_seconds + seconds);
            // A long quiet time must not hide what comes after it.
            if self.suspected() == 0.0 && self.worked_seconds > STILL_MEMORY_SECONDS {
                (self.unexplained, self.worked_seconds) = (0.0, 0.0);
            }
        }
        rest
    }

    /// What others add to the counter in a second.
    pub fn background_rate(&self) -> f64 {
        let rate = |(amount, seconds): (f64, f64)| amount / (seconds + LEAST_STILL_SECONDS);
        rate(self.background).max(rate(self.stretch)).max(0.0)
    }

    pub fn suspected(&self) -> f64 {
        (self.unexplained - MARGIN * self.background_rate() * self.worked_seconds).max(0.0)
    }

    /// Takes all that is unexplained for the background.
    pub fn drop_suspicion(&mut self) {
        if self.suspected() > 0.0 {
            self.background = (self.unexplained, self.worked_seconds);
        }
        self.close();
    }

    /// Ends the suspicion, and returns what was left of it.
    pub fn close(&mut self) -> f64 {
        let suspected = self.suspected();
        self.trust = self.trust.max(2.0 * suspected);
        (self.unexplained, self.worked_seconds) = (0.0, 0.0);
        suspected
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fall_of_the_counter_takes_back_what_is_suspected_and_no_more() {
        let mut it = Attribution::new(4e6);
        let suspected = [1e6, -14e6, 1e6, 1e6, -1e6].map(|growth| {
            it.observe(0.01, growth, false);
            it.suspected()
        });
        assert_eq!(suspected, [1e6, 0.0, 1e6, 2e6, 1e6]);
    }
}
