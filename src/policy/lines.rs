//! Places in the policy's files.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    /// `None` for the main file.
    pub(super) included: Option<Arc<Path>>,
    pub(super) number: usize,
}

impl Line {
    pub const FIRST: Self = Self { included: None, number: 1 };
}

/// Where a table and its keys stand.
#[derive(Clone, Debug, Default)]
pub struct Lines {
    pub table: Line,
    pub(super) keys: BTreeMap<&'static str, usize>,
}

impl Lines {
    /// The key's line, or the table's if the key is not there.
    pub fn of(&self, key: &str) -> Line {
        Line { number: self.keys.get(key).copied().unwrap_or(self.table.number), ..self.table.clone() }
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }
}
