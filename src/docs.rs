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

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = heading
            .trim_start_matches('#')
            .trim()
            .chars()
            .filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for (path, text) in pages() {
        let prose: String = text.split("```").step_by(2).collect();
        let links = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_part =
                |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == part);
            if !target.exists() || !part.is_empty() && !fs::read_to_string(target).is_ok_and(has_part) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
