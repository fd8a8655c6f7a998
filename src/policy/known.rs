//! The keys that each table takes besides a [`GroupKey`], and the names that tables may have.

use super::table::Entry;
use super::{GroupKey, Mode};
use crate::text::{keyword, nearest, suggest};

pub(super) const VOLUME_KEYS: [&str; 13] = [
    "path",
    "format",
    "size",
    "offset",
    "group",
    "disk",
    "read-only",
    "exclusive",
    "cache",
    "vhost-user",
    "ublk",
    "allow-certificates",
    "allow-users",
];
/// So many of the [`CGROUP_KEYS`], the first, name cgroups.
pub(super) const NAMING_KEYS: usize = 6;
pub(super) const CGROUP_KEYS: [&str; 9] =
    ["cgroup", "unit", "container", "label", "vm", "pod", "each", "disk", "self-service"];
pub(super) const TOP_KEYS: &[&str] = &[
    "listen",
    "allow-remote-clients",
    "socket-group",
    "control",
    "metrics",
    "cache-size",
    "tls",
    "cgroup-root",
    "container-sockets",
    "include",
    "backing-folders",
    Mode::KEY,
    "group",
    "volume",
];
/// NBD's limit on an export's name.
pub(super) const LONGEST_NAME_BYTES: usize = 4096;

pub(super) fn is_name(name: &str) -> bool {
    !name.contains(['/', '\0']) && name != "." && name != ".." && name.len() <= LONGEST_NAME_BYTES
}

/// The way out of an unknown key, which may only be in the wrong table.
pub(super) fn advise(entry: &Entry, known: &[&str]) -> String {
    let key = keyword(entry.key);
    if GroupKey::find(&key).is_some() || CGROUP_KEYS.contains(&key.as_str()) && key != "disk" {
        "it belongs in a [group.NAME] table".to_owned()
    } else if TOP_KEYS.contains(&key.as_str()) && key != "group" && key != "volume" {
        "it belongs at the top of the file that `serve` is given, before the first table".to_owned()
    } else if VOLUME_KEYS.contains(&key.as_str()) {
        "it belongs in a [volume.NAME] table".to_owned()
    } else if entry.item.is_table() && nearest(&key, known.iter().copied()).is_none() {
        format!("write [group.{0:?}] or [volume.{0:?}]", entry.key)
    } else {
        suggest(&key, known)
    }
}
