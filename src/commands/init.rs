//! `iofair init`: a first policy, for what runs on this machine.

use std::collections::{BTreeMap, BTreeSet};
use std::process::ExitCode;
use std::time::Duration;

use iofair::status::JSON_VERSION;
use iofair::text::{print, print_json, printable_json};
use iofair::units::rough_bytes;
use iofair_names::{Kind, literal};
use serde::Serialize;
use serde_json::json;

use crate::machine::{Machine, Tasks};

const SAMPLE: Duration = Duration::from_secs(1);
const NAME_PATIENCE: Duration = Duration::from_secs(2);
/// The rest fall to the groups for each kind.
const MOST_GROUPS: usize = 40;
const DATABASES: [&str; 9] =
    ["postgres", "mysql", "mariadb", "mongo", "redis", "valkey", "etcd", "database", "-db"];
const BACKGROUND_JOBS: [&str; 7] = ["backup", "restic", "borg", "rsync", "updatedb", "fstrim", "scrub"];

#[derive(clap::Args)]
#[command(after_help = "\
It watches the machine for a second, and changes nothing. Run it as root to see all processes and containers.

Example:
  iofair init >first.toml && iofair serve first.toml")]
pub struct Args {
    /// Print one JSON value, with the policy and what it names
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Found {
    kind: Kind,
    name: String,
    bytes_per_second: f64,
    /// By its living processes, since they started.
    bytes: u64,
}

pub fn run(Args { json }: Args) -> anyhow::Result<ExitCode> {
    let found = find_running()?;
    let policy = policy(&found);
    if json {
        print_json(&json!({"version": JSON_VERSION, "policy": policy, "found": found}))
    } else {
        print(&policy)
    }?;
    Ok(ExitCode::SUCCESS)
}

/// The busiest come first.
fn find_running() -> anyhow::Result<Vec<Found>> {
    iofair_cgroup::Hierarchy::find()?;
    let (mut machine, mut tasks) = (Machine::new(), Tasks::new());
    machine.sample(&mut tasks.sample());
    std::thread::sleep(SAMPLE);
    for (source, fault) in machine.owners.await_names(NAME_PATIENCE) {
        log::warn!("cannot get names from {source}: {fault}");
    }
    let mut tasks = tasks.sample();
    let status = machine.sample(&mut tasks);
    let mut found = BTreeMap::new();
    for (group, owner) in machine.owners.running() {
        let is_inside =
            |name: &str| name.strip_prefix(group).is_some_and(|it| it.is_empty() || it.starts_with('/'));
        let own = tasks.iter().filter(|task| task.group.as_deref().is_some_and(is_inside));
        let traffic = status.groups.get(group).map(|it| &it.traffic);
        let (kind, name) = (owner.kind, owner.name.clone());
        let it = found.entry((kind, name.clone())).or_insert(Found {
            kind,
            name,
            bytes_per_second: 0.0,
            bytes: 0,
        });
        it.bytes_per_second += traffic.map_or(0.0, |it| it.read_bytes_per_second + it.write_bytes_per_second);
        it.bytes += own.map(|task| task.read_bytes + task.write_bytes).sum::<u64>();
    }
    let mut found: Vec<_> = found.into_values().collect();
    found.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second).then(b.bytes.cmp(&a.bytes)));
    Ok(found)
}

fn policy(found: &[Found]) -> String {
    let mut text = "\
# In watch mode iofair changes nothing, and `iofair stat` tells what it would do.
# When that looks right, change this line, or run: iofair set mode=enforce --save
mode = \"watch\"
listen = []
"
    .to_owned();
    if let Some(sockets) = iofair_names::sockets_from_environment() {
        let paths: Vec<_> = sockets.iter().map(|path| quoted(&path.to_string_lossy())).collect();
        text += &format!("container-sockets = [{}]\n", paths.join(", "));
    }
    let mut kinds = BTreeSet::from([Kind::Container, Kind::Unit]);
    kinds.extend(found.iter().map(|it| it.kind));
    let mut names: BTreeSet<_> = kinds.iter().map(|kind| format!("{}s", kind.name())).collect();
    names.insert(iofair_cgroup::govern::OUTSIDERS.into());
    for it in found.iter().take(MOST_GROUPS) {
        let (kind, plain) = (it.kind.name(), it.name.replace('/', ":"));
        let mut choices = [plain.clone()].into_iter().chain((2..).map(|number| format!("{plain}-{number}")));
        let group = choices.find(|name| names.insert(iofair::text::composed(name))).unwrap_or_default();
        let (now, total) = (rough_bytes(it.bytes_per_second), rough_bytes(it.bytes as f64));
        text += &format!("\n# {now}/s now, and {total} so far\n[group.{}]\n", quoted(&group));
        text += &format!("{kind} = {}\n{}\n", quoted(&literal(&it.name)), suggestion(it));
    }
    text += "\n# All others, and those that come later. Each is a child group, which `iofair set` reaches.\n";
    for kind in kinds {
        let (all, kind) = (if kind == Kind::Pod { "*/*" } else { "*" }, kind.name());
        text += &format!("[group.{kind}s]\n{kind} = \"{all}\"\n# each = {{ max = \"200MB/s\" }}\n\n");
    }
    text.trim_end().to_owned() + "\n"
}

fn suggestion(found: &Found) -> String {
    let name = format!("-{}", found.name.to_lowercase());
    let half_mbps = (found.bytes_per_second / 2e6).floor();
    if BACKGROUND_JOBS.iter().any(|word| name.contains(word)) {
        "# priority = \"idle\"   # only what the others leave".to_owned()
    } else if DATABASES.iter().any(|word| name.contains(word)) {
        "# weight = 300   # three times a neighbour's share of a full disk".to_owned()
    } else if half_mbps >= 1.0 {
        format!("# max = \"{half_mbps}MB/s\"   # half of what it does now")
    } else {
        "# weight = 100   # more to put it first, less to put it last".to_owned()
    }
}

/// TOML reads JSON's strings, and this way they stay on one line.
fn quoted(text: &str) -> String {
    printable_json(&json!(text).to_string())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use iofair::policy::{Mode, Policy, Source};

    use super::*;

    #[test]
    fn any_name_stays_text_and_every_suggestion_is_valid() {
        let names =
            ["a\"]\n[group.x]\n\x1b[2J\u{202e}\\", "web[1]*", "units", "db", "nightly-backup", "(other)"];
        let found = |kind, name: &str| Found { kind, name: name.into(), bytes_per_second: 9e6, bytes: 1 };
        let mut all = Vec::from(names.map(|name| found(Kind::Container, name)));
        all.extend([found(Kind::Unit, "db"), found(Kind::Pod, "shop/cart")]);
        let text = policy(&all);
        assert!(text.chars().all(|c| c == '\n' || c.is_ascii() && !c.is_control()), "{text}");
        let taken = ["weight", "max", "priority", "each"];
        let taken = taken
            .iter()
            .fold(text.clone(), |text, key| text.replace(&format!("# {key} ="), &format!("{key} =")));
        for text in [text, taken] {
            let policy = Policy::parse(&Source::new(Path::new("p"), text).unwrap()).unwrap();
            assert_eq!((policy.mode, policy.groups.len()), (Some(Mode::Watch), all.len() + 3));
        }
    }
}
