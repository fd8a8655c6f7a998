//! A policy in force, which `set` may have changed since it was read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use iofair_sched::GroupSettings;
use serde::{Deserialize, Serialize};

use super::{GroupKey, Included, Mode, Policy, Source, Sources};
use crate::Usage;

/// It goes to another process as its text and its groups' settings, since that may be of another release.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "Text", try_from = "Text")]
pub struct Running {
    policy: Arc<Policy>,
    sources: Arc<Sources>,
}

#[derive(Serialize, Deserialize)]
struct Text {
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
}

impl Running {
    pub fn parse(sources: Sources) -> Result<Self, Usage> {
        Ok(Self { policy: Arc::new(Policy::parse_all(&sources)?), sources: Arc::new(sources) })
    }

    pub fn only_watching(self, only_watches: bool) -> Self {
        self.with(Policy { only_watches, ..(*self.policy).clone() })
    }

    /// `changed` must differ only in what `set` changes, and in the name of its file.
    pub fn with(&self, changed: Policy) -> Self {
        Self { policy: Arc::new(changed), sources: Arc::clone(&self.sources) }
    }
}

impl Deref for Running {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.policy
    }
}

impl From<Running> for Text {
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
        }
    }
}

impl TryFrom<Text> for Running {
    type Error = Usage;

    fn try_from(
        Text { file, text, included, settings, modes, match_keys, only_watches }: Text,
    ) -> Result<Self, Usage> {
        let sources = Arc::new(Sources::new(Source::new(&file, text)?, included));
        let mut policy = Policy::parse_all(&sources)?;
        (policy.mode, policy.only_watches) = (modes.get("").copied().unwrap_or(policy.mode), only_watches);
        match_keys
            .into_iter()
            .for_each(|(name, keys)| policy.groups.entry(name).or_default().match_keys = Some(keys));
        for (name, group) in &mut policy.groups {
            group.mode = modes.get(name).copied().unwrap_or(group.mode);
            group.settings = settings.get(name).copied().unwrap_or(group.settings);
        }
        Ok(Self { policy: Arc::new(policy), sources })
    }
}
