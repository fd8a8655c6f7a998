//! Who is next: start-time fair queueing, with gates and quanta. It knows no floors, priorities or probes.
//!
//! Each tenant has a `start`, which its work moves on by its solo time over its share, and the lowest goes
//! first. That orders only those who have something queued. A tenant whose requests are all inside the
//! disk needs more, so it stays on as a *holder*: nobody starts past its `gate`, and only its own progress
//! opens the gate. Its round trips thus clock the others' work into the disk, work that hides in a write
//! cache included, with no need to know the disk's speed. Test: all floors.
//!
//! With a quantum, whoever is next keeps the disk until its start has moved on by that much.

use alloc::vec::Vec;

use crate::heap::{Heap, Places};
use crate::tuning::{BATCH, LONGEST_HOLD, SLACK, SMOOTHING};
use crate::units::{SoloTime, Time, VirtualTime, blend};

/// What a tenant is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Away,
    /// It has a request that its caps allow.
    Ready,
    /// It has none, but some in the disk.
    InDisk,
    /// It waits for nothing but a cap.
    Capped,
    /// It has nothing at all.
    Pausing,
}

impl State {
    /// Whether time that passes is progress for it, as it would pass on a disk of its own.
    pub fn is_pause(self) -> bool {
        matches!(self, Self::Capped | Self::Pausing)
    }
}

/// What the order is told of a tenant.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    /// Its part of the work, while it has some waiting.
    pub share: f64,
    /// The part that its gate defends.
    pub defended: f64,
    /// The part of its pauses that is progress.
    pub own_part: f64,
    /// How long its next request is awaited in its turn.
    pub patience: Time,
    /// What its last command is now thought to have been worth.
    pub last: SoloTime,
}

#[derive(Clone, Copy, Debug, Default)]
struct Place {
    terms: Terms,
    state: State,
    /// Where it stands in line. It follows `start` in steps, of a quantum if there is one.
    key: VirtualTime,
    start: VirtualTime,
    gate: VirtualTime,
    /// What its last command moved its start by.
    stride: VirtualTime,
    /// Until when the passing of time has been added to the gate.
    counted: Time,
    /// When its last turn began, and the quantum then, if it has had one in each round since.
    turn: Option<(Time, VirtualTime)>,
    /// When it last sent or finished anything.
    moved: Time,
}

/// The answer to "who is next".
#[derive(Clone, Copy, Debug)]
pub(crate) enum Next {
    Tenant(usize),
    /// Nobody, for the sake of this tenant, until it moves or until then.
    Held {
        by: usize,
        until: Time,
    },
    Nobody,
}

#[derive(Debug, Default)]
pub(crate) struct Order {
    places: Vec<Place>,
    ready: Heap<VirtualTime>,
    ready_places: Places,
    holders: Heap<VirtualTime>,
    holder_places: Places,
    /// The latest key that was served.
    clock: VirtualTime,
    /// Tenants with equal starts would pass a gate in one burst. Each waits for this too, which moves on
    /// at the pace of all of them together. Test: the waits in flash mixes.
    spacing: VirtualTime,
    /// Of all tenants. What one leaves unused is also in the others', so it can be more than 1.
    shares: f64,
    quantum: VirtualTime,
    /// A turn lasts until its commands have ended, since a disk that seeks would leave them for last.
    /// Test: the lab's `hdd`.
    drains: bool,
    /// The key of the tenant whose turn ended last.
    last_in_line: VirtualTime,
    /// By what part rounds have lately taken longer than their quantum.
    overrun: f64,
    /// Whose turn it is.
    owner: Option<usize>,
}

impl Order {
    pub fn make_room(&mut self, tenants: usize) {
        self.places.resize(tenants, Place::default());
    }

    pub fn owner(&self) -> Option<usize> {
        self.owner
    }

    pub fn overrun(&self) -> f64 {
        self.overrun
    }

    /// For how long the others may go on before this tenant is next.
    pub fn lead(&self, tenant: usize) -> Time {
        (self.places[tenant].start - self.clock).earns(1.0).wall()
    }

    pub fn has_turn_left(&self, tenant: usize) -> bool {
        self.owner == Some(tenant) && self.places[tenant].start < self.places[tenant].key + self.quantum
    }

