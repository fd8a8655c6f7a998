//! What a tenant costs a disk, from three counters that each see part of it.
//!
//! Its processes' counters show buffered writes as they are made. Its cgroup's show the requests that it sends
//! itself. The disk's show the journal and metadata too, but for everybody. Each byte is charged once, when the
//! first of them shows it.

use super::attribution::Attribution;
use crate::traffic::{Amount, DiskSample, Flow, PerFlow, Speed, recency};

/// A tenant stands still once it has done nothing for so many of the disk's latencies, within these seconds.
const SETTLING: (f64, f64, f64) = (3.0, 0.003, 0.05);
/// Stillness for this long is a verdict on what is suspected.
const VERDICT_SECONDS: f64 = 0.008;
/// What one counter has shown and another has not is waited for about this long, unless it is dirty data.
const SKEW_SECONDS: f64 = 0.5;
/// The machine's count of dirty data lags by this much.
const DRIFT_BYTES: f64 = (4 << 20) as f64;
/// About the most that one flush of a file adds to the journal.
const COMMIT: Amount = PerFlow([0.0, 65536.0, 0.0, 8.0]);
const OVERHEAD_SECONDS: f64 = 2.0;
const WRITES: [Flow; 2] = [Flow::WriteBytes, Flow::Writes];

/// What a tenant's processes did, by their own counters.
#[derive(Clone, Copy, Debug, Default)]
pub struct TaskUse {
    /// Reads and direct writes.
    pub direct: Amount,
    pub buffered: Amount,
    /// On storage whose requests no cgroup and no disk counts.
    pub remote: Amount,
    pub cancelled_bytes: f64,
}

/// One interval.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub seconds: f64,
    pub tasks: TaskUse,
    /// `None` where the disk's counters say nothing about the tenant.
    pub disk: Option<DiskSample>,
    /// What was dirtied on this machine by no process of the tenant's that we know, while it has brief children.
    pub ownerless_bytes: Option<f64>,
    /// The machine's dirty data, if it has been read.
    pub machine_dirty_bytes: Option<f64>,
    /// Our own write-out has sent this much.
    pub sent_bytes: f64,
    /// One of its processes has run, and was free to do I/O.
    pub has_run: bool,
}

/// The outcome of an interval.
#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    /// With what is only suspected, and less what no longer is.
    pub charged: Amount,
    pub deleted: Amount,
    /// What the disk did that the tenant is not known to have asked for.
    pub unexplained: Amount,
    pub is_still: bool,
    pub is_verdict: bool,
}

#[derive(Default)]
pub struct Ledger {
    /// What is known to be its own, less what it has deleted in time.
    pub total: Amount,
    /// What it has written that is not on the disk yet. An estimate.
    pub dirty: Amount,
    /// It has a cgroup, whose counts come through [`Ledger::count_kernel`].
    pub has_cgroup: bool,
    /// The kernel's counts that the next entry has yet to charge.
    fresh: Amount,
    /// How far the processes' count of writes is ahead of the cgroup's.
    lead: Amount,
    /// What has just left the machine's dirty data, and how long ago. Its cgroup may yet turn out to have sent it.
    vanished: (Amount, f64),
    /// What its cgroup has counted and the disk has not shown, as it waits for a limit; and the part of that
    /// which had been dirty data.
    queued: Amount,
    flushing: Amount,
    /// Sent by our write-out, and not shown by the disk yet.
    sent_bytes: f64,
    /// The disk's requests that the processes' estimates may still claim.
    unclaimed: Amount,
    disk: [Attribution; 4],
    ownerless: Attribution,
    /// The part of the charges so far that is only suspected.
    suspected: Amount,
    /// How long ago it was charged for what no cgroup's limit covers: on the disk, and for lost children.
    pub overhead_age_seconds: [f64; 2],
    /// How fast such charges have come of late.
    pub overhead_speed: Speed,
    quiet_seconds: f64,
    still_seconds: f64,
    latency_seconds: f64,
}

impl Ledger {
    pub fn new(has_cgroup: bool) -> Ledger {
        let (disk, ownerless) = (COMMIT.0.map(Attribution::new), Attribution::new(DRIFT_BYTES));
        Ledger { has_cgroup, disk, ownerless, overhead_age_seconds: [f64::INFINITY; 2], ..Ledger::default() }
    }

    /// Takes in what its cgroup has counted. Returns the part that its processes had not shown.
    pub fn count_kernel(&mut self, counted: &Amount) -> Amount {
        let mut news = *counted;
        for flow in WRITES {
            let known = counted[flow].min(self.vanished.0[flow]);
            self.vanished.0[flow] -= known;
            news[flow] -= known + (counted[flow] - known).min(self.lead[flow].max(0.0));
            self.lead[flow] -= counted[flow] - known;
        }
        self.note_flushed();
        self.queued += *counted;
        self.fresh += news;
        news
    }

