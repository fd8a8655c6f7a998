//! The syntax of a job file: comments, sections and `include`.

use std::fs;
use std::path::{Path, PathBuf};

use super::names;
use crate::input::{InputError, MAX_TEXT_BYTES, decode, excerpt, read_start};

const MAX_INCLUDES: usize = 4096;
const MAX_INCLUDE_DEPTH: usize = 16;

pub struct Section {
    pub name: String,
    pub place: String,
    pub settings: Vec<Setting>,
}

#[derive(Clone)]
pub struct Setting {
    /// In lower case, with underscores.
    pub key: String,
    /// `None` for a bare flag.
    pub value: Option<String>,
    pub place: String,
    /// The folder of the file that it is in.
    pub folder: PathBuf,
}

impl Setting {
    pub fn refuse(&self, cause: impl AsRef<str>) -> InputError {
        InputError::new(&self.place, format!("{self}: {}", cause.as_ref()))
    }
}

impl std::fmt::Display for Setting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&excerpt(&self.key))?;
        self.value.iter().try_for_each(|value| write!(f, "={}", excerpt(value)))
    }
}

/// Finds a file that a job file names: from the working folder, as fio does, or else beside the job file.
///
/// Only a regular file will do, since opening a device or a pipe could act on it or hang.
pub fn locate(name: &str, folder: &Path) -> Result<PathBuf, String> {
    let path = if Path::new(name).exists() { PathBuf::from(name) } else { folder.join(name) };
    match fs::metadata(&path) {
        Ok(metadata) if metadata.is_file() => Ok(path),
        Ok(_) => Err(format!("{} is not a regular file", path.display())),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}

/// How much a text looks like a job file.
pub enum Likeness {
    JobFile,
    /// It starts as one does, but so do files of many other kinds.
    Sections,
    Empty,
    /// With the number of its first line that is no comment.
    Other {
        line: usize,
    },
}

/// Goes by the first line, and by the first that starts no section.
pub fn likeness(text: &str) -> Likeness {
    let lines = || text.lines().map(without_comment).zip(1..).filter(|(line, _)| !line.is_empty());
    let Some((first, line)) = lines().next() else { return Likeness::Empty };
    let is_option = |line: &str| {
        is_command_line(line)
            || line.starts_with("include ")
            || names::is_option(&plain_key(line))
            || line.split_once('=').is_some_and(|(key, _)| names::nearest_option(&plain_key(key)).is_some())
    };
    match lines().find(|(line, _)| !line.starts_with('[')) {
        Some((option, _)) if is_option(option) => Likeness::JobFile,
        _ if first.starts_with('[') && serde_json::from_str::<serde::de::IgnoredAny>(text).is_err() => {
            Likeness::Sections
        }
        _ => Likeness::Other { line },
    }
}

pub fn parse(path: &Path, bytes: &[u8]) -> Result<Vec<Section>, InputError> {
    let mut parser = Parser::default();
    parser.file(path, bytes)?;
    Ok(parser.sections)
}

#[derive(Default)]
struct Parser {
    sections: Vec<Section>,
    open_files: Vec<PathBuf>,
    bytes_read: u64,
    includes: usize,
}

impl Parser {
    fn file(&mut self, path: &Path, bytes: &[u8]) -> Result<(), InputError> {
        self.bytes_read += bytes.len() as u64;
        if self.bytes_read > MAX_TEXT_BYTES {
            return Err(InputError::new(
                path.display(),
                "the limit for a job file and its includes is 1 MiB",
            ));
        }
        self.open_files.push(path.canonicalize().unwrap_or_else(|_| path.to_owned()));
        let folder = path.parent().unwrap_or(Path::new(""));
        for (index, line) in decode(bytes).lines().enumerate() {
            self.line(line.trim(), &format!("{}:{}", path.display(), index + 1), folder)?;
        }
        self.open_files.pop();
        Ok(())
    }

    fn line(&mut self, line: &str, place: &str, folder: &Path) -> Result<(), InputError> {
        if line.contains('\0') || without_comment(line).contains(char::REPLACEMENT_CHARACTER) {
            return Err(InputError::new(place, "this line is not UTF-8 text; save the file as UTF-8"));
        }
        if let Some(rest) = line.strip_prefix('[') {
            let ends = |at: &usize| without_comment(&rest[at + 1..]).is_empty();
            let name = rest.match_indices(']').map(|(at, _)| at).find(ends).map(|at| rest[..at].trim());
            let Some(name) = name.filter(|name| (1..=255).contains(&name.len())) else {
                return Err(InputError::new(
                    place,
                    "a section starts with [NAME], of 1 to 255 bytes, on a line of its own",
                ));
            };
            self.sections.push(Section {
                name: name.to_owned(),
                place: place.to_owned(),
                settings: Vec::new(),
            });
            return Ok(());
        }
        let line = without_comment(line);
        if let Some((_, name)) =
            line.split_once(|c: char| c.is_whitespace() || c == '=').filter(|(key, _)| *key == "include")
        {
            return self.include(unquoted(name.trim_start_matches([' ', '='])), place, folder);
        }
        if line.is_empty() {
            return Ok(());
        }
        if is_command_line(line) {
            let cause = "this is a fio command line; write [NAME], and then each option on a line of its own";
            return Err(InputError::new(place, cause));
        }
        let (key, value) = line.split_once('=').map_or((line, None), |(key, value)| (key, Some(value)));
        let setting = Setting {
            key: plain_key(key),
            value: value.map(|value| unquoted(value).to_owned()),
            place: place.to_owned(),
            folder: folder.to_owned(),
        };
        match self.sections.last_mut() {
            Some(section) => section.settings.push(setting),
            None => {
                return Err(setting.refuse("this is outside any section; put [global] or [NAME] above it"));
            }
        }
        Ok(())
    }

    fn include(&mut self, name: &str, place: &str, folder: &Path) -> Result<(), InputError> {
        let refuse = |cause: String| InputError::new(place, format!("include {}: {cause}", excerpt(name)));
        let path = locate(name, folder).map_err(refuse)?;
        if path.canonicalize().is_ok_and(|path| self.open_files.contains(&path)) {
            return Err(refuse("this is an include cycle, since that file is being read already".to_owned()));
        }
        self.includes += 1;
        if self.includes > MAX_INCLUDES || self.open_files.len() > MAX_INCLUDE_DEPTH {
            return Err(refuse(format!(
                "the limit is {MAX_INCLUDES} includes, nested {MAX_INCLUDE_DEPTH} deep"
            )));
        }
        // The kernel's pseudo-files have no length, and reading one can block or use it up.
        if path.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            return Ok(());
        }
        let bytes = read_start(&path).map_err(|error| refuse(error.to_string()))?;
        self.file(&path, &bytes)
    }
}

fn is_command_line(line: &str) -> bool {
    line.starts_with("fio ") && line.contains(" --")
}

fn plain_key(typed: &str) -> String {
    typed.trim().trim_start_matches("--").to_lowercase().replace('-', "_")
}

fn without_comment(line: &str) -> &str {
    line.split([';', '#']).next().unwrap_or(line).trim()
}

fn unquoted(value: &str) -> &str {
    let value = value.trim();
    let quotes = [('"', '"'), ('\'', '\''), ('\u{201c}', '\u{201d}')];
    quotes.iter().find_map(|(open, close)| value.strip_prefix(*open)?.strip_suffix(*close)).unwrap_or(value)
}
