//! One tenant on some storage: what it is charged, whether it must wait, and when to look at it again.

use std::time::{Duration, Instant};

use super::Use;
use super::writeout::{Pacing, Writeout};
use super::{Allowance, Entry, Ledger, Reading, SMOOTH_SECONDS, TaskUse};
use crate::kernel::SLICE;
use crate::traffic::{Amount, Bound, Flow, Limits, PerFlow, Speed, recency};

/// A tenant that has not stood still after so many polls, so far apart, cannot be made to.
const PAUSE_POLLS: (u32, Duration) = (24, Duration::from_millis(5));
/// A pause ends with its verdict. This is only for a meter that never gives one.
const PAUSE_LEASE: Duration = Duration::from_secs(1);
/// The least, usual and most seconds between two polls.
const POLLS: (f64, f64, f64) = (0.001, 0.012, 0.05);
/// It is looked at so soon after a hold, and then each time that it has been free for half as long again.
const RELEASE: Duration = Duration::from_millis(4);
/// About the most that a process can dirty in a second.
const FLAT_OUT: Speed = PerFlow([0.0, 2e9, 0.0, 5e5]);
const PEAK_SECONDS: f64 = 0.03;
/// A kind of I/O, or a wait for a cap, is taken to go on for this long after it was last seen.
const LINGER_SECONDS: f64 = 1.0;
/// I/O that goes on so long into a hold, and with so much debt, is not being held. More debt would only be a stall.
const ESCAPE_SECONDS: (f64, f64) = (1.0, 5.0);
/// Overhead below this part of a cap is let pass: to steer a limit for it would lose more.
const SLIGHT_PART: f64 = 0.02;
/// A file is taken to be written in sequence for this long after that was last seen, not counting a hold.
const STREAM_SECONDS: f64 = 4.0;
/// A grant waits for a poll, and is counted at the next. What a writer earns meanwhile must not be lost.
const METERED_DEPTH_SECONDS: f64 = 0.3;
/// So much dirty data in nameless files is free for now: it seldom lasts until the kernel writes it.
const MAX_LENT_BYTES: f64 = (64 << 20) as f64;

#[derive(Clone, Copy, Debug, Default)]
pub struct Wait {
    pub time: Duration,
    /// For reads, and for writes.
    pub sides: [bool; 2],
    /// The debt is partly for the journal, which any call that changes a file adds to.
    pub blames_calls: bool,
    /// It is partly for children that were never seen.
    pub blames_children: bool,
    /// Its tasks stay held after `time`, and may write so much. Once let go they would be far ahead in an instant.
    pub grant_bytes: Option<u64>,
}

pub struct Throttle {
    pub ledger: Ledger,
    pub allowance: Allowance,
    pub writeout: Writeout,
    /// What went over its caps because it could not be held.
    pub passed_bytes: f64,
    /// The size of its nameless files, and the part of that which it has not had to pay for.
    pub unlinked_bytes: f64,
    lent_bytes: f64,
    /// What its processes have done since the last entry, and the part of that which cannot be held.
    tasks: TaskUse,
    refused: Amount,
    /// At the last entry.
    dirty_bytes: f64,
    /// How long ago it did I/O on each side that no cgroup's limit covers, and last had to wait.
    unseen_age_seconds: [f64; 2],
    wait_age_seconds: f64,
    /// How long ago it was far ahead. Grants cannot count mapped files, queues and children.
    leap_age_seconds: f64,
    /// How long it has had to wait without a break.
    waited_seconds: f64,
    /// How long it has surely been free since its last hold, which may have ended just before an entry.
    free_seconds: f64,
    quiet_seconds: f64,
    /// The polls since a pause began, or 0.
    paused_polls: u32,
    peak: Speed,
}

