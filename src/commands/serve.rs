//! `iofair serve`: becomes the daemon's supervisor.

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use iofair::os::descriptors;

use crate::daemon::{privileges, supervisor};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "POLICY.toml", help = "The policy file")]
    policy: PathBuf,
    /// Enforce nothing, whatever the policy's modes, and only show what would be done
    #[arg(long)]
    watch: bool,
    /// What the program before has left, in a restart
    #[arg(long, hide = true, value_delimiter = ',')]
    take_over: Vec<RawFd>,
    /// Only say whether that would work
    #[arg(long, hide = true)]
    rehearse: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    privileges::keep_only(privileges::SUPERVISOR).context("cannot give up privileges")?;
    descriptors::raise_limit();
    if args.rehearse {
        return supervisor::rehearse();
    }
    supervisor::run(&args.policy, args.watch, &args.take_over).map(|()| ExitCode::SUCCESS)
}
