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

/// UTF-16 if it is marked so, else UTF-8, else Latin-1.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &rest.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect::<Vec<_>>(),
        )
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec())
            .unwrap_or_else(|_| bytes.iter().copied().map(char::from).collect()),
    };
    text.replace("\r\n", "\n").replace('\r', "\n").replace(['\u{feff}', '\u{200b}', '\u{1a}'], "")
}
