//! What a tenant has outstanding, and how it spends its time.

use crate::control::Usage;
use crate::model::{Access, Command};
use crate::order::State;
use crate::tuning::{BATCH, SHAPE_ARRIVALS};
use crate::units::{Time, blend};

#[derive(Debug, Default)]
pub(crate) struct Presence {
    pub state: State,
    /// When that state began, and until when it has been added to the usage.
    pub since: Time,
    counted: Time,
    /// When it came, after it had last been away.
    pub joined: Time,
    /// Requests that are queued or in the disk.
    pub outstanding: u32,
    /// Commands in the disk, by side.
    pub in_disk: [u32; 2],
    /// All its pauses so far, and the latest.
    paused: Time,
    pub last_pause: Time,
    /// Its usual pause with the disk to itself, and how many that rests on. Until there are any, its shortest.
    own_pause: Option<Time>,
    own_pauses: f64,
    was_alone: bool,
}

impl Presence {
    pub fn join(&mut self, now: Time) {
        (self.last_pause, self.joined) = (now - self.since, now);
    }

    /// The pieces of a request may end in any order.
    pub fn is_idle(&self) -> bool {
        self.outstanding == 0 && self.in_disk == [0; 2]
    }

    /// A clock that stands still while it pauses.
    pub fn worked(&self, now: Time) -> Time {
        (if self.state.is_pause() { self.since } else { now }) - self.paused
    }

    /// What it is doing, given the sides that have requests queued and whether its caps allow one.
    pub fn state_with(&self, waits: [bool; 2], is_ready: bool) -> State {
        match [0, 1].map(|side| self.in_disk[side] > 0 && !waits[side]) {
            _ if is_ready => State::Ready,
            [false, false] if waits != [false; 2] => State::Capped,
            [false, false] => State::Pausing,
            _ => State::InDisk,
        }
    }

    /// A pause that outlasts `patience` is a rest.
    pub fn enter(&mut self, now: Time, state: State, patience: Time, usage: &mut Usage) {
        if state == self.state {
            return;
        }
        if self.state.is_pause() {
            self.count_pause(now, patience, usage);
            self.last_pause = now - self.since;
            self.paused += self.last_pause;
        }
        if self.state == State::Pausing && self.last_pause <= patience {
            usage.delayed += self.last_pause - self.learn_pause();
        }
        (self.state, self.since, self.counted) = (state, now, now);
    }

    /// Beside others, a client also waits for a CPU. Test: a host that is short of CPU time.
    fn learn_pause(&mut self) -> Time {
        let own = self.own_pause.get_or_insert(self.last_pause);
        if self.was_alone {
            self.own_pauses = (self.own_pauses + 1.0).min(SHAPE_ARRIVALS);
            blend(own, self.last_pause.min(*own * 4.0 + BATCH.wall()), 1.0 / self.own_pauses);
        } else if self.own_pauses == 0.0 {
            *own = self.last_pause.min(*own);
        }
        *own
    }

    /// Brings `usage` up to now.
    pub fn count_pause(&mut self, now: Time, patience: Time, usage: &mut Usage) {
        if self.state.is_pause() {
            let length = now - core::mem::replace(&mut self.counted, now);
            *(if self.state == State::Capped { &mut usage.capped } else { &mut usage.paused }) += length;
            usage.rested += if now - self.since > patience { length } else { Time::ZERO };
        }
    }

    pub fn on_end(&mut self, Command { taken, access, .. }: &Command) {
        self.was_alone = *access != Access::Shared;
        self.in_disk[taken.op.side() as usize] -= 1;
        self.outstanding -= taken.ended;
    }
}
