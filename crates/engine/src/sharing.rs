//! Passes a volume back and forth with another daemon that has its image open, as either has requests.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use iofair_disk::Baton;

use crate::Volume;
use crate::disk_thread::Message;
use crate::engine::HOLD_PATIENCE;
use crate::mailbox::Mailbox;
use crate::path::{Chore, Errand, Held};

const LOOK_INTERVAL: Duration = Duration::from_millis(5);
/// So that each side gets something done while both have requests.
const SHORTEST_TURN: Duration = Duration::from_millis(50);
const END_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Wishes {
    /// The other daemon has closed the image, so it ends as soon as it has the baton.
    is_alone: AtomicBool,
    must_stop: AtomicBool,
}

/// A thread, since a lock on shared storage waits for its server. Dropping it leaves the baton where it is.
pub(crate) struct Sharing {
    wishes: Arc<Wishes>,
    thread: Option<JoinHandle<()>>,
}

impl Sharing {
    /// A volume that was served alone until now has the baton when this returns, and nothing left in a cache, which
    /// a kill would hide from the other daemon.
    pub(crate) fn start(volume: &Volume, mailbox: Mailbox<Message>) -> io::Result<Self> {
        let (wishes, file) = (Arc::<Wishes>::default(), Arc::clone(&volume.image.file));
        let has_baton = Baton(&file).take(false)?;
        if has_baton {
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
        let side = Side { volume: volume.name.clone(), file, mailbox, wishes: Arc::clone(&wishes) };
        Ok(Self {
            wishes,
            thread: Some(
                thread::Builder::new().name("iofair-share".into()).spawn(move || side.run(has_baton))?,
            ),
        })
    }

    /// The other daemon has closed the image. Returns false if a write of that may still be under way; then it ends
    /// later, by itself.
    pub(crate) fn end(&self) -> bool {
        self.wishes.is_alone.store(true, Ordering::Release);
        let (deadline, has_ended) =
            (Instant::now() + END_PATIENCE, || self.thread.as_ref().is_none_or(JoinHandle::is_finished));
        while !has_ended() && Instant::now() < deadline {
            thread::sleep(LOOK_INTERVAL);
        }
        has_ended()
    }

    pub(crate) fn is_ending(&self) -> bool {
        self.wishes.is_alone.load(Ordering::Acquire)
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        self.wishes.must_stop.store(true, Ordering::Release);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Side {
    volume: String,
    file: Arc<File>,
    mailbox: Mailbox<Message>,
    wishes: Arc<Wishes>,
}

impl Side {
    fn run(&self, mut has_baton: bool) {
        let mut has_complained = false;
        while !(self.must_stop() || has_baton && self.wishes.is_alone.load(Ordering::Acquire)) {
            match if has_baton { self.offer() } else { self.claim() } {
                Ok(has_now) => has_baton = has_now,
                Err(error) if !std::mem::replace(&mut has_complained, true) => {
                    log::error!("volume {:?} cannot be passed between the daemons: {error}", self.volume);
                }
                Err(_) => {}
            }
            thread::sleep(LOOK_INTERVAL);
        }
    }

    /// Each returns whether we have the baton afterwards.
    fn claim(&self) -> io::Result<bool> {
        let (baton, volume) = (Baton(&self.file), self.volume.clone());
        let is_needed =
            || self.mailbox.ask(|answer| Message::IsWaiting { volume, answer }).recv().unwrap_or(false);
        // After we have let go, it is the other's until that has had it.
        if baton.is_wanted()? || !baton.take(is_needed())? {
            return Ok(false);
        }
        self.mailbox.send(Message::Release(self.volume.clone()));
        thread::sleep(SHORTEST_TURN);
        Ok(true)
    }

    fn offer(&self) -> io::Result<bool> {
        let (baton, volume) = (Baton(&self.file), self.volume.clone());
        if !baton.is_wanted()? {
            return Ok(true);
        }
        let closed = self.mailbox.ask(|done| Message::Hold { volume, held: Held::Everything, done });
        let mut is_closed = false;
        while !is_closed && !self.must_stop() && baton.is_wanted().unwrap_or(false) {
            is_closed = closed.recv_timeout(LOOK_INTERVAL).is_ok();
        }
        let given = is_closed.then(|| self.flush().and_then(|()| baton.give_up()));
        if !matches!(given, Some(Ok(()))) {
            self.mailbox.send(Message::Release(self.volume.clone()));
        }
        given.transpose().map(|given| given.is_none())
    }

    /// By the way of the clients' flushes, so that they hear of a lost write too.
    fn flush(&self) -> io::Result<()> {
        Errand::carry_out(Chore::Flush, HOLD_PATIENCE, |errand| {
            self.mailbox.send(Message::Run(self.volume.clone(), errand))
        })
    }

    fn must_stop(&self) -> bool {
        self.wishes.must_stop.load(Ordering::Acquire)
    }
}
