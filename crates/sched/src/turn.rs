//! A spell in which one tenant has the disk, and what it shows of the tenant's solo speed.

use crate::Op;
use crate::profiles::Sample;
use crate::time::MILLISECOND;

/// A probe ends once it has seen this long and this many requests, plus some for each that is kept out.
const PROBE_NS: u64 = 10 * MILLISECOND;
const PROBE_REQUESTS: f64 = 32.0;
const PROBE_REQUESTS_PER_DEPTH: f64 = 4.0;
/// After writes, a reader is measured once its first requests are back, this many beyond its depth, since they
/// reach most of the disk's lanes. A slow one has only this long for that, and a quick one four times as long.
const WARM_UP_REQUESTS: u32 = 24;
const WARM_UP_NS: u64 = 30 * MILLISECOND;
/// Fewer requests than this are no sample.
const LEAST_REQUESTS: u32 = 3;

/// A hop is long enough to reach most of a disk's lanes.
const HOP_NS: f64 = 8.0 * MILLISECOND as f64;
const LONGEST_HOP_NS: f64 = 20.0 * MILLISECOND as f64;
/// A writer's sample must be long beside the work that it leaves hidden, since that is seen only roughly.
const PROBE_PER_HIDDEN: f64 = 8.0;
const STUCK_NS: u64 = 1_500 * MILLISECOND;
const PATIENCE_NS: f64 = 8.0 * MILLISECOND as f64;
/// A witness that has sent this many commands with no read or flush among them is given up.
const WITNESS_REQUESTS: u32 = 4;

/// Whether it has to wait for the writes in the disk's cache.
pub(crate) fn reveals(op: Op) -> bool {
    matches!(op, Op::Read | Op::Flush)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// The others' commands are leaving the disk.
    Opening,
    Running,
    /// Its own are.
    Closing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    /// To measure `profile`, or else the one that it proves to have, for about this long, and to give it at least `solo_ns`. Not even light tenants break
    /// into one that is `exclusive`.
    Probe { profile: Option<usize>, longest_ns: u64, exclusive: bool, solo_ns: f64 },
    /// One burst of writes.
    Hop,
    /// Up to its first read or flush.
    Witness,
    /// To give it this much solo time.
    Slice { solo_ns: f64 },
}

/// Running totals at a completion.
#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    /// A clock that stops while the tenant has nothing outstanding, or others use the disk.
    busy_ns: u64,
    idle_ns: u64,
    units: u64,
    requests: u32,
}

#[derive(Debug)]
pub(crate) struct Turn {
    pub tenant: usize,
    pub purpose: Purpose,
    pub stage: Stage,
    /// When the stage began.
    pub since: u64,
    pub opened: u64,
    ran_from: u64,
    /// When a command last ended that it was waiting for.
    pub last_end: u64,
    never_paused: bool,
    /// The number of its first command, and how many earlier ones are still in the disk.
    pub earlier: Option<(u32, u32)>,
    /// Solo time dispatched.
    pub spent_ns: f64,
    /// The part of that which is complete.
    pub done_ns: f64,
    /// Time that was put to use but not charged to its tenant.
    pub used_ns: f64,
    /// Device time of the requests that went ahead of it, and how often others broke in.
    pub others_ns: f64,
    pub break_ins: u32,
    /// It left the disk idle for a latency target.
    pub was_paced: bool,
    /// Its tenant's solo speed is roughly known.
    pub is_measured: bool,
    pub commands: u32,
    /// How late a witness was after its tenant's kind of load.
    pub late_ns: f64,
    /// It has sent a read or a flush.
    pub has_asked: bool,
    /// The disk's cache held no writes of unknown origin when it began.
    pub began_clear: bool,
    /// Its first command was not the rest of a request.
    pub began_whole: bool,
    /// Its tenant hardly reads, so its work may still be in the disk's cache when it ends.
    pub hides_work: bool,
    /// How many of its first commands are still to end.
    warming: u32,
    warming_commands: u32,
    warm_up_ns: u64,
    pub pauses_are_work: bool,
    /// Its tenant needs a deep queue in the disk for its speed.
    pub drains_slowly: bool,
    /// When the first completion came that says anything.
    began: Option<u64>,
    /// Something other than the tenant and the disk set its speed.
    pub spoiled: bool,
    /// The number of the last command to end, and how many ended before an earlier one.
    last_number: Option<u32>,
    overtakings: u32,
    first: Option<Mark>,
    /// The last while the tenant could still refill its queue.
    steady: Mark,
    last: Mark,
}

