//! From a TOML document to a [`Policy`].

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::access::read_tls;
use super::known::{CGROUP_KEYS, LONGEST_NAME_BYTES, advise, is_name};
use super::members::read_cgroups;
use super::table::{Entry, Table};
use super::top::{read_include, read_top};
use super::volume::read_volume;
use super::{Address, Group, GroupKey, Line, Lines, Mode, Policy, Source, Sources, contradiction, lineage};
use crate::Usage;
use crate::os::accounts::UnixGroup;
use crate::text::nearest;
use crate::units::parse_size;

/// Each level costs time on every request.
const DEEPEST_GROUP: usize = 32;
const DEFAULT_CACHE_BYTES: u64 = 256 << 20;
const SMALLEST_CACHE_BYTES: u64 = 1 << 20;

impl Policy {
    /// Of one file, without any that it includes.
    pub fn parse(source: &Source) -> Result<Self, Usage> {
        Self::parse_files(source, &[])
    }

    pub fn parse_all(sources: &Sources) -> Result<Self, Usage> {
        let policy = Self::parse_files(&sources.main, &sources.included)?;
        Ok(Self { lacks_include: sources.lacks_folder, ..policy })
    }

    fn parse_files(source: &Source, included: &[Arc<Source>]) -> Result<Self, Usage> {
        let top = read_top(source)?;
        let mut policy = Self {
            file: source.file.to_path_buf(),
            include: top.get("include").map(read_include).transpose()?,
            lacks_include: false,
            backing_folders: top.get("backing-folders").map_or(Ok(Vec::new()), Entry::paths)?,
            listen: read_listen(&top)?,
            socket_group: top.get("socket-group").map(read_socket_group).transpose()?,
            cgroup_root: top.get("cgroup-root").map(Entry::path).transpose()?,
            container_sockets: top.get("container-sockets").map(read_container_sockets).transpose()?,
            mode: top.get(Mode::KEY).map_or(Ok(None), read_mode)?,
            only_watches: false,
            control: top.get("control").map(Entry::path).transpose()?,
            metrics: top.get("metrics").map(Address::parse_metrics).transpose()?,
            tls: top.get("tls").map(read_tls).transpose()?,
            cache_bytes: top.get("cache-size").map_or(Ok(DEFAULT_CACHE_BYTES), read_cache_size)?,
            lines: top.lines.clone(),
            groups: BTreeMap::new(),
            volumes: Vec::new(),
            transient: Default::default(),
            invisible: [source]
                .into_iter()
                .chain(included.iter().map(Arc::as_ref))
                .flat_map(Source::invisible)
                .collect(),
        };
        let control = policy.control_path();
        if policy.addresses().contains(&Address::Unix(control.clone())) {
            let message =
                format!("{control:?} is for both control and listen; give each socket its own path");
            return Err(Usage(policy.at(top.lines.of("control").max(top.lines.of("listen")), message)));
        }
        let tops = [Ok(top)].into_iter().chain(included.iter().map(|source| read_top(source)));
        let tops = tops.collect::<Result<Vec<_>, _>>()?;
        for entry in policy.named_tables(&tops, "group")? {
            policy.groups.insert(entry.key.to_owned(), read_group(&entry)?);
        }
        let causes: Vec<_> =
            policy.groups.iter().map(|(name, it)| (name.clone(), it.lines.table.clone())).collect();
        causes.iter().for_each(|(name, line)| policy.imply(name, line));
        let volumes = policy.named_tables(&tops, "volume")?;
        let volumes =
            volumes.iter().map(|entry| read_volume(entry, &policy)).collect::<Result<Vec<_>, _>>()?;
        volumes.iter().for_each(|volume| policy.imply(&volume.group, &volume.lines.table));
        policy.volumes = volumes;
        policy.mark_match_tables();
        let misnamed = policy.misnamed_match_table();
        policy.drop_pod_namespaces();
        let contradicted = policy.groups.iter().find_map(|(name, group)| {
            let (key, reason) = contradiction(&group.settings)?;
            Some((group.lines.of(key.name()), format!("group {name:?}: {reason}")))
        });
        let fault = misnamed.or(contradicted).or_else(|| policy.shared_socket());
        match fault.or_else(|| policy.twin_names()).or_else(|| policy.refused_setting()) {
            Some((line, message)) => Err(Usage(policy.at(line, message))),
            None => Ok(policy),
        }
    }

