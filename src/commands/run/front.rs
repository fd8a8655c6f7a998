//! The process that the user started: to a shell, it and the command are one job.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use iofair::os::runtime;
use iofair::os::signals::{self, Signals};
use iofair::text::printable;
use iofair_cgroup::run::scope_command;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, WaitOptions};

use super::inheritance::Inheritance;
use super::link::{Link, News, Request, Setup, close_inherited};
use super::relay::SignalRelay;
use super::{Args, describe};

/// systemd gives up on a call after 25 s.
const START_PATIENCE: Duration = Duration::from_secs(30);
const CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
/// Once the job has been told to end, a pacer with no command left has this long to send its summary.
const END_PATIENCE: Duration = Duration::from_secs(5);

struct Front {
    signals: Signals,
    /// `None` once the pacer has gone.
    link: Option<Link>,
    pacer: Child,
    has_command: bool,
    /// While the command runs.
    relay: Option<SignalRelay>,
    /// Signals that came before the command could get them.
    early: Vec<i32>,
    status: Option<ExitStatus>,
    told_to_end_at: Option<Instant>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let signals = Signals::take().context("cannot catch signals")?;
    // The command becomes our child if the pacer is killed.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let program = std::env::current_exe().context("cannot find this program; mount /proc")?;
    let in_scope = args.pid.is_none().then(scope_command).flatten().and_then(|mut systemd| {
        systemd.arg(&program);
        start_pacer(systemd)
            .inspect_err(|error| log::warn!("systemd gave no scope, so tasks are held: {error:#}"))
            .ok()
    });
    let (pacer, link) = in_scope.map_or_else(|| start_pacer(Command::new(&program)), Ok)?;
    let (has_command, invocation_id) = (args.pid.is_none(), std::env::var_os("INVOCATION_ID"));
    let setup = Setup {
        args,
        front: std::process::id() as i32,
        inheritance: Inheritance::of_this_process(),
        invocation_id,
    };
    link.send(&Request::Start(Box::new(setup)));
    close_inherited(libc::STDOUT_FILENO);
    let link = Some(link);
    Front {
        signals,
        link,
        pacer,
        has_command,
        relay: None,
        early: Vec::new(),
        status: None,
        told_to_end_at: None,
    }
    .run()
}

fn start_pacer(mut command: Command) -> anyhow::Result<(Child, Link)> {
    let (ours, theirs) = UnixStream::pair()?;
    rustix::io::fcntl_setfd(&theirs, rustix::io::FdFlags::empty())?;
    let started = command.arg("keep").arg(theirs.as_raw_fd().to_string()).spawn();
    let mut pacer = started.with_context(|| format!("cannot start {:?}", command.get_program()))?;
    drop(theirs);
    let (mut link, began) = (Link::new(ours)?, Instant::now());
    while !link.is_closed && began.elapsed() < START_PATIENCE {
        let _ = rustix::event::poll(&mut [PollFd::new(&link, PollFlags::IN)], Some(&CHECK));
        if let Some(News::Hello) = link.receive() {
            return Ok((pacer, link));
        }
    }
    let status = pacer.kill().and_then(|()| pacer.wait())?;
    bail!("{:?} did not answer ({status})", command.get_program())
}

impl Front {
    fn run(mut self) -> anyhow::Result<ExitCode> {
        loop {
            let sources = [self.signals.as_fd()].into_iter().chain(self.link.as_ref().map(Link::as_fd));
            let mut waits: Vec<_> =
                sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
            let _ = rustix::event::poll(&mut waits, Some(&CHECK));
            // First, since a signal from before the command's start has not reached it.
            self.take_signals();
            while let Some(news) = self.link.as_mut().and_then(Link::receive) {
                if let Some(code) = self.hear(news) {
                    return Ok(code);
                }
            }
            self.relay.iter_mut().for_each(SignalRelay::check_detector);
            if self.link.take_if(|link| link.is_closed).is_some() {
                self.lose_pacer()?;
            }
            if self.link.is_none() {
                self.reap_command();
            }
            self.relay.iter_mut().for_each(SignalRelay::follow_stop);
            let is_overdue = self.told_to_end_at.is_some_and(|time| time.elapsed() > END_PATIENCE);
            if self.relay.is_none() && (self.link.is_none() || is_overdue) {
                return Ok(self.exit());
            }
        }
    }

    fn take_signals(&mut self) {
        while let Some(signal) = self.signals.next() {
            match (&mut self.relay, signal.number) {
                (_, libc::SIGCHLD) => {}
                (Some(relay), _) => relay.pass_on(&signal),
                (None, libc::SIGTSTP) if !self.has_command || self.status.is_some() => {
                    signals::mirror(libc::SIGTSTP)
                }
                (None, number) if !self.early.contains(&number) => self.early.push(number),
                (None, _) => {}
            }
            // Afterwards, or the command could use up its exit allowance before it has the signal.
            if let Some(link) = self.link.as_ref().filter(|_| signal.is_final()) {
                link.send(&Request::End(signal.number));
                let is_over = !self.has_command || self.status.is_some();
                self.told_to_end_at = self.told_to_end_at.or(is_over.then(Instant::now));
            }
        }
    }

    /// Returns the exit status once there is one.
    fn hear(&mut self, news: News) -> Option<ExitCode> {
        match news {
            News::Hello => {}
            News::Started(command) => {
                self.early.drain(..).for_each(|signal| drop(signals::send(command, signal)));
                self.relay = Some(SignalRelay::new(command));
            }
            News::Failed { message, status } => {
                let _ = writeln!(io::stderr(), "iofair: error: {}", printable(&message));
                return Some(status.into());
            }
            News::Stopped(signal) => self.relay.iter_mut().for_each(|relay| relay.stop = Some(signal)),
            News::Ended(status) => (self.relay, self.status) = (None, Some(ExitStatus::from_raw(status))),
            News::Done(summary) => {
                log::info!("{}", describe(&summary));
                return Some(self.exit());
            }
        }
        None
    }

    fn lose_pacer(&mut self) -> anyhow::Result<()> {
        let status = self.pacer.wait()?;
        let _ = iofair_cgroup::restore(&runtime::records());
        if self.relay.is_none() && self.status.is_none() {
            bail!("the process that paces the job has ended ({status})");
        }
        log::warn!("the process that paces the command has ended ({status}), so it is no longer limited");
        Ok(())
    }

    fn reap_command(&mut self) {
        let Some(relay) = &self.relay else { return };
        match rustix::process::waitpid(
            Pid::from_raw(relay.command),
            WaitOptions::NOHANG | WaitOptions::UNTRACED,
        ) {
            Ok(None) => {}
            Ok(Some((_, status))) => {
                self.hear(status.stopping_signal().map_or(News::Ended(status.as_raw()), News::Stopped));
            }
            // The pacer reaped it, and died before it could tell its status.
            Err(_) => (self.relay, self.status) = (None, Some(ExitStatus::from_raw(1 << 8))),
        }
    }

    /// If a signal ended the command, ends this process by the same one, which a shell can tell from any exit status.
    fn exit(&self) -> ExitCode {
        let status = self.status.unwrap_or_default();
        if let Some(signal) = status.signal() {
            // A core dump of ours would overwrite the command's.
            let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
            signals::mirror(signal);
        }
        (status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8).into()
    }
}
