//! `iofair restart`: the supervisor becomes the program now on disk, and keeps its number, sockets and children.
//!
//! That program first rehearses, in a process of its own. If it fails all the same, it becomes the old one again.
//! Then each worker hands over to a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use iofair::policy::Running;
use iofair::status::Past;
use iofair_engine::{ParkedHandshake, Ticket};
use iofair_link::Link;
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};

use super::agent::{Agent, Heartbeat};
use super::apply::Shortfalls;
use super::attempt::LOOK_PATIENCE;
use super::daemon::Daemon;
use super::holder_record::HolderRecord;
use super::late::LateAnswers;
use super::rollout::Rollout;
use super::route::Held;
use super::sockets::Sockets;
use super::task::Job;
use super::unsaved::Unsaved;
use super::view::View;
use super::vm_sockets::VmSockets;
use super::volumes::{Place, Volume, exclusive_volumes};
use super::worker::Worker;
use super::workers::{State, Workers};
use crate::daemon::privileges;
use crate::daemon::process::{self, OWN_PROGRAM, Process};

const PATIENCE: Duration = Duration::from_secs(20);
/// For the orders and clients that are on their way to a worker.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

/// By worker: the tickets of its clients, and those clients that it has yet to be sent.
type Clients = BTreeMap<String, (Vec<Ticket>, Held)>;

