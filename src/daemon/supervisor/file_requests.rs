//! Has another process do what could hang in a user's filesystem, and kills it if that takes too long.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use iofair::os::accounts::UnixGroup;
use iofair::os::socket::{Draft, SocketFile, SocketName, TEARDOWN};
use iofair::policy::{Source, Sources};
use iofair_disk::Location;
use iofair_engine::Learned;
use iofair_link::path::AnyPath;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::late::{LateAnswers, Subject};
use crate::daemon::files::{BoundForVm, Failure, FileRequest, MOUNT_PATIENCE};
use crate::daemon::process::{self, OWN_PROGRAM, Process};

/// For a read or a flush on a busy disk, and for requests that give up on a mount by themselves.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub fn read_policy(file: &Path) -> anyhow::Result<Sources> {
    let read = ask(&start()?, &FileRequest::ReadPolicy(AnyPath(file.into())), PATIENCE);
    let texts: Result<_, Failure> = read.with_context(|| format!("cannot read the policy {file:?}"))?;
    let (main, included) = texts?;
    Ok(Sources::new(Source::new(file, main)?, included))
}

/// Also says whether a dead daemon's socket was in its way.
pub fn draft(path: &Path, group: Option<&UnixGroup>) -> anyhow::Result<(Draft, bool)> {
    let answer =
        ask(&start()?, &FileRequest::Draft(AnyPath(path.into()), group.cloned()), TEARDOWN + MOUNT_PATIENCE);
    let answer: Result<(Draft, bool), Failure> =
        answer.with_context(|| format!("cannot make the socket {path:?}"))?;
    let (draft, follows_a_crash) = answer?;
    draft.socket.take_over()?;
    Ok((draft, follows_a_crash))
}

/// The new sockets stay until they are [removed](remove).
pub fn bind_for_vms(
    wanted: Vec<(AnyPath, Option<SocketName>)>,
    group: Option<&UnixGroup>,
    late: &mut LateAnswers,
) -> anyhow::Result<Vec<BoundForVm>> {
    late.forget(Subject::Sockets);
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let (process, request) = (start()?, FileRequest::BindForVms(wanted, group.cloned()));
    let answers: Vec<_> =
        ask(&process, &request, 6 * PATIENCE).context("cannot make the vhost-user sockets")?;
    if answers.iter().any(|it| matches!(it, BoundForVm::Silent)) {
        late.expect(Subject::Sockets, process)?;
    }
    Ok(answers)
}

/// Returns what went wrong.
pub fn share<'a>(files: impl Iterator<Item = &'a SocketFile>, group: Option<&UnixGroup>) -> Vec<String> {
    for_sockets(files, "change who may use", |names| FileRequest::Share(names, group.cloned()))
}

pub fn remove<'a>(files: impl Iterator<Item = &'a SocketFile>) {
    let complaints = for_sockets(files.inspect(|file| file.disown()), "remove", FileRequest::Remove);
    complaints.iter().for_each(|complaint| log::warn!("{complaint}"));
}

/// A start does not wait long for it, as the disks can be learned anew.
pub fn load_learned(disks: Vec<Location>) -> Learned {
    if disks.is_empty() {
        return Learned::new();
    }
    let loaded = start().and_then(|process| ask(&process, &FileRequest::LoadLearned(disks), MOUNT_PATIENCE));
    loaded
        .inspect_err(|error| log::warn!("what was learned of the disks is not loaded: {error:#}"))
        .unwrap_or_default()
}

pub fn save_learned(disks: Vec<(Location, Vec<u8>)>) {
    if !disks.is_empty()
        && let Err(error) =
            start().and_then(|process| ask::<()>(&process, &FileRequest::SaveLearned(disks), MOUNT_PATIENCE))
    {
        log::warn!("what was learned of the disks is not saved: {error:#}");
    }
}

/// A start does not wait long for it.
pub fn load_holders(file: &Path) -> Option<String> {
    let loaded = start()
        .and_then(|process| ask(&process, &FileRequest::LoadHolders(AnyPath(file.into())), MOUNT_PATIENCE));
    loaded
        .inspect_err(|error| {
            log::warn!("cannot read {file:?}, so no volume is kept for its last client: {error:#}")
        })
        .ok()?
}

/// Without a text, the file is removed.
pub fn save_holders(file: &Path, text: Option<String>) {
    let request = FileRequest::SaveHolders(AnyPath(file.into()), text);
    let saved =
        start().and_then(|process| Ok(ask::<Result<(), Failure>>(&process, &request, MOUNT_PATIENCE)??));
    if let Err(error) = saved {
        log::warn!("cannot write {file:?}, so after a kill a volume may go to whoever asks first: {error:#}");
    }
}

fn for_sockets<'a>(
    files: impl Iterator<Item = &'a SocketFile>,
    verb: &str,
    request: impl FnOnce(Vec<SocketName>) -> FileRequest,
) -> Vec<String> {
    let names: Vec<_> = files.map(|file| file.name().clone()).collect();
    let Some(first) = names.first().map(|name| name.path.clone()) else { return Vec::new() };
    let done = start().and_then(|process| ask(&process, &request(names), PATIENCE));
    done.unwrap_or_else(|error| vec![format!("cannot {verb} sockets such as {first:?}: {error:#}")])
}

pub fn start() -> anyhow::Result<Process> {
    let process =
        Process::start(OWN_PROGRAM, &["files"]).context("cannot start a process to reach its files")?;
    process::reap_later(process.pid);
    Ok(process)
}

pub fn ask<A: DeserializeOwned>(
    process: &Process,
    message: &impl Serialize,
    patience: Duration,
) -> anyhow::Result<A> {
    process.ask(message, patience).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => {
            anyhow!("its disk or mount has not answered in {patience:?}; try again when it does")
        }
        _ => error.into(),
    })
}
