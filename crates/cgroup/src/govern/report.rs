//! What the governor tells of its work.

use std::collections::BTreeMap;
use std::path::Path;

use iofair_names::Kind;
use iofair_sched::{GroupSettings, GroupStatus};
use serde::{Deserialize, Serialize};

use crate::traffic::{Speed, Traffic, recency};

const SERVED_SECONDS: f64 = 1.5;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub disks: Vec<DiskReport>,
    /// The groups that stand for cgroups: each one's folder and settings.
    pub cgroups: BTreeMap<String, (String, GroupSettings)>,
    /// Seconds for which each living process has been held.
    pub held_tasks: BTreeMap<i32, f64>,
    /// Of the same groups as `cgroups`.
    #[serde(default)]
    pub details: BTreeMap<String, Details>,
    /// Those that are asked for names, and why each does not answer.
    #[serde(default)]
    pub sources: BTreeMap<String, Option<String>>,
}

impl Report {
    pub(super) fn add_cgroup(&mut self, name: &str, path: &Path, settings: GroupSettings, details: Details) {
        self.cgroups.insert(name.into(), (path.to_string_lossy().into_owned(), settings));
        self.details.insert(name.into(), details);
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    /// The kind and name of what the cgroup belongs to.
    pub owner: Option<(Kind, String)>,
    /// `None` for a cgroup in no group.
    pub is_watched: Option<bool>,
    pub is_spared: bool,
    pub has_ended: bool,
    /// What it has asked for by itself, and does not get.
    pub faults: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskReport {
    pub name: String,
    pub busy: f64,
    /// The part of the time with a request in flight.
    #[serde(default)]
    pub occupied: f64,
    pub in_flight: u64,
    pub taking_turns: bool,
    pub account: Account,
    pub groups: BTreeMap<String, GroupReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupReport {
    pub account: Account,
    pub status: GroupStatus,
    /// Of the daemon's test reads, for a group with a latency target.
    pub p99_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    pub total: Traffic,
    pub speed: Speed,
    /// The time spent at a cap, and the requests made in it.
    pub throttled_seconds: f64,
    pub throttled_requests: u64,
    /// What went over a limit because its task could not be held safely.
    pub passed_bytes: u64,
    /// The time in which some task of its cgroups waited for I/O, and the part of the last second or so.
    pub stalled_seconds: f64,
    pub stalled: f64,
    /// Over the last few seconds: what the disk has done for it, and the most of its time that it can have waited.
    pub served: Speed,
    pub waiting: f64,
}

impl Account {
    pub(crate) fn serve(&mut self, seconds: f64, served: &Speed, waiting: f64) {
        let news = recency(seconds, SERVED_SECONDS);
        self.served.blend(served, news);
        self.waiting += (waiting - self.waiting) * news;
        if self.served.bytes() < 512.0 && self.waiting < 0.1 {
            (self.served, self.waiting) = Default::default();
        }
    }

    pub(crate) fn stall(&mut self, seconds: f64, stalled_seconds: f64) {
        self.stalled_seconds += stalled_seconds;
        self.stalled += (stalled_seconds / seconds.max(1e-6) - self.stalled) * recency(seconds, 1.0);
        if self.stalled < 1e-3 {
            self.stalled = 0.0;
        }
    }

    pub(crate) fn add(&mut self, seconds: f64, traffic: &Traffic, is_throttled: bool) {
        self.total += *traffic;
        self.speed.blend(&traffic.per(seconds), recency(seconds, 1.0));
        if self.speed.bytes() < 512.0 {
            self.speed = Default::default();
        }
        if is_throttled {
            self.throttled_seconds += seconds;
            self.throttled_requests += traffic.requests();
        }
    }
}
