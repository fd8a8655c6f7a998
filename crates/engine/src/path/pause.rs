//! Whether the data path gives its disk commands. It stops before a hand-over.

use std::time::Duration;

use iofair_sched::Instant;

/// A pause waits this long for the tables of qcow2 images to be written. Cutting that short only leaks clusters.
const COMMIT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub(super) enum Pause {
    #[default]
    No,
    /// It begins once no commit is under way, or else at this time.
    Requested(Instant),
    Begun,
}

impl Pause {
    pub(super) fn request(&mut self, now: Instant) {
        if !self.has_begun() {
            *self = Self::Requested(now + COMMIT_PATIENCE);
        }
    }

    pub(super) fn begin_if_due(&mut self, now: Instant, is_committing: impl FnOnce() -> bool) {
        if self.deadline().is_some_and(|latest| now >= latest || !is_committing()) {
            *self = Self::Begun;
        }
    }

    pub(super) fn has_begun(self) -> bool {
        matches!(self, Self::Begun)
    }

    pub(super) fn deadline(self) -> Option<Instant> {
        match self {
            Self::Requested(latest) => Some(latest),
            Self::No | Self::Begun => None,
        }
    }
}