impl Throttle {
    pub fn new(has_cgroup: bool) -> Throttle {
        Throttle {
            ledger: Ledger::new(has_cgroup),
            allowance: Allowance::default(),
            writeout: Writeout::default(),
            passed_bytes: 0.0,
            unlinked_bytes: 0.0,
            lent_bytes: 0.0,
            tasks: TaskUse::default(),
            refused: Amount::default(),
            dirty_bytes: 0.0,
            unseen_age_seconds: [f64::INFINITY; 2],
            wait_age_seconds: f64::INFINITY,
            leap_age_seconds: f64::INFINITY,
            waited_seconds: 0.0,
            free_seconds: f64::INFINITY,
            quiet_seconds: 0.0,
            paused_polls: 0,
            peak: FLAT_OUT,
        }
    }

    pub fn add(&mut self, &Use { tasks, side, .. }: &Use, is_refused: bool) {
        self.tasks.direct += tasks.direct;
        self.tasks.buffered += tasks.buffered;
        self.tasks.remote += tasks.remote;
        self.tasks.cancelled_bytes += tasks.cancelled_bytes;
        let mut unseen = if self.ledger.has_cgroup { Amount::default() } else { tasks.direct };
        unseen += tasks.buffered;
        unseen += tasks.remote;
        if unseen.bytes() > 0.0 {
            self.unseen_age_seconds[side] = 0.0;
        }
        let has_escaped =
            self.waited_seconds > ESCAPE_SECONDS.0 && self.allowance.debt_seconds() > ESCAPE_SECONDS.1;
        if (is_refused || has_escaped) && self.allowance.wait_seconds()[side] > 0.0 {
            self.refused += unseen;
        }
    }

    /// Closes an interval. `reading` lacks what has been added, and what has been sent.
    pub fn enter(&mut self, now: Instant, reading: Reading) -> Entry {
        let (seconds, is_waiting) = (reading.seconds, self.allowance.wait_seconds() != [0.0; 2]);
        self.free_seconds =
            if is_waiting && self.wait().is_some() { 0.0 } else { self.free_seconds + seconds };
        let sent_bytes = self.writeout.take_sent_bytes(now) as f64;
        let entry =
            self.ledger.enter(&Reading { tasks: std::mem::take(&mut self.tasks), sent_bytes, ..reading });
        let dirty_bytes = self.ledger.dirty[Flow::WriteBytes];
        if dirty_bytes < std::mem::replace(&mut self.dirty_bytes, dirty_bytes) / 2.0
            && !self.writeout.is_eager()
        {
            self.writeout.keep_newest(dirty_bytes as u64);
        }
        let mut charged = entry.charged;
        let refused = std::mem::take(&mut self.refused);
        charged += refused.times(-1.0);
        self.passed_bytes += refused.bytes();
        let lent_bytes = self.unlinked_bytes.min(dirty_bytes).min(MAX_LENT_BYTES);
        let (loan, mut deleted) =
            (lent_bytes - std::mem::replace(&mut self.lent_bytes, lent_bytes), entry.deleted);
        deleted[Flow::WriteBytes] += loan.max(0.0);
        charged[Flow::WriteBytes] -= loan.min(0.0);
        if self.is_metered() {
            self.allowance.deepen(METERED_DEPTH_SECONDS);
        }
        self.allowance.spend(seconds, &charged, &deleted);
        self.unseen_age_seconds = self.unseen_age_seconds.map(|age| age + seconds);
        let must_wait = self.allowance.wait_seconds() != [0.0; 2];
        let debt_seconds = self.allowance.debt_seconds();
        let is_bound = must_wait || self.is_metered() && debt_seconds > 0.0;
        self.wait_age_seconds = if is_bound { 0.0 } else { self.wait_age_seconds + seconds };
        self.leap_age_seconds =
            if debt_seconds > LINGER_SECONDS { 0.0 } else { self.leap_age_seconds + seconds };
        self.waited_seconds = if must_wait { self.waited_seconds + seconds } else { 0.0 };
        self.write_out(now, seconds);
        self.quiet_seconds = if charged.bytes() > 0.0 { 0.0 } else { self.quiet_seconds + seconds };
        let kept = if is_waiting { 1.0 } else { 1.0 - recency(seconds, PEAK_SECONDS) };
        let is_holdable = self.is_seen() != [true; 2];
        let speed = charged.times(if is_holdable { 1.0 / seconds.max(POLLS.0) } else { 0.0 });
        self.peak = Speed::from_fn(|flow| speed[flow].max(self.peak[flow] * kept));
        log::trace!(
            "{:.1} ms{}: charged {:.0?}, unexplained {:.0?}, dirty {:.0}, debt {:.3} s",
            seconds * 1e3,
            if entry.is_still { ", still" } else { "" },
            charged.0,
            entry.unexplained.0,
            self.ledger.dirty.bytes(),
            self.allowance.debt_seconds(),
        );
        entry
    }

