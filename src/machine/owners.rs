//! The unit, container, VM or pod that each of the machine's cgroups belongs to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use iofair::policy::lineage;
use iofair_cgroup::{processes, subtree};
use iofair_names::{Directory, Kind, Names, Owner, Place, Sources};

#[derive(Default)]
pub struct Owners {
    /// It is started when it is first needed, which with a daemon is never.
    names: Option<Names>,
    /// By the path from the top, with its folder.
    places: BTreeMap<String, (PathBuf, Place)>,
}

impl Owners {
    /// `folders` are the top and all below it, parents first.
    pub fn renew(&mut self, folders: &[PathBuf], name: impl Fn(&Path) -> String) {
        self.places.clear();
        for (index, folder) in folders.iter().enumerate() {
            let above =
                folder.parent().filter(|_| index > 0).and_then(|parent| self.places.get(&name(parent)));
            let place = above.map_or_else(Place::default, |(_, above)| above.child(folder));
            self.places.insert(name(folder), (folder.clone(), place));
        }
        let names = self.names.get_or_insert_with(|| Names::start(Sources::default(), &Directory::default()));
        names.want(self.places.values().filter_map(|(_, place)| place.key.clone()).collect());
    }

    /// Returns the sources that have failed, and why.
    pub fn await_names(&self, patience: Duration) -> Vec<(String, String)> {
        let sources = self.names.iter().flat_map(|names| names.settled(patience).sources.clone());
        sources.filter_map(|(source, fault)| Some((source, fault?))).collect()
    }

    pub fn of(&self, group: &str) -> Option<Arc<Owner>> {
        let directory = self.names.as_ref()?.directory();
        let owner = |group, above| self.places.get(group)?.1.owners(&directory, above).into_iter().next();
        let above = lineage(group).skip(1).find_map(|group| owner(group, None));
        owner(group, above.as_deref())
    }

    /// The containers, VMs, pods and services that have processes, each with its group.
    pub fn running(&self) -> impl Iterator<Item = (&str, Arc<Owner>)> {
        let owned =
            self.places.iter().filter_map(|(group, (folder, _))| Some((group, folder, self.of(group)?)));
        let is_running = |(_, folder, owner): &(_, &PathBuf, Arc<Owner>)| {
            (owner.kind != Kind::Unit || folder.extension().is_some_and(|it| it == "service"))
                && subtree(folder).any(|it| !processes(&it).is_empty())
        };
        owned.filter(is_running).map(|(group, _, owner)| (group.as_str(), owner))
    }
}
