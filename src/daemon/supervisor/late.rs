//! The processes that still wait for a mount. When one has its answer, what failed for want of it is tried again.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use iofair_engine::Bell;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::daemon::process::Process;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// The paths of the volumes, and of the groups' `disk` keys.
    Images,
    /// Only the latter.
    Disks,
    /// The vhost-user sockets.
    Sockets,
}

pub struct LateAnswers {
    waiting: BTreeMap<Subject, Process>,
    pub bell: Bell,
}

impl LateAnswers {
    pub fn new() -> io::Result<Self> {
        Ok(Self { waiting: BTreeMap::new(), bell: Bell::new()? })
    }

    /// The process is to send `()` when every mount has answered.
    pub fn expect(&mut self, subject: Subject, process: Process) -> io::Result<()> {
        let (link, bell) = (Arc::clone(&process.link), self.bell.clone());
        link.set_patience(None)?;
        let listen = move || link.receive().map(|()| bell.ring());
        std::thread::Builder::new().name("iofair-listen".into()).spawn(listen)?;
        self.waiting.insert(subject, process);
        Ok(())
    }

    /// This ends its process, as soon as the mounts allow.
    pub fn forget(&mut self, subject: Subject) {
        self.waiting.remove(&subject);
    }

    pub fn is_expecting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether an answer has come in time.
    pub fn wait(&self, patience: Duration) -> bool {
        let _ =
            poll(&mut [PollFd::new(&self.bell, PollFlags::IN)], Timespec::try_from(patience).ok().as_ref());
        self.bell.silence()
    }
}
