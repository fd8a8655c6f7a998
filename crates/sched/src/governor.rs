//! Whether tenants mix or take turns.
//!
//! Turns yield about one second of solo time a second, whatever the disk. So mixing goes on while it
//! yields as much, and is tried again now and then when it has not.

use crate::rounds::{LONGEST_SEEK_NS, Rounds, Switching};
use crate::time::{MILLISECOND, SECOND};

/// Turns lose a little at each switch and make everybody wait, so mixing may yield slightly less than
/// they did, within these bounds.
const SLIGHT: f64 = 0.01;
const LOWEST_BAR: f64 = 0.93;
const HIGHEST_BAR: f64 = 0.96;
/// Mixing may fall short by this much, plus a few requests, before it is given up.
const TOLERANCE_NS: f64 = 40.0 * MILLISECOND as f64;
const TOLERANCE_REQUESTS: f64 = 3.0;
/// This part of what it has gained over turns makes up for a hiccup, up to this much.
const BANK_PART: f64 = 0.3;
const BANK_NS: f64 = 120.0 * MILLISECOND as f64;
/// The first spell of turns lasts this long. It is this many times longer each time mixing fails again soon, or with no gain.
const SHORTEST_SPELL_NS: u64 = SECOND;
const SPELL_GROWTH: u64 = 12;
const LONGEST_SPELL_NS: u64 = 30 * SECOND;
const SOON_NS: f64 = 2.0 * SECOND as f64;
/// A disk on which mixing yields less than this, and loses this much on each of this many changes of tenant,
/// seeks, and will go on doing so.
const SEEKING_YIELD: f64 = 0.7;
const SEEKING_NS: f64 = 1.5 * MILLISECOND as f64;
const SEEKING_SWITCHES: u64 = 5;
const SEEKING_SPELL_NS: u64 = 10 * SECOND;

const QUICK_NS: f64 = 0.4 * MILLISECOND as f64;

/// A stretch of mixing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mixed {
    /// The solo time that turns would have yielded, had they no losses.
    pub expected_ns: f64,
    pub yielded_ns: f64,
    /// The solo time of the longest request.
    pub request_ns: f64,
    /// One of them has been short of its promise for too long, whatever the others got.
    pub is_unfair: bool,
    /// When a new kind of load last appeared.
    pub load_changed: u64,
}

/// The time since mixing began, or since its bank was last full.
#[derive(Clone, Copy, Debug, Default)]
struct Failing {
    shortfall_ns: f64,
    expected_ns: f64,
    switches: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Governor {
    pub rounds: Rounds,
    turns_until: Option<u64>,
    turns_began: u64,
    /// More than one tenant is active.
    pub contested: bool,
    spell_ns: u64,
    /// How long mixing has been judged for since the last turns.
    mixed_ns: f64,
    /// What it has yielded in that time beyond one second a second.
    gained_ns: f64,
    failing: Failing,
    /// What was in the bank when that time began.
    saved_ns: f64,
    last_tenant: usize,
    /// Changes of tenant since the last review.
    switches: u64,
}

impl Governor {
    #[inline]
    pub fn takes_turns(&self) -> bool {
        self.turns_until.is_some() && self.contested
    }

    /// Notes that the disk was given a command of this tenant's, and returns whether the last was another's.
    #[inline]
    pub fn on_dispatch(&mut self, tenant: usize) -> bool {
        let is_switch = core::mem::replace(&mut self.last_tenant, tenant) != tenant;
        self.switches += u64::from(is_switch);
        is_switch
    }

    /// Leaves the switches so far out of the judgement of mixing.
    pub fn skip(&mut self) {
        self.switches = 0;
    }

    /// Starts a spell of turns if this stretch was one too many to fall short.
    pub fn judge(&mut self, now: u64, mixed: Mixed, switching: impl FnOnce() -> Switching) {
        let bar = (1.0 - self.rounds.loss() - SLIGHT).clamp(LOWEST_BAR, HIGHEST_BAR);
        self.mixed_ns += mixed.expected_ns;
        let failing = &mut self.failing;
        failing.shortfall_ns += bar * mixed.expected_ns - mixed.yielded_ns;
        failing.expected_ns += mixed.expected_ns;
        failing.switches += core::mem::take(&mut self.switches);
        self.gained_ns += mixed.yielded_ns - mixed.expected_ns;
        let bank_ns = (BANK_PART * self.gained_ns).clamp(0.0, BANK_NS);
        if failing.shortfall_ns <= -bank_ns {
            (*failing, self.saved_ns) = (Failing { shortfall_ns: -bank_ns, ..Failing::default() }, bank_ns);
        }
        if failing.shortfall_ns <= TOLERANCE_NS + TOLERANCE_REQUESTS * mixed.request_ns && !mixed.is_unfair {
            return;
        }
        let Failing { shortfall_ns, expected_ns, switches } = core::mem::take(failing);
        let shortfall_ns = shortfall_ns + core::mem::take(&mut self.saved_ns);
        let lost_ns = shortfall_ns / switches.max(1) as f64;
        let switching = switching();
        if !switching.has_delicate && !mixed.is_unfair && switching.request_ns.max(lost_ns) < QUICK_NS {
            // Quick, deep reads do not get in each other's way. The host has stalled, or is short of CPU time.
            return;
        }
        // Writes that hold reads up can look like seeks, but a random read is never much quicker than one.
        let seeks = switches >= SEEKING_SWITCHES
            && switching
                .random_ns
                .is_none_or(|random_ns| random_ns > SEEKING_NS * 1.5 || random_ns > 1.3 * lost_ns)
            && lost_ns >= SEEKING_NS
            && shortfall_ns > (bar - SEEKING_YIELD) * expected_ns;
        let is_again = self.spell_ns > 0
            && mixed.load_changed <= self.turns_began
            && (self.mixed_ns < SOON_NS || self.gained_ns < 0.0);
        self.gained_ns = 0.0;
        self.rounds.begin_spell(if seeks { lost_ns.min(LONGEST_SEEK_NS) } else { 0.0 }, switching, is_again);
        let shortest_ns = if seeks { SEEKING_SPELL_NS } else { SHORTEST_SPELL_NS };
        self.spell_ns =
            if is_again { SPELL_GROWTH * self.spell_ns } else { 0 }.clamp(shortest_ns, LONGEST_SPELL_NS);
        if !switching.has_heavy && self.rounds.seek_ns == 0.0 {
            // Turns waste most of a disk that could serve shallow readers together, so a mistake must not last.
            self.spell_ns = SHORTEST_SPELL_NS;
        }
        (self.turns_began, self.turns_until, self.mixed_ns) = (now, Some(now + self.spell_ns), 0.0);
    }

    /// Whether mixing is to be tried again: after the spell, or early if a new kind of load has come since it began.
    pub fn is_spell_over(&self, now: u64, load_changed: u64) -> bool {
        let is_outdated = load_changed > self.turns_began && now > self.turns_began + 2 * SHORTEST_SPELL_NS;
        self.turns_until.is_some_and(|until| now >= until || is_outdated)
    }

    pub fn end_spell(&mut self) {
        self.turns_until = None;
    }
}
