//! `iofair inspect`: the daemon's process that looks at a policy's paths, any of which may hang. It is not for users.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use iofair::cgroups::{CgroupCheck, FoundDisks};
use iofair::policy::Running;
use iofair_cgroup::govern::Rules;
use iofair_disk::{Cause, Change, Device, History, ImageError, ImageSpec, Location, Plan, Topology};
use serde::{Deserialize, Serialize};

use crate::daemon::{privileges, process};

/// For one read from a disk that may be busy.
const READ_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub struct Question {
    pub images: Vec<ImageSpec>,
    /// If the policy names any.
    pub cgroups: Option<CgroupQuestion>,
    /// For each mount.
    pub patience: Duration,
    /// Whether to look at the first bytes of the last image.
    pub reads_signature: bool,
}

#[derive(Serialize, Deserialize)]
pub struct CgroupQuestion {
    /// Its file's path must be absolute, as it is parsed again in another folder.
    pub policy: Running,
    /// Of the volumes that are not among the images.
    pub locations: BTreeMap<String, Location>,
    /// By group, as they are governed now.
    pub disks: BTreeMap<String, Vec<Device>>,
}

#[derive(Serialize, Deserialize)]
pub struct Findings {
    pub plans: Vec<Result<Plan, ImageError>>,
    /// With the warnings, or else why the policy is wrong.
    pub rules: Result<Option<(Rules, Vec<String>)>, String>,
    /// The format that the last image looks like, unless that is raw, or else why nobody can tell.
    pub signature: Option<Result<String, String>>,
    /// A mount has yet to answer.
    pub is_waiting: bool,
}

/// It answers the question, and then sends `()` when every mount has answered too.
pub fn run() -> anyhow::Result<ExitCode> {
    let link = process::begin(c"iofair-inspect", privileges::INSPECTOR, true)?;
    let Question { images, cgroups, patience, reads_signature } = link.receive()?;
    // At once, so that a silent mount is waited for only once.
    let policy = cgroups.as_ref().map(|it| it.policy.clone());
    let looking = policy.map(|policy| std::thread::spawn(move || FoundDisks::look(&policy, patience)));
    let (plans, mut threads) =
        iofair_disk::inspect(&Topology::system(), &History::standard(), &images, patience)?;
    let mut is_waiting = plans.iter().any(|plan| plan.as_ref().is_err_and(|it| it.cause == Cause::Silent));
    let existing =
        plans.last().and_then(|it| it.as_ref().ok()).filter(|it| it.change != Some(Change::Create));
    let signature = existing.filter(|_| reads_signature).and_then(|plan| read_signature(plan.clone()));
    let mut rules = Ok(None);
    if let Some((CgroupQuestion { policy, mut locations, disks }, looking)) = cgroups.zip(looking) {
        let (mut found, more) = looking.join().map_err(|_| anyhow::anyhow!("cannot look at the disks"))??;
        threads.extend(more);
        (is_waiting, found.earlier) = (is_waiting || !found.is_whole, Some(disks));
        locations.extend(plans.iter().flatten().map(|plan| (plan.spec.name.clone(), plan.location.clone())));
        // The agent asks for names, and a runtime that is slow must not hold up a change.
        let cgroup_check =
            CgroupCheck::inspect(&policy, &locations, &found, Duration::ZERO).map_err(|error| error.0);
        rules = cgroup_check.map(|it| it.map(|it| (it.rules, it.warnings)));
    }
    link.send(&Findings { plans, rules, signature, is_waiting })?;
    threads.into_iter().for_each(|thread| drop(thread.join()));
    // The supervisor may have stopped listening.
    let _ = link.send(&());
    Ok(ExitCode::SUCCESS)
}

fn read_signature(plan: Plan) -> Option<Result<String, String>> {
    let (answer, answered) = std::sync::mpsc::sync_channel(1);
    std::thread::spawn(move || answer.send(iofair_disk::looks_like(&plan).map(str::to_owned)));
    answered
        .recv_timeout(READ_PATIENCE)
        .map_err(|_| "is on a disk or mount that does not answer".to_owned())
        .transpose()
}
