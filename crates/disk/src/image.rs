use std::fs::File;
use std::sync::Arc;

/// What holds an image, which decides how it is trimmed and zeroed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    File,
    Device {
        /// The device zeroes a range itself; otherwise the kernel would quietly write it.
        offloads_zeroing: bool,
    },
}

/// An open, locked stretch of a file or block device.
#[derive(Clone, Debug)]
pub struct Image {
    /// Its locks last until the last clone is dropped. Opening the same stretch again in the same way
    /// gives the same `Arc`, which is how a reload knows that a volume is unchanged.
    pub file: Arc<File>,
    pub medium: Medium,
    /// Where the stretch starts in `file`.
    pub offset: u64,
    pub size: u64,
    pub read_only: bool,
    /// With `O_DIRECT`: the alignment that it needs, at most 4096, of which `offset` and `size` are
    /// multiples. `None` if `file` goes through the page cache.
    pub direct_alignment: Option<u32>,
    /// The name of the disk underneath. Images with the same name share a scheduler.
    pub disk: String,
    /// Roughly where byte 0 of `file` lies on that disk: a multiple of 4096 below 2^62, far enough from
    /// other files' that their bytes get different positions.
    pub disk_position: u64,
}
