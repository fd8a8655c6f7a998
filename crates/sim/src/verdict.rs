//! Holds what a scenario's tenants got against what the policy promises, with no help from the scheduler.

use std::ops::Range;

use iofair_sched::{Error, Rate, Rates};

use crate::{Bare, Client, Group, Outcome, Scenario, Served};

/// What the policy leaves a group: whatever the others are promised, and beside a latency target.
const LIFELINE: f64 = 0.01;
const BESIDE_TARGET: f64 = 0.25;
const KEPT: f64 = 0.9;

/// How one client fared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Judged {
    pub group: usize,
    /// Its speed, as a part of what it gets from the bare disk.
    pub part: f64,
    /// That over what all the keys together promise it, give or take a request.
    pub kept: f64,
    /// The same with no scheduler.
    pub kept_uncontrolled: f64,
    /// Its slowest request, and the slowest that is not a stall.
    pub worst_ms: f64,
    pub bearable_ms: f64,
    /// Whether `share_kept` is what was measured. `None` if the status does not say.
    pub is_reported: Option<bool>,
}

#[derive(Clone, Debug, Default)]
pub struct Verdict {
    pub tenants: Vec<Judged>,
    pub total_mbps: f64,
    pub uncontrolled_mbps: f64,
    /// A cap or a latency target asks for throughput to be given up.
    pub is_limited: bool,
}

impl Verdict {
    pub fn least_kept(&self) -> f64 {
        self.tenants.iter().map(|tenant| tenant.kept).fold(f64::INFINITY, f64::min)
    }

    /// Above 1, somebody stalled.
    pub fn worst_wait(&self) -> f64 {
        self.tenants.iter().map(|tenant| tenant.worst_ms / tenant.bearable_ms).fold(0.0, f64::max)
    }

    /// The part of the throughput that is left, if everybody would have had its promise with no scheduler.
    pub fn unharmed(&self) -> Option<f64> {
        let is_needless = self.tenants.iter().all(|tenant| tenant.kept_uncontrolled >= 1.0);
        (is_needless && !self.is_limited).then(|| self.total_mbps / self.uncontrolled_mbps)
    }
}

/// A client's speed and p99 with the bare disk to itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Solo {
    pub mbps: f64,
    pub iops: f64,
    pub p99_ms: f64,
}

impl Solo {
    /// `rate` as a part of its speed, by each measure that is set.
    fn parts(&self, rate: Rate) -> impl Iterator<Item = f64> {
        let parts = [(rate.bytes_per_second, self.mbps * 1e6), (rate.iops, self.iops)];
        parts.into_iter().filter_map(|(rate, own)| Some(rate?.get() as f64 / own))
    }
}

/// Runs each kind of client alone, once.
pub(crate) struct Solos<'a> {
    pub scenario: &'a Scenario,
    pub seconds: Range<f64>,
    pub known: Vec<(Client, Solo)>,
}

impl Solos<'_> {
    pub fn of(&mut self, client: &Client) -> Result<Solo, Error> {
        let client = Client { becomes: None, present: Client::RAND.present, ..client.clone() };
        if let Some((_, solo)) = self.known.iter().find(|(other, _)| *other == client) {
            return Ok(*solo);
        }
        // The empty groups keep its region as large as it is among them.
        let mut groups = vec![Group::default(); self.scenario.groups.len()];
        groups[0].client = Some(client.clone());
        let alone = Scenario { groups, change: None, ..*self.scenario };
        let served = alone.run(Box::<Bare>::default(), self.seconds.end)?.served.swap_remove(0);
        let seconds = &self.seconds;
        // A flush counts as a request.
        let iops = served.iops(seconds) * if client.flushes { 2.0 } else { 1.0 };
        let solo = Solo { mbps: served.mbps(seconds), iops, p99_ms: served.p99_ms(seconds) };
        self.known.push((client, solo));
        Ok(solo)
    }
}

impl Scenario {
    /// What a group's client gets from the bare disk, alone.
    pub fn solo_mbps(&self, group: usize, seconds: &Range<f64>) -> Result<f64, Error> {
        let client = self.groups[group].client.as_ref().unwrap_or(&Client::RAND);
        Ok(Solos { scenario: self, seconds: seconds.clone(), known: Vec::new() }.of(client)?.mbps)
    }

    /// The seconds that count: after 3 of learning, and more of them on a slower disk.
    pub fn measured(&self) -> Range<f64> {
        let is_fast = self.device.link_mbps / self.device.slow > 1000.0;
        3.0..if self.device.seek_us > 0.0 {
            27.0
        } else if is_fast {
            8.0
        } else {
            15.0
        }
    }

