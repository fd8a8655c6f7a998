//! A TOML table with known keys, whose values are taken by type and blamed by line.

use std::fmt::Display;
use std::path::PathBuf;

use iofair_sched::GroupSettings;
use toml_edit::{Item, TableLike, Value};

use super::{GroupKey, Line, Lines, Source};
use crate::Usage;
use crate::text::keyword;

/// One key and its value.
pub(super) struct Entry<'a> {
    source: &'a Source,
    /// What the table describes, as a message starts: `group "db": `.
    owner: String,
    /// As it was typed.
    pub key: &'a str,
    pub item: &'a Item,
    pub line: usize,
}

pub(super) struct Table<'a> {
    entries: Vec<(&'static str, Entry<'a>)>,
    pub lines: Lines,
}

impl<'a> Table<'a> {
    /// Checks the keys against `known`. `advise` gives the way out for an unknown one.
    pub fn new(
        entries: Vec<Entry<'a>>,
        line: Line,
        known: &[&'static str],
        advise: impl Fn(&Entry) -> String,
    ) -> Result<Self, Usage> {
        let mut table = Self { entries: Vec::new(), lines: Lines { table: line, ..Lines::default() } };
        for entry in entries {
            let typed = keyword(entry.key);
            let Some(&key) = known.iter().find(|key| **key == typed) else {
                return Err(entry.error(format!("unknown key {:?}; {}", entry.key, advise(&entry))));
            };
            if let Some(first) = table.lines.keys.insert(key, entry.line) {
                return Err(entry.refuse(format!("repeats {key} from line {first}; keep one of them")));
            }
            table.entries.push((key, entry));
        }
        Ok(table)
    }

    /// What its group keys say.
    pub fn settings(&self) -> Result<GroupSettings, Usage> {
        let mut settings = GroupSettings::default();
        for key in GroupKey::ALL {
            if let Some(entry) = self.get(key.name()) {
                key.apply(&mut settings, &entry.texts()?).map_err(|error| entry.refuse(error))?;
            }
        }
        Ok(settings)
    }

    pub fn get(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|(known, _)| *known == key).map(|(_, entry)| entry)
    }
}

impl<'a> Entry<'a> {
    pub fn all(source: &'a Source, owner: &str, table: &'a dyn TableLike) -> Vec<Self> {
        let entry = |(key, item): (&'a str, &'a Item)| {
            let line = source.line(table.key(key).and_then(|key| key.span()).or_else(|| item.span()));
            Self { source, owner: owner.to_owned(), key, item, line }
        };
        table.iter().map(entry).collect()
    }

    /// The entries of the table that this value must be, like `example`.
    pub fn entries(&self, owner: &str, example: &str) -> Result<Vec<Self>, Usage> {
        let table = self.item.as_table_like().ok_or_else(|| self.wrong_type(example))?;
        Ok(Self::all(self.source, owner, table))
    }

    pub fn place(&self) -> Line {
        self.source.place(self.line)
    }

    pub fn error(&self, message: impl Display) -> Usage {
        self.source.error(self.line, format!("{}{message}", self.owner))
    }

    /// `complaint` continues a sentence that starts with the key.
    pub fn refuse(&self, complaint: impl Display) -> Usage {
        self.error(format!("{} {complaint}", self.key.escape_debug()))
    }

    /// Text, or a number as text so that its unit's parser can explain what it lacks.
    pub fn text(&self) -> Result<String, Usage> {
        self.item.as_value().and_then(scalar).ok_or_else(|| self.wrong_type("one value, in quotes"))
    }

    /// A list of [`text`](Self::text)s, or one alone.
    pub fn texts(&self) -> Result<Vec<String>, Usage> {
        let Some(list) = self.item.as_array() else {
            return self.text().map(|text| vec![text]);
        };
        let texts: Option<_> = list.iter().map(scalar).collect();
        texts.ok_or_else(|| self.refuse("takes a list of values in quotes"))
    }

    pub fn flag(&self) -> Result<bool, Usage> {
        self.item.as_bool().ok_or_else(|| self.wrong_type("true or false, without quotes"))
    }

    pub fn path(&self) -> Result<PathBuf, Usage> {
        self.resolve(self.item.as_str().ok_or_else(|| self.wrong_type("a path in quotes"))?)
    }

    /// A list of [`path`](Self::path)s, or one alone.
    pub fn paths(&self) -> Result<Vec<PathBuf>, Usage> {
        self.texts()?.iter().map(|path| self.resolve(path)).collect()
    }

    /// Starts a relative path at the file that has it.
    pub fn resolve(&self, path: &str) -> Result<PathBuf, Usage> {
        if path.trim().is_empty() || path.contains('\0') {
            return Err(
                self.refuse(format!("{path:?} is not a path; write one such as \"/var/lib/vms/db.raw\""))
            );
        }
        if path.starts_with(['~', '$']) {
            return Err(
                self.refuse(format!("{path:?} would not be expanded as in a shell; write the full path"))
            );
        }
        Ok(self.source.folder.join(path).components().collect())
    }

    fn wrong_type(&self, wanted: &str) -> Usage {
        self.refuse(format!("cannot be a TOML {}; write {wanted}", self.item.type_name()))
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.value().clone()),
        Value::Integer(number) => Some(number.value().to_string()),
        Value::Float(number) => Some(number.value().to_string()),
        _ => None,
    }
}
