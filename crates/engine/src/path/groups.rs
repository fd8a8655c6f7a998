//! The groups on one disk: their names, their place in the scheduler, and their meters.

use std::collections::BTreeMap;
use std::sync::Arc;

use iofair_link::group::{lineage, parent_name};
use iofair_sched::{GroupId, GroupSettings, Instant, Schedule};

use crate::activity::{Counters, Meter};
use crate::{Error, Group, GroupStats};

struct Node {
    name: Arc<str>,
    parent: Option<GroupId>,
    settings: GroupSettings,
    meter: Meter,
}

#[derive(Default)]
pub(super) struct Groups {
    ids: BTreeMap<String, GroupId>,
    /// By id.
    nodes: Vec<Option<Node>>,
}

/// The policy's groups by name.
pub(super) type Declared<'a> = BTreeMap<&'a str, &'a GroupSettings>;

pub(super) fn by_name(groups: &[Group]) -> Declared<'_> {
    groups.iter().map(|group| (group.name.as_str(), &group.settings)).collect()
}

impl Groups {
    /// Finds a group, adding it and its ancestors if this disk has not seen them.
    pub(super) fn ensure(
        &mut self,
        now: Instant,
        name: &str,
        declared: &Declared,
        scheduler: &mut dyn Schedule,
    ) -> Result<GroupId, Error> {
        if let Some(&id) = self.ids.get(name) {
            return Ok(id);
        }
        let parent =
            parent_name(name).map(|parent| self.ensure(now, parent, declared, scheduler)).transpose()?;
        let settings = declared.get(name).map_or_else(GroupSettings::default, |&&settings| settings);
        let id = scheduler.add_group(now, parent, &settings).map_err(refused(name))?;
        if self.nodes.len() <= id.0 as usize {
            self.nodes.resize_with(id.0 as usize + 1, || None);
        }
        self.nodes[id.0 as usize] =
            Some(Node { name: name.into(), parent, settings, meter: Meter::default() });
        self.ids.insert(name.to_owned(), id);
        Ok(id)
    }

    /// Changes the groups that are declared, and removes the others, which must have no volumes left.
    pub(super) fn update(
        &mut self,
        now: Instant,
        declared: &Declared,
        scheduler: &mut dyn Schedule,
    ) -> Result<(), Error> {
        // A name sorts before its children's, so this takes children first.
        for (name, &id) in self.ids.iter().rev() {
            let node = &mut self.nodes[id.0 as usize];
            match (declared.get(name.as_str()), node.as_mut()) {
                (Some(&&settings), Some(node)) if node.settings != settings => {
                    scheduler.reconfigure(now, id, &settings).map_err(refused(name))?;
                    node.settings = settings;
                }
                (Some(_), _) => {}
                (None, _) => {
                    scheduler.remove_group(now, id).map_err(refused(name))?;
                    *node = None;
                }
            }
        }
        self.ids.retain(|name, _| declared.contains_key(name.as_str()));
        Ok(())
    }

    pub(super) fn reset_settings(&mut self, now: Instant, scheduler: &mut dyn Schedule) {
        for &id in self.ids.values() {
            // The group exists and the defaults are in range.
            let _ = scheduler.reconfigure(now, id, &GroupSettings::default());
        }
    }

    pub(super) fn id(&self, name: &str) -> Option<GroupId> {
        self.ids.get(name).copied()
    }

    pub(super) fn name(&self, id: GroupId) -> Option<Arc<str>> {
        Some(Arc::clone(&self.nodes.get(id.0 as usize)?.as_ref()?.name))
    }

    /// Records in a group and in all above it.
    pub(super) fn record(&mut self, now: Instant, group: GroupId, done: &Counters, ends_request: bool) {
        let mut next = Some(group);
        while let Some(node) = next.and_then(|id| self.nodes[id.0 as usize].as_mut()) {
            node.meter.record(now, done, ends_request);
            next = node.parent;
        }
    }

    /// `dirty` has each volume's group and dirty bytes.
    pub(super) fn stats<'a>(
        &mut self,
        now: Instant,
        scheduler: &dyn Schedule,
        dirty: impl Iterator<Item = (&'a str, u64)>,
    ) -> BTreeMap<String, GroupStats> {
        let stats = self.ids.iter().filter_map(|(name, &id)| {
            let activity = self.nodes[id.0 as usize].as_mut()?.meter.activity(now);
            Some((
                name.clone(),
                GroupStats { activity, status: scheduler.group_status(now, id)?, dirty_bytes: 0 },
            ))
        });
        let mut stats: BTreeMap<_, _> = stats.collect();
        for (group, bytes) in dirty.filter(|(_, bytes)| *bytes > 0) {
            for name in lineage(group) {
                stats.get_mut(name).into_iter().for_each(|group| group.dirty_bytes += bytes);
            }
        }
        stats
    }
}

fn refused(name: &str) -> impl FnOnce(iofair_sched::Error) -> Error {
    move |cause| Error::Group { name: name.to_owned(), cause }
}
