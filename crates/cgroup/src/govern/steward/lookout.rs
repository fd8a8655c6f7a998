//! Learns from inotify when cgroups come and go, and when somebody writes their limits.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

#[derive(Default)]
pub struct News {
    pub tree_changed: bool,
    /// Events were lost, or some folder is not watched.
    pub is_blind: bool,
    pub rewritten: BTreeSet<PathBuf>,
}

pub struct Lookout {
    inotify: Option<OwnedFd>,
    folders: BTreeMap<i32, PathBuf>,
    is_blind: bool,
}

impl Lookout {
    pub fn new() -> Lookout {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Lookout { inotify, folders: BTreeMap::new(), is_blind: false }
    }

    /// Call it before every folder is watched anew. Returns the old watches.
    pub fn begin_survey(&mut self) -> BTreeMap<i32, PathBuf> {
        self.is_blind = self.inotify.is_none();
        std::mem::take(&mut self.folders)
    }

    pub fn watch(&mut self, folder: &Path) {
        let Some(inotify) = &self.inotify else { return };
        let events = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MODIFY;
        match inotify::add_watch(inotify, folder, events) {
            Ok(watch) => drop(self.folders.insert(watch, folder.into())),
            Err(error) => self.is_blind |= error != rustix::io::Errno::NOENT,
        }
    }

    /// The kernel keeps the watch of a removed cgroup, and a user may have only so many.
    pub fn end_survey(&mut self, earlier: BTreeMap<i32, PathBuf>) {
        let Some(inotify) = &self.inotify else { return };
        for watch in earlier.into_keys().filter(|watch| !self.folders.contains_key(watch)) {
            let _ = inotify::remove_watch(inotify, watch);
        }
    }

    pub fn news(&mut self) -> News {
        let mut news = News { is_blind: self.is_blind, ..News::default() };
        let Some(inotify) = &self.inotify else { return news };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            let name = event.file_name().map(|name| name.to_bytes()).unwrap_or_default();
            news.is_blind |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            news.tree_changed |=
                event.events().contains(ReadFlags::ISDIR) || name == b"cgroup.subtree_control";
            if name == b"io.max" || name.starts_with(b"blkio.throttle.") {
                news.rewritten.extend(self.folders.get(&event.wd()).cloned());
            }
        }
        news
    }
}
