//! Whether anybody else is using a disk, told from its counters and one's own.

use crate::traffic::{Flow, Traffic, recency};

/// Own I/O is counted when it is asked for and the disk's when it is done, so own counts run ahead: by a
/// queue of reads, or by the dirty data that a writer may have.
const MAX_LEAD_BYTES: f64 = (64 << 20) as f64;
/// Company is assumed to stay this long for each page it moved, so that a stray request costs little.
const LINGER_SECONDS_PER_PAGE: f64 = 0.02;
const MAX_LINGER_SECONDS: f64 = 0.4;

#[derive(Default)]
pub struct Company {
    lead_bytes: [f64; 2],
    linger_seconds: f64,
}

impl Company {
    /// `settled` says that none of one's own I/O can still be on its way.
    pub fn update(&mut self, seconds: f64, disk: &Traffic, own: &Traffic, settled: bool) {
        self.linger_seconds = (self.linger_seconds - seconds).max(0.0);
        for (lead, flow) in self.lead_bytes.iter_mut().zip(Flow::BYTES) {
            *lead += own[flow] as f64 - disk[flow] as f64;
            self.linger_seconds += (-*lead).max(0.0) / 4096.0 * LINGER_SECONDS_PER_PAGE;
            *lead = lead.clamp(0.0, MAX_LEAD_BYTES);
            if settled {
                // What never arrives went to another disk, or was deleted in time.
                *lead *= 1.0 - recency(seconds, 0.5);
            }
        }
        self.linger_seconds = self.linger_seconds.min(MAX_LINGER_SECONDS);
    }

    pub fn is_present(&self) -> bool {
        self.linger_seconds > 0.0
    }
}
