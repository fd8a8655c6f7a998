//! A policy in force, which `set` may have changed since it was read.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use iofair_sched::GroupSettings;
use serde::{Deserialize, Serialize};

use super::{Policy, Source};
use crate::Usage;

/// It goes to another process as its text and its groups' settings, since that may be of another release.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "Text", try_from = "Text")]
pub struct Running {
    policy: Arc<Policy>,
    text: Arc<str>,
}

#[derive(Serialize, Deserialize)]
struct Text {
    #[serde(with = "iofair_link::path")]
    file: PathBuf,
    text: Arc<str>,
    settings: BTreeMap<String, GroupSettings>,
}

impl Running {
    pub fn parse(source: &Source) -> Result<Self, Usage> {
        Ok(Self { policy: Arc::new(Policy::parse(source)?), text: source.text().into() })
    }

    /// With the settings of `changed`, which must differ in nothing else but the name of its file.
    pub fn with(&self, changed: Policy) -> Self {
        Self { policy: Arc::new(changed), text: Arc::clone(&self.text) }
    }
}

impl Deref for Running {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.policy
    }
}

impl From<Running> for Text {
    fn from(Running { policy, text }: Running) -> Self {
        let settings = policy.groups.iter().map(|(name, group)| (name.clone(), group.settings)).collect();
        Self { file: policy.file.clone(), text, settings }
    }
}

impl TryFrom<Text> for Running {
    type Error = Usage;

    fn try_from(Text { file, text, settings }: Text) -> Result<Self, Usage> {
        let mut policy = Policy::parse(&Source::new(&file, text.to_string())?)?;
        for (name, group) in &mut policy.groups {
            group.settings = settings.get(name).copied().unwrap_or(group.settings);
        }
        Ok(Self { policy: Arc::new(policy), text })
    }
}
