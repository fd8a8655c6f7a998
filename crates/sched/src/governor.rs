//! Whether tenants mix or take turns.
//!
//! Turns yield about one second of solo time a second, whatever the disk. So mixing goes on while it
//! yields as much, and is tried again now and then when it has not.

use crate::time::{MILLISECOND, SECOND, blend, weight};

/// Turns lose a little at each switch and make everybody wait, so mixing may yield slightly less than
/// they did, within these bounds.
const SLIGHT: f64 = 0.01;
const LOWEST_BAR: f64 = 0.92;
const HIGHEST_BAR: f64 = 0.95;
/// No disk takes longer to seek.
const LONGEST_SEEK_NS: f64 = 20.0 * MILLISECOND as f64;
/// Longer latencies are a matter of large requests, which keep the disk busy all the while.
const LONGEST_FILL_NS: f64 = 2.5 * MILLISECOND as f64;
/// Mixing may fall short by this much, plus a few requests, before it is given up.
const TOLERANCE_NS: f64 = 40.0 * MILLISECOND as f64;
const TOLERANCE_REQUESTS: f64 = 3.0;
/// The first spell of turns lasts this long. It is three times longer each time mixing fails again at once.
const SHORTEST_SPELL_NS: u64 = SECOND;
const LONGEST_SPELL_NS: u64 = 30 * SECOND;
/// A disk that lost this much on each of this many changes of tenant seeks, and will go on doing so.
const SEEKING_NS: f64 = 2.0 * MILLISECOND as f64;
const SEEKING_SWITCHES: u64 = 5;
const SEEKING_SPELL_NS: u64 = 8 * SECOND;
/// A switch also drains a deep queue, which can cost several times as much. So a round is as long
/// as this many switches for each tenant, as long as weights still hold over 5 s.
const SWITCHES_PER_TURN: f64 = 150.0;
const BRISK_SWITCHES_PER_TURN: f64 = 30.0;
const SHORTEST_ROUND_NS: f64 = 250.0 * MILLISECOND as f64;
const LONG_ROUND_NS: f64 = SECOND as f64;
const LONG_ROUND_WITHOUT_SEEKS_NS: f64 = 0.6 * SECOND as f64;
/// With many tenants or deep queues on a slow disk, rounds grow further so as to lose no more than this.
const MOST_LOSS: f64 = 0.06;
const LONGEST_ROUND_NS: f64 = 2.5 * SECOND as f64;

#[derive(Debug, Default)]
pub(crate) struct Governor {
    turns_until: Option<u64>,
    turns_began: u64,
    /// More than one tenant is active.
    pub contested: bool,
    spell_ns: u64,
    /// How long mixing has been judged for since the last turns, and how far it has fallen short.
    mixed_ns: f64,
    shortfall_ns: f64,
    /// How far short of one second a second turns have fallen.
    turns_loss: f64,
    last_tenant: usize,
    /// Changes of tenant since the last review, and since mixing began to fall short.
    switches: u64,
    failing_switches: u64,
    /// What mixing lost for each change of tenant, when it last failed.
    pub seek_ns: f64,
    /// The same plus the time to fill the disk's pipeline.
    switch_ns: f64,
}

impl Governor {
    #[inline]
    pub fn takes_turns(&self) -> bool {
        self.turns_until.is_some() && self.contested
    }

    /// Notes that the disk was given a command of this tenant's.
    #[inline]
    pub fn on_dispatch(&mut self, tenant: usize) {
        self.switches += u64::from(core::mem::replace(&mut self.last_tenant, tenant) != tenant);
    }

    /// Leaves the switches so far out of the judgement of mixing.
    pub fn skip(&mut self) {
        self.switches = 0;
    }

    /// Notes what a stretch of turns has yielded, since mixing need do no better.
    pub fn on_turns(&mut self, elapsed_ns: f64, yielded_ns: f64) {
        blend(&mut self.turns_loss, 1.0 - yielded_ns / elapsed_ns, weight(elapsed_ns, 2 * SECOND));
    }

    /// The time in which each of this many tenants has one turn. Floors hold over 1 s, so they ask for
    /// `brisk` rounds.
    pub fn round_ns(&self, tenants: usize, brisk: bool) -> f64 {
        let switching_ns = self.switch_ns * tenants as f64;
        let switches = if brisk { BRISK_SWITCHES_PER_TURN } else { SWITCHES_PER_TURN };
        let long_ns = if self.switch_ns >= SEEKING_NS + LONGEST_FILL_NS {
            LONG_ROUND_NS
        } else {
            LONG_ROUND_WITHOUT_SEEKS_NS
        };
        let usual_ns = (switching_ns * switches).clamp(SHORTEST_ROUND_NS, long_ns);
        let lossy_ns = if brisk { 0.0 } else { usual_ns * self.turns_loss / MOST_LOSS };
        usual_ns.max(lossy_ns.max(switching_ns / MOST_LOSS).min(LONGEST_ROUND_NS))
    }

    /// Judges a stretch of mixing in which turns would have yielded `expected_ns`. `request_ns` is the
    /// solo time of the longest request, and `latency_ns` the unloaded latency of a typical one.
    pub fn judge(&mut self, now: u64, expected_ns: f64, yielded_ns: f64, request_ns: f64, latency_ns: f64) {
        if yielded_ns == 0.0 && self.switches == 0 && expected_ns > request_ns {
            // The disk or the host has stalled, as it would have in turns.
            return;
        }
        let bar = (1.0 - self.turns_loss - SLIGHT).clamp(LOWEST_BAR, HIGHEST_BAR);
        self.mixed_ns += expected_ns;
        self.shortfall_ns = (self.shortfall_ns + bar * expected_ns - yielded_ns).max(0.0);
        let switches = core::mem::take(&mut self.switches);
        self.failing_switches = if self.shortfall_ns > 0.0 { self.failing_switches + switches } else { 0 };
        if self.shortfall_ns > TOLERANCE_NS + TOLERANCE_REQUESTS * request_ns {
            let failing_switches = core::mem::take(&mut self.failing_switches);
            let lost_ns = self.shortfall_ns / failing_switches.max(1) as f64;
            self.seek_ns = if failing_switches >= SEEKING_SWITCHES {
                lost_ns.min(LONGEST_SEEK_NS)
            } else {
                self.seek_ns
            };
            self.switch_ns =
                self.seek_ns.max(lost_ns.min(LONGEST_SEEK_NS / 2.0)) + latency_ns.min(LONGEST_FILL_NS);
            let seeks = self.seek_ns >= SEEKING_NS;
            let shortest_ns = if seeks { SEEKING_SPELL_NS } else { SHORTEST_SPELL_NS };
            let again = self.mixed_ns < (2 * SECOND) as f64;
            self.spell_ns = if again { 3 * self.spell_ns } else { 0 }.clamp(shortest_ns, LONGEST_SPELL_NS);
            (self.turns_began, self.turns_until) = (now, Some(now + self.spell_ns));
            (self.mixed_ns, self.shortfall_ns) = (0.0, 0.0);
        }
    }

    /// Goes back to mixing when the spell is over, or early if a new kind of load has come since it began.
    /// Returns whether it did.
    pub fn review(&mut self, now: u64, load_changed: u64) -> bool {
        let is_outdated = load_changed > self.turns_began && now > self.turns_began + 2 * SHORTEST_SPELL_NS;
        self.turns_until.take_if(|until| now >= *until || is_outdated).is_some()
    }
}
