//! A stretch of a file or device, served as it is.

use std::fs::File;
use std::sync::Arc;

use iofair_disk::{Image, Medium};
use iofair_sched::Op;
use rustix::io::Errno;

use super::{Backing, Clearing};

pub(super) struct Raw {
    image: Image,
    /// Ways of clearing a range that the image has turned down.
    unsupported: Vec<Clearing>,
}

impl Raw {
    pub(super) fn new(image: &Image) -> Self {
        Self { image: image.clone(), unsupported: Vec::new() }
    }
}

impl Backing for Raw {
    fn update(&mut self, image: &Image) {
        self.image = Image { disk_position: self.image.disk_position, ..image.clone() };
    }

    fn size(&self) -> u64 {
        self.image.size
    }

    fn is_read_only(&self) -> bool {
        self.image.read_only
    }

    fn file(&self) -> &Arc<File> {
        &self.image.file
    }

    fn locate(&self, offset: u64) -> u64 {
        self.image.offset + offset
    }

    fn position(&self) -> u64 {
        self.image.disk_position + self.image.offset
    }

    fn alignment(&self) -> u64 {
        self.image.direct_alignment.map_or(1, u64::from)
    }

    fn is_cached(&self) -> bool {
        self.image.direct_alignment.is_none()
    }

    fn needs_stable_memory(&self) -> bool {
        self.image.has_checksums && !self.is_cached()
    }

    fn clearing_unit(&self) -> u64 {
        match self.image.medium {
            Medium::File => 1,
            Medium::Device { .. } => self.image.direct_alignment.map_or(4096, u64::from),
        }
    }

    fn clearing(&self, op: Op, keep_allocated: bool) -> Option<Clearing> {
        let ways: &[Clearing] = match (self.image.medium, op, keep_allocated) {
            (Medium::File, Op::Trim, _) => &[Clearing::PunchHole],
            (Medium::Device { .. }, Op::Trim, _) => &[Clearing::Discard],
            // The kernel would write the zeroes itself, at nobody's expense.
            (Medium::Device { offloads_zeroing: false }, ..) => &[],
            (_, _, true) => &[Clearing::ZeroRange],
            (_, _, false) => &[Clearing::PunchHole, Clearing::ZeroRange],
        };
        ways.iter().copied().find(|way| !self.unsupported.contains(way))
    }

    fn rules_out(&mut self, way: Clearing, errno: Errno) -> bool {
        let unsupported = matches!(errno, Errno::OPNOTSUPP | Errno::NOSYS | Errno::NOTTY | Errno::INVAL);
        if unsupported && !self.unsupported.contains(&way) {
            self.unsupported.push(way);
        }
        unsupported
    }
}
