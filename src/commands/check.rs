//! `iofair check`: the policy as understood.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use iofair::cgroups::{CgroupCheck, FoundDisks};
use iofair::os::{runtime, socket};
use iofair::policy::{GroupKey, Lines, Mode, Policy, Volume, format_name};
use iofair::status::{JSON_VERSION, Settings};
use iofair::text::{print, print_json, printable};
use iofair::units::{grouped, show_size};
use iofair_disk::{Change, History, Plan, Topology};
use iofair_sched::GroupSettings;
use serde_json::{Map, Value, json};

/// For a disk that has to spin up.
const PATIENCE: Duration = Duration::from_secs(15);
const NAME_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "POLICY.toml", help = "The policy file")]
    policy: PathBuf,
    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let policy = Policy::read(&args.policy)?;
    let (plans, _) =
        iofair_disk::inspect(&Topology::system(), &History::standard(), &policy.images(), PATIENCE)?;
    let plans =
        policy.volumes.iter().zip(plans).map(|(volume, plan)| plan.map_err(|it| policy.blame(volume, &it)));
    let plans = plans.collect::<Result<Vec<_>, _>>()?;
    policy.load_tls()?;
    let mut warnings = policy.warnings();
    for (volume, plan) in policy.volumes.iter().zip(&plans) {
        let notices = plan.notices.iter().cloned().chain(iofair_disk::format_notice(plan));
        warnings.extend(notices.map(|notice| policy.at(volume.lines.table.clone(), notice)));
    }
    let cgroup_check = CgroupCheck::inspect(
        &policy,
        &plans.iter().map(|it| (it.spec.name.clone(), it.location.clone())).collect(),
        &FoundDisks::look(&policy, PATIENCE)?.0,
        NAME_PATIENCE,
    )?;
    warnings.extend(cgroup_check.iter().flat_map(|cgroup_check| cgroup_check.warnings.clone()));
    // Only warnings, since a service manager may make the folders just before the daemon starts.
    let named = policy.socket_paths().into_iter().filter(|path| !runtime::holds(path));
    warnings.extend(named.filter_map(|path| Some(format!("{:#}", socket::holds_socket(&path).err()?))));
    if let Some(volume) = policy.volumes.iter().find(|volume| volume.ublk) {
        warnings
            .extend(iofair_engine::ublk_obstacle().map(|reason| policy.at(volume.lines.of("ublk"), reason)));
    }
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
    if args.json {
        print_json(&as_json(&policy, &plans, cgroup_check.as_ref(), &warnings))
    } else {
        print(&as_text(&policy, &plans, cgroup_check.as_ref()))
    }?;
    Ok(ExitCode::SUCCESS)
}

fn as_json(
    policy: &Policy,
    plans: &[Plan],
    cgroup_check: Option<&CgroupCheck>,
    warnings: &[String],
) -> Value {
    let groups = policy.groups.iter().map(|(name, group)| {
        let mut described = json!(Settings::from(&group.settings));
        described[Mode::KEY] = json!(policy.mode_of(name));
        (name.clone(), described)
    });
    let volumes = policy.volumes.iter().zip(plans).map(|(volume, plan)| {
        let described = json!({
            "path": plan.path.to_string_lossy(),
            "format": format_name(volume.image.format),
            "backing_files": texts(plan.backing_paths()),
            "exclusive": volume.exclusive,
            "file": policy.file_of(&volume.lines.table).to_string_lossy(),
            "offset_bytes": plan.offset,
            "size_bytes": plan.size,
            "group": volume.group,
            "read_only": volume.image.read_only,
            "cache": volume.cache(),
            "vhost_user": volume.vhost_user.as_ref().map(|path| path.to_string_lossy()),
            "ublk": volume.ublk,
            "allow_certificates": volume.allowed.certificates,
            "allow_users": volume.allowed.users,
            "disk": plan.disk,
            "exists": plan.change != Some(Change::Create),
        });
        (volume.image.name.clone(), described)
    });
    json!({
        "version": JSON_VERSION,
        "listen": policy.addresses().iter().map(ToString::to_string).collect::<Vec<_>>(),
        "control": policy.control_path().to_string_lossy(),
        "include": policy.include.as_ref().map(|folder| folder.to_string_lossy()),
        "backing_folders": texts(&policy.backing_folders),
        "socket_group": policy.socket_group.as_ref().map(|group| group.id),
        "metrics": policy.metrics.as_ref().map(ToString::to_string),
        "mode": policy.mode.unwrap_or_default(),
        "tls": policy.tls.is_some(),
        "cache_size_bytes": policy.cache_bytes,
        "groups": groups.collect::<Map<_, _>>(),
        "cgroups": cgroup_check.map(CgroupCheck::as_json),
        "volumes": volumes.collect::<Map<_, _>>(),
        "warnings": warnings,
    })
}

