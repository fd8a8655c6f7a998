//! Those to whom promises are made, and their speeds with the disk to themselves.

use crate::record::{Record, Tally, mean};

/// The repeats of a run of some jobs with the disk to themselves. It may be that of others just like them.
#[derive(Clone, Copy)]
pub struct Alone<'a> {
    pub records: &'a [Record],
    pub jobs: &'a [usize],
}

impl Alone<'_> {
    pub fn rate(&self, count: impl Fn(&Tally) -> u64 + Copy) -> f64 {
        mean(self.records, |record| record.rate(self.jobs, count))
    }

    /// The speed of `job` in a run, as a part of this one.
    pub fn progress(&self, records: &[Record], job: usize) -> Option<f64> {
        [Tally::all_bytes, Tally::all_requests].into_iter().find_map(|count| {
            let alone = self.rate(count);
            (alone > 0.0).then(|| mean(records, |record| record.rate(&[job], count)) / alone)
        })
    }
}

/// The jobs of one group in one stage.
pub struct Tenant<'a> {
    pub group: usize,
    pub jobs: &'a [usize],
    pub alone: Alone<'a>,
}
