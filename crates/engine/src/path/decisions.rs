//! Passes the scheduler's decisions on to a trace that wants them.

use std::sync::Arc;
use std::time::Duration;

use iofair_sched::{Decision, Reason, Schedule};

use super::DataPath;
use super::groups::Groups;
use crate::trace::Tracer;
use crate::{Decided, DecisionRecord, HeldFor};

impl DataPath {
    /// Call it before a dispatch.
    pub(crate) fn keep_wanted_decisions(&mut self) {
        let is_wanted = self.tracer.as_ref().is_some_and(Tracer::wants_decisions);
        if std::mem::replace(&mut self.keeps_decisions, is_wanted) != is_wanted {
            self.scheduler.keep_decisions(is_wanted);
        }
    }

    /// Call it after each dispatch, which takes fewer than the scheduler keeps.
    pub(crate) fn trace_decisions(&mut self, disk: &Arc<str>) {
        let Some(tracer) = self.tracer.as_ref().filter(|_| self.keeps_decisions) else { return };
        while let Some((at, decision)) = self.scheduler.take_decision() {
            if let Some((time, what)) = named(decision, &self.groups) {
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
