//! One group's cgroups and disks: its rule for the governor, and why this machine cannot enforce that.

use std::collections::BTreeMap;
use std::path::Path;

use iofair_cgroup::govern::{Match, OUTSIDERS, Pattern, Rule, Rules, Selection, open_for_test_reads};
use iofair_cgroup::{Hierarchy, Version};
use iofair_disk::{Device, Location};
use iofair_sched::{GroupSettings, Rates};
use rustix::fs::Access;

use super::disks::FoundDisks;
use super::reach::{caps_writes, is_steered, steered_key, uncounted};
use crate::Usage;
use crate::policy::{Cgroups, Group, GroupKey, Mode, Policy, has_cap, lineage};

/// A group that names cgroups.
pub(super) struct CgroupGroup<'a> {
    pub policy: &'a Policy,
    pub name: &'a str,
    pub group: &'a Group,
    pub cgroups: &'a Cgroups,
}

impl CgroupGroup<'_> {
    pub fn at(&self, key: &str, message: impl std::fmt::Display) -> String {
        let key = if key == "cgroup" { self.cgroups.key } else { key };
        self.policy.at(self.group.lines.of(key), format!("group {:?}: {message}", self.name))
    }

    pub fn refuse(&self, key: &str, message: impl std::fmt::Display) -> Usage {
        Usage(self.at(key, message))
    }

    /// The tables of its matches.
    fn tables(&self) -> impl Iterator<Item = (&String, &Group)> {
        let tables = self.policy.groups.iter().filter(|(_, group)| group.match_keys.is_some());
        let is_real = |name: &&str| self.policy.groups.get(*name).is_some_and(|it| it.match_keys.is_none());
        tables.filter(move |(name, _)| lineage(name).find(is_real) == Some(self.name))
    }

    fn is_enforced(&self) -> bool {
        let mut names = self.tables().map(|(name, _)| name.as_str()).chain([self.name]);
        names.any(|name| self.policy.mode_of(name) == Mode::Enforce)
    }

    /// All that may apply to one of its cgroups.
    pub fn settings(&self) -> Vec<GroupSettings> {
        let above = lineage(self.name).filter_map(|name| Some(self.policy.groups.get(name)?.settings));
        above.chain([self.cgroups.each]).chain(self.tables().map(|(_, table)| table.settings)).collect()
    }

    pub fn rule(&self, hierarchy: &Hierarchy) -> Result<Rule, Usage> {
        if lineage(self.name).any(|name| name == OUTSIDERS) {
            return Err(self.refuse("cgroup", "that name stands for the cgroups in no group; choose another"));
        }
        let parse =
            |typed: &String| Pattern::parse(typed, hierarchy).map_err(|why| self.refuse("cgroup", why));
        let patterns = self.cgroups.patterns.iter().map(parse).collect::<Result<_, _>>()?;
        let Cgroups { selectors, is_self_service, each, .. } = self.cgroups.clone();
        Ok(Rule {
            group: self.name.to_owned(),
            patterns,
            selectors,
            is_self_service,
            each,
            disks: Vec::new(),
        })
    }

    /// Empty for every disk. `None` while they are not known.
    pub fn disks(
        &self,
        found: &FoundDisks,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Vec<Device>>, Usage> {
        let (mut disks, mut silent) = (Vec::new(), None);
        for path in &self.cgroups.disks {
            match found.by_path.get(path) {
                Some(Ok(devices)) => disks.extend(devices.iter().cloned()),
                Some(Err(error)) => {
                    let why = format!("disk {error}; name a path on a block device, or use `iofair run`");
                    return Err(self.refuse("disk", why));
                }
                None => silent = Some(format!("disk {path:?} is on a disk or mount that does not answer")),
            }
        }
        if let Some(silent) = silent {
            let earlier = found.earlier.as_ref().ok_or_else(|| self.refuse("disk", &silent))?;
            disks.extend(earlier.get(self.name).into_iter().flatten().cloned());
            let meanwhile =
                if disks.is_empty() { "is not governed" } else { "is governed on the disks that are known" };
            warnings.push(self.at("disk", format!("{silent}; until it does, the group {meanwhile}")));
            if disks.is_empty() {
                return Ok(None);
            }
        }
        disks.sort_by_key(|device| device.number);
        disks.dedup_by_key(|device| device.number);
        Ok(Some(disks))
    }

    pub fn check_matches(
        &self,
        rules: &Rules,
        selection: &Selection,
        matches: &[&Match],
        warnings: &mut Vec<String>,
    ) -> Result<(), Usage> {
        let Hierarchy { root, version } = &rules.hierarchy;
        let faults =
            matches.iter().flat_map(|found| found.faults.iter().map(move |fault| (&found.name, fault)));
        warnings.extend(faults.map(|(name, fault)| format!("group {name:?}: {fault}")));
        if !self.is_enforced() {
            return Ok(());
        }
        let matches: Vec<_> = matches.iter().filter(|found| !found.is_watched).collect();
        let is_open = |path: &Path| rustix::fs::access(path, Access::WRITE_OK).is_ok();
        let file = if *version == Version::V1 { "blkio.throttle.read_bps_device" } else { "io.max" };
        let limits = matches.iter().map(|found| found.path.join(file)).filter(|path| path.exists());
        let mut needed: Vec<_> = limits.collect();
        needed.extend(needed.is_empty().then(|| root.clone()));
        if let Some(path) = needed.iter().find(|path| !is_open(path)) {
            let way_out = "run iofair as root with the cgroups mounted read-write, or set cgroup-root to a \
                           cgroup that is delegated to this user";
            return Err(self.refuse("cgroup", format!("cannot write {path:?}; {way_out}")));
        }
        if let Some((found, above)) =
            matches.iter().find_map(|it| Some((it, selection.obstacle(&rules.hierarchy, it)?)))
        {
            let why = format!(
                "{:?} cannot have the io controller while {above:?} has processes of its own; move them to a \
                 child cgroup, or name {above:?} itself",
                found.path
            );
            return Err(self.refuse("cgroup", why));
        }
        if !matches.is_empty()
            && *version == Version::V2
            && !iofair_cgroup::has_word(&root.join("cgroup.controllers"), "memory")
        {
            let why = "the kernel cannot charge buffered writes to its cgroups; enable the memory controller";
            if caps_writes(&self.settings()) {
                return Err(self.refuse("cgroup", format!("{why}, or cap only reads")));
            }
            warnings.push(self.at("cgroup", why));
        }
        if let Some(own) =
            selection.spared.as_ref().filter(|own| matches.iter().any(|it| own.starts_with(&it.path)))
        {
            warnings
                .push(self.at("cgroup", format!("{own:?} is not limited, as iofair serves volumes from it")));
        }
        Ok(())
    }

    /// Warns of what it names and does not find.
    pub fn absences(&self, rules: &Rules, matches: &[&Match]) -> Vec<String> {
        let Hierarchy { root, version } = &rules.hierarchy;
        if matches.is_empty() {
            let may_be_unit = *version == Version::V1 && ["cgroup", "unit"].contains(&self.cgroups.key);
            let hint =
                if may_be_unit { " (on cgroup v1, a systemd unit needs IOAccounting=yes)" } else { "" };
            return vec![self.at("cgroup", format!("no cgroup in {root:?} matches yet{hint}"))];
        }
        let unmatched = self.tables().filter(|(name, _)| matches.iter().all(|found| found.name != **name));
        let warning = |(name, table): (&String, &Group)| {
            self.policy.at(
                table.lines.table.clone(),
                format!("group {name:?}: it has no members until a match has its name"),
            )
        };
        unmatched.map(warning).collect()
    }

    pub fn check_disks(&self, disks: &[Device]) -> Result<(), Usage> {
        if disks.is_empty() {
            return Err(self.refuse("cgroup", "no block device shows in /sys/block; mount sysfs"));
        }
        if self.settings().iter().all(|settings| settings.latency.is_none()) {
            return Ok(());
        }
        let mut errors: Vec<_> = disks.iter().filter_map(|disk| open_for_test_reads(disk).err()).collect();
        let is_refused = errors.len() == disks.len() || !self.cgroups.disks.is_empty();
        errors.pop().filter(|_| is_refused).map_or(Ok(()), |error| {
            let why = format!("a latency target needs test reads: {error}; allow them, or remove the target");
            Err(self.refuse("latency", why))
        })
    }

    /// Returns warnings, unless both the disk and a key that it cannot keep were asked for by name.
    pub fn check_counters(&self, disks: &[Device]) -> Result<Vec<String>, Usage> {
        let all = self.settings();
        let key = all.iter().find_map(steered_key);
        let faults =
            if is_steered(&all) { uncounted(key.unwrap_or(GroupKey::Weight), disks) } else { Vec::new() };
        match faults.first().zip(key).filter(|_| !self.cgroups.disks.is_empty()) {
            Some((fault, key)) => Err(self.refuse(key.name(), fault)),
            None => Ok(faults),
        }
    }

    /// Volumes and cgroups are scheduled apart, so no cap or floor can cover both on one disk.
    pub fn check_volumes(
        &self,
        disks: &[Device],
        locations: &BTreeMap<String, Location>,
        warnings: &mut Vec<String>,
    ) -> Result<(), Usage> {
        let governed = Location { filesystem: None, devices: disks.to_vec() };
        let shared = self.policy.volumes.iter().filter_map(|volume| {
            let location = locations.get(&volume.image.name)?;
            let disk = location.disks().into_iter().find(|disk| governed.disks().contains(disk))?;
            Some((volume, disk.name.clone()))
        });
        for (count, (volume, disk)) in shared.enumerate() {
            let is_summed = |name: &&str| {
                let settings = &self.policy.groups[*name].settings;
                lineage(&volume.group).any(|its| its == *name)
                    && (has_cap(settings) || settings.min != Rates::default())
            };
            let volume = &volume.image.name;
            if let Some(group) = lineage(self.name).find(is_summed) {
                let why = format!(
                    "its cgroups and volume {volume:?} are both on {disk} under the cap or floor of {group:?}, \
                     which cannot cover both; give them separate groups"
                );
                return Err(self.refuse("cgroup", why));
            }
            warnings.extend((count == 0).then(|| {
                self.at("cgroup", format!(
                    "{disk} also holds volume {volume:?}; caps hold on both, but other promises only among \
                     volumes and among cgroups, so cap one side to protect the other"
                ))
            }));
        }
        Ok(())
    }
}
