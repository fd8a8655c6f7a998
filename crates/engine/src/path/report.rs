//! What the data path tells of its work: counters, snapshots and trace records.

use std::collections::BTreeMap;
use std::iter::successors;
use std::sync::Arc;

use iofair_sched::{DiskStatus, Hold, Instant};

use super::{DataPath, Front};
use crate::layout::parent_name;
use crate::{GroupSnapshot, TraceRecord, VolumeSnapshot};

impl DataPath {
    pub(crate) fn disk_status(&self, now: Instant) -> DiskStatus {
        self.scheduler.disk_status(now)
    }

    pub(crate) fn group_snapshots(&mut self, now: Instant) -> BTreeMap<String, GroupSnapshot> {
        let mut snapshots = self.groups.snapshot(now, &*self.scheduler);
        for (_, volume) in self.volumes.iter().filter(|(_, volume)| volume.cache.is_some()) {
            for name in successors(Some(volume.place.group.as_str()), |name| parent_name(name)) {
                snapshots
                    .get_mut(name)
                    .into_iter()
                    .for_each(|group| group.dirty_bytes += volume.dirty_bytes());
            }
        }
        snapshots
    }

    pub(crate) fn volume_snapshot(&self, key: usize, connections: usize) -> VolumeSnapshot {
        let volume = &self.volumes[key];
        let failed_bytes = volume.cache.as_ref().map_or(0, |cache| cache.failed_bytes());
        VolumeSnapshot { connections, errors: volume.errors, dirty_bytes: volume.dirty_bytes(), failed_bytes }
    }

    /// Counts and traces a job that has finished.
    pub(super) fn record(&mut self, now: Instant, key: usize) {
        let job = &self.jobs[key];
        let (request, volume) = (&job.request, &self.volumes[job.request.volume]);
        let Some(op) = request.kind.op() else { return };
        self.groups.record(now, volume.group, &job.counters(now, op), job.ends_request());
        let is_traced = request.last_piece && request.front != Front::Cache;
        let Some(tracer) = self.tracer.as_ref().filter(|_| is_traced) else { return };
        let (wait, disk_time) = job.times(now);
        let status = self.scheduler.group_status(now, volume.group).filter(|_| !wait.is_zero());
        let record = TraceRecord {
            place: Arc::clone(&volume.place),
            arrived: request.arrived.since(tracer.began),
            op,
            offset: request.offset - request.earlier_bytes,
            len: request.len + request.earlier_bytes,
            wait,
            disk_time,
            hold: status.map_or(Hold::Nothing, |status| status.hold),
            failed: job.failure.is_some(),
        };
        if !tracer.send(record) {
            self.tracer = None;
        }
    }
}
