//! One cgroup in the tree.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;

use iofair_names::Place;

use super::pattern::Positions;
use super::ruling::{Match, Ruling};
use crate::kernel::Folder;

pub struct Branch {
    pub folder: Folder,
    pub parent: Option<u64>,
    pub children: BTreeMap<OsString, u64>,
    pub ruling: Ruling,
    pub place: Place,
    /// For each pattern of each rule.
    pub positions: Vec<Vec<Positions>>,
}

impl Branch {
    pub fn own_matches(&self) -> impl Iterator<Item = &Arc<Match>> {
        self.ruling.matches.iter().filter(|found| found.inode == self.folder.inode)
    }
}
