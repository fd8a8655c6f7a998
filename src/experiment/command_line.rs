//! A command line to show, that can be pasted into a shell.

use std::ffi::OsStr;
use std::fmt;
use std::path::Path;

/// The folders that `sudo` searches too.
const SYSTEM_FOLDERS: [&str; 2] = ["/usr/bin", "/usr/local/bin"];

pub struct CommandLine(Vec<String>);

impl CommandLine {
    /// This very program, which after `cargo run` is on nobody's path.
    pub fn new(command: &str) -> Self {
        let is_installed =
            |program: &Path| SYSTEM_FOLDERS.iter().any(|it| program == Path::new(it).join("iofair"));
        let program = std::env::current_exe().ok().filter(|program| !is_installed(program));
        Self(Vec::new()).word(program.unwrap_or_else(|| "iofair".into())).word(command)
    }

    pub fn with_sudo(mut self) -> Self {
        self.0.splice(..0, (!rustix::process::geteuid().is_root()).then(|| "sudo".to_owned()));
        self
    }

    pub fn word(mut self, word: impl AsRef<OsStr>) -> Self {
        self.0.extend(shlex::try_quote(&word.as_ref().to_string_lossy()).map(String::from));
        self
    }

    pub fn option(self, flag: &str, value: Option<impl AsRef<OsStr>>) -> Self {
        value.into_iter().fold(self, |line, value| line.word(flag).word(value))
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.join(" "))
    }
}