    /// Lines up a tenant that has been away, just ahead of the others.
    pub fn join(&mut self, tenant: usize, terms: Terms) {
        let key = self.clock - SLACK;
        self.places[tenant] = Place { terms, key, start: key, gate: self.clock + SLACK, ..Place::default() };
    }

    /// Sets everybody's terms. It also winds the clock back to zero, so that no figure grows without end.
    pub fn plan(&mut self, quantum: Time, drains: bool, tenants: impl Iterator<Item = (usize, Terms)>) {
        let by = core::mem::take(&mut self.clock);
        let turns_end = quantum == Time::ZERO && self.quantum > VirtualTime::ZERO;
        (self.quantum, self.spacing) = (quantum.alone().at_share(1.0), self.spacing - by);
        (self.drains, self.shares) = (drains, 0.0);
        self.last_in_line = if turns_end { VirtualTime::ZERO } else { self.last_in_line - by };
        self.owner.take_if(|_| quantum == Time::ZERO);
        for (tenant, terms) in tenants {
            let place = &mut self.places[tenant];
            (place.key, place.start, place.gate) = (place.key - by, place.start - by, place.gate - by);
            if turns_end {
                (place.key, place.start, place.gate) =
                    (place.key.min(SLACK), place.start.min(SLACK), place.gate.min(SLACK));
            }
            // What it ran up with a small share, or at too high a price, must not keep it waiting. Test: classes.
            let debt = place.start - self.quantum * 2.0;
            let stride = terms.last.at_share(terms.share);
            let kept = stride / place.stride;
            if debt > VirtualTime::ZERO && kept < 1.0 - SMOOTHING {
                place.stride = stride;
                let relief = debt * (1.0 - kept);
                (place.start, place.gate) = (place.start - relief, place.gate - relief);
                place.key = place.key.min(place.start);
            }
            place.terms = terms;
            self.shares += terms.share;
            self.file(tenant);
        }
    }

    /// Goes on after the order was set aside. The tenant whose turn it is was not awaited meanwhile.
    pub fn resume(&mut self, now: Time) {
        self.owner.into_iter().for_each(|owner| self.places[owner].moved = now);
    }

    /// It must follow every charge.
    #[inline(always)]
    pub fn update(&mut self, now: Time, tenant: usize, state: State) {
        let before = self.places[tenant].state;
        if before.is_pause() {
            self.open_gate(now, tenant);
        }
        let place = &mut self.places[tenant];
        if before == State::Pausing && state != before && self.owner == Some(tenant) {
            place.start += (now - place.moved).alone().at_share(place.terms.share);
        }
        if !state.is_pause() || before != state {
            (place.state, place.moved, place.counted) = (state, now, now);
        }
        if state == State::Away {
            self.owner.take_if(|owner| *owner == tenant);
        } else if place.key < self.clock - SLACK - self.quantum {
            place.key = self.clock - SLACK;
            place.start = place.start.max(place.key);
        }
        self.file(tenant);
    }

    #[inline(always)]
    fn file(&mut self, tenant: usize) {
        let place = &self.places[tenant];
        let holds = place.state == State::InDisk || place.state.is_pause();
        self.ready.set(&mut self.ready_places, tenant, (place.state == State::Ready).then_some(place.key));
        self.holders.set(&mut self.holder_places, tenant, holds.then_some(place.gate.max(place.key)));
    }

