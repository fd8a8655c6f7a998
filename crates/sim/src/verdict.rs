//! Holds what a scenario's tenants got against what their weights promise.

use std::ops::Range;

use iofair_sched::Error;

use crate::{Bare, Group, Outcome, Scenario};

/// How a run kept its promises, as `lab/compare` counts them.
#[derive(Clone, Debug)]
pub struct Verdict {
    /// For each group with a client: its throughput over its share of what it gets from the bare disk.
    pub kept: Vec<f64>,
    pub total_mbps: f64,
    /// What taking turns by share would give, with no loss in switching.
    pub turns_mbps: f64,
}

impl Verdict {
    pub fn worst(&self) -> f64 {
        self.kept.iter().copied().fold(f64::INFINITY, f64::min)
    }
}

impl Scenario {
    /// What a group's client gets from the bare disk, alone.
    pub fn solo_mbps(&self, group: usize, seconds: &Range<f64>) -> Result<f64, Error> {
        let mut alone = self.clone();
        for (_, other) in alone.groups.iter_mut().enumerate().filter(|(index, _)| *index != group) {
            other.client = None;
        }
        Ok(alone.run(Box::<Bare>::default(), seconds.end)?.served[group].mbps(seconds))
    }

    /// A client's share by weight, if every client is active. Clients belong to groups with no children.
    fn share(&self, index: usize) -> f64 {
        let Group { parent, settings, .. } = &self.groups[index];
        let siblings = (0..self.groups.len()).filter(|&other| self.groups[other].parent == *parent);
        let weights: u32 = siblings
            .filter(|&other| self.is_used(other))
            .map(|other| self.groups[other].settings.weight)
            .sum();
        f64::from(settings.weight) / f64::from(weights) * parent.map_or(1.0, |parent| self.share(parent))
    }

    fn is_used(&self, index: usize) -> bool {
        let mut children = (0..self.groups.len()).filter(|&other| self.groups[other].parent == Some(index));
        self.groups[index].client.is_some() || children.any(|child| self.is_used(child))
    }

    /// Judges `outcome` over these seconds. Solo speeds come from runs half as long.
    pub fn judge(&self, outcome: &Outcome, seconds: &Range<f64>) -> Result<Verdict, Error> {
        let length = seconds.end - seconds.start;
        let solo_seconds = length / 6.0..length / 2.0;
        let mut verdict =
            Verdict { kept: Vec::new(), total_mbps: outcome.total_mbps(seconds), turns_mbps: 0.0 };
        for index in (0..self.groups.len()).filter(|&index| self.groups[index].client.is_some()) {
            let promise = self.share(index) * self.solo_mbps(index, &solo_seconds)?;
            verdict.kept.push(outcome.served[index].mbps(seconds) / promise);
            verdict.turns_mbps += promise;
        }
        Ok(verdict)
    }
}
