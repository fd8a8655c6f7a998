//! A change by `set`, to one group or to the whole policy's mode.

use std::collections::{BTreeMap, BTreeSet};

use iofair_cgroup::govern::OUTSIDERS;
use iofair_sched::GroupSettings;

use super::edit::{rewrite, rewrite_top, toml_value};
use super::known::CGROUP_KEYS;
use super::rules::{Lack, lack};
use super::{Edit, Group, GroupKey, Line, Mode, Policy, Sources, contradiction, lineage};
use crate::Usage;
use crate::text::{keyword, suggest};

/// New values for some of a group's keys. No values mean the default, which for a match is that of `each`.
#[derive(Debug)]
pub struct Change {
    /// Empty for the whole policy.
    group: String,
    values: BTreeMap<GroupKey, Vec<String>>,
    mode: Option<Option<Mode>>,
}

impl Change {
    /// Reads `KEY=VALUE` words. A value may be written as in the file, or bare.
    pub fn parse(group: &str, assignments: &[String]) -> Result<Self, Usage> {
        let mut change = Self { group: group.to_owned(), values: BTreeMap::new(), mode: None };
        for assignment in assignments {
            let (typed, value) = assignment.split_once('=').ok_or_else(|| {
                Usage(format!("{assignment:?} is not KEY=VALUE; write a word such as max=50MB/s"))
            })?;
            let bare =
                Some(value.replace(['[', ']', '"', '\''], "").trim().to_owned()).filter(|it| !it.is_empty());
            match (GroupKey::find(typed), keyword(typed)) {
                (Some(key), _) if group.is_empty() => {
                    let example = format!("iofair set GROUP {assignment}");
                    return Err(Usage(format!("{} belongs to a group; write {example:?}", key.name())));
                }
                (Some(key), _) => change.values.entry(key).or_default().extend(bare),
                (None, key) if key == Mode::KEY => {
                    let mode = bare.as_deref().map(Mode::parse).transpose();
                    change.mode = Some(mode.map_err(|why| change.refuse(format!("mode {why}")))?);
                }
                (None, key) if CGROUP_KEYS.contains(&key.as_str()) => {
                    return Err(Usage(format!(
                        "set cannot change {key}; edit the policy file and run iofair reload"
                    )));
                }
                (None, key) => {
                    let known = [&GroupKey::ALL.map(GroupKey::name)[..], &[Mode::KEY]].concat();
                    return Err(Usage(format!("unknown key {typed:?}; {}", suggest(&key, &known))));
                }
            }
        }
        change.apply_to(&mut Default::default())?;
        Ok(change)
    }

    pub fn group(&self) -> &str {
        &self.group
    }

    /// `None` stands for `mode`.
    pub fn keys(&self) -> impl Iterator<Item = Option<GroupKey>> {
        self.values.keys().copied().map(Some).chain(self.mode.map(|_| None))
    }

    fn apply_to(&self, settings: &mut GroupSettings) -> Result<(), Usage> {
        self.values.iter().try_for_each(|(key, values)| {
            key.apply(settings, values).map_err(|error| self.refuse(format!("{} {error}", key.name())))
        })
    }

    fn refuse(&self, reason: String) -> Usage {
        Usage(if self.group.is_empty() { reason } else { format!("group {:?}: {reason}", self.group) })
    }

    /// The error for a group that is not among `names`.
    pub fn unknown(&self, names: &[&str]) -> Usage {
        let is_its_end = |name: &&&str| name.strip_suffix(&self.group).is_some_and(|it| it.ends_with('/'));
        let way_out = match names.iter().find(is_its_end) {
            _ if self.group.starts_with(OUTSIDERS) => {
                "put its cgroup in a group of the policy first".to_owned()
            }
            Some(name) => format!("did you mean {name:?}?"),
            None => suggest(&self.group, names),
        };
        Usage(format!("there is no group {:?}; {way_out}", self.group))
    }

