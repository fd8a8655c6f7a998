//! The running policy. Each change does all that can fail first, in steps that undo themselves on drop.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use iofair::policy::{Change, Running, Source};
use iofair::{Usage, cache_folders};
use iofair_cgroup::govern::Rules;
use iofair_disk::{Cause, Plan};

use super::agent::{self, Agent};
use super::inspector::Inspector;
use super::rollout::{Plans, Rollout, is_served};
use super::save::Replacement;
use super::sockets::Claim;
use super::unsaved::Unsaved;
use super::view::View;
use super::vm_sockets::VmSockets;
use super::workers::Workers;
use crate::inspect::Question;

/// A start waits this long even for a disk that does not answer, as that may only be flushing a cache.
const START_PATIENCE: Duration = Duration::from_secs(3);

pub struct Daemon {
    pub view: View,
    pub vm_sockets: VmSockets,
    pub unsaved: Unsaved,
    pub inspector: Inspector,
}

/// What was found at a policy's paths.
struct Survey {
    plans: Plans,
    rules: Option<Rules>,
    warnings: Vec<String>,
    /// The disks of volumes that are served, and whose paths have not answered.
    silent: BTreeSet<String>,
}

/// What a policy that is in force still lacks.
#[derive(Default)]
pub struct Shortfalls {
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

impl Daemon {
    pub fn start(policy: Running) -> anyhow::Result<Self> {
        policy.warnings().iter().for_each(|warning| log::warn!("{warning}"));
        let (workers, agent, mut inspector) = (Workers::new()?, Arc::<Agent>::default(), Inspector::new()?);
        let claim = Claim::new(&policy, None)?;
        agent::restore();
        let mut vm_sockets = VmSockets::default();
        let parts = Parts {
            workers: &workers,
            agent: &agent,
            inspector: &mut inspector,
            vm_sockets: &mut vm_sockets,
        };
        let applied = parts.apply(&policy, &claim, false, START_PATIENCE);
        let failures = applied.and_then(|Shortfalls { errors, .. }| {
            let state = workers.lock();
            let is_idle = !policy.names_cgroups()
                && state.volumes.iter().all(|(name, volume)| volume.failure(name, &state.all).is_some());
            match errors.first().filter(|_| is_idle) {
                Some(first) => bail!("no volume can be served: {first}"),
                None => Ok(()),
            }
        });
        let sockets = failures.and_then(|()| {
            let (sockets, mut errors) = claim.commit(None, &workers.acceptor);
            errors.pop().map_or(Ok(sockets), Err)
        });
        let sockets = sockets.inspect_err(|_| {
            agent.stop();
            // No client has written anything, so its outcome does not matter.
            let _ = workers.stop();
        })?;
        iofair_engine::remove_orphaned_devices();
        // Later messages go to commands that run in other folders.
        let file = std::path::absolute(&policy.file).unwrap_or_else(|_| policy.file.clone());
        let policy = policy.with(iofair::policy::Policy { file, ..(*policy).clone() });
        let view = View { policy, sockets, workers, agent, started_at: iofair_engine::since_boot() };
        log::info!("{}", view.summary());
        Ok(Self { view, vm_sockets, unsaved: Unsaved::default(), inspector })
    }

    /// Returns the new policy's warnings.
    pub fn reload(&mut self) -> anyhow::Result<Vec<String>> {
        let replaced = self.read_source().and_then(|source| self.replace(Running::parse(&source)?, false));
        let mut shortfalls =
            replaced.inspect_err(|error| log::error!("reload refused, the old policy stays: {error:#}"))?;
        let warnings = self.view.policy.warnings();
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        shortfalls.warnings.splice(..0, warnings);
        log::info!("reloaded: {}", self.view.summary());
        shortfalls.into_reply("The rest of the new policy is in force. Reload to try again.")
    }

    /// Tries the volumes that have failed again, and leaves the others as they are.
    pub fn retry(&mut self) -> anyhow::Result<Shortfalls> {
        self.replace(self.view.policy.clone(), true)
    }

