//! One of a connection's queues, running or not, with its notifications.

use super::eventfd::EventFd;
use super::ring::{Ring, Shape};
use super::watch::Watched;

#[derive(Default)]
pub(super) struct Queue {
    pub shape: Shape,
    pub base: u16,
    pub kick: Option<Watched<EventFd>>,
    pub call: Option<EventFd>,
    pub error: Option<EventFd>,
    pub ring: Option<Ring>,
    /// Only once the VM says so: older versions of QEMU never enable a block device's queues.
    pub disabled: bool,
    /// It is stopping or the guest has broken it, so it takes nothing until it starts anew.
    pub halted: bool,
    /// While it is polled: for how many turns it has been empty.
    pub empty_turns: Option<u32>,
}

impl Queue {
    /// The ring, if requests may be taken from it.
    pub(super) fn open_ring(&mut self) -> Option<&mut Ring> {
        self.ring.as_mut().filter(|_| !self.disabled && !self.halted)
    }

    pub(super) fn has_requests(&self) -> bool {
        !self.disabled && !self.halted && self.ring.as_ref().is_some_and(Ring::has_requests)
    }

    pub(super) fn publish(&mut self) {
        if self.ring.as_mut().is_some_and(Ring::publish) {
            signal(&self.call);
        }
    }

    /// Goes back to waiting for kicks, unless a request has come meanwhile.
    pub(super) fn stop_polling(&mut self) -> bool {
        if let Some(ring) = &self.ring {
            ring.ask_for_kicks();
        }
        let stops = !self.has_requests();
        self.empty_turns = (!stops).then_some(0);
        stops
    }

    /// Returns false while requests are still under way.
    pub(super) fn stop(&mut self) -> bool {
        self.halted = true;
        if let Some(ring) = self.ring.take_if(|ring| ring.is_drained()) {
            ring.ask_for_kicks();
            (self.base, self.kick) = (ring.base(), None);
        }
        self.ring.is_none()
    }
}

pub(super) fn signal(file: &Option<EventFd>) {
    file.iter().for_each(EventFd::signal);
}
