//! The engine's two clocks.

use std::sync::LazyLock;
use std::time::Duration;

use iofair_sched::Instant;

/// The scheduler's time. All threads count it from the same moment.
pub(crate) fn now() -> Instant {
    static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    Instant::from_nanos(START.elapsed().as_nanos() as u64)
}

/// The time since the machine's start, on which all processes agree.
pub fn since_boot() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}