    /// Only once its debt is known, which tells whether its writers will be held.
    fn write_out(&mut self, now: Instant, seconds: f64) {
        let rate = self.allowance.write_rate().filter(|_| self.is_written_out());
        self.writeout.send(now, seconds, rate, self.allowance.debt_seconds() > METERED_DEPTH_SECONDS);
    }

    /// Whether a cap has lately made it wait.
    pub fn is_bound(&self) -> bool {
        self.wait_age_seconds < LINGER_SECONDS
    }

    /// Whether it is slowed for another's sake, and has files that can be written out as they grow.
    pub fn is_writing_out_eagerly(&self) -> bool {
        self.writeout.is_eager()
            && self
                .writeout
                .streamed_at
                .is_some_and(|time| time.elapsed().as_secs_f64() < STREAM_SECONDS + self.waited_seconds)
    }

    fn is_written_out(&self) -> bool {
        self.is_bound() || self.writeout.is_eager()
    }

    pub fn is_sending(&self) -> bool {
        self.is_written_out() && self.writeout.has_pieces()
    }

    /// Whether its cgroup's limits cover all its reads, and all its writes.
    pub fn is_seen(&self) -> [bool; 2] {
        let has_unseen = self.has_unseen();
        [!has_unseen[0], !has_unseen[1] && !self.has_overhead()]
    }

    /// Whether it is charged enough beside its own requests to matter to a cap.
    fn has_overhead(&self) -> bool {
        let matters = |cap: Bound| self.ledger.overhead_speed.sum(cap.flows) > SLIGHT_PART * cap.per_second;
        self.ledger.overhead_age_seconds.iter().any(|age| *age <= LINGER_SECONDS)
            && self.allowance.buckets.iter().any(|bucket| matters(bucket.bound))
    }

    /// Whether it does reads, and writes, that only a hold can slow.
    fn has_unseen(&self) -> [bool; 2] {
        // Its debt for them stays, however long it has been held since.
        let is_recent =
            |side: usize| self.unseen_age_seconds[side] < LINGER_SECONDS + self.held_for_seconds();
        [is_recent(0), is_recent(1) || self.ledger.has_unseen_lead()]
            .map(|is_unseen| is_unseen || !self.ledger.has_cgroup)
    }

    fn held_for_seconds(&self) -> f64 {
        if self.allowance.wait_seconds() == [0.0; 2] { 0.0 } else { self.quiet_seconds }
    }

    /// Whether it should stand still, to show which charges are its own or because the caller `has_question` of that
    /// kind. Returns false once that has taken too long.
    pub fn pauses(&mut self, has_question: bool) -> bool {
        let is_blamed = self.ledger.is_in_doubt() && !self.is_seen()[1];
        let is_wanted = has_question || is_blamed && self.allowance.wait_seconds() != [0.0; 2];
        self.paused_polls = if is_wanted { self.paused_polls + 1 } else { 0 };
        if self.paused_polls > PAUSE_POLLS.0 {
            self.paused_polls = 0;
            self.ledger.drop_suspicion();
        }
        self.paused_polls > 0
    }

