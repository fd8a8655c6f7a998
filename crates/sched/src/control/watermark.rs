//! Soft caps: all caps with one watermark are stretched by one factor, until the disk is that busy.
//!
//! One factor shares the spare capacity in the ratio of the caps' device time.

use alloc::vec::Vec;

use crate::tuning::{LIFT, LONGEST_SPELL, PERIOD, SMOOTHING, SWITCHING_LOSS};
use crate::units::{DeviceTime, Time};

/// A cap of one request a second can then fill any disk.
const MOST_STRETCH: f64 = 1e7;

#[derive(Debug, Default)]
struct Level {
    watermark: f64,
    stretch: f64,
    used: Option<DeviceTime>,
    binds: bool,
    /// One of its groups has more to send than the disk takes, though its caps are open.
    is_slack: bool,
}

#[derive(Debug, Default)]
pub struct Watermarks {
    levels: Vec<Level>,
    began: Time,
    used: DeviceTime,
    /// Time in this period for which a group with no soft cap wanted the whole disk.
    claimed: Time,
    lifted: Option<Time>,
}

impl Watermarks {
    /// Notes a soft-capped group's use of the disk, and returns the stretch for its caps.
    pub fn note(&mut self, watermark: f64, used: DeviceTime, binds: bool, is_slack: bool) -> f64 {
        let index = self.levels.iter().position(|level| level.watermark == watermark).unwrap_or_else(|| {
            self.levels.push(Level { watermark, stretch: 1.0, ..Level::default() });
            self.levels.len() - 1
        });
        let level = &mut self.levels[index];
        *level.used.get_or_insert_default() += used;
        (level.binds, level.is_slack) = (level.binds || binds, level.is_slack || is_slack);
        level.stretch
    }

    /// `used` is everybody's since the last call.
    pub fn review(&mut self, now: Time, used: DeviceTime, claimed: Time) {
        self.used += used;
        self.claimed += claimed;
        let length = now - self.began;
        if length < PERIOD {
            return;
        }
        self.levels.retain(|level| level.used.is_some());
        let is_claimed = self.claimed > length / 2.0;
        // Capacity shows only on a full disk.
        let is_stale = self.lifted.is_none_or(|lifted| now > lifted + LONGEST_SPELL);
        if !is_claimed && is_stale && self.levels.iter().any(|level| level.binds) {
            self.lifted = Some(now);
        }
        let is_lifting = self.lifted.is_some_and(|lifted| now < lifted + LIFT);
        for level in &mut self.levels {
            let own = level.used.unwrap_or_default();
            let room = length.full() * level.watermark.min(1.0 - SWITCHING_LOSS) - (self.used - own);
            let fit = (1.0 + (room / own.max(Time::TICK.full())).max(0.0)) / 2.0;
            let factor = match level.binds {
                _ if is_claimed => SMOOTHING,
                true if is_lifting => 4.0,
                false if is_lifting => 1.0,
                true if !level.is_slack => fit.min(2.0),
                // Caps that do not bind say nothing of how far they could stretch, so they close in.
                true => fit.min(1.0 - SMOOTHING / 2.0),
                false if fit < 1.0 => 1.0 / 2.0,
                false => 1.0 - SMOOTHING,
            };
            let stretch = (level.stretch * factor).clamp(1.0, MOST_STRETCH);
            *level = Level { watermark: level.watermark, stretch, ..Level::default() };
        }
        (self.began, self.used, self.claimed) = (now, DeviceTime::ZERO, Time::ZERO);
    }
}