fn texts(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<String> {
    paths.into_iter().map(|path| path.as_ref().to_string_lossy().into_owned()).collect()
}

fn as_text(policy: &Policy, plans: &[Plan], cgroup_check: Option<&CgroupCheck>) -> String {
    let mut lines: Vec<String> =
        policy.addresses().iter().map(|address| format!("listen   {address}")).collect();
    lines.push(format!("control  {}", policy.control_path().display()));
    lines.extend(policy.include.iter().map(|folder| format!("include  {}", folder.display())));
    lines
        .extend(policy.backing_folders.iter().map(|folder| format!("backing-folders  {}", folder.display())));
    lines.extend(policy.metrics.iter().map(|address| format!("metrics  http://{address}/metrics")));
    lines.extend(
        policy.socket_group.iter().map(|group| format!("socket-group  {} ({})", group.name, group.id)),
    );
    lines.extend(
        policy
            .tls
            .iter()
            .map(|(files, _)| format!("tls      clients signed by {}", files.client_ca.display())),
    );
    if policy.uses_cache() {
        lines.push(format!(
            "cache-size  {} ({} bytes)",
            show_size(policy.cache_bytes),
            grouped(policy.cache_bytes)
        ));
    }
    let mut section = |heading: String, facts: Vec<(&str, String)>| {
        lines.extend([String::new(), heading]);
        lines.extend(facts.iter().map(|(key, value)| format!("  {key:<10}  {value}")));
    };
    let origin = |lines: &Lines| {
        let file = policy.file_of(&lines.table);
        Vec::from_iter((file != policy.file).then(|| ("from", file.display().to_string())))
    };
    for (name, group) in &policy.groups {
        let is_watched = policy.mode_of(name) == Mode::Watch;
        let mode = Vec::from_iter(is_watched.then(|| (Mode::KEY, "watch (nothing is enforced)".to_owned())));
        section(
            format!("group {name:?}"),
            [
                mode,
                group_facts(&group.settings),
                cgroup_check.map(|it| it.facts(name)).unwrap_or_default(),
                origin(&group.lines),
            ]
            .concat(),
        );
    }
    for (volume, plan) in policy.volumes.iter().zip(plans) {
        section(
            format!("volume {:?}", volume.image.name),
            [volume_facts(volume, plan), origin(&volume.lines)].concat(),
        );
    }
    lines.iter().map(|line| printable(line) + "\n").collect()
}

fn group_facts(settings: &GroupSettings) -> Vec<(&'static str, String)> {
    let fact = |key: GroupKey| {
        let mut values = key.show(settings);
        if let Some(bytes) = key.rate(settings).and_then(|rate| rate.bytes_per_second) {
            *values.first_mut()? += &format!(" ({} bytes a second)", grouped(bytes.get()));
        }
        (!values.is_empty()).then(|| (key.name(), values.join(" and ")))
    };
    GroupKey::ALL.into_iter().filter_map(fact).collect()
}

fn volume_facts(volume: &Volume, plan: &Plan) -> Vec<(&'static str, String)> {
    let exact = |bytes| format!("{} ({} bytes)", show_size(bytes), grouped(bytes));
    let change = match plan.change {
        Some(Change::Create) => " (to be created)".to_owned(),
        Some(Change::Grow { from_bytes }) => format!(" (to be grown from {})", show_size(from_bytes)),
        None => String::new(),
    };
    let mut facts = vec![("path", format!("{}{change}", plan.path.display())), ("size", exact(plan.size))];
    facts.extend(volume.image.format.map(|_| ("format", format_name(volume.image.format).to_owned())));
    facts.extend(texts(plan.backing_paths()).into_iter().map(|path| ("backing", path)));
    facts.extend(volume.exclusive.then(|| ("exclusive", "true".to_owned())));
    facts.extend((plan.offset > 0).then(|| ("offset", exact(plan.offset))));
    facts.extend(volume.image.read_only.then(|| ("read-only", "true".to_owned())));
    facts.extend(volume.vhost_user.iter().map(|path| ("vhost-user", path.display().to_string())));
    facts.extend(volume.device().map(|device| ("ublk", device.display().to_string())));
    facts.extend(volume.writeback.then(|| ("cache", volume.cache().to_owned())));
    facts.extend(volume.allowed.certificates.iter().map(|name| ("allows", format!("certificate {name:?}"))));
    facts.extend(volume.allowed.users.iter().map(|user| ("allows", format!("user {user}"))));
    facts.extend([("group", volume.group.clone()), ("disk", format!("{} ({})", plan.disk, plan.location))]);
    facts
}
