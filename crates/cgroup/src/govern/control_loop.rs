//! The governor's loop: read the counters, step each disk's plan, write the limits.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use iofair_disk::DeviceNumber;
use iofair_names::Directory;

use super::governed_disk::GovernedDisk;
use super::layout::Layout;
use super::limiter::{Suspects, Terms};
use super::lost_traffic::{LostTraffic, chargeable};
use super::stalls::Stalls;
use super::{Health, MUCH_DIRTY_BYTES, REST_PER_WORK, Report, Rules, health};
use crate::kernel::{KernelFile, SLICE, UnwrittenBytes};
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
    memory: Option<KernelFile>,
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
        self.memory = KernelFile::open(rules.hierarchy.root.join(UnwrittenBytes::FILE)).ok();
        self.layout.apply(rules);
        self.step(Instant::now(), false);
    }

    pub fn names(&self) -> Arc<Directory> {
        self.layout.names.directory()
    }

    /// When it is readable, there is work.
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.layout.tree.events.source()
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
        let Layout { disks, cgroups, tree, limiter, .. } = &mut self.layout;
        let terms = |id, disk| {
            let governed: &GovernedDisk = disks.by_number.get(&disk)?;
            let dirtying_rate = governed.plan.dirtying_rate(id).filter(|_| !only_caps);
            let is_outranked = is_v1 && !only_caps && dirtying_rate.is_none() && governed.is_outranked(id);
            let ceiling = is_outranked.then(|| governed.plan.load.write_ceiling());
            // A new cgroup can dirty a whole file before the plan hears of it.
            let newborn = cgroups.get(id).filter(|_| !governed.plan.tree().0.contains_key(&id));
            let limits = newborn
                .map_or_else(|| planned(governed, id, only_caps), |it| tree.rules.caps(&it.ruling, disk));
            let is_counted = !is_v1 || governed.is_counting || limits != Limits::default();
            Some(Terms { ceiling, device: &governed.device, limits, dirtying_rate, is_counted })
        };
        let tasks_due = limiter.poll(&terms, self.suspects);
        self.layout.limiter.take_widened().into_iter().for_each(|(id, disk)| self.write(id, disk));
        self.pending.values().copied().chain(tasks_due).fold(self.step_due, Instant::min)
    }

    /// Until the plans know it, it has its groups' caps and its parent's limits.
    fn limit_newborn(&mut self, id: Id, parent: Option<Id>) {
        for disk in self.disk_numbers() {
            let Layout { cgroups, tree, .. } = &self.layout;
            let Some(cgroup) = cgroups.get(id).filter(|cgroup| !cgroup.applied.contains_key(&disk)) else {
                continue;
            };
            let parent = parent.filter(|_| !cgroup.ruling.is_spared);
            let inherited = parent.and_then(|parent| self.written(parent, disk)).unwrap_or_default();
            self.write_limits(id, disk, tree.rules.caps(&cgroup.ruling, disk).tightest(&inherited));
        }
    }

    fn step(&mut self, now: Instant, must_sweep: bool) {
        let seconds = (now - std::mem::replace(&mut self.stepped_at, now)).as_secs_f64().max(1e-3);
        let (is_sweep, cpu_before) = (must_sweep || self.is_sweep_due(now), crate::cpu_time());
        self.count(now, is_sweep);
        self.charge_removed(now);
        let counting = crate::cpu_time() - cpu_before;
        let is_unknown = |governed: &GovernedDisk| {
            governed.fresh.keys().any(|id| !governed.plan.tree().0.contains_key(id))
        };
        self.layout.catch_up(now, self.layout.disks.by_number.values().any(is_unknown));
        self.layout.removed.clear();
        let cpu_before = crate::cpu_time();
        let memory = self.memory.as_ref().and_then(|it| it.read().ok()).unwrap_or_default();

        self.layout.follow_slowed_writers(UnwrittenBytes::parse(&memory).total() > MUCH_DIRTY_BYTES);
        let Layout { disks, cgroups, tree, .. } = &mut self.layout;
        self.stalls.sample(seconds, &mut disks.by_number, cgroups, tree.rules.hierarchy.version);
        self.step_plans(now, seconds);
        self.unlimit_killed(now);
        let rest = (crate::cpu_time() - cpu_before + counting) * REST_PER_WORK;
        let (is_v1, has_watched) = (self.layout.is_v1(), self.layout.tree.rules.has_watched());
        let (disks, limiter) = (&mut self.layout.disks.by_number, &self.layout.limiter);
        if is_sweep {
            if is_v1 {
                disks.values_mut().for_each(|governed| governed.find_first(|id| limiter.has_processes(id)));
            }
            (self.swept_at, self.sweep_rest) = (now, rest.min(SWEEP));
            let suspects = |governed: &GovernedDisk| match governed.unexplained_bytes
                > 0.02 * governed.plan.load.speed.bytes()
            {
                true if has_watched && is_v1 && !governed.is_counting => Suspects::Anybody,
                true if has_watched || governed.plan.is_guarded() => Suspects::Uncounted,
                _ => Suspects::Nobody,
            };
            self.suspects = disks.values().map(suspects).max().unwrap_or(Suspects::Nobody);
            disks
                .values_mut()
                .for_each(|governed| governed.unexplained_bytes = governed.unexplained_bytes.min(0.0));
        }
        let active = self.layout.cgroups.active(now);
        self.show_health(&active);
        // Limits on buffered writes are too slow to gain by steps that take the tenants' CPU.
        let lags = self.layout.disks.by_number.values().any(|governed| governed.plan.lags());
        self.step_due =
            now + if active.len() > FEW_CGROUPS || lags { rest.clamp(STEP, LONGEST_STEP) } else { STEP };
    }

    /// A sweep reads the idle cgroups too.
    fn is_sweep_due(&self, now: Instant) -> bool {
        let (since, mut disks) = (now - self.swept_at, self.layout.disks.by_number.values());
        self.layout.cgroups.iter().len() <= FEW_CGROUPS
            || since > self.sweep_rest
                && disks
                    .any(|governed| governed.unexplained_bytes > 0.0 || since > SWEEP && governed.is_busy())
    }

    fn count(&mut self, now: Instant, is_sweep: bool) {
        let cgroups = &self.layout.cgroups;
        for id in if is_sweep { cgroups.iter().map(|(id, _)| id).collect() } else { cgroups.active(now) } {
            health::note_progress();
            let Some(cgroup) = self.layout.cgroups.get_mut(id) else { continue };
            // One that has vanished goes at the next selection.
            for (disk, traffic) in cgroup.new_traffic().unwrap_or_default() {
                self.lost_traffic.note_counted(disk, &traffic);
                self.charge(id, disk, traffic, now);
            }
        }
        for (id, disk, traffic, passed_bytes) in self.layout.limiter.take_traffic() {
            let Some(governed) = self.layout.disks.by_number.get_mut(&disk) else { continue };
            governed.note_tasks(id, traffic, passed_bytes);
            self.layout.cgroups.note_active(id, now);
        }
    }

    fn charge(&mut self, id: Id, disk: DeviceNumber, traffic: Traffic, now: Instant) {
        let Some(governed) = self.layout.disks.by_number.get_mut(&disk) else { return };
        governed.is_counting = true;
        *governed.fresh.entry(id).or_default() += self.layout.limiter.reconcile(id, disk, traffic);
        self.layout.cgroups.note_active(id, now);
        self.counted.insert(id);
    }

    fn charge_removed(&mut self, now: Instant) {
        if !self.layout.is_v1() {
            return;
        }
        for (disk, left_over) in self.lost_traffic.step(&self.layout.disks.by_number) {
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
        let Layout { cgroups, tree, new_cgroups, .. } = &mut self.layout;
        let Some(ruling) = cgroups.get(id).map(|cgroup| &cgroup.ruling).filter(|it| !it.matches.is_empty())
        else {
            return;
        };
        let seconds_at = |limits: &Limits| {
            let each =
                Flow::ALL.into_iter().filter_map(|flow| Some(traffic[flow] as f64 / limits[flow]? as f64));
            each.fold(0.0, f64::max)
        };
        // Only a cap is worth a wait, and a burst or a watermark may have raised it.
        new_cgroups.add_debt(
            ruling.matches[0].inode,
            seconds_at(&tree.rules.caps(ruling, disk)).min(seconds_at(limits)),
            now,
        );
    }

    fn step_plans(&mut self, now: Instant, seconds: f64) {
        let (Layout { disks, cgroups, new_cgroups, .. }, mut changes) = (&mut self.layout, Vec::new());
        disks.by_number.retain(|&disk, governed| {
            health::note_progress();
            let stepped = governed.step(seconds);
            if matches!(stepped, Ok(true)) {
                let applied = |id| cgroups.get(id)?.applied.get(&disk);
                changes.extend(governed.changes(applied).into_iter().map(|(id, phase)| (id, disk, phase)));
            }
            stepped.inspect_err(|_| log::info!("disk {} has gone", governed.device.name)).is_ok()
        });
        let counted = std::mem::take(&mut self.counted);
        let mut renewed = new_cgroups.end_probations(now, |id| counted.contains(&id));
        let is_unsupervised = self.health.is_unsupervised.load(Relaxed);
        if std::mem::replace(&mut self.sets_only_caps, is_unsupervised) != is_unsupervised {
            renewed = cgroups.iter().map(|(id, _)| id).collect();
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
        let is_sharing = |governed: &GovernedDisk| governed.plan.sharing.is_limiting();
        self.health.is_sharing.store(self.layout.disks.by_number.values().any(is_sharing), Relaxed);
        let is_member =
            |id: &Id| self.layout.cgroups.get(*id).is_some_and(|cgroup| !cgroup.ruling.matches.is_empty());
        self.health.is_busy.store(active.iter().any(is_member), Relaxed);
    }

    fn disk_numbers(&self) -> Vec<DeviceNumber> {
        self.layout.disks.by_number.keys().copied().collect()
    }

    fn next_in_slice(&self, phase: f64) -> Instant {
        let slices = self.born.elapsed().div_duration_f64(SLICE);
        self.born + SLICE.mul_f64((slices - phase).ceil() + phase)
    }

    fn written(&self, id: Id, disk: DeviceNumber) -> Option<Limits> {
        Some(self.layout.cgroups.get(id)?.applied.get(&disk)?.planned)
    }

    fn write(&mut self, id: Id, disk: DeviceNumber) {
        self.pending.remove(&(id, disk));
        let limits = self.layout.disks.by_number.get(&disk).and_then(|governed| {
            let is_known = governed.plan.tree().0.contains_key(&id);
            if is_known { Some(planned(governed, id, self.sets_only_caps)) } else { self.written(id, disk) }
        });
        self.write_limits(id, disk, limits.unwrap_or_default());
    }

    fn write_limits(&mut self, id: Id, disk: DeviceNumber, limits: Limits) {
        let Layout { cgroups, limiter, new_cgroups, .. } = &mut self.layout;
        cgroups.limit(id, disk, limits, limiter.widen(id, disk, new_cgroups.part_of(id, limits)));
    }

    /// A killed process cannot go before its requests have passed the limit, so that is lifted for one step.
    fn unlimit_killed(&mut self, now: Instant) {
        if now - self.checked_dying_at < DYING_CHECK {
            return;
        }
        self.checked_dying_at = now;
        let limited = self.layout.cgroups.recently_limited(now);
        // With many, each gets a look in turn.
        let rounds = limited.len().div_ceil(FEW_CGROUPS / 3).max(1);
        let round = self.born.elapsed().div_duration_f64(DYING_CHECK) as usize % rounds;
        for id in limited.into_iter().skip(round).step_by(rounds) {
            if self.layout.cgroups.get_mut(id).is_some_and(|cgroup| cgroup.has_newly_dying()) {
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
        self.layout.report()
    }
}

fn planned(governed: &GovernedDisk, id: Id, only_caps: bool) -> Limits {
    if only_caps { governed.plan.caps(id) } else { governed.plan.limits(id) }
}
