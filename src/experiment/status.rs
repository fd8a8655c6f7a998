//! Progress on standard error.

use std::io::{IsTerminal, Write, stderr};

use iofair::text::printable;

/// Short enough not to wrap, since a wrapped line cannot be overwritten.
const WIDEST: usize = 72;
const ERASE_LINE: &str = "\r\x1b[K";

/// One line that a terminal overwrites, and that is gone once this is dropped.
pub struct Status {
    terminal: bool,
    /// Without a terminal, each step gets a line of its own.
    lines: bool,
}

impl Status {
    pub fn always() -> Self {
        Self { terminal: stderr().is_terminal(), lines: true }
    }

    pub fn on_terminal_only() -> Self {
        Self { terminal: stderr().is_terminal(), lines: false }
    }

    pub fn show(&mut self, text: &str) {
        if self.terminal {
            let _ = write!(stderr(), "{ERASE_LINE}{:.WIDEST$}", printable(text));
        } else if self.lines {
            log::info!("{text}");
        }
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        if self.terminal {
            let _ = write!(stderr(), "{ERASE_LINE}");
        }
    }
}
