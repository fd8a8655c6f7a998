//! The daemon's state at one moment. Its field names are those of `stat --json`.

mod cgroups;
mod forecast;
mod gather;
mod past;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use iofair_names::Kind;
use serde::{Deserialize, Serialize};

use crate::policy::Mode;
use crate::units::{rough_bytes, rough_count};
pub use gather::{explain_hold, hold_name};
pub use past::Past;
pub use settings::{Rate, Settings};

/// Of the JSON that commands print. New fields need no new version.
pub const JSON_VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: u32,
    pub uptime_seconds: f64,
    /// As bound, so with the port that `:0` was given.
    pub listen: Vec<String>,
    /// Where Prometheus can scrape, as bound.
    pub metrics: Vec<String>,
    pub disks: BTreeMap<String, Disk>,
    pub groups: BTreeMap<String, Group>,
    pub volumes: BTreeMap<String, Volume>,
    /// Seconds for which each process was held, where the daemon holds processes. `stat --tasks` shows it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub held_tasks: BTreeMap<i32, f64>,
    /// The sockets, servers and folders that are asked for containers' and pods' names.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub name_sources: BTreeMap<String, NameSource>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NameSource {
    /// Why it does not answer.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    pub driver: String,
    /// The part of its capacity in use, from 0 to 1.
    pub busy: f64,
    pub in_flight: usize,
    pub taking_turns: bool,
    /// It does not answer, so its figures may be old.
    pub hung: bool,
    pub learned_read: Learned,
    pub learned_write: Learned,
    #[serde(flatten)]
    pub traffic: Traffic,
}

/// What a disk can do in one direction, as far as its traffic has shown.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Learned {
    pub bytes_per_second: Option<f64>,
    pub iops: Option<f64>,
    pub latency_seconds: Option<f64>,
}

/// Its figures include its children's, and are summed over the disks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Group {
    #[serde(flatten)]
    pub settings: Settings,
    #[serde(flatten)]
    pub traffic: Traffic,
    #[serde(flatten)]
    pub treatment: Treatment,
    /// `None` for cgroups that are in no group.
    pub mode: Option<Mode>,
    /// The folder of the cgroup that this group stands for, if it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<String>,
    /// That of the cgroup's owner, which is of this `kind`, or else of its folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<Kind>,
    /// Its cgroup has gone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ended: bool,
    /// It is never slowed, as a Kubernetes node needs it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub spared: bool,
    /// Why each of its own labels or annotations is turned down.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<String>,
    pub disks: BTreeMap<String, GroupOnDisk>,
}

impl Group {
    /// Its owner's name, unless the group's own tells that.
    pub fn other_name(&self, group: &str) -> Option<&str> {
        let is_told = |name: &str| {
            let start = group.strip_suffix(".service").unwrap_or(group).strip_suffix(name);
            start.is_some_and(|it| it.is_empty() || it.ends_with(['/', ':']))
        };
        self.name.as_deref().filter(|name| self.kind.is_some() && !is_told(name))
    }

    /// For a message: `"web/docker-1f3a.scope" ("web1")`.
    pub fn title(&self, group: &str) -> String {
        self.other_name(group).map_or_else(|| format!("{group:?}"), |name| format!("{group:?} ({name:?})"))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupOnDisk {
    #[serde(flatten)]
    pub traffic: Traffic,
    #[serde(flatten)]
    pub treatment: Treatment,
    /// What its weight entitles it to, from 0 to 1, while it is active.
    pub share: Option<f64>,
    /// Its speed as a part of what it would get alone, while it is active.
    pub progress: Option<f64>,
}

/// Counters since the start, then speeds and latencies of the last few seconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    pub read_bytes: u64,
    pub write_bytes: u64,
    /// What the disk has moved, which differs from the clients' bytes where there is a cache.
    pub disk_read_bytes: u64,
    pub disk_write_bytes: u64,
    /// Answered writes that are in the cache now, and not on the disk.
    pub dirty_bytes: u64,
    pub reads: u64,
    pub writes: u64,
    pub flushes: u64,
    pub trims: u64,
    pub zeroes: u64,
    pub errors: u64,
    pub wait_seconds: f64,
    pub disk_seconds: f64,
    pub read_bytes_per_second: f64,
    pub write_bytes_per_second: f64,
    pub disk_read_bytes_per_second: f64,
    pub disk_write_bytes_per_second: f64,
    pub read_iops: f64,
    pub write_iops: f64,
    pub p50_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
    pub mean_wait_seconds: Option<f64>,
    pub mean_disk_seconds: Option<f64>,
}

/// What holds a group back, and whether its promises are kept. Over several disks, the worst.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Treatment {
    pub held_by: Option<String>,
    pub throttled_requests: u64,
    pub throttled_seconds: f64,
    /// What went over a limit because its task could not be held safely.
    #[serde(default)]
    pub passed_bytes: u64,
    /// The time in which some task of its cgroups waited for I/O, and of late its part, from 0 to 1.
    pub stalled_seconds: Option<f64>,
    pub stalled: Option<f64>,
    pub share_kept: Option<bool>,
    /// `floor` or `latency`: the promise of another group for which its share is not kept.
    pub share_gave_way_to: Option<String>,
    /// It is active on a disk that cannot tell whether its share is kept.
    #[serde(skip)]
    pub is_share_unknown: bool,
    /// The part of its floors that the disk can meet.
    pub floor_scale: Option<f64>,
    pub latency_met: Option<bool>,
    pub late_requests: u64,
    /// For a watched group whose promise is broken: the group that takes most of the disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waits_for: Option<String>,
    /// What it would be slowed to if the watched groups were enforced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would_slow_to: Option<Slowing>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Slowing {
    pub bytes_per_second: f64,
    pub iops: f64,
    /// `cap` or `share`.
    pub reason: String,
}

