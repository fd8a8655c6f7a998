//! Soft caps: all caps with one watermark are stretched by one factor, until the disk is that busy.
//!
//! One factor shares the spare capacity in the ratio of the caps' device time.

use alloc::vec::Vec;

use crate::time::{MILLISECOND, SECOND};

/// The stretch is corrected this often.
const PERIOD_NS: u64 = 100 * MILLISECOND;
/// Even a watermark of 100% stops short, so that the caps and not the weights share what is spare.
const FULLEST: f64 = 0.98;
/// Capacity shows only on a full disk, so the caps are lifted for long enough to fill a write cache:
/// when they start to bind, when the load changes, and now and then.
const LIFT_NS: u64 = 1500 * MILLISECOND;
const LIFT_EVERY_NS: u64 = 60 * SECOND;
const LEAST_LIFT_GAP_NS: u64 = 15 * SECOND;
const MOST_STRETCH: f64 = 1e7;

#[derive(Debug)]
struct Level {
    watermark: f64,
    stretch: f64,
    device_ns: f64,
    throttled: bool,
    /// One of its groups has more to send than the disk takes, though its caps are open.
    slack: bool,
    used: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Watermarks {
    levels: Vec<Level>,
    began: u64,
    device_ns: f64,
    /// Time in this period for which a group with no soft cap wanted the whole disk.
    claimed_ns: f64,
    lifted: Option<u64>,
}

impl Watermarks {
    /// Notes a soft-capped group's use of the disk, and returns the stretch for its caps.
    pub fn note(&mut self, watermark: f64, device_ns: f64, throttled: bool, slack: bool) -> f64 {
        let index = self.levels.iter().position(|level| level.watermark == watermark).unwrap_or_else(|| {
            self.levels.push(Level {
                watermark,
                stretch: 1.0,
                device_ns: 0.0,
                throttled: false,
                slack: false,
                used: true,
            });
            self.levels.len() - 1
        });
        let level = &mut self.levels[index];
        level.device_ns += device_ns;
        level.slack |= slack;
        (level.throttled, level.used) = (level.throttled || throttled, true);
        level.stretch
    }

    /// `device_ns` is everybody's since the last call, and `load_changed` is when a new load last appeared.
    pub fn review(&mut self, now: u64, device_ns: f64, claimed_ns: f64, load_changed: u64) {
        self.device_ns += device_ns;
        self.claimed_ns += claimed_ns;
        let length_ns = now.saturating_sub(self.began) as f64;
        if length_ns < PERIOD_NS as f64 {
            return;
        }
        self.levels.retain(|level| level.used);
        let claimed = self.claimed_ns > length_ns / 2.0;
        let is_stale = |lifted: u64| {
            now > lifted + if load_changed > lifted + LIFT_NS { LEAST_LIFT_GAP_NS } else { LIFT_EVERY_NS }
        };
        if !claimed && self.levels.iter().any(|level| level.throttled) && self.lifted.is_none_or(is_stale) {
            self.lifted = Some(now);
        }
        let lifting = self.lifted.is_some_and(|lifted| now < lifted + LIFT_NS);
        for level in &mut self.levels {
            let others_ns = self.device_ns - level.device_ns;
            let room_ns = level.watermark.min(FULLEST) * length_ns - others_ns;
            let excess = level.device_ns / room_ns.max(1.0);
            let factor = match (claimed, lifting, level.throttled) {
                (true, ..) => 0.1,
                (_, true, true) => 4.0,
                (_, true, false) => 1.0,
                // Caps that do not bind say nothing of how far they could stretch, so they close in.
                (.., false) => {
                    if excess > 1.0 {
                        0.5
                    } else {
                        0.9
                    }
                }
                _ => (0.5 + 0.5 / excess.max(1e-3)).min(if level.slack { 0.95 } else { 2.0 }),
            };
            level.stretch = (level.stretch * factor).clamp(1.0, MOST_STRETCH);
            (level.device_ns, level.throttled, level.slack, level.used) = (0.0, false, false, false);
        }
        (self.began, self.device_ns, self.claimed_ns) = (now, 0.0, 0.0);
    }
}
