//! How much the disk is given at once, how fast, and in what pieces.

use crate::admit::Room;
use crate::tuning::{FREE_PACE, QUEUEING, SLOWEST_PACE, WINDOW, WINDOW_COMMANDS};
use crate::units::{DeviceTime, Time};

/// What the tenants ask of each other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pressure {
    /// The longest round trip with which every hungry tenant still has its share.
    pub affordable: Time,
    /// The least that any gives.
    pub leeway: f64,
    /// If a light tenant has small requests, the pace that keeps writes out of its way.
    pub light: Option<f64>,
    /// The tightest latency target that holds, and the slowest pace that one asks for.
    pub target: Option<(Time, f64)>,
    /// The part of the disk that floors need.
    pub floors: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub room: Room,
    /// How long a piece should keep the disk: as a rule, and with any target.
    pub piece: DeviceTime,
    pub command: DeviceTime,
    pub target: Option<Time>,
    /// Somebody's latency is to be kept low, so the window holds even in a turn.
    pub is_guarded: bool,
    pub has_floor: bool,
}

impl Pressure {
    pub const NONE: Self =
        Self { affordable: Time::FOREVER, leeway: f64::INFINITY, light: None, target: None, floors: 0.0 };

    /// For a disk on which a command usually takes `latency`.
    pub fn limits(self, latency: Time) -> Limits {
        let wide = WINDOW.max(latency.full() * WINDOW_COMMANDS.into());
        let narrow = |time: Time| (time / 2.0).max(latency * QUEUEING).full();
        let (work, commands, pace) = match (self.target, self.light) {
            // Floors come before latency targets.
            (Some((time, pace)), _) => (narrow(time).min(wide), 1, pace.max(SLOWEST_PACE + self.floors)),
            (None, Some(pace)) => (narrow(WINDOW.wall()), 2, pace),
            (None, None) => (wide * self.leeway, WINDOW_COMMANDS, FREE_PACE),
        };
        let piece = (self.affordable / 2.0).full().min(self.light.map_or(wide, |_| work / 2.0));
        let target = self.target.map(|(time, _)| time);
        Limits {
            room: Room { work, commands, pace: (pace < FREE_PACE).then_some(pace) },
            piece,
            command: target.map_or(work / 2.0, |time| time.full() / 3.0).min(wide / 2.0),
            target,
            is_guarded: self.target.is_some() || self.light.is_some(),
            has_floor: self.floors > 0.0,
        }
    }
}
