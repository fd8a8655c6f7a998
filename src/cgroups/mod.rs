//! The cgroups that a policy names, held against what this machine can enforce.

mod disks;
mod group;
mod reach;

use std::collections::BTreeMap;
use std::time::Duration;

use iofair_cgroup::govern::{Match, MatchTable, Rule, Rules, Selection};
use iofair_cgroup::{Hierarchy, Version, every_disk};
use iofair_disk::{Location, Topology};
use serde_json::{Map, Value, json};

pub use self::disks::FoundDisks;
use self::group::CgroupGroup;
use self::reach::Escapes;
pub use self::reach::{steered_key, uncounted};
use crate::Usage;
use crate::policy::{Group, GroupKey, Mode, Policy, match_settings};
use crate::status::Settings;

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
            let disks = if rule.disks.is_empty() { every_disk() } else { rule.disks.clone() };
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
