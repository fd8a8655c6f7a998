//! `iofair run`: one command under caps or idle priority, with no daemon.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::Context;
use iofair::policy::{GroupKey, contradiction};
use iofair::text::printable;
use iofair::units::{rough_bytes, rough_time};
use iofair::{Usage, runtime};
use iofair_cgroup::run::{Error, Options, Summary};
use iofair_cgroup::{Version, covered_disks};
use iofair_disk::Topology;
use iofair_sched::{GroupSettings, Priority};

#[derive(clap::Args)]
#[command(after_help = "The exit status is the command's: 126 if it cannot be run, 127 if it is not found.")]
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
    /// Save up unused cap for this long, such as 5s
    #[arg(long, value_name = "TIME")]
    burst: Option<String>,
    /// Exceed the caps while the disk is less busy than this, such as 90%
    #[arg(long, value_name = "PERCENT")]
    watermark: Option<String>,
    /// idle: use the disk only while nobody else does
    #[arg(long, value_name = "CLASS")]
    priority: Option<String>,
    /// Cover only the disk under this path; may be repeated [default: every disk]
    #[arg(long, value_name = "PATH")]
    disk: Vec<PathBuf>,
    /// Print no summary
    #[arg(short, long)]
    quiet: bool,
    /// The command and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.quiet {
        log::set_max_level(log::max_level().min(log::LevelFilter::Warn));
    }
    let options = Options { settings: settings(&args)?, disks: disks(&args)?, records: runtime::records() };
    let (program, arguments) = args.command.split_first().context("name a command to run")?;
    let mut command = Command::new(program);
    command.args(arguments);
    match iofair_cgroup::run::run(command, &options) {
        Ok(summary) => {
            log::info!("{}", describe(&summary));
            Ok(iofair_cgroup::run::pass_on(summary.status).into())
        }
        Err(Error::Setup(error)) => Err(error.into()),
        Err(Error::Start(error)) => {
            let message = printable(&format!("cannot run {program:?}: {error}"));
            let _ = writeln!(io::stderr(), "iofair: error: {message}");
            Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into())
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
        (GroupKey::Watermark, args.watermark.as_slice()),
        (GroupKey::Priority, args.priority.as_slice()),
    ] {
        key.apply(&mut settings, values).map_err(|error| Usage(format!("--{} {error}", key.name())))?;
    }
    if settings.priority == Priority::Realtime {
        return Err(Usage(
            "--priority realtime would have to hold other processes back, which only the daemon does; \
             give the command's cgroup that priority in a policy for `iofair serve`"
                .into(),
        ));
    }
    contradiction(&settings).map_or(Ok(settings), |(_, why)| Err(Usage(format!("--{why}"))))
}

fn disks(args: &Args) -> Result<Vec<iofair_disk::Device>, Usage> {
    if args.disk.is_empty() {
        return Ok(Vec::new());
    }
    covered_disks(&Topology::system(), &args.disk).map_err(|error| match error.kind() {
        io::ErrorKind::Unsupported => Usage(format!("--disk {error}; leave --disk out to cover all storage")),
        _ => Usage(format!("--disk {error}")),
    })
}

fn describe(summary: &Summary) -> String {
    let [read, written, dirty, dirty_at_exit] =
        [summary.read_bytes, summary.written_bytes, summary.dirty_bytes, summary.dirty_bytes_at_exit]
            .map(|bytes| rough_bytes(bytes as f64));
    let earlier = if dirty == dirty_at_exit { String::new() } else { format!(" ({dirty_at_exit} at exit)") };
    let mechanism = match summary.cgroup {
        Some(Version::V1) => "cgroup v1 limits and holding tasks",
        Some(Version::V2) => "cgroup v2 limits and holding tasks",
        None => "holding tasks",
    };
    let held = rough_time(summary.held.as_secs_f64());
    format!(
        "read {read}, written {written}, held {held}, still dirty {dirty}{earlier}; mechanism: {mechanism}"
    )
}
