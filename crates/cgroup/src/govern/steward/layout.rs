//! Keeps the governor's disks, cgroups and trees in line with the machine and the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use iofair_disk::{Device, DeviceNumber, Topology};
use iofair_sched::{GroupSettings, Rates};

use super::{REST_PER_WORK, Steward};
use crate::govern::site::Site;
use crate::govern::unit::Unit;
use crate::govern::{Rule, Rules, Survey};
use crate::kernel::{Version, covered_disks, has_word, is_gone};
use crate::plan::{Id, Node, Role, Tree};
use crate::traffic::Limits;

/// However fast cgroups come and go, a new one is governed within this long and a step.
const LONGEST_SURVEY_GAP: Duration = Duration::from_millis(700);
/// Disks have no inotify.
const DISK_SEARCH: Duration = Duration::from_secs(2);
/// Limits are read back at most this often, since our own writes look like anybody's.
const VERIFY: Duration = Duration::from_millis(800);

#[derive(Default)]
pub struct Layout {
    /// Of groups and matches, by name.
    pub ids: BTreeMap<String, Id>,
    pub cgroups: BTreeMap<String, (PathBuf, GroupSettings)>,
    folders: BTreeSet<PathBuf>,
    last_id: Id,
    survey_due: Option<Instant>,
    survey_not_before: Option<Instant>,
    searched_disks_at: Option<Instant>,
    /// A short description of the machine's disks, which is cheaper to get than their topology.
    disks_seen: Vec<String>,
    rewritten: BTreeSet<PathBuf>,
    verified_at: Option<Instant>,
}

impl Steward {
    pub(super) fn follow_changes(&mut self, now: Instant) {
        let mut news = self.lookout.news();
        let has_passed = |time: Option<Instant>, gap| time.is_none_or(|time| now - time >= gap);
        if has_passed(self.layout.searched_disks_at, DISK_SEARCH) {
            self.layout.searched_disks_at = Some(now);
            news.tree_changed |= self.disks_have_changed() && self.find_disks();
        }
        if news.tree_changed || news.is_blind {
            self.layout.survey_due = self.layout.survey_not_before.or(Some(now));
        }
        if self.layout.survey_due.is_some_and(|due| now >= due) {
            self.survey(true);
        }
        self.layout.rewritten.append(&mut news.rewritten);
        self.layout
            .rewritten
            .extend(self.units.values().filter(|_| news.is_blind).map(|unit| unit.path.clone()));
        if has_passed(self.layout.verified_at, VERIFY) {
            self.layout.verified_at = Some(now);
            let rewritten = std::mem::take(&mut self.layout.rewritten);
            for unit in self.units.values_mut().filter(|unit| rewritten.contains(&unit.path)) {
                // It may have vanished, and a limit that cannot be written was complained of before.
                let _ = unit.verify(&mut self.record);
            }
        }
    }

    fn disks_have_changed(&mut self) -> bool {
        // The file lists every disk that has a size.
        let text = std::fs::read_to_string("/proc/partitions").unwrap_or_default();
        let seen: Vec<_> = text.lines().map(String::from).collect();
        std::mem::replace(&mut self.layout.disks_seen, seen) != self.layout.disks_seen
    }

    /// Returns whether the governed disks have changed.
    pub(super) fn find_disks(&mut self) -> bool {
        let Some(rules) = &self.rules else { return false };
        let topology = Topology::system();
        let named =
            rules.rules.iter().flat_map(|rule| &rule.disks).filter_map(|it| topology.device(it.number).ok());
        let mut devices: Vec<Device> = named.filter(|device| device.size_bytes > 0).collect();
        if rules.rules.iter().any(|rule| rule.disks.is_empty()) {
            devices.extend(covered_disks(&topology, &[]).unwrap_or_default());
        }
        let before: Vec<_> = self.sites.keys().copied().collect();
        self.sites.retain(|number, _| devices.iter().any(|device| device.number == *number));
        for device in devices {
            if !self.sites.contains_key(&device.number) {
                self.sites.extend(Some(device.number).zip(Site::open(device).ok()));
            }
        }
        let applied = self.units.iter().flat_map(|(id, unit)| unit.applied.keys().map(|disk| (*id, *disk)));
        for (id, disk) in applied.filter(|(_, disk)| !self.sites.contains_key(disk)).collect::<Vec<_>>() {
            self.write_limits(id, disk, Limits::default());
        }
        !self.sites.keys().eq(&before)
    }

