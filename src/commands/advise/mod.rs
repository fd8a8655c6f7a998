//! `iofair advise`: what lies under a path, which controls work there, and what to change.

mod advice;
mod controls;
mod facts;
mod show;
#[cfg(test)]
mod tests;

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use iofair::Usage;
use iofair::text::{print, print_json};
use iofair_cgroup::Hierarchy;
use iofair_disk::Topology;
use serde::Serialize;

use advice::Recommendation;
use controls::Control;
use facts::Facts;

const REPORT_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// A file, folder or block device
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    #[serde(flatten)]
    facts: Facts,
    controls: Vec<Control>,
    recommendations: Vec<Recommendation>,
}

impl Report {
    /// Reads the machine whose `/sys`, `/proc` and `/lib/modules` lie under `root`.
    fn gather(root: &Path, cgroups: Option<Hierarchy>, path: &Path) -> Result<Self, Usage> {
        let unusable = |error| Usage(format!("{error}; name an existing file, folder or block device"));
        if path.metadata().is_ok_and(|status| status.file_type().is_char_device()) {
            return Err(Usage(format!(
                "{} is a character device; name a file, a folder, or a block device such as /dev/nvme0n1",
                path.display()
            )));
        }
        let location = Topology::new(root.join("sys"), root.join("proc")).locate(path).map_err(unusable)?;
        let facts = Facts::read(root, cgroups, &path.canonicalize().map_err(unusable)?, &location);
        let (controls, recommendations) = (controls::assess(&facts), advice::recommend(&facts));
        Ok(Self { version: REPORT_VERSION, facts, controls, recommendations })
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let report = Report::gather(Path::new("/"), Hierarchy::find().ok(), &args.path)?;
    if args.json { print_json(&report) } else { print(&show::text(&report)) }?;
    Ok(ExitCode::SUCCESS)
}
