//! The running policy. Each change does all that can fail first, in steps that undo themselves on drop.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use iofair::policy::{Change, Policy, Source};
use iofair::snapshot::{Past, Snapshot};
use iofair::socket::{RETRY_PAUSE, TEARDOWN};
use iofair::{cache_folders, runtime};
use iofair_disk::{Image, Images};
use iofair_engine::{Engine, Group, Layout, Shortfalls, Tls, Volume};

use super::cgroups::Cgroups;
use super::exports::VmSockets;
use super::save::Replacement;
use super::sockets::{Claim, Sockets};
use super::unsaved::Unsaved;

pub struct Daemon {
    engine: Engine,
    /// One for each of the policy's volumes.
    served: Vec<Image>,
    images: Images,
    sockets: Sockets,
    cgroups: Cgroups,
    vm_sockets: VmSockets,
    policy: Policy,
    tls: Option<Tls>,
    started: Instant,
    past: Past,
    unsaved: Unsaved,
}

impl Daemon {
    pub fn start(mut policy: Policy) -> anyhow::Result<Self> {
        policy.warnings().iter().for_each(|warning| log::warn!("{warning}"));
        let tls = policy.load_tls()?;
        prepare_caches(&policy)?;
        let claim = Claim::new(&policy, None)?;
        let mut cgroups = Cgroups::restored();
        let prepared = cgroups.prepare(&policy)?;
        prepared.warnings().iter().for_each(|warning| log::warn!("{warning}"));
        let mut images = Images::new();
        let specs = policy.images();
        let deadline = Instant::now() + TEARDOWN;
        let mut opening = loop {
            match images.open(&specs) {
                Ok(opening) => break opening,
                // A daemon that was just killed may hold its locks a little longer than its sockets.
                Err(error) if !error.in_policy && claim.follows_a_crash && Instant::now() < deadline => {}
                Err(error) => return Err(policy.blame(&error)),
            }
            std::thread::sleep(RETRY_PAUSE);
        };
        let served = opening.images().to_vec();
        let vm_sockets = VmSockets::default().bind_for(&policy)?;
        cgroups.commit(prepared);
        let mut engine = Engine::start(runtime::folder(), cache_folders::of_user)?;
        let sockets = engine
            .apply_growing(layout(&policy, &served, &vm_sockets, &tls), || opening.grow())
            .and_then(|Shortfalls { errors, warnings }| {
                warnings.iter().for_each(|warning| log::warn!("{warning}"));
                errors.into_iter().next().map_or(Ok(()), Err)
            })
            .map_err(|error| blame(&policy, error))
            .and_then(|()| claim.bind());
        let sockets = match sockets.and_then(|bound| Sockets::new(bound, &mut engine)) {
            Ok(sockets) => sockets,
            Err(error) => {
                // No client has written anything, so its outcome does not matter.
                let _ = engine.shutdown();
                return Err(error);
            }
        };
        opening.commit();
        // Later messages go to commands that run in other folders.
        policy.file = std::path::absolute(&policy.file).unwrap_or(policy.file);
        let daemon = Self {
            engine,
            served,
            images,
            sockets,
            vm_sockets,
            cgroups,
            policy,
            tls,
            started: Instant::now(),
            past: Past::default(),
            unsaved: Unsaved::default(),
        };
        log::info!("{}", daemon.summary());
        Ok(daemon)
    }

    /// The sockets go last, so that their absence means that all is flushed and unlocked.
    pub fn stop(self) -> anyhow::Result<()> {
        log::info!("stopping");
        drop(self.cgroups);
        let flushed = self.engine.shutdown().context("cannot stop cleanly");
        drop((self.served, self.images));
        drop((self.vm_sockets, self.sockets));
        flushed
    }

    pub fn control(&self) -> &UnixListener {
        self.sockets.control.listener()
    }

    pub fn metrics(&self) -> &[TcpListener] {
        self.sockets.metrics()
    }

    /// Has this eventfd written once, at the next request for a volume.
    pub fn wake_when_busy(&mut self, waker: Arc<OwnedFd>) {
        self.engine.wake_when_busy(waker);
    }

    pub fn start_trace(&mut self) -> iofair_engine::Trace {
        self.engine.start_trace()
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot {
            uptime_seconds: self.started.elapsed().as_secs_f64(),
            listen: self.sockets.addresses(),
            metrics: self.sockets.metrics_addresses(),
            ..Snapshot::gather(&self.policy, &self.engine.snapshot())
        };
        self.past.add_to(&mut snapshot);
        self.cgroups.add_to(&mut snapshot);
        snapshot
    }

    /// Returns the new policy's warnings.
    pub fn reload(&mut self) -> anyhow::Result<Vec<String>> {
        let replaced = self.read_source().and_then(|source| self.replace(Policy::parse(&source)?));
        let Shortfalls { errors, warnings: noted } =
            replaced.inspect_err(|error| log::error!("reload refused, the old policy stays: {error:#}"))?;
        let warnings = [self.policy.warnings(), noted].concat();
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        log::info!("reloaded: {}", self.summary());
        errors.iter().for_each(|error| log::error!("{error}"));
        let errors: Vec<_> = errors.iter().map(ToString::to_string).collect();
        ensure!(
            errors.is_empty(),
            "{}\nThe rest of the new policy is in force. Reload to try again.",
            errors.join("\n")
        );
        Ok(warnings)
    }

