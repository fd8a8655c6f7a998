//! Tells an image's cache files how far iofair's own writes can have moved its change counter.
//!
//! After a crash, a higher reading means that someone else has written to the image.

use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use iofair_sched::Instant;

use super::end_mark::EndMark;
use super::format::{CHANGE_COUNTER_AT, END_MARK_AT, set_word};
use super::identity::{ImageIdentity, nanos};
use crate::memory::Span;

/// A write that is under way stamps its file at a time that we do not learn, so this much is allowed.
const MARGIN: Duration = Duration::from_secs(1);
/// With no edit ending for this long, the filesystem may be frozen.
const STALL: Duration = Duration::from_millis(200);
const SECTOR_BYTES: u64 = 512;

/// A command that changes the image.
#[derive(Clone, Copy)]
pub(crate) struct Edit {
    pub bytes: u64,
    /// A device may count up to twice as much: a trim or zeroing that it turns down and the kernel tries again, or
    /// whole pages for a write through the page cache.
    pub is_inexact: bool,
}

impl Edit {
    /// A change of a file's length or times.
    pub(crate) const METADATA: Self = Self { bytes: 0, is_inexact: false };

    /// The highest reading that it can lead to, if it starts now.
    pub(super) fn highest_reading(self, identity: &ImageIdentity, file: &File) -> u64 {
        match identity.is_device() {
            true => identity.changed_sectors() + self.most_sectors(),
            false => identity
                .change_counter(file)
                .max(nanos(SystemTime::now()))
                .saturating_add(MARGIN.as_nanos() as u64),
        }
    }

    fn most_sectors(self) -> u64 {
        self.bytes.div_ceil(SECTOR_BYTES) * if self.is_inexact { 2 } else { 1 }
    }
}

pub(crate) struct ChangeTracker {
    identity: ImageIdentity,
    headers: Vec<Weak<Span>>,
    edits_under_way: usize,
    sectors_under_way: u64,
    /// The highest reading that is explained without a margin.
    explained: u64,
    /// By how many nanoseconds a file server's clock is ahead of ours.
    clock_lead: u64,
    /// No edit has ended since.
    waiting_since: Option<Instant>,
    /// A write that a frozen filesystem holds stamps its file at the thaw, even if we were killed long before.
    end_mark: Option<EndMark>,
}

impl ChangeTracker {
    /// How often to call [`tick`](Self::tick) while it [`has_margin`](Self::has_margin).
    pub(crate) const RENEWAL: Duration = Duration::from_millis(250);

    /// It must see all of iofair's changes to the file from now on.
    pub(crate) fn new(identity: ImageIdentity, file: &File) -> Self {
        let (explained, headers) = (identity.change_counter(file), Vec::new());
        Self {
            identity,
            headers,
            edits_under_way: 0,
            sectors_under_way: 0,
            explained,
            clock_lead: 0,
            waiting_since: None,
            end_mark: None,
        }
    }

    pub(super) fn report_to(&mut self, header: &Arc<Span>, clock_lead: u64) {
        self.clock_lead = self.clock_lead.max(clock_lead);
        self.end_mark.iter().for_each(|mark| set_word(header, END_MARK_AT, mark.word()));
        self.headers.push(Arc::downgrade(header));
        self.renew();
    }

    pub(crate) fn on_edit_started(&mut self, now: Instant, edit: Edit) {
        self.edits_under_way += 1;
        self.sectors_under_way += edit.most_sectors();
        if self.identity.is_device() {
            self.explained += edit.most_sectors();
            self.publish();
        } else if self.edits_under_way == 1 {
            self.waiting_since = Some(now);
            self.renew();
        }
    }

    pub(crate) fn on_edit_ended(&mut self, edit: Edit) {
        self.edits_under_way -= 1;
        self.sectors_under_way -= edit.most_sectors();
        self.waiting_since = None;
        if if self.identity.is_device() { edit.is_inexact } else { self.edits_under_way == 0 } {
            self.renew();
        }
        if self.edits_under_way == 0 && self.end_mark.take().is_some() {
            self.set_words(END_MARK_AT, EndMark::NONE);
        }
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        if now >= *self.waiting_since.get_or_insert(now) + STALL && self.end_mark.is_none() {
            self.end_mark = EndMark::new();
            self.set_words(END_MARK_AT, self.end_mark.as_ref().map_or(EndMark::NONE, EndMark::word));
        }
        self.renew();
    }

    pub(crate) fn has_margin(&self) -> bool {
        self.edits_under_way > 0 && !self.headers.is_empty() && !self.identity.is_device()
    }

    /// Counts all that has happened to the image so far as our own doing.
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
        let margin = if self.has_margin() { MARGIN.as_nanos() as u64 } else { 0 };
        self.set_words(CHANGE_COUNTER_AT, self.explained + margin);
    }

    fn set_words(&mut self, position: usize, word: u64) {
        self.headers
            .retain(|header| header.upgrade().map(|header| set_word(&header, position, word)).is_some());
    }
}
