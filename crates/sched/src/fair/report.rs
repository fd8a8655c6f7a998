//! Status. Reviews stop on an idle disk, so whatever they left is aged here.

use core::time::Duration;

use super::Fair;
use super::review::BUSY_SPAN_NS;
use crate::request::Side;
use crate::tenant::ACTIVE_NS;
use crate::time::{MILLISECOND, SECOND};
use crate::{DiskStatus, GroupStatus, Hold, Learned, Op};

/// What "lately" means for the cause of waiting.
const LATELY_NS: u64 = 250 * MILLISECOND;
/// A share counts as kept from this part of it.
const KEPT: f64 = 0.9;

impl Fair {
    fn is_idle(&self, now: u64) -> bool {
        self.queued == 0 && self.in_flight == 0 && now >= self.last_event + ACTIVE_NS
    }

    pub(super) fn report_group(&self, now: u64, node: usize) -> GroupStatus {
        let (standing, throttling) = (&self.shares.standings[node], &self.tree.nodes[node].throttling);
        let (active, lately) = (standing.active && !self.is_idle(now), now.saturating_sub(LATELY_NS));
        let is_throttled = |node: usize| {
            Side::BOTH.into_iter().any(|side| self.tree.nodes[node].throttling.happened_since(side, lately))
        };
        let has_floor = |&other: &usize| other != node && self.shares.standings[other].floor.is_some();
        let waited = standing.last_waited.is_some_and(|last| last >= lately);
        let hold = match self.tree.path(node).find(|&node| is_throttled(node)) {
            _ if !active => Hold::Nothing,
            Some(capped) if capped == node => Hold::Cap,
            _ if !waited => Hold::Nothing,
            Some(_) => Hold::ParentCap,
            None if self.last_yielded.is_some_and(|last| last >= lately) => Hold::OtherPromise,
            None => Hold::Share,
        };
        let is_short = standing.hunger > 0.5 && standing.progress < KEPT * standing.share;
        let is_alone = self.listed.len() < 2;
        let is_outranked = || self.pacer.pace() < 1.0 || self.shares.active.iter().any(has_floor);
        let record = standing.record.as_ref();
        GroupStatus {
            hold,
            throttled_requests: throttling.requests,
            throttled_time: Duration::from_nanos(throttling.total_ns(now)),
            share: active.then_some(standing.share),
            progress: active.then_some(if is_alone && !waited { 1.0 } else { standing.progress.min(1.0) }),
            share_kept: active.then(|| !is_short || is_alone || is_outranked()),
            floor_scale: standing.floor.as_ref().map(|floor| if active { floor.scale() } else { 1.0 }),
            latency_met: record
                .filter(|_| standing.settings.latency.is_some())
                .and_then(|record| record.is_met(now)),
            late_requests: record.map_or(0, |record| record.late),
        }
    }

    pub(super) fn report_disk(&self, now: u64) -> DiskStatus {
        let quiet_ns =
            if self.in_flight > 0 { 0 } else { now.saturating_sub(self.last_event.max(self.last_review)) };
        let fading = 1.0 - (quiet_ns as f64 / (BUSY_SPAN_NS + SECOND) as f64).min(1.0);
        DiskStatus {
            in_flight: self.in_flight as usize,
            busy: self.busy.min(1.0) * fading,
            taking_turns: self.governor.takes_turns() && !self.is_idle(now),
            read: self.learned(now, Op::Read),
            write: self.learned(now, Op::Write),
        }
    }

    /// A tenant measured alone says more than the table of costs, which mixed traffic blurs.
    fn learned(&self, now: u64, op: Op) -> Learned {
        let [bytes_per_second, iops] =
            self.profiles.best_speeds(now, if op == Op::Write { 1.0 } else { 0.0 });
        let table = self.costs.learned(op);
        Learned {
            bytes_per_second: bytes_per_second.or(table.bytes_per_second),
            iops: iops.or(table.iops),
            ..table
        }
    }
}
