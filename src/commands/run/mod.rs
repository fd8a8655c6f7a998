//! `iofair run`: one job under caps or idle priority, with no daemon.
//! It takes two processes. The `front` is the one that the user started: it passes on signals, and ends as the
//! command does. The `pacer`, which `ps` shows as `iofair keep`, is the command's parent. It carries on when the front
//! is stopped, cleans up when the front is killed, and stays for descendants that outlive the command.

mod control;
mod front;
mod inheritance;
mod link;
mod pacer;
mod relay;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use iofair::Usage;
use iofair::cgroups::{steered_key, uncounted};
use iofair::policy::{GroupKey, contradiction};
use iofair::units::{rough_bytes, rough_time};
use iofair_cgroup::run::Summary;
use iofair_cgroup::{covered_disks, every_disk};
use iofair_disk::Topology;
use iofair_sched::{GroupSettings, Priority};
use serde::{Deserialize, Serialize};

pub use pacer::{PacerArgs, pace};

#[derive(clap::Args, Clone, Serialize, Deserialize)]
#[command(after_help = "\
Examples:
  iofair run --max 50MB/s -- tar -cf backup.tar /srv
  iofair run --priority idle --pid 4321

The exit status is the command's: 126 if it cannot be run, 127 if it is not found.")]
pub struct Args {
    /// Cap reads and writes together: 10MB/s, 500iops, or both
    #[arg(long, value_name = "RATE")]
    max: Vec<String>,
    /// Cap reads
    #[arg(long, value_name = "RATE", alias = "read_max")]
    read_max: Vec<String>,
    /// Cap writes
    #[arg(long, value_name = "RATE", alias = "write_max")]
    write_max: Vec<String>,
    /// Let it save up this much time of unused cap, such as 5s, and spend that later
    #[arg(long, value_name = "TIME")]
    burst: Option<String>,
    /// Go no faster than this while it spends what it has saved
    #[arg(long, value_name = "RATE", alias = "burst_max")]
    burst_max: Vec<String>,
    /// Exceed the caps while the disk is less busy than this, such as 90%
    #[arg(long, value_name = "PERCENT")]
    watermark: Option<String>,
    /// With "idle", use the disk only while nobody else does
    #[arg(long, value_name = "CLASS")]
    priority: Option<String>,
    /// Cover only the disk under this path; may be repeated [default: every disk]
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::AnyPath)]
    disk: Vec<OsString>,
    /// Slow this running process and its descendants, until it ends or this command is ended
    #[arg(long, value_name = "PID", conflicts_with = "command", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Listen here for `stat` and `set`, which know the job as the group "job"
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::AnyPath)]
    control: Option<OsString>,
    /// Print no summary
    #[arg(short, long)]
    quiet: bool,
    /// The command and its arguments
    #[arg(value_name = "COMMAND", required_unless_present = "pid", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.quieten();
    // What is wrong with them is said before anything is started.
    check_counters(&settings(&args)?, &disks(&args)?)?.iter().for_each(|warning| log::warn!("{warning}"));
    front::run(args)
}

impl Args {
    fn quieten(&self) {
        if self.quiet {
            log::set_max_level(log::max_level().min(log::LevelFilter::Warn));
        }
    }
}

fn settings(args: &Args) -> Result<GroupSettings, Usage> {
    let mut settings = GroupSettings::default();
    for (key, values) in [
        (GroupKey::Max, &args.max[..]),
        (GroupKey::ReadMax, &args.read_max),
        (GroupKey::WriteMax, &args.write_max),
        (GroupKey::Burst, args.burst.as_slice()),
        (GroupKey::BurstMax, &args.burst_max),
        (GroupKey::Watermark, args.watermark.as_slice()),
        (GroupKey::Priority, args.priority.as_slice()),
    ] {
        key.apply(&mut settings, values).map_err(|error| Usage(format!("--{} {error}", key.name())))?;
    }
    let fault = beyond_a_job(&settings).or_else(|| Some(contradiction(&settings)?.1));
    fault.map_or(Ok(settings), |why| Err(Usage(format!("--{why}"))))
}

/// Why a setting cannot be kept without slowing other processes.
fn beyond_a_job(settings: &GroupSettings) -> Option<String> {
    const OWN: [GroupKey; 6] = [
        GroupKey::Max,
        GroupKey::ReadMax,
        GroupKey::WriteMax,
        GroupKey::Burst,
        GroupKey::BurstMax,
        GroupKey::Watermark,
    ];
    let is_beyond = |key: &GroupKey| match key {
        GroupKey::Priority => settings.priority == Priority::Realtime,
        key => !OWN.contains(key) && key.show(settings) != key.show(&GroupSettings::default()),
    };
    let key = GroupKey::ALL.into_iter().find(is_beyond)?;
    Some(format!(
        "{} {} would have to hold other processes back, which only the daemon does; give the job's cgroup that \
         setting in a policy for `iofair serve`",
        key.name(),
        key.show(settings).join(",")
    ))
}

fn disks(args: &Args) -> Result<Vec<iofair_disk::Device>, Usage> {
    if args.disk.is_empty() {
        return Ok(Vec::new());
    }
    let paths: Vec<_> = args.disk.iter().map(PathBuf::from).collect();
    covered_disks(&Topology::system(), &paths).map_err(|error| match error.kind() {
        io::ErrorKind::Unsupported => Usage(format!("--disk {error}; leave --disk out to cover all storage")),
        _ => Usage(format!("--disk {error}")),
    })
}

/// A disk without statistics is refused if it was named. Returns warnings of the others.
fn check_counters(settings: &GroupSettings, named: &[iofair_disk::Device]) -> Result<Vec<String>, Usage> {
    let Some(key) = steered_key(settings) else { return Ok(Vec::new()) };
    if named.is_empty() {
        return Ok(uncounted(key, &every_disk()));
    }
    uncounted(key, named).pop().map_or(Ok(Vec::new()), |fault| Err(Usage(fault)))
}

fn describe(summary: &Summary) -> String {
    let Summary { read_bytes, written_bytes, dirty_bytes, dirty_bytes_at_exit, passed_bytes, .. } = *summary;
    let [read, written, dirty, dirty_at_exit, passed] =
        [read_bytes, written_bytes, dirty_bytes, dirty_bytes_at_exit, passed_bytes]
            .map(|bytes| rough_bytes(bytes as f64));
    let earlier = if dirty == dirty_at_exit { String::new() } else { format!(" ({dirty_at_exit} at exit)") };
    let passed = if passed_bytes == 0 { String::new() } else { format!(", passed {passed} over the cap") };
    let (held, mechanism) = (rough_time(summary.held_seconds), &summary.mechanism);
    format!(
        "read {read}, written {written}, held {held}, still dirty {dirty}{earlier}{passed}; mechanism: {mechanism}"
    )
}
