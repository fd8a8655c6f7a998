//! The `iofair` program.
//!
//! `commands` has what users type, and `daemon` the daemon's processes. `experiment` is what `bench` and `sim`
//! share, and `machine` what `init`, `stat` and `top` read from the kernel. The rest is in `lib.rs`.

mod commands;
mod daemon;
#[cfg(test)]
mod docs;
mod experiment;
mod machine;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use iofair::Usage;
use iofair::text::printable;
use log::Level;

use self::commands::{
    advise, bench, check, init, manual, reload, restart, restore, run, serve, set, sim, stat, top, trace,
    volume,
};
use self::daemon::{agent, files, hold, inspect, worker};

#[derive(Parser)]
#[command(
    version,
    about,
    after_help = "\
A policy is a TOML file that divides the disks among groups. A group has cgroups (services, containers and VMs
that do their own I/O) or volumes (disk images that iofair serves). The daemon, `iofair serve`, enforces it.

Exit status: 0 done, 1 failed, 2 wrong usage or policy."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print a first policy for the services, containers and VMs on this machine; it only watches
    Init(init::Args),
    /// Run the daemon, which serves a policy's volumes and limits its cgroups; stays in the foreground
    Serve(serve::Args),
    /// Show a policy as understood, with the disk under each path; changes nothing
    Check(check::Args),
    /// Show who uses each disk, whether each group gets its share, and what holds it back
    Stat(stat::Args),
    /// Watch and change the groups live; with no daemon, watch the machine's cgroups and processes
    Top(top::Args),
    /// Change a group's settings in the running daemon; one bad value changes nothing
    Set(set::Args),
    /// Have the daemon reread its policy; a bad file changes nothing
    Reload(reload::Args),
    /// Replace the running daemon with the program now on disk; clients stay connected
    Restart(restart::Args),
    /// List, add, remove, grow, snapshot or migrate a volume of the running daemon
    Volume(volume::Args),
    /// Print a line for each request to a volume, with how long it waited and why
    Trace(trace::Args),
    /// Measure a workload on a real disk, without and with iofair; touches only scratch files
    Bench(bench::Args),
    /// Run a workload on a modelled disk, in virtual time
    Sim(sim::Args),
    /// Describe the disk under a path and recommend settings; changes nothing
    Advise(advise::Args),
    /// Limit the I/O of one command, or of a running process, with no daemon
    Run(run::Args),
    /// Undo the cgroup settings that a killed iofair left behind
    Restore(restore::Args),
    /// Print a shell's completion script
    Completions(manual::Completions),
    #[command(hide = true)]
    ManPages(manual::ManPages),
    #[command(hide = true)]
    Keep(run::PacerArgs),
    #[command(hide = true)]
    BenchJob,
    #[command(hide = true)]
    Hold,
    #[command(hide = true)]
    Worker(worker::Args),
    #[command(hide = true)]
    Agent,
    #[command(hide = true)]
    Inspect,
    #[command(hide = true)]
    Files,
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Init(args) => init::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Check(args) => check::run(args),
        Command::Stat(args) => stat::run(args),
        Command::Top(args) => top::run(args),
        Command::Set(args) => set::run(args),
        Command::Reload(args) => reload::run(args),
        Command::Volume(args) => volume::run(args),
        Command::Trace(args) => trace::run(args),
        Command::Bench(args) => bench::run(args),
        Command::BenchJob => bench::run_job(),
        Command::Sim(args) => sim::run(args),
        Command::Advise(args) => advise::run(args),
        Command::Run(args) => run::run(args),
        Command::Keep(args) => run::pace(args),
        Command::Restart(args) => restart::run(args),
        Command::Worker(args) => worker::run(args),
        Command::Agent => agent::run(),
        Command::Inspect => inspect::run(),
        Command::Files => files::run(),
        Command::Hold => hold::run(),
        Command::Restore(args) => restore::run(args),
        Command::Completions(args) => manual::completions(args, Cli::command()),
        Command::ManPages(args) => manual::man_pages(args, Cli::command()),
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    start_log();
    run(cli.command).unwrap_or_else(|error| {
        // Not through the log, which can be switched off.
        let _ = writeln!(std::io::stderr(), "iofair: error: {}", printable(&format!("{error:#}")));
        ExitCode::from(if Usage::caused(&error) { 2 } else { 1 })
    })
}

/// One line a record on standard error, whatever the names in it hold.
fn start_log() {
    let mut builder = env_logger::Builder::new();
    builder.filter_level(log::LevelFilter::Info).parse_env("IOFAIR_LOG");
    builder.format(|out, record| {
        let level = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            Level::Info | Level::Debug | Level::Trace => "",
        };
        writeln!(out, "iofair: {level}{}", printable(&record.args().to_string()))
    });
    builder.init();
}
