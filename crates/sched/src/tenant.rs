//! A group's own requests, and what is known of the client behind them.

use crate::latency::Guard;
use crate::queue::{Queue, Queued};
use crate::rounds::Rounds;
use crate::shape::Observer;
use crate::time::{MICROSECOND, MILLISECOND, blend, weight};
use crate::{Op, Request};

/// What "a moment" means: for how long a cap or a gap still counts.
pub(crate) const ACTIVE_NS: u64 = 100 * MILLISECOND;
/// A tenant that has had nothing outstanding for this long no longer counts in the shares. Were it shorter,
/// those who come and go would keep raising a synchronous neighbour's share, for which the disk must idle.
const PRESENT_NS: u64 = 2 * ACTIVE_NS;
/// Beyond its usual pause, a client is awaited for this long: about one wait for a CPU.
const GRACE_NS: f64 = 2.0 * MILLISECOND as f64;
/// On a crowded host a shallow one comes back later than that now and then. It is then awaited for as long, up to
/// this, until it has been prompt for a few seconds.
const LONGEST_GRACE_NS: f64 = 16.0 * MILLISECOND as f64;
const GRACE_SPAN_NS: u64 = 2_000 * MILLISECOND;
/// Up to this part of a command's time, and up to this long, a pause is taken for the way to the scheduler and
/// back, which the client would not have on a disk of its own.
const OVERHEAD: f64 = 0.08;
const LONGEST_OVERHEAD_NS: f64 = 250.0 * MICROSECOND as f64;
/// A surplus comes at nobody's cost, so it begins only above the speed that a longer way would explain.
const MOST_OVERHEAD: f64 = 0.25;
/// A client that pauses for longer is not awaited at all.
const LONGEST_PAUSE_NS: f64 = 40.0 * MILLISECOND as f64;
/// A command that hangs in the disk holds the others back for no longer.
pub(crate) const HUNG_NS: u64 = 500 * MILLISECOND;
/// The span of the means that say how much a tenant wants.
const DEMAND_SPAN_NS: u64 = 400 * MILLISECOND;
/// A tenant is held to its share times this, which leaves room for error in its solo speed.
const SHARE_MARGIN: f64 = 1.04;
/// Each this much of surplus adds one to the root of the leeway: slow beside a round trip, and quick
/// beside the 5 s over which weights hold.
const SURPLUS_SCALE_NS: f64 = 80.0 * MILLISECOND as f64;
const MOST_SURPLUS_NS: f64 = 4.0 * SURPLUS_SCALE_NS;
/// What it lost by waiting for a probe or a turn is made good, up to this.
const MOST_DEBT_NS: f64 = 800.0 * MILLISECOND as f64;
/// Mixing is given up if it leaves a tenant this far behind this part of its promise.
const MOST_LAG_NS: f64 = 200.0 * MILLISECOND as f64;
const LEAST_KEPT: f64 = 0.92;
/// Whatever the policy, a waiting tenant gets this part of its weight's share over this time. 1% is promised.
const LIFELINE: f64 = 0.015;
const LIFELINE_SPAN_NS: f64 = 3_000.0 * MILLISECOND as f64;
/// The neighbours' use of the CPUs can stretch a client's pauses by more than they stretch its latency. Pauses
/// that are shorter than this, or than two commands, are therefore measured too.
const QUICK_NS: f64 = MILLISECOND as f64;
/// That is done this often, or after this many commands' time, and trusted for three times as long.
const PAUSES_DUE_NS: u64 = 1_000 * MILLISECOND;
const PAUSES_DUE_COMMANDS: f64 = 3_000.0;
/// A light tenant uses less than this part of its share.
const LIGHT: f64 = 0.75;
/// It also rests, for at least this long at a time and this part of the time.
const REST_NS: u64 = MILLISECOND;
const LEAST_REST: f64 = 0.08;
const CAUGHT_UP_NS: f64 = 6.0 * MILLISECOND as f64;
/// A tenant that is not generous gives up only what it gets beyond this part of its solo speed.
const NEARLY_SOLO: f64 = 0.9;

