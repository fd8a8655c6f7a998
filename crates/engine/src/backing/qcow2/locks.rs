//! Lets one change at a time have each cluster, from reading its old bytes until the tables are written.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::backing::waiting::Condition;
use crate::request::Failure;

#[derive(Default)]
pub(super) struct ClusterLocks {
    /// Their ends, by their starts.
    ranges: RefCell<BTreeMap<u64, u64>>,
    released: Condition,
}

impl ClusterLocks {
    pub(super) fn are_free(&self, range: &Range<u64>) -> bool {
        self.ranges.borrow().range(..range.end).next_back().is_none_or(|(_, &end)| end <= range.start)
    }

    pub(super) async fn wait_for(&self, range: &Range<u64>) {
        self.released.until(|| self.are_free(range)).await;
    }

    /// If another has any of the range, it only waits for that and returns false, as the plan is out of date then.
    pub(super) async fn with(
        &self,
        range: Range<u64>,
        change: impl Future<Output = Result<bool, Failure>>,
    ) -> Result<bool, Failure> {
        if !self.are_free(&range) {
            self.wait_for(&range).await;
            return Ok(false);
        }
        self.ranges.borrow_mut().insert(range.start, range.end);
        let outcome = change.await;
        self.ranges.borrow_mut().remove(&range.start);
        self.released.notify();
        outcome
    }
}
