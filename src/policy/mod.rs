//! The policy: what it can say, and how its file is read and changed.

mod access;
mod additions;
mod address;
mod change;
mod edit;
mod invisible;
mod keys;
mod known;
mod lines;
mod match_tables;
mod members;
mod mode;
mod read;
mod rules;
mod running;
mod self_service;
mod source;
mod sources;
mod table;
#[cfg(test)]
mod tests;
mod top;
mod transient;
mod volume;
mod volume_edits;
mod warnings;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use iofair_disk::{Cause, ImageError, ImageSpec};
use iofair_engine::TlsFiles;
pub use iofair_link::group::lineage;
use iofair_names::{Selector, SelectorKey};
use iofair_sched::GroupSettings;

use crate::Usage;
use crate::os::accounts::UnixGroup;
use crate::os::runtime;
use crate::text::composed;
pub use additions::Addition;
pub use address::Address;
pub use change::Change;
pub use keys::{GroupKey, show_rate};
pub use lines::{Line, Lines};
pub use mode::Mode;
pub use rules::{contradiction, has_cap};
pub use running::Running;
pub use self_service::match_settings;
pub use source::Source;
pub use sources::{Edit, Included, Sources};
pub use transient::{SharedImage, Transient};
pub use volume::{Volume, cache_name, format_name};

/// A policy file as understood. Its paths are absolute.
#[derive(Clone, Debug)]
pub struct Policy {
    /// The main file, as it was typed.
    pub file: PathBuf,
    /// The folder whose files hold more groups and volumes.
    pub include: Option<PathBuf>,
    /// That folder does not exist.
    pub lacks_include: bool,
    /// Where backing files may lie, besides an image's own folder.
    pub backing_folders: Vec<PathBuf>,
    /// `None` asks for the default socket.
    pub listen: Option<Vec<Address>>,
    /// Who may use the volumes' Unix sockets besides their owner.
    pub socket_group: Option<UnixGroup>,
    pub control: Option<PathBuf>,
    /// Always a TCP address.
    pub metrics: Option<Address>,
    pub tls: Option<(TlsFiles, Lines)>,
    /// Memory for all write-back volumes together.
    pub cache_bytes: u64,
    /// Where `cgroup` keys start. `None` for the top of the tree that has the I/O controller.
    pub cgroup_root: Option<PathBuf>,
    /// `None` for the usual ones.
    pub container_sockets: Option<Vec<PathBuf>>,
    pub mode: Option<Mode>,
    /// `serve --watch` overrides every `mode`.
    pub only_watches: bool,
    /// Of the keys at the top.
    pub lines: Lines,
    /// By full name, so parents come first. Implied groups are included.
    pub groups: BTreeMap<String, Group>,
    pub volumes: Vec<Volume>,
    pub transient: Transient,
    /// The lines with a character that cannot be seen, each with its description.
    invisible: Vec<(Line, String)>,
}

#[derive(Clone, Debug, Default)]
pub struct Group {
    pub settings: GroupSettings,
    /// `None` for that of the group above.
    pub mode: Option<Mode>,
    pub cgroups: Option<Cgroups>,
    /// If it has no members of its own and stands for a match: the keys that it sets. The rest is as in `each`.
    pub match_keys: Option<BTreeSet<GroupKey>>,
    /// It has a table, and is not only implied by a child or a volume.
    pub is_declared: bool,
    /// For an implied group, the lines of the table that implies it.
    pub lines: Lines,
}

/// The cgroups that a group governs.
#[derive(Clone, Debug, PartialEq)]
pub struct Cgroups {
    /// The first of the keys that name them.
    pub key: &'static str,
    /// Paths or globs. Each match of these or of the selectors becomes a child of the group.
    pub patterns: Vec<String>,
    pub selectors: Vec<Selector>,
    pub is_self_service: bool,
    pub each: GroupSettings,
    /// Paths on the disks to govern. Empty for every disk.
    pub disks: Vec<PathBuf>,
}

impl Policy {
    /// Reads its files and nothing else: volumes need not exist.
    pub fn read(file: &Path) -> Result<Self, Usage> {
        Self::parse_all(&Sources::read(file)?)
    }

