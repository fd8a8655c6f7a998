//! The running policy. Each change does all that can fail first, in steps that undo themselves on drop.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use iofair::policy::{Change, Mode, Policy, Running};
use iofair::{Usage, cache_folders};
use iofair_cgroup::govern::Rules;
use iofair_disk::{Cause, Plan};
use rustix::process::geteuid;

use super::agent::{self, Agent};
use super::editor::{Editor, cannot_take};
use super::late::{LateAnswers, Subject};
use super::rollout::{Plans, Rollout, is_served};
use super::sockets::Claim;
use super::unsaved::Unsaved;
use super::view::View;
use super::vm_sockets::VmSockets;
use super::workers::Workers;
use super::{errands, inspector};
use crate::inspect::{CgroupQuestion, Question};

/// A start waits this long even for a disk that does not answer, as that may only be flushing a cache.
const START_PATIENCE: Duration = Duration::from_secs(3);
/// A volume on a mount that is silent for longer fails, until the mount has answered.
pub const LOOK_PATIENCE: Duration = Duration::from_secs(1);
/// For a mount that has answered late, and for a start that has nothing else to serve.
pub const LATE_PATIENCE: Duration = Duration::from_secs(5);

pub struct Daemon {
    pub view: View,
    pub unsaved: Unsaved,
    pub late: LateAnswers,
}

/// What was found at a policy's paths.
struct Survey {
    plans: Plans,
    rules: Option<Rules>,
    warnings: Vec<String>,
    /// The disks of volumes that are served, and whose paths have not answered.
    silent: BTreeSet<String>,
}

/// One go at putting a policy in force.
#[derive(Clone, Copy)]
struct Attempt {
    /// The volumes that are served stay as they are.
    is_retry: bool,
    mount_patience: Duration,
    /// For a disk that is known not to answer.
    disk_patience: Duration,
}