/// What a tenant did between two reviews.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub solo_ns: f64,
    pub device_ns: f64,
    /// By side.
    pub bytes: [u64; 2],
    pub requests: [u64; 2],
    /// Time with nothing outstanding, while it was awaited.
    pub paused_ns: u64,
    /// Other time with nothing outstanding.
    pub absent_ns: u64,
    /// How often it came to have something outstanding.
    pub bursts: u32,
    /// A request had to wait.
    pub waited: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Tenant {
    pub node: usize,
    pub queue: Queue,
    pub observer: Observer,
    pub usage: Usage,
    /// Commands in the disk.
    pub in_flight: u32,
    pub sides_in_flight: [u32; 2],
    /// Requests that are queued or in the disk.
    pub outstanding: usize,
    /// Until when it is awaited while it has nothing queued.
    pub awaited_until: u64,
    pub last_event: u64,
    /// When idle time was last added to `usage`.
    counted_until: u64,
    /// The time for which it has had nothing outstanding, ever.
    pub idle_ns: u64,
    /// Its usual pause between a reply and its next request.
    pub pause_ns: f64,
    /// The most by which it has lately been late.
    lateness_ns: f64,
    /// Its pauses over its solo time, as they were with the disk to itself, and when that was.
    solo_pauses: Option<(f64, u64)>,
    /// When it last had had nothing outstanding for longer than a hiccup.
    last_rest: u64,
    /// Its latest spell with nothing outstanding.
    pub last_gap_ns: u64,
    pub active: bool,
    pub activated: u64,
    /// It is on the list of those that are reviewed.
    pub listed: bool,
    pub profile: Option<usize>,
    /// Solo time for a unit of work, if it has been measured.
    pub ns_per_unit: Option<f64>,
    /// Solo time of a recent command.
    pub command_ns: f64,
    /// Its requests are cut to this size.
    pub piece_bytes: u64,
    pub share: f64,
    /// Its charges are multiplied by this: below 1 for a floor, above 1 while it has a surplus.
    pub leeway: f64,
    surplus_ns: f64,
    /// Solo time from a measurement, still to be charged.
    pub owes_ns: f64,
    /// By how much it overran its last turn, or fell short of it, and when that was.
    pub overran_ns: f64,
    pub last_turn: u64,
    /// How far it has fallen behind its promise while tenants mix.
    pub lag_ns: f64,
    /// Above zero, the solo time that it lacks of the least that anybody gets.
    pub starved_ns: f64,
    /// Decaying sums.
    recent_solo_ns: f64,
    recent_ns: f64,
    recent_idle_ns: f64,
    /// The part of that in spells too long to be a client's round trip.
    recent_rest_ns: f64,
    /// What its commands would cost in seeks, if each broke into another's turn.
    recent_seek_ns: f64,
    /// It uses well under its share, and is idle for longer than it is busy.
    pub light: bool,
    /// It is light, and waits so little that it has more than its share of its solo speed.
    pub content: bool,
    /// What it gets beyond its promise would move more data in another tenant's hands.
    pub generous: bool,
    /// It has lately wanted more than it got,
    pub wanting: bool,
    /// and no cap is the cause.
    pub hungry: bool,
    pub throttled: bool,
    pub throttled_ns: u64,
    /// It may go ahead of the order while this clock, which runs at its share, is not far ahead.
    pub express_clock: u64,
    pub in_express: bool,
    pub guard: Guard,
}

impl Tenant {
    pub fn new(node: usize) -> Self {
        Self { node, piece_bytes: u64::MAX, share: 1.0, leeway: 1.0, ..Self::default() }
    }

    /// Whether it holds its gate.
    #[inline]
    pub fn holds(&self, now: u64) -> bool {
        now < self.awaited_until && self.queue.len() == 0
    }

