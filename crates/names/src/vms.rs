//! Finds libvirt domains' names on their QEMUs' command lines. A cgroup's name has only a host name's letters of them.

use std::fs;
use std::path::Path;

use crate::source::{Answer, Source};
use crate::{Key, Kind, Owner};

pub const SOURCE: &str = "/proc";
/// libvirt cuts a machine's name at 64 bytes, with `qemu-ID-` before it.
const CUT_NAME_BYTES: usize = 45;
/// QEMU comes among the first, in the domain's cgroup or up to two levels below it.
const MOST_PROCESSES_ASKED: usize = 16;
const INNER_CGROUPS: [&str; 4] = ["", "libvirt", "emulator", "libvirt/emulator"];

pub struct Domains;

impl Source for Domains {
    fn knows(&self, key: &Key) -> bool {
        matches!(key, Key::Domain(..))
    }

    fn is_expected(&self, _: bool) -> bool {
        false
    }

    /// A domain keeps its name while it runs, so it is read only once.
    fn ask(&self, keys: &[Key]) -> Answer {
        let owner = |key: &Key| match key {
            Key::Domain(cgroup, short) => Some((key.clone(), Owner::new(Kind::Vm, &name_in(cgroup, short)?))),
            _ => None,
        };
        Ok(keys.iter().filter_map(owner).collect())
    }
}

fn name_in(cgroup: &Path, short: &str) -> Option<String> {
    let lists = INNER_CGROUPS.map(|inner| fs::read_to_string(cgroup.join(inner).join("cgroup.procs")));
    let processes = lists.iter().flatten().flat_map(|list| list.lines()).take(MOST_PROCESSES_ASKED);
    let mut lines = processes.filter_map(|pid| fs::read(format!("/proc/{pid}/cmdline")).ok());
    lines.find_map(|line| guest_name(&String::from_utf8_lossy(&line)).filter(|name| fits(name, short)))
}

/// From `-name guest=NAME,debug-threads=on`, where a comma in the name is doubled.
fn guest_name(command_line: &str) -> Option<String> {
    let value = command_line.split('\0').skip_while(|word| *word != "-name").nth(1)?.replace(",,", "\0");
    Some(value.strip_prefix("guest=").unwrap_or(&value).split(',').next()?.replace('\0', ","))
}

/// A process can rewrite its command line, but not its cgroup's name.
fn fits(name: &str, short: &str) -> bool {
    let [name_letters, letters] =
        [name, short].map(|it| it.replace(|c: char| !c.is_ascii_alphanumeric(), ""));
    name_letters == letters || short.len() >= CUT_NAME_BYTES && name_letters.starts_with(&letters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_whole_and_must_fit_its_cgroup() {
        let name = guest_name("qemu\0-name\0guest=db_1,, old,debug-threads=on\0-S\0").unwrap();
        assert_eq!(name, "db_1, old");
        assert!(fits(&name, "db1old") && !fits(&name, "db1") && !fits(&name, "web"));
        assert!(fits(&"a".repeat(80), &"a".repeat(57)));
    }
}
