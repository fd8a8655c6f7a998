//! `iofair inspect`: the daemon's process that looks at a policy's paths, any of which may hang. It is not for users.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use iofair::cgroups::Governing;
use iofair::policy::Running;
use iofair_cgroup::govern::Rules;
use iofair_disk::{History, ImageError, ImageSpec, Location, Plan, Topology};
use serde::{Deserialize, Serialize};

use crate::{privileges, process};

/// A volume on a mount that is silent for longer fails, until the mount has answered.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Question {
    pub images: Vec<ImageSpec>,
    /// If it names cgroups; with the locations of the volumes that are not among the images.
    pub policy: Option<(Running, BTreeMap<String, Location>)>,
}

#[derive(Serialize, Deserialize)]
pub struct Findings {
    pub plans: Vec<Result<Plan, ImageError>>,
    /// With the warnings, or else why the policy is wrong.
    pub rules: Result<Option<(Rules, Vec<String>)>, String>,
}

/// It answers the question, and then sends `()` when every mount has answered too.
pub fn run() -> anyhow::Result<ExitCode> {
    let link = process::begin(c"iofair-inspect", privileges::INSPECTOR, true)?;
    let Question { images, policy } = link.receive()?;
    let (plans, threads) =
        iofair_disk::inspect(&Topology::system(), &History::standard(), &images, PATIENCE)?;
    let rules = policy.map_or(Ok(None), |(policy, mut locations)| {
        locations.extend(plans.iter().flatten().map(|plan| (plan.spec.name.clone(), plan.location.clone())));
        let governing = Governing::inspect(&policy, &locations).map_err(|error| error.0)?;
        Ok(governing.map(|it| (it.rules, it.warnings)))
    });
    link.send(&Findings { plans, rules })?;
    threads.into_iter().for_each(|thread| drop(thread.join()));
    // The daemon may have lost interest.
    let _ = link.send(&());
    Ok(ExitCode::SUCCESS)
}
