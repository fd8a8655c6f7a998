//! What the volumes in one file or device have in common: its flushes, and its tracker.
//!
//! A flush that arrives while another is on the disk waits, and then shares one with all others that waited.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use iofair_sched::Instant;
use slab::Slab;

use crate::cache::{ChangeTracker, Edit, FileNumbers, ImageIdentity};

pub(super) struct FileState {
    numbers: FileNumbers,
    users: usize,
    pub tracker: ChangeTracker,
    /// Commands: those that the flush on the disk serves, its own first, and those for the next one.
    flushing: Vec<usize>,
    waiting: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Files {
    pub all: Slab<FileState>,
    keys: BTreeMap<FileNumbers, usize>,
    renewal: Option<Instant>,
}

impl Files {
    /// Returns the file's key.
    pub(super) fn add_user(&mut self, file: &File) -> io::Result<usize> {
        let identity = ImageIdentity::of(file)?;
        let numbers = identity.numbers();
        let key = *self.keys.entry(numbers).or_insert_with(|| {
            let tracker = ChangeTracker::new(identity, file);
            self.all.insert(FileState {
                numbers,
                users: 0,
                tracker,
                flushing: Vec::new(),
                waiting: Vec::new(),
            })
        });
        self.all[key].users += 1;
        Ok(key)
    }

    pub(super) fn remove_user(&mut self, key: usize) {
        self.all[key].users -= 1;
        if self.all[key].users == 0 {
            self.keys.remove(&self.all.remove(key).numbers);
        }
    }

    pub(super) fn on_edit_started(&mut self, now: Instant, key: usize, edit: Edit) {
        let tracker = &mut self.all[key].tracker;
        tracker.on_edit_started(now, edit);
        if tracker.has_margin() {
            self.renewal.get_or_insert(now + ChangeTracker::RENEWAL);
        }
    }

    pub(super) fn next_renewal(&self) -> Option<Instant> {
        self.renewal
    }

    /// Another thread of ours begins or ends a change to a file, which need not be one of these.
    pub(super) fn on_other_edit(&mut self, now: Instant, file: FileNumbers, edit: Edit, has_ended: bool) {
        match self.keys.get(&file) {
            Some(&key) if has_ended => self.all[key].tracker.on_edit_ended(edit),
            Some(&key) => self.on_edit_started(now, key, edit),
            None => {}
        }
    }

    /// Renews the margins, if it is time, or if `all` trackers may have something new to explain.
    pub(super) fn renew(&mut self, now: Instant, all: bool) {
        if self.renewal.take_if(|at| now >= *at).is_none() && !all {
            return;
        }
        for (_, FileState { tracker, .. }) in
            self.all.iter_mut().filter(|(_, file)| all || file.tracker.has_margin())
        {
            if all {
                tracker.renew()
            } else {
                tracker.tick(now)
            }
            self.renewal = self.renewal.or(tracker.has_margin().then_some(now + ChangeTracker::RENEWAL));
        }
    }
}

impl FileState {
    /// Whether the command is to go to the disk now.
    pub(super) fn join_flush(&mut self, command: usize) -> bool {
        let is_first = self.flushing.is_empty();
        if is_first { &mut self.flushing } else { &mut self.waiting }.push(command);
        is_first
    }

    /// If this command's flush has ended, takes out one more that it has served.
    pub(super) fn pop_sharer(&mut self, command: usize) -> Option<usize> {
        (self.flushing.len() > 1 && self.flushing[0] == command).then(|| self.flushing.swap_remove(1))
    }

    /// Returns the command that is to go to the disk now that this one is over.
    pub(super) fn leave_flush(&mut self, command: usize) -> Option<usize> {
        self.flushing.pop_if(|last| *last == command)?;
        std::mem::swap(&mut self.flushing, &mut self.waiting);
        self.flushing.first().copied()
    }
}
