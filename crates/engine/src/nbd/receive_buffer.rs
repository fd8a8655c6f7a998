//! Bytes received from a client and not yet used.

use std::io;
use std::ops::Range;

use iofair_nbd::REQUEST_BYTES;

use crate::memory::{Region, Span};

/// Room for a batch of small writes. Later connections get less, to bound the memory of thousands.
const ROOMY_BYTES: usize = 68 << 10;
const TIGHT_BYTES: usize = 4096 + 16 * REQUEST_BYTES;

pub(super) struct ReceiveBuffer {
    bytes: Span,
    capacity: usize,
    unused: Range<usize>,
}

impl ReceiveBuffer {
    /// What has been `received` by another process may be more than its capacity.
    pub(super) fn new(is_roomy: bool, received: &[u8]) -> io::Result<Self> {
        let capacity = if is_roomy { ROOMY_BYTES } else { TIGHT_BYTES };
        let bytes = Region::anonymous(capacity.max(received.len()))?;
        bytes.write(0, received);
        Ok(Self { bytes, capacity, unused: 0..received.len() })
    }

    pub(super) fn is_roomy(&self) -> bool {
        self.capacity == ROOMY_BYTES
    }

    pub(super) fn len(&self) -> usize {
        self.unused.len()
    }

    pub(super) fn unused(&self) -> Span {
        self.bytes.part(self.unused.start, self.len())
    }

    pub(super) fn take_up_to(&mut self, count: usize) -> Span {
        let taken = self.bytes.part(self.unused.start, count.min(self.len()));
        self.unused.start += taken.len();
        taken
    }

    pub(super) fn take_request(&mut self) -> Option<[u8; REQUEST_BYTES]> {
        let request = (self.len() >= REQUEST_BYTES).then(|| self.bytes.load(self.unused.start))?;
        self.unused.start += REQUEST_BYTES;
        Some(request)
    }

    /// Where to receive more, once less than a request is left.
    pub(super) fn room(&mut self) -> Span {
        self.unused().copy_to(&self.bytes, 0);
        self.unused = 0..self.len();
        if self.bytes.len() > self.capacity {
            self.bytes.part(self.capacity, usize::MAX).release();
            self.bytes.narrow(0, self.capacity);
        }
        self.bytes.part(self.len(), usize::MAX)
    }

    /// The kernel has filled that much of the last [`room`](Self::room).
    pub(super) fn filled(&mut self, count: usize) {
        self.unused.end += count;
    }
}
