//! `iofair bench`: a workload on a real disk.

mod cgroups;
mod interrupts;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use iofair::text::{print, print_json, printable};
use iofair::units::{rough_bytes, rough_time};
use iofair_bench::{Plan, Processes, Profile, Volumes, builtin};

pub use self::cgroups::run_job;
use self::interrupts::Interrupts;
use crate::experiment::{CommandLine, LONGEST_RUN, Next, Options, Status, blame, check_writable};

/// The default limits for a run. The shortest keeps `iofair bench` with no arguments under 40 s.
const BUILTIN_RUN: Duration = Duration::from_secs(12);
const FIRST_RUN: Duration = Duration::from_secs(4);
const REPEATS: u32 = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// A folder on the disk to measure, for scratch files [default: .]
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// Run the jobs as real processes in cgroups, as containers and units are; needs root
    #[arg(long, conflicts_with = "save_profile")]
    cgroups: bool,
    /// Measure the disk's speeds and save them for `iofair sim --device FILE`
    #[arg(long, value_name = "FILE")]
    save_profile: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.cgroups {
        cgroups::check_schedulers(&args.options.schedulers())?;
        cgroups::enter_scope()?;
    }
    let interrupts = Interrupts::catch()?;
    let mut plan = args.options.plan(args.save_profile.as_deref())?;
    if let Some(file) = &args.save_profile {
        let profile = measure_profile(args.folder(), file)?;
        if !args.options.asks_for_a_report() {
            if args.options.json { print_json(&profile) } else { print(&describe(&profile, file)) }?;
            return Ok(ExitCode::SUCCESS);
        }
    }
    if args.cgroups { args.as_processes(&mut plan, &interrupts) } else { args.as_volumes(&mut plan) }?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn folder(&self) -> &Path {
        self.dir.as_deref().unwrap_or(Path::new("."))
    }

    fn defaults(&self, plan: &Plan) -> (Duration, u32) {
        let limit = match plan.workload.builtin {
            // Control of cgroups takes seconds to settle.
            true if plan.workload.name == builtin::DEFAULT && !self.cgroups => FIRST_RUN,
            true => BUILTIN_RUN,
            false => LONGEST_RUN,
        };
        (limit, REPEATS)
    }

    fn as_volumes(&self, plan: &mut Plan) -> anyhow::Result<()> {
        let mut status = Status::always();
        let rig = Volumes::prepare(self.folder(), plan, &mut |text| status.show(text)).map_err(blame)?;
        let next = match Processes::check(plan) {
            Ok(()) => Next {
                purpose: "see what iofair does for containers and services on this disk",
                command: self
                    .options
                    .bench_command()
                    .option("--dir", self.dir.as_ref())
                    .word("--cgroups")
                    .with_sudo(),
            },
            Err(_) => first_policy(),
        };
        self.options.report(&rig, plan, self.defaults(plan), status, next)
    }

    fn as_processes(&self, plan: &mut Plan, interrupts: &Interrupts) -> anyhow::Result<()> {
        Processes::check(plan).map_err(|error| blame(error.into()))?;
        let host = interrupts.defer(|| cgroups::host(self.folder(), plan, Arc::clone(&interrupts.caught)))?;
        let mut status = Status::always();
        let rig =
            Processes::prepare(self.folder(), plan, host, &mut |text| status.show(text)).map_err(blame)?;
        interrupts.defer(|| self.options.report(&rig, plan, self.defaults(plan), status, first_policy()))
    }
}

fn first_policy() -> Next {
    Next {
        purpose: "print a policy that only watches this machine",
        command: CommandLine::new("init").with_sudo(),
    }
}

fn measure_profile(dir: &Path, file: &Path) -> anyhow::Result<Profile> {
    check_writable("--save-profile", file)?;
    let (mut plan, mut status) = (Profile::plan()?, Status::always());
    let rig = Volumes::prepare(dir, &mut plan, &mut |text| status.show(text)).map_err(blame)?;
    let profile = Profile::measure(&rig, &plan, &mut |text| status.show(text))?;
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
