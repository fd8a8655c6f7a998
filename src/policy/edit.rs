//! Changes to one group, made to a running policy and to the text of its file.

use std::collections::BTreeMap;
use std::ops::Range;

use toml_edit::{Array, Document, Item, Key, TableLike, Value};

use super::read::CGROUP_KEYS;
use super::rules::{Lack, lack};
use super::{GroupKey, Policy, Source, contradiction, lineage};
use crate::Usage;
use crate::text::{keyword, suggest};

/// New values for some of a group's keys. No values mean the default.
#[derive(Debug)]
pub struct Change {
    group: String,
    values: BTreeMap<GroupKey, Vec<String>>,
}

impl Change {
    /// Reads `KEY=VALUE` words. A value may be written as in the file, or bare.
    pub fn parse(group: &str, assignments: &[String]) -> Result<Self, Usage> {
        let mut values = BTreeMap::<_, Vec<_>>::new();
        for assignment in assignments {
            let (typed, value) = assignment.split_once('=').ok_or_else(|| {
                Usage(format!("{assignment:?} is not KEY=VALUE; write a word such as max=50MB/s"))
            })?;
            let key = GroupKey::find(typed).ok_or_else(|| match keyword(typed) {
                key if CGROUP_KEYS.contains(&key.as_str()) => {
                    Usage(format!("set cannot change {key}; edit the policy file and run iofair reload"))
                }
                key => Usage(format!(
                    "unknown key {typed:?}; {}",
                    suggest(&key, &GroupKey::ALL.map(GroupKey::name))
                )),
            })?;
            let bare = value.replace(['[', ']', '"', '\''], "").trim().to_owned();
            values.entry(key).or_default().extend((!bare.is_empty()).then_some(bare));
        }
        let change = Self { group: group.to_owned(), values };
        change.apply_to(&mut Default::default())?;
        Ok(change)
    }

    pub fn group(&self) -> &str {
        &self.group
    }

    pub fn keys(&self) -> impl Iterator<Item = GroupKey> {
        self.values.keys().copied()
    }

    fn apply_to(&self, settings: &mut iofair_sched::GroupSettings) -> Result<(), Usage> {
        self.values.iter().try_for_each(|(key, values)| {
            key.apply(settings, values).map_err(|error| self.refuse(format!("{} {error}", key.name())))
        })
    }

    fn refuse(&self, reason: String) -> Usage {
        Usage(format!("group {:?}: {reason}", self.group))
    }