impl Turn {
    pub fn new(now: u64, tenant: usize, purpose: Purpose) -> Self {
        Self {
            tenant,
            purpose,
            stage: Stage::Opening,
            since: now,
            opened: now,
            ran_from: now,
            last_end: now,
            never_paused: true,
            earlier: None,
            spent_ns: 0.0,
            done_ns: 0.0,
            used_ns: 0.0,
            others_ns: 0.0,
            break_ins: 0,
            was_paced: false,
            is_measured: false,
            commands: 0,
            late_ns: 0.0,
            has_asked: false,
            began_clear: false,
            began_whole: false,
            hides_work: false,
            warm_up_ns: 0,
            warming: 0,
            warming_commands: 0,
            began: None,
            drains_slowly: false,
            pauses_are_work: false,
            spoiled: false,
            last_number: None,
            overtakings: 0,
            first: None,
            steady: Mark::default(),
            last: Mark::default(),
        }
    }

    /// Whether it is a probe or one of a probe's steps.
    pub fn is_probe(&self) -> bool {
        !matches!(self.purpose, Purpose::Slice { .. })
    }

    pub fn is_exclusive(&self) -> bool {
        matches!(self.purpose, Purpose::Probe { exclusive: true, .. } | Purpose::Hop | Purpose::Witness)
    }

    /// How much longer than usual its tenant is awaited, since being late would cost it the rest of the turn.
    pub fn patience_ns(&self) -> f64 {
        let (Purpose::Slice { solo_ns } | Purpose::Probe { solo_ns, .. }) = self.purpose else { return 0.0 };
        ((solo_ns - self.spent_ns) / 4.0).clamp(0.0, PATIENCE_NS)
    }

    /// A command that went to the disk before this is stuck, and the turn does not wait for it.
    pub fn awaited_from(&self) -> u64 {
        self.opened.saturating_sub(STUCK_NS)
    }

    /// Notes the end of anybody's command.
    #[inline]
    pub fn note_end(&mut self, now: u64, number: u32, dispatched: u64) {
        let is_awaited = dispatched >= self.awaited_from();
        if let Some((first, left)) = &mut self.earlier {
            let place = number.wrapping_sub(*first);
            if (place as i32) < 0 && is_awaited {
                (*left, self.last_end) = (left.saturating_sub(1), now);
            }
            self.warming = self.warming.saturating_sub(u32::from(place < self.warming_commands));
        }
    }

    /// Leaves its first commands out of the sample, since earlier writes may delay them.
    pub fn warm_up(&mut self, depth: f64, is_quick: bool) {
        self.warm_up_ns = WARM_UP_NS * if is_quick { 4 } else { 1 };
        self.warming_commands = WARM_UP_REQUESTS + depth as u32;
        self.warming = self.warming_commands;
    }

    /// Notes the end of one of its tenant's commands.
    pub fn note_order(&mut self, now: u64, number: u32) {
        self.last_end = if self.stage == Stage::Opening { self.last_end } else { now };
        self.overtakings += u32::from(self.last_number.replace(number).is_some_and(|last| number < last));
    }

    /// Whether the disk ended commands in the order in which it got them.
    pub fn was_in_order(&self) -> bool {
        self.overtakings <= self.last.requests / 8
    }

    pub fn enter(&mut self, now: u64, stage: Stage) {
        (self.stage, self.since) = (stage, now);
        if stage == Stage::Running {
            self.ran_from = now;
        }
    }

