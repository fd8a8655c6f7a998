//! From a TOML document to a [`Policy`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use iofair_disk::ImageSpec;
use iofair_sched::GroupSettings;

use super::access::{read_allowed, read_tls};
use super::members::{CGROUP_KEYS, read_cgroups};
use super::table::{Entry, Table};
use super::{Address, Group, GroupKey, Lines, Mode, Policy, Source, Volume, contradiction, lineage};
use crate::Usage;
use crate::accounts::UnixGroup;
use crate::text::{keyword, nearest, suggest};
use crate::units::{parse_size, show_size};

const TOP_KEYS: &[&str] = &[
    "listen",
    "allow-remote-clients",
    "socket-group",
    "control",
    "metrics",
    "cache-size",
    "tls",
    "cgroup-root",
    "container-sockets",
    Mode::KEY,
    "group",
    "volume",
];
const VOLUME_KEYS: [&str; 11] = [
    "path",
    "size",
    "offset",
    "group",
    "disk",
    "read-only",
    "cache",
    "vhost-user",
    "ublk",
    "allow-certificates",
    "allow-users",
];
/// NBD's limit on an export's name.
const LONGEST_NAME_BYTES: usize = 4096;
const LONGEST_FILE_NAME_BYTES: usize = 255;
/// Each level costs time on every request.
const DEEPEST_GROUP: usize = 32;
const SECTOR_BYTES: u64 = 512;
const DEFAULT_CACHE_BYTES: u64 = 256 << 20;
const SMALLEST_CACHE_BYTES: u64 = 1 << 20;

impl Policy {
    pub fn parse(source: &Source) -> Result<Self, Usage> {
        let document = source.document()?;
        let entries = Entry::all(source, "", document.as_table());
        let top = Table::new(entries, 1, TOP_KEYS, |entry| advise(entry, TOP_KEYS))?;
        let mut policy = Self {
            file: source.file.clone(),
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
        };
        let control = policy.control_path();
        if policy.addresses().contains(&Address::Unix(control.clone())) {
            let message =
                format!("{control:?} is for both control and listen; give each socket its own path");
            return Err(source.error(top.lines.of("control").max(top.lines.of("listen")), message));
        }
        for entry in named_tables(&top, "group")? {
            policy.groups.insert(entry.key.to_owned(), read_group(&entry)?);
        }
        let declared: BTreeSet<_> = policy.groups.keys().cloned().collect();
        for (name, group) in policy.groups.clone() {
            lineage(&name).for_each(|ancestor| policy.imply(ancestor, &group.lines));
        }
        let volumes = named_tables(&top, "volume")?;
        policy.volumes = volumes.iter().map(|entry| read_volume(entry, &policy)).collect::<Result<_, _>>()?;
        for volume in policy.volumes.clone() {
            policy.imply(&volume.group, &volume.lines);
        }
        let misnamed = policy.find_match_tables(&declared);
        let contradicted = policy.groups.iter().find_map(|(name, group)| {
            let (key, reason) = contradiction(&group.settings)?;
            Some((group.lines.of(key.name()), format!("group {name:?}: {reason}")))
        });
        let fault = misnamed.or(contradicted).or_else(|| policy.shared_socket());
        match fault.or_else(|| policy.twin_names()).or_else(|| policy.refused_setting()) {
            Some((line, message)) => Err(source.error(line, message)),
            None => Ok(policy),
        }
    }

