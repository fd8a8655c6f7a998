//! A chain of descriptors, checked and turned into segments of our own memory.

use super::memory::GuestMemory;
use super::{Violation, require};
use crate::path::{Memory, Span};

pub(super) const DESCRIPTOR_BYTES: u64 = 16;
/// Far more than guests are told to use. A longer chain counts as a loop.
const MAX_DESCRIPTORS: usize = 1024 + 2;
/// A descriptor that crosses memory regions becomes several segments. A request with more fails.
const MAX_SEGMENTS: usize = 2 * MAX_DESCRIPTORS;

const NEXT: u16 = 1;
const WRITABLE: u16 = 2;
const INDIRECT: u16 = 4;

/// As it lies in the guest's memory, where an indirect table need not be aligned.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Descriptor {
    address: u64,
    len: u32,
    flags: u16,
    next: u16,
}

/// Reused, so that its list keeps its room.
#[derive(Default)]
pub(super) struct Chain {
    /// Those that we may read come first.
    segments: Vec<Span>,
    pub readable_bytes: u64,
    pub writable_bytes: u64,
    /// Part of it lies outside the guest's memory, so the segments are of no use.
    pub strays: bool,
    pub descriptors: usize,
}

impl Chain {
    /// Follows the chain from `head`, and returns its last writable byte, which takes the status. Without
    /// that byte a request cannot even be failed.
    ///
    /// # Safety
    /// `table` has `size` descriptors, and stays mapped for the call.
    pub(super) unsafe fn follow(
        &mut self,
        (table, size): (*const u8, u16),
        head: u16,
        memory: &GuestMemory,
    ) -> Result<*mut u8, Violation> {
        self.segments.clear();
        (self.readable_bytes, self.writable_bytes, self.strays) = (0, 0, false);
        let (mut index, mut size, mut indirect_table, mut status) =
            (u64::from(head), u64::from(size), None, None);
        for descriptors in 1..=MAX_DESCRIPTORS + 1 {
            self.descriptors = descriptors;
            require(index < size, "a descriptor's index is outside its table")?;
            let skip = index * DESCRIPTOR_BYTES;
            let start = match indirect_table {
                None => table.wrapping_add(skip as usize),
                Some(table) => indirect_entry(table, skip, memory)?,
            };
            // SAFETY: the caller lends the queue's table, and `memory` keeps an indirect one mapped.
            let raw = unsafe { start.cast::<Descriptor>().read_volatile() };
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
                return Ok(status
                    .ok_or(Violation::Rule("a request has no status byte in the guest's memory"))?
                    .start);
            }
            index = u16::from_le(raw.next).into();
        }
        Err(Violation::Rule("a chain of descriptors loops or is too long"))
    }

    /// Good until the chain changes.
    pub(super) fn memory(&self) -> Memory {
        Memory::Shared(&self.segments[..])
    }

    /// Keeps only `len` bytes from byte `skip` on.
    pub(super) fn narrow(&mut self, skip: u64, len: u64) {
        let (mut skip, mut len) = (skip as usize, len as usize);
        self.segments.retain_mut(|segment| {
            let skipped = skip.min(segment.len);
            *segment = segment.part(skipped, len);
            (skip, len) = (skip - skipped, len - segment.len);
            segment.len > 0
        });
    }

    fn append(&mut self, mut address: u64, mut len: u64, memory: &GuestMemory) {
        while len > 0 && !self.strays {
            match memory.at_guest(address).filter(|_| self.segments.len() < MAX_SEGMENTS) {
                Some(room) => {
                    let taken = len.min(room.len as u64);
                    self.segments.push(room.part(0, taken as usize));
                    (address, len) = (address + taken, len - taken);
                }
                None => self.strays = true,
            }
        }
    }
}

fn indirect_entry(table: u64, skip: u64, memory: &GuestMemory) -> Result<*const u8, Violation> {
    match table.checked_add(skip).and_then(|address| memory.at_guest(address)) {
        Some(room) if room.len as u64 >= DESCRIPTOR_BYTES => Ok(room.start),
        _ => Err(Violation::Rule("an indirect table lies outside the guest's memory")),
    }
}

#[cfg(test)]
mod tests;
