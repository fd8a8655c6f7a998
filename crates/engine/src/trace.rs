//! A record of each finished request, for as long as someone reads them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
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

/// The reading end. Tracing stops when it is dropped.
pub struct Trace {
    records: Receiver<TraceRecord>,
    lost: Arc<AtomicU64>,
}

impl Trace {
    /// Adds the records that have come, without waiting. Returns how many were lost since the last call.
    pub fn drain(&self, records: &mut Vec<TraceRecord>) -> u64 {
        records.extend(self.records.try_iter().take(MOST_RECORDS));
        self.lost.swap(0, Ordering::Relaxed)
    }
}

/// The writing end, of which each disk has a copy.
#[derive(Clone)]
pub(crate) struct Tracer {
    /// When the scheduler's clock began.
    origin: Duration,
    records: SyncSender<TraceRecord>,
    lost: Arc<AtomicU64>,
}

impl Tracer {
    pub(crate) fn new() -> (Self, Trace) {
        let origin = clock::since_boot().saturating_sub(clock::now().since(Instant::default()));
        let (sender, records) = sync_channel(MOST_RECORDS);
        let lost = Arc::new(AtomicU64::new(0));
        (Self { origin, records: sender, lost: Arc::clone(&lost) }, Trace { records, lost })
    }

    pub(crate) fn time_of(&self, moment: Instant) -> Duration {
        self.origin + moment.since(Instant::default())
    }

    /// Returns false if the reader has gone.
    pub(crate) fn send(&self, record: TraceRecord) -> bool {
        match self.records.try_send(record) {
            Err(TrySendError::Disconnected(_)) => return false,
            Err(TrySendError::Full(_)) => _ = self.lost.fetch_add(1, Ordering::Relaxed),
            Ok(()) => {}
        }
        true
    }
}
