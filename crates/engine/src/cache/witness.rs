//! Tells an image's cache files how far iofair's own writes can have moved its odometer.
//!
//! After a crash, a higher reading means that someone else has written to the image.

use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use rustix::fs::{Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, futimens};

use super::format::ODOMETER_AT;
use super::identity::{Identity, nanos};
use super::mapping::Mapping;

/// A write that is under way stamps its file at a time that we do not learn, so this much is allowed.
const LEASE: Duration = Duration::from_secs(1);
const SECTOR_BYTES: u64 = 512;

pub(crate) struct Witness {
    identity: Identity,
    headers: Vec<Weak<Mapping>>,
    changes_under_way: usize,
    /// The highest reading that is explained without a lease.
    explained: u64,
    /// By how many nanoseconds a file server's clock is ahead of ours.
    clock_lead: u64,
}

impl Witness {
    /// How often to call [`renew`](Self::renew) while it [`has_lease`](Self::has_lease).
    pub(crate) const RENEWAL: Duration = Duration::from_millis(250);

    /// It must see all of iofair's changes to the file from now on.
    pub(crate) fn new(identity: Identity, file: &File) -> Self {
        let explained = identity.odometer(file);
        Self { identity, headers: Vec::new(), changes_under_way: 0, explained, clock_lead: 0 }
    }

    pub(super) fn report_to(&mut self, header: &Arc<Mapping>, file: &File) {
        self.headers.retain(|header| header.strong_count() > 0);
        if self.headers.is_empty() && !self.identity.is_device() {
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

    pub(crate) fn on_change_started(&mut self, bytes: u64) {
        self.changes_under_way += 1;
        if self.identity.is_device() {
            self.explained += bytes.div_ceil(SECTOR_BYTES);
        }
        if self.changes_under_way == 1 || self.identity.is_device() {
            self.renew();
        }
    }

    /// The image has turned down a change that was started, so the kernel has not counted it.
    pub(crate) fn on_turned_down(&mut self, bytes: u64) {
        if self.identity.is_device() {
            self.explained -= bytes.div_ceil(SECTOR_BYTES);
            self.renew();
        }
    }

    pub(crate) fn on_change_ended(&mut self) {
        self.changes_under_way -= 1;
        if self.changes_under_way == 0 {
            self.renew();
        }
    }

    pub(crate) fn has_lease(&self) -> bool {
        self.changes_under_way > 0 && !self.headers.is_empty() && !self.identity.is_device()
    }

    /// Takes the blame for all that has happened to a file so far, such as its growth by a reload.
    pub(crate) fn renew(&mut self) {
        if self.headers.is_empty() {
            return;
        }
        if !self.identity.is_device() {
            self.explained = self.explained.max(nanos(SystemTime::now()) + self.clock_lead);
        }
        let allowed = self.explained + if self.has_lease() { LEASE.as_nanos() as u64 } else { 0 };
        self.headers
            .retain(|header| header.upgrade().map(|header| header.set_word(ODOMETER_AT, allowed)).is_some());
    }
}
