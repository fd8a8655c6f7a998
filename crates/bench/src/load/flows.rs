//! fio's `flow`: the processes of one flow send requests in the ratio of their weights.

use std::collections::{BTreeMap, VecDeque};

use crate::job::Flow;

#[derive(Default)]
struct Members {
    /// Each process's requests so far, over its weight.
    progress: BTreeMap<usize, f64>,
    parked: Vec<usize>,
}

impl Members {
    fn least(&self) -> Option<f64> {
        self.progress.values().copied().reduce(f64::min)
    }
}

#[derive(Default)]
pub struct Flows(BTreeMap<u64, Members>);

impl Flows {
    /// A process joins, level with the slowest, when it first asks.
    pub fn is_ahead(&mut self, flow: Flow, process: usize) -> bool {
        let members = self.0.entry(flow.id).or_default();
        let least = members.least().unwrap_or(0.0);
        *members.progress.entry(process).or_insert(least) > least + 1.0 / flow.weight as f64
    }

    pub fn park(&mut self, flow: Flow, process: usize) {
        let parked = &mut self.0.entry(flow.id).or_default().parked;
        if !parked.contains(&process) {
            parked.push(process);
        }
    }

    /// Counts a request, and readies those that waited for it.
    pub fn advance(&mut self, flow: Flow, process: usize, ready: &mut VecDeque<usize>) {
        let members = self.0.entry(flow.id).or_default();
        members.progress.entry(process).and_modify(|progress| *progress += 1.0 / flow.weight as f64);
        ready.extend(members.parked.drain(..));
    }

    pub fn leave(&mut self, flow: Flow, process: usize, ready: &mut VecDeque<usize>) {
        self.0.entry(flow.id).or_default().progress.remove(&process);
        self.advance(flow, process, ready);
    }
}
