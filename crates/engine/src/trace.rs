//! A record of each finished request, and of the scheduler's decisions, for as long as someone reads them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::time::Duration;

use iofair_sched::{Hold, Instant, Op};
use serde::{Deserialize, Serialize};

use crate::clock;

/// Records that do not fit are counted and dropped, so the disks never wait for the reader.
const MOST_RECORDS: usize = 32_768;

/// Where a volume is.
#[derive(Debug, Serialize, Deserialize)]
pub struct Place {
    pub disk: String,
    pub group: String,
    pub volume: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceRecord {
    pub place: Arc<Place>,
    /// On the clock of [`since_boot`](crate::since_boot).
    pub arrived: Duration,
    pub op: Op,
    pub offset: u64,
    pub len: u64,
    pub wait: Duration,
    pub disk_time: Duration,
    /// What held its group back at the time, if it waited.
    pub hold: Hold,
    pub failed: bool,
}

/// Something that a disk's scheduler decided.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DecisionRecord {
    pub disk: Arc<str>,
    /// On the same clock as a request's arrival.
    pub at: Duration,
    /// How long the wait, the probe or a round is.
    pub time: Duration,
    pub what: Decided,
}

/// A [`Decision`](iofair_sched::Decision), with its groups by name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Decided {
    /// A request has waited, for the sake of a group if there is one.
    Held {
        group: Arc<str>,
        reason: HeldFor,
        sake: Option<Arc<str>>,
    },
    Probed {
        group: Arc<str>,
    },
    Round,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum HeldFor {
    Order,
    Cap,
    Share,
    Turn,
    Probe,
    Pace,
}

/// The reading end. Tracing stops when it is dropped.
pub struct Trace {
    pub requests: Records<TraceRecord>,
    /// Kept apart, so that they crowd out no request.
    pub decisions: Records<DecisionRecord>,
    wants_decisions: Arc<AtomicBool>,
}

impl Trace {
    pub fn keep_decisions(&self, keep: bool) {
        self.wants_decisions.store(keep, Ordering::Relaxed);
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.keep_decisions(false);
    }
}

pub struct Records<T> {
    receiver: Receiver<T>,
    lost: Arc<AtomicU64>,
}

impl<T> Records<T> {
    /// Those that have come, without waiting, and how many were lost since the last call.
    pub fn drain(&self) -> (Vec<T>, u64) {
        (self.receiver.try_iter().take(MOST_RECORDS).collect(), self.lost.swap(0, Ordering::Relaxed))
    }
}

#[derive(Clone)]
pub(crate) struct Recorder<T> {
    sender: SyncSender<T>,
    lost: Arc<AtomicU64>,
}

impl<T> Recorder<T> {
    fn new() -> (Self, Records<T>) {
        let ((sender, receiver), lost) = (sync_channel(MOST_RECORDS), Arc::default());
        (Self { sender, lost: Arc::clone(&lost) }, Records { receiver, lost })
    }

    /// Returns false if the reader has gone.
    pub(crate) fn send(&self, record: T) -> bool {
        match self.sender.try_send(record) {
            Err(TrySendError::Disconnected(_)) => return false,
            Err(TrySendError::Full(_)) => _ = self.lost.fetch_add(1, Ordering::Relaxed),
            Ok(()) => {}
        }
        true
    }
}

/// The writing end, of which each disk has a copy.
#[derive(Clone)]
pub(crate) struct Tracer {
    /// When the scheduler's clock began.
    clock_start: Duration,
    pub requests: Recorder<TraceRecord>,
    pub decisions: Recorder<DecisionRecord>,
    wants_decisions: Arc<AtomicBool>,
}

impl Tracer {
    pub(crate) fn new() -> (Self, Trace) {
        let clock_start = clock::since_boot().saturating_sub(clock::now().since(Instant::default()));
        let (requests, decisions, wants_decisions) = (Recorder::new(), Recorder::new(), Arc::default());
        let trace = Trace {
            requests: requests.1,
            decisions: decisions.1,
            wants_decisions: Arc::clone(&wants_decisions),
        };
        (Self { clock_start, requests: requests.0, decisions: decisions.0, wants_decisions }, trace)
    }

    pub(crate) fn time_of(&self, moment: Instant) -> Duration {
        self.clock_start + moment.since(Instant::default())
    }

    pub(crate) fn wants_decisions(&self) -> bool {
        self.wants_decisions.load(Ordering::Relaxed)
    }
}
