//! One traced thread, from its interrupt to its release.

use std::io;

use super::calls::{Activity, Call, Places};
use super::remainder::Remainder;
use super::tracee::{Registers, Stop, Tracee};
use super::{Cause, Evidence, Target};
use crate::kernel::{FINAL_SIGNALS, ProcessStat, SignalState, TRACER_NAME};

/// A thread that makes this many calls without coming to file I/O has turned to other work.
const MAX_FOLLOWED_CALLS: u32 = 200;
/// After a signal that it must act on, a thread may write this much, so that it can clean up and end.
const CLEAN_UP_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Free,
    /// It runs as usual, and stops only for signals.
    Seized,
    Interrupted,
    /// It stops at each call.
    Followed,
    Held,
}

pub struct Thread {
    tracee: Tracee,
    state: State,
    places: Places,
    /// While it has yet to be caught.
    wanted: Option<Evidence>,
    was_refused: bool,
    is_in_call: bool,
    /// It stays traced for as long as the hold lasts, for the signals that a held thread turns to it.
    is_guarded: bool,
    calls_left: u32,
    /// What it may write in spite of the hold, and the call that it is making on that account.
    pub grant_bytes: u64,
    clean_up_bytes: u64,
    allowed_call: Option<Call>,
    remainder: Option<Remainder>,
    /// A fragile call: while it stands at the entry, and then while it is led around it, to make once it is free.
    fragile_entry: Option<(Registers, Call)>,
    postponed: Option<Registers>,
}

fn is_iofair(tracer: i32) -> bool {
    ProcessStat::of_thread(tracer).is_some_and(|it| it.name == TRACER_NAME)
}

impl Thread {
    pub fn new(id: i32) -> Thread {
        Thread {
            tracee: Tracee(id),
            state: State::Free,
            places: Places::default(),
            wanted: None,
            was_refused: false,
            is_in_call: false,
            is_guarded: false,
            calls_left: 0,
            grant_bytes: 0,
            clean_up_bytes: 0,
            allowed_call: None,
            remainder: None,
            fragile_entry: None,
            postponed: None,
        }
    }

    pub fn want(&mut self, target: &Target) {
        (self.places, self.calls_left) = (self.places.join(target.places), MAX_FOLLOWED_CALLS);
        if matches!(self.state, State::Free | State::Seized) {
            self.wanted = self.wanted.max(Some(target.evidence));
        }
    }

    fn allowed_bytes(&self) -> u64 {
        self.grant_bytes.max(self.clean_up_bytes)
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.is_some()
    }

    pub fn is_traced(&self) -> bool {
        self.state != State::Free
    }

    /// Whether it must not be left to itself yet.
    pub fn needs_us(&self) -> bool {
        matches!(self.state, State::Interrupted | State::Held)
            || self.remainder.is_some()
            || self.postponed.is_some()
    }

    pub fn is_followed(&self) -> bool {
        self.state == State::Followed
    }

    /// Hears of its signals from now on, without disturbing it.
    pub fn guard(&mut self) {
        self.is_guarded = self.seize().is_ok();
    }

    fn seize(&mut self) -> io::Result<()> {
        if self.state == State::Free {
            self.tracee.seize()?;
            self.state = State::Seized;
        }
        Ok(())
    }

    /// Interrupts it if this is a safe moment.
    pub fn catch(&mut self) -> Result<(), Cause> {
        let Some(evidence) = self.wanted.take() else { return Ok(()) };
        let id = self.tracee.0;
        let refuse = |_| SignalState::of(id).filter(|it| it.is_alive).map(|it| it.tracer as i32);
        let caught = Activity::of(id).and_then(|activity| {
            let needed = match activity {
                Activity::Waiting(call) if call.is_fragile() => return Ok(Err(Cause::FragileCall)),
                Activity::Waiting(call) if call.is_at(self.places, id) => Some(Evidence::Suspected),
                Activity::Waiting(call) => call.only_waits().then_some(Evidence::Counted),
                Activity::Faulting => Some(Evidence::Counted),
                Activity::Running => Some(Evidence::Ordinary),
            };
            if needed.is_some_and(|needed| evidence >= needed) {
                self.seize().and_then(|()| self.tracee.interrupt())?;
                self.state = State::Interrupted;
            } else {
                self.wanted = Some(evidence);
            }
            Ok(Ok(()))
        });
        caught.unwrap_or_else(|error| match refuse(error) {
            // An outer or inner iofair has it, or has just had it, and our turn comes after that.
            Some(tracer)
                if is_iofair(tracer) || tracer == 0 && !std::mem::replace(&mut self.was_refused, true) =>
            {
                self.wanted = Some(evidence);
                Ok(())
            }
            Some(0) => Err(Cause::Forbidden),
            Some(_) => Err(Cause::Traced),
            None => Ok(()),
        })
    }

    /// Lets it go if the hold is over, or if it has a signal that must not wait.
    pub fn review(&mut self, is_holding: bool) {
        if !is_holding {
            self.wanted = None;
        }
        if !self.needs_us() {
            return;
        }
        let signals = SignalState::of(self.tracee.0).filter(|it| it.is_alive);
        let outcome = match signals {
            None => Err(io::ErrorKind::NotFound.into()),
            Some(_) if self.state != State::Held => Ok(()),
            Some(signals) => {
                self.clean_up_bytes = if signals.has_urgent() { CLEAN_UP_BYTES } else { 0 };
                self.review_held(is_holding)
            }
        };
        self.forget_if_dead(outcome);
    }

