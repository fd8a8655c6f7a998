//! `iofair stat`: who uses each disk, and what holds each group back.

use std::collections::BTreeSet;
use std::process::ExitCode;

use iofair::control::Control;
use iofair::policy::{Mode, lineage};
use iofair::status::{Disk, Group, GroupOnDisk, Learned, Status, Traffic, Volume};
use iofair::table::{Table, or_dash};
use iofair::text::{print, print_json, printable};
use iofair::units::{rough_bytes, rough_time};

use crate::machine::{StatusWithTasks, Task, Tasks};

const HEADINGS: [&str; 14] = [
    "GROUP",
    ">READ/s",
    ">WRITE/s",
    ">IOPS",
    ">P50",
    ">P99",
    ">WAIT",
    ">DISK",
    ">TOTAL",
    ">STALLED",
    ">THROTTLED",
    "HELD BY",
    "KEPT",
    "SETTINGS",
];

/// For the groups that have write-back volumes: their clients' speeds beside the disk's.
const CACHE_HEADINGS: [&str; 6] =
    ["CACHED GROUP", ">DIRTY", ">WRITE/s", ">TO DISK/s", ">READ/s", ">FROM DISK/s"];

#[derive(clap::Args)]
pub struct Args {
    /// Also list each process that has done I/O, with its bytes and how long iofair has paused it
    #[arg(long)]
    tasks: bool,
    /// Print one JSON value
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut status = args.control.status()?;
    let mut tasks = if args.tasks { Tasks::new().sample() } else { Vec::new() };
    Tasks::place(&mut tasks, &mut status);
    let tasks = args.tasks.then_some(tasks);
    if args.json {
        print_json(&StatusWithTasks { status: &status, tasks: tasks.as_deref() })?;
    } else {
        let tasks = tasks.map(|tasks| format!("\n{}", task_table(&tasks))).unwrap_or_default();
        print(&(as_text(&status) + &tasks))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn as_text(status: &Status) -> String {
    let mut sections: Vec<_> =
        status.disks.iter().map(|(name, disk)| disk_section(status, name, disk)).collect();
    let unused = status.groups.iter().filter(|(_, group)| group.disks.is_empty());
    let unused: String = unused
        .map(|(name, group)| line(format!("group {name:?} has no members: {}", group.settings)))
        .collect();
    sections.extend((!unused.is_empty()).then_some(unused));
    let troubles: String = status.volumes.iter().flat_map(|(name, volume)| troubles(name, volume)).collect();
    let sources = status.name_sources.iter().filter_map(|(name, it)| Some((name, it.failure.as_ref()?)));
    let sources = sources.map(|(name, failure)| line(format!("! cannot get names from {name}: {failure}")));
    let faults = status.groups.iter().flat_map(|(name, group)| {
        group.faults.iter().map(move |fault| line(format!("! group {}: {fault}", group.title(name))))
    });
    let troubles = troubles + &sources.chain(faults).collect::<String>();
    sections.extend((!troubles.is_empty()).then_some(troubles));
    if sections.is_empty() { "the policy has no groups or volumes\n".to_owned() } else { sections.join("\n") }
}

fn troubles(name: &str, volume: &Volume) -> impl Iterator<Item = String> {
    let failure = volume.failure.as_ref().map(|reason| format!("! failed: {reason}"));
    let starting =
        (volume.state == "starting").then(|| format!("! volume {name:?} is starting; its clients wait"));
    let deleted =
        format!("! volume {name:?}: its image has been deleted; copy its data out before it is closed");
    [failure, starting, volume.deleted.then_some(deleted)].into_iter().flatten().map(line)
}

fn disk_section(status: &Status, name: &str, disk: &Disk) -> String {
    let volumes = || status.volumes.iter().filter(|(_, volume)| volume.disk == name);
    let mut text = line(format!(
        "{name} ({}): {:.0}% busy, {} in flight, {} connected{}{}",
        disk.driver,
        disk.busy * 100.0,
        disk.in_flight,
        volumes().map(|(_, volume)| volume.connections).sum::<usize>(),
        if disk.taking_turns { ", groups take turns" } else { "" },
        if disk.hung { ", NOT ANSWERING" } else { "" },
    ));
    for (direction, estimates) in [("reads", &disk.learned_read), ("writes", &disk.learned_write)] {
        text.extend(learned(estimates).map(|learned| line(format!("learned for {direction}: {learned}"))));
    }
    let mut groups: Vec<_> = status
        .groups
        .iter()
        .filter_map(|(path, group)| Some((path, group, group.disks.get(name)?)))
        .collect();
    // By parts, so that "a-b" does not come between "a" and its child "a/b".
    groups.sort_by(|a, b| a.0.split('/').cmp(b.0.split('/')));
    let (mut table, mut alerts) = (Table::new(&HEADINGS), String::new());
    let cached: BTreeSet<_> = volumes()
        .filter(|(_, volume)| volume.cache == "writeback" || volume.dirty_bytes > 0)
        .flat_map(|(_, volume)| lineage(&volume.group))
        .collect();
    let mut cache_table = Table::new(&CACHE_HEADINGS);
    for (path, group, here) in groups {
        if cached.contains(path.as_str()) {
            cache_table.row(cache_row(path, &here.traffic));
        }
        table.row(row(path, group, here));
        let (broken, title) = (here.broken_promises(group).into_iter(), group.title(path));
        let cause =
            here.treatment.waits_for.as_ref().and_then(|name| Some(status.groups.get(name)?.title(name)));
        let cause = cause.map(|cause| format!(", while {cause} takes most of the disk")).unwrap_or_default();
        alerts.extend(broken.map(|(_, words)| line(format!("! group {title}: {words}{cause}"))));
        let is_tenant = group.cgroup.is_some() || volumes().any(|(_, volume)| volume.group == *path);
        if let Some(slowing) = here.treatment.would_slow_to.as_ref().filter(|_| is_tenant) {
            alerts += &line(format!("> group {title} {slowing}"));
        }
        if let passed @ 1.. = here.treatment.passed_bytes {
            let bytes = rough_bytes(passed as f64);
            alerts += &line(format!(
                "! group {title}: {bytes} passed over its limit, from tasks that cannot be held"
            ));
        }
    }
    let failing = volumes().filter(|(_, volume)| volume.errors > 0);
    alerts.extend(
        failing.map(|(name, volume)| line(format!("! volume {name:?}: {} failed requests", volume.errors))),
    );
    alerts.extend(volumes().filter(|(_, volume)| volume.failed_bytes > 0).map(|(name, volume)| {
        let bytes = rough_bytes(volume.failed_bytes as f64);
        line(format!(
            "! volume {name:?}: the write-out of {bytes} failed; flushes fail until the disk takes it"
        ))
    }));
    let cache_table = if cached.is_empty() { String::new() } else { cache_table.to_string() };
    format!("{text}{table}{cache_table}{alerts}")
}

fn cache_row(name: &str, traffic: &Traffic) -> Vec<String> {
    let figures = [
        traffic.dirty_bytes as f64,
        traffic.write_bytes_per_second,
        traffic.disk_write_bytes_per_second,
        traffic.read_bytes_per_second,
        traffic.disk_read_bytes_per_second,
    ];
    [name.to_owned()].into_iter().chain(figures.map(rough_bytes)).collect()
}

fn learned(learned: &Learned) -> Option<String> {
    let parts = [
        learned.bytes_per_second.map(|bytes| rough_bytes(bytes) + "/s"),
        learned.iops.map(|iops| format!("{iops:.0} IOPS")),
        learned.latency_seconds.map(|seconds| rough_time(seconds) + " unloaded"),
    ];
    parts.into_iter().flatten().reduce(|all, part| all + ", " + &part)
}

fn row(name: &str, group: &Group, here: &GroupOnDisk) -> Vec<String> {
    let (traffic, treatment) = (&here.traffic, &here.treatment);
    let time = |seconds: Option<f64>| or_dash(seconds.map(rough_time));
    let throttled = format!("{}, {}", treatment.throttled_requests, rough_time(treatment.throttled_seconds));
    let in_all =
        treatment.stalled_seconds.map(|seconds| format!(", {}", rough_time(seconds))).unwrap_or_default();
    let marks = [
        (group.mode == Some(Mode::Watch), " mode=watch"),
        (group.spared, " (never slowed)"),
        (group.ended, " (ended)"),
    ];
    vec![
        group.other_name(name).map_or_else(|| name.to_owned(), |other| format!("{name} ({other})")),
        rough_bytes(traffic.read_bytes_per_second),
        rough_bytes(traffic.write_bytes_per_second),
        format!("{:.0}", traffic.read_iops + traffic.write_iops),
        time(traffic.p50_seconds),
        time(traffic.p99_seconds),
        time(traffic.mean_wait_seconds),
        time(traffic.mean_disk_seconds),
        rough_bytes(traffic.read_bytes as f64 + traffic.write_bytes as f64),
        or_dash(treatment.stalled.map(|part| format!("{:.0}%{in_all}", part * 100.0))),
        or_dash((treatment.throttled_requests > 0).then_some(throttled)),
        or_dash(treatment.held_by.clone()),
        treatment.verdict(&group.settings).to_owned(),
        marks
            .iter()
            .filter(|(applies, _)| *applies)
            .fold(group.settings.to_string(), |text, (_, mark)| text + mark),
    ]
}

fn task_table(tasks: &[Task]) -> Table {
    let mut table = Table::new(&[">PID", "COMMAND", ">READ", ">WRITTEN", ">HELD", "GROUP"]);
    for task in tasks {
        let [read, written] = [task.read_bytes, task.write_bytes].map(|bytes| rough_bytes(bytes as f64));
        let (held, group) = (or_dash(task.held_seconds.map(rough_time)), or_dash(task.group.clone()));
        table.row(vec![task.pid.to_string(), task.name.clone(), read, written, held, group]);
    }
    table
}

fn line(text: String) -> String {
    printable(&text) + "\n"
}
