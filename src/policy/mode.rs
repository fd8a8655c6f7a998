//! Whether a group's settings are enforced.

use serde::{Deserialize, Serialize};

use crate::text::{keyword, suggest};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Nothing is changed or delayed, and iofair tells what it would do.
    Watch,
}

impl Mode {
    pub const KEY: &str = "mode";
    const ALL: [Mode; 2] = [Mode::Enforce, Mode::Watch];

    pub fn name(self) -> &'static str {
        if self == Mode::Watch { "watch" } else { "enforce" }
    }

    /// The error continues a sentence that starts with the key.
    pub fn parse(typed: &str) -> Result<Mode, String> {
        let found = Mode::ALL.into_iter().find(|mode| mode.name() == keyword(typed));
        found
            .ok_or_else(|| format!("{typed:?} is not a mode; {}", suggest(typed, &Mode::ALL.map(Mode::name))))
    }
}
