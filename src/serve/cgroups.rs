//! The daemon's governor of cgroups, which runs only while the policy names any.

use anyhow::Context;
use iofair::cgroups::Governing;
use iofair::policy::Policy;
use iofair::runtime;
use iofair::snapshot::Snapshot;
use iofair_cgroup::Version;
use iofair_cgroup::govern::Governor;

#[derive(Default)]
pub struct Cgroups(Option<(Governor, Version)>);

/// A change that can no longer fail. Dropping it changes nothing.
pub struct Prepared {
    governing: Option<Governing>,
    governor: Option<Governor>,
}

impl Prepared {
    pub fn warnings(&self) -> Vec<String> {
        self.governing.iter().flat_map(|governing| governing.warnings.clone()).collect()
    }
}

impl Cgroups {
    /// Undoes what a killed iofair left, whether or not the present policy has cgroups.
    pub fn restored() -> Self {
        match iofair_cgroup::restore(&runtime::records()) {
            Ok(restored) if restored.undone == 0 => {}
            Ok(restored) => {
                log::info!("restored {} cgroup settings left by a killed iofair", restored.undone)
            }
            Err(error) => log::warn!("cannot restore settings from {:?}: {error}", runtime::records()),
        }
        Self::default()
    }

    pub fn prepare(&self, policy: &Policy) -> anyhow::Result<Prepared> {
        let governing = Governing::inspect(policy)?;
        let start =
            || Governor::start(&runtime::records(), crate::hold::command()).context("cannot govern cgroups");
        let governor = (governing.is_some() && self.0.is_none()).then(start).transpose()?;
        Ok(Prepared { governing, governor })
    }

    pub fn commit(&mut self, Prepared { governing, governor }: Prepared) {
        let governor = self.0.take().map(|(running, _)| running).or(governor);
        self.0 = governor.zip(governing).map(|(governor, Governing { rules, .. })| {
            let version = rules.hierarchy.version;
            governor.apply(rules);
            (governor, version)
        });
    }

    pub fn add_to(&self, snapshot: &mut Snapshot) {
        if let Some((governor, version)) = &self.0 {
            snapshot.add_cgroups(
                governor.report(),
                if *version == Version::V1 { "cgroup v1" } else { "cgroup v2" },
            );
        }
    }
}