    pub fn enter(&mut self, reading: &Reading) -> Entry {
        let &Reading { seconds, tasks, .. } = reading;
        let mut own = std::mem::take(&mut self.fresh);
        own += self.count_tasks(reading);
        let is_active = own.bytes() + tasks.buffered.bytes() + tasks.direct.bytes() > 0.0 || reading.has_run;
        let settling = (SETTLING.0 * self.latency_seconds).clamp(SETTLING.1, SETTLING.2);
        let is_still = !is_active && self.quiet_seconds >= settling;
        self.quiet_seconds = if is_active { 0.0 } else { self.quiet_seconds + seconds };
        self.still_seconds = if is_still { self.still_seconds + seconds } else { 0.0 };
        let deleted = self.clean(tasks.cancelled_bytes);
        self.leave_unseen(&deleted);
        let mut entry = Entry {
            deleted,
            is_still,
            is_verdict: self.still_seconds >= VERDICT_SECONDS,
            ..Entry::default()
        };
        self.ownerless.observe(seconds, reading.ownerless_bytes.unwrap_or(0.0), is_still);
        let lost = if entry.is_verdict { self.ownerless.close() } else { 0.0 };
        own[Flow::WriteBytes] += lost;
        self.dirty[Flow::WriteBytes] += lost;
        self.lead[Flow::WriteBytes] += lost;
        for flow in Flow::ALL {
            let disk = &mut self.disk[flow as usize];
            disk.expect(own[flow]);
            disk.expected = (disk.expected - deleted[flow]).max(0.0);
            let growth = reading.disk.map_or(0, |sample| sample.traffic[flow]) as f64;
            entry.unexplained[flow] = disk.observe(seconds, growth, is_still);
        }
        self.follow_dirty_data(reading, is_still);
        // Reads are counted in full by the processes or the cgroup.
        let mut suspected = Amount::default();
        for flow in Flow::ALL {
            let disk = &mut self.disk[flow as usize];
            let confirmed = if entry.is_verdict || !WRITES.contains(&flow) { disk.close() } else { 0.0 };
            own[flow] += if WRITES.contains(&flow) { confirmed } else { 0.0 };
            suspected[flow] = disk.suspected();
        }
        let has_overhead = [suspected.bytes() > 0.0, self.ownerless.suspected() > 0.0];
        self.overhead_age_seconds = [0, 1]
            .map(|kind| if has_overhead[kind] { 0.0 } else { self.overhead_age_seconds[kind] + seconds });
        suspected[Flow::WriteBytes] += self.ownerless.suspected();
        let growth = Amount::from_fn(|flow| (suspected[flow] - self.suspected[flow]).max(0.0));
        self.overhead_speed = self.overhead_speed.times(1.0 - recency(seconds, OVERHEAD_SECONDS));
        self.overhead_speed += growth.times(1.0 / OVERHEAD_SECONDS);
        own += tasks.remote;
        self.total += own;
        self.total += deleted.times(-1.0);
        entry.charged = Amount::from_fn(|flow| own[flow] + suspected[flow] - self.suspected[flow]);
        self.suspected = suspected;
        entry
    }

    /// Returns the part of the processes' local I/O that the cgroup had not shown.
    fn count_tasks(&mut self, &Reading { seconds, tasks, disk, .. }: &Reading) -> Amount {
        let mut news = tasks.direct;
        for flow in Flow::REQUESTS {
            // Calls are only a guess at requests, and the disk's count bounds it.
            let Some(disk) = disk else { continue };
            let unclaimed =
                self.unclaimed[flow] * (1.0 - recency(seconds, SKEW_SECONDS)) + disk.traffic[flow] as f64;
            news[flow] = news[flow].min(unclaimed + disk.in_flight as f64).max(0.0);
            self.unclaimed[flow] = unclaimed - news[flow];
        }
        self.dirty += tasks.buffered;
        if self.has_cgroup {
            news = Amount::default();
            news[Flow::WriteBytes] = tasks.direct[Flow::WriteBytes];
        }
        news += tasks.buffered;
        for flow in WRITES.into_iter().filter(|_| self.has_cgroup) {
            let written = news[flow];
            news[flow] -= written.min(-self.lead[flow].min(0.0));
            self.lead[flow] += written;
            // What is left was written by a process that we never saw.
            if self.lead[flow] < 0.0 {
                self.lead[flow] *= 1.0 - recency(seconds, SKEW_SECONDS);
            }
        }
        if self.has_cgroup {
            self.note_flushed();
        }
        news
    }

