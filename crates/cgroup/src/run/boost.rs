//! The watermark: by what factor caps may be exceeded while a disk has capacity to spare.
//!
//! Every group on a disk moves its factor by the same rule from the same signal, so spare capacity is
//! shared in the ratio of the caps, even between processes that know nothing of each other.

use crate::load::Load;

/// A full disk reads a little under 1, so aiming higher would take from others.
const HIGHEST_GOAL: f64 = 0.95;
/// How fast the factor's logarithm moves, a second, at the largest error.
const GAIN: f64 = 3.0;
/// A group that is further above its caps aims lower, so that a latecomer catches up with it.
const DROOP: f64 = 0.02;
const TRIAL_SECONDS: f64 = 0.6;
const TRIAL_GAPS_SECONDS: (f64, f64) = (1.5, 60.0);

/// A disk that is never idle may still be nearly empty. Only offering it more can tell.
#[derive(Clone, Debug)]
struct Trial {
    seconds: f64,
    factor_before: f64,
    own_work_before: f64,
    disk_work_before: f64,
}

#[derive(Clone, Debug)]
pub struct Boost {
    factor: f64,
    over_seconds: f64,
    trial: Option<Trial>,
    stuck_seconds: f64,
    trial_gap_seconds: f64,
}

impl Default for Boost {
    fn default() -> Boost {
        let trial_gap_seconds = TRIAL_GAPS_SECONDS.0;
        Boost { factor: 1.0, over_seconds: 0.0, trial: None, stuck_seconds: 0.0, trial_gap_seconds }
    }
}

impl Boost {
    pub fn factor(&self) -> f64 {
        self.factor
    }

    /// `usage` is the group's recent speed over its tightest cap, and `own_work` its recent work.
    pub fn update(&mut self, seconds: f64, watermark: f64, load: &Load, usage: f64, own_work: f64) {
        if watermark <= 0.0 {
            *self = Boost::default();
            return;
        }
        let is_hungry = usage >= 0.5 * self.factor;
        if self.trial.is_some() {
            return self.follow_trial(seconds, load, own_work);
        }
        let goal = watermark.min(HIGHEST_GOAL);
        let goal = goal * (1.0 - (DROOP * self.factor.ln()).min(0.1));
        let busy = load.busy();
        if busy > goal {
            self.over_seconds += seconds;
            let excess = (busy - goal) / (1.0 - goal);
            self.factor *= (-GAIN * excess * (0.3 + 2.0 * self.over_seconds) * seconds).exp();
        } else {
            self.over_seconds = 0.0;
            // An allowance that is not used must not pile up.
            let pull = if is_hungry { GAIN * (goal - busy) / goal } else { -1.0 };
            self.factor *= (pull * seconds).exp();
        }
        self.factor = self.factor.max(1.0);
        if self.factor > 3.0 {
            // The disk has shown what it can do.
            self.trial_gap_seconds = self.trial_gap_seconds.max(TRIAL_GAPS_SECONDS.1 / 3.0);
        }
        let is_unproven = busy >= 0.85 && load.occupied >= 0.9 && !load.is_deep();
        let is_stuck = is_hungry && self.factor < 1.5 && is_unproven;
        self.stuck_seconds = if is_stuck { self.stuck_seconds + seconds } else { 0.0 };
        if self.stuck_seconds >= self.trial_gap_seconds {
            self.stuck_seconds = 0.0;
            self.trial_gap_seconds = (self.trial_gap_seconds * 3.0).min(TRIAL_GAPS_SECONDS.1);
            self.start_trial(load, own_work);
        }
    }

    fn start_trial(&mut self, load: &Load, own_work_before: f64) {
        let disk_work_before = load.speed.total_work();
        self.trial =
            Some(Trial { seconds: 0.0, factor_before: self.factor, own_work_before, disk_work_before });
        self.factor *= 2.0;
    }

    /// Doubles again for as long as what the group gains is mostly new work, not taken from others.
    fn follow_trial(&mut self, seconds: f64, load: &Load, own_work: f64) {
        let Some(trial) = &mut self.trial else { return };
        trial.seconds += seconds;
        if trial.seconds < TRIAL_SECONDS && !load.is_deep() {
            return;
        }
        let gained = own_work - trial.own_work_before;
        let is_new_work = load.speed.total_work() - trial.disk_work_before >= 0.5 * gained;
        if gained > 0.25 * trial.own_work_before && is_new_work && !load.is_deep() {
            self.start_trial(load, own_work);
        } else {
            self.factor = trial.factor_before;
            self.trial = None;
        }
    }
}
