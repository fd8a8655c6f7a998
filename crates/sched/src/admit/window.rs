//! How much the disk is given at once, and how fast.

use crate::tuning::{LONGEST_HOLD, PACE_CREDIT, SLOWEST_PACE};
use crate::units::{DeviceTime, Time};

/// Bounds on the commands that go in order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    /// The disk is full when it holds both this much and this many commands.
    pub work: DeviceTime,
    pub commands: u32,
    /// Device time a second.
    pub pace: Option<f64>,
}

#[derive(Debug, Default)]
pub(crate) struct Window {
    pub room: Room,
    work: DeviceTime,
    commands: u32,
    /// When the pace lets the next command go.
    next: Time,
}

impl Window {
    pub fn commands(&self) -> u32 {
        self.commands
    }

    pub fn work(&self) -> DeviceTime {
        self.work
    }

    pub fn is_full(&self) -> bool {
        self.work >= self.room.work && self.commands >= self.room.commands
    }

    pub fn opens_at(&self) -> Time {
        self.next
    }

    pub fn on_dispatch(&mut self, now: Time, work: DeviceTime, is_paced: bool) {
        (self.work, self.commands) = (self.work + work, self.commands + 1);
        if let Some(pace) = self.room.pace.filter(|_| is_paced) {
            debug_assert!(pace >= SLOWEST_PACE);
            // One slow flush says little of the next, so no command stops the others for long.
            let gap = (work.wall() / pace).min(LONGEST_HOLD * 2.0);
            self.next = self.next.max(now - PACE_CREDIT) + gap;
        }
    }

    pub fn on_complete(&mut self, work: DeviceTime) {
        self.commands -= 1;
        self.work = if self.commands == 0 { DeviceTime::ZERO } else { self.work - work };
    }
}