    /// Returns the warnings that the change brings.
    pub fn set(&mut self, group: &str, assignments: &[String], save: bool) -> anyhow::Result<Vec<String>> {
        let old = self.view.policy.clone();
        let change = Change::parse(old.group_named(group).unwrap_or(group), assignments)?;
        let mut warnings = Vec::new();
        let policy = old.with(change.applied(&old, &mut warnings)?);
        warnings.extend(policy.warnings_since(&old));
        let rules = self.rules(&policy)?;
        if save {
            let write = || {
                anyhow::Ok(
                    Replacement::prepare(&policy.file, change.written(&self.read_source()?)?)?.commit()?,
                )
            };
            write().with_context(|| {
                format!("nothing was changed, as {:?} cannot take the change", policy.file)
            })?;
        }
        let View { workers, agent, sockets, .. } = &self.view;
        let rollout =
            Rollout { workers, policy: &policy, patient_until: Instant::now(), silent: BTreeSet::new() };
        rollout.regroup();
        warnings.extend(rollout.hung_disks().into_iter().chain(agent.apply(rules, &sockets.control)));
        match save {
            true => self.unsaved.forget(change.group(), change.keys()),
            false => self.unsaved.note(change.group(), &old, &policy),
        }
        self.view.policy = policy;
        log::info!("group {group:?}: set {}{}", assignments.join(" "), if save { ", and saved" } else { "" });
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(warnings)
    }

    /// Puts a new process in the agent's place. Returns a warning if that does not answer.
    pub fn renew_agent(&mut self) -> anyhow::Result<Option<String>> {
        let View { policy, agent, sockets, .. } = self.view.clone();
        let rules = self.rules(&policy).context("the old program still governs the cgroups")?;
        agent.stop();
        agent.start(&sockets.control)?;
        Ok(agent.apply(rules, &sockets.control))
    }

    fn rules(&mut self, policy: &Running) -> anyhow::Result<Option<Rules>> {
        let locations = || {
            served_plans(&self.view.workers).into_iter().map(|(name, plan)| (name, plan.location)).collect()
        };
        let question = Question {
            images: Vec::new(),
            policy: policy.names_cgroups().then(|| (policy.clone(), locations())),
        };
        Ok(self.inspector.ask(&question)?.rules.map_err(Usage)?.map(|(rules, _)| rules))
    }

    fn replace(&mut self, policy: Running, is_retry: bool) -> anyhow::Result<Shortfalls> {
        let View { workers, agent, sockets, policy: old, .. } = &self.view;
        let claim = Claim::new(&policy, Some(sockets))?;
        let parts =
            Parts { workers, agent, inspector: &mut self.inspector, vm_sockets: &mut self.vm_sockets };
        let mut shortfalls =
            parts.apply(&policy, &claim, is_retry, Duration::ZERO).inspect_err(|_| agent.stop_if_unused())?;
        let (sockets, errors) = claim.commit(Some(sockets), &workers.acceptor);
        shortfalls
            .errors
            .extend(errors.iter().map(|error| format!("{error:#}")).inspect(|error| log::error!("{error}")));
        if !is_retry {
            let dropped = self.unsaved.drop_for(old, &policy);
            shortfalls.warnings.extend(dropped.into_iter().inspect(|warning| log::warn!("{warning}")));
        }
        (self.view.policy, self.view.sockets) = (policy, sockets);
        Ok(shortfalls)
    }

