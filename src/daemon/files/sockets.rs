//! The requests for sockets. Where there are many, a mount that hangs holds up only its own.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use iofair::os::accounts::UnixGroup;
use iofair::os::runtime;
use iofair::os::socket::{self, Draft, SocketFile, SocketName, TEARDOWN};
use iofair_disk::{Topology, look_at};
use iofair_engine::VmSocket;
use iofair_link::Link;
use iofair_link::path::AnyPath;
use serde::{Deserialize, Serialize};

use super::Failure;

pub const MOUNT_PATIENCE: Duration = Duration::from_secs(1);
/// Well within that. A killed daemon's control socket has been waited for already.
const VM_TEARDOWN: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub enum BoundForVm {
    Kept,
    New(SocketFile, VmSocket),
    Failed(String),
    Silent,
}

pub fn draft(link: &Link, path: &Path, group: Option<&UnixGroup>) -> io::Result<()> {
    let bind = || {
        runtime::prepare_for(path)?;
        let follows_a_crash = socket::vacate(path, TEARDOWN)?;
        anyhow::Ok((Draft::bind(path, group)?, follows_a_crash))
    };
    let answer = bind().map_err(Failure::from);
    link.send(&answer).map(|()| answer.iter().for_each(|(draft, _)| draft.socket.disown()))
}

pub fn bind_for_vms(
    link: &Link,
    wanted: Vec<(AnyPath, Option<SocketName>)>,
    group: Option<UnixGroup>,
) -> io::Result<()> {
    let paths = wanted.iter().map(|(AnyPath(path), _)| path.clone()).collect();
    let look = move |index: usize| {
        let (AnyPath(path), old) = &wanted[index];
        bind_for_vm(path, old.as_ref(), group.as_ref())
            .unwrap_or_else(|error| BoundForVm::Failed(format!("{error:#}")))
    };
    let (answers, threads) = look_at(paths, &Topology::system().mounts(), MOUNT_PATIENCE, look)?;
    let answers: Vec<_> = answers.into_iter().map(|it| it.unwrap_or(BoundForVm::Silent)).collect();
    link.send(&answers)?;
    for answer in answers {
        if let BoundForVm::New(file, _) = answer {
            file.disown();
        }
    }
    // A socket that comes late is dropped, and so removed.
    threads.into_iter().for_each(|thread| drop(thread.join()));
    // The supervisor may have stopped listening.
    let _ = link.send(&());
    Ok(())
}

fn bind_for_vm(
    path: &Path,
    old: Option<&SocketName>,
    group: Option<&UnixGroup>,
) -> anyhow::Result<BoundForVm> {
    runtime::prepare_for(path)?;
    group.map(|group| open_to_group(path, group)).transpose()?;
    if old.is_some_and(SocketName::is_in_place) {
        return Ok(BoundForVm::Kept);
    }
    socket::vacate(path, VM_TEARDOWN)?;
    let draft = Draft::bind(path, group)?;
    let listener = VmSocket::new(draft.socket.listener().try_clone()?, draft.socket.name().handle()?)?;
    Ok(BoundForVm::New(draft.publish()?, listener))
}

/// Opens the runtime folder to `group`, and names any other folder that is closed to it.
pub fn open_to_group(path: &Path, group: &UnixGroup) -> anyhow::Result<()> {
    runtime::open_for(path).with_context(|| format!("cannot let group {:?} reach {path:?}", group.name))?;
    if let Some(folder) = socket::barrier(path, group) {
        log::warn!(
            "group {:?} may not enter {folder:?}, so it cannot reach {path:?}; move the socket, or open that folder",
            group.name
        );
    }
    Ok(())
}

/// Returns what went wrong.
pub fn for_each(
    names: Vec<SocketName>,
    verb: &str,
    act: impl Fn(&SocketName) -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<Vec<String>> {
    let paths: Vec<_> = names.iter().map(|name| name.path.clone()).collect();
    let mounts = Topology::system().mounts();
    let (outcomes, _) = look_at(paths.clone(), &mounts, MOUNT_PATIENCE, move |index| act(&names[index]))?;
    let complaint = |(path, outcome): (_, Option<io::Result<()>>)| {
        let error =
            outcome.unwrap_or_else(|| Err(io::Error::other("its disk or mount does not answer"))).err()?;
        Some(format!("cannot {verb} the socket {path:?}: {error}"))
    };
    Ok(paths.iter().zip(outcomes).filter_map(complaint).collect())
}
