//! `iofair bench`: a workload on a real disk.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Context;
use iofair::text::{print, print_json, printable};
use iofair::units::{rough_bytes, rough_time};
use iofair_bench::{Profile, Scratch, builtin};
use signal_hook::consts::SIGINT;

use crate::experiment::{LONGEST_RUN, Options, Status, blame, check_writable};

/// The default limits for a run. The shortest keeps `iofair bench` with no arguments under 40 s.
const BUILTIN_RUN: Duration = Duration::from_secs(12);
const FIRST_RUN: Duration = Duration::from_secs(4);
const REPEATS: u32 = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// A folder on the disk to measure, for a scratch file
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    dir: PathBuf,
    /// Measure the disk's speeds and save them for `iofair sim --device FILE`
    #[arg(long, value_name = "FILE")]
    save_profile: Option<PathBuf>,
}

pub fn run(Args { options, dir, save_profile }: Args) -> anyhow::Result<ExitCode> {
    // Leaving is all the cleaning up there is to do, since the scratch file has no name.
    signal_hook::flag::register_conditional_shutdown(SIGINT, 128 + SIGINT, Arc::new(AtomicBool::new(true)))?;
    let mut plan = options.plan(save_profile.as_deref())?;
    if let Some(file) = save_profile {
        let profile = measure_profile(&dir, &file)?;
        if !options.asks_for_a_report() {
            if options.json { print_json(&profile) } else { print(&describe(&profile, &file)) }?;
            return Ok(ExitCode::SUCCESS);
        }
    }
    let limit = match plan.workload.builtin {
        true if plan.workload.name == builtin::DEFAULT => FIRST_RUN,
        true => BUILTIN_RUN,
        false => LONGEST_RUN,
    };
    let mut status = Status::always();
    let scratch = Scratch::prepare(&dir, &mut plan, &mut |text| status.show(text)).map_err(blame)?;
    options.report(&scratch, &plan, (limit, REPEATS), status)?;
    Ok(ExitCode::SUCCESS)
}

fn measure_profile(dir: &Path, file: &Path) -> anyhow::Result<Profile> {
    check_writable("--save-profile", file)?;
    let (mut plan, mut status) = (Profile::plan()?, Status::always());
    let scratch = Scratch::prepare(dir, &mut plan, &mut |text| status.show(text)).map_err(blame)?;
    let profile = Profile::measure(&scratch, &plan, &mut |text| status.show(text))?;
    drop(status);
    plan.workload.notes.iter().for_each(|note| log::warn!("{note}"));
    std::fs::write(file, serde_json::to_string_pretty(&profile)? + "\n")
        .with_context(|| format!("cannot write {}", file.display()))?;
    Ok(profile)
}

fn describe(profile: &Profile, file: &Path) -> String {
    format!(
        "{}: reads {}/s, writes {}/s; random 4 KiB reads: {} a second, or {} each when alone\n\
         To model it: iofair sim --device {}\n",
        printable(&profile.disk),
        rough_bytes(profile.read_bytes_per_second),
        rough_bytes(profile.write_bytes_per_second),
        profile.read_iops,
        rough_time(profile.read_latency_seconds),
        printable(&file.to_string_lossy()),
    )
}
