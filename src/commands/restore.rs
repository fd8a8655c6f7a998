//! `iofair restore`: undoes what a killed iofair left in the kernel.

use std::process::ExitCode;

use anyhow::{Context, ensure};
use iofair::os::runtime;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(Args {}: Args) -> anyhow::Result<ExitCode> {
    let folder = runtime::records();
    let restored = iofair_cgroup::restore(&folder).with_context(|| format!("cannot read {folder:?}"))?;
    log::info!("cgroup changes undone: {}", restored.undone);
    ensure!(
        restored.failed == 0,
        "{} could not be undone, and stay on record in {folder:?}",
        restored.failed
    );
    Ok(ExitCode::SUCCESS)
}
