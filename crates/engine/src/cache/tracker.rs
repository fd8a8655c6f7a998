//! Tells an image's cache files how far iofair's own writes can have moved its odometer.
//!
//! After a crash, a higher reading means that someone else has written to the image.

use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, futimens};

use super::format::{ODOMETER_AT, set_word};
use super::identity::{Identity, nanos};
use crate::memory::Span;

/// A write that is under way stamps its file at a time that we do not learn, so this much is allowed.
const LEASE: Duration = Duration::from_secs(1);
const SECTOR_BYTES: u64 = 512;

/// A command that changes the image.
#[derive(Clone, Copy)]
pub(crate) struct Edit {
    pub bytes: u64,
    /// A device may turn a trim or zeroing down, count it all the same, and count the kernel's second attempt too.
    pub is_clearing: bool,
}

impl Edit {
    fn most_sectors(self) -> u64 {
        self.bytes.div_ceil(SECTOR_BYTES) * if self.is_clearing { 2 } else { 1 }
    }
}

pub(crate) struct ChangeTracker {
    identity: Identity,
    headers: Vec<Weak<Span>>,
    edits_under_way: usize,
    sectors_under_way: u64,
    /// The highest reading that is explained without a lease.
    explained: u64,
    /// By how many nanoseconds a file server's clock is ahead of ours.
    clock_lead: u64,
    /// Another thread of ours is changing the image.
    is_excused: bool,
}

impl ChangeTracker {
    /// How often to call [`renew`](Self::renew) while it [`has_lease`](Self::has_lease).
    pub(crate) const RENEWAL: Duration = Duration::from_millis(250);

    /// It must see all of iofair's changes to the file from now on, or [`excuse`](Self::excuse) them.
    pub(crate) fn new(identity: Identity, file: &File) -> Self {
        let (explained, headers) = (identity.odometer(file), Vec::new());
        Self {
            identity,
            headers,
            edits_under_way: 0,
            sectors_under_way: 0,
            explained,
            clock_lead: 0,
            is_excused: false,
        }
    }

    pub(super) fn report_to(&mut self, header: &Arc<Span>, file: &File) {
        self.headers.retain(|header| header.strong_count() > 0);
        if self.headers.is_empty() && !self.identity.is_device() {
            set_word(header, ODOMETER_AT, u64::MAX);
            // Setting the access time makes the filesystem show its clock.
            let before = nanos(SystemTime::now());
            let [last_access, last_modification] =
                [UTIME_NOW, UTIME_OMIT].map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
            let _ = futimens(file, &Timestamps { last_access, last_modification });
            self.clock_lead = self.identity.odometer(file).saturating_sub(before);
        }
        self.headers.push(Arc::downgrade(header));
        self.renew();
    }

    pub(crate) fn on_edit_started(&mut self, edit: Edit) {
        self.edits_under_way += 1;
        self.sectors_under_way += edit.most_sectors();
        if self.identity.is_device() {
            self.explained += edit.most_sectors();
            self.publish();
        } else if self.edits_under_way == 1 {
            self.renew();
        }
    }

    pub(crate) fn on_edit_ended(&mut self, edit: Edit) {
        self.edits_under_way -= 1;
        self.sectors_under_way -= edit.most_sectors();
        if if self.identity.is_device() { edit.is_clearing } else { self.edits_under_way == 0 } {
            self.renew();
        }
    }

    /// While this is on, any change is taken to be ours, such as growth or another volume's replay.
    pub(crate) fn excuse(&mut self, is_on: bool) {
        self.is_excused = is_on;
        self.renew();
    }

    pub(crate) fn has_lease(&self) -> bool {
        self.edits_under_way > 0 && !self.headers.is_empty() && !self.identity.is_device()
    }

    /// Takes the blame for all that has happened to the image so far.
    pub(crate) fn renew(&mut self) {
        if self.headers.is_empty() {
            return;
        }
        self.explained = match self.identity.is_device() {
            true => self.identity.changed_sectors() + self.sectors_under_way,
            false => self.explained.max(nanos(SystemTime::now()) + self.clock_lead),
        };
        self.publish();
    }

    fn publish(&mut self) {
        let lease = if self.has_lease() { LEASE.as_nanos() as u64 } else { 0 };
        let allowed = if self.is_excused { u64::MAX } else { self.explained + lease };
        self.headers.retain(|header| {
            header.upgrade().map(|header| set_word(&header, ODOMETER_AT, allowed)).is_some()
        });
    }
}
