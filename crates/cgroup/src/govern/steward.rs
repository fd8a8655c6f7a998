//! The governor's loop: read the counters, step each disk's plan, write the limits.

mod layout;
mod lookout;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use iofair_disk::DeviceNumber;

use self::layout::Layout;
use self::lookout::Lookout;
use super::site::{SLICE, Site};
use super::unit::Unit;
use super::workers::Workers;
use super::{OUTSIDERS, Report, Rules};
use crate::kernel::{Record, is_gone};
use crate::plan::Id;
use crate::traffic::Limits;

const STEP: Duration = SLICE;
const SHORT_STEP: Duration = Duration::from_millis(30);
/// With more cgroups than this, steps and sweeps are spaced so that each kind takes 1/150 of a core.
const FEW_CGROUPS: usize = 24;
const REST_PER_WORK: u32 = 150;
const LONGEST_STEP: Duration = Duration::from_millis(700);
/// A cgroup is read at every step until it has been idle this long, and then only in sweeps.
const ACTIVE: Duration = Duration::from_secs(3);
const SWEEP: Duration = Duration::from_secs(3);
const DYING_CHECK: Duration = Duration::from_millis(300);

pub struct Steward {
    rules: Option<Rules>,
    layout: Layout,
    lookout: Lookout,
    sites: BTreeMap<DeviceNumber, Site>,
    units: BTreeMap<Id, Unit>,
    workers: Workers,
    closeups: Option<super::closeup::Closeups>,
    /// Limits that wait for their place in the kernel's slice.
    pending: BTreeMap<(Id, DeviceNumber), Instant>,
    born: Instant,
    stepped_at: Instant,
    step_due: Instant,
    swept_at: Instant,
    reported_at: Instant,
    sweep_rest: Duration,
    checked_dying_at: Instant,
    suspects_root: bool,
    /// Each complaint is logged once.
    complaints: BTreeSet<String>,
    // Last, so that tasks are released before the settings are restored.
    record: Record,
}

impl Steward {
    pub fn new(record: Record, holder: Command) -> Steward {
        let now = Instant::now();
        Steward {
            rules: None,
            layout: Layout::default(),
            lookout: Lookout::new(),
            sites: BTreeMap::new(),
            units: BTreeMap::new(),
            workers: Workers::new(holder),
            closeups: None,
            pending: BTreeMap::new(),
            born: now,
            stepped_at: now,
            step_due: now,
            swept_at: now,
            reported_at: now,
            sweep_rest: Duration::ZERO,
            checked_dying_at: now,
            suspects_root: false,
            complaints: BTreeSet::new(),
            record,
        }
    }

    pub fn apply(&mut self, rules: Rules) {
        self.closeups = Some(super::closeup::Closeups::new(&rules.hierarchy));
        self.rules = Some(rules);
        self.complaints.clear();
        self.find_disks();
        self.survey(false);
        self.step(Instant::now());
    }

    /// Does what is due, and returns when more will be.
    pub fn work(&mut self) -> Instant {
        let now = Instant::now();
        if now >= self.step_due {
            self.follow_changes(now);
            self.step(Instant::now());
        }
        let due: Vec<_> = self.pending.iter().filter(|(_, at)| **at <= now).map(|(key, _)| *key).collect();
        due.into_iter().for_each(|(id, disk)| self.write(id, disk));
        let terms = |id, disk| {
            self.sites
                .get(&disk)
                .map(|site| (&site.device, site.plan.limits(id), site.plan.is_slowed_writer(id)))
        };
        let tasks_due = self.workers.poll(&terms, self.suspects_root);
        self.workers.take_widened().into_iter().for_each(|(id, disk)| self.write(id, disk));
        self.pending.values().copied().chain(tasks_due).fold(self.step_due, Instant::min)
    }

    fn step(&mut self, now: Instant) {
        let seconds = (now - std::mem::replace(&mut self.stepped_at, now)).as_secs_f64().max(1e-3);
        let is_unexplained = self.sites.values().any(|site| site.unexplained_bytes > 0.0);
        let since_sweep = now - self.swept_at;
        // The short steps of a probe or a turn must take little CPU time from its owner.
        let is_sweep = self.units.len() <= FEW_CGROUPS && since_sweep >= STEP
            || since_sweep > self.sweep_rest.max(STEP)
                && (is_unexplained || since_sweep > SWEEP && self.sites.values().any(Site::is_busy));
        let cpu_before = crate::cpu_time();
        let read = self.count(now, is_sweep);
        let mut changes = Vec::new();
        if let Some(it) = &mut self.closeups {
            it.look(seconds, &mut self.sites, |id| Some(&self.units.get(&id)?.path));
        }
        self.sites.retain(|&disk, site| {
            let stepped = site.step(seconds);
            if matches!(stepped, Ok(true)) {
                let applied = |id| self.units.get(&id)?.applied.get(&disk);
                changes.extend(site.changes(applied).into_iter().map(|(id, phase)| (id, disk, phase)));
            }
            stepped.inspect_err(|_| log::info!("disk {} has gone", site.device.name)).is_ok()
        });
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
        self.free_the_dying(now);
        let rest = (crate::cpu_time() - cpu_before) * REST_PER_WORK;
        if is_sweep {
            (self.swept_at, self.sweep_rest) = (now, rest.min(SWEEP));
            let is_suspect = |site: &Site| {
                site.plan.is_guarded() && site.unexplained_bytes > 0.02 * site.plan.load.speed.bytes()
            };
            self.suspects_root = self.sites.values().any(is_suspect);
            self.sites.values_mut().for_each(|site| site.unexplained_bytes = site.unexplained_bytes.min(0.0));
        }
        let wanted = STEP;
        let rest = if read > FEW_CGROUPS { rest.min(LONGEST_STEP) } else { Duration::ZERO };
        self.step_due = now + wanted.max(rest.mul_f64(wanted.div_duration_f64(STEP)));
    }

