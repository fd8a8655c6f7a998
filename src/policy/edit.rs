//! Changes one key in a policy's text, and leaves every other byte as it was.

use std::ops::Range;

use toml_edit::{Array, Document, Item, Key, TableLike, Value};

use super::source::BYTE_ORDER_MARK;
use super::{GroupKey, Source};
use crate::Usage;
use crate::text::keyword;

pub(super) fn toml_value(key: GroupKey, mut values: Vec<String>) -> Option<String> {
    match values.len() {
        0 | 1 if key == GroupKey::Weight => values.pop(),
        0 | 1 => values.pop().map(|value| Value::from(value).to_string()),
        _ => Some(Array::from_iter(values).to_string()),
    }
}

/// Sets or removes one key of the table `[KIND.NAME]` by splicing the text, since printing a document anew
/// would change line ends.
pub(super) fn rewrite(
    source: &Source,
    (kind, name): (&str, &str),
    key: &str,
    value: Option<String>,
) -> Result<String, Usage> {
    let (document, mut text) = (source.document()?, source.text.clone());
    let table = find(document.as_table(), kind).and_then(|(_, tables)| tables.get(name));
    let existing = table.and_then(Item::as_table_like).and_then(|table| find(table, key));
    let newline = newline(&text);
    match (existing.and_then(|(key, item)| key.span().zip(item.span())), value, table) {
        (Some((_, span)), Some(value), _) => text.replace_range(span, &value),
        (Some((start, span)), None, Some(Item::Table(table))) if !table.is_dotted() => {
            text.replace_range(removable(&text, start.start..span.end), "");
        }
        // Inside braces or after a dotted key, an empty list says "the default" without moving anything.
        (Some((_, span)), None, _) => text.replace_range(span, "[]"),
        (None, Some(value), _) => {
            let (at, addition) = addition(document, (kind, name), &format!("{key} = {value}"), newline);
            text.insert_str(at, &addition);
        }
        (None, None, _) => {}
    }
    Ok(text)
}

/// The same for a key at the top of the file.
pub(super) fn rewrite_top(source: &Source, key: &str, value: Option<String>) -> Result<String, Usage> {
    let (document, mut text) = (source.document()?, source.text.clone());
    match (find(document.as_table(), key).and_then(|(key, item)| key.span().zip(item.span())), value) {
        (Some((_, span)), Some(value)) => text.replace_range(span, &value),
        (Some((start, span)), None) => text.replace_range(removable(&text, start.start..span.end), ""),
        (None, Some(value)) => {
            let start = text.len() - text.trim_start_matches(BYTE_ORDER_MARK).len();
            text.insert_str(start, &format!("{key} = {value}{}", newline(&text)));
        }
        (None, None) => {}
    }
    Ok(text)
}

/// The text without the table `[KIND.NAME]`, unless it shares its lines with others.
pub(super) fn remove(source: &Source, (kind, name): (&str, &str)) -> Result<Option<String>, Usage> {
    let (document, mut text) = (source.document()?, source.text.clone());
    let tables = find(document.as_table(), kind).and_then(|(_, tables)| tables.as_table_like());
    let spans: Vec<_> = match tables.and_then(|tables| tables.get_key_value(name)) {
        Some((_, Item::Table(table))) => {
            let header = table.span().filter(|_| !table.is_dotted()).map(|it| it.start..it.start);
            let values =
                table.iter().filter_map(|(key, item)| Some(table.key(key)?.span()?.start..item.span()?.end));
            header.into_iter().chain(values).collect()
        }
        Some((key, item)) => {
            Vec::from_iter(key.span().zip(item.span()).map(|(key, item)| key.start..item.end))
        }
        None => Vec::new(),
    };
    let first = text.len() - text.trim_start_matches(BYTE_ORDER_MARK).len();
    for span in spans.into_iter().rev() {
        let start = text[..span.start].rfind('\n').map_or(first, |at| at + 1);
        text.replace_range(start..text[span.end..].find('\n').map_or(text.len(), |at| span.end + at + 1), "");
    }
    let mut expected = table_names(source)?;
    expected.retain(|it| (it.0, it.1.as_str()) != (kind, name));
    Ok((table_names(&source.with_text(text.clone())).ok() == Some(expected)).then_some(text))
}

/// The kind and name of each group and volume.
pub(super) fn table_names(source: &Source) -> Result<Vec<(&'static str, String)>, Usage> {
    let (document, mut names) = (source.document()?, Vec::new());
    for kind in ["group", "volume"] {
        let tables = find(document.as_table(), kind).and_then(|(_, tables)| tables.as_table_like());
        names.extend(tables.iter().flat_map(|it| it.iter()).map(|(name, _)| (kind, name.to_owned())));
    }
    names.sort();
    Ok(names)
}

fn newline(text: &str) -> &'static str {
    if text.contains("\r\n") { "\r\n" } else { "\n" }
}

/// Where a new `assignment` goes, and what to put there.
fn addition(
    document: &Document<String>,
    (kind, name): (&str, &str),
    assignment: &str,
    newline: &str,
) -> (usize, String) {
    let text = document.raw();
    let tables = find(document.as_table(), kind);
    // As the file spells it.
    let (kind, name) = (tables.map_or(kind, |(key, _)| key.get()), Key::new(name));
    let last_value =
        |table: &toml_edit::Table| table.iter().filter_map(|(_, item)| item.as_value()?.span()).last();
    match tables.and_then(|(_, tables)| tables.get(name.get())) {
        Some(Item::Value(Value::InlineTable(table))) => {
            let comma = if table.is_empty() { "" } else { "," };
            (table.span().map_or(0, |span| span.start + 1), format!(" {assignment}{comma}"))
        }
        Some(Item::Table(table)) if !table.is_implicit() && !table.is_dotted() => {
            let last = last_value(table).or_else(|| table.span()).unwrap_or_default();
            let line = text[..last.start].rsplit('\n').next().unwrap_or_default();
            let indent: String = line.chars().take_while(|c| [' ', '\t'].contains(c)).collect();
            (line_end(text, last.end), format!("{newline}{indent}{assignment}"))
        }
        Some(Item::Table(table)) if table.is_dotted() => {
            let under_header =
                tables.and_then(|(_, tables)| tables.as_table()).is_some_and(|it| !it.is_dotted());
            let prefix = if under_header { String::new() } else { format!("{kind}.") };
            let at = line_end(text, last_value(table).unwrap_or_default().end);
            (at, format!("{newline}{prefix}{name}.{assignment}"))
        }
        _ => {
            let gap = if text.ends_with('\n') { "" } else { newline };
            let header = format!("[{kind}.{name}]");
            (text.len(), format!("{gap}{newline}{header}{newline}{assignment}{newline}"))
        }
    }
}

fn find<'a>(table: &'a dyn TableLike, key: &str) -> Option<(&'a Key, &'a Item)> {
    table.iter().find(|(typed, _)| keyword(typed) == key).and_then(|(typed, _)| table.get_key_value(typed))
}

fn line_end(text: &str, from: usize) -> usize {
    text[from..].find(['\r', '\n']).map_or(text.len(), |offset| from + offset)
}

/// The whole line of an assignment, or only the assignment if a comment follows it.
fn removable(text: &str, assignment: Range<usize>) -> Range<usize> {
    let end = line_end(text, assignment.end);
    match text[assignment.end..end].find('#') {
        Some(comment) => assignment.start..assignment.end + comment,
        None => {
            text[..assignment.start].trim_end_matches([' ', '\t']).len()..{
                text[end..].find('\n').map_or(end, |offset| end + offset + 1)
            }
        }
    }
}
