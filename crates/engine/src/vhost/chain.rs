//! A chain of descriptors, checked and turned into segments of our own memory.

use zerocopy::{FromBytes, IntoBytes};

use super::memory::GuestMemory;
use super::{Violation, require};
use crate::memory::{Lease, Span};

pub(super) const DESCRIPTOR_BYTES: u64 = 16;
/// Far more than guests are told to use. A longer chain counts as a loop.
const MAX_DESCRIPTORS: usize = 1024 + 2;
/// A descriptor that crosses memory regions becomes several segments. A request with more fails.
const MAX_SEGMENTS: usize = 2 * MAX_DESCRIPTORS;

const NEXT: u16 = 1;
const WRITABLE: u16 = 2;
const INDIRECT: u16 = 4;

/// As it lies in the guest's memory, where an indirect table need not be aligned.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Descriptor {
    address: u64,
    len: u32,
    flags: u16,
    next: u16,
}

/// Reused, so that its list keeps its room.
#[derive(Default)]
pub(super) struct DescriptorChain {
    /// Those that we may read come first.
    segments: Vec<Span>,
    pub readable_bytes: u64,
    pub writable_bytes: u64,
    /// Part of it lies outside the guest's memory, so the segments are of no use.
    pub is_outside_memory: bool,
    pub descriptors: usize,
}

impl DescriptorChain {
    /// Follows the chain from `head`, and returns its last writable byte, which takes the status. Without
    /// that byte a request cannot even be failed.
    pub(super) fn follow(
        &mut self,
        table: &Span,
        head: u16,
        memory: &GuestMemory,
    ) -> Result<Span, Violation> {
        self.segments.clear();
        (self.readable_bytes, self.writable_bytes, self.is_outside_memory) = (0, 0, false);
        let (mut index, mut size, mut indirect_table, mut status) =
            (u64::from(head), table.len() as u64 / DESCRIPTOR_BYTES, None, None);
        for descriptors in 1..=MAX_DESCRIPTORS + 1 {
            self.descriptors = descriptors;
            require(index < size, "a descriptor's index is outside its table")?;
            let skip = index * DESCRIPTOR_BYTES;
            let raw: Descriptor = match indirect_table {
                None => table.load(skip as usize),
                Some(table) => indirect_entry(table, skip, memory)?,
            };
            let (address, len) = (u64::from_le(raw.address), u64::from(u32::from_le(raw.len)));
            let flags = u16::from_le(raw.flags);
            if flags & INDIRECT != 0 {
                require(
                    indirect_table.is_none() && flags & NEXT == 0,
                    "an indirect table is nested or chained",
                )?;
                require(len % DESCRIPTOR_BYTES == 0, "an indirect table is not whole descriptors")?;
                (indirect_table, index, size) = (Some(address), 0, len / DESCRIPTOR_BYTES);
                continue;
            }
            if flags & WRITABLE == 0 {
                require(self.writable_bytes == 0, "a readable descriptor follows a writable one")?;
                self.readable_bytes += len;
            } else if len > 0 {
                self.writable_bytes += len;
                status = address.checked_add(len - 1);
            }
            self.append(address, len, memory);
            if flags & NEXT == 0 {
                let status = status.and_then(|address| memory.at_guest(address));
                return status.ok_or(Violation::Rule("a request has no status byte in the guest's memory"));
            }
            index = u16::from_le(raw.next).into();
        }
        Err(Violation::Rule("a chain of descriptors loops or is too long"))
    }

    /// Gives its segments away, for an empty list.
    pub(super) fn lend(&mut self, empty: Vec<Span>) -> Lease {
        Lease::Scattered(std::mem::replace(&mut self.segments, empty))
    }

    /// Calls `copy` for each part of `len` bytes from byte `skip` on, with how many came before it.
    pub(super) fn for_parts(&self, mut skip: usize, len: usize, mut copy: impl FnMut(&Span, usize)) {
        let mut done = 0;
        for segment in &self.segments {
            if skip < segment.len() && done < len {
                let part = segment.part(skip, len - done);
                copy(&part, done);
                done += part.len();
            }
            skip = skip.saturating_sub(segment.len());
        }
    }

    /// Lets go of the guest's memory.
    pub(super) fn clear(&mut self) {
        self.segments.clear();
    }

    /// Keeps only `len` bytes from byte `skip` on.
    pub(super) fn narrow(&mut self, skip: u64, len: u64) {
        let (mut skip, mut len) = (skip as usize, len as usize);
        self.segments.retain_mut(|segment| {
            let skipped = skip.min(segment.len());
            segment.narrow(skipped, len);
            (skip, len) = (skip - skipped, len - segment.len());
            segment.len() > 0
        });
    }

    fn append(&mut self, mut address: u64, mut len: u64, memory: &GuestMemory) {
        while len > 0 && !self.is_outside_memory {
            match memory.at_guest(address).filter(|_| self.segments.len() < MAX_SEGMENTS) {
                Some(mut room) => {
                    let taken = len.min(room.len() as u64);
                    room.narrow(0, taken as usize);
                    self.segments.push(room);
                    (address, len) = (address + taken, len - taken);
                }
                None => self.is_outside_memory = true,
            }
        }
    }
}

fn indirect_entry(table: u64, skip: u64, memory: &GuestMemory) -> Result<Descriptor, Violation> {
    match table.checked_add(skip).and_then(|address| memory.at_guest(address)) {
        Some(room) if room.len() as u64 >= DESCRIPTOR_BYTES => Ok(room.load(0)),
        _ => Err(Violation::Rule("an indirect table lies outside the guest's memory")),
    }
}

#[cfg(test)]
mod tests;
