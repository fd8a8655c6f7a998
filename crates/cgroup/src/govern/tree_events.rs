//! Learns from inotify when cgroups come and go, when processes are moved, and when limits are written.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::kernel::Folder;

/// Room for the longest name, which is far longer than on other filesystems.
const BUFFER_BYTES: usize = 8 << 10;
/// A flood of events must not keep the loop from its steps.
const EVENTS_AT_ONCE: usize = 256;

/// Cgroups are given by their inodes.
pub enum Event {
    /// A child of this name has been made, removed or renamed.
    Child(u64, OsString),
    Entered(u64),
    LimitsWritten(u64),
    ControllersWritten,
    Overflow,
}

/// The default one watches nothing.
#[derive(Default)]
pub struct TreeEvents {
    inotify: Option<OwnedFd>,
    cgroups: BTreeMap<i32, u64>,
    watches: BTreeMap<u64, i32>,
    unwatched: BTreeSet<u64>,
}

impl TreeEvents {
    pub fn new() -> TreeEvents {
        TreeEvents {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            ..TreeEvents::default()
        }
    }

    /// Readable while there are events.
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// Whether some cgroup is not watched. A user may have only so many watches.
    pub fn is_blind(&self) -> bool {
        !self.unwatched.is_empty()
    }

    pub fn watch(&mut self, cgroup: &Folder) {
        if self.watches.contains_key(&cgroup.inode) {
            return;
        }
        let events = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MODIFY;
        match self.inotify.as_ref().and_then(|it| inotify::add_watch(it, cgroup.handle(), events).ok()) {
            Some(watch) => {
                self.cgroups.insert(watch, cgroup.inode);
                self.watches.insert(cgroup.inode, watch);
                self.unwatched.remove(&cgroup.inode);
            }
            None => drop(self.unwatched.insert(cgroup.inode)),
        }
    }

    /// The kernel keeps the watch of a removed cgroup.
    pub fn forget(&mut self, inode: u64) {
        self.unwatched.remove(&inode);
        if let Some((watch, inotify)) = self.watches.remove(&inode).zip(self.inotify.as_ref()) {
            self.cgroups.remove(&watch);
            let _ = inotify::remove_watch(inotify, watch);
        }
    }

    pub fn read(&mut self) -> Vec<Event> {
        let Some(inotify) = &self.inotify else { return Vec::new() };
        let mut buffer = [MaybeUninit::uninit(); BUFFER_BYTES];
        let (mut reader, mut events) = (inotify::Reader::new(inotify, &mut buffer), Vec::new());
        for count in 0.. {
            if count >= EVENTS_AT_ONCE && reader.is_buffer_empty() {
                break;
            }
            let Ok(event) = reader.next() else { break };
            events.extend(event.events().contains(ReadFlags::QUEUE_OVERFLOW).then_some(Event::Overflow));
            let Some((&inode, name)) = self.cgroups.get(&event.wd()).zip(event.file_name()) else { continue };
            events.push(match name.to_bytes() {
                name if event.events().contains(ReadFlags::ISDIR) => {
                    Event::Child(inode, OsStr::from_bytes(name).into())
                }
                b"cgroup.procs" | b"tasks" => Event::Entered(inode),
                b"cgroup.subtree_control" => Event::ControllersWritten,
                name if name == b"io.max" || name.starts_with(b"blkio.throttle.") => {
                    Event::LimitsWritten(inode)
                }
                _ => continue,
            });
        }
        events
    }
}
