//! A queue that is served in order of offset, or of age once a request has waited too long.

use std::collections::BTreeMap;
use std::time::Duration;

use iofair_sched::Instant;

use crate::discipline::Queued;

/// A request's offset and serial number.
pub type Place = (u64, u64);

#[derive(Default)]
pub struct Elevator {
    by_offset: BTreeMap<Place, Queued>,
    offset_by_age: BTreeMap<u64, u64>,
    serial: u64,
    /// Where the request last taken ends.
    head: u64,
}

impl Elevator {
    pub fn is_empty(&self) -> bool {
        self.by_offset.is_empty()
    }

    pub fn push(&mut self, queued: Queued) {
        self.serial += 1;
        self.by_offset.insert((queued.request.offset, self.serial), queued);
        self.offset_by_age.insert(self.serial, queued.request.offset);
    }

    /// The nearest request at or past the head.
    pub fn ahead(&self) -> Option<Place> {
        self.by_offset.range((self.head, 0)..).next().map(|(place, _)| *place)
    }

    pub fn oldest(&self) -> Option<Place> {
        self.offset_by_age.first_key_value().map(|(serial, offset)| (*offset, *serial))
    }

    /// The oldest request, if it has waited for `patience`.
    pub fn expired(&self, now: Instant, patience: Duration) -> Option<Place> {
        self.oldest().filter(|place| now.since(self.by_offset[place].arrived) >= patience)
    }

    /// The next request of a one-way sweep.
    pub fn sweep(&self) -> Option<Place> {
        self.ahead().or_else(|| self.by_offset.keys().next().copied())
    }

    pub fn peek(&self, place: Place) -> &Queued {
        &self.by_offset[&place]
    }

    /// How far the head would have to move.
    pub fn distance(&self, place: Place) -> u64 {
        place.0.abs_diff(self.head)
    }

    pub fn take(&mut self, place: Place) -> Option<Queued> {
        self.offset_by_age.remove(&place.1);
        let queued = self.by_offset.remove(&place)?;
        self.head = place.0.saturating_add(queued.request.len);
        Some(queued)
    }

    pub fn retain(&mut self, keep: &mut dyn FnMut(&Queued) -> bool) {
        self.by_offset.retain(|_, queued| keep(queued));
        self.offset_by_age.retain(|serial, offset| self.by_offset.contains_key(&(*offset, *serial)));
    }
}
