//! Checks the manual against the program. The system tests run the examples that can run anywhere.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Parser;
use iofair::policy::{Policy, Source};

use crate::Cli;

fn pages() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages =
        files.chain([root.join("README.md")]).filter(|path| path.extension().is_some_and(|end| end == "md"));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn blocks(language: &str) -> Vec<(PathBuf, String)> {
    let start = format!("{language}\n");
    let mut found = Vec::new();
    for (path, text) in pages() {
        let fenced = text.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(&start));
        found.extend(fenced.map(|block| (path.clone(), block.to_owned())));
    }
    assert!(!found.is_empty());
    found
}

#[test]
fn every_command_line_is_valid() {
    for (path, block) in blocks("sh") {
        let block = block.replace("\\\n", " ").replace("cargo run --release -- ", "iofair ");
        for line in block
            .lines()
            .map(|line| line.trim_start_matches("sudo "))
            .filter(|line| line.starts_with("iofair "))
        {
            let words =
                shlex::split(line).unwrap().into_iter().take_while(|word| !word.starts_with(['|', '>', '&']));
            if let Some(error) = Cli::try_parse_from(words).err().filter(clap::Error::use_stderr) {
                panic!("{}: {line}\n{error}", path.display());
            }
        }
    }
}

#[test]
fn every_policy_is_valid() {
    // A page's Unix groups and users need not exist here.
    let is_portable = |line: &&str| !line.starts_with("socket-group");
    for (path, block) in blocks("toml").into_iter().filter(|(_, block)| !block.contains("[dependencies]")) {
        let text = block.lines().filter(is_portable).collect::<Vec<_>>().join("\n");
        Policy::parse(&Source::new(&path, text).unwrap()).unwrap();
    }
}
