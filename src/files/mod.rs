//! `iofair files`: does one errand in a user's filesystem for the supervisor, which must never hang there. It is
//! not for users.

mod learned;
mod save;
mod sockets;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::ensure;
use iofair::Usage;
use iofair::accounts::UnixGroup;
use iofair::policy::Source;
use iofair::socket::SocketName;
use iofair_disk::Location;
use iofair_link::path::AnyPath;
use serde::{Deserialize, Serialize};

use self::save::Replacement;
pub use self::sockets::{BoundForVm, MOUNT_PATIENCE, clear_the_way};
use crate::{privileges, process};

#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// Answered with the text.
    ReadPolicy(AnyPath),
    /// The same, once the file takes writes. It is then sent the new text, and answers again.
    RewritePolicy(AnyPath),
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
    let link = process::begin(c"iofair-files", privileges::ERRANDS, true)?;
    match link.receive()? {
        Errand::ReadPolicy(AnyPath(file)) => link.send(&read_policy(&file).map_err(Failure::from))?,
        Errand::RewritePolicy(AnyPath(file)) => {
            // Even an empty write waits for a frozen filesystem, and a kill during this one leaves no trace.
            let probe =
                |_: &String| drop(File::options().write(true).open(&file).and_then(|it| it.write_at(&[], 0)));
            link.send(&read_policy(&file).inspect(probe).map_err(Failure::from))?;
            if let Ok(text) = link.receive() {
                let saved = Replacement::prepare(&file, text).and_then(|it| Ok(it.commit()?));
                link.send(&saved.map_err(Failure::from))?;
            }
        }
        Errand::Draft(AnyPath(path), group) => sockets::draft(&link, &path, group.as_ref())?,
        Errand::BindForVms(wanted, group) => sockets::bind_for_vms(&link, wanted, group)?,
        Errand::Share(names, group) => {
            link.send(&sockets::for_each(names, "change who may use", move |it| it.share(group.as_ref()))?)?
        }
        Errand::Remove(names) => link.send(&sockets::for_each(names, "remove", SocketName::remove)?)?,
        Errand::LoadLearned(disks) => link.send(&learned::load_all(&disks))?,
        Errand::SaveLearned(disks) => {
            learned::save_all(&disks);
            link.send(&())?
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A pipe that was read once would block, or read as an empty policy.
fn read_policy(file: &Path) -> anyhow::Result<String> {
    let is_special = file.metadata().is_ok_and(|meta| !meta.is_file());
    ensure!(!is_special, "{file:?} cannot be read again; start the daemon with a regular policy file");
    Ok(Source::read(file)?.text().to_owned())
}
