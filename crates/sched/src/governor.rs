//! Whether tenants mix or take turns.
//!
//! Turns yield about one second of solo time a second, whatever the disk. So mixing goes on while it
//! yields as much, and is tried again now and then when it has not.

use crate::time::{MILLISECOND, SECOND, blend};

/// Turns lose a little at each switch and make everybody wait, so mixing need only yield this.
const GOOD_ENOUGH: f64 = 0.95;
/// Mixing may fall short by this much, plus a few requests, before it is given up.
const TOLERANCE_NS: f64 = 40.0 * MILLISECOND as f64;
const TOLERANCE_REQUESTS: f64 = 3.0;
/// The first spell of turns lasts this long. It is three times longer each time mixing fails again at once.
const SHORTEST_SPELL_NS: u64 = SECOND;
const LONGEST_SPELL_NS: u64 = 20 * SECOND;
/// A round is long enough to lose about 3% to switching, as long as weights still hold over 5 s.
const SWITCHES_PER_TURN: f64 = 30.0;
const SHORTEST_ROUND_NS: f64 = 100.0 * MILLISECOND as f64;
const LONG_ROUND_NS: f64 = SECOND as f64;
/// With many tenants on a slow disk, rounds grow further so as to lose no more than 6%.
const LEAST_SWITCHES_PER_TURN: f64 = 16.0;
const LONGEST_ROUND_NS: f64 = 2.5 * SECOND as f64;

#[derive(Debug, Default)]
pub(crate) struct Governor {
    turns_until: Option<u64>,
    turns_began: u64,
    spell_ns: u64,
    /// How long mixing has been judged for since the last turns, and how far it has fallen short.
    mixed_ns: f64,
    shortfall_ns: f64,
    /// The time that the first request of a turn takes.
    pub switch_ns: f64,
}

impl Governor {
    #[inline]
    pub fn takes_turns(&self) -> bool {
        self.turns_until.is_some()
    }

    pub fn on_switch(&mut self, latency_ns: f64) {
        let weight = if self.switch_ns == 0.0 { 1.0 } else { 0.2 };
        blend(&mut self.switch_ns, latency_ns, weight);
    }

    /// The time in which each of this many tenants has one turn.
    pub fn round_ns(&self, tenants: usize) -> f64 {
        let switching_ns = self.switch_ns * tenants as f64;
        let usual_ns = (switching_ns * SWITCHES_PER_TURN).clamp(SHORTEST_ROUND_NS, LONG_ROUND_NS);
        usual_ns.max((switching_ns * LEAST_SWITCHES_PER_TURN).min(LONGEST_ROUND_NS))
    }

    /// Judges a stretch of mixing in which turns would have yielded `expected_ns`. `request_ns` is the
    /// solo time of the longest request.
    pub fn judge(&mut self, now: u64, expected_ns: f64, yielded_ns: f64, request_ns: f64) {
        self.mixed_ns += expected_ns;
        self.shortfall_ns = (self.shortfall_ns + GOOD_ENOUGH * expected_ns - yielded_ns).max(0.0);
        if self.shortfall_ns > TOLERANCE_NS + TOLERANCE_REQUESTS * request_ns {
            let again = self.mixed_ns < (2 * SECOND) as f64;
            self.spell_ns =
                if again { 3 * self.spell_ns } else { 0 }.clamp(SHORTEST_SPELL_NS, LONGEST_SPELL_NS);
            (self.turns_began, self.turns_until) = (now, Some(now + self.spell_ns));
            (self.mixed_ns, self.shortfall_ns) = (0.0, 0.0);
        }
    }

    /// Goes back to mixing when the spell is over, or early if a new kind of load has come since it began.
    pub fn review(&mut self, now: u64, load_changed: u64) {
        let is_outdated = load_changed > self.turns_began && now > self.turns_began + 2 * SHORTEST_SPELL_NS;
        self.turns_until.take_if(|until| now >= *until || is_outdated);
    }
}
