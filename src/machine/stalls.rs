//! For how much of the time each cgroup waits for I/O.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use iofair::policy::lineage;
use iofair_cgroup::{Stall, Version};

/// Each costs an open file, or some reads at every look.
const MAX_WATCHED: usize = 32;

pub struct Stalls {
    watched: BTreeMap<String, Stall>,
    /// Since the last [`Stalls::take`].
    stalled_seconds: BTreeMap<String, f64>,
    seconds: f64,
    looked: Instant,
}

impl Stalls {
    pub fn new() -> Self {
        Self {
            watched: BTreeMap::new(),
            stalled_seconds: BTreeMap::new(),
            seconds: 0.0,
            looked: Instant::now(),
        }
    }

    /// From now on, the first few of these groups and their folders.
    pub fn watch(&mut self, cgroups: Vec<(String, PathBuf)>, version: Version) {
        let mut earlier = std::mem::take(&mut self.watched);
        for (name, folder) in cgroups.into_iter().take(MAX_WATCHED) {
            let stall = earlier.remove(&name).unwrap_or_else(|| Stall::open(&folder, version));
            self.watched.insert(name, stall);
        }
        self.looked = Instant::now();
    }

    pub fn look(&mut self) {
        let seconds = std::mem::replace(&mut self.looked, Instant::now()).elapsed().as_secs_f64();
        // A group waits whenever one below it does.
        let mut worst = BTreeMap::<&str, f64>::new();
        for (name, stall) in &mut self.watched {
            let stalled = stall.sample(seconds);
            for group in lineage(name) {
                worst.entry(group).and_modify(|worst| *worst = worst.max(stalled)).or_insert(stalled);
            }
        }
        for (group, stalled) in worst {
            *self.stalled_seconds.entry(group.to_owned()).or_default() += stalled;
        }
        self.seconds += seconds;
    }

    /// Each watched group's part of the time since the last call, from 0 to 1.
    pub fn take(&mut self) -> BTreeMap<String, f64> {
        self.look();
        let (stalled, seconds) =
            (std::mem::take(&mut self.stalled_seconds), std::mem::take(&mut self.seconds));
        stalled.into_iter().map(|(name, stalled)| (name, (stalled / seconds).min(1.0))).collect()
    }
}
