//! The commands in the disk.

use slab::Slab;

use crate::Ticket;
use crate::model::{Command, Marks, Price};
use crate::units::DeviceTime;

/// Why a tenant may dispatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Permit {
    Order,
    Express,
    Probe,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Flight {
    /// `None` once the group is removed.
    pub tenant: Option<usize>,
    pub permit: Permit,
    pub command: Command,
    pub marks: Marks,
    pub price: Price,
    /// The device time that was in the disk before it.
    pub ahead: DeviceTime,
}

#[derive(Debug, Default)]
pub(crate) struct Flights {
    /// The ticket tells a stale one from a slot's present one.
    slots: Slab<(Ticket, Flight)>,
    issued: u64,
}

impl Flights {
    #[inline(always)]
    pub fn insert(&mut self, flight: Flight) -> Ticket {
        self.issued += 1;
        let slot = self.slots.vacant_entry();
        let ticket = Ticket(self.issued << 32 | slot.key() as u64);
        slot.insert((ticket, flight)).0
    }

    #[inline(always)]
    pub fn remove(&mut self, ticket: Ticket) -> Option<Flight> {
        let key = ticket.0 as u32 as usize;
        (self.slots.get(key)?.0 == ticket).then(|| self.slots.remove(key).1)
    }

    pub fn disown(&mut self, tenant: usize) {
        for (_, (_, flight)) in &mut self.slots {
            flight.tenant.take_if(|own| *own == tenant);
        }
    }
}
