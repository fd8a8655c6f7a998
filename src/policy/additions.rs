//! A new volume or snapshot, as the words of a command describe it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use iofair_engine::Snapshot;
use toml_edit::{Array, Key, Value};

use super::known::{CGROUP_KEYS, LONGEST_NAME_BYTES, VOLUME_KEYS, is_name};
use super::{Change, Edit, GroupKey, Mode, Policy, Running, Source, Sources, Transient};
use crate::Usage;
use crate::text::{composed, keyword, suggest};

/// The first line of a file that was made for one volume.
pub(super) const MARK: &str = "# Made by `iofair volume add`.";
const PATH_KEYS: [&str; 3] = ["path", "disk", "vhost-user"];
const FLAG_KEYS: [&str; 3] = ["read-only", "exclusive", "ublk"];
const LIST_KEYS: [&str; 2] = ["allow-certificates", "allow-users"];
/// Leaves room for a number and the ending in any filesystem's names.
const LONGEST_STEM_BYTES: usize = 120;

pub struct Addition {
    /// As a message starts: `volume "db"`.
    title: String,
    name: String,
    values: BTreeMap<&'static str, Value>,
    /// The words that are for its own group.
    settings: Vec<String>,
}

impl Addition {
    /// Reads `KEY=VALUE` words. A value may be written as in the file, or bare.
    pub fn volume(name: &str, assignments: &[String]) -> Result<Self, Usage> {
        let mut this = Self::parse("volume", name, assignments, &VOLUME_KEYS)?;
        if !this.values.contains_key("path") {
            return Err(this.refuse("it needs a word such as path=/var/lib/vms/db.raw"));
        }
        if this.values.get("read-only").and_then(Value::as_bool) != Some(true) {
            this.values.entry("exclusive").or_insert(true.into());
        }
        Ok(this)
    }

    pub fn snapshot(name: &str, assignments: &[String]) -> Result<Self, Usage> {
        Self::parse("snapshot", name, assignments, &["group"])
    }

    /// The same word, with a relative path started at the current folder, which the daemon does not share.
    pub fn with_full_path(assignment: &str) -> Result<String, Usage> {
        let Some((key, value)) = assignment.split_once('=') else { return Ok(assignment.to_owned()) };
        let path = unquoted(value);
        let is_relative =
            !path.trim().is_empty() && !path.starts_with(['/', '~', '$']) && flag(&path).is_none();
        if !is_relative || !PATH_KEYS.contains(&keyword(key).as_str()) {
            return Ok(assignment.to_owned());
        }
        let full = std::path::absolute(&path).ok().and_then(|it| it.into_os_string().into_string().ok());
        let unknown =
            || Usage(format!("{assignment:?}: the current folder has no name in UTF-8; write the full path"));
        full.map(|full| format!("{key}={full}")).ok_or_else(unknown)
    }

    fn parse(kind: &str, name: &str, assignments: &[String], keys: &[&'static str]) -> Result<Self, Usage> {
        if name.is_empty() || !is_name(name) {
            return Err(Usage(format!(
                "{name:?} cannot name a {kind}: write 1 to {LONGEST_NAME_BYTES} bytes without /, other than \".\" and \
                 \"..\", before any KEY=VALUE"
            )));
        }
        let (title, name) = (format!("{kind} {name:?}"), name.to_owned());
        let mut this = Self { title, name, values: BTreeMap::new(), settings: Vec::new() };
        for assignment in assignments {
            let malformed =
                || this.refuse(format!("{assignment:?} is not KEY=VALUE; write a word such as max=50MB/s"));
            let (typed, value) = assignment.split_once('=').ok_or_else(malformed)?;
            let word = keyword(typed);
            if let Some(key) = keys.iter().find(|key| **key == word) {
                let value = toml_value(key, value).map_err(|why| this.refuse(format!("{key} {why}")))?;
                if this.values.insert(key, value).is_some() {
                    return Err(this.refuse(format!("{key} is given twice; keep one, with commas in a list")));
                }
            } else if GroupKey::find(&word).is_some() || word == Mode::KEY {
                this.settings.push(assignment.clone());
            } else if CGROUP_KEYS.contains(&word.as_str()) {
                return Err(
                    this.refuse(format!("{word} is for a group of cgroups; put that in the policy file"))
                );
            } else {
                let known = [keys, &GroupKey::ALL.map(GroupKey::name), &[Mode::KEY]].concat();
                return Err(this.refuse(format!("unknown key {typed:?}; {}", suggest(&word, &known))));
            }
        }
        Change::parse(this.typed_group().unwrap_or(&this.name), &this.settings)?;
        Ok(this)
    }

    /// The policy with this volume, and the new file that saves it beside the `saved` ones.
    pub fn add_volume(
        &self,
        policy: &Running,
        saved: &Sources,
        transient: Transient,
    ) -> Result<(Running, Edit), Usage> {
        let (group, is_new) = self.group(policy)?;
        let mut text = format!("{MARK}\n\n[volume.{}]\n", Key::new(&self.name));
        for (key, value) in VOLUME_KEYS.iter().filter_map(|key| Some((key, self.values.get(key)?))) {
            text += &format!("{key} = {value}\n");
        }
        if is_new && (group != self.name || !self.settings.is_empty()) {
            let table = Source::new(Path::new("/"), format!("\n[group.{}]\n", Key::new(&group)))?;
            let written = Change::parse(&group, &self.settings)?.written(&table.into());
            text += &written.map_err(|error| unplaced(error, Path::new("/")))?.new.unwrap_or_default();
        }
        let edit = Edit {
            file: self.file(self.folder(policy)?, [policy.sources(), saved]),
            old: None,
            new: Some(text),
        };
        let added = policy.revised(Some(&edit), transient).map_err(|error| unplaced(error, &edit.file))?;
        Ok((added, edit))
    }

    /// The policy with this snapshot of `volume`.
    pub fn add_snapshot(&self, policy: &Running, volume: &str) -> Result<Running, Usage> {
        let (group, is_new) = self.group(policy)?;
        if !is_new
            && self.typed_group().is_none()
            && policy.exports().any(|(_, other)| super::lineage(other).any(|it| it == group))
        {
            let why = format!(
                "it would spend the caps of group {group:?}; choose another name, or write group={group}"
            );
            return Err(self.refuse(why));
        }
        if is_new {
            let table = Source::new(Path::new("/"), format!("[group.{}]", Key::new(&group)))?;
            Policy::parse(&table).map_err(|error| unplaced(error, Path::new("/")))?;
        }
        let mut transient = policy.transient.clone();
        transient.snapshots.push(Snapshot {
            name: self.name.clone(),
            volume: volume.to_owned(),
            group: group.clone(),
        });
        let added = policy.revised(None, transient)?;
        Ok(added.with(Change::parse(&group, &self.settings)?.applied(&added, &mut Vec::new())?))
    }

    /// Where it would be saved.
    pub fn folder<'a>(&self, policy: &'a Policy) -> Result<&'a Path, Usage> {
        let advice =
            format!(r#"put include = "volumes" at the top of {:?}, and run `iofair reload`"#, policy.file);
        policy
            .include
            .as_deref()
            .ok_or_else(|| self.refuse(format!("there is no folder to save it in; {advice}")))
    }