    /// A pipe that was read once would block the daemon, or read as an empty policy.
    fn read_source(&self) -> anyhow::Result<Source> {
        let file = &self.view.policy.file;
        let is_special = file.metadata().is_ok_and(|meta| !meta.is_file());
        ensure!(!is_special, "{file:?} cannot be read again; start the daemon with a regular policy file");
        Ok(Source::read(file)?)
    }
}

impl Shortfalls {
    /// `rest` says what is in force, if there are errors.
    pub fn into_reply(self, rest: &str) -> anyhow::Result<Vec<String>> {
        let warnings = self.warnings.iter().map(|warning| format!("warning: {warning}\n"));
        ensure!(self.errors.is_empty(), "{}\n{}{rest}", self.errors.join("\n"), warnings.collect::<String>());
        Ok(self.warnings)
    }
}

/// What a policy's volumes and cgroups are put in force with.
struct Parts<'a> {
    workers: &'a Arc<Workers>,
    agent: &'a Arc<Agent>,
    inspector: &'a mut Inspector,
    vm_sockets: &'a mut VmSockets,
}

impl Parts<'_> {
    /// After an error, the old policy stands. What it returns has been logged.
    fn apply(
        mut self,
        policy: &Running,
        claim: &Claim,
        is_retry: bool,
        patience: Duration,
    ) -> anyhow::Result<Shortfalls> {
        let tls = policy.load_tls()?;
        let Survey { plans, rules, mut warnings, silent } = self.survey(policy, is_retry)?;
        if policy.uses_cache() {
            cache_folders::prepare()?;
        }
        if rules.is_some() {
            self.agent.start(&claim.control)?;
        }
        let vm_sockets = self.vm_sockets.bind_for(policy)?;
        let rollout =
            Rollout { workers: self.workers, policy, patient_until: Instant::now() + patience, silent };
        let prepared = rollout.prepare(&plans)?;

        warnings.extend(self.agent.apply(rules, &claim.control));
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        plans.iter().filter_map(|plan| plan.as_ref().err()).for_each(|failure| log::error!("{failure}"));
        let (has_moves, mut errors) = (prepared.has_moves, Vec::new());
        prepared.commit(&vm_sockets, tls.clone());
        if has_moves {
            let mut served = served_plans(self.workers);
            let plans =
                plans.into_iter().map(|plan| plan.map(|it| served.remove(&it.spec.name).unwrap_or(it)));
            match rollout.prepare(&plans.collect()) {
                Ok(prepared) => prepared.commit(&vm_sockets, tls),
                Err(error) => errors.push(format!("{error:#}")),
            }
        }
        self.vm_sockets.replace(vm_sockets);
        errors.extend(rollout.failures().into_iter().chain(rollout.hung_disks()));
        warnings.extend(rollout.warnings());
        Ok(Shortfalls { errors, warnings })
    }

    /// A volume that is served is never taken away for what is found, or not found, at its path.
    fn survey(&mut self, policy: &Running, is_retry: bool) -> anyhow::Result<Survey> {
        let mut served = served_plans(self.workers);
        let locations = served.iter().map(|(name, plan)| (name.clone(), plan.location.clone()));
        let question = Question {
            images: policy.images(),
            policy: policy.names_cgroups().then(|| (policy.clone(), locations.collect())),
        };
        let findings = self.inspector.ask(&question)?;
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
                (Ok(plan), _) => {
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
        // The inspector has not compared the others with these.
        for (index, other) in changed.iter().flat_map(|&index| kept.iter().map(move |&other| (index, other)))
        {
            if let Ok([Ok(plan), Ok(other)]) = plans.get_disjoint_mut([index, other]) {
                plan.check_beside(other).map_err(|error| policy.blame(&policy.volumes[index], &error))?;
            }
        }
        let (rules, more) = findings.rules.map_err(Usage)?.unzip();
        warnings.extend(more.into_iter().flatten());
        Ok(Survey { plans, rules, warnings, silent })
    }
}

/// By the volume's name.
fn served_plans(workers: &Workers) -> BTreeMap<String, Plan> {
    let state = workers.lock();
    let plans = state.all.values().flat_map(|worker| worker.wanted.volumes.iter().map(|volume| &volume.plan));
    plans
        .filter(|plan| is_served(&state, &plan.spec.name))
        .map(|plan| (plan.spec.name.clone(), plan.clone()))
        .collect()
}
