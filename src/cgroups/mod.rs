//! The cgroups that a policy names, held against what this machine can enforce.

mod reach;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use iofair_cgroup::govern::{
    Match, MatchTable, OUTSIDERS, Pattern, Rule, Rules, Selection, open_for_test_reads,
};
use iofair_cgroup::{Hierarchy, Version, covered_disks};
use iofair_disk::{Device, Location, LookThreads, Topology, look_at};
use iofair_sched::{GroupSettings, Rates};
use rustix::fs::Access;
use serde_json::{Map, Value, json};

use self::reach::{Escapes, caps_writes, is_steered};
pub use self::reach::{steered_key, uncounted};
use crate::Usage;
use crate::policy::{Cgroups, Group, GroupKey, Mode, Policy, has_cap, lineage, match_settings};
use crate::status::Settings;

/// What is under the paths of the `disk` keys.
pub struct FoundDisks {
    /// Those on a mount that does not answer are missing.
    by_path: BTreeMap<PathBuf, Result<Vec<Device>, String>>,
    /// For the groups that have such a path: the disks that each has had so far. `None` makes it an error.
    pub earlier: Option<BTreeMap<String, Vec<Device>>>,
    pub is_whole: bool,
}

impl FoundDisks {
    /// It gives up on a mount that is silent for `patience`.
    pub fn look(policy: &Policy, patience: Duration) -> io::Result<(Self, LookThreads)> {
        let cgroups = policy.groups.values().filter_map(|group| group.cgroups.as_ref());
        let paths: Vec<_> = cgroups.flat_map(|cgroups| cgroups.disks.clone()).collect();
        let (topology, copy) = (Topology::system(), paths.clone());
        let mounts = topology.mounts();
        let look =
            move |index| covered_disks(&topology, &copy[index..=index]).map_err(|error| error.to_string());
        let (found, threads) = look_at(paths.clone(), &mounts, patience, look)?;
        let is_whole = found.iter().all(Option::is_some);
        let by_path = paths.into_iter().zip(found).filter_map(|(path, found)| Some((path, found?))).collect();
        Ok((Self { by_path, earlier: None, is_whole }, threads))
    }
}

/// What the governor is to do, and what it would find now.
pub struct CgroupCheck {
    pub rules: Rules,
    pub matches: Vec<Match>,
    pub warnings: Vec<String>,
}

impl CgroupCheck {
    /// Changes nothing. `None` if the policy names no cgroup. `locations` are the volumes', by name, where known.
    /// It waits for names for `name_patience`, and with no time at all asks for none.
    pub fn inspect(
        policy: &Policy,
        locations: &BTreeMap<String, Location>,
        found: &FoundDisks,
        name_patience: Duration,
    ) -> Result<Option<Self>, Usage> {
        let named =
            policy.groups.iter().filter_map(|(name, group)| Some((name, group, group.cgroups.as_ref()?)));
        let named: Vec<_> =
            named.map(|(name, group, cgroups)| CgroupGroup { policy, name, group, cgroups }).collect();
        let Some(first) = named.first() else { return Ok(None) };
        let hierarchy = policy.cgroup_root.as_deref().map_or_else(Hierarchy::find, Hierarchy::at);
        let hierarchy = hierarchy.map_err(|error| first.refuse("cgroup", error))?;
        let (mut warnings, mut governed) = (Vec::new(), Vec::new());
        for named in &named {
            let rule = named.rule(&hierarchy)?;
            governed.extend(named.disks(found, &mut warnings)?.map(|disks| (named, Rule { disks, ..rule })));
        }
        let (named, rules): (Vec<_>, _) = governed.into_iter().unzip();
        let groups = || policy.groups.iter().filter(|(_, group)| group.match_keys.is_none());
        let table = |(name, group): (&String, &Group)| {
            let keys = group.match_keys.as_ref()?.iter().map(|key| key.name().to_owned()).collect();
            let is_watched = group.mode.map(|_| policy.mode_of(name) == Mode::Watch);
            Some((name.clone(), MatchTable { settings: group.settings, keys, is_watched }))
        };
        let rules = Rules {
            groups: groups().map(|(name, group)| (name.clone(), group.settings)).collect(),
            watched: groups()
                .map(|(name, _)| name.clone())
                .filter(|it| policy.mode_of(it) == Mode::Watch)
                .collect(),
            watches_outsiders: policy.mode_of("") == Mode::Watch,
            tables: policy.groups.iter().filter_map(table).collect(),
            container_sockets: policy
                .container_sockets
                .as_ref()
                .map(|all| all.iter().map(Into::into).collect()),
            rules,
            spares_own_cgroup: !policy.volumes.is_empty(),
            hierarchy,
        };
        let selection = Selection::take(&rules, match_settings, name_patience);
        for (source, fault) in
            selection.sources.iter().filter_map(|(source, fault)| Some((source, fault.as_ref()?)))
        {
            warnings.push(format!("cannot get names from {source}: {fault}"));
        }
        let (escapes, mut told) = (Escapes::find(&Topology::system(), rules.hierarchy.version), Vec::new());
        for (index, (named, rule)) in named.iter().zip(&rules.rules).enumerate() {
            let matches: Vec<_> = selection.matches.iter().filter(|found| found.rule == index).collect();
            named.check_matches(&rules, &selection, &matches, &mut warnings)?;
            if !name_patience.is_zero() || !rule.needs_names() {
                warnings.extend(named.absences(&rules, &matches));
            }
            let every = || covered_disks(&Topology::system(), &[]).unwrap_or_default();
            let disks = if rule.disks.is_empty() { every() } else { rule.disks.clone() };
            named.check_disks(&disks)?;
            named.check_volumes(&disks, locations, &mut warnings)?;
            // What is true of the machine is said once, for the first group that it concerns.
            for sentence in
                [named.check_counters(&disks)?, escapes.of_group(&named.settings(), &rule.disks)].concat()
            {
                if !told.contains(&sentence) {
                    warnings.push(named.at("cgroup", &sentence));
                    told.push(sentence);
                }
            }
        }
        Ok(Some(Self { rules, matches: selection.matches, warnings }))
    }