    /// Also says whether that is new, and so its own. Fails if its name is taken.
    fn group(&self, policy: &Policy) -> Result<(String, bool), Usage> {
        let name = composed(&self.name);
        if let Some((taken, _)) =
            policy.exports().find(|(it, _)| *it == name || !it.is_ascii() && composed(it) == name)
        {
            return Err(Usage(format!("{taken:?} exists already; choose another name, or remove it first")));
        }
        let typed = self.typed_group().unwrap_or(&self.name);
        match policy.group_named(typed) {
            Some(group) if self.settings.is_empty() => Ok((group.to_owned(), false)),
            Some(group) => Err(self.refuse(format!(
                "{} would change group {group:?}, which exists; use `iofair set` for that, or write {:?} for a \
                 group of its own inside it",
                self.settings.join(" "),
                format!("group={group}/{}", self.name),
            ))),
            None if !self.settings.is_empty() || typed.rsplit('/').next() == Some(&self.name) => Ok((typed.to_owned(), true)),
            None => {
                let known: Vec<_> = policy.groups.keys().map(String::as_str).collect();
                Err(self.refuse(format!(
                    "there is no group {typed:?}; to make it, add a setting such as weight=100, or else {}",
                    suggest(typed, &known)
                )))
            }
        }
    }

    fn typed_group(&self) -> Option<&str> {
        self.values.get("group").and_then(Value::as_str)
    }

    /// A name that says whose it is, is safe in any shell and filesystem, and is not `taken`.
    fn file(&self, folder: &Path, taken: [&Sources; 2]) -> PathBuf {
        let plain = |(index, c): (usize, char)| {
            if c.is_ascii_alphanumeric() || index > 0 && "-.".contains(c) { c } else { '_' }
        };
        let stem: String = self.name.chars().enumerate().map(plain).take(LONGEST_STEM_BYTES).collect();
        let names = || taken.iter().flat_map(|it| it.all()).filter_map(|it| it.file.file_name());
        let mut name = format!("{stem}.toml");
        for number in 2.. {
            if !names().any(|it| it.eq_ignore_ascii_case(&name)) {
                break;
            }
            name = format!("{stem}.{number}.toml");
        }
        folder.join(name)
    }

    fn refuse(&self, reason: impl std::fmt::Display) -> Usage {
        Usage(format!("{}: {reason}", self.title))
    }
}

impl Edit {
    /// The message without a place in this file if that is new, as the user has never seen it.
    pub fn unplaced(&self, message: String) -> String {
        if self.old.is_none() { unplaced(Usage(message), &self.file).0 } else { message }
    }
}

fn unplaced(error: Usage, file: &Path) -> Usage {
    let rest = error.0.strip_prefix(&format!("{}:", file.display())).and_then(|rest| rest.split_once(": "));
    rest.map(|(_, message)| Usage(message.to_owned())).unwrap_or(error)
}

fn toml_value(key: &str, typed: &str) -> Result<Value, String> {
    let text = unquoted(typed);
    if text.trim().is_empty() {
        return Err("has no value; give it one, or leave it out".to_owned());
    }
    if FLAG_KEYS.contains(&key) {
        return flag(&text)
            .map(Value::from)
            .ok_or_else(|| format!("cannot be {text:?}; write true or false"));
    }
    if LIST_KEYS.contains(&key) {
        let names = text.trim().trim_matches(['[', ']']).split(',');
        return Ok(Array::from_iter(names.map(|name| unquoted(name.trim()))).into());
    }
    if PATH_KEYS.contains(&key) && !text.starts_with('/') {
        return Err(format!("cannot be {text:?}; write a full path"));
    }
    Ok(text.into())
}

fn flag(typed: &str) -> Option<bool> {
    match keyword(typed).as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

fn unquoted(typed: &str) -> String {
    let inner =
        |quote| typed.strip_prefix(quote)?.strip_suffix(quote).filter(|it: &&str| !it.contains(quote));
    inner('"').or_else(|| inner('\'')).unwrap_or(typed).to_owned()
}
