//! The `iofair` program. Each command has a module with `Args` and `run`.

mod bench;
mod check;
mod reload;
mod restore;
mod run;
mod serve;
mod set;
mod sim;
mod stat;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use iofair::Usage;
use iofair::text::printable;
use log::Level;

#[derive(Parser)]
#[command(version, about, after_help = "Exit status: 0 done, 1 failed, 2 wrong usage or policy.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the volumes of a policy; stays in the foreground
    Serve(serve::Args),
    /// Show a policy as understood, with the disk under each path; changes nothing
    Check(check::Args),
    /// Show who uses each disk, whether each promise is kept, and what holds each group back
    Stat(stat::Args),
    /// Change a group of the running daemon, all or nothing
    Set(set::Args),
    /// Have the daemon reread its policy; a bad file changes nothing
    Reload(reload::Args),
    /// Measure a workload on a real disk, without and with iofair; touches only a scratch file
    Bench(bench::Args),
    /// Run a workload on a modelled disk, in virtual time
    Sim(sim::Args),
    /// Run one command under caps or idle priority, with no daemon
    Run(run::Args),
    /// Undo the cgroup settings that a killed iofair left behind
    Restore(restore::Args),
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Serve(args) => serve::run(args),
        Command::Check(args) => check::run(args),
        Command::Stat(args) => stat::run(args),
        Command::Set(args) => set::run(args),
        Command::Reload(args) => reload::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Sim(args) => sim::run(args),
        Command::Run(args) => run::run(args),
        Command::Restore(args) => restore::run(args),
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
