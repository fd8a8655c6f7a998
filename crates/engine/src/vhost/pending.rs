//! The requests that guests have under way on one disk.

use std::rc::Rc;

use slab::Slab;

use super::chain::DescriptorChain;
use super::memory::GuestMemory;
use crate::memory::{Lease, Span};

pub(super) struct PendingRequest {
    pub connection: usize,
    pub queue: u8,
    pub head: u16,
    pub status: Span,
    pub read_bytes: u32,
    /// The table that it was checked against. What it keeps mapped counts against the volume's quota.
    pub memory: Rc<GuestMemory>,
}

#[derive(Default)]
pub(super) struct PendingRequests {
    pub all: Slab<PendingRequest>,
    /// The one being read.
    pub chain: DescriptorChain,
    /// Empty, and kept so that a request needs no allocation.
    lists: Vec<Vec<Span>>,
}

impl PendingRequests {
    /// The memory of the chain that has just been read.
    pub(super) fn lend(&mut self) -> Lease {
        self.chain.lend(self.lists.pop().unwrap_or_default())
    }

    pub(super) fn take_back(&mut self, memory: Lease) {
        self.lists.push(memory.into_list());
    }
}
