//! Passes finished requests and the scheduler's decisions on to a trace, while somebody reads it.

use std::sync::Arc;
use std::time::Duration;

use iofair_sched::{Decision, Hold, Instant, Op, Reason, Schedule};

use super::groups::Groups;
use super::job::Job;
use super::volumes::VolumeState;
use crate::trace::Tracer;
use crate::{Decided, DecisionRecord, HeldFor, TraceRecord};

#[derive(Default)]
pub(crate) struct Tracing {
    tracer: Option<Tracer>,
    /// What the scheduler was last told.
    keeps_decisions: bool,
}

impl Tracing {
    pub(crate) fn start(&mut self, tracer: Tracer) {
        self.tracer = Some(tracer);
    }

    #[inline]
    pub(super) fn record_request(
        &mut self,
        now: Instant,
        job: &Job,
        op: Op,
        volume: &VolumeState,
        scheduler: &impl Schedule,
    ) {
        let request = &job.request;
        let is_traced = request.last_piece && request.front.has_clients();
        let Some(tracer) = self.tracer.as_ref().filter(|_| is_traced) else { return };
        let (wait, disk_time) = job.times(now);
        let status = scheduler.group_status(now, volume.group).filter(|_| !wait.is_zero());
        let record = TraceRecord {
            place: Arc::clone(&volume.place),
            arrived: tracer.time_of(request.arrived),
            op,
            offset: request.offset - request.earlier_bytes,
            len: request.len + request.earlier_bytes,
            wait,
            disk_time,
            hold: status.map_or(Hold::Nothing, |status| status.hold),
            failed: job.failure.is_some(),
        };
        if !tracer.requests.send(record) {
            self.tracer = None;
        }
    }

    pub(super) fn keep_wanted_decisions(&mut self, scheduler: &mut impl Schedule) {
        let is_wanted = self.tracer.as_ref().is_some_and(Tracer::wants_decisions);
        if std::mem::replace(&mut self.keeps_decisions, is_wanted) != is_wanted {
            scheduler.keep_decisions(is_wanted);
        }
    }

    pub(super) fn record_decisions(&self, disk: &Arc<str>, scheduler: &mut impl Schedule, groups: &Groups) {
        let Some(tracer) = self.tracer.as_ref().filter(|_| self.keeps_decisions) else { return };
        while let Some((at, decision)) = scheduler.take_decision() {
            if let Some((time, what)) = named(decision, groups) {
                tracer.decisions.send(DecisionRecord {
                    disk: Arc::clone(disk),
                    at: tracer.time_of(at),
                    time,
                    what,
                });
            }
        }
    }
}

/// `None` if its group has gone meanwhile.
fn named(decision: Decision, groups: &Groups) -> Option<(Duration, Decided)> {
    match decision {
        Decision::Held { group, waited, reason } => {
            let (reason, sake) = match reason {
                Reason::Cap(sake) => (HeldFor::Cap, groups.name(sake)),
                Reason::Share(sake) => (HeldFor::Share, groups.name(sake)),
                Reason::Turn(sake) => (HeldFor::Turn, groups.name(sake)),
                Reason::Probe(sake) => (HeldFor::Probe, groups.name(sake)),
                Reason::Pace => (HeldFor::Pace, None),
                _ => (HeldFor::Order, None),
            };
            Some((waited, Decided::Held { group: groups.name(group)?, reason, sake }))
        }
        Decision::Probed { group, took } => Some((took, Decided::Probed { group: groups.name(group)? })),
        Decision::Round(length) => Some((length, Decided::Round)),
        _ => None,
    }
}
