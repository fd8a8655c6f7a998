//! The changes of `iofair volume`. Each is made to the policy in force, so no other edit of its files comes with it.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use iofair::Usage;
use iofair::control::volumes::Action;
use iofair::policy::{Addition, Edit, Mode, Running, SharedImage, Sources, Volume, lineage};
use iofair::text::{composed, suggest};
use iofair::units::show_size;

use super::apply::Applier;
use super::attempt::{Attempt, Scope};
use super::daemon::Daemon;
use super::editor::{self, Editor, cannot_take};
use super::late::LateAnswers;
use super::rollout::is_served;
use super::view::View;
use super::volumes::VolumeState;

/// For the news that a client has left, which it may have done just before the command.
const LEAVING_PATIENCE: Duration = Duration::from_millis(500);
const LEAVING_PAUSE: Duration = Duration::from_millis(5);

type Warnings = Vec<String>;

/// An edit that is ready to be made to the files.
pub struct Save(Edit, editor::Prepared);

impl Daemon {
    pub fn provision(&mut self, typed: &str, action: &Action) -> anyhow::Result<Warnings> {
        let name = &self.view.spelled(typed);
        match action {
            Action::Add { assignments, incoming } => self.add(name, assignments, *incoming),
            Action::Remove { force } => self.remove(name, *force),
            Action::Resize { bytes, by } => self.resize(name, *bytes, *by),
            Action::Snapshot { volume, assignments } => {
                self.take_snapshot(&self.view.spelled(volume), name, assignments)
            }
            Action::Migrate(migration) => self.migrate(name, *migration),
        }
    }

    fn add(
        &mut self,
        name: &str,
        assignments: &[String],
        incoming: Option<Duration>,
    ) -> anyhow::Result<Warnings> {
        let (addition, old) = (Addition::volume(name, assignments)?, self.view.policy.clone());
        addition.folder(&old)?;
        let (editor, saved) = Editor::open(&old)?;
        let mut transient = old.transient.clone();
        transient
            .shared_images
            .extend(incoming.map(|patience| (name.to_owned(), SharedImage { is_outgoing: false, patience })));
        let (policy, edit) = addition.add_volume(&old, &saved, transient)?;
        let Volume { ublk, group, .. } = policy.volume(name).context("it is not in its own file")?;
        if let Some(obstacle) = ublk.then(iofair_engine::ublk_obstacle).flatten() {
            bail!("volume {name:?}: {obstacle}");
        }
        let save = Save::prepare(editor, &saved, edit, &old)?;
        let mut warnings = self.alter(policy.clone(), name, Some(save))?;
        log::info!("volume {name:?}: added with {}", assignments.join(" "));
        warnings.extend(policy.warnings_since(&old).into_iter().chain(only_watched(&policy, group)));
        Ok(warnings)
    }

    fn remove(&mut self, name: &str, is_forced: bool) -> anyhow::Result<Warnings> {
        let (old, catalog) = (self.view.policy.clone(), self.view.workers.catalog.clone());
        if old.snapshot(name).is_some() {
            let mut transient = old.transient.clone();
            transient.snapshots.retain(|it| it.name != name);
            let warnings = self.alter(old.revised(None, transient)?, name, None)?;
            log::info!("snapshot {name:?}: removed");
            return Ok(warnings);
        }
        let volume = self.view.declared(name, "removed")?.clone();
        catalog.set_closing(Some(name));
        let removed = self.view.expect_unused(name, is_forced).and_then(|()| self.remove_volume(&volume));
        catalog.set_closing(None);
        removed
    }

    fn remove_volume(&mut self, volume: &Volume) -> anyhow::Result<Warnings> {
        let (old, name) = (self.view.policy.clone(), &volume.image.name);
        let mut transient = old.transient.clone();
        transient.snapshots.retain(|it| it.volume != *name);
        let policy = old.revised(old.sources().without_volume(volume, &old)?.as_ref(), transient)?;
        let (editor, saved) = Editor::open(&old)?;
        let edit = saved
            .without_volume(volume, &old)
            .with_context(|| cannot_take(old.file_of(&volume.lines.table)))?;
        let save = edit.map(|edit| Save::prepare(editor, &saved, edit, &old)).transpose()?;
        let warnings = self.alter(policy, name, save)?;
        self.view.end_moves(name);
        log::info!("volume {name:?}: removed; {:?} stays", volume.image.path);
        Ok(warnings)
    }