    fn review_held(&mut self, is_holding: bool) -> io::Result<()> {
        match self.allowed_bytes() {
            0 if is_holding => Ok(()),
            0 => self.release(),
            // What it writes to a mapped file cannot be counted, so it is caught anew.
            _ if self.places.memory => {
                (self.grant_bytes, self.clean_up_bytes) = (0, 0);
                self.release()
            }
            _ => self.follow(0),
        }
    }

    pub fn on_stop(&mut self, stop: Stop, is_holding: bool) {
        self.is_in_call = stop == Stop::Call && !self.is_in_call;
        let outcome = match stop {
            Stop::Call if self.is_in_call => self.on_entry(is_holding),
            Stop::Call => self.on_exit(is_holding),
            Stop::Interrupted => self.on_interrupt(0, is_holding),
            Stop::Signal(signal) if SignalState::of(self.tracee.0).is_some_and(|it| it.ignores(signal)) => {
                self.on_interrupt(signal, is_holding)
            }
            Stop::Signal(signal) => {
                // It came while the thread ran, so no review has seen it wait.
                if FINAL_SIGNALS.contains(&signal) {
                    self.clean_up_bytes = CLEAN_UP_BYTES;
                }
                self.end_remainder().and_then(|()| self.go_on(signal))
            }
            Stop::Group => self.end_remainder().and_then(|()| self.detach()),
        };
        self.forget_if_dead(outcome);
    }

    /// Without us, neither the interrupt nor an ignored signal would have woken it.
    fn on_interrupt(&mut self, signal: i32, is_holding: bool) -> io::Result<()> {
        if self.remainder.is_none() {
            self.remainder = Remainder::begin(self.tracee)?;
        }
        match self.state {
            State::Seized if self.remainder.is_none() => self.tracee.resume(signal),
            State::Seized => self.follow(0),
            _ => self.between_calls(is_holding),
        }
    }

    fn between_calls(&mut self, is_holding: bool) -> io::Result<()> {
        if !is_holding || self.calls_left == 0 && !self.is_guarded {
            self.release()
        } else if self.calls_left == 0 && self.remainder.is_none() {
            self.state = State::Seized;
            self.tracee.resume(0)
        } else if self.places.memory && self.remainder.is_none() {
            // The user of a mapped file may never make another call.
            self.state = State::Held;
            Ok(())
        } else {
            self.follow(0)
        }
    }

    fn on_entry(&mut self, is_holding: bool) -> io::Result<()> {
        self.remainder.take_if(|remainder| remainder.is_repeat);
        if self.remainder.is_some() {
            return self.follow(0);
        }
        let registers = self.tracee.registers()?;
        let Some(call) = registers.call().filter(|call| !call.shuns_tracers()) else { return self.detach() };
        self.fragile_entry = call.is_fragile().then_some((registers, call));
        // It cannot be followed through a fragile call, so that is the last place to hold it.
        if !is_holding
            || self.calls_left == 0
            || !(call.is_fragile() || call.is_at(self.places, self.tracee.0))
        {
            self.calls_left = self.calls_left.saturating_sub(1);
        } else {
            (self.allowed_call, self.calls_left) = (Some(call), MAX_FOLLOWED_CALLS);
            if self.allowed_bytes() == 0 {
                self.state = State::Held;
                return Ok(());
            }
        }
        self.follow(0)
    }

    fn on_exit(&mut self, is_holding: bool) -> io::Result<()> {
        if let Some(call) = self.allowed_call.take() {
            let cost_bytes = call.cost_bytes(self.tracee.registers()?.result());
            self.grant_bytes = self.grant_bytes.saturating_sub(cost_bytes);
            self.clean_up_bytes = self.clean_up_bytes.saturating_sub(cost_bytes);
        }
        if let Some(registers) = self.postponed.take() {
            return self.tracee.set_registers(&registers).and_then(|()| self.detach());
        }
        self.remainder = self.remainder.take().map(Remainder::go_on).transpose()?.flatten();
        self.between_calls(is_holding)
    }

    fn end_remainder(&mut self) -> io::Result<()> {
        self.remainder.take().map_or(Ok(()), Remainder::end)
    }

    fn go_on(&mut self, signal: i32) -> io::Result<()> {
        if self.state == State::Seized && self.remainder.is_none() {
            self.tracee.resume(signal)
        } else {
            self.follow(signal)
        }
    }

    fn follow(&mut self, signal: i32) -> io::Result<()> {
        if let Some((registers, call)) = self.fragile_entry.take() {
            // It can be let go safely only at an exit, so the call is first made on no descriptor.
            self.postponed = Some(registers.before(&call));
            self.tracee.set_dies_with_us(true)?;
            self.tracee.set_registers(&registers.with_first_argument(u64::MAX))?;
        }
        (self.state, self.wanted) = (State::Followed, None);
        self.tracee.step(signal)
    }

    /// Detaching wakes it as a signal would, which cuts a call that it is entering. And an ignored signal that
    /// is on its way may have cut the call that it is leaving. In both cases it is let go at a later stop.
    fn release(&mut self) -> io::Result<()> {
        let is_at_risk = self.is_in_call
            || self.remainder.as_ref().is_some_and(|it| !it.is_repeat)
            || SignalState::of(self.tracee.0).is_some_and(|it| it.has_ignored());
        if is_at_risk { self.follow(0) } else { self.detach() }
    }

    fn detach(&mut self) -> io::Result<()> {
        (self.state, self.is_in_call, self.remainder) = (State::Free, false, None);
        self.tracee.detach()
    }

    /// A request to a stopped thread fails only if it has been killed.
    fn forget_if_dead(&mut self, outcome: io::Result<()>) {
        if outcome.is_err() {
            *self = Thread::new(self.tracee.0);
        }
    }
}
