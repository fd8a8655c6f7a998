//! What commands have put in force and no file holds: snapshots, and images shared with another daemon.

use std::collections::BTreeMap;
use std::time::Duration;

use iofair_engine::Snapshot;
use serde::{Deserialize, Serialize};

use super::{Line, Policy, lineage};
use crate::Usage;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Transient {
    pub snapshots: Vec<Snapshot>,
    /// By volume.
    #[serde(rename = "sharing")]
    pub shared_images: BTreeMap<String, SharedImage>,
}

/// A volume's move between this daemon and another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedImage {
    pub is_outgoing: bool,
    /// It ends when the other has not had the image open for this long. That may have yet to come, or have crashed.
    pub patience: Duration,
}

impl Policy {
    pub fn snapshot(&self, name: &str) -> Option<&Snapshot> {
        self.transient.snapshots.iter().find(|snapshot| snapshot.name == name)
    }

    /// The name and group of each volume and snapshot.
    pub fn exports(&self) -> impl Iterator<Item = (&str, &str)> {
        let volumes = self.volumes.iter().map(|it| (it.image.name.as_str(), it.group.as_str()));
        volumes.chain(self.transient.snapshots.iter().map(|it| (it.name.as_str(), it.group.as_str())))
    }

    /// Adds that to what the files say. A snapshot's group that they lack is as in `earlier`.
    pub(super) fn take_on(&mut self, transient: Transient, earlier: Option<&Self>) -> Result<(), Usage> {
        for Snapshot { name, group, .. } in &transient.snapshots {
            if let Some(volume) = self.volume(name) {
                let why = format!(
                    "{name:?} is a snapshot's name; run `iofair volume remove` on that, or rename the volume"
                );
                return Err(Usage(self.at(volume.lines.table.clone(), why)));
            }
            let missing: Vec<_> = lineage(group).filter(|name| !self.groups.contains_key(*name)).collect();
            self.imply(group, &Line::FIRST);
            for name in lineage(group) {
                let Some(group) = self.groups.get_mut(name) else { continue };
                // It has a member, so it stands for no match.
                group.match_keys = None;
                if let Some(old) =
                    earlier.and_then(|it| it.groups.get(name)).filter(|_| missing.contains(&name))
                {
                    (group.settings, group.mode) = (old.settings, old.mode);
                }
            }
        }
        self.set_transient(transient);
        Ok(())
    }

    /// The groups of its snapshots must exist.
    pub(super) fn set_transient(&mut self, mut transient: Transient) {
        transient.shared_images.retain(|name, _| self.volume(name).is_some());
        for volume in &mut self.volumes {
            volume.image.is_shared = transient.shared_images.contains_key(&volume.image.name);
        }
        self.transient = transient;
    }
}
