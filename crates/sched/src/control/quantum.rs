//! How long a round of turns lasts. Zero means that tenants mix freely.
//!
//! Turns yield one second of solo time a second on any disk, less what switching costs. So mixing goes on
//! while it yields as much, and a round is as long as that cost needs and no longer. Test: the lab's `hdd`.

use crate::tuning::{
    BEAT, FLOOR_MARGIN, KEPT, LONGEST_SPELL, LONGEST_WAIT, PERIOD, PERIOD_COMMANDS, RATE_SPAN, SEEK,
    SMOOTHING, SURPRISE, SWITCHING_LOSS, TOLERANCE, UNNOTICED_WAIT,
};
use crate::units::{SoloTime, Time, blend};

/// What the hungry tenants were offered and got.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Yield {
    pub elapsed: Time,
    pub offered: SoloTime,
    pub got: SoloTime,
    /// How often the disk changed from one tenant's work to another's.
    pub switches: f64,
    /// The slowest request that waited for one round.
    pub slowest: Time,
}

/// Those who would take turns.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rivals {
    pub count: f64,
    pub least_share: f64,
    pub has_floor: bool,
    /// All their solo speeds are well known.
    pub is_sure: bool,
    pub hides_work: bool,
    /// By what part their rounds take longer than planned.
    pub overrun: f64,
    /// All that they have outstanding, which is what each would wait for with no scheduler.
    pub backlog: SoloTime,
    /// The most that a switch can cost, if known.
    pub seek: Option<Time>,
}

#[derive(Debug, Default)]
pub(crate) struct Quantum {
    /// As it is, and as the cost of switching would have it.
    length: Time,
    wanted: Time,
    period: Yield,
    switch: Time,
    seeks: bool,
    trial: Trial,
    waits: Waits,
    /// When the way of sharing last changed, and for how long turns are kept.
    changed: Time,
    spell: Time,
}

/// How mixing has done since it began.
#[derive(Debug, Default)]
struct Trial {
    periods: f64,
    /// What it has lately yielded.
    mean: f64,
    /// By how much the periods have fallen short, since they last had not.
    shortfall: f64,
    /// What it lost on each switch in the period before.
    loss: Time,
    shows_seeks: bool,
}

/// How long a request takes at worst, for each second of a round. Test: turns stay within the longest wait.
#[derive(Debug, Default)]
struct Waits {
    peak: f64,
    /// In the round that began then.
    latest: f64,
    began: Time,
}

impl Waits {
    fn note(&mut self, now: Time, slowest: Time, length: Time, rivals: Rivals) {
        self.latest =
            self.latest.max(slowest / length).max(1.0 - rivals.least_share).clamp(1.0 / 2.0, SURPRISE);
        self.peak = self.peak.max(self.latest.min(self.peak * (1.0 + SMOOTHING * 2.0)));
        if now > self.began + length {
            blend(&mut self.peak, core::mem::take(&mut self.latest), SMOOTHING);
            self.began = now;
        }
    }
}

impl Quantum {
    pub fn length(&self) -> Time {
        self.length
    }

    /// What a change of tenant costs, while they take turns because the disk seeks.
    pub fn switch(&self) -> Time {
        if self.seeks() { self.switch } else { Time::ZERO }
    }

    /// Whether they take turns because the disk seeks.
    pub fn seeks(&self) -> bool {
        self.seeks && self.length > Time::ZERO
    }

    fn mix(&mut self, now: Time) {
        if self.length > Time::ZERO {
            (self.length, self.period, self.changed) = (Time::ZERO, Yield::default(), now);
            self.trial = Trial { loss: self.switch, shortfall: TOLERANCE * 3.0 / 4.0, ..Trial::default() };
        }
    }

    pub fn review(&mut self, now: Time, latest: Yield, rivals: Rivals) {
        let period = &mut self.period;
        period.elapsed += latest.elapsed;
        period.offered += latest.offered;
        period.got += latest.got;
        period.switches += latest.switches;
        let takes_turns = self.length > Time::ZERO;
        if takes_turns {
            self.waits.note(now, latest.slowest, self.length, rivals);
            let longest = LONGEST_WAIT.max(rivals.backlog.wall()) / self.waits.peak;
            self.length = on_beat(self.wanted.min(longest), rivals.overrun);
        }
        // A load that is new, or was wrongly priced, may mix well.
        let spell = if rivals.is_sure || self.seeks { self.spell } else { RATE_SPAN };
        if takes_turns && now > self.changed + spell {
            self.mix(now);
        } else if takes_turns && period.elapsed >= PERIOD * 2.0 + self.length * 4.0 {
            let Yield { offered, got, .. } = core::mem::take(period);
            self.judge_turns(got / offered, rivals);
        } else if !takes_turns && period.elapsed >= PERIOD && period.switches >= PERIOD_COMMANDS / 2.0 {
            let period = core::mem::take(period);
            self.judge_mixing(now, period, rivals);
        }
    }

