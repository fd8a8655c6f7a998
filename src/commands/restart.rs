//! `iofair restart`: has the daemon replace itself with the program now on disk.

use std::process::ExitCode;

use iofair::control::{Control, Request};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    control: Control,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.control.change(&Request::Restart)?;
    Ok(ExitCode::SUCCESS)
}
