//! Puts a policy's volumes and cgroups in force. All that can fail comes first, in steps that undo themselves.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{bail, ensure};
use iofair::os::cache_folders;
use iofair::os::socket::SocketFile;
use iofair::policy::{Running, Volume};
use rustix::process::geteuid;

use super::agent::Agent;
use super::attempt::{Attempt, LATE_PATIENCE};
use super::inspection::{Inspection, served_plans};
use super::late::LateAnswers;
use super::rollout::{Rollout, is_served};
use super::vm_sockets::VmSockets;
use super::workers::Workers;

/// What a policy that is in force still lacks.
#[derive(Default)]
pub struct Shortfalls {
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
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
pub struct Applier<'a> {
    pub workers: &'a Arc<Workers>,
    pub agent: &'a Arc<Agent>,
    pub late: &'a mut LateAnswers,
    pub vm_sockets: &'a mut Arc<VmSockets>,
}

impl Applier<'_> {
    /// Fails if there is nothing to do, and neither a mount nor `iofair volume` may yet bring something.
    pub fn start(&mut self, policy: &Running, control: &Arc<SocketFile>) -> anyhow::Result<()> {
        let is_idle = |workers: &Workers| {
            let state = workers.lock();
            !policy.names_cgroups()
                && policy.include.is_none()
                && state.volumes.iter().all(|(name, it)| it.failure(name, &state.all).is_some())
        };
        let mut shortfalls = self.apply(policy, control, Attempt::START, || Ok(()))?;
        if is_idle(self.workers) && self.late.is_expecting() && self.late.wait(LATE_PATIENCE) {
            shortfalls = self.apply(
                policy,
                control,
                Attempt { mount_patience: LATE_PATIENCE, ..Attempt::START },
                || Ok(()),
            )?;
        }
        match shortfalls.errors.first().filter(|_| is_idle(self.workers) && !self.late.is_expecting()) {
            Some(first) => bail!("no volume can be served: {first}"),
            None => Ok(()),
        }
    }

    /// After an error, the old policy stands. `confirm` is the last step that can cause one.
    /// The shortfalls have been logged.
    pub fn apply(
        &mut self,
        policy: &Running,
        control: &Arc<SocketFile>,
        attempt: Attempt,
        confirm: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<Shortfalls> {
        let only = attempt.scope.only();
        let tls = if only.is_some() { self.workers.lock().tls.clone() } else { policy.load_tls()? };
        let Inspection { mut plans, rules, mut warnings, silent } =
            Inspection::take(policy, attempt, self.workers, self.agent, self.late)?;
        if policy.uses_cache() {
            cache_folders::prepare()?;
        }
        if let Some(rules) = rules.as_ref().filter(|_| only.is_none()) {
            self.agent.start(control)?;
            self.agent.claim(rules)?;
        }
        let is_in_scope = |volume: &Volume| only.is_none_or(|name| name == volume.image.name);
        let (vm_sockets, failures) = self.vm_sockets.bind_for(policy, is_in_scope, self.late)?;
        let patient_until = Instant::now() + attempt.disk_patience;
        let rollout = Rollout { workers: self.workers, policy, patient_until, silent };
        let judged = failures.into_iter().try_for_each(|(index, why)| {
            let volume = &policy.volumes[index];
            let placed = policy.at(volume.lines.of("vhost-user"), &why);
            if vm_sockets.of(volume).is_some() {
                warnings.push(format!("{placed}; it keeps the socket that it has"));
            } else if only.is_some() || is_served(&self.workers.lock(), &volume.image.name) {
                bail!(placed);
            } else if plans[index].is_ok() {
                plans[index] = Err(why);
            }
            Ok(())
        });
        let prepared = judged.and_then(|()| rollout.prepare(&plans, only));
        let prepared = prepared.and_then(|it| confirm().map(|()| it));
        let prepared = prepared.inspect_err(|_| vm_sockets.remove_all_but(self.vm_sockets))?;

        if attempt.scope.touches_cgroups() {
            warnings.extend(self.agent.apply(rules, control));
        }
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        let failures = plans.iter().filter_map(|plan| plan.as_ref().err().filter(|_| only.is_none()));
        failures.for_each(|failure| log::error!("{failure}"));
        let (has_moves, mut errors) = (prepared.has_moves, Vec::new());
        warnings.extend(prepared.commit(&vm_sockets, tls.clone()));
        if has_moves {
            let mut served = served_plans(self.workers);
            let plans =
                plans.into_iter().map(|plan| plan.map(|it| served.remove(&it.spec.name).unwrap_or(it)));
            match rollout.prepare(&plans.collect(), None) {
                Ok(prepared) => warnings.extend(prepared.commit(&vm_sockets, tls)),
                Err(error) => errors.push(format!("{error:#}")),
            }
        }
        vm_sockets.take_over_from(self.vm_sockets).iter().for_each(|error| log::error!("{error}"));
        *self.vm_sockets = Arc::new(vm_sockets);
        if only.is_none() {
            self.report_unserved_caches();
            errors.extend(rollout.failures().into_iter().chain(rollout.hung_disks()));
        } else {
            warnings.extend(rollout.hung_disks());
        }
        warnings.extend(rollout.warnings());
        Ok(Shortfalls { errors, warnings })
    }

    fn report_unserved_caches(&self) {
        let setups: Vec<_> =
            self.workers.lock().all.values().map(|it| Arc::clone(&it.wanted.volumes)).collect();
        let images =
            setups.iter().flat_map(|volumes| volumes.iter().map(|it| it.plan.path.as_path())).collect();
        iofair_engine::report_unserved_caches(cache_folders::of_user(geteuid().as_raw()), &images);
    }
}
