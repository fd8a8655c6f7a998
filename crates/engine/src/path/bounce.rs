//! Buffers for commands whose own memory is not aligned as `O_DIRECT` needs, or could change under a checksum.

use std::io;

use iofair_sched::Dispatch;

use crate::memory::{Buffer, PAGE, Pool};

/// Only commands on the disk hold any. When it is used up, nothing is dispatched until one of them ends.
const POOL_PAGES: usize = (32 << 20) / PAGE;
const LARGEST_PAGES: usize = Dispatch::MAX_BYTES as usize / PAGE + 1;

pub(super) struct Bounces {
    pub pool: Pool,
    /// Set aside, because a command's need is known only once it must be met.
    last_resort: Option<Buffer>,
}

impl Bounces {
    pub(super) fn new() -> io::Result<Self> {
        let mut pool = Pool::new(POOL_PAGES)?;
        Ok(Self { last_resort: pool.take(LARGEST_PAGES, usize::MAX), pool })
    }

    pub(super) fn is_used_up(&self) -> bool {
        self.last_resort.is_none()
    }

    pub(super) fn take(&mut self, bytes: usize) -> Buffer {
        let buffer = self.pool.take(bytes.div_ceil(PAGE), usize::MAX).or_else(|| self.last_resort.take());
        buffer.expect("nothing is dispatched while the buffers are used up")
    }

    pub(super) fn give_back(&mut self, buffer: Buffer) {
        self.pool.give_back(buffer);
        if self.is_used_up() {
            self.last_resort = self.pool.take(LARGEST_PAGES, usize::MAX);
        }
    }
}
