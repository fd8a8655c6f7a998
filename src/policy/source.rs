//! The text of a policy file, and messages that point into it.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use toml_edit::Document;
use toml_parser::parser::{RecursionGuard, parse_document};
use toml_parser::{Expected, ParseError};

use super::{Line, invisible};
use crate::Usage;

/// Far more than any policy needs, and far less than an image named by mistake.
pub(super) const MOST_BYTES: u64 = 16 << 20;
/// Of arrays and inline tables, each level of which takes stack.
const DEEPEST_NESTING: u32 = 32;
pub(super) const BYTE_ORDER_MARK: char = '\u{feff}';

pub struct Source {
    pub(super) file: Arc<Path>,
    pub(super) is_included: bool,
    /// Where relative paths start.
    pub(super) folder: PathBuf,
    pub(super) text: String,
    line_ends: Vec<usize>,
    /// Kept, so that adding one file to a thousand parses one.
    document: OnceLock<Document<String>>,
}

impl Source {
    pub fn read(file: &Path) -> Result<Self, Usage> {
        Self::new(file, Self::read_text(file)?)
    }

    pub(super) fn read_text(file: &Path) -> Result<String, Usage> {
        let mut bytes = Vec::new();
        let read = File::open(file).and_then(|opened| opened.take(MOST_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|error| Usage(format!("cannot read the policy {file:?}: {error}")))? as u64
            > MOST_BYTES
        {
            return Err(Usage(format!("{file:?} is over 16 MiB, too large to be a policy file")));
        }
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || bytes.contains(&0) {
            return Err(Usage(at(file, 1, "this is UTF-16 or not text at all; save the policy as UTF-8")));
        }
        String::from_utf8(bytes).map_err(|error| {
            let valid = error.as_bytes().iter().take(error.utf8_error().valid_up_to());
            let line = 1 + valid.filter(|byte| **byte == b'\n').count();
            Usage(at(file, line, "this line is not UTF-8; save the policy as UTF-8"))
        })
    }

    /// `text` as if it were read from `file`.
    pub fn new(file: &Path, text: String) -> Result<Self, Usage> {
        let absolute = std::path::absolute(file);
        let mut folder = absolute.map_err(|error| Usage(format!("cannot find {file:?}: {error}")))?;
        folder.pop();
        Ok(Self {
            file: file.into(),
            is_included: false,
            folder,
            line_ends: line_ends(&text),
            text,
            document: OnceLock::new(),
        })
    }

    /// `file` is absolute.
    pub(super) fn included(file: &Path, text: String) -> Self {
        let folder = file.parent().unwrap_or(file).to_owned();
        Self {
            file: file.into(),
            is_included: true,
            folder,
            line_ends: line_ends(&text),
            text,
            document: OnceLock::new(),
        }
    }

    pub(super) fn with_text(&self, text: String) -> Self {
        let (file, folder) = (Arc::clone(&self.file), self.folder.clone());
        Self {
            file,
            is_included: self.is_included,
            folder,
            line_ends: line_ends(&text),
            text,
            document: OnceLock::new(),
        }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn document(&self) -> Result<&Document<String>, Usage> {
        if let Some(document) = self.document.get() {
            return Ok(document);
        }
        // toml_edit builds on past a slip of syntax, and can then panic, as with `a==` before `[a.b]`.
        if let Some(error) = syntax_error(&self.text) {
            let span = error.unexpected().map(|span| span.start()..span.end());
            return Err(self.explain(span, &cause(&error)));
        }
        let document = Document::parse(self.text.clone())
            .map_err(|error| self.explain(error.span(), error.message()))?;
        Ok(self.document.get_or_init(|| document))
    }

    pub(super) fn line(&self, span: Option<Range<usize>>) -> usize {
        span.map_or(1, |span| 1 + self.line_ends.partition_point(|end| *end < span.start))
    }

    pub(super) fn place(&self, number: usize) -> Line {
        Line { included: self.is_included.then(|| Arc::clone(&self.file)), number }
    }

    /// The lines with a character that cannot be seen, each with its description.
    pub(super) fn invisible(&self) -> impl Iterator<Item = (Line, String)> {
        self.lines().zip(1..).filter_map(|(text, line)| Some((self.place(line), invisible::describe(text)?)))
    }

    pub(super) fn error(&self, line: usize, message: impl Display) -> Usage {
        Usage(match self.lines().nth(line.saturating_sub(1)).and_then(invisible::describe) {
            Some(what) => at(&self.file, line, format!("this line has {what} ({message})")),
            None => at(&self.file, line, message),
        })
    }

    fn lines(&self) -> std::str::Lines<'_> {
        self.text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.text).lines()
    }

