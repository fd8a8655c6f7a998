//! The machine as the kernel counts it, with no daemon: its disks, cgroups and processes.

mod owners;
mod stalls;
mod tasks;
mod unwritten;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use iofair::policy::lineage;
use iofair::status::{self, JSON_VERSION, Status};
use iofair_cgroup::{
    Cgroup, Disk, Flow, Hierarchy, Load, PageCounts, Speed, Traffic, Version, every_disk, subtree,
};

use owners::Owners;
use stalls::Stalls;
pub use tasks::{StatusWithTasks, Task, Tasks};
use unwritten::Unwritten;

/// Stands for the processes that are in no cgroup but the top one.
pub const TOP_CGROUP: &str = "(root)";

/// Turns the kernel's counters into speeds, from one sample to the next.
pub struct Machine {
    pub owners: Owners,
    hierarchy: Option<Hierarchy>,
    disks: Vec<(Disk, Load)>,
    totals: BTreeMap<PathBuf, Traffic>,
    unwritten: BTreeMap<String, Unwritten>,
    stalls: Stalls,
    sampled: Instant,
}

impl Machine {
    pub fn new() -> Self {
        let devices = every_disk();
        let disks = devices.iter().filter_map(|device| Some((Disk::open(device).ok()?, Load::default())));
        let hierarchy = Hierarchy::find().ok();
        Self {
            owners: Owners::default(),
            hierarchy,
            disks: disks.collect(),
            totals: BTreeMap::new(),
            unwritten: BTreeMap::new(),
            stalls: Stalls::new(),
            sampled: Instant::now(),
        }
    }

    /// Call it several times between samples, which then tell how long each cgroup has waited.
    pub fn look(&mut self) {
        self.stalls.look();
    }

    /// Each cgroup that has done I/O becomes a group. The kernel charges some I/O to no cgroup, or to one
    /// higher up, so a cgroup is shown with at least what its `tasks` did.
    pub fn sample(&mut self, tasks: &mut [Task]) -> Status {
        let seconds = std::mem::replace(&mut self.sampled, Instant::now()).elapsed().as_secs_f64();
        let mut status = Status { version: JSON_VERSION, ..Status::default() };
        for (disk, load) in &mut self.disks {
            let Ok(sample) = disk.sample() else { continue };
            load.update(seconds, &sample);
            let mut shown = status::Disk { busy: load.busy(), ..status::Disk::default() };
            (shown.driver, shown.in_flight) = ("kernel".to_owned(), sample.in_flight as usize);
            set_speeds(&mut shown.traffic, &sample.traffic.per(seconds));
            status.disks.insert(disk.name.clone(), shown);
        }
        let Some(hierarchy) = self.hierarchy.clone() else { return status };
        let name = |folder: &Path| match folder.strip_prefix(&hierarchy.root).map(Path::to_string_lossy) {
            Ok(name) if !name.is_empty() => name.into_owned(),
            _ => TOP_CGROUP.to_owned(),
        };
        // For each group, by the kernel's count and by its tasks'.
        let mut speeds = BTreeMap::<String, [Speed; 2]>::new();
        let mut folders = BTreeMap::new();
        // Before the counters, so that no write is missing from both.
        let dirty_bytes = PageCounts::now().map_or(f64::INFINITY, |it| it.dirty);
        let all = Vec::from_iter(subtree(&hierarchy.root));
        self.owners.renew(&all, name);
        for (folder, growth) in self.growth(all, hierarchy.version) {
            let name = name(&folder);
            folders.insert(name.clone(), folder);
            for (level, group) in lineage(&name).enumerate() {
                let [counted, _] = speeds.entry(group.to_owned()).or_default();
                // Only v2's counters include the children's.
                if level == 0 || hierarchy.version == Version::V1 {
                    *counted += growth.per(seconds);
                }
            }
        }
        for task in tasks {
            task.group = task.folder.as_deref().map(name);
            let Some(folder) = task.speed_folder.as_ref().or(task.folder.as_ref()) else { continue };
            let name = name(folder);
            folders.insert(name.clone(), folder.clone());
            for group in lineage(&name) {
                speeds.entry(group.to_owned()).or_default()[1] += task.speed;
            }
        }
        self.unwritten.retain(|name, _| speeds.contains_key(name));
        for (name, [counted, by_tasks]) in speeds {
            let mut speed = Speed::from_fn(|flow| counted[flow].max(by_tasks[flow]));
            let [by_cgroup, by_tasks] = [counted, by_tasks].map(|it| it[Flow::WriteBytes] * seconds);
            let unwritten = self.unwritten.entry(name.clone()).or_default();
            speed[Flow::WriteBytes] = unwritten.news(by_tasks, by_cgroup, dirty_bytes) / seconds;
            let (kind, owner) = self.owners.of(&name).map(|it| (it.kind, it.name.clone())).unzip();
            let group = status.groups.entry(name).or_insert(status::Group {
                kind,
                name: owner,
                ..Default::default()
            });
            set_speeds(&mut group.traffic, &speed);
        }
        self.add_stalls(&mut status, folders.into_iter().collect(), hierarchy.version);
        status
    }

    /// Also chooses the cgroups to watch next: those that wait or work now, and then those that have done most.
    fn add_stalls(&mut self, status: &mut Status, mut cgroups: Vec<(String, PathBuf)>, version: Version) {
        let stalled = self.stalls.take();
        for (name, group) in &mut status.groups {
            group.treatment.stalled = stalled.get(name).copied();
        }
        cgroups.sort_by_cached_key(|(name, folder)| {
            let status::Group { traffic, treatment, .. } = &status.groups[name];
            let works = traffic.read_bytes_per_second + traffic.write_bytes_per_second > 0.0;
            let total = self.totals.get(folder).map(Traffic::bytes);
            std::cmp::Reverse((treatment.stalled > Some(0.0), works, total))
        });
        self.stalls.watch(cgroups, version);
    }

    /// The I/O since the last sample of each cgroup below the top that has ever done any.
    fn growth(&mut self, folders: Vec<PathBuf>, version: Version) -> Vec<(PathBuf, Traffic)> {
        let before = std::mem::take(&mut self.totals);
        for folder in folders.into_iter().skip(1) {
            let counters = Cgroup::open(&folder, version).and_then(|mut cgroup| cgroup.new_traffic());
            let counters = counters.ok().flatten().unwrap_or_default();
            let mut total = Traffic::default();
            self.disks
                .iter()
                .filter_map(|(disk, _)| counters.get(&disk.number))
                .for_each(|part| total += *part);
            self.totals.insert(folder, total);
        }
        let used = self.totals.iter().filter(|(_, total)| !total.is_empty());
        used.map(|(folder, total)| (folder.clone(), total.since(before.get(folder).unwrap_or(total))))
            .collect()
    }
}

fn set_speeds(traffic: &mut status::Traffic, speed: &Speed) {
    (traffic.read_bytes_per_second, traffic.read_iops) = (speed[Flow::ReadBytes], speed[Flow::Reads]);
    (traffic.write_bytes_per_second, traffic.write_iops) = (speed[Flow::WriteBytes], speed[Flow::Writes]);
}