    /// The tables of one kind in all files.
    fn named_tables<'a>(&self, tops: &[Table<'a>], kind: &str) -> Result<Vec<Entry<'a>>, Usage> {
        let (mut all, example) = (Vec::new(), format!("a [{kind}.NAME] table for each"));
        for tables in tops.iter().filter_map(|top| top.get(kind)) {
            all.extend(tables.entries("", &example)?);
        }
        let mut seen = BTreeMap::new();
        for entry in &all {
            if let Some(first) = seen.insert(entry.key, entry) {
                let (name, first) = (entry.key, self.refer(&first.place(), &entry.place()));
                return Err(
                    entry.error(format!("{kind} {name:?} is also declared on {first}; keep one of them"))
                );
            }
        }
        Ok(all)
    }

    /// With the groups above it.
    pub(super) fn imply(&mut self, group: &str, cause: &Line) {
        for name in lineage(group) {
            if !self.groups.contains_key(name) {
                let lines = Lines { table: cause.clone(), ..Lines::default() };
                self.groups.insert(name.to_owned(), Group { lines, ..Group::default() });
            }
        }
    }
}

fn read_listen(top: &Table) -> Result<Option<Vec<Address>>, Usage> {
    let remote = top.get("allow-remote-clients").map_or(Ok(false), Entry::flag)?;
    let Some(entry) = top.get("listen") else { return Ok(None) };
    let mut addresses = Vec::new();
    for typed in entry.texts()? {
        let address = Address::parse(entry, &typed)?;
        if addresses.contains(&address) {
            return Err(entry.refuse(format!("names {typed:?} twice; keep one")));
        }
        if !remote && !address.is_local() {
            return Err(entry.refuse(format!(
                "{typed:?} is not a loopback address, and without [tls], whoever reaches it can read and write \
                 every volume; use 127.0.0.1 or a socket's path, or set allow-remote-clients = true"
            )));
        }
        addresses.push(address);
    }
    Ok(Some(addresses))
}

fn read_socket_group(entry: &Entry) -> Result<UnixGroup, Usage> {
    let name = entry.text()?;
    UnixGroup::find(name.trim()).ok_or_else(|| {
        entry.refuse(format!(
            "{name:?} is not a Unix group on this machine; write a name that `getent group` lists, or a number"
        ))
    })
}

fn read_group(entry: &Entry) -> Result<Group, Usage> {
    let name = entry.key;
    let parts: Vec<&str> = name.split('/').collect();
    if parts.iter().any(|part| part.is_empty() || !is_name(part)) || parts.len() > DEEPEST_GROUP {
        return Err(entry.error(format!(
            "{name:?} cannot name a group: write up to {DEEPEST_GROUP} names joined by /, as in \
             [group.\"batch/backup\"], none of them empty, \".\", \"..\" or over {LONGEST_NAME_BYTES} bytes"
        )));
    }
    let owner = format!("group {name:?}: ");
    let known = [&GroupKey::ALL.map(GroupKey::name)[..], &CGROUP_KEYS, &[Mode::KEY]].concat();
    let entries = entry.entries(&owner, "it under a [group.NAME] line")?;
    let table = Table::new(entries, entry.place(), &known, |unknown| match unknown.key {
        child if unknown.item.is_table() && nearest(child, ["each"]).is_none() => {
            let (nested, dotted) = (format!("{name}/{child}"), format!("{name}.{child}"));
            format!("write [group.{nested:?}] for a child, or [group.{dotted:?}] for a name with a dot")
        }
        _ => advise(unknown, &known),
    })?;
    let (settings, cgroups) = (table.settings()?, read_cgroups(&table, &owner)?);
    let mode = table.get(Mode::KEY).map_or(Ok(None), read_mode)?;
    Ok(Group { settings, mode, cgroups, match_keys: None, is_declared: true, lines: table.lines })
}

/// As for other keys, an empty list is the default.
fn read_mode(entry: &Entry) -> Result<Option<Mode>, Usage> {
    if entry.item.as_array().is_some_and(|list| list.is_empty()) {
        return Ok(None);
    }
    Mode::parse(&entry.text()?).map(Some).map_err(|why| entry.refuse(why))
}

fn read_container_sockets(entry: &Entry) -> Result<Vec<PathBuf>, Usage> {
    let socket = |typed: &String| match typed.strip_prefix("unix://").unwrap_or(typed) {
        path if path.contains("://") => Err(entry
            .refuse(format!(r#"{typed:?} is not a Unix socket; write a path such as "/run/docker.sock""#))),
        path => entry.resolve(path),
    };
    entry.texts()?.iter().map(socket).collect()
}

fn read_cache_size(entry: &Entry) -> Result<u64, Usage> {
    let typed = entry.text()?;
    match parse_size(&typed).map_err(|error| entry.refuse(error))? {
        ..SMALLEST_CACHE_BYTES => {
            Err(entry.refuse(format!(r#"{typed:?} is under 1 MiB; write a size such as "256MiB""#)))
        }
        bytes => Ok(bytes),
    }
}
