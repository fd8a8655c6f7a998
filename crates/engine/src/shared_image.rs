//! Passes a volume back and forth with another daemon that has its image open, as either has requests.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use iofair_disk::AccessLock;

use crate::Volume;
use crate::mailbox::Mailbox;
use crate::message::{HOLD_PATIENCE, Message};
use crate::path::{EngineTask, EngineTaskKind, Held};

const LOOK_INTERVAL: Duration = Duration::from_millis(5);
/// So that each side gets something done while both have requests.
const SHORTEST_TURN: Duration = Duration::from_millis(50);
const END_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct EndFlags {
    /// The other daemon has closed the image, so it ends as soon as it has the access lock.
    is_alone: AtomicBool,
    must_stop: AtomicBool,
}

/// A thread, since a lock on shared storage waits for its server. Dropping it leaves the access lock where it is.
pub(crate) struct AccessThread {
    flags: Arc<EndFlags>,
    thread: Option<JoinHandle<()>>,
}

impl AccessThread {
    /// A volume that was served alone until now has the access lock when this returns, and nothing left in a cache, which
    /// a kill would hide from the other daemon.
    pub(crate) fn start(volume: &Volume, mailbox: Mailbox<Message>) -> io::Result<Self> {
        let (flags, file) = (Arc::<EndFlags>::default(), Arc::clone(&volume.image.file));
        let has_lock = AccessLock(&file).take(false)?;
        if has_lock {
            let release = || mailbox.send(Message::Release(volume.name.clone()));
            release();
            let held =
                mailbox.ask(|done| Message::Hold { volume: volume.name.clone(), held: Held::Changes, done });
            if held.recv_timeout(HOLD_PATIENCE).is_err() {
                log::warn!(
                    "volume {:?}: its writes have not drained yet, which delays its move",
                    volume.name
                );
            }
            release();
        }
        let access_loop =
            AccessLoop { volume: volume.name.clone(), file, mailbox, flags: Arc::clone(&flags) };
        Ok(Self {
            flags,
            thread: Some(
                thread::Builder::new()
                    .name("iofair-share".into())
                    .spawn(move || access_loop.run(has_lock))?,
            ),
        })
    }

    /// The other daemon has closed the image. Returns false if a write of that may still be under way; then it ends
    /// later, by itself.
    pub(crate) fn end(&self) -> bool {
        self.flags.is_alone.store(true, Ordering::Release);
        let (deadline, has_ended) =
            (Instant::now() + END_PATIENCE, || self.thread.as_ref().is_none_or(JoinHandle::is_finished));
        while !has_ended() && Instant::now() < deadline {
            thread::sleep(LOOK_INTERVAL);
        }
        has_ended()
    }

    pub(crate) fn is_ending(&self) -> bool {
        self.flags.is_alone.load(Ordering::Acquire)
    }
}

impl Drop for AccessThread {
    fn drop(&mut self) {
        self.flags.must_stop.store(true, Ordering::Release);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct AccessLoop {
    volume: String,
    file: Arc<File>,
    mailbox: Mailbox<Message>,
    flags: Arc<EndFlags>,
}

impl AccessLoop {
    fn run(&self, mut has_lock: bool) {
        let mut has_complained = false;
        while !(self.must_stop() || has_lock && self.flags.is_alone.load(Ordering::Acquire)) {
            match if has_lock { self.offer() } else { self.acquire() } {
                Ok(has_now) => has_lock = has_now,
                Err(error) if !std::mem::replace(&mut has_complained, true) => {
                    log::error!("volume {:?} cannot be passed between the daemons: {error}", self.volume);
                }
                Err(_) => {}
            }
            thread::sleep(LOOK_INTERVAL);
        }
    }

    /// Takes the lock if it is free, or asks for it if requests wait. Returns whether we have it.
    fn acquire(&self) -> io::Result<bool> {
        let (lock, volume) = (AccessLock(&self.file), self.volume.clone());
        let is_needed =
            || self.mailbox.ask(|answer| Message::IsWaiting { volume, answer }).recv().unwrap_or(false);
        // Once the other daemon has asked for the lock, we leave it alone until that has had it.
        if lock.is_wanted()? || !lock.take(is_needed())? {
            return Ok(false);
        }
        self.mailbox.send(Message::Release(self.volume.clone()));
        thread::sleep(SHORTEST_TURN);
        Ok(true)
    }

    /// Gives the lock up, after a drain and a flush, if the other daemon wants it. Returns whether we still have it.
    fn offer(&self) -> io::Result<bool> {
        let (lock, volume) = (AccessLock(&self.file), self.volume.clone());
        if !lock.is_wanted()? {
            return Ok(true);
        }
        let closed = self.mailbox.ask(|done| Message::Hold { volume, held: Held::Everything, done });
        let mut is_closed = false;
        while !is_closed && !self.must_stop() && lock.is_wanted().unwrap_or(false) {
            is_closed = closed.recv_timeout(LOOK_INTERVAL).is_ok();
        }
        let given = is_closed.then(|| self.flush().and_then(|()| lock.give_up()));
        if !matches!(given, Some(Ok(()))) {
            self.mailbox.send(Message::Release(self.volume.clone()));
        }
        given.transpose().map(|given| given.is_none())
    }

    /// Goes the same way as the clients' flushes, so that they hear of a lost write too.
    fn flush(&self) -> io::Result<()> {
        EngineTask::carry_out(EngineTaskKind::Flush, HOLD_PATIENCE, |task| {
            self.mailbox.send(Message::Run(self.volume.clone(), task))
        })
    }

    fn must_stop(&self) -> bool {
        self.flags.must_stop.load(Ordering::Acquire)
    }
}
