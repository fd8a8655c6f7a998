//! A policy in force, which `set` may have changed since it was read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use iofair_sched::GroupSettings;
use serde::{Deserialize, Serialize};

use super::{Edit, GroupKey, Included, Mode, Policy, Source, Sources, Transient};
use crate::Usage;

/// It goes to another process as its text and its groups' settings, since that may be of another release.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "Serialized", try_from = "Serialized")]
pub struct Running {
    policy: Arc<Policy>,
    sources: Arc<Sources>,
}

#[derive(Serialize, Deserialize)]
struct Serialized {
    #[serde(with = "iofair_link::path")]
    file: PathBuf,
    text: String,
    #[serde(default)]
    included: Included,
    settings: BTreeMap<String, GroupSettings>,
    /// By group, and with no name for the whole policy.
    #[serde(default)]
    modes: BTreeMap<String, Option<Mode>>,
    #[serde(default)]
    match_keys: BTreeMap<String, BTreeSet<GroupKey>>,
    #[serde(default)]
    only_watches: bool,
    #[serde(default)]
    transient: Transient,
}

impl Running {
    pub fn parse(sources: Sources) -> Result<Self, Usage> {
        Ok(Self { policy: Arc::new(Policy::parse_all(&sources)?), sources: Arc::new(sources) })
    }

    pub fn only_watching(self, only_watches: bool) -> Self {
        self.with(Policy { only_watches, ..(*self.policy).clone() })
    }

    /// `changed` must differ only in what `set` changes, in its shared images, and in the name of its file.
    pub fn with(&self, changed: Policy) -> Self {
        Self { policy: Arc::new(changed), sources: Arc::clone(&self.sources) }
    }

    /// For a process in another folder.
    pub fn with_absolute_path(&self) -> Self {
        let file = std::path::absolute(&self.file).unwrap_or_else(|_| self.file.clone());
        if file == self.file { self.clone() } else { self.with(Policy { file, ..(*self.policy).clone() }) }
    }

    /// As it would be if no other daemon had this volume's image.
    pub fn unshared(&self, volume: &str) -> Self {
        let (mut policy, mut transient) = ((*self.policy).clone(), self.transient.clone());
        transient.shared_images.remove(volume);
        policy.set_transient(transient);
        self.with(policy)
    }

    /// The files as they were when it was read, with the changes of `iofair volume`.
    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// The policy of these files, with our snapshots and moves. What `set` has changed is dropped.
    pub fn reloaded(&self, sources: Sources) -> Result<Self, Usage> {
        let mut policy = Policy { only_watches: self.only_watches, ..Policy::parse_all(&sources)? };
        let has_vanished = policy.lacks_include && !self.lacks_include && policy.include == self.include;
        if let Some(folder) = policy.include.as_ref().filter(|_| has_vanished) {
            let why =
                format!("the folder {folder:?} has gone; restore it, or make it anew to drop its volumes");
            return Err(Usage(policy.at(policy.lines.of("include"), why)));
        }
        policy.take_on(self.transient.clone(), Some(self))?;
        Ok(Self { policy: Arc::new(policy), sources: Arc::new(sources) })
    }

    /// With one of its files edited, or other snapshots or moves. What `set` has changed stays.
    pub fn revised(&self, edit: Option<&Edit>, transient: Transient) -> Result<Self, Usage> {
        let sources =
            edit.map_or_else(|| Arc::clone(&self.sources), |edit| Arc::new(self.sources.edited(edit)));
        let (file, mode, only_watches) = (self.file.clone(), self.mode, self.only_watches);
        let mut policy = Policy { file, mode, only_watches, ..Policy::parse_all(&sources)? };
        for (name, old) in &self.groups {
            match policy.groups.get_mut(name) {
                Some(group) => {
                    (group.settings, group.mode) = (old.settings, old.mode);
                    group.match_keys =
                        group.match_keys.take().map(|keys| old.match_keys.clone().unwrap_or(keys));
                }
                None if old.match_keys.is_some() && !old.is_declared => {
                    _ = policy.groups.insert(name.clone(), old.clone())
                }
                None => {}
            }
        }
        policy.take_on(transient, Some(self))?;
        Ok(Self { policy: Arc::new(policy), sources })
    }
}

impl Deref for Running {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.policy
    }
}

impl From<Running> for Serialized {
    fn from(Running { policy, sources }: Running) -> Self {
        let settings = policy.groups.iter().map(|(name, group)| (name.clone(), group.settings)).collect();
        let modes = policy.groups.iter().map(|(name, group)| (name.clone(), group.mode));
        let tables =
            policy.groups.iter().filter_map(|(name, it)| Some((name.clone(), it.match_keys.clone()?)));
        Self {
            file: policy.file.clone(),
            text: sources.main.text.clone(),
            included: sources.to_included(),
            settings,
            modes: modes.chain([(String::new(), policy.mode)]).collect(),
            match_keys: tables.collect(),
            only_watches: policy.only_watches,
            transient: policy.transient.clone(),
        }
    }
}

impl TryFrom<Serialized> for Running {
    type Error = Usage;

    fn try_from(
        Serialized { file, text, included, settings, modes, match_keys, only_watches, transient }: Serialized,
    ) -> Result<Self, Usage> {
        let sources = Arc::new(Sources::new(Source::new(&file, text)?, included));
        let mut policy = Policy::parse_all(&sources)?;
        (policy.mode, policy.only_watches) = (modes.get("").copied().unwrap_or(policy.mode), only_watches);
        match_keys
            .into_iter()
            .for_each(|(name, keys)| policy.groups.entry(name).or_default().match_keys = Some(keys));
        policy.take_on(transient, None)?;
        for (name, group) in &mut policy.groups {
            group.mode = modes.get(name).copied().unwrap_or(group.mode);
            group.settings = settings.get(name).copied().unwrap_or(group.settings);
        }
        Ok(Self { policy: Arc::new(policy), sources })
    }
}