    /// What `check` shows of a group's cgroups.
    pub fn facts(&self, group: &str) -> Vec<(&'static str, String)> {
        let Some(rule) = self.rules.rules.iter().find(|rule| rule.group == group) else { return Vec::new() };
        let patterns =
            rule.patterns.iter().map(|it| format!("{it} (in {})", self.rules.hierarchy.root.display()));
        let mut facts: Vec<_> = patterns.map(|pattern| ("cgroup", pattern)).collect();
        facts.extend(rule.selectors.iter().map(|it| (it.key.name(), it.text.clone())));
        facts.extend(self.matches_of(rule).map(|Match { path, owner, .. }| {
            let name = owner.as_ref().map(|it| format!(" ({})", it.name)).unwrap_or_default();
            ("match", format!("{}{name}", path.display()))
        }));
        facts.extend(rule.is_self_service.then(|| ("self-service", "true".to_owned())));
        let each = GroupKey::ALL.map(|key| (key.name(), key.show(&rule.each).join(" and ")));
        facts.extend(
            each.iter().filter(|it| !it.1.is_empty()).map(|(key, it)| ("each", format!("{key} {it}"))),
        );
        facts.extend(rule.disks.iter().map(|disk| ("disk", disk.to_string())));
        facts.extend(rule.disks.is_empty().then(|| ("disk", "every disk".to_owned())));
        facts
    }

    pub fn as_json(&self) -> Value {
        let describe = |rule: &Rule| {
            let matches: Vec<_> = self.matches_of(rule).map(|found| found.path.to_string_lossy()).collect();
            let disks: Vec<_> = rule.disks.iter().map(|disk| &disk.name).collect();
            let disks = (!disks.is_empty()).then_some(disks);
            let names: Vec<_> = self.matches_of(rule).map(|found| &found.name).collect();
            let (each, self_service) = (Settings::from(&rule.each), rule.is_self_service);
            let described = json!({"matches": matches, "children": names, "each": each, "self_service": self_service, "disks": disks});
            (rule.group.clone(), described)
        };
        let Hierarchy { root, version } = &self.rules.hierarchy;
        json!({
            "root": root.to_string_lossy(),
            "version": if *version == Version::V1 { 1 } else { 2 },
            "groups": self.rules.rules.iter().map(describe).collect::<Map<_, _>>(),
        })
    }

    fn matches_of(&self, rule: &Rule) -> impl Iterator<Item = &Match> {
        self.matches.iter().filter(|found| self.rules.rules[found.rule].group == rule.group)
    }
}

/// A group that names cgroups.
struct CgroupGroup<'a> {
    policy: &'a Policy,
    name: &'a str,
    group: &'a Group,
    cgroups: &'a Cgroups,
}

impl CgroupGroup<'_> {
    fn at(&self, key: &str, message: impl std::fmt::Display) -> String {
        let key = if key == "cgroup" { self.cgroups.key } else { key };
        self.policy.at(self.group.lines.of(key), format!("group {:?}: {message}", self.name))
    }

    fn refuse(&self, key: &str, message: impl std::fmt::Display) -> Usage {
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
    fn settings(&self) -> Vec<GroupSettings> {
        let above = lineage(self.name).filter_map(|name| Some(self.policy.groups.get(name)?.settings));
        above.chain([self.cgroups.each]).chain(self.tables().map(|(_, table)| table.settings)).collect()
    }

    fn rule(&self, hierarchy: &Hierarchy) -> Result<Rule, Usage> {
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
    fn disks(&self, found: &FoundDisks, warnings: &mut Vec<String>) -> Result<Option<Vec<Device>>, Usage> {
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

    fn check_matches(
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
    fn absences(&self, rules: &Rules, matches: &[&Match]) -> Vec<String> {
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

    fn check_disks(&self, disks: &[Device]) -> Result<(), Usage> {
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
    fn check_counters(&self, disks: &[Device]) -> Result<Vec<String>, Usage> {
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
    fn check_volumes(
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
