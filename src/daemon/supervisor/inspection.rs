//! What is found at a policy's paths, and what that means for the volumes that are served.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{anyhow, bail};
use iofair::Usage;
use iofair::policy::{Running, Volume};
use iofair_cgroup::govern::Rules;
use iofair_disk::{Cause, Change, Plan};

use super::agent::Agent;
use super::attempt::{Attempt, Scope};
use super::inspector;
use super::late::{LateAnswers, Subject};
use super::rollout::{Plans, is_served};
use super::workers::Workers;
use crate::daemon::inspect::{CgroupQuestion, Findings, Question};

#[derive(Default)]
pub struct Inspection {
    pub plans: Plans,
    pub rules: Option<Rules>,
    pub warnings: Vec<String>,
    /// The disks of volumes that are served, and whose paths have not answered.
    pub silent: BTreeSet<String>,
}

impl Inspection {
    pub fn take(
        policy: &Running,
        attempt: Attempt,
        workers: &Workers,
        agent: &Agent,
        late: &mut LateAnswers,
    ) -> anyhow::Result<Self> {
        let touches_cgroups = attempt.scope.touches_cgroups();
        let cgroups = touches_cgroups.then(|| cgroup_question(policy, workers, agent)).flatten();
        let question = Question {
            images: Vec::new(),
            cgroups,
            patience: attempt.mount_patience,
            reads_signature: false,
        };
        match attempt.scope {
            Scope::One { name, .. } => Self::of_one(policy, name, question, workers, late),
            scope => Self::of_all(policy, matches!(scope, Scope::Failed), question, workers, late),
        }
    }

    /// A volume that is served is never taken away for what is found, or not found, at its path.
    fn of_all(
        policy: &Running,
        is_retry: bool,
        question: Question,
        workers: &Workers,
        late: &mut LateAnswers,
    ) -> anyhow::Result<Self> {
        let mut served = served_plans(workers);
        let question = Question { images: policy.images(), ..question };
        let findings = inspector::ask(&question, Subject::Images, late)?;
        let (mut plans, mut warnings, mut silent) = (Vec::new(), Vec::new(), BTreeSet::new());
        let (mut kept, mut changed) = (Vec::new(), Vec::new());
        for (volume, found) in policy.volumes.iter().zip(findings.plans) {
            let old = served.remove(&volume.image.name);
            let is_same = old.as_ref().is_some_and(|old| old.spec == volume.image);
            plans.push(match (found, old) {
                (_, Some(old)) if is_retry => {
                    kept.push(plans.len());
                    Ok(old)
                }
                (Ok(mut plan), old) => {
                    warnings.extend(old.and_then(|old| plan.keep_bases(&old)));
                    changed.extend((!is_same).then_some(plans.len()));
                    Ok(plan)
                }
                (Err(error), Some(old)) if is_same && error.cause != Cause::Policy => {
                    kept.push(plans.len());
                    silent.extend((error.cause == Cause::Silent).then(|| old.disk.clone()));
                    warnings.push(format!(
                        "{}; it keeps the image that it has open",
                        policy.blame(volume, &error)
                    ));
                    Ok(old)
                }
                (Err(error), None) if error.cause != Cause::Policy || is_retry => Err(error.message),
                (Err(error), _) => return Err(policy.blame(volume, &error)),
            });
        }
        compare(policy, &mut plans, &changed, &kept)?;
        let (rules, more) = findings.rules.map_err(Usage)?.unzip();
        warnings.extend(more.into_iter().flatten());
        Ok(Self { plans, rules, warnings, silent })
    }