    /// How long its tasks must be held. What its cgroup's limits cover is left to them.
    pub fn wait(&self) -> Option<Wait> {
        let [blames_calls, blames_children] =
            self.ledger.overhead_age_seconds.map(|age| age < LINGER_SECONDS);
        if self.paused_polls > 0 {
            return Some(Wait {
                time: PAUSE_LEASE,
                sides: [true; 2],
                blames_calls: true,
                blames_children,
                grant_bytes: None,
            });
        }
        let (waits, is_seen) = (self.allowance.wait_seconds(), self.is_seen());
        let waits = [0, 1].map(|side| if is_seen[side] { 0.0 } else { waits[side] });
        let time = Duration::try_from_secs_f64(waits[0].max(waits[1])).unwrap_or(Duration::MAX);
        let room_bytes = self.allowance.room_bytes().filter(|_| self.is_metered());
        let grant_bytes = room_bytes.map(|bytes| if time.is_zero() { bytes.max(1.0) as u64 } else { 0 });
        let sides = [waits[0] > 0.0, waits[1] > 0.0 || grant_bytes.is_some()];
        (sides != [false; 2]).then_some(Wait { time, sides, blames_calls, blames_children, grant_bytes })
    }

    /// `is_slowed` says that it is slowed for another's sake, and `is_outranked` that it may come to be.
    pub fn rank(&mut self, is_slowed: bool, is_outranked: bool) {
        if is_slowed && self.writeout.pacing != Pacing::Batched {
            // The kernel would send what it has dirty later, all at once and with more behind it.
            self.wait_age_seconds = 0.0;
            self.writeout.catch_up();
        }
        self.writeout.pacing = match is_slowed {
            true => Pacing::Batched,
            false if is_outranked && self.is_bound() => Pacing::Even,
            false => Pacing::Aged,
        };
    }

    /// Whether it has only just paid for getting far ahead.
    fn has_leapt(&self) -> bool {
        self.leap_age_seconds < LINGER_SECONDS + METERED_DEPTH_SECONDS
    }

    fn is_metered(&self) -> bool {
        self.writeout.is_eager() && self.wait_age_seconds < STREAM_SECONDS
    }

    /// Data that has been paid for must not wait for the kernel's limits again when its writer flushes it.
    pub fn widen(&self, mut limits: Limits) -> Limits {
        let unpaid = self.allowance.debt_seconds() * self.allowance.write_rate().unwrap_or(0.0);
        let buffered = self.ledger.buffered();
        let paid_part = 1.0 - unpaid / buffered[Flow::WriteBytes].max(1.0);
        // A flush of all that was dirty before it was slowed would be in the other's way.
        let is_much =
            |limit| self.writeout.is_eager() && buffered[Flow::WriteBytes] > limit as f64 * LINGER_SECONDS;
        if limits[Flow::WriteBytes].is_some_and(is_much) {
            return limits;
        }
        for flow in [Flow::WriteBytes, Flow::Writes] {
            let paid = buffered[flow] * paid_part / SLICE.as_secs_f64();
            // In coarse steps, since each change of a limit lets some more through.
            let steps = |limit: u64| (1.0 + paid / limit as f64).log(4.0).floor().clamp(0.0, 16.0) as u32;
            limits[flow] = limits[flow].map(|limit| limit.saturating_mul(4_u64.pow(steps(limit))));
        }
        limits
    }

    /// The longest that it may go unwatched to save CPU time: it runs flat out when a hold ends.
    pub fn longest_rest(&self) -> Duration {
        match self.wait() {
            // Beyond its debt, a pause is the tenant's time.
            _ if self.paused_polls > 0 => {
                Duration::try_from_secs_f64(self.allowance.debt_seconds()).unwrap_or(Duration::MAX)
            }
            Some(Wait { grant_bytes: Some(1..), .. }) if self.has_leapt() => RELEASE,
            Some(Wait { grant_bytes: Some(_), time, .. }) => {
                Duration::from_secs_f64(time.as_secs_f64().clamp(SMOOTH_SECONDS, METERED_DEPTH_SECONDS))
            }
            Some(wait) => wait.time.saturating_add(RELEASE),
            None => {
                Duration::try_from_secs_f64(self.free_seconds / 2.0).unwrap_or(Duration::MAX).max(RELEASE)
            }
        }
    }