    fn replace(&mut self, policy: Policy) -> anyhow::Result<Shortfalls> {
        let prepared = self.cgroups.prepare(&policy)?;
        let warnings = prepared.warnings();
        let tls = policy.load_tls()?;
        prepare_caches(&policy)?;
        let claim = Claim::new(&policy, Some(&self.sockets))?;
        let mut opening = self.images.open(&policy.images()).map_err(|error| policy.blame(&error))?;
        let vm_sockets = self.vm_sockets.bind_for(&policy)?;
        // Before the engine's step, which could not be taken back: it drops the clients of removed volumes.
        let bound = claim.bind()?;
        let before = Snapshot::gather(&self.policy, &self.engine.snapshot());
        let layout = layout(&policy, opening.images(), &vm_sockets, &tls);
        let mut shortfalls =
            self.engine.apply_growing(layout, || opening.grow()).map_err(|error| blame(&policy, error))?;
        shortfalls.warnings.extend(warnings.into_iter().chain(self.unsaved.drop_for(&self.policy, &policy)));
        self.past.note(&before, &Snapshot::gather(&policy, &self.engine.snapshot()));
        self.tls = tls;
        self.served = opening.images().to_vec();
        opening.commit();
        self.vm_sockets.replace(vm_sockets);
        self.sockets.update(bound, &mut self.engine);
        self.cgroups.commit(prepared);
        self.policy = policy;
        Ok(shortfalls)
    }

    /// Returns the warnings that the change brings.
    pub fn set(&mut self, group: &str, assignments: &[String], save: bool) -> anyhow::Result<Vec<String>> {
        let change = Change::parse(self.policy.group_named(group).unwrap_or(group), assignments)?;
        let mut warnings = Vec::new();
        let policy = change.applied(&self.policy, &mut warnings)?;
        warnings.extend(policy.warnings_since(&self.policy));
        let prepared = self.cgroups.prepare(&policy)?;
        let not_saved = || format!("nothing was changed, as {:?} cannot take the change", policy.file);
        let prepare = || Replacement::prepare(&policy.file, change.written(&self.read_source()?)?);
        let replacement = save.then(prepare).transpose().with_context(not_saved)?;
        let shortfalls = self.engine.apply(layout(&policy, &self.served, &self.vm_sockets, &self.tls))?;
        warnings.extend(shortfalls.errors.iter().map(ToString::to_string));
        if let Some(Err(error)) = replacement.map(Replacement::commit) {
            self.engine.apply(layout(&self.policy, &self.served, &self.vm_sockets, &self.tls))?;
            return Err(error).with_context(not_saved);
        }
        self.cgroups.commit(prepared);
        match save {
            true => self.unsaved.forget(change.group(), change.keys()),
            false => self.unsaved.note(change.group(), &self.policy, &policy),
        }
        self.policy = policy;
        log::info!("group {group:?}: set {}{}", assignments.join(" "), if save { ", and saved" } else { "" });
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(warnings)
    }

    /// A pipe that was read once would block the daemon, or read as an empty policy.
    fn read_source(&self) -> anyhow::Result<Source> {
        let file = &self.policy.file;
        let is_special = file.metadata().is_ok_and(|meta| !meta.is_file());
        ensure!(!is_special, "{file:?} cannot be read again; start the daemon with a regular policy file");
        Ok(Source::read(file)?)
    }

    pub fn summary(&self) -> String {
        let volumes = match self.policy.volumes.len() {
            1 => "1 volume".to_owned(),
            count => format!("{count} volumes"),
        };
        let addresses = self.sockets.addresses();
        let addresses = if addresses.is_empty() { "no NBD socket".to_owned() } else { addresses.join(", ") };
        let control = self.sockets.control.path().display();
        let metrics = self.sockets.metrics_addresses().into_iter().map(|at| format!("; http://{at}/metrics"));
        format!("serving {volumes} on {addresses}; control socket {control}{}", metrics.collect::<String>())
    }
}

fn blame(policy: &Policy, error: iofair_engine::Error) -> anyhow::Error {
    match error {
        iofair_engine::Error::Growth(error) => policy.blame(&error),
        error => error.into(),
    }
}

fn prepare_caches(policy: &Policy) -> anyhow::Result<()> {
    if policy.uses_cache() { cache_folders::prepare() } else { Ok(()) }
}

fn layout(policy: &Policy, images: &[Image], vm_sockets: &VmSockets, tls: &Option<Tls>) -> Layout {
    let groups =
        policy.groups.iter().map(|(name, group)| Group { name: name.clone(), settings: group.settings });
    let volumes = policy.volumes.iter().zip(images).map(|(volume, image)| Volume {
        writeback: volume.writeback,
        exports: vm_sockets.exports(volume),
        allowed: volume.allowed.clone(),
        ..Volume::new(&volume.image.name, &volume.group, image.clone())
    });
    Layout {
        groups: groups.collect(),
        volumes: volumes.collect(),
        cache_bytes: policy.cache_bytes,
        tls: tls.clone(),
    }
}
