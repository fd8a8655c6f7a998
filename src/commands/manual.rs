//! `iofair completions`, and the man pages for a package: both are made from the command line's own help.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap_complete::Shell;
use iofair::text::print;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(iofair completions bash)")]
pub struct Completions {
    /// The shell that will read the script
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManPages {
    folder: PathBuf,
}

pub fn completions(args: Completions, mut program: clap::Command) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut program, "iofair", &mut script);
    print(&String::from_utf8_lossy(&script))?;
    Ok(ExitCode::SUCCESS)
}

pub fn man_pages(ManPages { folder }: ManPages, program: clap::Command) -> anyhow::Result<ExitCode> {
    clap_mangen::generate_to(program, &folder)
        .with_context(|| format!("cannot write man pages in {folder:?}"))?;
    Ok(ExitCode::SUCCESS)
}