    fn of_one(
        policy: &Running,
        name: &str,
        mut question: Question,
        workers: &Workers,
        late: &mut LateAnswers,
    ) -> anyhow::Result<Self> {
        let (mut plans, mut warnings) = (known_plans(policy, workers), Vec::new());
        let index = policy.volumes.iter().position(|it| it.image.name == name);
        if let Some(Volume { image, .. }) = index.map(|index| &policy.volumes[index]) {
            // These reach to the end of the file, so they would grow with it.
            let others = policy.volumes.iter().map(|it| &it.image);
            let others = others.filter(|it| it.path == image.path && it.size.is_none() && it.name != name);
            question.images = others.chain([image]).cloned().collect();
            question.reads_signature = image.format.is_none() && !workers.lock().volumes.contains_key(name);
        }
        let Findings { plans: mut found, rules, signature, .. } =
            inspector::ask(&question, Subject::Images, late)?;
        if let Some((index, found)) = index.zip(found.pop()) {
            let volume = &policy.volumes[index];
            let mut plan = found.map_err(|error| policy.blame(volume, &error))?;
            if question.reads_signature {
                refuse_other_formats(&plan, signature)?;
            }
            let is_replaced = plans[index].as_ref().is_ok_and(|old| !old.shares_a_lock_with(&plan));
            if is_replaced && is_served(&workers.lock(), name) {
                bail!(
                    "volume {name:?}: {:?} is no longer the image that is served; restore it, or reload",
                    plan.spec.path
                );
            }
            let served = plans[index].as_ref().ok().filter(|_| is_served(&workers.lock(), name));
            warnings.extend(served.and_then(|old| plan.keep_bases(old)));
            plans[index] = Ok(plan);
            compare(policy, &mut plans, &[index], &Vec::from_iter(0..policy.volumes.len()))?;
        }
        // The warnings about cgroups are not this volume's.
        Ok(Self { plans, rules: rules.map_err(Usage)?.map(|(rules, _)| rules), warnings, ..Self::default() })
    }
}

/// The inspector has not compared the `changed` plans with those that are `kept`.
fn compare(policy: &Running, plans: &mut Plans, changed: &[usize], kept: &[usize]) -> anyhow::Result<()> {
    for (index, other) in changed.iter().flat_map(|&index| kept.iter().map(move |&other| (index, other))) {
        if let Ok([Ok(plan), Ok(other)]) = plans.get_disjoint_mut([index, other]) {
            plan.check_beside(other).map_err(|error| policy.blame(&policy.volumes[index], &error))?;
        }
    }
    Ok(())
}

/// A guest may have written any header to a raw image, so what it looks like decides nothing.
fn refuse_other_formats(plan: &Plan, signature: Option<Result<String, String>>) -> anyhow::Result<()> {
    let (name, path) = (&plan.spec.name, &plan.spec.path);
    let is_misnamed = plan.change == Some(Change::Create) && path.extension().is_some_and(|it| it == "qcow2");
    let why = match signature
        .transpose()
        .map_err(|why| anyhow!("volume {name:?}: {path:?} {why}"))?
        .as_deref()
    {
        Some("qcow2") => {
            "looks like a qcow2 image; add format=qcow2, or format=raw to serve its bytes as they are".into()
        }
        Some(other) => format!(
            "looks like a {other} image; convert it with qemu-img, or add format=raw to serve its bytes as they are"
        ),
        None if is_misnamed => "would be created as a raw image; add format=qcow2, or format=raw".into(),
        None => return Ok(()),
    };
    bail!(Usage(format!("volume {name:?}: {path:?} {why}")))
}

pub fn cgroup_question(policy: &Running, workers: &Workers, agent: &Agent) -> Option<CgroupQuestion> {
    policy.names_cgroups().then(|| CgroupQuestion {
        policy: policy.with_absolute_path(),
        locations: served_plans(workers).into_iter().map(|(name, plan)| (name, plan.location)).collect(),
        disks: agent
            .rules()
            .into_iter()
            .flat_map(|it| it.rules)
            .map(|rule| (rule.group, rule.disks))
            .collect(),
    })
}

/// By the volume's name.
pub fn served_plans(workers: &Workers) -> BTreeMap<String, Plan> {
    let state = workers.lock();
    let served = state.plans().filter(|plan| is_served(&state, &plan.spec.name));
    served.map(|plan| (plan.spec.name.clone(), plan.clone())).collect()
}

/// What the workers have been given, whether or not they could serve it.
fn known_plans(policy: &Running, workers: &Workers) -> Plans {
    let state = workers.lock();
    let given: BTreeMap<_, _> = state.plans().map(|plan| (&plan.spec.name, plan)).collect();
    let plan = |name: &String| {
        let failure = || state.volumes.get(name).and_then(|it| it.failure(name, &state.all));
        let unplanned = || format!("volume {name:?} is not served; run `iofair reload`");
        given.get(name).copied().cloned().ok_or_else(|| failure().unwrap_or_else(unplanned))
    };
    policy.volumes.iter().map(|volume| plan(&volume.image.name)).collect()
}
