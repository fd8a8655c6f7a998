//! The processes that have done I/O, from `/proc`. Without privileges, only the user's own can be seen.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use iofair::status::Status;
use iofair_cgroup::{Flow, Hierarchy, PerFlow, ProcessStat, Speed, TaskIo, Traffic, processes, subtree};
use serde::Serialize;

/// Its field names are those of `stat --tasks --json`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Task {
    pub pid: i32,
    pub name: String,
    pub group: Option<String>,
    /// Since it started, on all disks, with the children that it has waited for.
    pub read_bytes: u64,
    pub write_bytes: u64,
    pub held_seconds: Option<f64>,
    /// Of its cgroup.
    #[serde(skip)]
    pub folder: Option<PathBuf>,
    /// Bytes only, since the sample before.
    #[serde(skip)]
    pub speed: Speed,
    /// The cgroup of a child that it has just reaped, if that is another. Its speed is taken to be that child's.
    #[serde(skip)]
    pub speed_folder: Option<PathBuf>,
}

/// What `stat --json` and `top --json` print.
#[derive(Serialize)]
pub struct StatusWithTasks<'a> {
    #[serde(flatten)]
    pub status: &'a Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tasks: Option<&'a [Task]>,
}

pub struct Tasks {
    hierarchy: Option<Hierarchy>,
    known: BTreeMap<i32, (ProcessStat, Traffic)>,
    folders: BTreeMap<i32, PathBuf>,
    sampled: Option<Instant>,
}

impl Tasks {
    pub fn new() -> Self {
        Self {
            hierarchy: Hierarchy::find().ok(),
            known: BTreeMap::new(),
            folders: BTreeMap::new(),
            sampled: None,
        }
    }

    /// Those with the most bytes come first. Speeds are zero in the first sample.
    pub fn sample(&mut self) -> Vec<Task> {
        let seconds = self.sampled.replace(Instant::now()).map(|last| last.elapsed().as_secs_f64());
        let before = std::mem::replace(&mut self.known, read_all());
        let folders = self.hierarchy.iter().flat_map(|hierarchy| subtree(&hierarchy.root));
        let folders = folders
            .flat_map(|folder| processes(&folder).into_iter().map(move |pid| (pid, folder.clone())))
            .collect();
        let folders_before = std::mem::replace(&mut self.folders, folders);
        let heirs = heirs(&before, &self.known);
        let (counted, mut speed_folders) = (already_counted(&before, &heirs), BTreeMap::new());
        for (pid, heir) in heirs {
            let other =
                folders_before.get(&pid).filter(|&it| pid != heir && self.folders.get(&heir) != Some(it));
            speed_folders.extend(other.map(|folder| (heir, folder.clone())));
        }
        let tasks = self.known.iter().map(|(&pid, (stat, total))| {
            let growth = total.since(&counted.get(&pid).copied().unwrap_or_default());
            Task {
                pid,
                name: stat.name.clone(),
                read_bytes: total[Flow::ReadBytes],
                write_bytes: total[Flow::WriteBytes],
                folder: self.folders.get(&pid).cloned(),
                speed_folder: speed_folders.remove(&pid),
                speed: seconds.map(|seconds| growth.per(seconds)).unwrap_or_default(),
                ..Task::default()
            }
        });
        let mut tasks: Vec<_> = tasks.collect();
        tasks.sort_by_key(|task| std::cmp::Reverse(task.read_bytes + task.write_bytes));
        tasks
    }

    /// Moves what a daemon knows of them from its status.
    pub fn place(tasks: &mut [Task], status: &mut Status) {
        let held = std::mem::take(&mut status.held_tasks);
        let matches = status.groups.iter().filter(|(_, group)| !group.ended);
        let matches = matches.filter_map(|(name, group)| Some((group.cgroup.as_ref()?, name)));
        let matches: BTreeMap<&Path, _> = matches.map(|(folder, name)| (Path::new(folder), name)).collect();
        for task in tasks {
            let mut folders = task.folder.iter().flat_map(|folder| folder.ancestors());
            task.group = folders.find_map(|folder| matches.get(folder)).map(|name| (*name).clone());
            task.held_seconds = held.get(&task.pid).copied();
        }
    }
}

fn read_all() -> BTreeMap<i32, (ProcessStat, Traffic)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let read = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let counters = TaskIo::parse(&fs::read_to_string(entry.path().join("io")).ok()?);
        let bytes = PerFlow([counters.bytes[0], counters.bytes[1], 0, 0]);
        (!bytes.is_empty()).then(|| Some((pid, (ProcessStat::of(pid)?, bytes))))?
    };
    entries.filter_map(read).collect()
}

/// Whose counters now hold each earlier process's bytes: its own, or those of the ancestor to which the kernel has
/// handed them up.
fn heirs(
    before: &BTreeMap<i32, (ProcessStat, Traffic)>,
    now: &BTreeMap<i32, (ProcessStat, Traffic)>,
) -> BTreeMap<i32, i32> {
    let has_ended = |pid: &i32| {
        let born = |all: &BTreeMap<i32, (ProcessStat, _)>| all.get(pid).map(|(stat, _)| stat.born_seconds);
        born(before).is_some() && born(before) != born(now)
    };
    let heir = |&pid: &i32| {
        let line = std::iter::successors(Some(pid), |pid| Some(before.get(pid)?.0.parent));
        // The bound is for a loop of parents, which reused numbers could make.
        Some((pid, line.take(before.len() + 1).find(|pid| !has_ended(pid))?))
    };
    before.keys().filter_map(heir).collect()
}

/// What is old in each process's counters: its own earlier bytes, and those that it has inherited.
fn already_counted(
    before: &BTreeMap<i32, (ProcessStat, Traffic)>,
    heirs: &BTreeMap<i32, i32>,
) -> BTreeMap<i32, Traffic> {
    let mut counted = BTreeMap::<_, Traffic>::new();
    heirs.iter().for_each(|(pid, heir)| *counted.entry(*heir).or_default() += before[pid].1);
    counted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parent_does_not_seem_to_repeat_what_its_ended_children_did() {
        let process = |pid, parent, born_seconds, written| {
            let stat = ProcessStat { parent, born_seconds, ..ProcessStat::default() };
            (pid, (stat, PerFlow([0, written, 0, 0])))
        };
        let before = [process(2, 1, 1.0, 5), process(3, 2, 2.0, 70), process(4, 3, 3.0, 900)].into();
        let now = [process(2, 1, 1.0, 980), process(4, 1, 9.0, 1)].into();
        assert_eq!(already_counted(&before, &heirs(&before, &now)), [(2, PerFlow([0, 975, 0, 0]))].into());
    }
}