    /// A child with no members, of a group that has matches, stands for the match of its name. Returns the line
    /// and reason of one that cannot.
    fn find_match_tables(&mut self, declared: &BTreeSet<String>) -> Option<(usize, String)> {
        let governors = self.groups.iter().filter(|(_, group)| group.cgroups.is_some()).map(|(name, _)| name);
        let with_members = governors.chain(self.volumes.iter().map(|volume| &volume.group));
        let with_members: BTreeSet<_> = with_members.flat_map(|name| lineage(name)).collect();
        let names: Vec<_> =
            self.groups.keys().filter(|name| !with_members.contains(name.as_str())).cloned().collect();
        for name in &names {
            let Some((each, group)) =
                self.each_over(name).filter(|_| declared.contains(name)).zip(self.groups.get_mut(name))
            else {
                continue;
            };
            let (own, rest): (BTreeSet<_>, _) =
                GroupKey::ALL.into_iter().partition(|key| group.lines.keys.contains_key(key.name()));
            rest.into_iter().for_each(|key| key.copy(&each, &mut group.settings));
            group.match_keys = Some(own);
        }
        for name in &names {
            let governor =
                lineage(name).find_map(|above| Some((above, self.groups.get(above)?.cgroups.as_ref()?)));
            let Some((above, _)) = governor.filter(|(_, it)| !it.selectors.is_empty()) else { continue };
            if !declared.contains(name) {
                // A pod's name implies its namespace, which is no group.
                self.groups.remove(name);
            } else if self.groups[name].match_keys.is_none() {
                let forms = format!(
                    "{:?}, or for a pod {:?}",
                    format!("{above}/NAME"),
                    format!("{above}/NAMESPACE/NAME")
                );
                return Some((
                    self.groups[name].lines.table,
                    format!("no match can be called {name:?}; write {forms}"),
                ));
            }
        }
        None
    }

    fn imply(&mut self, group: &str, cause: &Lines) {
        let lines = Lines { table: cause.table, ..Lines::default() };
        self.groups.entry(group.to_owned()).or_insert(Group { lines, ..Group::default() });
    }
}

fn named_tables<'a>(top: &Table<'a>, kind: &str) -> Result<Vec<Entry<'a>>, Usage> {
    top.get(kind)
        .map_or(Ok(Vec::new()), |entry| entry.entries("", &format!("a [{kind}.NAME] table for each")))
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
    let table = Table::new(entries, entry.line, &known, |unknown| match unknown.key {
        child if unknown.item.is_table() && nearest(child, ["each"]).is_none() => {
            let (nested, dotted) = (format!("{name}/{child}"), format!("{name}.{child}"));
            format!("write [group.{nested:?}] for a child, or [group.{dotted:?}] for a name with a dot")
        }
        _ => advise(unknown, &known),
    })?;
    let (settings, cgroups) = (read_settings(&table)?, read_cgroups(&table, &owner)?);
    let mode = table.get(Mode::KEY).map_or(Ok(None), read_mode)?;
    Ok(Group { settings, mode, cgroups, match_keys: None, lines: table.lines })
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

pub(super) fn read_settings(table: &Table) -> Result<GroupSettings, Usage> {
    let mut settings = GroupSettings::default();
    for key in GroupKey::ALL {
        if let Some(entry) = table.get(key.name()) {
            key.apply(&mut settings, &entry.texts()?).map_err(|error| entry.refuse(error))?;
        }
    }
    Ok(settings)
}

