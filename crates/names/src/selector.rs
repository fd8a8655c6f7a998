//! A policy's way to name units, containers, VMs and pods.

use serde::{Deserialize, Serialize};

use crate::place::UNIT_TYPES;
use crate::{Kind, Owner};

const WILDCARDS: [char; 3] = ['*', '?', '['];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SelectorKey {
    Unit,
    Container,
    Label,
    Vm,
    Pod,
}

impl SelectorKey {
    pub const ALL: [Self; 5] = [Self::Unit, Self::Container, Self::Label, Self::Vm, Self::Pod];

    pub fn name(self) -> &'static str {
        if self == Self::Label { "label" } else { self.kind().name() }
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::Unit => Kind::Unit,
            Self::Container | Self::Label => Kind::Container,
            Self::Vm => Kind::Vm,
            Self::Pod => Kind::Pod,
        }
    }

    fn example(self) -> &'static str {
        match self {
            Self::Unit => "postgresql@*",
            Self::Container => "web-*",
            Self::Label => "tier=db",
            Self::Vm => "db-*",
            Self::Pod => "shop/cart-*",
        }
    }
}

/// Of two that match one cgroup, the greater has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exactness {
    /// A selector for all of a kind.
    All,
    /// Each with the length of what is spelt out.
    PathGlob(usize),
    NameGlob(usize),
    Label(usize),
    Whole(usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "(SelectorKey, String)", try_from = "(SelectorKey, String)")]
pub struct Selector {
    pub key: SelectorKey,
    pub text: String,
    /// For a label, of `NAME=VALUE`.
    glob: glob::Pattern,
}

/// The glob that matches just this name.
pub fn literal(name: &str) -> String {
    glob::Pattern::escape(name)
}

impl Selector {
    /// The error continues a sentence that starts with the key.
    pub fn parse(key: SelectorKey, typed: &str) -> Result<Selector, String> {
        let refuse = |why: &str| format!("{typed:?} {why}; write one such as {:?}", key.example());
        let text = typed.trim();
        let glob = match key {
            _ if text.is_empty() => return Err(refuse("is empty")),
            SelectorKey::Label if text.starts_with('=') => return Err(refuse("has no name")),
            SelectorKey::Label => {
                let (name, value) = text.split_once('=').unwrap_or((text, "*"));
                format!("{}={}", name.trim(), value.trim())
            }
            SelectorKey::Pod if text.split('/').map(str::is_empty).ne([false; 2]) => {
                return Err(refuse("is not NAMESPACE/NAME"));
            }
            SelectorKey::Pod => text.to_owned(),
            _ if text.contains('/') => return Err(refuse("has a slash, which only the cgroup key takes")),
            // A template has no cgroup, so it stands for its instances.
            SelectorKey::Unit => full_unit_name(text).replace("@.", "@*."),
            SelectorKey::Container | SelectorKey::Vm => text.to_owned(),
        };
        let glob = glob::Pattern::new(&glob).map_err(|error| {
            format!("{typed:?} is not a valid glob: {}; write [[] for a bracket", error.msg)
        })?;
        Ok(Selector { key, text: text.to_owned(), glob })
    }

    pub fn selects(&self, owner: &Owner) -> bool {
        match self.key {
            key if key.kind() != owner.kind => false,
            SelectorKey::Label => {
                owner.labels.iter().any(|(name, value)| self.glob.matches(&format!("{name}={value}")))
            }
            SelectorKey::Unit => self.glob.matches(&full_unit_name(&owner.name)),
            _ => self.glob.matches(&owner.name),
        }
    }

    pub fn exactness(&self) -> Exactness {
        match self.text.trim_end_matches(".service").replace(WILDCARDS, "").trim_matches('/').len() {
            length if self.key == SelectorKey::Label => Exactness::Label(length),
            length if !self.glob.as_str().contains(WILDCARDS) => Exactness::Whole(length),
            0 => Exactness::All,
            length => Exactness::NameGlob(length),
        }
    }
}

fn full_unit_name(name: &str) -> String {
    if UNIT_TYPES.iter().any(|it| name.ends_with(it)) { name.to_owned() } else { format!("{name}.service") }
}

impl From<Selector> for (SelectorKey, String) {
    fn from(selector: Selector) -> Self {
        (selector.key, selector.text)
    }
}

impl TryFrom<(SelectorKey, String)> for Selector {
    type Error = String;

    fn try_from((key, text): (SelectorKey, String)) -> Result<Selector, String> {
        Selector::parse(key, &text)
    }
}

#[cfg(test)]
mod tests {
    use super::SelectorKey::*;
    use super::*;

    #[test]
    fn a_bare_unit_name_is_a_service_and_a_template_is_its_instances() {
        let selects =
            |typed, name| Selector::parse(Unit, typed).unwrap().selects(&Owner::new(Kind::Unit, name));
        for typed in
            ["postgresql@*", "postgresql@", "postgresql@.service", " postgresql@15-main.service", "*"]
        {
            assert!(selects(typed, "postgresql@15-main"), "{typed}");
        }
        assert!(!selects("*", "user.slice") && selects("*.slice", "user.slice"));
        assert!(!selects("postgresql", "postgresql@15-main"));
    }

    #[test]
    fn a_label_is_selected_by_its_name_or_with_its_value() {
        let owner =
            Owner { labels: [("tier".into(), "db=1".into())].into(), ..Owner::new(Kind::Container, "a") };
        let selects = |typed| Selector::parse(Label, typed).unwrap().selects(&owner);
        assert_eq!(
            ["tier", "tier = db=1", "tier=db", "tier=", "tie", "t*=db*"].map(selects),
            [true, true, false, false, false, true]
        );
    }

    #[test]
    fn a_name_beats_a_label_and_that_a_glob() {
        let exactness = |(key, typed)| Selector::parse(key, typed).unwrap().exactness();
        assert!(
            [(Container, "*"), (Container, "a-long-name-*"), (Label, "a"), (Vm, "a")]
                .map(exactness)
                .is_sorted()
        );
    }

    #[test]
    fn a_mistake_gets_an_example() {
        for (key, typed) in
            [(Pod, "cart"), (Pod, "shop/"), (Unit, "system.slice/a"), (Label, "=a"), (Vm, " ")]
        {
            assert!(Selector::parse(key, typed).unwrap_err().contains(key.example()), "{typed}");
        }
    }
}