    fn judge_mixing(&mut self, now: Time, period: Yield, rivals: Rivals) {
        let Yield { elapsed, offered, got, switches, .. } = period;
        let (part, trial) = (got / offered, &mut self.trial);
        let bar = 1.0 - 2.0 * SWITCHING_LOSS;
        trial.periods += 1.0;
        blend(&mut trial.mean, part, (1.0 / trial.periods).max(SMOOTHING));
        trial.shortfall = (trial.shortfall + bar - part).clamp(0.0, 2.0 * TOLERANCE);
        // A stall of the host spoils one period, so a loss counts only as far as the one before bears it out.
        let loss = elapsed * (1.0 - part).max(0.0) / switches;
        let loss = loss.min(core::mem::replace(&mut trial.loss, loss) * 4.0);
        if trial.shortfall < TOLERANCE || trial.mean > bar || loss == Time::ZERO {
            return;
        }
        // Wrong solo speeds look like losses too, but only seeks call for long turns.
        let (length, loss) =
            (loss * rivals.count / SWITCHING_LOSS, loss.min(rivals.seek.unwrap_or(SEEK * 2.0)));
        let is_again = now < self.changed + RATE_SPAN;
        self.switch = rivals.seek.filter(|&seek| seek > SEEK / 2.0).unwrap_or(loss).min(SEEK * 2.0);
        // A quick seek is like a slow flash read, but on flash only hidden writes cost so much. Test: quick seeks.
        let least = if rivals.is_sure && !rivals.hides_work { SEEK * SMOOTHING } else { SEEK / 2.0 };
        trial.shows_seeks = loss > least && trial.mean < 3.0 / 4.0;
        self.seeks = self.is_seeking(rivals);
        let shortest = if self.seeks { LONGEST_SPELL } else { RATE_SPAN };
        self.spell = (if is_again { self.spell * 8.0 } else { Time::ZERO }).max(shortest).min(LONGEST_SPELL);
        self.changed = now;
        self.wanted = length.min(self.longest(rivals));
        self.waits =
            Waits { peak: (1.0 - rivals.least_share).max(1.0 / 2.0) + SMOOTHING, latest: 0.0, began: now };
        self.length = self.wanted.min(LONGEST_WAIT / self.waits.peak);
    }

    fn judge_turns(&mut self, part: f64, rivals: Rivals) {
        // Turns that fail end with an empty disk, which shows whether it seeks. Test: the lab's `hdd` seq-seq.
        self.seeks = self.is_seeking(rivals) || part < KEPT - SMOOTHING / 2.0;
        let factor = (1.0 + (1.0 - part) / SWITCHING_LOSS) / 2.0;
        self.wanted =
            (self.wanted * factor.clamp(4.0 / 5.0, 4.0)).max(UNNOTICED_WAIT / 2.0).min(self.longest(rivals));
    }

    fn is_seeking(&self, rivals: Rivals) -> bool {
        self.trial.shows_seeks || rivals.seek.is_some_and(|seek| seek > SEEK / 2.0)
    }

    /// A stall is worse than a missed share, but a wait that no scheduler would save is none. Test: come and go.
    fn longest(&self, rivals: Rivals) -> Time {
        // A floor holds in every second, which its margin allows for only in short rounds.
        let bearable =
            if rivals.has_floor { RATE_SPAN * (FLOOR_MARGIN - 1.0) * 1.5 } else { LONGEST_WAIT / 2.0 };
        let wait = match rivals.backlog.wall() {
            backlog if self.is_seeking(rivals) => backlog.max(LONGEST_WAIT),
            backlog => backlog.min(bearable).max(UNNOTICED_WAIT),
        };
        wait * (if wait < LONGEST_WAIT { 1.0 / (1.0 + rivals.overrun) } else { 1.0 })
            / (1.0 - rivals.least_share).max(1.0 / 2.0)
    }
}

/// Shortens a round so that a whole number fit in a [`BEAT`], if that costs next to nothing. Test: five seconds.
fn on_beat(length: Time, overrun: f64) -> Time {
    let beat = BEAT / (1.0 + overrun);
    let shorter = beat / f64::from(((beat / length) as u32).saturating_add(1));
    if (1.0 - shorter / length) * overrun < SWITCHING_LOSS * SMOOTHING { shorter } else { length }
}
