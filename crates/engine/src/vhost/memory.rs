//! A guest's memory, and the translation of its addresses into ours.

use std::os::fd::AsFd;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::mapping::{Mapping, Quota};
use super::{Violation, require};
use crate::memory::Span;

/// As many as QEMU asks for before it lets memory devices use several each.
pub(super) const MAX_REGIONS: usize = 509;

/// Where a region lies for the guest and for the VM's process.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct GuestRange {
    pub guest: u64,
    pub len: u64,
    pub process: u64,
}

/// One version of the table. A request keeps the version that it was checked against, and so its mappings.
#[derive(Clone, Default)]
pub(super) struct GuestMemory {
    /// Sorted by guest address, and disjoint.
    pub regions: Vec<(GuestRange, Rc<Mapping>)>,
}

impl GuestMemory {
    pub(super) fn add(
        &mut self,
        place: GuestRange,
        file: impl AsFd,
        offset: u64,
        quota: &Rc<Quota>,
    ) -> Result<(), Violation> {
        require(self.regions.len() < MAX_REGIONS, "the VM has too many memory regions")?;
        let end =
            place.guest.checked_add(place.len).ok_or(Violation::Rule("a memory region wraps around"))?;
        let apart = |other: &GuestRange| other.guest >= end || other.guest + other.len <= place.guest;
        require(self.regions.iter().all(|(other, _)| apart(other)), "two memory regions overlap")?;
        let mapping = Rc::new(Mapping::new(file, offset, place.len, quota)?);
        self.regions
            .insert(self.regions.partition_point(|(other, _)| other.guest < place.guest), (place, mapping));
        Ok(())
    }

    pub(super) fn remove(&mut self, place: GuestRange) -> Result<(), Violation> {
        let index = self.regions.iter().position(|(other, _)| *other == place);
        self.regions.remove(index.ok_or(Violation::Rule("the memory region to remove does not exist"))?);
        Ok(())
    }

    /// From a guest's address to the end of its region.
    pub(super) fn at_guest(&self, address: u64) -> Option<Span> {
        let index = self.regions.partition_point(|(place, _)| place.guest <= address).checked_sub(1)?;
        let (place, mapping) = &self.regions[index];
        let skip = address - place.guest;
        (skip < place.len).then(|| mapping.span.part(skip as usize, usize::MAX))
    }

    /// The `len` bytes at an address in the VM's process, which is how it names the rings.
    pub(super) fn at_process(&self, address: u64, len: u64) -> Option<Span> {
        self.regions.iter().find_map(|(place, mapping)| {
            let skip = address.checked_sub(place.process)?;
            (len <= place.len.checked_sub(skip)?).then(|| mapping.span.part(skip as usize, len as usize))
        })
    }

    /// The reverse of [`at_guest`](Self::at_guest).
    pub(super) fn guest_address(&self, span: &Span) -> Option<u64> {
        self.regions.iter().find_map(|(place, mapping)| {
            let skip = span.address().checked_sub(mapping.span.address())? as u64;
            (skip < place.len).then(|| place.guest + skip)
        })
    }

    pub(super) fn is_lost(&self) -> bool {
        self.regions.iter().any(|(_, mapping)| mapping.span.is_lost())
    }
}
