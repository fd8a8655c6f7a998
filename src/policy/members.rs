//! Reads the keys that put cgroups in a group.

use iofair_names::{Kind, Selector, SelectorKey};
use iofair_sched::GroupSettings;

use super::known::{CGROUP_KEYS, NAMING_KEYS};
use super::table::{Entry, Table};
use super::{Cgroups, GroupKey, contradiction};
use crate::Usage;
use crate::text::suggest;

pub(super) fn read_cgroups(table: &Table, owner: &str) -> Result<Option<Cgroups>, Usage> {
    let Some(key) = CGROUP_KEYS[..NAMING_KEYS].iter().find(|key| table.get(key).is_some()) else {
        let stray = CGROUP_KEYS.iter().find_map(|key| table.get(key));
        let why =
            "does nothing in a group without a unit, container, label, vm, pod or cgroup key; remove it";
        return stray.map_or(Ok(None), |entry| Err(entry.refuse(why)));
    };
    let mut cgroups = Cgroups {
        key,
        patterns: table.get("cgroup").map_or(Ok(Vec::new()), read_patterns)?,
        selectors: Vec::new(),
        is_self_service: table.get("self-service").map_or(Ok(false), Entry::flag)?,
        each: table.get("each").map_or(Ok(GroupSettings::default()), |entry| read_each(entry, owner))?,
        disks: Vec::new(),
    };
    for (key, entry) in SelectorKey::ALL.into_iter().filter_map(|key| Some((key, table.get(key.name())?))) {
        let typed = Some(entry.texts()?).filter(|it| !it.is_empty()).unwrap_or(vec![String::new()]);
        for typed in typed {
            cgroups.selectors.push(Selector::parse(key, &typed).map_err(|why| entry.refuse(why))?);
        }
    }
    let has_labels = |it: &Selector| matches!(it.key.kind(), Kind::Container | Kind::Pod);
    if let Some(entry) = table.get("self-service").filter(|_| cgroups.is_self_service)
        && cgroups.patterns.is_empty()
        && !cgroups.selectors.iter().any(has_labels)
    {
        return Err(entry.refuse("does nothing for units and VMs, which have no labels; remove it"));
    }
    if let Some(entry) = table.get("disk") {
        cgroups.disks = entry.paths()?;
        if cgroups.disks.is_empty() {
            return Err(entry.refuse("is empty; name a path on a disk, or remove the key for every disk"));
        }
    }
    Ok(Some(cgroups))
}

fn read_patterns(entry: &Entry) -> Result<Vec<String>, Usage> {
    let patterns = entry.texts()?;
    if patterns.is_empty() || patterns.iter().any(|pattern| pattern.trim().is_empty()) {
        return Err(entry.refuse(r#"is empty; write a path or glob such as "system.slice/docker-*.scope""#));
    }
    Ok(patterns)
}

fn read_each(entry: &Entry, owner: &str) -> Result<GroupSettings, Usage> {
    let known = GroupKey::ALL.map(GroupKey::name);
    let entries = entry.entries(&format!("{owner}each: "), r#"a table such as { max = "100MB/s" }"#)?;
    let table = Table::new(entries, entry.place(), &known, |key| suggest(key.key, &known))?;
    let settings = table.settings()?;
    let blamed =
        contradiction(&settings).and_then(|(key, reason)| Some(table.get(key.name())?.error(reason)));
    blamed.map_or(Ok(settings), Err)
}
