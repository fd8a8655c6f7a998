//! One epoll set for all the sockets and kicks of a disk.
//!
//! It is edge-triggered, so a kick needs no read, and a descriptor can leave without waiting for the kernel.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

/// Further events wait for the next turn.
const BATCH: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum EventSource {
    Control { connection: usize },
    Kick { connection: usize, queue: u8 },
}

#[derive(Clone)]
pub(super) struct Watcher(Arc<OwnedFd>);

impl Watcher {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(epoll::create(CreateFlags::CLOEXEC)?)))
    }

    /// Readable while there are events.
    pub(super) fn descriptor(&self) -> &Arc<OwnedFd> {
        &self.0
    }

    pub(super) fn watch<F: AsFd>(&self, file: F, source: EventSource) -> io::Result<Watched<F>> {
        let (kind, key, queue) = match source {
            EventSource::Control { connection } => (1, connection, 0),
            EventSource::Kick { connection, queue } => (2, connection, queue),
        };
        let data = EventData::new_u64((key as u64) << 16 | u64::from(queue) << 8 | kind);
        epoll::add(&*self.0, &file, data, EventFlags::IN | EventFlags::RDHUP | EventFlags::ET)?;
        Ok(Watched { file, watcher: self.clone() })
    }

    /// Reports each source that has an event, and whether its peer has hung up.
    pub(super) fn collect(&self, mut report: impl FnMut(EventSource, bool)) {
        let mut room = [MaybeUninit::uninit(); BATCH];
        let Ok((events, _)) = epoll::wait(&*self.0, &mut room, Some(&Timespec::default())) else { return };
        for &mut epoll::Event { flags, data, .. } in events {
            let (key, queue) = ((data.u64() >> 16) as usize, (data.u64() >> 8) as u8);
            let source = match data.u64() as u8 {
                1 => EventSource::Control { connection: key },
                _ => EventSource::Kick { connection: key, queue },
            };
            report(source, flags.intersects(EventFlags::HUP | EventFlags::RDHUP | EventFlags::ERR));
        }
    }
}

pub(super) struct Watched<F: AsFd> {
    pub file: F,
    watcher: Watcher,
}

impl<F: AsFd> Drop for Watched<F> {
    /// Closing is not enough while the VM has the same file open.
    fn drop(&mut self) {
        let _ = epoll::delete(&*self.watcher.0, &self.file);
    }
}
