//! The running policy. Each change does all that can fail first, in steps that undo themselves on drop.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use iofair::Usage;
use iofair::policy::{Change, Mode, Running, lineage};
use iofair_cgroup::govern::Rules;

use super::agent::{self, Agent};
use super::apply::{Applier, Shortfalls};
use super::attempt::{Attempt, LOOK_PATIENCE, Scope};
use super::editor::{Editor, cannot_take};
use super::holder_record::{self, HolderRecord};
use super::inspection::cgroup_question;
use super::late::{LateAnswers, Subject};
use super::rollout::Rollout;
use super::sockets::NewSockets;
use super::unsaved::Unsaved;
use super::view::View;
use super::workers::Workers;
use super::{file_requests, inspector};
use crate::daemon::inspect::Question;

pub struct Daemon {
    pub view: View,
    pub unsaved: Unsaved,
    pub late: LateAnswers,
    /// For each shared volume whose image the other daemon does not have open.
    pub alone_since: BTreeMap<String, Instant>,
}

impl Daemon {
    pub fn start(policy: Running) -> anyhow::Result<Self> {
        policy.warnings().iter().for_each(|warning| log::warn!("{warning}"));
        let (workers, agent, mut late) = (Workers::new()?, Arc::<Agent>::default(), LateAnswers::new()?);
        let new_sockets = NewSockets::new(&policy, None)?;
        agent::restore();
        let (policy, has_record) = holder_record::load_into(policy, &workers.catalog)?;
        let mut vm_sockets = Arc::default();
        let mut applier =
            Applier { workers: &workers, agent: &agent, late: &mut late, vm_sockets: &mut vm_sockets };
        let sockets = applier.start(&policy, &new_sockets.control).and_then(|()| {
            let (sockets, mut errors) = new_sockets.commit(None, &workers.acceptor);
            errors.pop().map_or(Ok(sockets), Err)
        });
        let sockets = sockets.inspect_err(|_| {
            agent.stop();
            // No client has written anything, so its outcome does not matter.
            let _ = workers.stop();
            file_requests::remove(vm_sockets.files());
        })?;
        iofair_engine::remove_orphaned_devices();
        // Later messages go to commands that run in other folders.
        let (policy, started_at) = (policy.with_absolute_path(), iofair_engine::since_boot());
        let holders = HolderRecord::start(&policy, &workers.catalog, has_record)?;
        let view = View { policy, sockets, vm_sockets, workers, agent, holders, started_at };
        log::info!("{}", view.summary());
        Ok(Self { view, unsaved: Unsaved::default(), late, alone_since: BTreeMap::new() })
    }

    /// Returns the new policy's warnings.
    pub fn reload(&mut self) -> anyhow::Result<Vec<String>> {
        let replaced = file_requests::read_policy(&self.view.policy.file)
            .and_then(|sources| self.replace(self.view.policy.reloaded(sources)?, Attempt::RELOAD));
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
        self.replace(
            self.view.policy.clone(),
            Attempt { scope: Scope::Failed, mount_patience, ..Attempt::RELOAD },
        )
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
            let is_transient = old.groups.get(change.group()).is_some_and(|it| !it.is_declared)
                && old.volumes.iter().all(|it| lineage(&it.group).all(|name| name != change.group()));
            if let Some(snapshot) =
                old.transient.snapshots.iter().find(|it| is_transient && it.group == change.group())
            {
                bail!(Usage(format!(
                    "group {group:?} ends with snapshot {:?}, and is not saved; leave --save out",
                    snapshot.name
                )));
            }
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

    /// Their warnings are returned only if a mount is silent, as the others were given when the policy was read.
    fn rules(&mut self, policy: &Running) -> anyhow::Result<(Option<Rules>, Vec<String>)> {
        let cgroups = cgroup_question(policy, &self.view.workers, &self.view.agent);
        let question =
            Question { images: Vec::new(), cgroups, patience: LOOK_PATIENCE, reads_signature: false };
        let findings = inspector::ask(&question, Subject::Disks, &mut self.late)?;
        let (rules, warnings) = findings.rules.map_err(Usage)?.unzip();
        Ok((rules, warnings.filter(|_| findings.is_waiting).unwrap_or_default()))
    }

    fn replace(&mut self, policy: Running, attempt: Attempt) -> anyhow::Result<Shortfalls> {
        let View { workers, agent, sockets, vm_sockets, policy: old, .. } = &mut self.view;
        let new_sockets = NewSockets::new(&policy, Some(sockets))?;
        let mut applier = Applier { workers, agent, late: &mut self.late, vm_sockets };
        let mut shortfalls = applier
            .apply(&policy, &new_sockets.control, attempt, || Ok(()))
            .inspect_err(|_| agent.stop_if_unused())?;
        let (sockets, errors) = new_sockets.commit(Some(sockets), &workers.acceptor);
        shortfalls
            .errors
            .extend(errors.iter().map(|error| format!("{error:#}")).inspect(|error| log::error!("{error}")));
        if matches!(attempt.scope, Scope::All) {
            let dropped = self.unsaved.drop_for(old, &policy);
            shortfalls.warnings.extend(dropped.into_iter().inspect(|warning| log::warn!("{warning}")));
        }
        self.view.holders.follow(&policy);
        (self.view.policy, self.view.sockets) = (policy, sockets);
        Ok(shortfalls)
    }
}
