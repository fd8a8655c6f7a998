//! What the readers of users' files share: their limits, their error, and a file's text.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

/// For a job file together with all that it includes.
pub const MAX_TEXT_BYTES: u64 = 1 << 20;
pub const MAX_BLOCK_BYTES: u64 = 32 << 20;
/// For a size or an offset.
pub const MAX_FILE_BYTES: u64 = 64 << 40;
pub const MAX_TIME: Duration = Duration::from_secs(365 * 86_400);

/// A job file or trace that cannot be run.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct InputError {
    /// `FILE:LINE`, or only the file.
    pub place: String,
    pub cause: String,
}

impl InputError {
    pub fn new(place: impl ToString, cause: impl Into<String>) -> Self {
        Self { place: place.to_string(), cause: cause.into() }
    }
}

/// As much of a text as belongs in a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// The start of a file: one byte more than [`MAX_TEXT_BYTES`] at most.
pub fn read_start(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// UTF-8, or UTF-16 if it is marked so, with plain line ends and spaces, and nothing invisible.
pub fn decode(bytes: &[u8]) -> String {
    let text = encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n");
    let plain = |c: char| match c {
        '\r' => '\n',
        _ if c.is_whitespace() && !c.is_ascii() => ' ',
        _ => c,
    };
    text.chars().filter(|c| !is_invisible(*c)).map(plain).collect()
}

/// Marks of no width that editors and web pages leave in text, and the end-of-file mark of DOS.
pub fn is_invisible(c: char) -> bool {
    matches!(c, '\u{1a}' | '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}
