//! `iofair serve`: the daemon. This thread waits for signals and control requests; the engine's do the I/O.

mod daemon;
mod save;
mod sockets;
mod watch;

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use iofair::control::Server;
use iofair::policy::Policy;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use daemon::Daemon;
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
    let served = serve(&mut daemon, &signals);
    let stopped = daemon.stop();
    served.and(stopped).map(|()| ExitCode::SUCCESS)
}

fn serve(daemon: &mut Daemon, signals: &Signals) -> anyhow::Result<()> {
    let (mut server, mut watch) = (Server::default(), Watch::default());
    loop {
        let mut waits: Vec<_> = server.interests().collect();
        waits.extend([&signals.stop, &signals.reload].map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        waits.push(PollFd::new(daemon.control(), PollFlags::IN));
        let timeout = watch.time_to_next_look(daemon).map(Timespec::try_from).transpose()?;
        match rustix::event::poll(&mut waits, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("cannot wait for control requests"),
        }
        if arrived(&signals.stop) {
            return Ok(());
        }
        if arrived(&signals.reload) {
            // It logs its own outcome, and a signal has nobody to answer.
            let _ = daemon.reload();
        }
        server.accept(daemon.control());
        server.serve(|request| daemon.answer(request));
        watch.look(daemon);
    }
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
fn raise_descriptor_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    if let Err(error) = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        log::warn!("cannot raise the limit on open files: {error}");
    }
}