    /// The policy with this change. Lifting a group's last cap, or its burst, also clears what rested on that,
    /// with a note.
    pub fn applied(&self, policy: &Policy, notes: &mut Vec<String>) -> Result<Policy, Usage> {
        let mut changed = policy.clone();
        let Some(group) = changed.groups.get_mut(&self.group) else {
            let governs = |name: &&str| policy.groups.get(*name).is_some_and(|group| group.cgroups.is_some());
            if let Some(parent) = lineage(&self.group).find(governs) {
                return Err(self.refuse(format!(
                    "a cgroup has no settings of its own; change {parent:?}, or edit its each key and reload"
                )));
            }
            let names: Vec<&str> = policy.groups.keys().map(String::as_str).collect();
            return Err(Usage(format!(
                "there is no group {:?}; {}",
                self.group,
                suggest(&self.group, &names)
            )));
        };
        self.apply_to(&mut group.settings)?;
        for key in GroupKey::ALL.into_iter().filter(|key| !self.values.contains_key(key)) {
            if let Some(Lack { what, .. }) = lack(key, &group.settings) {
                key.clear(&mut group.settings);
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
        changed.refused_setting().map_or(Ok(changed), |(_, reason)| Err(Usage(reason)))
    }

    /// The file's text with this change, and every other byte as it was.
    pub fn written(&self, source: &Source) -> Result<String, Usage> {
        let before = Policy::parse(source)?;
        let after = self.applied(&before, &mut Vec::new())?;
        let [old, new] =
            [&before, &after].map(|policy| policy.groups.get(&self.group).map(|group| group.settings));
        let (old, wanted) = (old.unwrap_or_default(), new.unwrap_or_default());
        let mut text = source.text.clone();
        for key in GroupKey::ALL {
            let named_weight =
                key == GroupKey::Weight && self.values.get(&key).is_some_and(|v| !v.is_empty());
            if key.show(&old) != key.show(&wanted) || named_weight {
                let value = toml_value(key, key.show(&wanted));
                text = rewrite(&Source::new(&source.file, text)?, &self.group, key, value)?;
            }
        }
        let reread = Policy::parse(&Source::new(&source.file, text.clone())?).ok();
        if reread.and_then(|policy| policy.groups.get(&self.group).map(|group| group.settings)) != new {
            return Err(
                self.refuse("cannot edit it as it is laid out; give it a [group.NAME] table".to_owned())
            );
        }
        Ok(text)
    }
}

fn toml_value(key: GroupKey, mut values: Vec<String>) -> Option<String> {
    match values.len() {
        0 | 1 if key == GroupKey::Weight => values.pop(),
        0 | 1 => values.pop().map(|value| Value::from(value).to_string()),
        _ => Some(Array::from_iter(values).to_string()),
    }
}

/// Sets or removes one key by splicing the text, since printing a document anew would change line ends.
fn rewrite(source: &Source, group: &str, key: GroupKey, value: Option<String>) -> Result<String, Usage> {
    let (document, mut text) = (source.document()?, source.text.clone());
    let groups = find(document.as_table(), "group").map(|(_, item)| item);
    let table = groups.and_then(|groups| groups.get(group));
    let existing = table.and_then(Item::as_table_like).and_then(|table| find(table, key.name()));
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    match (existing.and_then(|(key, item)| key.span().zip(item.span())), value, table) {
        (Some((_, span)), Some(value), _) => text.replace_range(span, &value),
        (Some((start, span)), None, Some(Item::Table(table))) if !table.is_dotted() => {
            text.replace_range(removable(&text, start.start..span.end), "");
        }
        // Inside braces or after a dotted key, an empty list says "the default" without moving anything.
        (Some((_, span)), None, _) => text.replace_range(span, "[]"),
        (None, Some(value), _) => {
            let (at, addition) = addition(&document, group, &format!("{} = {value}", key.name()), newline);
            text.insert_str(at, &addition);
        }
        (None, None, _) => {}
    }
    Ok(text)
}

/// Where a new `assignment` goes, and what to put there.
fn addition(document: &Document<&str>, group: &str, assignment: &str, newline: &str) -> (usize, String) {
    let text = document.raw();
    let groups = find(document.as_table(), "group");
    let name = Key::new(group);
    let last_value =
        |table: &toml_edit::Table| table.iter().filter_map(|(_, item)| item.as_value()?.span()).last();
    match groups.and_then(|(_, groups)| groups.get(group)) {
        Some(Item::Value(Value::InlineTable(table))) => {
            let comma = if table.is_empty() { "" } else { "," };
            (table.span().map_or(0, |span| span.start + 1), format!(" {assignment}{comma}"))
        }
        Some(Item::Table(table)) if !table.is_implicit() && !table.is_dotted() => {
            let last = last_value(table).or_else(|| table.span()).unwrap_or_default();
            let line = text[..last.start].rsplit('\n').next().unwrap_or_default();
            let indent: String = line.chars().take_while(|c| [' ', '\t'].contains(c)).collect();
            (line_end(text, last.end), format!("{newline}{indent}{assignment}"))
        }
        Some(Item::Table(table)) if table.is_dotted() => {
            let under_header =
                groups.and_then(|(_, groups)| groups.as_table()).is_some_and(|g| !g.is_dotted());
            let prefix = if under_header { String::new() } else { format!("{}.", groups_key(groups)) };
            let at = line_end(text, last_value(table).unwrap_or_default().end);
            (at, format!("{newline}{prefix}{name}.{assignment}"))
        }
        _ => {
            let gap = if text.ends_with('\n') { "" } else { newline };
            let header = format!("[{}.{name}]", groups_key(groups));
            (text.len(), format!("{gap}{newline}{header}{newline}{assignment}{newline}"))
        }
    }
}

/// `group` as the file spells it.
fn groups_key<'a>(groups: Option<(&'a Key, &Item)>) -> &'a str {
    groups.map_or("group", |(key, _)| key.get())
}

fn find<'a>(table: &'a dyn TableLike, key: &str) -> Option<(&'a Key, &'a Item)> {
    table.iter().find(|(typed, _)| keyword(typed) == key).and_then(|(typed, _)| table.get_key_value(typed))
}

fn line_end(text: &str, from: usize) -> usize {
    text[from..].find(['\r', '\n']).map_or(text.len(), |offset| from + offset)
}

/// The whole line of an assignment, or only the assignment if a comment follows it.
fn removable(text: &str, assignment: Range<usize>) -> Range<usize> {
    let end = line_end(text, assignment.end);
    match text[assignment.end..end].find('#') {
        Some(comment) => assignment.start..assignment.end + comment,
        None => {
            text[..assignment.start].trim_end_matches([' ', '\t']).len()..{
                text[end..].find('\n').map_or(end, |offset| end + offset + 1)
            }
        }
    }
}