    fn path(&self, index: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(index), |&index| self.groups[index].parent)
    }

    /// A group's part of its parent's share if every client is busy: among its class, or nothing beside a
    /// higher one, and by weight alone. Clients belong to groups with no children.
    fn parts_of_parent(&self, index: usize, used: &[bool]) -> [f64; 2] {
        let Group { parent, settings, .. } = &self.groups[index];
        let siblings = self.groups.iter().zip(used).filter(|(other, used)| **used && other.parent == *parent);
        let siblings = siblings.map(|(other, _)| &other.settings);
        let is_outranked = siblings.clone().any(|other| other.priority < settings.priority);
        let class = siblings.clone().filter(|other| other.priority == settings.priority);
        let part = |weights: u32| f64::from(settings.weight) / f64::from(weights);
        [
            if is_outranked { 0.0 } else { part(class.map(|it| it.weight).sum()) },
            part(siblings.map(|it| it.weight).sum()),
        ]
    }

    /// Judges `outcome` over these seconds. Floors and caps must be set for both directions together.
    pub fn judge(&self, outcome: &Outcome, seconds: &Range<f64>) -> Result<Verdict, Error> {
        let length = seconds.end - seconds.start;
        let mut solos = Solos { scenario: self, seconds: length / 12.0..length / 2.0, known: Vec::new() };
        let clients =
            || self.groups.iter().enumerate().filter_map(|(index, it)| Some((index, it.client.as_ref()?)));
        let (mut used, mut floors) = (vec![false; self.groups.len()], vec![0.0; self.groups.len()]);
        for (index, client) in clients() {
            self.path(index).for_each(|group| used[group] = true);
            floors[index] =
                solos.of(client)?.parts(self.groups[index].settings.min.total).fold(0.0, f64::max).min(1.0);
        }
        let parts: Vec<_> = (0..used.len()).map(|index| self.parts_of_parent(index, &used)).collect();
        let (all_floors, uncontrolled) =
            (floors.iter().sum::<f64>(), self.run(Box::<Bare>::default(), seconds.end)?);
        let mut verdict = Verdict {
            tenants: Vec::new(),
            total_mbps: outcome.total_mbps(seconds),
            uncontrolled_mbps: uncontrolled.total_mbps(seconds),
            is_limited: self
                .groups
                .iter()
                .any(|it| it.settings.max != Rates::default() || it.settings.latency.is_some()),
        };
        for (index, client) in clients() {
            let has_target = |other: usize| other != index && self.groups[other].settings.latency.is_some();
            let pace = if clients().any(|(other, _)| has_target(other)) { BESIDE_TARGET } else { 1.0 };
            let [share, weight_share] =
                [0, 1].map(|kind| self.path(index).map(|group| parts[group][kind]).product::<f64>());
            let (nominal, left) = (share.max(LIFELINE * weight_share), 1.0 - all_floors + floors[index]);
            let due =
                (share * left * pace).max(LIFELINE * weight_share).max(floors[index] / all_floors.max(1.0));
            // Means over its phases: what it got with and without a scheduler, what it was owed, and one request.
            let ([mut part, mut bare, mut owed, mut by_weight, mut slack], mut p99_ms) = ([0.0; 5], 0.0f64);
            for (client, phase) in phases(client, seconds) {
                let (solo, weight) = (solos.of(&client)?, (phase.end - phase.start) / length);
                let (mut within, mut cap) = (1.0, f64::INFINITY);
                for group in self.path(index) {
                    cap = solo
                        .parts(self.groups[group].settings.max.total)
                        .fold(cap, |cap, it| cap.min(it * within));
                    within *= parts[group][0].max(LIFELINE * parts[group][1]);
                }
                let got = |served: &Served| weight * served.mbps(&phase) / solo.mbps;
                (part, bare) = (part + got(&outcome.served[index]), bare + got(&uncontrolled.served[index]));
                (owed, by_weight) = (owed + weight * due.min(cap), by_weight + weight * nominal.min(cap));
                (slack, p99_ms) = (
                    slack + if client.flushes { 2.0 } else { 1.0 } / (solo.iops * length),
                    p99_ms.max(solo.p99_ms),
                );
            }
            let presence: f64 =
                phases(client, seconds).map(|(_, phase)| (phase.end - phase.start) / length).sum();
            let unnoticed_ms = if self.device.seek_us > 0.0 { 600.0 } else { 60.0 };
            verdict.tenants.push(Judged {
                group: index,
                part,
                kept: (part + slack) / owed,
                kept_uncontrolled: bare / owed,
                worst_ms: outcome.served[index].worst_ms(seconds),
                bearable_ms: (1.5 * uncontrolled.served[index].worst_ms(seconds))
                    .max(2.0 * p99_ms * presence / owed)
                    .max(unnoticed_ms),
                is_reported: outcome.groups[index]
                    .share_kept
                    .map(|said| said == (part + slack >= KEPT * by_weight)),
            });
        }
        Ok(verdict)
    }
}

/// The loads that a client has within these seconds, and when.
fn phases(client: &Client, seconds: &Range<f64>) -> impl Iterator<Item = (Client, Range<f64>)> {
    let (start, end) = (seconds.start.max(client.present.start), seconds.end.min(client.present.end));
    let (change, next) =
        client.becomes.map_or((end, client), |(second, next)| (second.clamp(start, end), next));
    let Client { request_bytes, size_factors, sequential, writes, trims, .. } = *next;
    let later = Client { request_bytes, size_factors, sequential, writes, trims, ..client.clone() };
    [(client.clone(), start..change), (later, change..end)].into_iter().filter(|(_, phase)| !phase.is_empty())
}