    /// Whether a running turn has had enough. `depth` is how many requests the tenant keeps out.
    pub fn is_spent(&self, now: u64, depth: f64) -> bool {
        let running_ns = now.saturating_sub(self.since);
        match self.purpose {
            // The clock ends it only if the estimates are far out.
            Purpose::Slice { solo_ns } => {
                self.spent_ns >= solo_ns || self.first.is_some() && running_ns as f64 >= 3.0 * solo_ns
            }
            Purpose::Hop => self.spent_ns >= self.late_ns.clamp(HOP_NS, LONGEST_HOP_NS),
            Purpose::Witness => self.has_asked || self.last.requests >= WITNESS_REQUESTS,
            Purpose::Probe { solo_ns, .. }
                if self.spent_ns < solo_ns && (running_ns as f64) < 3.0 * solo_ns =>
            {
                false
            }
            Purpose::Probe { longest_ns, .. } => {
                let measured_ns =
                    self.first.map_or(0, |first| self.last.busy_ns.saturating_sub(first.busy_ns));
                let requests = self.first.map_or(0, |first| self.last.requests - first.requests);
                let enough = f64::from(requests) >= PROBE_REQUESTS + PROBE_REQUESTS_PER_DEPTH * depth;
                // A writer's sample runs to its last reply, so what it has sent is as good as measured.
                let is_sent = self.hides_work && self.is_measured && self.commands > 2 * LEAST_REQUESTS;
                enough
                    && measured_ns >= ((PROBE_PER_HIDDEN * self.late_ns) as u64).clamp(PROBE_NS, longest_ns)
                    || is_sent && self.spent_ns >= 1.25 * longest_ns as f64
                    || running_ns >= longest_ns && requests >= 2 * LEAST_REQUESTS
                    || running_ns >= 3 * longest_ns
            }
        }
    }

    /// Notes a completion of the tenant's, which has been idle for `idle_ns` in its life. Returns whether
    /// it is the first of those that `may_start` the measurement.
    pub fn on_complete(
        &mut self,
        now: u64,
        idle_ns: u64,
        units: u64,
        requests: u32,
        may_start: bool,
    ) -> bool {
        let idle_ns = if self.pauses_are_work { 0 } else { idle_ns };
        self.last.busy_ns = now.saturating_sub(idle_ns + self.others_ns as u64);
        self.never_paused &= self.last.requests == 0 || idle_ns < self.last.idle_ns + MILLISECOND;
        self.last.idle_ns = idle_ns;
        self.last.units += units;
        self.last.requests += requests;
        if self.stage == Stage::Running {
            self.steady = self.last;
        }
        if !may_start {
            return false;
        }
        let is_first = self.began.is_none();
        let began = *self.began.get_or_insert(now);
        if self.first.is_none() && (self.warming == 0 || now >= began + self.warm_up_ns) {
            self.first = Some(self.last);
        }
        is_first
    }

    /// The time for which the tenant had nothing outstanding during the sample.
    pub fn paused_ns(&self) -> f64 {
        self.first.map_or(0, |first| self.last.idle_ns - first.idle_ns) as f64
    }

    /// All its work and time, which is better than nothing where probes that run their length keep failing.
    pub fn rough_sample(&self, now: u64) -> Option<Sample> {
        let busy_ns = (now - self.ran_from) as f64;
        let is_whole =
            matches!(self.purpose, Purpose::Probe { longest_ns, .. } if busy_ns >= longest_ns as f64);
        (is_whole && self.last.requests > 0 && !self.spoiled && self.never_paused)
            .then_some(Sample { units: self.last.units as f64, busy_ns })
    }

    /// The work after the first completion, which paid for the switch. The tail is left out if it can be
    /// spared, as a draining queue is slow; but not after a stream of writes, whose hidden work is added to the whole.
    pub fn sample(&self) -> Option<Sample> {
        let first = self.first.filter(|_| !self.spoiled)?;
        let long_enough = self.steady.requests >= first.requests + 16;
        let end =
            if long_enough && (!self.hides_work || self.drains_slowly) { self.steady } else { self.last };
        let (units, busy_ns) =
            ((end.units - first.units) as f64, end.busy_ns.saturating_sub(first.busy_ns) as f64);
        let is_all_tail = !long_enough && !self.hides_work && !self.is_probe() && self.drains_slowly;
        // Writers' turns are added up.
        let least = if self.hides_work && !matches!(self.purpose, Purpose::Probe { .. }) {
            0
        } else {
            LEAST_REQUESTS
        };
        let is_sound = !is_all_tail && end.requests - first.requests >= least && busy_ns >= self.others_ns;
        is_sound.then_some(Sample { units, busy_ns })
    }
}