    /// Soon enough that it cannot get far ahead.
    pub fn next_poll(&self) -> Duration {
        let seconds = match self.wait() {
            _ if self.paused_polls > 0 => return PAUSE_POLLS.1,
            Some(Wait { grant_bytes: Some(0), .. }) => POLLS.2,
            Some(Wait { grant_bytes: Some(_), .. }) if self.has_leapt() => RELEASE.as_secs_f64(),
            Some(Wait { grant_bytes: Some(_), .. }) => POLLS.1,
            // One that has been caught needs no watching until just after its release.
            Some(wait) => (4.0 * self.quiet_seconds).min(wait.time.as_secs_f64() + POLLS.0),
            None => self
                .allowance
                .room_seconds(&self.peak)
                .min(self.allowance.room_seconds(&FLAT_OUT).max(POLLS.1)),
        };
        Duration::from_secs_f64(seconds.clamp(POLLS.0, POLLS.2))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAP: f64 = 2e6;

    /// A buffered writer whose watcher has no CPU time to spare.
    struct Writer(Throttle);

    impl Writer {
        /// It has got ahead once, and is being held for that.
        fn caught(has_cgroup: bool, lead_seconds: f64) -> Writer {
            let mut writer = Writer(Throttle::new(has_cgroup));
            writer.0.allowance.set(&[], 0.0, &[Bound { flows: &Flow::BYTES, per_second: CAP }]);
            writer.enter(0.0, lead_seconds * CAP);
            writer
        }

        fn enter(&mut self, seconds: f64, bytes: f64) {
            let tasks = TaskUse { buffered: PerFlow([0.0, bytes, 0.0, 0.0]), ..TaskUse::default() };
            self.0.add(&Use { pid: 1, side: 1, storage: None, tasks }, false);
            self.0.enter(Instant::now(), Reading { seconds, ..Reading::default() });
        }

        /// Writes whenever it is not held, until the next poll. Returns the seconds until that.
        fn run(&mut self, bytes_per_second: f64) -> f64 {
            let rest = self.0.longest_rest().min(Duration::from_millis(100)).max(self.0.next_poll());
            let free = rest.saturating_sub(self.0.wait().map_or(Duration::ZERO, |wait| wait.time));
            self.enter(rest.as_secs_f64(), free.as_secs_f64() * bytes_per_second);
            rest.as_secs_f64()
        }
    }

    #[test]
    fn a_released_writer_is_caught_again_at_once_wherever_its_hold_ends_between_two_polls() {
        for times_cap in [2.0, 5.0, 15.0, 40.0] {
            for lead_ms in (200..300).step_by(7) {
                let mut writer = Writer::caught(false, f64::from(lead_ms) / 1e3);
                for _ in 0..200 {
                    writer.run(times_cap * CAP);
                    let debt_seconds = writer.0.allowance.debt_seconds();
                    assert!(debt_seconds < 0.3, "{debt_seconds} s ahead at {times_cap} times its cap");
                }
            }
        }
    }

    #[test]
    fn a_writer_that_is_slow_to_go_on_after_a_long_hold_is_still_watched() {
        for has_cgroup in [false, true] {
            let mut writer = Writer::caught(has_cgroup, 3.0);
            while writer.0.wait().is_some() {
                writer.run(0.0);
            }
            assert_eq!(writer.0.longest_rest(), RELEASE);
        }
    }

    #[test]
    fn a_released_writer_that_stays_idle_costs_few_polls() {
        let mut writer = Writer::caught(false, 0.2);
        let seconds: f64 = (0..30).map(|_| writer.run(0.0)).sum();
        assert!(seconds > 2.0, "30 polls in {seconds} s");
    }
}
