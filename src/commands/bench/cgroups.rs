//! `iofair bench --cgroups`: what it needs of the machine, and its jobs' processes.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use anyhow::{Context, bail};
use iofair::Usage;
use iofair::cgroups::{steered_key, uncounted};
use iofair::os::runtime;
use iofair::policy::{GroupKey, match_settings};
use iofair_bench::{Host, Plan, Scheduler};
use iofair_cgroup::govern::open_for_test_reads;
use iofair_cgroup::run::scope_command;
use iofair_cgroup::{ScratchCgroups, covered_disks};
use iofair_disk::Topology;

use crate::daemon::hold;
use crate::daemon::process::OWN_PROGRAM;

/// Set for the program that has been started anew in a scope.
const IN_SCOPE: &str = "IOFAIR_IN_SCOPE";
/// A killed process closes its link a moment before it lets go of its record.
const RECORD_RELEASE: Duration = Duration::from_millis(100);

pub fn check_schedulers(schedulers: &[Scheduler]) -> Result<(), Usage> {
    match schedulers.iter().find(|it| ![Scheduler::NONE, Scheduler::Fair].contains(it)) {
        Some(other) => Err(Usage(format!(
            "--cgroups compares none with fair; for {}, leave out --cgroups",
            other.name()
        ))),
        None => Ok(()),
    }
}

/// Under systemd on cgroup v2, becomes the same command in a scope that may have cgroups of its own.
pub fn enter_scope() -> anyhow::Result<()> {
    let Some(mut systemd) = scope_command().filter(|_| std::env::var_os(IN_SCOPE).is_none()) else {
        return Ok(());
    };
    systemd.arg(std::env::current_exe()?).args(std::env::args_os().skip(1)).env(IN_SCOPE, "1");
    Err(systemd.exec()).context("cannot ask systemd for a scope")
}

/// Finds out, before any file is written, whether this user can govern these jobs in `folder`.
pub fn host(folder: &Path, plan: &mut Plan, signal: Arc<AtomicUsize>) -> anyhow::Result<Host> {
    let records = runtime::records();
    let cgroups = ScratchCgroups::make(&records, 1).map_err(|error| {
        let way_out = match rustix::process::geteuid().is_root() {
            true => "run it where cgroups can be made",
            false => "run it as root, with sudo",
        };
        anyhow::anyhow!(
            "--cgroups needs the right to make cgroups with the I/O controller: {error}; {way_out}, or leave \
             out --cgroups, which needs no privileges"
        )
    })?;
    let disks = covered_disks(&Topology::system(), &[folder.to_owned()])
        .map_err(|error| anyhow::anyhow!("--cgroups: {error}; give --dir a folder on a disk"))?;
    let settings = || plan.groups.iter().map(|group| &group.settings);
    if let Some(fault) = uncounted(settings().find_map(steered_key).unwrap_or(GroupKey::Weight), &disks).pop()
    {
        bail!("--cgroups: {fault}");
    }
    if settings().any(|it| it.latency.is_some()) {
        let opened = disks.iter().try_for_each(|disk| open_for_test_reads(disk).map(drop));
        opened
            .context("--cgroups: a latency target needs test reads; run it as root, or remove the target")?;
    }
    if !cgroups.can_limit_buffered_writes() && plan.workload.jobs.iter().any(|job| job.writes_back()) {
        plan.workload
            .note("With no memory controller, the kernel charges buffered writes to no cgroup".to_owned());
    }
    Ok(Host { job: job_command, holder: hold::command, match_settings, records, disks, signal })
}

fn job_command() -> Command {
    let mut command = Command::new(OWN_PROGRAM);
    command.arg0("iofair").arg("bench-job");
    command
}

pub fn run_job() -> anyhow::Result<ExitCode> {
    rustix::thread::set_name(c"iofair-job")?;
    let clean_up = || {
        std::thread::sleep(RECORD_RELEASE);
        let _ = iofair_cgroup::restore(&runtime::records());
    };
    iofair_bench::run_job(clean_up).context("this command is started by `iofair bench --cgroups`")?;
    Ok(ExitCode::SUCCESS)
}
