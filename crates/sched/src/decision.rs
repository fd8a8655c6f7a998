//! Why the scheduler did what it did.

use alloc::collections::VecDeque;
use core::time::Duration;

use crate::{GroupId, Instant};

/// A reader that falls this far behind misses the oldest.
const MOST_DECISIONS: usize = 4096;

/// What a request waited for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The disk was full, and others came first.
    #[default]
    Order,
    /// The cap of this group.
    Cap(GroupId),
    /// This group, which would have missed its share or floor.
    Share(GroupId),
    /// This group's turn.
    Turn(GroupId),
    /// A measurement of this group's speed alone.
    Probe(GroupId),
    /// The pace that keeps another group's latency low.
    Pace,
}

/// Something that the scheduler decided.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Decision {
    /// A request went to the disk later than it came.
    Held {
        /// Whose it is.
        group: GroupId,
        /// For how long it waited.
        waited: Duration,
        /// What it waited for last.
        reason: Reason,
    },
    /// A group had the disk to itself, so that its speed alone could be measured.
    Probed {
        /// Who.
        group: GroupId,
        /// For how long, from the moment when the others were first held.
        took: Duration,
    },
    /// Groups now take turns in rounds of this length, or mix if it is zero.
    Round(Duration),
}

#[derive(Debug, Default)]
pub(crate) struct Log {
    /// `None` while nobody reads.
    decisions: Option<VecDeque<(Instant, Decision)>>,
}

impl Log {
    pub fn keep(&mut self, keep: bool) {
        self.decisions = keep.then(|| self.decisions.take().unwrap_or_default());
    }

    pub fn note(&mut self, decision: impl FnOnce() -> (Instant, Decision)) {
        if let Some(decisions) = &mut self.decisions {
            decisions.drain(..(decisions.len() + 1).saturating_sub(MOST_DECISIONS));
            decisions.push_back(decision());
        }
    }

    pub fn take(&mut self) -> Option<(Instant, Decision)> {
        self.decisions.as_mut()?.pop_front()
    }
}
