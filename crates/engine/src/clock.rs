use std::sync::LazyLock;
use std::time::Duration;

use iofair_sched::Instant;

/// The scheduler's time. All threads count it from the same moment.
pub(crate) fn now() -> Instant {
    static ORIGIN: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    Instant::from_nanos(ORIGIN.elapsed().as_nanos() as u64)
}

/// The same in every process.
pub fn since_boot() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}