    fn explain(&self, span: Option<Range<usize>>, cause: &str) -> Usage {
        let line = self.line(span);
        let text = self.lines().nth(line - 1).unwrap_or_default();
        if invisible::describe(text).is_some() {
            return self.error(line, "TOML does not allow it there");
        }
        let text = text.trim_matches([' ', '\t']);
        let cause = cause.trim().replace('\n', "; ");
        let shown: String = text.chars().take(200).collect();
        let advice = syntax_advice(&shown).map(|advice| format!("; {advice}")).unwrap_or_default();
        self.error(line, format!("not valid TOML ({cause}) in `{shown}`{advice}"))
    }
}

pub(super) fn at(file: &Path, line: usize, message: impl Display) -> String {
    format!("{}:{line}: {message}", file.display())
}

fn line_ends(text: &str) -> Vec<usize> {
    text.match_indices('\n').map(|(index, _)| index).collect()
}

fn syntax_error(text: &str) -> Option<ParseError> {
    let (tokens, mut first) = (toml_parser::Source::new(text).lex().into_vec(), None);
    parse_document(&tokens, &mut RecursionGuard::new(&mut (), DEEPEST_NESTING), &mut first);
    first
}

fn cause(error: &ParseError) -> String {
    let choices = error.expected().unwrap_or_default().iter().filter_map(|expected| match expected {
        Expected::Literal("\n") => Some("a new line".to_owned()),
        Expected::Literal(text) => Some(format!("`{text}`")),
        Expected::Description(words) => Some((*words).to_owned()),
        _ => None,
    });
    let choices = choices.reduce(|all, choice| format!("{all} or {choice}"));
    format!("{}{}", error.description(), choices.map(|all| format!(", expected {all}")).unwrap_or_default())
}

/// The right form of the slips that people make most.
fn syntax_advice(line: &str) -> Option<String> {
    let line = line.split('#').next()?.trim_end_matches([' ', '\t']);
    if line.contains(['“', '”', '‘', '’', '„']) {
        return Some("write straight quotes (\") in place of curly ones".to_owned());
    }
    if line.contains('\r') {
        return Some("end lines with LF or CRLF, not CR alone".to_owned());
    }
    if line.starts_with(';') || line.starts_with("//") {
        return Some("comments start with #".to_owned());
    }
    if let Some(header) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        let (kind, name) = header.split_once(['.', ' '])?;
        let bare = header.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        return (!bare && !name.contains(['"', '\'', ']'])).then(|| format!("write [{kind}.{name:?}]"));
    }
    let (key, value) = line.split_once(['=', ':']).map(|(key, value)| (key.trim(), value.trim()))?;
    let value = value.trim_start_matches(['=', ' ']);
    let right = match value.to_lowercase().as_str() {
        "true" | "yes" => "true".to_owned(),
        "false" | "no" => "false".to_owned(),
        _ if syntax_error(&format!("a = {value}")).is_none() && value.parse::<toml_edit::Value>().is_ok() => {
            value.to_owned()
        }
        _ if value.starts_with('[') && !value.contains(['"', '\'']) => {
            format!("{:?}", value.trim_matches(['[', ']']).split(',').map(str::trim).collect::<Vec<_>>())
        }
        _ if value.is_empty() || value.contains(['"', '\'', '{']) => return None,
        _ => format!("{value:?}"),
    };
    (right != value || line.matches('=').count() != 1 + value.matches('=').count())
        .then(|| format!("write {key} = {right}"))
}