fn read_volume(entry: &Entry, policy: &Policy) -> Result<Volume, Usage> {
    let name = entry.key;
    if !is_name(name) {
        return Err(entry.error(format!(
            "{name:?} cannot name a volume: write up to {LONGEST_NAME_BYTES} bytes without /, other than \".\" and \
             \"..\"; the group key puts a volume in a nested group"
        )));
    }
    let entries = entry.entries(&format!("volume {name:?}: "), "it under a [volume.NAME] line")?;
    let table = Table::new(entries, entry.line, &VOLUME_KEYS, |unknown| match unknown.key {
        rest if unknown.item.is_table() => {
            format!("write [volume.{:?}] for a name with a dot", format!("{name}.{rest}"))
        }
        _ => advise(unknown, &VOLUME_KEYS),
    })?;
    let lacks = |key| entry.error(format!("volume {name:?} needs a line such as {key}"));
    let image = ImageSpec {
        format: None,
        backing_folders: Vec::new(),
        is_shared: false,
        name: name.to_owned(),
        path: table.get("path").ok_or_else(|| lacks(r#"path = "/var/lib/vms/db.raw""#))?.path()?,
        offset: table.get("offset").map_or(Ok(0), |entry| read_sectors(entry, 0))?,
        size: table.get("size").map(|entry| read_sectors(entry, SECTOR_BYTES)).transpose()?,
        read_only: table.get("read-only").map_or(Ok(false), Entry::flag)?,
        disk: table.get("disk").map(Entry::path).transpose()?,
    };
    let group = match table.get("group") {
        Some(entry) => read_membership(entry, name, policy)?,
        None if name.is_empty() => return Err(lacks(r#"group = "default""#)),
        None => name.to_owned(),
    };
    let writeback = table.get("cache").map_or(Ok(false), read_writeback)?;
    let vhost_user = table.get("vhost-user").map(read_vhost_user).transpose()?;
    let ublk = table.get("ublk").map_or(Ok(false), |entry| read_ublk(entry, name))?;
    Ok(Volume {
        group,
        image,
        writeback,
        vhost_user,
        ublk,
        allowed: read_allowed(&table, policy)?,
        lines: table.lines,
    })
}

fn read_membership(entry: &Entry, volume: &str, policy: &Policy) -> Result<String, Usage> {
    let group = entry.text()?;
    if let Some(name) = policy.group_named(&group) {
        return Ok(name.to_owned());
    }
    if group == volume && !group.is_empty() {
        return Ok(group);
    }
    let declared = || policy.groups.keys().map(String::as_str);
    let meant = declared()
        .find(|name| name.rsplit('/').next() == Some(&group))
        .or_else(|| nearest(&group, declared()));
    let other = meant.map(|name| format!(", or did you mean {name:?}?")).unwrap_or_default();
    Err(entry.refuse(format!("{group:?} is not declared; add a [group.{group:?}] table{other}")))
}

fn read_sectors(entry: &Entry, least: u64) -> Result<u64, Usage> {
    let typed = entry.text()?;
    let bytes = parse_size(&typed).map_err(|error| entry.refuse(error))?;
    if bytes < least {
        return Err(entry.refuse(format!(r#"{typed:?} is less than a sector; write a size such as "20GiB""#)));
    }
    if !bytes.is_multiple_of(SECTOR_BYTES) {
        let [sector, mebibyte] = [SECTOR_BYTES, 1 << 20].map(|unit| show_size(bytes.next_multiple_of(unit)));
        return Err(entry.refuse(format!(
            "{typed:?} is {bytes} bytes, not a whole number of 512-byte sectors; write {sector:?} or {mebibyte:?}"
        )));
    }
    Ok(bytes)
}

fn read_writeback(entry: &Entry) -> Result<bool, Usage> {
    let typed = entry.text()?;
    match keyword(&typed).replace('-', "").as_str() {
        "direct" => Ok(false),
        "writeback" => Ok(true),
        _ => Err(entry.refuse(format!(r#"{typed:?} is not a cache mode; write "direct" or "writeback""#))),
    }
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

fn read_vhost_user(entry: &Entry) -> Result<PathBuf, Usage> {
    if entry.flag().is_ok() {
        return Err(entry.refuse(r#"takes a socket's path, such as "/run/iofair/db.sock""#));
    }
    entry.path()
}

fn read_ublk(entry: &Entry, volume: &str) -> Result<bool, Usage> {
    if entry.flag()? && !(1..=LONGEST_FILE_NAME_BYTES).contains(&volume.len()) {
        let rule =
            format!("needs a name of 1 to {LONGEST_FILE_NAME_BYTES} bytes for its link; rename the volume");
        return Err(entry.refuse(rule));
    }
    entry.flag()
}

fn is_name(name: &str) -> bool {
    !name.contains(['/', '\0']) && name != "." && name != ".." && name.len() <= LONGEST_NAME_BYTES
}

/// The way out of an unknown key, which may only be in the wrong table.
fn advise(entry: &Entry, known: &[&str]) -> String {
    let key = keyword(entry.key);
    if GroupKey::find(&key).is_some() || CGROUP_KEYS.contains(&key.as_str()) && key != "disk" {
        "it belongs in a [group.NAME] table".to_owned()
    } else if TOP_KEYS.contains(&key.as_str()) && key != "group" && key != "volume" {
        "it belongs at the top of the file, before the first table".to_owned()
    } else if VOLUME_KEYS.contains(&key.as_str()) {
        "it belongs in a [volume.NAME] table".to_owned()
    } else if entry.item.is_table() && nearest(&key, known.iter().copied()).is_none() {
        format!("write [group.{0:?}] or [volume.{0:?}]", entry.key)
    } else {
        suggest(&key, known)
    }
}
