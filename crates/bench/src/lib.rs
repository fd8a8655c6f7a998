//! Internal to iofair: runs a workload under several schedulers, on a real disk or a modelled one.
//!
//! [`read`] and `builtin` make a [`Workload`], from `fio`'s jobs or a `trace`. A [`Plan`] gives its jobs their
//! groups and their places on the disk. `load` sends their requests to a [`Rig`] and keeps a record, and an
//! [`Experiment`] turns the records of its runs into a [`Report`].
#![forbid(unsafe_code)]

pub mod builtin;
mod engine_disk;
mod experiment;
mod fio;
mod input;
pub mod job;
mod load;
mod plan;
mod processes;
mod profile;
mod promise;
mod read;
mod record;
pub mod report;
mod rig;
mod scratch;
mod simulator;
mod trace;
mod volumes;

pub use experiment::Experiment;
pub use fio::Variables;
pub use input::InputError;
pub use job::{Declared, Ignored, Workload};
pub use plan::Plan;
pub use processes::{Host, Processes, run_job};
pub use profile::Profile;
pub use read::read;
pub use report::Report;
pub use rig::{Rig, Scheduler};
pub use simulator::Simulator;
pub use volumes::Volumes;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Input(#[from] InputError),
    #[error("{0}")]
    Run(String),
    #[error("it was interrupted")]
    Interrupted,
}

impl Error {
    fn system(aim: &str) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Run(format!("cannot {aim}: {cause}"))
    }

    fn request_failed(cause: impl std::fmt::Display) -> Self {
        Self::Run(format!("a request to a scratch file failed: {cause}"))
    }
}

impl From<iofair_engine::Error> for Error {
    fn from(error: iofair_engine::Error) -> Self {
        Self::Run(error.to_string())
    }
}

/// Is told what is being done, as that changes.
pub type Progress<'a> = &'a mut dyn FnMut(&str);