    /// What its cgroup has counted is no longer dirty.
    fn note_flushed(&mut self) {
        let flushed = self.clean(self.dirty[Flow::WriteBytes] - self.lead[Flow::WriteBytes].max(0.0));
        self.flushing += flushed;
    }

    /// Takes off the dirty data what has reached the disk.
    fn follow_dirty_data(&mut self, reading: &Reading, is_still: bool) {
        let disk = reading.disk.unwrap_or_default();
        let sent = self.clean(reading.sent_bytes);
        self.leave_unseen(&sent);
        let written = disk.traffic[Flow::WriteBytes] as f64;
        // A pass is over only after most of its data has been written.
        self.sent_bytes += reading.sent_bytes;
        let others = self.disk[Flow::WriteBytes as usize].background_rate() * reading.seconds;
        let unsent =
            (written - self.sent_bytes.max(0.0) - others - reading.tasks.direct[Flow::WriteBytes]).max(0.0);
        self.sent_bytes =
            (self.sent_bytes - written).max(0.0) * (1.0 - recency(reading.seconds, SKEW_SECONDS));
        if !is_still && !self.has_cgroup {
            self.clean(unsent);
        }
        self.vanished.1 += reading.seconds;
        if self.vanished.1 > SKEW_SECONDS {
            self.vanished = Default::default();
        }
        if let Some(most) = reading.machine_dirty_bytes {
            let flushed = self.clean(self.dirty[Flow::WriteBytes] - most - DRIFT_BYTES);
            self.leave_unseen(&flushed);
            self.vanished.0 += flushed;
            self.vanished.1 *= f64::from(flushed.bytes() == 0.0);
        }
        if disk.traffic[Flow::Writes] > 0 {
            let latency = disk.request_seconds[1] / disk.traffic[Flow::Writes] as f64;
            self.latency_seconds += (latency - self.latency_seconds) / 4.0;
        }
        // What never arrives went to another disk, or was counted too large.
        let fading = if disk.in_flight == 0 { recency(reading.seconds, SKEW_SECONDS) } else { 0.0 };
        for flow in Flow::ALL {
            let expected = &mut self.disk[flow as usize].expected;
            self.queued[flow] = (self.queued[flow] - disk.traffic[flow] as f64).clamp(0.0, *expected);
            self.flushing[flow] = self.flushing[flow].min(self.queued[flow]);
            *expected -= (*expected - self.dirty[flow] - self.queued[flow]).max(0.0) * fading;
            self.lead[flow] -= (self.lead[flow] - self.dirty[flow]).max(0.0) * fading / 4.0;
        }
    }

    /// So many bytes are no longer dirty. Returns them with their part of the requests.
    fn clean(&mut self, bytes: f64) -> Amount {
        let part = (bytes / self.dirty[Flow::WriteBytes].max(1.0)).clamp(0.0, 1.0);
        let cleaned = self.dirty.times(part);
        self.dirty = self.dirty.times(1.0 - part);
        cleaned
    }

    /// Dirty data has gone in a way that its cgroup does not count.
    fn leave_unseen(&mut self, amount: &Amount) {
        WRITES.into_iter().for_each(|flow| self.lead[flow] -= amount[flow].min(self.lead[flow].max(0.0)));
    }

    /// Whether writes that looked direct have failed to reach its cgroup's counters.
    pub fn has_unseen_lead(&self) -> bool {
        self.lead[Flow::WriteBytes] - self.dirty[Flow::WriteBytes] > 4.0 * DRIFT_BYTES
    }

    /// Its buffered writes that have yet to get past its cgroup's limits.
    pub fn buffered(&self) -> Amount {
        Amount::from_fn(|flow| self.dirty[flow] + self.flushing[flow])
    }

    /// What waits for its cgroup's limits.
    pub fn queued(&self) -> &Amount {
        &self.queued
    }

    /// What it has written, and the disk has not shown yet.
    pub fn awaited_bytes(&self) -> f64 {
        self.disk[Flow::WriteBytes as usize].expected
    }

    /// Whether part of its charges is only suspected.
    pub fn is_in_doubt(&self) -> bool {
        self.suspected.bytes() + self.suspected.requests() > 0.0
    }

    /// Drops what is suspected, since the tenant cannot be made to stand still. The next entry takes it back.
    pub fn drop_suspicion(&mut self) {
        self.disk.iter_mut().chain([&mut self.ownerless]).for_each(Attribution::drop_suspicion);
    }

    /// Everything that is known to be dirty has been sent, and the disk has had its time.
    pub fn note_all_sent(&mut self) {
        // The last few pages are the files' metadata, which is the journal's to write.
        let unsent = Some(self.awaited_bytes()).filter(|bytes| *bytes > COMMIT[Flow::WriteBytes]);
        self.clean(self.dirty[Flow::WriteBytes] - unsent.unwrap_or(0.0));
    }
}