impl std::fmt::Display for Slowing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (bytes, iops) = (rough_bytes(self.bytes_per_second), rough_count(self.iops));
        write!(f, "would be slowed to {bytes}/s and {iops} IOPS, by its {}", self.reason)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Volume {
    /// `serving`, `starting` or `failed`.
    pub state: String,
    /// Why it has failed.
    pub failure: Option<String>,
    /// Its image has been deleted, so its data goes when it is closed.
    pub deleted: bool,
    pub group: String,
    pub disk: String,
    pub connections: usize,
    pub errors: u64,
    /// The value of its `cache` key.
    pub cache: String,
    pub dirty_bytes: u64,
    /// Dirty data that the disk has refused. The volume's flushes fail until the disk takes it.
    pub failed_bytes: u64,
}

/// A promise that can be broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    Floor,
    Latency,
    Share,
}

impl Promise {
    pub fn name(self) -> &'static str {
        match self {
            Self::Floor => "floor",
            Self::Latency => "latency",
            Self::Share => "share",
        }
    }
}

impl Treatment {
    /// Whether each promise is kept. `None` for one that was not made, or is not being put to the test.
    pub fn promises(&self) -> [(Promise, Option<bool>); 3] {
        [
            (Promise::Floor, self.floor_scale.map(|scale| scale >= 1.0)),
            (Promise::Latency, self.latency_met),
            (Promise::Share, self.share_kept),
        ]
    }

    /// Whether any of those is known to be broken.
    pub fn has_broken_promise(&self) -> bool {
        self.promises().iter().any(|(_, kept)| *kept == Some(false))
    }

    /// For a `KEPT` column. It says yes only if nothing that is promised is unknown.
    pub fn verdict(&self, settings: &Settings) -> &'static str {
        let is_known = self.share_kept.is_some()
            && (self.latency_met.is_some() || settings.latency_target_seconds.is_none());
        match (self.has_broken_promise(), is_known) {
            (true, _) => "NO",
            (false, true) => "yes",
            (false, false) => "-",
        }
    }
}

impl GroupOnDisk {
    /// Each broken promise, in words.
    pub fn broken_promises(&self, Group { settings, mode, .. }: &Group) -> Vec<(Promise, String)> {
        let time = |seconds: Option<f64>| seconds.map_or("unknown".to_owned(), crate::units::rough_time);
        let mut broken = Vec::new();
        if let Some(scale) = self.treatment.floor_scale.filter(|scale| *scale < 1.0) {
            let percent = (scale * 100.0).floor();
            let words = match mode {
                Some(Mode::Watch) => format!("it is getting {percent}% of its floor"),
                _ => format!("its floor has shrunk to {percent}%, as the disk cannot meet all floors"),
            };
            broken.push((Promise::Floor, words));
        }
        if self.treatment.latency_met == Some(false) {
            let (target, p99) = (time(settings.latency_target_seconds), time(self.traffic.p99_seconds));
            broken.push((
                Promise::Latency,
                format!("its latency target of {target} is missed, with p99 at {p99}"),
            ));
        }
        if self.treatment.share_kept == Some(false) {
            let words = match self.treatment.share_gave_way_to.as_deref() {
                None => "it is getting less than its share",
                Some("floor") => "its share gives way to another group's floor",
                Some("latency") => "its share gives way to another group's latency target",
                Some(_) => "its share gives way to another group's promise",
            };
            broken.push((Promise::Share, words.to_owned()));
        }
        broken
    }
}
