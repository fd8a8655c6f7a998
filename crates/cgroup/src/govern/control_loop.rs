//! The governor's loop: read the counters, step each disk's plan, write the limits.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use iofair_disk::DeviceNumber;
use iofair_names::Directory;

use super::layout::Layout;
use super::lost_traffic::{LostTraffic, chargeable};
use super::site::{SLICE, Site};
use super::stalls::Stalls;
use super::workers::{Suspects, Terms};
use super::{Health, MUCH_DIRTY_BYTES, REST_PER_WORK, Report, Rules, health};
use crate::kernel::Gauge;
use crate::tasks::number_after;
use crate::traffic::{Flow, Limits, Traffic};
use crate::tree::Id;

pub const STEP: Duration = SLICE;
/// With more cgroups than this, steps and sweeps are spaced by what they cost.
const FEW_CGROUPS: usize = 24;
const LONGEST_STEP: Duration = Duration::from_millis(700);
const SWEEP: Duration = Duration::from_secs(3);
const DYING_CHECK: Duration = Duration::from_millis(300);

pub struct ControlLoop {
    layout: Layout,
    health: Arc<Health>,
    lost_traffic: LostTraffic,
    stalls: Stalls,
    /// On v2 the kernel stops a writer at its cgroup's bound on dirty data, but by a count that is up to 2 s old unless
    /// somebody reads this file. What got past the bound meanwhile would be in everybody's way.
    memory: Option<Gauge>,
    /// Limits that wait for their place in the kernel's slice.
    pending: BTreeMap<(Id, DeviceNumber), Instant>,
    /// Those whose counters have moved since the last step.
    counted: BTreeSet<Id>,
    born: Instant,
    stepped_at: Instant,
    step_due: Instant,
    swept_at: Instant,
    reported_at: Instant,
    sweep_rest: Duration,
    checked_dying_at: Instant,
    suspects: Suspects,
    sets_only_caps: bool,
}

impl ControlLoop {
    pub fn new(layout: Layout, health: Arc<Health>) -> ControlLoop {
        let now = Instant::now();
        ControlLoop {
            layout,
            health,
            lost_traffic: LostTraffic::new(),
            stalls: Stalls::default(),
            memory: None,
            pending: BTreeMap::new(),
            counted: BTreeSet::new(),
            born: now,
            stepped_at: now,
            step_due: now,
            swept_at: now,
            reported_at: now,
            sweep_rest: Duration::ZERO,
            checked_dying_at: now,
            suspects: Suspects::Nobody,
            sets_only_caps: false,
        }
    }

    pub fn apply(&mut self, rules: Arc<Rules>) {
        self.memory = Gauge::open(rules.hierarchy.root.join("memory.stat")).ok();
        self.layout.apply(rules);
        self.step(Instant::now(), false);
    }

    pub fn names(&self) -> Arc<Directory> {
        self.layout.names.directory()
    }

