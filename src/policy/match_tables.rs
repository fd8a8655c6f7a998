//! A child with no members, of a group that has matches, is no group: its table is for the match of its name.

use std::collections::BTreeSet;

use super::{GroupKey, Line, Policy, lineage};

impl Policy {
    /// Gives each such table its `match_keys`, and the settings of `each` for the other keys.
    pub(super) fn mark_match_tables(&mut self) {
        for name in self.without_members() {
            let each = self.each_over(&name);
            let Some((each, group)) = each.zip(self.groups.get_mut(&name).filter(|it| it.is_declared)) else {
                continue;
            };
            let (own, rest): (BTreeSet<_>, _) =
                GroupKey::ALL.into_iter().partition(|key| group.lines.has(key.name()));
            rest.into_iter().for_each(|key| key.copy(&each, &mut group.settings));
            group.match_keys = Some(own);
        }
    }

    /// The line and reason of the first table that was not marked, as no match could have its name.
    pub(super) fn misnamed_match_table(&self) -> Option<(Line, String)> {
        self.without_members().iter().find_map(|name| {
            let group = self.groups.get(name).filter(|it| it.is_declared && it.match_keys.is_none())?;
            let above = self.selecting_group(name)?;
            let forms = format!(
                "{:?}, or for a pod {:?}",
                format!("{above}/NAME"),
                format!("{above}/NAMESPACE/NAME")
            );
            Some((group.lines.table.clone(), format!("no match can be called {name:?}; write {forms}")))
        })
    }

    /// A pod's name implies its namespace, which is no group.
    pub(super) fn drop_pod_namespaces(&mut self) {
        for name in self.without_members() {
            if !self.groups[&name].is_declared && self.selecting_group(&name).is_some() {
                self.groups.remove(&name);
            }
        }
    }

    /// The groups that could stand for a match, as they have no cgroups and no volumes at or below them.
    fn without_members(&self) -> Vec<String> {
        if !self.names_cgroups() {
            return Vec::new();
        }
        let governors = self.groups.iter().filter(|(_, group)| group.cgroups.is_some()).map(|(name, _)| name);
        let with_members = governors.chain(self.volumes.iter().map(|volume| &volume.group));
        let with_members: BTreeSet<_> = with_members.flat_map(|name| lineage(name)).collect();
        self.groups.keys().filter(|name| !with_members.contains(name.as_str())).cloned().collect()
    }

    /// The nearest group above that names cgroups, if it does so by a selector.
    fn selecting_group<'a>(&self, name: &'a str) -> Option<&'a str> {
        let (above, cgroups) =
            lineage(name).find_map(|above| Some((above, self.groups.get(above)?.cgroups.as_ref()?)))?;
        (!cgroups.selectors.is_empty()).then_some(above)
    }
}