    fn resize(&mut self, name: &str, bytes: u64, by: bool) -> anyhow::Result<Warnings> {
        let volume = self.view.declared(name, "resized")?.clone();
        let (size, old) = (self.size_if_unshared(name)?, self.view.policy.clone());
        let bytes = if by { size.saturating_add(bytes) } else { bytes };
        let sizes = [size, bytes].map(show_size);
        ensure!(
            bytes >= size,
            Usage(format!(
                "volume {name:?} has {}, and never shrinks to {}; give a larger size",
                sizes[0], sizes[1]
            ))
        );
        if bytes == size {
            return Ok(Vec::new());
        }
        let policy = old.revised(Some(&old.sources().with_size(&volume, bytes)?), old.transient.clone())?;
        let (editor, saved) = Editor::open(&old)?;
        let edit =
            saved.with_size(&volume, bytes).with_context(|| cannot_take(old.file_of(&volume.lines.table)))?;
        let mut warnings = self.alter(policy, name, Some(Save::prepare(editor, &saved, edit, &old)?))?;
        log::info!("volume {name:?}: grown from {} to {}", sizes[0], sizes[1]);
        if self.view.workers.catalog.has_nbd_clients(name) {
            warnings
                .push(format!("volume {name:?}: its NBD clients keep the old size until they open it anew"));
        }
        Ok(warnings)
    }

    fn take_snapshot(
        &mut self,
        volume: &str,
        name: &str,
        assignments: &[String],
    ) -> anyhow::Result<Warnings> {
        let addition = Addition::snapshot(name, assignments)?;
        self.view.declared(volume, "snapshotted")?;
        self.size_if_unshared(volume)?;
        let advice = "add a path to listen in the policy";
        ensure!(
            !self.view.policy.addresses().is_empty(),
            Usage(format!("a snapshot is read over NBD; {advice}"))
        );
        let policy = addition.add_snapshot(&self.view.policy, volume)?;
        let mut warnings = self.alter(policy.clone(), name, None)?;
        log::info!("snapshot {name:?}: taken of volume {volume:?}");
        warnings.extend(policy.snapshot(name).and_then(|it| only_watched(&policy, &it.group)));
        Ok(warnings)
    }

    /// Returns the volume's size. Fails unless it is served, and by this daemon alone.
    fn size_if_unshared(&mut self, name: &str) -> anyhow::Result<u64> {
        if let Some(SharedImage { is_outgoing, .. }) =
            self.view.policy.transient.shared_images.get(name).copied()
        {
            let has_arrived = !is_outgoing && self.take_image_back(name).is_ok();
            ensure!(
                has_arrived,
                "volume {name:?} is moving between two daemons; finish that first, or cancel it"
            );
        }
        self.view.served_size(name)
    }

    /// Puts a policy in force that differs only in one volume or snapshot, or leaves all as it was.
    pub(super) fn alter(
        &mut self,
        policy: Running,
        name: &str,
        save: Option<Save>,
    ) -> anyhow::Result<Warnings> {
        let (old, (edit, prepared)) =
            (self.view.policy.clone(), save.map(|Save(edit, it)| (edit, it)).unzip());
        let unplaced = |error: anyhow::Error| {
            let Some(edit) = &edit else { return error };
            let message = edit.unplaced(format!("{error:#}"));
            if Usage::caused(&error) { Usage(message).into() } else { anyhow!(message) }
        };
        let warnings = self.apply_one(policy, name, || commit(prepared)).map_err(unplaced)?;
        let Some(failure) = self.view.failure(name) else { return Ok(warnings) };
        // Some steps, such as growing a file, cannot be tried beforehand.
        let undo = edit.map(|edit| Editor::open(&old)?.0.prepare(edit.reversed())).transpose();
        match undo.and_then(|undo| self.apply_one(old, name, || commit(undo))) {
            Ok(_) => bail!(failure),
            Err(error) => bail!("{failure}; nor can the change be taken back: {error:#}"),
        }
    }

    /// Whether [`alter`](Self::alter) would get past all that can be tried beforehand. It changes nothing.
    pub(super) fn could_alter(&mut self, policy: &Running, name: &str) -> bool {
        let mut is_ready = false;
        let _ = self.apply_one(policy.clone(), name, || {
            is_ready = true;
            bail!("it is only tried")
        });
        is_ready
    }