    /// `are_newborn` says that cgroups not seen before have just been made, so all their I/O counts.
    pub(super) fn survey(&mut self, are_newborn: bool) {
        let Some(rules) = self.rules.clone() else { return };
        let cpu_before = crate::cpu_time();
        let watches = self.lookout.begin_survey();
        let survey = Survey::take(&rules, &mut |folder| self.lookout.watch(folder));
        self.lookout.end_survey(watches);
        if rules.hierarchy.version == Version::V2 {
            self.enable_controllers(&rules, &survey);
        }
        self.renew_units(&rules, &survey, are_newborn);
        self.name_nodes(&rules, &survey);
        let trees: Vec<_> = self.sites.keys().map(|&disk| self.tree(&rules, disk)).collect();
        for ((&disk, site), tree) in self.sites.iter_mut().zip(trees) {
            if !site.is_counting && rules.hierarchy.version == Version::V1 {
                let is_member = |id: &Id| tree.0.get(id).is_some_and(|node| node.role == Role::Member);
                site.is_counting = self
                    .units
                    .iter_mut()
                    .any(|(id, unit)| is_member(id) && unit.start_counting(disk).is_ok());
            }
            if *site.plan.tree() != tree {
                site.set_tree(tree);
            }
        }
        let guards =
            |settings: &GroupSettings| settings.latency.is_some() || settings.min != Rates::default();
        let has_guards = rules.groups.values().chain(rules.rules.iter().map(|rule| &rule.each)).any(guards);
        let is_followed = |unit: &Unit| {
            (unit.is_root() || rules.hierarchy.version == Version::V1)
                && (has_guards || !unit.matches.is_empty())
        };
        let followed = self.units.iter().filter(|(_, unit)| is_followed(unit));
        self.workers.follow(followed.map(|(id, unit)| (*id, unit.path.as_path(), unit.is_root())));
        let rest = ((crate::cpu_time() - cpu_before) * REST_PER_WORK).min(LONGEST_SURVEY_GAP);
        (self.layout.survey_due, self.layout.survey_not_before) = (None, Some(Instant::now() + rest));
    }

    /// The kernel charges buffered writes to a cgroup only if it has the memory controller too.
    fn enable_controllers(&mut self, rules: &Rules, survey: &Survey) {
        for parent in survey.parents(&rules.hierarchy.root) {
            for controller in ["io", "memory"] {
                let is_offered = has_word(&parent.join("cgroup.controllers"), controller);
                match if is_offered { self.record.enable(&parent, controller) } else { Ok(()) } {
                    Err(error) if !is_gone(&error) => {
                        self.complain(
                            &format!("cannot enable the {controller} controller below"),
                            &parent,
                            &error,
                        );
                    }
                    _ => {}
                }
            }
        }
    }

    fn renew_units(&mut self, rules: &Rules, survey: &Survey, are_newborn: bool) {
        let wanted: BTreeMap<_, _> = survey.units.iter().map(|(path, matches)| (path, matches)).collect();
        let stale = self
            .units
            .iter_mut()
            .filter_map(|(id, unit)| (!wanted.contains_key(&unit.path) || !unit.is_there()).then_some(*id));
        for id in stale.collect::<Vec<_>>() {
            let Some(mut unit) = self.units.remove(&id) else { continue };
            for disk in unit.applied.keys().copied().filter(|_| unit.is_there()).collect::<Vec<_>>() {
                let _ = unit.limit(disk, Limits::default(), Limits::default(), &mut self.record);
            }
        }
        let known: BTreeMap<_, _> = self.units.iter().map(|(id, unit)| (unit.path.clone(), *id)).collect();
        for (path, matches) in wanted {
            if let Some(unit) = known.get(path).and_then(|id| self.units.get_mut(id)) {
                unit.matches.clone_from(matches);
                continue;
            }
            let is_newborn = are_newborn && !self.layout.folders.contains(path);
            match Unit::open(path, rules.hierarchy.version, is_newborn) {
                Ok(mut unit) => {
                    unit.matches.clone_from(matches);
                    self.layout.last_id += 1;
                    self.units.insert(self.layout.last_id, unit);
                }
                Err(error) if !matches.is_empty() && path.exists() => {
                    self.complain("cannot govern", path, &error)
                }
                Err(_) => {}
            }
        }
        self.layout.folders = survey.folders.iter().cloned().collect();
    }

    fn name_nodes(&mut self, rules: &Rules, survey: &Survey) {
        let layout = &mut self.layout;
        let each = |found: &crate::govern::Match| {
            (found.name.clone(), (found.path.clone(), rules.rules[found.rule].each))
        };
        layout.cgroups = survey.matches.iter().map(each).collect();
        layout.ids.retain(|name, _| rules.groups.contains_key(name) || layout.cgroups.contains_key(name));
        for name in rules.groups.keys().chain(layout.cgroups.keys()) {
            if !layout.ids.contains_key(name) {
                layout.last_id += 1;
                layout.ids.insert(name.clone(), layout.last_id);
            }
        }
    }

    fn tree(&self, rules: &Rules, disk: DeviceNumber) -> Tree {
        let covers =
            |rule: &Rule| rule.disks.is_empty() || rule.disks.iter().any(|device| device.number == disk);
        let mut tree = Tree::default();
        let mut add = |name: &str, settings: GroupSettings| {
            let parent = name.rsplit_once('/').and_then(|(parent, _)| self.layout.ids.get(parent).copied());
            tree.0.insert(self.layout.ids[name], Node { parent, role: Role::Group, settings });
        };
        for rule in rules.rules.iter().filter(|rule| covers(rule)) {
            let lineage =
                std::iter::successors(Some(rule.group.as_str()), |name| Some(name.rsplit_once('/')?.0));
            lineage
                .filter_map(|name| rules.groups.get_key_value(name))
                .for_each(|(name, settings)| add(name, *settings));
        }
        let mut members = Vec::new();
        for (&id, unit) in &self.units {
            let found = unit.matches.iter().find(|found| covers(&rules.rules[found.rule]));
            found.inspect(|found| add(&found.name, rules.rules[found.rule].each));
            let role = if found.is_some() { Role::Member } else { Role::Outsider };
            let parent = found.map(|found| self.layout.ids[&found.name]);
            members.push((id, Node { parent, role, settings: GroupSettings::default() }));
        }
        tree.0.extend(members);
        tree
    }
}