impl Attempt {
    const RELOAD: Self =
        Self { is_retry: false, mount_patience: LOOK_PATIENCE, disk_patience: Duration::ZERO };
    const START: Self = Self { disk_patience: START_PATIENCE, ..Self::RELOAD };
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
        let (workers, agent, mut late) = (Workers::new()?, Arc::<Agent>::default(), LateAnswers::new()?);
        let claim = Claim::new(&policy, None)?;
        agent::restore();
        let mut vm_sockets = Arc::default();
        let mut parts =
            Parts { workers: &workers, agent: &agent, late: &mut late, vm_sockets: &mut vm_sockets };
        let sockets = parts.start(&policy, &claim).and_then(|()| {
            let (sockets, mut errors) = claim.commit(None, &workers.acceptor);
            errors.pop().map_or(Ok(sockets), Err)
        });
        let sockets = sockets.inspect_err(|_| {
            agent.stop();
            // No client has written anything, so its outcome does not matter.
            let _ = workers.stop();
            errands::remove(vm_sockets.files());
        })?;
        iofair_engine::remove_orphaned_devices();
        // Later messages go to commands that run in other folders.
        let (policy, started_at) = (with_absolute_path(&policy), iofair_engine::since_boot());
        let view = View { policy, sockets, vm_sockets, workers, agent, started_at };
        log::info!("{}", view.summary());
        Ok(Self { view, unsaved: Unsaved::default(), late })
    }

    /// Returns the new policy's warnings.
    pub fn reload(&mut self) -> anyhow::Result<Vec<String>> {
        let only_watches = self.view.policy.only_watches;
        let replaced = errands::read_policy(&self.view.policy.file).and_then(|sources| {
            let (policy, old) = (Running::parse(sources)?.only_watching(only_watches), &self.view.policy);
            let has_vanished = policy.lacks_include && !old.lacks_include && policy.include == old.include;
            if let Some(folder) = policy.include.as_ref().filter(|_| has_vanished) {
                let why = format!(
                    "the folder {folder:?} has gone; restore it, or make it anew to drop its volumes"
                );
                bail!(Usage(policy.at(policy.lines.of("include"), why)));
            }
            self.replace(policy, Attempt::RELOAD)
        });
        let mut shortfalls =
            replaced.inspect_err(|error| log::error!("reload refused, the old policy stays: {error:#}"))?;
        let warnings = self.view.policy.warnings();
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        shortfalls.warnings.splice(..0, warnings);
        log::info!("reloaded: {}", self.view.summary());
        shortfalls.into_reply("The rest of the new policy is in force. Reload to try again.")
    }

    /// Tries the volumes that have failed again, and leaves the others as they are.
    pub fn retry(&mut self, mount_patience: Duration) -> anyhow::Result<Shortfalls> {
        self.replace(self.view.policy.clone(), Attempt { is_retry: true, mount_patience, ..Attempt::RELOAD })
    }

    /// Returns the warnings that the change brings.
    pub fn set(&mut self, group: &str, assignments: &[String], save: bool) -> anyhow::Result<Vec<String>> {
        let old = self.view.policy.clone();
        let change = Change::parse(old.group_named(group).unwrap_or(group), assignments)?;
        if !group.is_empty() && !old.groups.contains_key(change.group()) {
            let matches = self.view.agent.matches();
            let names: Vec<_> = old.groups.keys().chain(&matches).map(String::as_str).collect();
            ensure!(names.contains(&group), change.unknown(&names));
        }
        let mut warnings = Vec::new();
        let policy = old.with(change.applied(&old, &mut warnings)?);
        if policy.mode_of(change.group()) == Mode::Watch && change.keys().all(|key| key.is_some()) {
            warnings
                .push(format!("group {group:?} is only watched; add mode=enforce for this to take effect"));
        }
        warnings.extend(policy.warnings_since(&old));
        let (rules, more) = self.rules(&policy)?;
        warnings.extend(more);
        if save {
            let (editor, saved) = Editor::open(&policy)?;
            editor.prepare(change.written(&saved).with_context(|| cannot_take(&policy.file))?)?.commit()?;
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
        let subject = if group.is_empty() { "policy".to_owned() } else { format!("group {group:?}") };
        log::info!("{subject}: set {}{}", assignments.join(" "), if save { ", and saved" } else { "" });
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(warnings)
    }

    /// Puts a new process in the agent's place. Returns warnings.
    pub fn renew_agent(&mut self) -> anyhow::Result<Vec<String>> {
        let View { policy, agent, sockets, .. } = self.view.clone();
        let (rules, mut warnings) =
            self.rules(&policy).context("the old program still governs the cgroups")?;
        agent.stop();
        agent.start(&sockets.control)?;
        warnings.extend(agent.apply(rules, &sockets.control));
        Ok(warnings)
    }

    /// With their warnings if a mount is silent. Otherwise those are known.
    fn rules(&mut self, policy: &Running) -> anyhow::Result<(Option<Rules>, Vec<String>)> {
        let cgroups = cgroup_question(policy, &self.view.workers, &self.view.agent);
        let question = Question { images: Vec::new(), cgroups, patience: LOOK_PATIENCE };
        let findings = inspector::ask(&question, Subject::Disks, &mut self.late)?;
        let (rules, warnings) = findings.rules.map_err(Usage)?.unzip();
        Ok((rules, warnings.filter(|_| findings.is_waiting).unwrap_or_default()))
    }

    fn replace(&mut self, policy: Running, attempt: Attempt) -> anyhow::Result<Shortfalls> {
        let View { workers, agent, sockets, vm_sockets, policy: old, .. } = &mut self.view;
        let claim = Claim::new(&policy, Some(sockets))?;
        let mut parts = Parts { workers, agent, late: &mut self.late, vm_sockets };
        let mut shortfalls = parts.apply(&policy, &claim, attempt).inspect_err(|_| agent.stop_if_unused())?;
        let (sockets, errors) = claim.commit(Some(sockets), &workers.acceptor);
        shortfalls
            .errors
            .extend(errors.iter().map(|error| format!("{error:#}")).inspect(|error| log::error!("{error}")));
        if !attempt.is_retry {
            let dropped = self.unsaved.drop_for(old, &policy);
            shortfalls.warnings.extend(dropped.into_iter().inspect(|warning| log::warn!("{warning}")));
        }
        (self.view.policy, self.view.sockets) = (policy, sockets);
        Ok(shortfalls)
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
    late: &'a mut LateAnswers,
    vm_sockets: &'a mut Arc<VmSockets>,
}

impl Parts<'_> {
    /// Fails if there is nothing to do, and no mount may yet bring something.
    fn start(&mut self, policy: &Running, claim: &Claim) -> anyhow::Result<()> {
        let is_idle = |workers: &Workers| {
            let state = workers.lock();
            // With `include` it waits for `iofair volume add`.
            !policy.names_cgroups()
                && policy.include.is_none()
                && state.volumes.iter().all(|(name, it)| it.failure(name, &state.all).is_some())
        };
        let mut shortfalls = self.apply(policy, claim, Attempt::START)?;
        if is_idle(self.workers) && self.late.is_expecting() && self.late.wait(LATE_PATIENCE) {
            shortfalls =
                self.apply(policy, claim, Attempt { mount_patience: LATE_PATIENCE, ..Attempt::START })?;
        }
        match shortfalls.errors.first().filter(|_| is_idle(self.workers) && !self.late.is_expecting()) {
            Some(first) => bail!("no volume can be served: {first}"),
            None => Ok(()),
        }
    }

    /// After an error, the old policy stands. What it returns has been logged.
    fn apply(&mut self, policy: &Running, claim: &Claim, attempt: Attempt) -> anyhow::Result<Shortfalls> {
        let tls = policy.load_tls()?;
        let Survey { mut plans, rules, mut warnings, silent } = self.survey(policy, attempt)?;
        if policy.uses_cache() {
            cache_folders::prepare()?;
        }
        if let Some(rules) = &rules {
            self.agent.start(&claim.control)?;
            self.agent.claim(rules)?;
        }
        let (vm_sockets, failures) = self.vm_sockets.bind_for(policy, self.late)?;
        let patient_until = Instant::now() + attempt.disk_patience;
        let rollout = Rollout { workers: self.workers, policy, patient_until, silent };
        let judged = failures.into_iter().try_for_each(|(index, why)| {
            let volume = &policy.volumes[index];
            let placed = policy.at(volume.lines.of("vhost-user"), &why);
            if vm_sockets.of(volume).is_some() {
                warnings.push(format!("{placed}; it keeps the socket that it has"));
            } else if is_served(&self.workers.lock(), &volume.image.name) {
                bail!(placed);
            } else if plans[index].is_ok() {
                plans[index] = Err(why);
            }
            Ok(())
        });
        let prepared = judged.and_then(|()| rollout.prepare(&plans));
        let prepared = prepared.inspect_err(|_| vm_sockets.remove_all_but(self.vm_sockets))?;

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
        vm_sockets.succeed(self.vm_sockets).iter().for_each(|error| log::error!("{error}"));
        *self.vm_sockets = Arc::new(vm_sockets);
        self.report_unclaimed_caches();
        errors.extend(rollout.failures().into_iter().chain(rollout.hung_disks()));
        warnings.extend(rollout.warnings());
        Ok(Shortfalls { errors, warnings })
    }

    fn report_unclaimed_caches(&self) {
        let setups: Vec<_> =
            self.workers.lock().all.values().map(|it| Arc::clone(&it.wanted.volumes)).collect();
        let images =
            setups.iter().flat_map(|volumes| volumes.iter().map(|it| it.plan.path.as_path())).collect();
        iofair_engine::report_unclaimed_caches(cache_folders::of_user(geteuid().as_raw()), &images);
    }

    /// A volume that is served is never taken away for what is found, or not found, at its path.
    fn survey(&mut self, policy: &Running, attempt: Attempt) -> anyhow::Result<Survey> {
        let (mut served, is_retry) = (served_plans(self.workers), attempt.is_retry);
        let cgroups = cgroup_question(policy, self.workers, self.agent);
        let question = Question { images: policy.images(), cgroups, patience: attempt.mount_patience };
        let findings = inspector::ask(&question, Subject::Images, self.late)?;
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

fn cgroup_question(policy: &Running, workers: &Workers, agent: &Agent) -> Option<CgroupQuestion> {
    policy.names_cgroups().then(|| CgroupQuestion {
        policy: with_absolute_path(policy),
        locations: served_plans(workers).into_iter().map(|(name, plan)| (name, plan.location)).collect(),
        disks: agent
            .rules()
            .into_iter()
            .flat_map(|it| it.rules)
            .map(|rule| (rule.group, rule.disks))
            .collect(),
    })
}

/// For a process in another folder.
fn with_absolute_path(policy: &Running) -> Running {
    let file = std::path::absolute(&policy.file).unwrap_or_else(|_| policy.file.clone());
    policy.with(Policy { file, ..(**policy).clone() })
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