    fn apply_one(
        &mut self,
        policy: Running,
        name: &str,
        confirm: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<Warnings> {
        let View { workers, agent, vm_sockets, sockets, policy: old, holders, .. } = &mut self.view;
        let touches_cgroups = concerns_cgroups(old, &policy, name);
        // With its own `LateAnswers`: a refused change is not tried again, and earlier changes must still hear theirs.
        let mut applier = Applier { workers, agent, late: &mut LateAnswers::new()?, vm_sockets };
        let attempt = Attempt { scope: Scope::One { name, touches_cgroups }, ..Attempt::RELOAD };
        let shortfalls = applier.apply(&policy, &sockets.control, attempt, confirm)?;
        holders.follow(&policy);
        *old = policy;
        Ok([shortfalls.errors, shortfalls.warnings].concat())
    }
}

impl Save {
    fn prepare(editor: Editor, saved: &Sources, edit: Edit, running: &Running) -> anyhow::Result<Self> {
        // First, so that the file is written meanwhile.
        let prepared = editor.prepare(edit.clone())?;
        saved.check_edit(&edit, running)?;
        Ok(Self(edit, prepared))
    }
}

impl View {
    /// A name as the policy has it, however its accents are encoded.
    pub fn spelled(&self, typed: &str) -> String {
        let (names, composite) = (|| self.policy.exports().map(|(name, _)| name), composed(typed));
        let alike = || names().find(|name| !name.is_ascii() && composed(name) == composite);
        names().find(|name| *name == typed).or_else(alike).unwrap_or(typed).to_owned()
    }

    /// Refuses a snapshot's name, saying that it cannot be `done`, as in "resized".
    pub(super) fn declared(&self, name: &str, done: &str) -> Result<&Volume, Usage> {
        self.policy.volume(name).ok_or_else(|| match self.policy.snapshot(name) {
            Some(snapshot) => Usage(format!(
                "{name:?} is a snapshot, and cannot be {done}; name its volume {:?}",
                snapshot.volume
            )),
            None => {
                let names: Vec<_> = self.policy.exports().map(|(name, _)| name).collect();
                Usage(format!("there is no volume {name:?}; {}", suggest(name, &names)))
            }
        })
    }

    fn failure(&self, name: &str) -> Option<String> {
        let state = self.workers.lock();
        // It would be taken whenever the disk answers, and not at the moment that its user has chosen.
        let is_late = self.policy.snapshot(name).is_some() && !is_served(&state, name);
        let late =
            || format!("snapshot {name:?} is not taken, as its disk does not answer; try again when it does");
        state.volumes.get(name)?.failure(name, &state.all).or_else(|| is_late.then(late))
    }

    fn served_size(&self, name: &str) -> anyhow::Result<u64> {
        let state = self.workers.lock();
        let volume = state.volumes.get(name).with_context(|| format!("volume {name:?} is not served"))?;
        match (volume.state(name, &state.all), volume.failure(name, &state.all)) {
            (VolumeState::Served(size), None) => Ok(size),
            (_, Some(why)) => bail!("volume {name:?} has failed; mend that, and run `iofair reload`: {why}"),
            (_, None) => bail!("volume {name:?} is starting; try again when its disk answers"),
        }
    }

    fn expect_unused(&self, name: &str, is_forced: bool) -> anyhow::Result<()> {
        let deadline = Instant::now() + LEAVING_PATIENCE;
        while let Some(clients) = self.workers.catalog.clients().remove(name).filter(|_| !is_forced) {
            ensure!(
                Instant::now() < deadline,
                "volume {name:?} is in use by {}; end that first, or add --force",
                clients[0]
            );
            std::thread::sleep(LEAVING_PAUSE);
        }
        let state = self.workers.lock();
        let is_live = |name: &str| state.volumes.get(name).is_some_and(|it| it.place.is_ok());
        match self
            .policy
            .transient
            .snapshots
            .iter()
            .find(|it| !is_forced && it.volume == name && is_live(&it.name))
        {
            Some(it) => {
                bail!("volume {name:?} has the snapshot {:?}; remove that first, or add --force", it.name)
            }
            None => Ok(()),
        }
    }
}

/// Whether the agent's rules change. They depend only on whether there are volumes, and on the groups that have the
/// same top group as one that names cgroups.
fn concerns_cgroups(old: &Running, new: &Running, name: &str) -> bool {
    let groups = [old, new].into_iter().flat_map(|it| it.exports()).filter(|(it, _)| *it == name);
    let tops: Vec<_> = groups.map(|(_, group)| lineage(group).last()).collect();
    let mut governors = old.groups.iter().filter(|(_, it)| it.cgroups.is_some());
    old.volumes.is_empty() != new.volumes.is_empty()
        || governors.any(|(it, _)| tops.contains(&lineage(it).last()))
}

fn commit(save: Option<editor::Prepared>) -> anyhow::Result<()> {
    save.map_or(Ok(()), editor::Prepared::commit)
}

fn only_watched(policy: &Running, group: &str) -> Option<String> {
    let has_settings = |name| policy.groups.get(name).is_some_and(|it| it.settings != Default::default());
    (policy.mode_of(group) == Mode::Watch && lineage(group).any(has_settings)).then(|| {
        format!("group {group:?} is only watched; set mode=enforce on it for its settings to take effect")
    })
}