    /// The policy with this change. Lifting a group's last cap, or its burst, also clears what rested on that,
    /// with a note.
    pub fn applied(&self, policy: &Policy, notes: &mut Vec<String>) -> Result<Policy, Usage> {
        if policy.only_watches && self.mode == Some(Some(Mode::Enforce)) {
            return Err(
                self.refuse("the daemon was started with --watch; start it without, to enforce".into())
            );
        }
        let mut changed = policy.clone();
        if self.group.is_empty() {
            changed.mode = self.mode.unwrap_or(policy.mode);
            let differs =
                |(_, it): &(_, &Group)| it.mode.is_some_and(|own| own != changed.mode.unwrap_or_default());
            let own_modes = policy.groups.iter().filter(differs);
            notes.extend(own_modes.map(|(name, _)| format!("group {name:?} keeps a mode of its own")));
            return Ok(changed);
        }
        let names = || policy.groups.keys().map(String::as_str).collect::<Vec<_>>();
        let mut group = policy.group_or_match(&self.group).ok_or_else(|| self.unknown(&names()))?;
        group.mode = self.mode.unwrap_or(group.mode);
        self.apply_to(&mut group.settings)?;
        if let Some((own, each)) = group.match_keys.as_mut().zip(policy.each_over(&self.group)) {
            own.extend(self.values.keys());
            for (key, _) in self.values.iter().filter(|(_, values)| values.is_empty()) {
                own.remove(key);
                key.copy(&each, &mut group.settings);
            }
        }
        for key in GroupKey::ALL.into_iter().filter(|key| !self.values.contains_key(key)) {
            if let Some(Lack { what, .. }) = lack(key, &group.settings) {
                key.clear(&mut group.settings);
                group.match_keys.iter_mut().for_each(|own| _ = own.insert(key));
                notes.push(format!(
                    "group {:?} has no {what} left, so its {} is cleared",
                    self.group,
                    key.name()
                ));
            }
        }
        if let Some((_, reason)) = contradiction(&group.settings) {
            return Err(self.refuse(reason));
        }
        changed.groups.insert(self.group.clone(), group);
        changed.refused_setting().map_or(Ok(changed), |(_, reason)| Err(Usage(reason)))
    }

    /// This change to the file that has the group, with every other byte as it was.
    pub fn written(&self, sources: &Sources) -> Result<Edit, Usage> {
        let before = Policy::parse_all(sources)?;
        let after = self.applied(&before, &mut Vec::new())?;
        let mode = self.mode.map(|mode| mode.map(|it| format!("{:?}", it.name())));
        let source = self.home(&before).and_then(|line| sources.holding(line)).unwrap_or(&sources.main);
        if self.group.is_empty() {
            let text = mode.map_or(Ok(source.text.clone()), |mode| rewrite_top(source, Mode::KEY, mode))?;
            return Ok(Edit::of(source, Some(text)));
        }
        let [old, new] =
            [&before, &after].map(|policy| policy.group_or_match(&self.group).unwrap_or_default());
        let is_named = |key| self.values.get(&key).is_some_and(|values| !values.is_empty());
        let keys = GroupKey::ALL.into_iter().filter_map(|key| {
            let [old, new] = [&old, &new].map(|group| toml_value(key, stated(group, key)));
            (old != new || key == GroupKey::Weight && is_named(key)).then_some((key.name(), new))
        });
        let mut text = source.text.clone();
        for (key, value) in keys.chain(mode.map(|mode| (Mode::KEY, mode))) {
            text = rewrite(&source.with_text(text), ("group", &self.group), key, value)?;
        }
        let edit = Edit::of(source, Some(text));
        let reread = Policy::parse_all(&sources.edited(&edit)).ok();
        let reread = reread.and_then(|policy| policy.group_or_match(&self.group));
        if reread.is_none_or(|it| (it.settings, it.mode) != (new.settings, new.mode)) {
            return Err(
                self.refuse("cannot edit it as it is laid out; give it a [group.NAME] table".to_owned())
            );
        }
        Ok(edit)
    }

    /// The group's table. One that has none yet goes beside its volume, or the group whose match it is.
    fn home<'a>(&self, policy: &'a Policy) -> Option<&'a Line> {
        let table = |name| policy.groups.get(name).filter(|it| it.is_declared).map(|it| &it.lines.table);
        let volume = || policy.volumes.iter().find(|it| it.group == self.group).map(|it| &it.lines.table);
        table(self.group.as_str()).or_else(volume).or_else(|| lineage(&self.group).find_map(table))
    }
}

/// What a group's table has to say for a key. A match must spell out even a default, or it would get that of `each`.
fn stated(group: &Group, key: GroupKey) -> Vec<String> {
    let values = key.show(&group.settings);
    match group.match_keys.as_ref().map(|own: &BTreeSet<_>| own.contains(&key)) {
        Some(false) => Vec::new(),
        Some(true) if values.is_empty() => vec![key.default_word().to_owned()],
        _ => values,
    }
}
