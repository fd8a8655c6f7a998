//! One of a connection's queues, running or not, with its notifications.

use super::eventfd::EventFd;
use super::ring::{Ring, Shape};
use super::watch::Watched;

/// How far a queue has got with stopping.
///
/// The guest stands still meanwhile, and the requests that a cap holds could take minutes. So as many as possible
/// are left in the queue, for whoever starts it next.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stopping {
    #[default]
    No,
    /// Its unanswered tail has been cancelled, and the disk has yet to let go.
    CallingBack,
    /// It answers what could not be put back.
    Finishing,
}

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
    /// The guest has broken it, so it takes nothing until it starts anew.
    pub halted: bool,
    pub stopping: Stopping,
    /// While it is polled: for how many turns it has been empty.
    pub empty_turns: Option<u32>,
}

impl Queue {
    /// The ring, if requests may be taken from it.
    pub(super) fn open_ring(&mut self) -> Option<&mut Ring> {
        let is_open = self.is_open();
        self.ring.as_mut().filter(|_| is_open)
    }

    pub(super) fn has_requests(&self) -> bool {
        self.is_open() && self.ring.as_ref().is_some_and(Ring::has_requests)
    }

    fn is_open(&self) -> bool {
        let is_wanted = match self.stopping {
            Stopping::No => !self.disabled,
            Stopping::CallingBack => false,
            Stopping::Finishing => self.ring.as_ref().is_some_and(Ring::has_inherited),
        };
        is_wanted && !self.halted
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

    /// Returns false while requests are still under way. `cancel` gets a sorted list of heads.
    pub(super) fn stop(&mut self, cancel: impl FnOnce(&[u16])) -> bool {
        let Some(ring) = &mut self.ring else { return true };
        if self.stopping == Stopping::No {
            self.stopping = Stopping::CallingBack;
            let mut tail = ring.unanswered_tail();
            if !tail.is_empty() && !self.halted {
                tail.sort_unstable();
                cancel(&tail);
            }
        }
        if !ring.is_drained() {
            return false;
        }
        if std::mem::replace(&mut self.stopping, Stopping::Finishing) == Stopping::CallingBack {
            ring.put_back();
        }
        let has_requests = self.has_requests();
        if let Some(ring) = self.ring.take_if(|_| !has_requests) {
            ring.ask_for_kicks();
            (self.base, self.kick, self.stopping) = (ring.base(), None, Stopping::No);
        }
        !has_requests
    }
}

pub(super) fn signal(file: &Option<EventFd>) {
    file.iter().for_each(EventFd::signal);
}