    /// Puts `FILE:LINE` before a message.
    pub fn at(&self, line: Line, message: impl Display) -> String {
        source::at(self.file_of(&line), line.number, message)
    }

    pub fn file_of<'a>(&'a self, line: &'a Line) -> &'a Path {
        line.included.as_deref().unwrap_or(&self.file)
    }

    /// How a message about the line `from` speaks of another.
    fn refer(&self, line: &Line, from: &Line) -> String {
        match line.included == from.included {
            true => format!("line {}", line.number),
            false => format!("line {} of {:?}", line.number, self.file_of(line)),
        }
    }

    pub fn volume(&self, name: &str) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.image.name == name)
    }

    /// Where NBD clients connect, by default too.
    pub fn addresses(&self) -> Vec<Address> {
        self.listen
            .clone()
            .unwrap_or_else(|| vec![Address::Unix(runtime::folder().join(runtime::NBD_SOCKET))])
    }

    pub fn control_path(&self) -> PathBuf {
        self.control.clone().unwrap_or_else(|| runtime::folder().join(runtime::CONTROL_SOCKET))
    }

    pub fn socket_paths(&self) -> Vec<PathBuf> {
        let paths = self.addresses().into_iter().filter_map(|address| match address {
            Address::Unix(path) => Some(path),
            Address::Tcp { .. } => None,
        });
        let for_vms = self.volumes.iter().filter_map(|volume| volume.vhost_user.clone());
        paths.chain(for_vms).chain([self.control_path()]).collect()
    }

    /// A group's name as the file has it, however the accents in `typed` are encoded.
    pub fn group_named(&self, typed: &str) -> Option<&str> {
        let alike = || self.groups.keys().find(|name| composed(name) == composed(typed));
        self.groups.get_key_value(typed).map(|(name, _)| name).or_else(alike).map(String::as_str)
    }

    /// `group` may be a match's name.
    pub fn mode_of(&self, group: &str) -> Mode {
        let rules = |name: &str| self.groups.get(name).filter(|it| name == group || it.match_keys.is_none());
        let own = lineage(group).find_map(|name| rules(name)?.mode);
        if self.only_watches { Mode::Watch } else { own.or(self.mode).unwrap_or_default() }
    }

    /// The `each` of the group whose match could have this name.
    fn each_over(&self, name: &str) -> Option<GroupSettings> {
        let governor = |name: Option<&str>| self.groups.get(name?)?.cgroups.as_ref();
        // Only a pod's name has a slash.
        let is_pod = |it: &Selector| it.key == SelectorKey::Pod;
        let parent = governor(lineage(name).nth(1));
        let of_pod = || {
            governor(lineage(name).nth(2)).filter(|it| parent.is_none() && it.selectors.iter().any(is_pod))
        };
        let of_other = parent.filter(|it| !it.patterns.is_empty() || !it.selectors.iter().all(is_pod));
        of_other.or_else(of_pod).map(|it| it.each)
    }

    /// A match that has no table yet is given an empty one.
    pub fn group_or_match(&self, name: &str) -> Option<Group> {
        let table = |settings| Group { settings, match_keys: Some(BTreeSet::new()), ..Group::default() };
        self.groups.get(name).cloned().or_else(|| self.each_over(name).map(table))
    }

    pub fn uses_cache(&self) -> bool {
        self.volumes.iter().any(|volume| volume.writeback)
    }

    pub fn images(&self) -> Vec<ImageSpec> {
        self.volumes.iter().map(|volume| volume.image.clone()).collect()
    }

    /// Places an error about a volume's image in the file.
    pub fn blame(&self, volume: &Volume, error: &ImageError) -> anyhow::Error {
        let message = self.at(volume.lines.of(&error.key), error);
        match error.cause {
            Cause::Policy | Cause::Missing => Usage(message).into(),
            Cause::Refused | Cause::Silent => anyhow::Error::msg(message),
        }
    }

    pub fn names_cgroups(&self) -> bool {
        self.groups.values().any(|group| group.cgroups.is_some())
    }
}
