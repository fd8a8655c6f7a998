//! What follows the reply to a request for a trace: a [`Record`] or a [`Loss`] on each line, and if they
//! were asked for, a [`Decision`] or a [`DecisionLoss`].
//!
//! The reader ends a trace by shutting down its side. It then gets the rest, and the last count of losses.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::policy::lineage;

/// The names in [`Record::op`].
pub const OPS: [&str; 5] = ["read", "write", "flush", "trim", "zero"];

/// A request must pass each part that is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    /// With their children.
    pub groups: Vec<String>,
    pub volumes: Vec<String>,
    pub ops: Vec<String>,
    pub slower_than: Duration,
}

/// One answered request. Its field names are those of `trace --json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Record<'a> {
    /// Of its arrival, since the trace began.
    pub time_seconds: f64,
    pub disk: Cow<'a, str>,
    pub group: Cow<'a, str>,
    pub volume: Cow<'a, str>,
    pub op: Cow<'a, str>,
    pub offset_bytes: u64,
    pub size_bytes: u64,
    pub wait_seconds: f64,
    pub disk_seconds: f64,
    pub held_by: Option<Cow<'a, str>>,
    pub failed: bool,
}

/// Records that were dropped at this point, because their reader was behind.
#[derive(Debug, Serialize, Deserialize)]
pub struct Loss {
    pub lost: u64,
}

/// Something that the scheduler decided. Its field names are those of `trace --decisions --json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Decision<'a> {
    /// `held`, `probe` or `round`. It comes first, which tells the line from a record.
    pub decision: Cow<'a, str>,
    /// Of the end of the wait or the probe, since the trace began.
    pub time_seconds: f64,
    pub disk: Cow<'a, str>,
    pub group: Option<Cow<'a, str>>,
    /// How long the wait, the probe or a round is.
    pub seconds: f64,
    /// What a request that was held waited for last, and for which group's sake.
    pub reason: Option<Cow<'a, str>>,
    pub for_group: Option<Cow<'a, str>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DecisionLoss {
    pub lost_decisions: u64,
}

impl Filter {
    pub fn passes(&self, record: &Record) -> bool {
        has(&self.ops, &record.op)
            && has(&self.volumes, &record.volume)
            && lineage(&record.group).any(|group| has(&self.groups, group))
            && record.latency_seconds() >= self.slower_than.as_secs_f64()
    }

    /// The scheduler knows no volumes, so their groups stand for them. Probes and rounds concern everybody.
    pub fn passes_decision(&self, decision: &Decision, volume_groups: &[String]) -> bool {
        let Some(group) = decision.group.as_deref().filter(|_| decision.reason.is_some()) else {
            return true;
        };
        has(volume_groups, group)
            && lineage(group).any(|group| has(&self.groups, group))
            && decision.seconds >= self.slower_than.as_secs_f64()
    }
}

fn has(names: &[String], name: &str) -> bool {
    names.is_empty() || names.iter().any(|each| each == name)
}

impl Record<'_> {
    pub fn latency_seconds(&self) -> f64 {
        self.wait_seconds + self.disk_seconds
    }
}
