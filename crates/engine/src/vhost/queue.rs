//! One of a connection's queues, running or not, with its notifications.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::ring::{Ring, Shape};
use super::watch::Watched;

#[derive(Default)]
pub(super) struct Queue {
    pub shape: Shape,
    pub base: u16,
    pub kick: Option<Watched<OwnedFd>>,
    pub call: Option<OwnedFd>,
    pub error: Option<OwnedFd>,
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

/// The descriptor may be a blocking one, and its flags are the VM's too. If it is full, it is signalled.
pub(super) fn signal(file: &Option<OwnedFd>) {
    let Some(file) = file else { return };
    let mut polled = [PollFd::new(file, PollFlags::OUT)];
    let _ = rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default())));
    if polled[0].revents() == PollFlags::OUT {
        let _ = rustix::io::write(file, &1u64.to_ne_bytes());
    }
}
