//! Internal to iofair: runs a workload under several schedulers, on a real disk or a modelled one.
//!
//! The readers (`fio`, `trace`, `builtin`) make a [`Workload`]. A [`Plan`] gives its jobs their groups and
//! their places on the disk. `load` sends their requests to a [`Rig`] and keeps a record, and an
//! [`Experiment`] turns the records of its runs into a [`Report`].
#![forbid(unsafe_code)]

pub mod builtin;
mod experiment;
mod fio;
mod job;
mod load;
mod plan;
mod profile;
mod promise;
mod record;
pub mod report;
mod rig;
mod scratch;
mod simulator;
mod trace;

use std::path::Path;

pub use experiment::Experiment;
pub use fio::Variables;
pub use job::{Declared, Ignored, InputError, Workload};
pub use plan::Plan;
pub use profile::Profile;
pub use report::Report;
pub use rig::{Rig, Scheduler};
pub use scratch::Scratch;
pub use simulator::Simulator;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Input(#[from] InputError),
    #[error("{0}")]
    Run(String),
}

impl From<iofair_engine::Error> for Error {
    fn from(error: iofair_engine::Error) -> Self {
        Self::Run(error.to_string())
    }
}

/// Is told what is being done, as that changes.
pub type Progress<'a> = &'a mut dyn FnMut(&str);

/// Reads a job file or a trace, whichever the file is.
pub fn read(path: &Path, variables: Variables) -> Result<Workload, InputError> {
    let bytes = fio::read_start(path).map_err(|error| InputError::new(path.display(), error.to_string()))?;
    let text = fio::decode(&bytes);
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    match first.and_then(trace::Format::detect) {
        Some(_) => trace::workload(path),
        None => fio::parse(path, &bytes, variables),
    }
}
