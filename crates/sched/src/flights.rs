//! The commands in the disk.

use alloc::vec::Vec;

use crate::Ticket;
use crate::model::{Command, Marks, Price};
use crate::units::DeviceTime;

/// Why a tenant may dispatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Order,
    Express,
    Probe,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Flight {
    /// `None` once the group is removed.
    pub tenant: Option<usize>,
    pub lane: Lane,
    pub command: Command,
    pub marks: Marks,
    pub price: Price,
    /// The device time that was in the disk before it.
    pub ahead: DeviceTime,
}

#[derive(Debug, Default)]
pub(crate) struct Flights {
    /// The count of uses tells a stale ticket from a slot's present one.
    slots: Vec<(u32, Option<Flight>)>,
    free: Vec<u32>,
}

impl Flights {
    #[inline]
    pub fn insert(&mut self, flight: Flight) -> Ticket {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push((0, None));
            self.slots.len() as u32 - 1
        });
        let slot = &mut self.slots[index as usize];
        *slot = (slot.0.wrapping_add(1), Some(flight));
        Ticket(u64::from(slot.0) << 32 | u64::from(index))
    }

    #[inline]
    pub fn remove(&mut self, Ticket(ticket): Ticket) -> Option<Flight> {
        let slot =
            self.slots.get_mut(ticket as u32 as usize).filter(|slot| slot.0 == (ticket >> 32) as u32)?;
        slot.1.take().inspect(|_| self.free.push(ticket as u32))
    }

    pub fn disown(&mut self, tenant: usize) {
        for flight in self.slots.iter_mut().filter_map(|slot| slot.1.as_mut()) {
            flight.tenant.take_if(|own| *own == tenant);
        }
    }

    pub fn was_used(&self) -> bool {
        !self.slots.is_empty()
    }
}
