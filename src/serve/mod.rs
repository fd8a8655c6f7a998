//! `iofair serve`: the daemon. This thread waits for signals and control requests; the engine's do the I/O.

mod cgroups;
mod daemon;
mod exports;
mod manager;
mod metrics;
mod save;
mod sockets;
mod tracer;
mod unsaved;
mod watch;

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use iofair::control::{Reply, Request, Server};
use iofair::policy::Policy;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use daemon::Daemon;
use manager::Manager;
use metrics::Metrics;
use tracer::Tracer;
use watch::Watch;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "POLICY.toml", help = "The policy file")]
    policy: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let policy = Policy::read(&args.policy)?;
    let signals = Signals::catch().context("cannot catch signals")?;
    raise_descriptor_limit();
    let mut daemon = Daemon::start(policy)?;
    let mut manager = Manager::from_environment();
    manager.ready(&daemon.summary());
    let served = serve(&mut daemon, &signals, &mut manager);
    manager.stopping();
    let stopped = daemon.stop();
    served.and(stopped).map(|()| ExitCode::SUCCESS)
}

fn serve(daemon: &mut Daemon, signals: &Signals, manager: &mut Manager) -> anyhow::Result<()> {
    let (mut server, mut metrics, mut watch) = (Server::default(), Metrics::default(), Watch::new()?);
    let mut tracer = Tracer::default();
    loop {
        let mut waits: Vec<_> =
            server.interests().chain(metrics.interests()).chain(tracer.interests()).collect();
        let pipes = [signals.stop.as_fd(), signals.reload.as_fd(), watch.waker(), daemon.control().as_fd()];
        let readable = pipes.into_iter().chain(daemon.metrics().iter().map(AsFd::as_fd));
        waits.extend(readable.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)));
        let timeouts = [
            watch.time_to_next_look(daemon),
            manager.time_to_next_sign_of_life(),
            tracer.time_to_next_drain(),
        ];
        let timeout = timeouts.into_iter().flatten().min().map(Timespec::try_from).transpose()?;
        match rustix::event::poll(&mut waits, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("cannot wait for control requests"),
        }
        if arrived(&signals.stop) {
            tracer.serve();
            return Ok(());
        }
        if arrived(&signals.reload) {
            // It logs its own outcome, and a signal has nobody to answer.
            let _ = reload(daemon, manager);
        }
        server.accept(daemon.control());
        server.serve(|request, stream| {
            let changed = match request {
                Request::Stat => return Some(Reply::Snapshot(daemon.snapshot())),
                Request::Set { group, assignments, save } => daemon.set(&group, &assignments, save),
                Request::Reload => reload(daemon, manager),
                Request::Trace(filter) => return tracer.add(daemon, stream, filter).err().map(Reply::from),
            };
            Some(changed.map_or_else(Reply::from, |warnings| Reply::Done { warnings }))
        });
        tracer.serve();
        metrics.serve(daemon.metrics(), || daemon.snapshot());
        watch.look(daemon);
        // A snapshot takes an answer from every disk's thread.
        manager.show_life(|| drop(daemon.snapshot()));
    }
}

fn reload(daemon: &mut Daemon, manager: &Manager) -> anyhow::Result<Vec<String>> {
    manager.reloading();
    let outcome = daemon.reload();
    manager.ready(&daemon.summary());
    outcome
}

/// Pipes that become readable on a signal.
struct Signals {
    stop: UnixStream,
    reload: UnixStream,
}

impl Signals {
    fn catch() -> io::Result<Self> {
        let pipe = |signals: &[i32]| {
            let (reader, writer) = UnixStream::pair()?;
            reader.set_nonblocking(true)?;
            for signal in signals {
                signal_hook::low_level::pipe::register(*signal, writer.try_clone()?)?;
            }
            io::Result::Ok(reader)
        };
        // A write past `ulimit -f` must fail for its client, not kill the daemon.
        signal_hook::flag::register(SIGXFSZ, Default::default())?;
        Ok(Self { stop: pipe(&[SIGTERM, SIGINT])?, reload: pipe(&[SIGHUP])? })
    }
}

fn arrived(mut pipe: &UnixStream) -> bool {
    pipe.read(&mut [0; 64]).is_ok()
}

/// Each volume and connection takes a descriptor, and the usual soft limit is 1024.
pub fn raise_descriptor_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    if let Err(error) = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        log::warn!("cannot raise the limit on open files: {error}");
    }
}
