//! Whether to poll for a moment before going to sleep.

use std::time::Duration;

/// Queues in shared memory. While they are polled, their clients send no notifications.
pub(crate) trait Queues {
    fn are_polled(&self) -> bool;

    fn have_work(&self) -> bool;

    /// Asks for notifications again. Returns false if work has come meanwhile, for which there may be none.
    fn stop_polling(&mut self) -> bool;
}

/// One bit for each recent wait: it was short.
#[derive(Default)]
pub(super) struct History(u16);

/// How long a wait may take and still count as short.
pub(super) fn window(polled: bool, on_disk: usize) -> Duration {
    Duration::from_micros(if polled && on_disk <= 1 { 100 } else { 0 })
}

impl History {
    pub(super) fn record(&mut self, short: bool) {
        self.0 = self.0 << 1 | u16::from(short);
    }

    pub(super) fn favours_polling(&self) -> bool {
        self.0.count_zeros() <= 4
    }
}