/// All that the supervisor has.
#[derive(Serialize, Deserialize)]
struct SupervisorState {
    policy: Running,
    unsaved: Unsaved,
    sockets: Sockets,
    vm_sockets: Arc<VmSockets>,
    started_at: Duration,
    workers: BTreeMap<String, Worker>,
    clients: Clients,
    /// With the number of the first setup that had each so.
    places: BTreeMap<String, (Result<Place, String>, u64)>,
    #[serde(default)]
    writers: Option<String>,
    past: Past,
    agent: Option<Process>,
    #[serde(default)]
    heartbeat: Option<Heartbeat>,
    /// With those that are ending, and have yet to be reaped.
    children: BTreeSet<i32>,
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

impl SupervisorState {
    fn of(daemon: &Daemon, state: &State, pending: Pending) -> Self {
        let View { policy, sockets, vm_sockets, agent, started_at, .. } = daemon.view.clone();
        Self {
            policy,
            unsaved: daemon.unsaved.clone(),
            sockets,
            vm_sockets,
            started_at,
            workers: state.all.clone(),
            clients: Clients::new(),
            places: state
                .volumes
                .iter()
                .map(|(name, it)| (name.clone(), (it.place.clone(), it.since)))
                .collect(),
            writers: daemon.view.workers.catalog.save_writers(),
            past: state.past.clone(),
            agent: agent.process(),
            heartbeat: agent.heartbeat(),
            children: process::children().clone(),
            handshakes: Vec::new(),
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
pub fn request_rehearsal(daemon: &Daemon, program: &Path) -> anyhow::Result<()> {
    let process = Process::start(program, &["serve", "--rehearse", "-"])?;
    process::reap_later(process.pid);
    let saved = SupervisorState::of(daemon, &daemon.view.workers.lock(), Pending::default());
    process.ask::<Result<(), String>>(&saved, PATIENCE)?.map_err(anyhow::Error::msg)
}

/// `iofair serve --rehearse`, the other side of that. It changes nothing.
pub fn rehearse() -> anyhow::Result<ExitCode> {
    let link = process::begin(c"iofair-rehearse", privileges::INSPECTOR, true)?;
    let checked = link.receive().map_err(|error| error.to_string());
    link.send(
        &checked.and_then(|it: SupervisorState| it.policy.load_tls().map(drop).map_err(|error| error.0)),
    )?;
    Ok(ExitCode::SUCCESS)
}

/// Returns only if that fails, and then all is as it was.
pub fn become_program(daemon: &Daemon, mut pending: Pending) -> (anyhow::Error, Pending) {
    let workers = &daemon.view.workers;
    pending.tls_connections = workers.catalog.tls_connections();
    // Nothing changes from here on, so what is saved stays true.
    let (_not_listening, handshakes, state) =
        (process::stop_listening(), workers.acceptor.suspend(), workers.lock());
    let clients = |(name, it): (&String, &Worker)| {
        (name.clone(), (workers.catalog.tickets(it.route.tickets()), it.route.take_held()))
    };
    let clients = state.all.iter().map(clients).collect();
    let saved = SupervisorState { handshakes, clients, ..SupervisorState::of(daemon, &state, pending) };
    let leave = || {
        for (name, worker) in &saved.workers {
            let mut outboxes = worker.current.iter().chain(&worker.previous).flat_map(|it| &it.outbox);
            if !outboxes.all(|outbox| outbox.flush(FLUSH_PATIENCE)) {
                return Err(io::Error::other(format!(
                    "the worker for disk {name} takes no orders; continue or kill it"
                )));
            }
        }
        // A second copy is for the old program, in case the new one fails.
        let ([first, second], old) =
            ([link_holding(&saved)?, link_holding(&saved)?], OwnedFd::from(File::open(OWN_PROGRAM)?));
        io::Result::Ok(exec(&saved.pending.program, &saved.policy.file, &[&first, &second, &old]))
    };
    let error = leave().unwrap_or_else(|error| error);
    resume_clients(workers, &state, saved.clients);
    workers.acceptor.resume(saved.handshakes);
    (error.into(), saved.pending)
}

fn resume_clients(workers: &Workers, state: &State, mut clients: Clients) {
    for (name, worker) in &state.all {
        let (tickets, held) = clients.remove(name).unwrap_or_default();
        worker.route.add(tickets.iter().map(|ticket| ticket.id));
        workers.catalog.restore(tickets, |name| state.volumes.get(name).is_some_and(Volume::takes_writes));
        worker.route.hold(held);
        if !worker.is_taking_over {
            worker.route.open(worker.current.as_ref().and_then(|it| it.outbox.clone()), |_| true);
        }
    }
}

/// A link from which the supervisor's state can be received.
fn link_holding(saved: &SupervisorState) -> io::Result<OwnedFd> {
    let (ours, theirs) = Link::pair()?;
    ours.set_patience(Some(FLUSH_PATIENCE))?;
    ours.send(saved).map(|()| theirs.into())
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
    let (link, fallback) =
        (Link::from(files.next().context("no state was passed")?), files.next().zip(files.next()));
    match (link.receive().map_err(anyhow::Error::from).and_then(resume), fallback) {
        (Ok((daemon, pending)), fallback) => Ok((daemon, pending, fallback.is_none())),
        (Err(error), None) => Err(error),
        (Err(error), Some((copy, old))) => {
            log::error!("the new program cannot take over: {error:#}");
            let path = iofair_disk::descriptor_path(&old);
            Err(anyhow!("nor can the old one: {}", exec(&path, policy, &[&copy])))
        }
    }
}

fn resume(mut saved: SupervisorState) -> anyhow::Result<(Daemon, Pending)> {
    let (workers, agent, late) = (Workers::new()?, Arc::<Agent>::default(), LateAnswers::new()?);
    let tls = saved.policy.load_tls()?;
    let instances = saved.workers.values().flat_map(|it| it.current.iter().chain(&it.previous));
    let heard: BTreeSet<_> = instances.map(|it| &it.process).chain(&saved.agent).map(|it| it.pid).collect();
    let mut state = workers.lock();
    for (name, mut worker) in saved.workers {
        let connect = |instance| workers.connect(&name, instance);
        worker.current = worker.current.take().map(connect).transpose()?;
        worker.previous = worker.previous.take().map(connect).transpose()?;
        state.all.insert(name, worker);
    }
    state.volumes = Volume::all_of(&saved.policy, &saved.vm_sockets, |name| saved.places.remove(name));
    let has_record = saved.writers.is_some() || !saved.policy.transient.shared_images.is_empty();
    workers.catalog.load_writers(&saved.writers.unwrap_or_default());
    (state.tls, state.past) = (tls, saved.past);
    resume_clients(&workers, &state, saved.clients);
    workers.catalog.set_exclusive(exclusive_volumes(&saved.policy));
    state.all.values_mut().for_each(Worker::catch_up);
    let down: Vec<_> =
        state.all.iter().filter(|(_, it)| it.current.is_none()).map(|(name, _)| name.clone()).collect();
    workers.publish(&state);
    drop(state);
    saved.agent.map(|process| agent.adopt(process, saved.heartbeat)).transpose()?;
    workers.acceptor.resume(saved.handshakes);
    saved.sockets.accept(&workers.acceptor)?;
    saved.children.into_iter().filter(|pid| !heard.contains(pid)).for_each(process::reap_later);
    down.iter().for_each(|name| workers.revive_after(name, Duration::ZERO));
    let SupervisorState { policy, unsaved, sockets, vm_sockets, started_at, pending, .. } = saved;
    let holders = HolderRecord::start(&policy, &workers.catalog, has_record)?;
    Ok((
        Daemon {
            view: View { policy, sockets, vm_sockets, workers, agent, holders, started_at },
            unsaved,
            late,
            alone_since: BTreeMap::new(),
        },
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
        warnings.extend(
            daemon.retry(LOOK_PATIENCE).map_or_else(|error| vec![format!("{error:#}")], |it| it.errors),
        );
    }
    warnings.extend(
        (tls_connections > 0)
            .then(|| format!("{tls_connections} TLS connections were closed, and must reconnect")),
    );
    warnings.dedup();
    log::info!("restarted: {}", daemon.view.summary());
    Shortfalls { errors, warnings }.into_reply("The new program serves the rest.")
}
