//! The daemon's other processes: how one is started, spoken to and ended, and how it begins.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::thread;
use std::time::Duration;

use iofair::os::signals::Signals;
use iofair_link::{Link, Passed};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use rustix::thread::CapabilitySet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::daemon::privileges;

/// This very program, even if its file has been replaced.
pub const OWN_PROGRAM: &str = "/proc/self/exe";
const START_PATIENCE: Duration = Duration::from_secs(20);
const F_SETSIG: i32 = 10;

/// The children that have yet to be reaped.
static CHILDREN: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());
/// Held for reading from taking a child's message until it has been dealt with.
static LISTENING: RwLock<()> = RwLock::new(());

/// A child of the supervisor's. It outlasts the supervisor's `exec`, and is killed when the last clone is dropped.
#[derive(Clone, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    pub link: Arc<Link>,
    lifeline: Arc<Passed>,
}

impl Process {
    /// Returns once it has called [`begin`].
    pub fn start(program: impl AsRef<Path>, arguments: &[&str]) -> io::Result<Self> {
        let (link, theirs) = Link::pair()?;
        let mut command = Command::new(program.as_ref());
        command.arg0("iofair").args(arguments).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        let pid = { command }.spawn()?.id() as i32;
        children().insert(pid);
        let greeting = link.set_patience(Some(START_PATIENCE)).and_then(|()| link.receive());
        let lifeline = greeting.and_then(|lifeline| link.set_patience(None).map(|()| lifeline));
        lifeline.map(|it| Self { pid, link: Arc::new(link), lifeline: Arc::new(it) }).map_err(|error| {
            Pid::from_raw(pid).into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
            reap_later(pid);
            match error.kind() {
                ErrorKind::WouldBlock => {
                    io::Error::other(format!("it has not answered in {START_PATIENCE:?}"))
                }
                ErrorKind::UnexpectedEof => io::Error::other("it has ended at once; see the daemon's log"),
                _ => error,
            }
        })
    }

    /// Fails with `WouldBlock` if the answer is late.
    pub fn ask<A: DeserializeOwned>(&self, message: &impl Serialize, patience: Duration) -> io::Result<A> {
        self.link.set_patience(Some(patience))?;
        self.link.send(message)?;
        self.link.receive()
    }

    /// Passes on its messages from a new thread, and then `None` when it has ended. That thread then reaps it.
    pub fn listen<T: DeserializeOwned>(
        &self,
        mut hear: impl FnMut(Option<T>) + Send + 'static,
    ) -> io::Result<()> {
        let (pid, link) = (self.pid, Arc::clone(&self.link));
        children().insert(pid);
        let work = move || {
            loop {
                let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&*link, PollFlags::IN)], None));
                let _listening = LISTENING.read();
                match link.receive() {
                    Ok(message) => hear(Some(message)),
                    Err(error) if error.kind() == ErrorKind::InvalidData => {
                        log::error!("process {pid}: {error}")
                    }
                    Err(_) => break,
                }
            }
            hear(None);
            reap(pid);
        };
        thread::Builder::new().name("iofair-listen".into()).spawn(work).map(drop)
    }
}

/// Until the result is dropped, the children's messages stay in their links, where the next program finds them.
pub fn stop_listening() -> impl Sized {
    LISTENING.write()
}

pub fn children() -> MutexGuard<'static, BTreeSet<i32>> {
    CHILDREN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn reap(pid: i32) {
    let _ = rustix::io::retry_on_intr(|| waitpid(Pid::from_raw(pid), WaitOptions::empty()));
    children().remove(&pid);
}

/// A child may take as long to end as its disk takes to answer.
pub fn reap_later(pid: i32) {
    children().insert(pid);
    let _ = thread::Builder::new().spawn(move || reap(pid));
}

/// The child's side of [`Process::start`]. Unless it `dies_with_parent`, it must watch the link and end by itself.
pub fn begin(name: &CStr, kept: CapabilitySet, dies_with_parent: bool) -> anyhow::Result<Arc<Link>> {
    rustix::thread::set_name(name)?;
    Signals::take_for_daemon()?;
    privileges::keep_only(kept)?;
    rustix::thread::set_no_new_privs(true)?;
    // It must keep no mount busy.
    std::env::set_current_dir("/")?;
    let (link, (ours, lifeline)) = (Link::to_parent()?, io::pipe()?);
    if dies_with_parent {
        // The kernel sends the signal when the other end is closed, even if every thread of ours is stuck.
        let raw = ours.as_raw_fd();
        // SAFETY: the calls take no memory.
        let status = unsafe {
            libc::fcntl(raw, libc::F_SETOWN, libc::getpid()) | libc::fcntl(raw, F_SETSIG, libc::SIGKILL)
        };
        anyhow::ensure!(status == 0, io::Error::last_os_error());
        fcntl_setfl(&ours, OFlags::ASYNC)?;
        std::mem::forget(ours);
    }
    link.send(&Passed(lifeline)).map_err(|_| anyhow::anyhow!("this command is started by `iofair serve`"))?;
    Ok(Arc::new(link))
}

enum Item<T> {
    Message(T),
    Mark(SyncSender<()>),
}

/// Sends from a thread of its own, so that nobody waits for the other process.
///
/// Its users bound it: they have one message for each client, and otherwise wait for answers.
pub struct Outbox<T>(Sender<Item<T>>);

impl<T: Serialize + Send + 'static> Outbox<T> {
    pub fn new(link: &Arc<Link>) -> io::Result<Self> {
        let ((sender, items), link) = (channel(), Arc::clone(link));
        let send = move |item| match item {
            Item::Message(message) => match link.send(&message) {
                Err(error) if !matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
                    log::error!("a message between the daemon's processes is lost: {error}")
                }
                _ => {}
            },
            Item::Mark(sent) => drop(sent.send(())),
        };
        thread::Builder::new().name("iofair-send".into()).spawn(move || items.into_iter().for_each(send))?;
        Ok(Self(sender))
    }

    pub fn send(&self, message: T) {
        let _ = self.0.send(Item::Message(message));
    }

    /// Whether all has been sent in time.
    pub fn flush(&self, patience: Duration) -> bool {
        let (mark, sent) = sync_channel(1);
        let _ = self.0.send(Item::Mark(mark));
        sent.recv_timeout(patience).is_ok()
    }
}

impl<T> Clone for Outbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
