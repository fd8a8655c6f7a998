//! Lets a command that has been told to end do so, however far it is ahead of its caps.

use std::time::{Duration, Instant};

/// It runs unheld for this long, or for this much I/O, since the signal may only ask for a reload. The I/O is
/// paid for like any other.
const TIME: Duration = Duration::from_millis(250);
const BYTES: u64 = 2 << 20;

#[derive(Default)]
pub struct ExitAllowance {
    until: Option<Instant>,
    bytes: u64,
    /// Each kind of signal earns it once, until the command is within its caps again.
    signals: Vec<i32>,
}

impl ExitAllowance {
    pub fn grant(&mut self, now: Instant, signal: i32) {
        self.until = Some(now + TIME);
        if !self.signals.contains(&signal) {
            self.signals.push(signal);
            self.bytes = BYTES;
        }
    }

    pub fn spend(&mut self, now: Instant, bytes: u64, is_within_caps: bool) {
        self.bytes = if self.is_recent(now) { self.bytes.saturating_sub(bytes) } else { 0 };
        if is_within_caps {
            self.signals.clear();
        }
    }

    /// Whether the command has just been told to end.
    pub fn is_recent(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    pub fn is_on(&self, now: Instant) -> bool {
        self.is_recent(now) && self.bytes > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_signal_earns_nothing_until_the_debt_is_paid() {
        let (mut exit_allowance, now) = (ExitAllowance::default(), Instant::now());
        let mut is_granted = |signal, is_within_caps| {
            exit_allowance.grant(now, signal);
            let is_on = exit_allowance.is_on(now);
            exit_allowance.spend(now, BYTES, is_within_caps);
            is_on
        };
        let granted =
            [(1, false), (1, false), (15, true), (1, false)].map(|(signal, paid)| is_granted(signal, paid));
        assert_eq!(granted, [true, false, true, true]);
    }
}
