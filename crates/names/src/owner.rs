//! What a cgroup belongs to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const LONGEST_NAME_CHARS: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Container,
    Vm,
    Pod,
    Unit,
}

impl Kind {
    /// As the key that selects it.
    pub fn name(self) -> &'static str {
        match self {
            Kind::Container => "container",
            Kind::Vm => "vm",
            Kind::Pod => "pod",
            Kind::Unit => "unit",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub kind: Kind,
    /// Untrusted text that can end a group's name. Only a pod's has a slash.
    pub name: String,
    /// A container's labels, or a pod's annotations.
    pub labels: BTreeMap<String, String>,
    /// A pod that its node or cluster cannot do without.
    pub is_critical: bool,
    /// The user who must have made its cgroup.
    pub(crate) user: u32,
}

impl Owner {
    pub(crate) fn new(kind: Kind, name: &str) -> Owner {
        Owner { kind, name: name_part(name), labels: BTreeMap::new(), is_critical: false, user: 0 }
    }

    pub(crate) fn pod(namespace: &str, name: &str) -> Owner {
        Owner { name: [namespace, name].map(name_part).join("/"), ..Owner::new(Kind::Pod, "") }
    }

    /// The keys that it asks for by itself, with their values.
    pub fn requested_settings(&self) -> impl Iterator<Item = (&str, &str)> {
        let prefix = if self.kind == Kind::Pod { "iofair/" } else { "iofair." };
        self.labels.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, value.as_str())))
    }
}

/// A slash would start another level, and a policy cannot name the rest.
fn name_part(text: &str) -> String {
    let part: String = text.chars().take(LONGEST_NAME_CHARS).collect();
    let part = part.replace(['/', '\0'], ":");
    if ["", ".", ".."].contains(&part.as_str()) { format!(":{part}") } else { part }
}
