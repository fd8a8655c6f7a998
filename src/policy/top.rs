//! A file's top table, which is read before the files that it includes.

use std::path::PathBuf;

use super::Source;
use super::known::{TOP_KEYS, advise};
use super::table::{Entry, Table};
use crate::Usage;

/// The folder that a main file includes.
pub(super) fn include(main: &Source) -> Result<Option<PathBuf>, Usage> {
    read_top(main)?.get("include").map(read_include).transpose()
}

pub(super) fn read_top(source: &Source) -> Result<Table<'_>, Usage> {
    let known = if source.is_included { &["group", "volume"] } else { TOP_KEYS };
    Table::new(Entry::all(source, "", source.document()?.as_table()), source.place(1), known, |entry| {
        advise(entry, known)
    })
}

pub(super) fn read_include(entry: &Entry) -> Result<PathBuf, Usage> {
    let folder = entry.path()?;
    if folder.file_name().is_some_and(|name| name.as_encoded_bytes().contains(&b'*')) {
        let above = folder.parent().unwrap_or(&folder);
        return Err(entry.refuse(format!("takes a folder, and no pattern; write {above:?}")));
    }
    Ok(folder)
}
