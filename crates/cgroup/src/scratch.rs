//! Cgroups for a measurement, below this process's own. They are removed when it is over.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use iofair_disk::Device;
use iofair_sched::GroupSettings;

use crate::govern::{Pattern, Rule, Rules};
use crate::kernel::{Cgroup, Hierarchy, Record, Version, has_word, write_setting};
use crate::run::placement::{Placement, enable_below};

pub struct ScratchCgroups {
    /// The cgroup that holds them.
    pub hierarchy: Hierarchy,
    _record: Record,
}

impl ScratchCgroups {
    /// They are named by their indexes. Old settings are recorded in the folder `records`.
    pub fn make(records: &Path, count: usize) -> io::Result<Self> {
        let (mut record, pid) = (Record::start(records)?, std::process::id());
        let Placement { version, path, home } =
            Placement::for_command(&mut record, &format!("iofair-{pid}-bench"), &[pid as i32])?;
        if version == Version::V2 {
            enable_below(&mut record, &path)?;
        }
        let cgroups = Self { hierarchy: Hierarchy { root: path, version }, _record: record };
        for path in (0..count).map(|index| cgroups.path(index)) {
            fs::create_dir(&path)?;
            if let (Version::V1, Some(home)) = (version, &home) {
                Cgroup::open(&path, version)?.copy_v1_limits(home)?;
            }
        }
        Ok(cgroups)
    }

    fn path(&self, index: usize) -> PathBuf {
        self.hierarchy.root.join(index.to_string())
    }

    pub fn add(&self, index: usize, pid: u32) -> io::Result<()> {
        write_setting(&self.path(index).join("cgroup.procs"), &pid.to_string())
    }

    /// On v2 that takes the memory controller. On v1 iofair counts them itself.
    pub fn can_limit_buffered_writes(&self) -> bool {
        self.hierarchy.version == Version::V1
            || has_word(&self.hierarchy.root.join("cgroup.controllers"), "memory")
    }

    /// Each group governs the cgroup of its index. Nothing outside them is looked at or limited.
    pub fn rules(&self, groups: Vec<(String, GroupSettings)>, disks: &[Device]) -> Rules {
        let rule = |(index, (group, _)): (usize, &(String, _))| Rule {
            group: group.clone(),
            patterns: Pattern::try_from(index.to_string()).into_iter().collect(),
            selectors: Vec::new(),
            is_self_service: false,
            each: GroupSettings::default(),
            disks: disks.to_vec(),
        };
        Rules {
            hierarchy: self.hierarchy.clone(),
            rules: groups.iter().enumerate().map(rule).collect(),
            groups: BTreeMap::from_iter(groups),
            spares_own_cgroup: false,
            watched: Default::default(),
            watches_outsiders: true,
            tables: BTreeMap::new(),
            container_sockets: Some(Vec::new()),
        }
    }
}
