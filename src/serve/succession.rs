//! `iofair restart`: the supervisor becomes the program now on disk, and keeps its number, sockets and children.
//!
//! That program first rehearses, in a process of its own. If it fails all the same, it becomes the old one again.
//! Then each worker hands over to a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use iofair::policy::Running;
use iofair::snapshot::Past;
use iofair_engine::ParkedHandshake;
use iofair_link::Link;
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};

use super::agent::Agent;
use super::changes::Job;
use super::daemon::{Daemon, Shortfalls};
use super::inspector::Inspector;
use super::rollout::Rollout;
use super::sockets::Sockets;
use super::unsaved::Unsaved;
use super::view::View;
use super::vm_sockets::VmSockets;
use super::volumes::{Place, Volume};
use super::worker::Worker;
use super::workers::Workers;
use crate::privileges;
use crate::process::{self, OWN_PROGRAM, Process};

const PATIENCE: Duration = Duration::from_secs(20);
/// For the clients that are on their way to a worker.
const FLUSH_PATIENCE: Duration = Duration::from_millis(50);

/// All that the supervisor has.
#[derive(Serialize, Deserialize)]
struct Estate {
    policy: Running,
    unsaved: Unsaved,
    sockets: Sockets,
    vm_sockets: VmSockets,
    started_at: Duration,
    workers: BTreeMap<String, Worker>,
    /// With the number of the first setup that had each so.
    places: BTreeMap<String, (Result<Place, String>, u64)>,
    past: Past,
    agent: Option<Process>,
    /// Children that are ending, and have yet to be reaped.
    strays: Vec<i32>,
    handshakes: Vec<ParkedHandshake>,
    pending: Pending,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Pending {
    #[serde(with = "iofair_link::path")]
    pub program: PathBuf,
    /// The first is the restart itself.
    pub jobs: Vec<Job>,
    pub tls_connections: usize,
}

impl Estate {
    fn of(daemon: &Daemon, handshakes: Vec<ParkedHandshake>, pending: Pending) -> Self {
        let View { policy, sockets, workers, agent, started_at } = daemon.view.clone();
        let state = workers.lock();
        Self {
            policy,
            unsaved: daemon.unsaved.clone(),
            sockets,
            vm_sockets: daemon.vm_sockets.clone(),
            started_at,
            workers: state.all.clone(),
            places: state
                .volumes
                .iter()
                .map(|(name, it)| (name.clone(), (it.place.clone(), it.since)))
                .collect(),
            past: state.past.clone(),
            agent: agent.process(),
            strays: daemon.inspector.waiting_pid().into_iter().collect(),
            handshakes,
            pending,
        }
    }
}

/// The path by which this program was started, so that a link that leads to a new release is followed.
pub fn own_path() -> PathBuf {
    let given = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
    let path = if given.starts_with("/proc") { std::env::current_exe() } else { std::path::absolute(given) };
    path.unwrap_or_else(|_| given.into())
}

/// Fails if `program` could not take over.
pub fn try_out(daemon: &Daemon, program: &Path) -> anyhow::Result<()> {
    let process = Process::start(program, &["rehearse"])?;
    process::reap_later(process.pid);
    process.link.set_patience(Some(PATIENCE))?;
    process.link.send(&Estate::of(daemon, Vec::new(), Pending::default()))?;
    process.link.receive::<Result<(), String>>()?.map_err(anyhow::Error::msg)
}

/// `iofair rehearse`, the other side of that. It changes nothing.
pub fn rehearse() -> anyhow::Result<ExitCode> {
    let link = process::begin(c"iofair-rehearse", privileges::INSPECTOR, true)?;
    let checked = link.receive().map_err(|error| error.to_string());
    link.send(&checked.and_then(|it: Estate| it.policy.load_tls().map(drop).map_err(|error| error.0)))?;
    Ok(ExitCode::SUCCESS)
}

/// Returns only if that fails, and then all is as it was.
pub fn become_program(daemon: &Daemon, mut pending: Pending) -> (anyhow::Error, Pending) {
    let workers = &daemon.view.workers;
    pending.tls_connections = workers.catalog.tls_connections();
    let estate = Estate::of(daemon, workers.acceptor.suspend(), pending);
    let outboxes = estate.workers.values().filter_map(|worker| worker.current.as_ref()?.outbox.as_ref());
    outboxes.for_each(|outbox| outbox.flush(FLUSH_PATIENCE));
    let leave = || {
        // A second copy is for the old program, in case the new one fails.
        let ([first, second], old) =
            ([parcel(&estate)?, parcel(&estate)?], OwnedFd::from(File::open(OWN_PROGRAM)?));
        io::Result::Ok(exec(&estate.pending.program, &estate.policy.file, &[&first, &second, &old]))
    };
    let error = leave().unwrap_or_else(|error| error);
    workers.acceptor.resume(estate.handshakes);
    (error.into(), estate.pending)
}

/// A link from which the estate can be received.
fn parcel(estate: &Estate) -> io::Result<OwnedFd> {
    let (ours, theirs) = Link::pair()?;
    ours.set_patience(Some(FLUSH_PATIENCE))?;
    ours.send(estate).map(|()| theirs.into())
}

/// Unlike the standard library's, this leaves signals blocked.
fn exec(program: &Path, policy: &Path, files: &[&OwnedFd]) -> io::Error {
    let numbers: Vec<_> = files.iter().map(|file| file.as_raw_fd().to_string()).collect();
    let option = format!("--take-over={}", numbers.join(","));
    let words = [program.as_os_str(), "serve".as_ref(), policy.as_os_str(), option.as_ref()];
    let words: Vec<_> = words.iter().filter_map(|word| CString::new(word.as_bytes()).ok()).collect();
    let list: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    files.iter().for_each(|file| _ = fcntl_setfd(file, FdFlags::empty()));
    // SAFETY: the words and their list are locals that outlive the call, and the list ends with null.
    unsafe { libc::execv(list[0], list.as_ptr()) };
    io::Error::last_os_error()
}

/// The other side of [`become_program`]. Also says whether this is the old program again.
pub fn take_over(numbers: &[RawFd], policy: &Path) -> anyhow::Result<(Daemon, Pending, bool)> {
    let is_inherited = |(index, &raw): (usize, &RawFd)| {
        raw > 2 && !numbers[..index].contains(&raw) && Path::new(&format!("/proc/self/fd/{raw}")).exists()
    };
    ensure!(numbers.iter().enumerate().all(is_inherited), "--take-over is for `iofair restart`");
    // SAFETY: the descriptors were inherited and are open, and nothing else in this process owns them.
    let mut files =
        numbers.iter().map(|&raw| unsafe { OwnedFd::from_raw_fd(raw) }).collect::<Vec<_>>().into_iter();
    files.as_slice().iter().for_each(|file| _ = fcntl_setfd(file, FdFlags::CLOEXEC));
    let (link, fallback) = (Link::from(files.next().context("no estate")?), files.next().zip(files.next()));
    match (link.receive().map_err(anyhow::Error::from).and_then(settle), fallback) {
        (Ok((daemon, pending)), fallback) => Ok((daemon, pending, fallback.is_none())),
        (Err(error), None) => Err(error),
        (Err(error), Some((copy, old))) => {
            log::error!("the new program cannot take over: {error:#}");
            let path = format!("/proc/self/fd/{}", old.as_fd().as_raw_fd());
            Err(anyhow!("nor can the old one: {}", exec(path.as_ref(), policy, &[&copy])))
        }
    }
}

fn settle(mut estate: Estate) -> anyhow::Result<(Daemon, Pending)> {
    let (workers, agent, inspector) = (Workers::new()?, Arc::<Agent>::default(), Inspector::new()?);
    let tls = estate.policy.load_tls()?;
    let mut state = workers.lock();
    for (name, mut worker) in estate.workers {
        let connect = |instance| workers.connect(&name, instance);
        let current = worker.current.take().map(connect).transpose()?;
        worker.previous = worker.previous.take().map(connect).transpose()?;
        worker.switch(current);
        worker.talk.inherited = worker.previous.is_some().then(Vec::new);
        state.all.insert(name, worker);
    }
    for declared in &estate.policy.volumes {
        let name = &declared.image.name;
        let Some((place, since)) = estate.places.remove(name) else { continue };
        let (allowed, vm_socket) = (declared.allowed.clone(), estate.vm_sockets.of(declared));
        state.volumes.insert(name.clone(), Volume { allowed, vm_socket, place, since });
    }
    (state.tls, state.past) = (tls, estate.past);
    workers.publish(&state);
    drop(state);
    estate.agent.map(|process| agent.adopt(process)).transpose()?;
    workers.acceptor.resume(estate.handshakes);
    estate.sockets.take_over(&workers.acceptor)?;
    estate.vm_sockets.take_over();
    estate.strays.into_iter().for_each(process::reap_later);
    let Estate { policy, unsaved, sockets, vm_sockets, started_at, pending, .. } = estate;
    Ok((
        Daemon { view: View { policy, sockets, workers, agent, started_at }, vm_sockets, unsaved, inspector },
        pending,
    ))
}

/// Replaces the other processes with ones of this program. Returns the restart's warnings.
pub fn replace_children(daemon: &mut Daemon, tls_connections: usize) -> anyhow::Result<Vec<String>> {
    let View { workers, policy, .. } = &daemon.view.clone();
    let rollout = Rollout { workers, policy, patient_until: Instant::now(), silent: BTreeSet::new() };
    let errors = rollout.replace_all();
    let mut warnings = rollout.hung_disks();
    let has_failures = !rollout.failures().is_empty();
    if policy.names_cgroups() {
        warnings.extend(daemon.renew_agent()?);
    }
    if has_failures {
        // What has failed before is no failure of the restart.
        warnings.extend(daemon.retry().map_or_else(|error| vec![format!("{error:#}")], |it| it.errors));
    }
    warnings.extend(
        (tls_connections > 0)
            .then(|| format!("{tls_connections} TLS connections were closed, and must reconnect")),
    );
    warnings.dedup();
    log::info!("restarted: {}", daemon.view.summary());
    Shortfalls { errors, warnings }.into_reply("The new program serves the rest.")
}
