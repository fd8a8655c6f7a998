//! A `[volume.NAME]` table.

use std::path::{Path, PathBuf};

use iofair_disk::{Format, ImageSpec};
use iofair_engine::Allowed;

use super::access::read_allowed;
use super::known::{LONGEST_NAME_BYTES, VOLUME_KEYS, advise, is_name};
use super::table::{Entry, Table};
use super::{Lines, Policy};
use crate::Usage;
use crate::text::{keyword, nearest};
use crate::units::{parse_size, show_size};

const LONGEST_FILE_NAME_BYTES: usize = 255;
const SECTOR_BYTES: u64 = 512;

#[derive(Clone, Debug)]
pub struct Volume {
    pub group: String,
    pub image: ImageSpec,
    /// One client process may write at a time.
    pub exclusive: bool,
    pub writeback: bool,
    pub vhost_user: Option<PathBuf>,
    pub ublk: bool,
    pub allowed: Allowed,
    pub lines: Lines,
}

impl Volume {
    /// The link to its block device, if it has one.
    pub fn device(&self) -> Option<PathBuf> {
        self.ublk.then(|| Path::new("/dev/iofair").join(&self.image.name))
    }

    /// The value of its `cache` key.
    pub fn cache(&self) -> &'static str {
        cache_name(self.writeback)
    }
}

pub fn cache_name(writeback: bool) -> &'static str {
    if writeback { "writeback" } else { "direct" }
}

/// The value of a `format` key.
pub fn format_name(format: Option<Format>) -> &'static str {
    if format == Some(Format::Qcow2) { "qcow2" } else { "raw" }
}

pub(super) fn read_volume(entry: &Entry, policy: &Policy) -> Result<Volume, Usage> {
    let name = entry.key;
    if !is_name(name) {
        return Err(entry.error(format!(
            "{name:?} cannot name a volume: write up to {LONGEST_NAME_BYTES} bytes without /, other than \".\" and \
             \"..\"; the group key puts a volume in a nested group"
        )));
    }
    let entries = entry.entries(&format!("volume {name:?}: "), "it under a [volume.NAME] line")?;
    let table = Table::new(entries, entry.place(), &VOLUME_KEYS, |unknown| match unknown.key {
        rest if unknown.item.is_table() => {
            format!("write [volume.{:?}] for a name with a dot", format!("{name}.{rest}"))
        }
        _ => advise(unknown, &VOLUME_KEYS),
    })?;
    let lacks = |key| entry.error(format!("volume {name:?} needs a line such as {key}"));
    let format = table.get("format").map(read_format).transpose()?;
    let image = ImageSpec {
        name: name.to_owned(),
        path: table.get("path").ok_or_else(|| lacks(r#"path = "/var/lib/vms/db.raw""#))?.path()?,
        offset: table.get("offset").map_or(Ok(0), |entry| read_sectors(entry, 0))?,
        size: table.get("size").map(|entry| read_sectors(entry, SECTOR_BYTES)).transpose()?,
        read_only: table.get("read-only").map_or(Ok(false), Entry::flag)?,
        disk: table.get("disk").map(Entry::path).transpose()?,
        format,
        backing_folders: if format == Some(Format::Qcow2) {
            policy.backing_folders.clone()
        } else {
            Vec::new()
        },
        is_shared: false,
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
        exclusive: table.get("exclusive").map_or(Ok(false), Entry::flag)?,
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

fn read_format(entry: &Entry) -> Result<Format, Usage> {
    let typed = entry.text()?;
    match keyword(&typed).as_str() {
        "raw" => Ok(Format::Raw),
        "qcow2" => Ok(Format::Qcow2),
        _ => Err(entry.refuse(format!(
            r#"{typed:?} is not served; write "raw" or "qcow2", and convert any other image with qemu-img"#
        ))),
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
