//! Finds the rules that name a cgroup, and what it is called and promised under each.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use iofair_names::{Directory, Key, Kind, Owner};
use iofair_sched::GroupSettings;

use super::branch::Branch;
use super::ruling::{Match, Ruling};
use super::{MatchTable, Rule, Rules};

/// Works out a match's settings, and says which of its owner's own settings it has turned down.
pub type MatchSettings = fn(&Rule, Option<&MatchTable>, Option<&Owner>) -> (GroupSettings, Vec<String>);

pub struct Matcher {
    pub directory: Arc<Directory>,
    match_settings: MatchSettings,
    /// Those of the groups, and of the matches by path.
    names: BTreeSet<String>,
    /// Those of the matches by a selector, each with its owner's kind and its cgroup.
    selected_names: BTreeMap<String, (Kind, u64)>,
}

impl Matcher {
    pub fn new(match_settings: MatchSettings) -> Matcher {
        Matcher {
            directory: Arc::default(),
            match_settings,
            names: BTreeSet::new(),
            selected_names: BTreeMap::new(),
        }
    }

    /// Forgets all matches by path. Returns the ruling on the top of the tree.
    pub fn start(&mut self, rules: &Rules) -> Ruling {
        self.names = rules.groups.keys().cloned().collect();
        Ruling { is_spared: self.directory.is_node, ..Ruling::default() }
    }

    pub fn forget(&mut self, found: &Match) {
        if !found.is_selected {
            self.names.remove(&found.name);
        }
    }

    /// Frees the names of the cgroups that are not among these.
    pub fn keep_names(&mut self, branches: &BTreeMap<u64, Branch>) {
        self.selected_names.retain(|_, (_, inode)| branches.contains_key(inode));
    }

    pub fn judge(&mut self, rules: &Rules, branch: &Branch, above: &Ruling) -> Ruling {
        let (owners, is_node) =
            (branch.place.owners(&self.directory, above.owner.as_deref()), self.directory.is_node);
        // Until the API server has told of a pod, it could be a critical one.
        let own_pod = || owners.iter().find(|it| it.kind == Kind::Pod).map_or(is_node, |it| it.is_critical);
        let is_critical = matches!(branch.place.key, Some(Key::Pod(_))).then(own_pod).or(above.is_critical);
        let is_spared = is_critical == Some(true) && (is_node || rules.selects(Kind::Pod));
        let (nearest_owner, mut own) = (owners.first().or(above.owner.as_ref()), Vec::new());
        for (index, rule) in rules.rules.iter().enumerate() {
            let pairs = rule.selectors.iter().flat_map(|it| owners.iter().map(move |owner| (it, owner)));
            let selected = pairs.filter(|(it, owner)| it.selects(owner)).max_by_key(|(it, _)| it.exactness());
            let patterns = rule.patterns.iter().zip(&branch.positions[index]);
            let pattern = patterns.filter(|(it, at)| it.is_complete(at)).map(|(it, _)| it);
            let pattern = pattern.max_by_key(|it| it.exactness());
            let name = match (selected, pattern) {
                (Some((_, owner)), _) => self.owners_name(rules, rule, owner, branch.folder.inode),
                (None, Some(pattern)) => {
                    let inside = rules.inside(&branch.folder);
                    self.unique_name(rule, pattern.label(&inside), &inside, branch.folder.inode)
                }
                (None, None) => None,
            };
            let Some(name) = name else { continue };
            let table = rules.tables.get(&name);
            let requester = owners.first().filter(|_| rule.is_self_service);
            let (settings, faults) = (self.match_settings)(rule, table, requester.map(|it| &**it));
            let found = Match {
                rule: index,
                group: rule.group.clone(),
                path: branch.folder.path.clone(),
                owner: selected.map(|(_, owner)| owner).or(nearest_owner).cloned(),
                settings,
                faults,
                is_watched: table.and_then(|it| it.is_watched).unwrap_or(rules.watched.contains(&rule.group)),
                is_selected: selected.is_some(),
                is_spared,
                inode: branch.folder.inode,
                name,
            };
            own.push((selected.map(|(it, _)| it.exactness()).max(pattern.map(|it| it.exactness())), found));
        }
        own.sort_by_key(|(exactness, _)| Reverse(*exactness));
        let own: Vec<_> = own.into_iter().map(|(_, found)| found).collect();
        // It would only show a second time, and take settings that do nothing.
        let is_beaten = |(index, found): &(usize, &Match)| {
            let is_covering = |better: &Match| rules.rules[better.rule].covers_all(&rules.rules[found.rule]);
            found.is_selected && own[..*index].iter().any(is_covering)
        };
        let own: Vec<_> =
            own.iter().enumerate().filter(|it| !is_beaten(it)).map(|(_, it)| Arc::new(it.clone())).collect();
        let inherited = above.matches.iter().filter(|it| own.iter().all(|own| own.rule != it.rule));
        let inherited: Vec<_> = inherited.cloned().collect();
        let matches: Vec<_> = own.into_iter().chain(inherited).collect();
        let last =
            matches.iter().position(|it| rules.rules[it.rule].disks.is_empty()).unwrap_or(matches.len());
        Ruling {
            owner: nearest_owner.cloned(),
            is_enforced: matches.iter().take(last + 1).any(|it| !it.is_watched),
            // On a node, what is no pod runs the node.
            is_spared: is_spared || is_node && is_critical.is_none() && matches.is_empty(),
            is_critical,
            matches,
        }
    }

    /// A container must not get a VM's settings, or give it its own, by having its name.
    fn owners_name(&mut self, rules: &Rules, rule: &Rule, owner: &Owner, inode: u64) -> Option<String> {
        let names = [String::new(), format!("{}:", owner.kind.name())]
            .map(|it| format!("{}/{it}{}", rule.group, owner.name));
        let is_free = |name: &String| {
            !rules.groups.contains_key(name)
                && self.selected_names.get(name).is_none_or(|(kind, _)| *kind == owner.kind)
        };
        let name = names.into_iter().find(is_free)?;
        self.selected_names.insert(name.clone(), (owner.kind, inode));
        Some(name)
    }

    fn unique_name(&mut self, rule: &Rule, label: String, inside: &str, inode: u64) -> Option<String> {
        let whole = format!(":{}", inside.replace('/', ":"));
        let numbered = (inode..).map(|number| format!("{whole}:{number}"));
        let mut names =
            [label, whole.clone()].into_iter().chain(numbered).map(|it| format!("{}/{it}", rule.group));
        names.find(|name| self.names.insert(name.clone()))
    }
}
