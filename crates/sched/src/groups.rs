//! The tree of groups.

use alloc::boxed::Box;

use slab::Slab;

use crate::control::Floor;
use crate::track_record::TrackRecord;
use crate::units::Time;
use crate::{Error, GroupId, GroupSettings, Rates};

#[derive(Debug, Default)]
pub(crate) struct Group {
    pub parent: Option<usize>,
    children: usize,
    pub settings: GroupSettings,
    pub floor: Option<Box<Floor>>,
    pub track_record: TrackRecord,
    /// Its place among the claims of the review under way.
    pub claim: Option<usize>,
}

#[derive(Debug, Default)]
pub(crate) struct Groups {
    pub all: Slab<Group>,
}

impl Groups {
    pub fn find(&self, id: GroupId) -> Result<usize, Error> {
        let index = id.0 as usize;
        if self.all.contains(index) { Ok(index) } else { Err(Error::UnknownGroup(id)) }
    }

    /// `index` and the groups above it.
    pub fn path(&self, index: usize) -> impl Iterator<Item = usize> + Clone {
        core::iter::successors(Some(index), |&index| self.all[index].parent)
    }

    /// The tightest latency target on its path.
    pub fn target(&self, index: usize) -> Option<Time> {
        self.path(index).filter_map(|group| self.all[group].settings.latency).min().map(Time::from)
    }

    /// Holds a tenant's reply against each latency target over it.
    pub fn on_reply(&mut self, now: Time, tenant: usize, requests: u64, latency: Time) {
        let mut next = Some(tenant);
        while let Some(group) = next.map(|group| &mut self.all[group]) {
            if let Some(target) = group.settings.latency {
                group.track_record.on_reply(now, requests, latency > target.into());
            }
            next = group.parent;
        }
    }

    pub fn has_children(&self, index: usize) -> bool {
        self.all[index].children > 0
    }

    pub fn add(&mut self, parent: Option<usize>) -> usize {
        parent.into_iter().for_each(|parent| self.all[parent].children += 1);
        self.all.insert(Group { parent, ..Group::default() })
    }

    pub fn configure(&mut self, index: usize, settings: &GroupSettings) {
        let group = &mut self.all[index];
        if group.settings.min != settings.min {
            group.floor = (settings.min != Rates::default()).then(Box::default);
        }
        group.settings = *settings;
    }

    pub fn remove(&mut self, index: usize) {
        self.all.remove(index).parent.into_iter().for_each(|parent| self.all[parent].children -= 1);
    }
}

pub(crate) fn check(settings: &GroupSettings) -> Result<(), Error> {
    if !(1..=10_000).contains(&settings.weight) {
        Err(Error::Setting("weight must be from 1 to 10000"))
    } else if !(0.0..=1.0).contains(&settings.watermark) {
        Err(Error::Setting("watermark must be from 0% to 100%"))
    } else if settings.latency.is_some_and(|latency| latency.is_zero()) {
        Err(Error::Setting("latency must be above zero"))
    } else {
        Ok(())
    }
}
