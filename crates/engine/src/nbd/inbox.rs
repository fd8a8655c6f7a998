//! Bytes received from a client and not yet used.

use iofair_nbd::REQUEST_BYTES;

/// Room for a batch of small writes. Later connections get less, to bound the memory of thousands.
const ROOMY_BYTES: usize = 68 << 10;
const ROOMY_CONNECTIONS: usize = 256;
const TIGHT_BYTES: usize = 4096 + 16 * REQUEST_BYTES;

pub(super) struct Inbox {
    /// The kernel receives into the spare capacity, which takes no memory until then.
    bytes: Vec<u8>,
    used: usize,
}

impl Inbox {
    pub(super) fn new(earlier_connections: usize) -> Self {
        let capacity = if earlier_connections < ROOMY_CONNECTIONS { ROOMY_BYTES } else { TIGHT_BYTES };
        Self { bytes: Vec::with_capacity(capacity), used: 0 }
    }

    pub(super) fn unused(&self) -> &[u8] {
        &self.bytes[self.used..]
    }

    pub(super) fn take_up_to(&mut self, count: usize) -> &[u8] {
        let start = self.used;
        self.used += count.min(self.unused().len());
        &self.bytes[start..self.used]
    }

    pub(super) fn take_request(&mut self) -> Option<&[u8; REQUEST_BYTES]> {
        let request = self.bytes[self.used..].first_chunk()?;
        self.used += REQUEST_BYTES;
        Some(request)
    }

    /// Where to receive more.
    pub(super) fn room(&mut self) -> (*mut u8, usize) {
        self.bytes.drain(..std::mem::take(&mut self.used));
        let spare = self.bytes.spare_capacity_mut();
        (spare.as_mut_ptr().cast(), spare.len())
    }

    /// # Safety
    /// The kernel has filled that much of the last [`room`](Self::room), and given it back.
    pub(super) unsafe fn filled(&mut self, count: usize) {
        // SAFETY: the caller vouches for the bytes, which this vector owns.
        unsafe { self.bytes.set_len(self.bytes.len() + count) };
    }
}
