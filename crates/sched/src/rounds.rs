//! How long a round of turns lasts.
//!
//! Each change of tenant loses some time, so rounds are as long as that needs and no longer. They keep
//! to a beat that divides 5 s, so that any 5 s hold equally many turns of each tenant.

use crate::time::{MILLISECOND, SECOND, blend, weight};

/// Each length, and the part of it that may be lost before the next is taken.
const LENGTHS: [(f64, f64); 6] =
    [(0.25, 0.02), (0.5, 0.022), (1.0, 0.06), (1.25, 0.065), (5.0 / 3.0, 0.08), (2.5, 1.0)];
/// A shorter round is taken only if it would lose no more than this part of what it may.
const HYSTERESIS: f64 = 0.7;
/// Floors hold over 1 s, so they accept a loss this large, and rounds no longer than the third.
const BRISK_LOSS: f64 = 0.035;
const BRISK_STEPS: usize = 3;
/// No disk takes longer to seek.
pub(crate) const LONGEST_SEEK_NS: f64 = 20.0 * MILLISECOND as f64;

/// Fewer break-ins than this in two seconds say little of their cost.
const TELLING_BREAK_INS: f64 = 10.0;
/// A round that would be shorter than this part of its length runs on to the next beat.
const SHORTEST_PART: f64 = 0.25;

/// The tenants that take turns.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Switching {
    pub tenants: f64,
    /// The solo time of the longest request, and of all that they keep out.
    pub request_ns: f64,
    pub queues_ns: f64,
    /// One of them writes, or has too little out to fill a disk.
    pub has_delicate: bool,
    /// One of them writes, or has enough out to fill a disk.
    pub has_heavy: bool,
    /// The shortest solo time of a random read that goes to the disk alone, and so pays for a whole seek.
    pub random_ns: Option<f64>,
}

/// What one or more turns took and gave.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    /// Solo time that counts against the slices.
    pub spent_ns: f64,
    /// Other time that was put to use: pauses that are not charged, and the work of those who broke in.
    pub used_ns: f64,
    pub turns: u32,
    pub break_ins: u32,
    /// Probes or pacing took time too.
    pub is_disturbed: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Rounds {
    step: usize,
    /// When this round began, unless it is yet to.
    pub began: Option<u64>,
    /// The solo time to divide among its slices.
    pub solo_ns: f64,
    tally: Tally,
    /// How many rounds have been measured with this load.
    measured: u32,
    /// The time that a round loses, and all the time that its slices do not fill.
    lost_ns: f64,
    unfilled_ns: f64,
    /// What mixing lost on each change of tenant, if that was much.
    pub seek_ns: f64,
    /// What breaking into a turn has been seen to cost.
    pub break_in_ns: f64,
    /// Decaying sums of break-ins, and of the time that was lost meanwhile.
    break_ins: (f64, f64),
}

impl Rounds {
    pub fn length_ns(&self) -> f64 {
        LENGTHS[self.step].0 * SECOND as f64
    }

    /// The part of the time that turns lose.
    pub fn loss(&self) -> f64 {
        self.lost_ns / self.length_ns()
    }

    /// Starts a spell of turns.
    pub fn begin_spell(&mut self, seek_ns: f64, switching: Switching, is_same_load: bool) {
        self.seek_ns = if is_same_load { self.seek_ns.max(seek_ns) } else { seek_ns };
        (self.began, self.break_ins) = (None, (0.0, 0.0));
        if !is_same_load {
            self.lost_ns = switching.request_ns + seek_ns * switching.tenants;
            self.break_in_ns = 0.0;
            (self.measured, self.step, self.unfilled_ns) = (0, 0, self.lost_ns);
            self.step = self.fitting_step(false, switching).min(BRISK_STEPS - 1);
        }
        self.solo_ns = self.length_ns();
    }

    /// Notes that turns yielded `lacking_ns` less than their length, in a stretch with this many break-ins.
    pub fn on_break_ins(&mut self, count: u32, elapsed_ns: f64, lacking_ns: f64) {
        let (kept, usual_ns) = (1.0 - weight(elapsed_ns, 2 * SECOND), self.loss() * elapsed_ns);
        let (breaks, lost_ns) = &mut self.break_ins;
        (*breaks, *lost_ns) = (*breaks * kept + f64::from(count), *lost_ns * kept + lacking_ns - usual_ns);
        if count > 0 && *breaks >= TELLING_BREAK_INS {
            blend(&mut self.break_in_ns, (*lost_ns / *breaks).clamp(0.0, 2.0 * LONGEST_SEEK_NS), 0.25);
        }
    }

    pub fn add(&mut self, turn: Tally) {
        let tally = &mut self.tally;
        tally.spent_ns += turn.spent_ns;
        tally.used_ns += turn.used_ns;
        tally.turns += turn.turns;
        tally.break_ins += turn.break_ins;
        tally.is_disturbed |= turn.is_disturbed;
    }

    /// Ends this round and begins the next. A floor asks for `brisk` ones.
    pub fn begin_round(&mut self, now: u64, brisk: bool, switching: Switching) {
        let tally = core::mem::take(&mut self.tally);
        match self.began.replace(now) {
            Some(began)
                if !tally.is_disturbed
                    && tally.turns > 1
                    && ((now - began) as f64) < 2.0 * self.length_ns() =>
            {
                self.learn((now - began) as f64, tally, switching)
            }
            Some(_) => {}
            // The first waits for what mixing left in the disk.
            None => self.tally.is_disturbed = true,
        }
        self.step = self.fitting_step(brisk, switching);
        let length_ns = self.length_ns();
        let until_beat_ns = length_ns - (now % length_ns as u64) as f64;
        let planned_ns = match until_beat_ns {
            _ if brisk => length_ns,
            ns if ns < SHORTEST_PART * length_ns => ns + length_ns,
            ns => ns,
        };
        self.solo_ns = (planned_ns - self.unfilled_ns).max(planned_ns / 2.0);
    }

    fn learn(&mut self, elapsed_ns: f64, tally: Tally, switching: Switching) {
        self.measured = self.measured.saturating_add(1);
        let news = (1.0 / (f64::from(self.measured) + 1.0)).max(0.25);
        let lost_ns = elapsed_ns - tally.spent_ns - tally.used_ns;
        let own_part = f64::from(tally.turns) / (f64::from(tally.turns) + 2.0 * f64::from(tally.break_ins));
        // A switch costs at most a seek and a drained queue. Any more is the disk's or the host's doing.
        let most_ns =
            switching.queues_ns + if self.seek_ns > 0.0 { switching.tenants * LONGEST_SEEK_NS } else { 0.0 };
        blend(&mut self.lost_ns, (lost_ns * own_part).clamp(0.0, most_ns), news);
        blend(&mut self.unfilled_ns, (elapsed_ns - tally.spent_ns).max(0.0), news);
    }

    fn fitting_step(&self, brisk: bool, switching: Switching) -> usize {
        // Errors in the solo speeds can hide a loss, and short turns then make them worse.
        let least_ns = (switching.request_ns + self.seek_ns * switching.tenants)
            .min(LENGTHS[2].1 * HYSTERESIS * SECOND as f64);
        let steps = if brisk { BRISK_STEPS } else { LENGTHS.len() };
        let fits = |&step: &usize| {
            let (seconds, loss) = LENGTHS[step];
            let loss =
                if brisk { BRISK_LOSS } else { loss } * if step < self.step { HYSTERESIS } else { 1.0 };
            self.lost_ns.max(least_ns) <= loss * seconds * SECOND as f64
        };
        (0..steps).find(fits).unwrap_or(steps - 1)
    }
}
