use iofair_sched::Instant;

/// The monotonic clock, in the scheduler's terms.
pub(crate) struct Clock(std::time::Instant);

impl Clock {
    pub(crate) fn start() -> Self {
        Self(std::time::Instant::now())
    }

    pub(crate) fn now(&self) -> Instant {
        Instant::default() + self.0.elapsed()
    }
}
