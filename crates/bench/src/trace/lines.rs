//! A trace's file, a line at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::input::{InputError, is_invisible};

const MAX_LINE_BYTES: u64 = 8192;

pub struct Lines {
    path: PathBuf,
    reader: BufReader<File>,
    bytes: Vec<u8>,
    text: String,
    number: u64,
}

impl Lines {
    pub fn open(path: &Path) -> Result<Self, InputError> {
        let refuse = |cause: String| InputError::new(path.display(), cause);
        let metadata = path.metadata().map_err(|error| refuse(error.to_string()))?;
        if !metadata.is_file() {
            return Err(refuse("a trace is read more than once, so save it to a regular file".to_owned()));
        }
        // The kernel's pseudo-files have no length, and reading one can block or use it up.
        if metadata.len() == 0 {
            return Err(refuse("the trace is empty".to_owned()));
        }
        let reader = BufReader::new(File::open(path).map_err(|error| refuse(error.to_string()))?);
        let (bytes, text, number) = Default::default();
        Ok(Self { path: path.to_owned(), reader, bytes, text, number })
    }

    /// Goes to the next line, if there is one.
    pub fn advance(&mut self) -> Result<bool, InputError> {
        self.bytes.clear();
        self.number += 1;
        let read = (&mut self.reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.bytes);
        let read = read.map_err(|error| self.refuse(error.to_string()))? as u64;
        if self.bytes.contains(&0) {
            return Err(self.refuse("this is UTF-16 or not text at all; save the trace as UTF-8"));
        }
        if self.bytes.trim_ascii().contains(&b'\r') {
            return Err(self.refuse("lines end in a carriage return alone; convert them with tr '\\r' '\\n'"));
        }
        if read == MAX_LINE_BYTES {
            return Err(self.refuse(format!("the line is past the limit of {MAX_LINE_BYTES} bytes")));
        }
        self.text.clear();
        self.text.push_str(String::from_utf8_lossy(&self.bytes).trim_matches(is_invisible).trim());
        Ok(read > 0)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn refuse(&self, cause: impl Into<String>) -> InputError {
        InputError::new(format!("{}:{}", self.path.display(), self.number), cause)
    }
}
