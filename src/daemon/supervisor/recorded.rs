//! Trace records on their way from the workers to the readers.

use iofair_engine::{DecisionRecord, TraceRecord};

/// What the workers have recorded since they were last asked.
#[derive(Default)]
pub struct Batch {
    pub requests: Vec<TraceRecord>,
    pub decisions: Vec<DecisionRecord>,
    pub lost: Lost,
}

#[derive(Default, PartialEq)]
pub struct Lost {
    pub requests: u64,
    pub decisions: u64,
}
