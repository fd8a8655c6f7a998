//! `iofair files`: carries out one request in a user's filesystem for the supervisor, which must never hang there.
//! It is not for users.

mod holders;
mod learned;
mod policy;
mod save;
mod sockets;

use std::process::ExitCode;

use iofair::Usage;
use iofair::os::accounts::UnixGroup;
use iofair::os::socket::SocketName;
use iofair_disk::Location;
use iofair_link::path::AnyPath;
use serde::{Deserialize, Serialize};

pub use self::sockets::{BoundForVm, MOUNT_PATIENCE, open_to_group};
use crate::daemon::{privileges, process};

#[derive(Serialize, Deserialize)]
pub enum FileRequest {
    /// Answered with its text, and the files that it includes.
    ReadPolicy(AnyPath),
    /// Answered with its text. Three more messages follow: a folder, answered with its files; an edit, answered once
    /// its file takes writes; and whether to make that edit, answered with the outcome.
    EditPolicy(AnyPath),
    /// Answered with the draft, and whether a dead daemon's socket was in its way.
    Draft(AnyPath, Option<UnixGroup>),
    /// Paths, each with the socket that it had. Answered with a [`BoundForVm`] for each, and then with `()` when
    /// every mount has answered.
    BindForVms(Vec<(AnyPath, Option<SocketName>)>, Option<UnixGroup>),
    /// These two are answered with what went wrong.
    Share(Vec<SocketName>, Option<UnixGroup>),
    Remove(Vec<SocketName>),
    /// Answered with what is saved of each disk that has a usable file. These two log what goes wrong.
    LoadLearned(Vec<Location>),
    SaveLearned(Vec<(Location, Vec<u8>)>),
    /// Answered with its text, if there is such a record.
    LoadHolders(AnyPath),
    SaveHolders(AnyPath, Option<String>),
}

/// An error on its way to the supervisor.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    message: String,
    is_usage: bool,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self { message: format!("{error:#}"), is_usage: Usage::caused(&error) }
    }
}

impl From<Failure> for anyhow::Error {
    fn from(Failure { message, is_usage }: Failure) -> Self {
        if is_usage { Usage(message).into() } else { Self::msg(message) }
    }
}

pub fn run() -> anyhow::Result<ExitCode> {
    let link = process::begin(c"iofair-files", privileges::FILE_REQUESTS, true)?;
    match link.receive()? {
        FileRequest::ReadPolicy(AnyPath(file)) => policy::read(&link, &file)?,
        FileRequest::EditPolicy(AnyPath(file)) => policy::edit(&link, &file)?,
        FileRequest::Draft(AnyPath(path), group) => sockets::draft(&link, &path, group.as_ref())?,
        FileRequest::BindForVms(wanted, group) => sockets::bind_for_vms(&link, wanted, group)?,
        FileRequest::Share(names, group) => {
            link.send(&sockets::for_each(names, "change who may use", move |it| it.share(group.as_ref()))?)?
        }
        FileRequest::Remove(names) => link.send(&sockets::for_each(names, "remove", SocketName::remove)?)?,
        FileRequest::LoadHolders(AnyPath(file)) => link.send(&holders::load(&file))?,
        FileRequest::SaveHolders(AnyPath(file), text) => {
            link.send(&holders::save(&file, text.as_deref()).map_err(Failure::from))?
        }
        FileRequest::LoadLearned(disks) => link.send(&learned::load_all(&disks))?,
        FileRequest::SaveLearned(disks) => {
            learned::save_all(&disks);
            link.send(&())?
        }
    }
    Ok(ExitCode::SUCCESS)
}
