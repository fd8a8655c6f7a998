//! The latest sample and a short history, in the orders that they can be shown in.

use std::collections::{BTreeMap, VecDeque};

use iofair::policy::lineage;
use iofair::status::{Group, Status, Traffic};

use crate::machine::Task;

const HISTORY_SAMPLES: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sort {
    Name,
    Rate,
    /// For tasks, which have no count of requests, bytes since they started.
    Iops,
    /// For tasks, time held.
    P99,
    /// Only for groups.
    Stall,
}

#[derive(Default)]
pub struct Figures {
    pub status: Status,
    pub tasks: Vec<Task>,
    /// Why the figures are the kernel's and not a daemon's.
    pub no_daemon: Option<String>,
    /// Each group's bytes a second, oldest first.
    pub history: BTreeMap<String, VecDeque<f64>>,
}

pub fn rate(traffic: &Traffic) -> f64 {
    traffic.read_bytes_per_second + traffic.write_bytes_per_second
}

pub fn iops(traffic: &Traffic) -> f64 {
    traffic.read_iops + traffic.write_iops
}

impl Figures {
    pub fn update(&mut self, status: Status, no_daemon: Option<String>) {
        self.history.retain(|name, _| status.groups.contains_key(name));
        for (name, group) in &status.groups {
            let history = self.history.entry(name.clone()).or_default();
            if history.len() == HISTORY_SAMPLES {
                history.pop_front();
            }
            history.push_back(rate(&group.traffic));
        }
        (self.status, self.no_daemon) = (status, no_daemon);
    }

    /// Only cgroups have them.
    pub fn has_stalls(&self) -> bool {
        self.status.groups.values().any(|group| group.treatment.stalled.is_some())
    }

    /// The tree from the top down, with siblings in the order asked for.
    pub fn groups(&self, sort: Sort) -> Vec<(&str, &Group)> {
        let all = &self.status.groups;
        let mut children = BTreeMap::<_, Vec<_>>::new();
        for (name, group) in all {
            let parent = lineage(name).skip(1).find(|ancestor| all.contains_key(*ancestor));
            children.entry(parent).or_default().push((name.as_str(), group));
        }
        let figure = |Group { traffic, treatment, .. }: &Group| match sort {
            Sort::Name => 0.0,
            Sort::Rate => rate(traffic),
            Sort::Iops => iops(traffic),
            Sort::P99 => traffic.p99_seconds.unwrap_or(0.0),
            Sort::Stall => treatment.stalled.unwrap_or(0.0),
        };
        let mut last_first = |parent| {
            let mut siblings = children.remove(&parent).unwrap_or_default();
            siblings.sort_by(|a, b| figure(b.1).total_cmp(&figure(a.1)));
            siblings.into_iter().rev()
        };
        let (mut pending, mut ordered): (Vec<_>, _) = (last_first(None).collect(), Vec::new());
        while let Some((name, group)) = pending.pop() {
            ordered.push((name, group));
            pending.extend(last_first(Some(name)));
        }
        ordered
    }

    pub fn tasks(&self, sort: Sort) -> Vec<&Task> {
        let mut tasks: Vec<_> = self.tasks.iter().collect();
        match sort {
            Sort::Name => tasks.sort_by_key(|task| (&task.name, task.pid)),
            Sort::Rate => tasks.sort_by(|a, b| b.speed.bytes().total_cmp(&a.speed.bytes())),
            // They come in this order.
            Sort::Iops => {}
            Sort::P99 | Sort::Stall => {
                tasks.sort_by(|a, b| b.held_seconds.unwrap_or(0.0).total_cmp(&a.held_seconds.unwrap_or(0.0)))
            }
        }
        tasks
    }
}
