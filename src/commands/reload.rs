//! `iofair reload`: has the daemon reread its policy file.

use std::process::ExitCode;

use iofair::control::{Control, Request};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    control: Control,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.control.change(&Request::Reload)?;
    Ok(ExitCode::SUCCESS)
}