    #[inline(always)]
    pub fn next(&mut self, now: Time, in_disk: impl FnOnce(usize) -> bool) -> Next {
        if let Some(next) = self.owner.and_then(|owner| self.next_in_turn(now, owner, in_disk(owner))) {
            return next;
        }
        let Some((key, tenant)) = self.ready.first() else { return Next::Nobody };
        let is_spaced = key >= self.clock && self.quantum == VirtualTime::ZERO;
        let needed = if is_spaced { key.max(self.spacing) } else { key };
        while let Some((_, holder)) = self.holders.first().filter(|&(gate, _)| gate < needed) {
            let (from, speed) = self.open_gate(now, holder);
            let place = &mut self.places[holder];
            let until = from + (needed - place.gate).earns(speed).wall();
            if until > now {
                self.clock = self.clock.max(place.gate.min(key));
                return Next::Held { by: holder, until };
            }
            place.gate = place.gate.max(needed);
            self.file(holder);
        }
        self.clock = self.clock.max(key);
        self.owner = (self.quantum > VirtualTime::ZERO).then_some(tenant);
        if let Some((began, quantum)) =
            core::mem::replace(&mut self.places[tenant].turn, self.owner.map(|_| (now, self.quantum)))
        {
            let overrun = (now - began) * 2.0 / (quantum + self.quantum).earns(1.0).wall() - 1.0;
            blend(&mut self.overrun, overrun.clamp(0.0, 2.0 * SMOOTHING), SMOOTHING);
        }
        Next::Tenant(tenant)
    }

    /// `None` once the turn is over.
    fn next_in_turn(&mut self, now: Time, owner: usize, in_disk: bool) -> Option<Next> {
        let place = &mut self.places[owner];
        let left = (place.key + self.quantum - place.start).earns(place.terms.share).wall();
        let until = match place.state {
            State::Ready if left > Time::ZERO => return Some(Next::Tenant(owner)),
            _ if in_disk && (left > Time::ZERO || self.drains) => {
                place.moved + LONGEST_HOLD + self.quantum.earns(1.0).wall()
            }
            State::Pausing => place.moved + place.terms.patience.min(left),
            _ => now,
        };
        if until > now {
            return Some(Next::Held { by: owner, until });
        }
        if place.state == State::Pausing {
            place.start += (until - place.moved).max(Time::ZERO).alone().at_share(place.terms.share);
        }
        // Whole quanta keep the tenants in one order, so that none waits for two turns of another.
        let quanta = (((place.start - place.key) / self.quantum) as u64).max(1);
        place.key = (place.key + self.quantum).max(self.last_in_line + Time::TICK.alone().at_share(1.0));
        self.last_in_line = place.key;
        place.key += self.quantum * (quanta - 1) as f64;
        place.turn.take_if(|_| quanta > 1);
        place.start = place.start.max(place.key - self.quantum / 2.0);
        self.owner = None;
        self.file(owner);
        None
    }

    /// Opens a holder's gate by the time that has passed. Returns from when it goes on opening, and at what share.
    ///
    /// A pause is progress. A command that stays in the disk is not, but must not stop the others for long.
    fn open_gate(&mut self, now: Time, tenant: usize) -> (Time, f64) {
        let place = &mut self.places[tenant];
        let (from, speed) = match place.state {
            State::Pausing | State::Capped => (place.counted, place.terms.defended / place.terms.own_part),
            _ => {
                let patience = LONGEST_HOLD + place.terms.patience + self.quantum.earns(1.0).wall();
                (place.counted.max(place.moved + patience), 2.0)
            }
        };
        if now > from {
            place.gate = place.gate.max(self.clock) + (now - from).alone().at_share(speed);
            place.counted = now;
        }
        (from.max(now), speed)
    }

    /// Counts work that a tenant was given. Work out of order opens its gate, but costs it no place.
    #[inline(always)]
    pub fn charge(&mut self, tenant: usize, work: SoloTime, in_order: bool) {
        let holder = self.holders.first().map(|(_, holder)| self.places[holder].terms.share);
        let place = &mut self.places[tenant];
        let Terms { share, defended, .. } = place.terms;
        let credit = SLACK * 2.0 * (share / defended).max(1.0);
        place.gate = place.gate.max(self.clock).min(self.clock + credit) + work.at_share(defended);
        if !in_order {
            return;
        }
        place.stride = work.at_share(share);
        let before = place.start;
        place.start += work.at_share(share);
        place.gate = place.gate.max(place.start);
        if self.quantum == VirtualTime::ZERO && (place.start - place.key).earns(share) >= BATCH {
            place.key = place.start;
        }
        if let Some(held) = holder {
            self.spacing = (self.spacing.max(before)
                + work.at_share((self.shares - held).min(1.0).max(share)))
            .min(place.start)
            .max(self.spacing.min(self.clock));
        }
    }
}
