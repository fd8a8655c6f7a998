//! `iofair set`: changes a group of the running daemon.

use std::process::ExitCode;

use anyhow::ensure;
use iofair::Usage;
use iofair::control::{Control, Request};
use iofair::policy::Change;

#[derive(clap::Args)]
#[command(after_help = "\
Keys:
  weight                    Its share of a busy disk, against the groups beside it: 1 to 10000 [default: 100]
  max, read-max, write-max  A cap, such as 50MB/s or 2000iops
  burst, burst-max          For how long unused cap is saved up, and how fast that may be spent
  watermark                 Let it exceed its caps while the disk is less busy than this, such as 90%
  min, read-min, write-min  A speed that other groups are slowed to give it
  latency                   A time that 99% of its requests should stay under, such as 5ms
  priority                  realtime, best-effort or idle
  mode                      enforce, or watch to only show what would be done

Examples:
  iofair set db weight=300
  iofair set batch max=50MB/s,2000iops burst=5s --save
  iofair set batch max=unlimited
  iofair set containers/web1 max=20MB/s mode=enforce
  iofair set mode=watch                  (with no group: the whole policy)")]
pub struct Args {
    /// The group's full name, such as batch/backup or containers/web1
    group: String,
    /// A key of the policy file and its new value; no value restores the default
    #[arg(value_name = "KEY=VALUE")]
    assignments: Vec<String>,
    /// Also write the change to the policy file
    #[arg(long)]
    save: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { mut group, mut assignments, save, control }: Args) -> anyhow::Result<ExitCode> {
    if assignments.is_empty() {
        ensure!(
            group.contains('='),
            Usage(format!("nothing to set in {group:?}; add a KEY=VALUE such as max=50MB/s"))
        );
        assignments.push(std::mem::take(&mut group));
    }
    // A typo gets its own message even when no daemon runs.
    Change::parse(&group, &assignments)?;
    control.change(&Request::Set { group, assignments, save })?;
    Ok(ExitCode::SUCCESS)
}
