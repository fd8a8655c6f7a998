//! `iofair sim`: a workload on a modelled disk, in virtual time.

use std::path::Path;
use std::process::ExitCode;

use iofair::Usage;
use iofair::text::suggest;
use iofair_bench::Simulator;

use crate::experiment::{LONGEST_RUN, Next, Options, Status};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// sata-ssd, nvme, hdd, hdd-ncq, cloud, lab-ssd, or a file from `iofair bench --save-profile`
    #[arg(long, value_name = "NAME", default_value = "sata-ssd")]
    device: String,
}

pub fn run(Args { options, device }: Args) -> anyhow::Result<ExitCode> {
    let simulator = match Simulator::named(&device) {
        Some(simulator) => simulator,
        None if Path::new(&device).exists() => {
            Simulator::from_profile(Path::new(&device)).map_err(|error| Usage(error.to_string()))?
        }
        None => {
            let advice = suggest(&device, &Simulator::devices());
            return Err(Usage(format!(
                "--device {device:?} is neither a device nor a profile's file; {advice}"
            ))
            .into());
        }
    };
    let plan = options.plan(Some(Path::new(&device)))?;
    let next = Next { purpose: "measure the same jobs on a real disk", command: options.bench_command() };
    options.report(
        &simulator,
        &plan,
        (LONGEST_RUN, simulator.repeats()),
        Status::on_terminal_only(),
        next,
    )?;
    Ok(ExitCode::SUCCESS)
}
