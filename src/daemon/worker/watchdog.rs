//! Tells the supervisor when the disk is in use, when it does not answer, and when an image is deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use iofair_disk::descriptor_path;
use iofair_engine::{Disks, Volume};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::messages::News;
use crate::daemon::process::Outbox;

/// A disk that has answered nothing for this long is hung, until it does.
const HUNG_AFTER: Duration = Duration::from_secs(1);
/// Somebody who asks after this much silence waits for the verdict.
const SUSPECT_AFTER: Duration = Duration::from_millis(150);
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const CLOSE_LOOK_INTERVAL: Duration = Duration::from_millis(10);

/// A file, and its volumes.
type Watched = (Weak<File>, Vec<String>);

pub struct Watchdog {
    disks: Arc<Disks>,
    outbox: Outbox<News>,
    is_hung: Mutex<bool>,
    /// Without it, a deletion is noticed at the next reload.
    events: Option<OwnedFd>,
    /// By the kernel's watch, or else by a number below zero.
    files: Mutex<BTreeMap<i32, Watched>>,
    deleted: Mutex<BTreeSet<String>>,
}

impl Watchdog {
    pub fn start(disks: Arc<Disks>, outbox: Outbox<News>) -> io::Result<Arc<Self>> {
        let (events, (is_hung, files, deleted)) =
            (inotify::init(CreateFlags::CLOEXEC).ok(), Default::default());
        let watchdog = Arc::new(Self { disks, outbox, is_hung, events, files, deleted });
        let [for_disk, for_files] = [(); 2].map(|()| Arc::clone(&watchdog));
        thread::Builder::new().name("iofair-watchdog".into()).spawn(move || for_disk.watch_disk())?;
        // Apart, since a look at a file can hang.
        thread::Builder::new().name("iofair-images".into()).spawn(move || for_files.watch_files())?;
        Ok(watchdog)
    }

    /// Watches these volumes' images in place of the earlier ones. It looks now at each that the kernel was not watching.
    pub fn watch(&self, volumes: &[Volume]) {
        let mut by_file: BTreeMap<_, Watched> = BTreeMap::new();
        for Volume { name, image, .. } in volumes.iter().filter(|it| it.origin.is_none()) {
            let watched =
                by_file.entry(Arc::as_ptr(&image.file)).or_insert((Arc::downgrade(&image.file), Vec::new()));
            watched.1.push(name.clone());
        }
        let earlier = lock(&self.files).clone();
        let earlier: BTreeMap<_, _> =
            earlier.into_iter().map(|(key, (file, names))| (file.as_ptr(), (key, names))).collect();
        let (mut files, mut unchanged, mut new) =
            (BTreeMap::<_, Watched>::new(), BTreeSet::new(), Vec::new());
        for (index, (address, (file, names))) in (1..).zip(by_file) {
            let key = match earlier.get(&address).filter(|(key, known)| *key >= 0 && *known == names) {
                Some(&(key, _)) => {
                    unchanged.extend(names.iter().cloned());
                    key
                }
                None => {
                    new.push((file.clone(), names.clone()));
                    self.disks.wait_timer.during(|| self.add_watch(&file)).unwrap_or(-index)
                }
            };
            files.entry(key).or_insert((file, Vec::new())).1.extend(names);
        }
        let ended: Vec<_> =
            earlier.into_values().map(|(key, _)| key).filter(|key| !files.contains_key(key)).collect();
        *lock(&self.files) = files;
        ended
            .into_iter()
            .for_each(|key| self.events.iter().for_each(|events| _ = inotify::remove_watch(events, key)));
        let found: Vec<_> =
            new.iter().flat_map(|file| self.disks.wait_timer.during(|| deleted(file))).collect();
        let mut all = lock(&self.deleted);
        all.retain(|name| unchanged.contains(name));
        all.extend(found);
        self.outbox.send(News::Deleted(all.clone()));
    }

    fn add_watch(&self, file: &Weak<File>) -> Option<i32> {
        let (events, file) = self.events.as_ref().zip(file.upgrade())?;
        inotify::add_watch(events, descriptor_path(&file), WatchFlags::ATTRIB).ok()
    }

    /// If the disk may be hung, waits until that is known and has been told.
    pub fn judge_soon(&self) {
        while self.judge().is_some_and(|silence| (SUSPECT_AFTER..HUNG_AFTER).contains(&silence)) {
            thread::sleep(CLOSE_LOOK_INTERVAL);
        }
    }

    fn judge(&self) -> Option<Duration> {
        let (mut was_hung, silence) = (lock(&self.is_hung), self.disks.longest_wait());
        let is_hung = silence >= Some(HUNG_AFTER);
        if std::mem::replace(&mut *was_hung, is_hung) != is_hung {
            self.outbox.send(News::Hung(is_hung));
        }
        silence
    }

    fn watch_disk(&self) {
        loop {
            self.disks.alarm.arm();
            if self.judge().is_none() {
                let _ = poll(&mut [PollFd::new(&*self.disks.alarm, PollFlags::IN)], None::<&Timespec>);
            }
            self.outbox.send(News::Busy);
            let until_hung = HUNG_AFTER.checked_sub(self.disks.longest_wait().unwrap_or_default());
            thread::sleep(until_hung.map_or(LOOK_INTERVAL, |time| time.min(LOOK_INTERVAL)));
        }
    }

    fn watch_files(&self) {
        let Some(events) = &self.events else { return };
        let mut room = [std::mem::MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(events, &mut room);
        while let Ok(key) = rustix::io::retry_on_intr(|| reader.next().map(|event| event.wd())) {
            let file = lock(&self.files).get(&key).cloned();
            if let Some(names) = file.map(|file| deleted(&file)).filter(|names| !names.is_empty()) {
                let mut all = lock(&self.deleted);
                all.extend(names);
                self.outbox.send(News::Deleted(all.clone()));
            }
        }
    }
}

/// The file's volumes, if it has no name left. A device lives on without its node.
fn deleted((file, volumes): &Watched) -> Vec<String> {
    let is_deleted = |file: Arc<File>| file.metadata().is_ok_and(|it| it.is_file() && it.nlink() == 0);
    if file.upgrade().is_some_and(is_deleted) { volumes.clone() } else { Vec::new() }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