    /// Reads the active cgroups' counters, or all. Returns how many are active.
    fn count(&mut self, now: Instant, all: bool) -> usize {
        let is_active = |unit: &Unit| unit.active_at.is_some_and(|time| now - time < ACTIVE);
        for (&id, unit) in self.units.iter_mut().filter(|(_, unit)| all || is_active(unit)) {
            // One that has vanished goes at the next survey.
            for (disk, traffic) in unit.new_traffic().unwrap_or_default() {
                let Some(site) = self.sites.get_mut(&disk) else { continue };
                *site.fresh.entry(id).or_default() += self.workers.reconcile(id, disk, traffic);
                unit.active_at = Some(now);
            }
        }
        for (id, disk, traffic, passed_bytes) in self.workers.take_traffic() {
            if let Some((site, unit)) = self.sites.get_mut(&disk).zip(self.units.get_mut(&id)) {
                site.note_passed(id, passed_bytes);
                *site.fresh.entry(id).or_default() += traffic;
                unit.active_at = Some(now);
            }
        }
        self.units.values().filter(|unit| is_active(unit)).count()
    }

    fn next_in_slice(&self, phase: f64) -> Instant {
        let slices = self.born.elapsed().div_duration_f64(SLICE);
        self.born + SLICE.mul_f64((slices - phase).ceil() + phase)
    }

    fn write(&mut self, id: Id, disk: DeviceNumber) {
        self.pending.remove(&(id, disk));
        let limits = self.sites.get(&disk).map(|site| site.plan.limits(id)).unwrap_or_default();
        self.write_limits(id, disk, limits);
    }

    fn write_limits(&mut self, id: Id, disk: DeviceNumber, limits: Limits) {
        let widened = self.workers.widen(id, disk, limits);
        let Some(unit) = self.units.get_mut(&id) else { return };
        if limits == Limits::default() && !unit.applied.contains_key(&disk) {
            return;
        }
        match unit.limit(disk, limits, widened, &mut self.record) {
            Err(error) if is_gone(&error) => drop(unit.applied.remove(&disk)),
            Err(error) => {
                let path = unit.path.clone();
                self.complain("cannot limit", &path, &error);
            }
            Ok(()) => {}
        }
    }

    /// A killed process cannot go before its requests have passed the limit, so that is lifted for one step.
    fn free_the_dying(&mut self, now: Instant) {
        if now - self.checked_dying_at < DYING_CHECK {
            return;
        }
        self.checked_dying_at = now;
        let is_recent = |unit: &Unit| unit.active_at.is_some_and(|time| now - time < 20 * ACTIVE);
        let mut limited: Vec<_> =
            self.units.iter_mut().filter(|(_, it)| !it.applied.is_empty() && is_recent(it)).collect();
        // With many, each gets a look in turn.
        let rounds = limited.len().div_ceil(FEW_CGROUPS / 3).max(1);
        let round = self.born.elapsed().div_duration_f64(DYING_CHECK) as usize % rounds;
        let mut freed = Vec::new();
        for (id, unit) in limited.iter_mut().skip(round).step_by(rounds) {
            unit.look_for_dying();
            // Only once: a process may be stuck for another reason.
            freed.extend(unit.applied.keys().filter(|_| unit.dying_looks == 2).map(|disk| (**id, *disk)));
        }
        for (id, disk) in freed {
            self.write_limits(id, disk, Limits::default());
            self.pending.insert((id, disk), now + STEP);
        }
    }

    fn complain(&mut self, what: &str, path: &Path, error: &io::Error) {
        let complaint = format!("{what} {}: {error}", path.display());
        if self.complaints.len() < 1000 && self.complaints.insert(complaint.clone()) {
            log::warn!("{complaint}");
        }
    }

    pub fn report(&mut self) -> Report {
        let now = Instant::now();
        // Somebody who asks every second can wait for the regular sweeps.
        let is_occasional = now - std::mem::replace(&mut self.reported_at, now) > SWEEP / 2;
        if is_occasional && now - self.stepped_at > SHORT_STEP {
            self.count(now, true);
            self.step(now);
        }
        let root = self.rules.as_ref().map(|rules| rules.hierarchy.root.clone()).unwrap_or_default();
        let name = |unit: &Unit| match unit.path.strip_prefix(&root).map(|path| path.to_string_lossy()) {
            Ok(path) if !path.is_empty() => format!("{OUTSIDERS}/{}", path.replace('/', ":")),
            _ => format!("{OUTSIDERS}/(root)"),
        };
        let outsiders: BTreeMap<_, _> = self.units.iter().map(|(id, unit)| (*id, name(unit))).collect();
        let names = self.layout.ids.iter().map(|(name, id)| (*id, name.clone())).collect();
        let disks: Vec<_> = self.sites.values().map(|site| site.report(&names, &outsiders)).collect();
        let shown = |path: &Path| path.to_string_lossy().into_owned();
        let cgroups = self
            .layout
            .cgroups
            .iter()
            .map(|(name, (path, settings))| (name.clone(), (shown(path), *settings)));
        let mut cgroups: BTreeMap<_, _> = cgroups.collect();
        for (id, name) in
            outsiders.iter().filter(|(_, name)| disks.iter().any(|it| it.groups.contains_key(*name)))
        {
            cgroups.insert(name.clone(), (shown(&self.units[id].path), Default::default()));
        }
        Report { disks, cgroups, held_tasks: self.workers.held_seconds() }
    }
}