    /// When it is readable, there is work.
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.layout.tree.watcher.source()
    }

    /// Does what is due, and returns when more will be.
    pub fn work(&mut self) -> Instant {
        let now = Instant::now();
        self.layout.hear(now).into_iter().for_each(|(id, parent)| self.limit_newborn(id, parent));
        if now >= self.step_due {
            self.step(now, false);
        }
        let due: Vec<_> = self.pending.iter().filter(|(_, at)| **at <= now).map(|(key, _)| *key).collect();
        due.into_iter().for_each(|(id, disk)| self.write(id, disk));
        let (is_v1, only_caps) = (self.layout.is_v1(), self.sets_only_caps);
        let Layout { disks, units, tree, workers, .. } = &mut self.layout;
        let terms = |id, disk| {
            let site: &Site = disks.sites.get(&disk)?;
            let dirtying_rate = site.plan.dirtying_rate(id).filter(|_| !only_caps);
            let is_outranked = is_v1 && !only_caps && dirtying_rate.is_none() && site.is_outranked(id);
            let ceiling = is_outranked.then(|| site.plan.load.write_ceiling());
            // A new cgroup can dirty a whole file before the plan hears of it.
            let newborn = units.get(id).filter(|_| !site.plan.tree().0.contains_key(&id));
            let limits =
                newborn.map_or_else(|| planned(site, id, only_caps), |it| tree.rules.caps(&it.ruling, disk));
            let is_counted = !is_v1 || site.is_counting || limits != Limits::default();
            Some(Terms { ceiling, device: &site.device, limits, dirtying_rate, is_counted })
        };
        let tasks_due = workers.poll(&terms, self.suspects);
        self.layout.workers.take_widened().into_iter().for_each(|(id, disk)| self.write(id, disk));
        self.pending.values().copied().chain(tasks_due).fold(self.step_due, Instant::min)
    }

    /// Until the plans know it, it has its groups' caps and its parent's limits.
    fn limit_newborn(&mut self, id: Id, parent: Option<Id>) {
        for disk in self.disk_numbers() {
            let Layout { units, tree, .. } = &self.layout;
            let Some(unit) = units.get(id).filter(|unit| !unit.applied.contains_key(&disk)) else { continue };
            let parent = parent.filter(|_| !unit.ruling.is_spared);
            let inherited = parent.and_then(|parent| self.written(parent, disk)).unwrap_or_default();
            self.write_limits(id, disk, tree.rules.caps(&unit.ruling, disk).tightest(&inherited));
        }
    }

    fn step(&mut self, now: Instant, must_sweep: bool) {
        let seconds = (now - std::mem::replace(&mut self.stepped_at, now)).as_secs_f64().max(1e-3);
        let (is_sweep, cpu_before) = (must_sweep || self.is_sweep_due(now), crate::cpu_time());
        self.count(now, is_sweep);
        self.charge_the_removed(now);
        let counting = crate::cpu_time() - cpu_before;
        let is_unknown = |site: &Site| site.fresh.keys().any(|id| !site.plan.tree().0.contains_key(id));
        self.layout.catch_up(now, self.layout.disks.sites.values().any(is_unknown));
        self.layout.removed.clear();
        let cpu_before = crate::cpu_time();
        let memory = self.memory.as_ref().and_then(|it| it.read().ok()).unwrap_or_default();
        let unwritten = ["file_dirty ", "file_writeback "].map(|key| number_after(&memory, key).unwrap_or(0));
        self.layout.follow_slowed_writers(unwritten.iter().sum::<u64>() > MUCH_DIRTY_BYTES);
        let Layout { disks, units, tree, .. } = &mut self.layout;
        self.stalls.sample(seconds, &mut disks.sites, units, tree.rules.hierarchy.version);
        self.step_plans(now, seconds);
        self.free_the_dying(now);
        let rest = (crate::cpu_time() - cpu_before + counting) * REST_PER_WORK;
        let (is_v1, has_watched) = (self.layout.is_v1(), self.layout.tree.rules.has_watched());
        let (sites, workers) = (&mut self.layout.disks.sites, &self.layout.workers);
        if is_sweep {
            if is_v1 {
                sites.values_mut().for_each(|site| site.find_first(|id| workers.has_processes(id)));
            }
            (self.swept_at, self.sweep_rest) = (now, rest.min(SWEEP));
            let suspects = |site: &Site| match site.unexplained_bytes > 0.02 * site.plan.load.speed.bytes() {
                true if has_watched && is_v1 && !site.is_counting => Suspects::Anybody,
                true if has_watched || site.plan.is_guarded() => Suspects::Uncounted,
                _ => Suspects::Nobody,
            };
            self.suspects = sites.values().map(suspects).max().unwrap_or(Suspects::Nobody);
            sites.values_mut().for_each(|site| site.unexplained_bytes = site.unexplained_bytes.min(0.0));
        }
        let active = self.layout.units.active(now);
        self.show_health(&active);
        // Limits on buffered writes are too slow to gain by steps that take the tenants' CPU.
        let lags = self.layout.disks.sites.values().any(|site| site.plan.lags());
        self.step_due =
            now + if active.len() > FEW_CGROUPS || lags { rest.clamp(STEP, LONGEST_STEP) } else { STEP };
    }

    /// A sweep reads the idle cgroups too.
    fn is_sweep_due(&self, now: Instant) -> bool {
        let (since, mut sites) = (now - self.swept_at, self.layout.disks.sites.values());
        self.layout.units.iter().len() <= FEW_CGROUPS
            || since > self.sweep_rest
                && sites.any(|site| site.unexplained_bytes > 0.0 || since > SWEEP && site.is_busy())
    }

    fn count(&mut self, now: Instant, is_sweep: bool) {
        let units = &self.layout.units;
        for id in if is_sweep { units.iter().map(|(id, _)| id).collect() } else { units.active(now) } {
            health::note_progress();
            let Some(unit) = self.layout.units.get_mut(id) else { continue };
            // One that has vanished goes at the next survey.
            for (disk, traffic) in unit.new_traffic().unwrap_or_default() {
                self.lost_traffic.note_counted(disk, &traffic);
                self.charge(id, disk, traffic, now);
            }
        }
        for (id, disk, traffic, passed_bytes) in self.layout.workers.take_traffic() {
            let Some(site) = self.layout.disks.sites.get_mut(&disk) else { continue };
            site.note_tasks(id, traffic, passed_bytes);
            self.layout.units.note_active(id, now);
        }
    }

    fn charge(&mut self, id: Id, disk: DeviceNumber, traffic: Traffic, now: Instant) {
        let Some(site) = self.layout.disks.sites.get_mut(&disk) else { return };
        site.is_counting = true;
        *site.fresh.entry(id).or_default() += self.layout.workers.reconcile(id, disk, traffic);
        self.layout.units.note_active(id, now);
        self.counted.insert(id);
    }

    fn charge_the_removed(&mut self, now: Instant) {
        if !self.layout.is_v1() {
            return;
        }
        for (disk, left_over) in self.lost_traffic.step(&self.layout.disks.sites) {
            let limited = self.layout.removed.iter().filter_map(|&id| Some((id, self.written(id, disk)?)));
            let limited: Vec<_> = limited.collect();
            for (id, limits) in &limited {
                let traffic = chargeable(&left_over.times(1.0 / limited.len() as f64), limits);
                if !traffic.is_empty() {
                    self.charge(*id, disk, traffic, now);
                    self.note_debt(*id, disk, &traffic, limits, now);
                }
            }
        }
    }

    fn note_debt(&mut self, id: Id, disk: DeviceNumber, traffic: &Traffic, limits: &Limits, now: Instant) {
        let Layout { units, tree, births, .. } = &mut self.layout;
        let Some(ruling) = units.get(id).map(|unit| &unit.ruling).filter(|it| !it.matches.is_empty()) else {
            return;
        };
        let seconds_at = |limits: &Limits| {
            let each =
                Flow::ALL.into_iter().filter_map(|flow| Some(traffic[flow] as f64 / limits[flow]? as f64));
            each.fold(0.0, f64::max)
        };
        // Only a cap is worth a wait, and a burst or a watermark may have raised it.
        births.add_debt(
            ruling.matches[0].inode,
            seconds_at(&tree.rules.caps(ruling, disk)).min(seconds_at(limits)),
            now,
        );
    }

    fn step_plans(&mut self, now: Instant, seconds: f64) {
        let (Layout { disks, units, births, .. }, mut changes) = (&mut self.layout, Vec::new());
        disks.sites.retain(|&disk, site| {
            health::note_progress();
            let stepped = site.step(seconds);
            if matches!(stepped, Ok(true)) {
                let applied = |id| units.get(id)?.applied.get(&disk);
                changes.extend(site.changes(applied).into_iter().map(|(id, phase)| (id, disk, phase)));
            }
            stepped.inspect_err(|_| log::info!("disk {} has gone", site.device.name)).is_ok()
        });
        let counted = std::mem::take(&mut self.counted);
        let mut renewed = births.end_trials(now, |id| counted.contains(&id));
        let is_unwatched = self.health.is_unwatched.load(Relaxed);
        if std::mem::replace(&mut self.sets_only_caps, is_unwatched) != is_unwatched {
            renewed = units.iter().map(|(id, _)| id).collect();
        }
        for disk in self.disk_numbers() {
            renewed.iter().for_each(|&id| self.write(id, disk));
        }
        for (id, disk, phase) in changes {
            match phase {
                Some(phase) => {
                    // One that is due already must not be put off again.
                    let due = self.next_in_slice(phase);
                    self.pending.entry((id, disk)).or_insert(due);
                }
                None => self.write(id, disk),
            }
        }
    }

    fn show_health(&self, active: &[Id]) {
        let is_sharing = |site: &Site| site.plan.sharing.is_limiting();
        self.health.is_sharing.store(self.layout.disks.sites.values().any(is_sharing), Relaxed);
        let is_member =
            |id: &Id| self.layout.units.get(*id).is_some_and(|unit| !unit.ruling.matches.is_empty());
        self.health.is_busy.store(active.iter().any(is_member), Relaxed);
    }

    fn disk_numbers(&self) -> Vec<DeviceNumber> {
        self.layout.disks.sites.keys().copied().collect()
    }

    fn next_in_slice(&self, phase: f64) -> Instant {
        let slices = self.born.elapsed().div_duration_f64(SLICE);
        self.born + SLICE.mul_f64((slices - phase).ceil() + phase)
    }

    fn written(&self, id: Id, disk: DeviceNumber) -> Option<Limits> {
        Some(self.layout.units.get(id)?.applied.get(&disk)?.planned)
    }

    fn write(&mut self, id: Id, disk: DeviceNumber) {
        self.pending.remove(&(id, disk));
        let limits = self.layout.disks.sites.get(&disk).and_then(|site| {
            let is_known = site.plan.tree().0.contains_key(&id);
            if is_known { Some(planned(site, id, self.sets_only_caps)) } else { self.written(id, disk) }
        });
        self.write_limits(id, disk, limits.unwrap_or_default());
    }

    fn write_limits(&mut self, id: Id, disk: DeviceNumber, limits: Limits) {
        let Layout { units, workers, births, .. } = &mut self.layout;
        units.limit(id, disk, limits, workers.widen(id, disk, births.part_of(id, limits)));
    }

    /// A killed process cannot go before its requests have passed the limit, so that is lifted for one step.
    fn free_the_dying(&mut self, now: Instant) {
        if now - self.checked_dying_at < DYING_CHECK {
            return;
        }
        self.checked_dying_at = now;
        let limited = self.layout.units.recently_limited(now);
        // With many, each gets a look in turn.
        let rounds = limited.len().div_ceil(FEW_CGROUPS / 3).max(1);
        let round = self.born.elapsed().div_duration_f64(DYING_CHECK) as usize % rounds;
        for id in limited.into_iter().skip(round).step_by(rounds) {
            if self.layout.units.get_mut(id).is_some_and(|unit| unit.has_newly_dying()) {
                for disk in self.disk_numbers() {
                    self.write_limits(id, disk, Limits::default());
                    self.pending.insert((id, disk), now + STEP);
                }
            }
        }
    }

    pub fn report(&mut self) -> Report {
        let now = Instant::now();
        // Somebody who asks every second can wait for the regular sweeps.
        let is_occasional = now - std::mem::replace(&mut self.reported_at, now) > SWEEP / 2;
        if is_occasional && now - self.stepped_at > STEP / 3 {
            self.step(now, true);
        }
        Report::of(&self.layout)
    }
}

fn planned(site: &Site, id: Id, only_caps: bool) -> Limits {
    if only_caps { site.plan.caps(id) } else { site.plan.limits(id) }
}