    /// Whether it has nothing queued or in the disk. The pieces of a request may end in any order.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.outstanding == 0 && self.in_flight == 0
    }

    /// The sides on which it wants more. Only a deep queue's reads and writes do not wait for each other.
    pub fn waiting_sides(&self) -> [bool; 2] {
        let is_both = self.observer.depth() < 2.0 || self.is_idle();
        [0, 1].map(|side| {
            self.wanting && (is_both || self.queue.waits()[side] || self.sides_in_flight[side] > 0)
        })
    }

    pub fn hides_work(&self) -> bool {
        self.observer.shape.is_some_and(|shape| shape.hides_work())
    }

    /// The solo time of a usual request, before any cut.
    pub fn request_ns(&self) -> f64 {
        self.ns_per_unit.zip(self.observer.shape).map_or(self.command_ns, |(ns, shape)| ns * shape.units)
    }

    /// The part of each pause that is not charged to it.
    #[inline]
    pub fn overhead_ns(&self) -> f64 {
        (OVERHEAD * self.command_ns).min(LONGEST_OVERHEAD_NS)
    }

    /// Starts a spell of activity, in which it counts as light until it shows otherwise.
    pub fn activate(&mut self, now: u64) {
        let away_ns = now.saturating_sub(self.counted_until) as f64;
        self.fade(away_ns);
        self.observer.on_return(now.saturating_sub(self.last_event));
        self.recent_idle_ns += ACTIVE_NS as f64;
        self.recent_rest_ns += ACTIVE_NS as f64;
        self.recent_ns += ACTIVE_NS as f64;
        (self.active, self.counted_until, self.usage) = (true, now, Usage::default());
        (self.activated, self.starved_ns, self.solo_pauses) = (now, f64::MIN, None);
        (self.overran_ns, self.lag_ns) = (0.0, 0.0);
        self.weigh_demand(false);
    }

    #[inline]
    pub fn on_arrival(&mut self, now: u64, request: Request) {
        if self.is_idle() {
            self.count_idle(now);
            self.usage.bursts += 1;
            self.last_gap_ns = now.saturating_sub(self.last_event);
            let late_ns = self.last_gap_ns as i64 as f64 - 2.0 * self.pause_ns;
            if late_ns < LONGEST_GRACE_NS && !self.is_bulk() {
                self.lateness_ns = self.lateness_ns.max(late_ns);
            }
            // One long pause is the end of a burst, so it moves the mean little.
            let longest_ns = 3.0 * self.pause_ns + (200 * MICROSECOND) as f64;
            blend(&mut self.pause_ns, (self.last_gap_ns as i64 as f64).min(longest_ns), 0.125);
        }
        if request.op != Op::Read {
            self.guard.on_write(now, request.op, self.outstanding == 0 && now < self.awaited_until);
        }
        self.outstanding += 1;
        let sequential = self.observer.on_arrival(&request, self.outstanding);
        self.queue.push(Queued { request, arrived: now, sequential, is_rest: false });
    }

    /// Notes that it has just come to have nothing outstanding, and returns the pause to expect.
    /// It is awaited for `stake_ns` longer where giving it up would cost something.
    #[inline]
    pub fn on_idle(&mut self, now: u64, stake_ns: f64) -> f64 {
        let awaited = self.pause_ns < LONGEST_PAUSE_NS && !self.content;
        let patience_ns =
            if awaited { 2.0 * self.pause_ns + GRACE_NS + self.lateness_ns + stake_ns } else { 0.0 };
        (self.counted_until, self.awaited_until) = (now, now + patience_ns as i64 as u64);
        if awaited {
            (self.own_pause_ns(self.pause_ns, self.command_ns) - self.overhead_ns()).max(0.0)
        } else {
            0.0
        }
    }

    /// A deep queue runs dry for a moment only when its client is short of CPU time. That is part of its
    /// solo speed, so it is measured with the work and not counted apart.
    #[inline]
    pub fn pauses_are_work(&self) -> bool {
        self.is_bulk() && self.pause_ns < QUICK_NS
    }

    /// The part of `paused_ns`, beside `solo_ns` of work, that it would also have spent alone.
    #[inline]
    pub fn own_pause_ns(&self, paused_ns: f64, solo_ns: f64) -> f64 {
        if self.pauses_are_work() {
            return 0.0;
        }
        self.solo_pauses.map_or(paused_ns, |(ratio, _)| paused_ns.min(ratio * solo_ns))
    }

    /// Whether its promise rests on pauses that have not lately been measured.
    pub fn pauses_are_due(&self, now: u64) -> bool {
        let rests_on_pauses = self.recent_solo_ns < 1.2 * self.share * self.recent_ns
            && self.recent_idle_ns > 0.1 * self.recent_solo_ns;
        let is_stale = self.solo_pauses.is_none_or(|(_, measured)| now >= measured + self.pauses_due_ns());
        self.has_short_pauses(1.0) && rests_on_pauses && is_stale
    }

    fn has_short_pauses(&self, tolerance: f64) -> bool {
        !self.is_bulk() && self.pause_ns < tolerance * QUICK_NS.max(2.0 * self.command_ns)
    }

    fn pauses_due_ns(&self) -> u64 {
        PAUSES_DUE_NS.max((PAUSES_DUE_COMMANDS * self.command_ns.min(100.0 * QUICK_NS)) as u64)
    }

    /// Learns from a turn in which it paused for `paused_ns` beside `solo_ns` of work.
    pub fn on_pauses_alone(&mut self, now: u64, paused_ns: f64, solo_ns: f64) {
        if self.has_short_pauses(1.0) {
            let ratio = paused_ns / solo_ns;
            let mean = self.solo_pauses.map_or(ratio, |(old, _)| (old + ratio) / 2.0);
            self.solo_pauses = Some((mean, now));
        }
    }

    #[inline]
    fn count_idle(&mut self, now: u64) {
        let idle_ns = now.saturating_sub(self.counted_until);
        let paused_ns = self.awaited_until.saturating_sub(self.counted_until).min(idle_ns);
        self.usage.paused_ns += paused_ns;
        self.usage.absent_ns += idle_ns - paused_ns;
        self.idle_ns += idle_ns;
        if now >= self.last_event + REST_NS {
            self.recent_rest_ns += idle_ns as f64;
        }
        if (now - self.last_event.min(now)) as f64 >= CAUGHT_UP_NS.max(3.0 * self.command_ns) {
            self.last_rest = now;
        }
        self.counted_until = now;
    }

    fn fade(&mut self, elapsed_ns: f64) {
        let kept = 1.0 - weight(elapsed_ns, DEMAND_SPAN_NS);
        self.recent_solo_ns *= kept;
        self.recent_ns *= kept;
        self.recent_idle_ns *= kept;
        self.recent_rest_ns *= kept;
        self.recent_seek_ns *= kept;
    }

    fn weigh_demand(&mut self, has_caught_up: bool) {
        let idle_ns = self.own_pause_ns(self.recent_idle_ns, self.recent_solo_ns);
        let progress_ns = self.recent_solo_ns + idle_ns;
        let rests = self.own_pause_ns(self.recent_rest_ns, self.recent_solo_ns / 2.0)
            > self.recent_solo_ns.max(LEAST_REST * self.recent_ns);
        let fits = self.recent_solo_ns < LIGHT * self.share * self.recent_ns;
        let free_ns = if has_caught_up { self.recent_ns - self.recent_solo_ns } else { self.recent_rest_ns };
        self.light = (rests || has_caught_up) && fits && self.recent_seek_ns < self.share * free_ns;
        self.content = self.light && progress_ns >= (2.0 * self.share).min(NEARLY_SOLO) * self.recent_ns;
    }

    pub fn is_bulk(&self) -> bool {
        self.observer.shape.is_some_and(|shape| shape.is_bulk())
    }

    /// Bytes a nanosecond with the disk to itself, if measured.
    pub fn solo_speed(&self) -> Option<f64> {
        Some(self.observer.shape?.bytes_per_unit() / self.ns_per_unit?)
    }

    /// Brings `usage` up to now and draws conclusions from it. There are `rounds` while tenants take turns.
    pub fn review(&mut self, now: u64, elapsed_ns: f64, rounds: Option<&Rounds>) {
        if self.is_idle() {
            self.count_idle(now);
        }
        self.fade(elapsed_ns);
        let (valid_ns, are_short) = (3 * self.pauses_due_ns(), self.has_short_pauses(2.0));
        self.solo_pauses.take_if(|(_, measured)| now >= *measured + valid_ns || !are_short);
        self.lateness_ns *= 1.0 - weight(elapsed_ns, GRACE_SPAN_NS);
        self.recent_solo_ns += self.usage.solo_ns;
        self.recent_ns += elapsed_ns;
        self.recent_seek_ns += rounds.map_or(0.0, |rounds| rounds.break_in_ns) * f64::from(self.usage.bursts);
        self.recent_idle_ns += (self.usage.paused_ns + self.usage.absent_ns) as f64;
        // One that waits for turns can rest only in its own, when it has caught up.
        let has_caught_up = rounds.is_some_and(|rounds| now < self.last_rest + 2 * rounds.length_ns() as u64);
        self.weigh_demand(has_caught_up && !self.is_bulk());
        self.usage.waited |= self.queue.len() > 0;
        self.wanting = !self.content && (self.usage.absent_ns as f64) < elapsed_ns / 4.0;
        self.hungry = self.wanting && !self.throttled;
        self.active = !self.is_idle() || now < self.last_event + PRESENT_NS;
    }

    /// The pauses since the last review that count as progress.
    pub fn counted_pause_ns(&self) -> f64 {
        self.own_pause_ns(self.usage.paused_ns as f64, self.usage.solo_ns)
    }

    /// Integrates its progress beyond its promise. Waiting for its own cap counts as progress.
    pub fn count_surplus(&mut self, elapsed_ns: f64, capped_ns: u64, in_turns: bool) {
        let way_ns = (MOST_OVERHEAD * self.usage.solo_ns)
            .min(LONGEST_OVERHEAD_NS / 2.0 * f64::from(self.usage.bursts));
        let paused_ns = (self.counted_pause_ns() - way_ns).max(0.0);
        let progress_ns = self.usage.solo_ns + paused_ns + capped_ns as f64;
        let present_ns = elapsed_ns - self.usage.absent_ns as f64;
        let least = if self.generous || capped_ns > 0 { 0.0 } else { NEARLY_SOLO };
        let gain_ns = progress_ns / (self.share * SHARE_MARGIN).max(least) - present_ns;
        self.surplus_ns =
            (self.surplus_ns + gain_ns).clamp(-MOST_DEBT_NS, if in_turns { 0.0 } else { MOST_SURPLUS_NS });
    }

    /// Integrates what it lacks of its promise, and returns whether that has grown too much.
    pub fn count_lag(&mut self, elapsed_ns: f64) -> bool {
        let progress_ns = self.usage.solo_ns + self.counted_pause_ns() + self.usage.absent_ns as f64;
        self.lag_ns = (self.lag_ns + LEAST_KEPT * elapsed_ns - progress_ns / self.share).max(0.0);
        self.lag_ns > MOST_LAG_NS + 2.0 * self.command_ns * self.observer.depth().min(4.0) / self.share
    }

    pub fn count_starvation(&mut self, elapsed_ns: f64, weight_share: f64) {
        let rate = LIFELINE * weight_share;
        let lack_ns = if self.queue.len() > 0 && !self.throttled { rate * elapsed_ns } else { 0.0 };
        let most_ns = rate * LIFELINE_SPAN_NS;
        self.starved_ns = (self.starved_ns + lack_ns).clamp(-most_ns - self.command_ns, most_ns);
    }

    /// How many times their share of work the others may do for each step of its own.
    pub fn earned_leeway(&self) -> f64 {
        let root = 1.0 + self.surplus_ns.max(0.0) / SURPLUS_SCALE_NS;
        root * root
    }
}
