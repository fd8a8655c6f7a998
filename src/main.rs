//! The `iofair` program. Each command has a module with `Args` and `run`.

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
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {}
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    start_log();
    cli.command.map_or(Ok(ExitCode::from(2)), run).unwrap_or_else(|error| {
        format!("{error:#}").lines().for_each(|line| log::error!("{line}"));
        let usage = error.is::<Usage>() || error.chain().any(|cause| cause.is::<Usage>());
        ExitCode::from(if usage { 2 } else { 1 })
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
