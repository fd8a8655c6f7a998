//! Hangs up on VMs whose volume is not being served.
//!
//! QEMU waits for the first reply in its main loop, so a socket that nobody accepts from freezes the whole VM.
//! After a hang-up it carries on, and tries again.

use std::io::{self, PipeReader, PipeWriter};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use crate::Volume;

/// For when the system cannot give us another socket.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// Once it is dropped, it takes no further client.
#[derive(Default)]
pub(crate) struct Doorman {
    on_duty: Arc<Mutex<bool>>,
    /// Closing it wakes the thread.
    _alarm: Option<PipeWriter>,
}

impl Doorman {
    /// Clients first get `patience` to be served after all.
    pub(crate) fn start<'a>(volumes: impl IntoIterator<Item = &'a Volume>, patience: Duration) -> Self {
        let listeners: Vec<_> =
            volumes.into_iter().filter_map(|volume| volume.exports.vhost_user.clone()).collect();
        if listeners.is_empty() {
            return Self::default();
        }
        let on_duty = Arc::new(Mutex::new(true));
        let start = |on_duty: Arc<_>| {
            listeners.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
            let (woken, alarm) = io::pipe()?;
            let work = move || turn_away(&listeners, patience, &woken, &on_duty);
            thread::Builder::new().name("iofair-doorman".into()).spawn(work).map(|_| alarm)
        };
        let alarm = start(Arc::clone(&on_duty))
            .inspect_err(|error| log::warn!("a VM that connects now may freeze until it is served: {error}"));
        Self { on_duty, _alarm: alarm.ok() }
    }
}

impl Drop for Doorman {
    fn drop(&mut self) {
        *self.on_duty.lock().unwrap_or_else(PoisonError::into_inner) = false;
    }
}

fn turn_away(listeners: &[Arc<UnixListener>], patience: Duration, woken: &PipeReader, on_duty: &Mutex<bool>) {
    let mut polled = vec![PollFd::new(woken, PollFlags::IN)];
    let _ = rustix::io::retry_on_intr(|| poll(&mut polled, patience.try_into().ok().as_ref()));
    polled.extend(listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN)));
    while polled[0].revents().is_empty() {
        let _ = poll(&mut polled, None);
        for (listener, _) in listeners.iter().zip(&polled[1..]).filter(|(_, at)| !at.revents().is_empty()) {
            // The socket is closed outside the lock, since that can block.
            let client = on_duty.lock().ok().filter(|on_duty| **on_duty).map(|_held| listener.accept());
            match client {
                None => return,
                Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => thread::sleep(ACCEPT_PAUSE),
                Some(_) => {}
            }
        }
    }
}
