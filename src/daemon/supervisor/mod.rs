//! The supervisor. It has the policy and the sockets, and leaves disks and cgroups to its children.
//!
//! This thread answers signals, control requests and scrapers. Changes take their turns on another.
//!
//! A change waits in `changes`, and `daemon` works out the new policy. `apply` puts that in force: `inspection` looks
//! at its paths, `rollout` brings it to the `workers`, and `agent` to the cgroups. `view` is what this thread reads
//! meanwhile.

mod agent;
mod apply;
mod attempt;
mod changes;
mod daemon;
mod editor;
mod file_requests;
mod holder_record;
mod inspection;
mod inspector;
mod late;
mod listing;
mod metrics;
mod migration;
mod promise_log;
mod provision;
mod recorded;
mod restart;
mod rollout;
mod route;
mod service_manager;
mod snapshots;
mod sockets;
mod task;
mod traces;
mod unsaved;
mod view;
mod vm_sockets;
mod volumes;
mod worker;
mod workers;

use std::os::fd::{AsFd, RawFd};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use iofair::control::{Reply, Request, Server};
use iofair::os::signals::Signals;
use iofair::policy::{Running, Sources};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use self::changes::Changes;
use self::daemon::Daemon;
use self::metrics::Metrics;
use self::promise_log::PromiseLog;
pub use self::restart::rehearse;
use self::service_manager::ServiceManager;
use self::task::Task;
use self::traces::Traces;

/// Before a restart, the requests that are being read or answered get this long.
const LAST_ANSWERS: Duration = Duration::from_millis(200);

/// Serves the policy at `path` until a signal ends it. `take_over` is what the program before has left, in a restart.
pub fn run(path: &Path, watch: bool, take_over: &[RawFd]) -> anyhow::Result<()> {
    // Before signals are taken, as the policy may come from a terminal.
    let policy = take_over.is_empty().then(|| Running::parse(Sources::read(path)?)).transpose()?;
    let signals = Signals::take_for_daemon().context("cannot catch signals")?;
    let mut changes = match policy {
        Some(policy) => Changes::new(Daemon::start(policy.only_watching(watch))?, restart::own_path())?,
        None => Changes::after_restart(restart::take_over(take_over, path)?)?,
    };
    let mut manager = ServiceManager::from_environment();
    manager.ready(&changes.view.summary());
    let served = serve(&mut changes, &signals, &mut manager);
    manager.stopping();
    let stopped = changes.stop();
    served.and(stopped)
}

fn serve(changes: &mut Changes, signals: &Signals, manager: &mut ServiceManager) -> anyhow::Result<()> {
    let (mut server, mut metrics, mut promise_log) =
        (Server::default(), Metrics::default(), PromiseLog::default());
    let (mut traces, mut leave_by) = (Traces::default(), None::<Instant>);
    loop {
        if let Some((stream, reply)) = changes.advance(manager) {
            server.reply(stream, &reply);
        }
        if changes.is_leaving() {
            let deadline = *leave_by.get_or_insert(Instant::now() + LAST_ANSWERS);
            if server.is_idle() && metrics.is_idle() || Instant::now() >= deadline {
                traces.serve(&changes.view);
                changes.leave();
                leave_by = None;
                continue;
            }
        }
        let (view, is_open) = (changes.view.clone(), leave_by.is_none());
        let listeners = view.sockets.metrics().iter().map(|listener| listener.0.as_fd());
        let listeners = listeners.chain([view.sockets.control.listener().as_fd()]).filter(|_| is_open);
        let sources = [signals.as_fd(), view.workers.busy.as_fd()]
            .into_iter()
            .chain(changes.sources())
            .chain(listeners);
        let mut waits: Vec<_> =
            sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        waits.extend(server.interests().chain(metrics.interests()).chain(traces.interests()));
        let timeouts = [
            promise_log.time_to_next_look(&view.policy),
            changes.time_to_next_task(),
            manager.time_to_next_sign_of_life(),
            traces.time_to_next_drain(),
            leave_by.map(|deadline| deadline.saturating_duration_since(Instant::now())),
        ];
        let timeout = timeouts.into_iter().flatten().min().map(Timespec::try_from).transpose()?;
        match rustix::event::poll(&mut waits, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("cannot wait for control requests"),
        }
        while let Some(signal) = signals.next() {
            if signal.number != libc::SIGHUP {
                traces.serve(&view);
                return Ok(());
            }
            // It logs its own outcome, and a signal has nobody to answer.
            let _ = changes.add(Task::Reload, None);
        }
        if is_open {
            server.accept(view.sockets.control.listener());
        }
        server.serve(|request, stream| {
            let task = match request {
                Request::Stat => return Some(Reply::Status(view.status())),
                Request::Trace(filter) => {
                    return traces.add(&view, stream, filter, false).err().map(Reply::from);
                }
                Request::TraceWithDecisions(filter) => {
                    return traces.add(&view, stream, filter, true).err().map(Reply::from);
                }
                Request::Set { group, assignments, save } => Task::Set { group, assignments, save },
                Request::ListVolumes => {
                    return Some(Reply::Volumes { listing: view.listing(None), warnings: Vec::new() });
                }
                Request::Volume { name, action } => Task::Volume { name, action },
                Request::Reload => Task::Reload,
                Request::Restart => Task::Restart,
            };
            changes.add(task, Some(stream)).err().map(Reply::from)
        });
        traces.serve(&view);
        metrics.serve(if is_open { view.sockets.metrics() } else { &[] }, || view.status());
        promise_log.look(&view);
        manager.show_life();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
