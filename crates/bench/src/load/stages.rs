//! Divides a run's time among its stages.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::nanos;
use crate::job::Job;

/// Jobs that run together, each with its index in the plan.
pub type Stage<'a> = Vec<(usize, &'a Job)>;

pub struct Stages<'a> {
    /// Each with the longest that it can last by its jobs' own settings.
    left: VecDeque<(Stage<'a>, u64)>,
    limit: u64,
}

impl<'a> Stages<'a> {
    pub fn new(jobs: &'a [(usize, Job)], limit: Duration) -> Self {
        let mut stages: BTreeMap<usize, Stage> = BTreeMap::new();
        jobs.iter().for_each(|(index, job)| stages.entry(job.span.stage).or_default().push((*index, job)));
        let with_need = |stage: Stage<'a>| {
            let need = stage.iter().map(|(_, job)| longest_time(job)).max().unwrap_or(0);
            (stage, need)
        };
        Self { left: stages.into_values().map(with_need).collect(), limit: nanos(limit) }
    }

    /// The next stage and the time that it may take, so that none gets less than it needs while another gets
    /// more than it.
    pub fn next(&mut self, now: u64) -> Option<(Stage<'a>, u64)> {
        let (mut time, mut sharers) = (self.limit.saturating_sub(now), self.left.len() as u64);
        let (stage, _) = self.left.pop_front()?;
        let mut later: Vec<u64> = self.left.iter().map(|(_, need)| *need).collect();
        later.sort_unstable();
        for need in later {
            if need <= time / sharers {
                (time, sharers) = (time - need, sharers - 1);
            }
        }
        Some((stage, time / sharers))
    }
}

fn longest_time(job: &Job) -> u64 {
    match job.span.runtime {
        Some(runtime) if job.span.waits_for.is_none() => nanos(job.span.delay.1 + job.span.ramp + runtime),
        _ => u64::MAX,
    }
}
