//! `iofair keep`: the process that starts a job's command and paces it. It is not for users.

use std::io::{self, Write};
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use iofair::Usage;
use iofair::os::runtime;
use iofair::os::signals::Signals;
use iofair_cgroup::ProcessStat;
use iofair_cgroup::run::{Job, Options, Summary};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions};

use super::control::Control;
use super::link::{Link, News, Request, Setup, close_inherited};
use super::{disks, settings};

const SETUP_PATIENCE: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };
/// Descendants that end so soon after the command are counted with it.
const DESCENDANT_PATIENCE: Duration = Duration::from_millis(100);
const NOTABLE_WAIT: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct PacerArgs {
    /// The descriptor of the link to the front
    #[arg(value_parser = clap::value_parser!(i32).range(3..))]
    link: i32,
}

/// The process whose end ends the job.
enum Leader {
    Command(Pid),
    /// By its number and the time of its birth.
    Adopted(i32, f64),
    Gone,
}

struct Pacer {
    job: Job,
    link: Link,
    signals: Signals,
    control: Option<Control>,
    leader: Leader,
    /// Somebody wants this to end, so nothing is waited for once the command has gone.
    is_ending: bool,
    /// The last reaping stopped at a child that is being held, so one that has ended may be waiting behind it.
    may_have_ended_child: bool,
}

/// The command could not be executed.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {0:?}")]
struct NotStarted(std::ffi::OsString, #[source] io::Error);

pub fn pace(args: PacerArgs) -> anyhow::Result<ExitCode> {
    let signals = Signals::take_children()?;
    // SAFETY: the call takes no memory.
    let is_open = unsafe {
        libc::fcntl(args.link, libc::F_GETFD) == 0
            && libc::fcntl(args.link, libc::F_SETFD, libc::FD_CLOEXEC) == 0
    };
    ensure!(is_open, "this command is started by `iofair run`");
    // SAFETY: the descriptor was inherited, so nothing else in this process owns it.
    let mut link = Link::new(unsafe { UnixStream::from_raw_fd(args.link) })?;
    link.send(&News::Hello);
    let setup = loop {
        let is_ready =
            rustix::event::poll(&mut [PollFd::new(&link, PollFlags::IN)], Some(&SETUP_PATIENCE)) != Ok(0);
        match link.receive() {
            Some(Request::Start(setup)) => break setup,
            _ if link.is_closed || !is_ready => return Ok(ExitCode::FAILURE),
            _ => {}
        }
    };
    setup.args.quieten();
    match start(&setup) {
        Ok((job, control, leader)) => {
            Pacer { job, link, signals, control, leader, is_ending: false, may_have_ended_child: false }.run()
        }
        Err(error) => {
            let status = match error.downcast_ref() {
                Some(NotStarted(_, cause)) if cause.kind() == io::ErrorKind::NotFound => 127,
                Some(_) => 126,
                None if Usage::caused(&error) => 2,
                None => 1,
            };
            link.send(&News::Failed { message: format!("{error:#}"), status });
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn start(setup: &Setup) -> anyhow::Result<(Job, Option<Control>, Leader)> {
    let Setup { args, front, .. } = setup;
    let adopted = args.pid.map(adopt).transpose()?;
    let (settings, disks) = (settings(args)?, disks(args)?);
    let control =
        args.control.as_deref().map(|path| Control::bind(path.as_ref(), disks.clone())).transpose()?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let mut job =
        Job::new(&Options { settings, disks, records: runtime::records(), pid: args.pid, front: *front })?;
    let leader = match adopted {
        Some(leader) => {
            iofair_cgroup::wake_promptly(0);
            leader
        }
        None => Leader::Command(spawn(setup, &job)?),
    };
    job.note_child();
    Ok((job, control, leader))
}

fn adopt(pid: i32) -> Result<Leader, Usage> {
    let refuse = |why: &str| Err(Usage(format!("--pid {pid}: {why}")));
    let status = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let process = status.lines().find_map(|line| line.strip_prefix("Tgid:")).map(str::trim);
    match (ProcessStat::of(pid).filter(|it| !it.has_ended()), process) {
        (None, _) | (_, None) => refuse("there is no such process; find its number with ps or pgrep"),
        (Some(it), _) if it.is_kernel_thread || pid == 1 => refuse(&format!(
            "{} runs the whole system, and is never slowed; name the job's own process",
            it.name
        )),
        (_, Some(process)) if process != pid.to_string() => {
            refuse(&format!("that is a thread; name its process, {process}"))
        }
        (Some(it), _) if std::fs::read(format!("/proc/{pid}/io")).is_err() => {
            refuse(&format!("{} runs with other privileges; run iofair as root", it.name))
        }
        (Some(it), _) => Ok(Leader::Adopted(pid, it.born_seconds)),
    }
}

fn spawn(setup: &Setup, job: &Job) -> anyhow::Result<Pid> {
    let (program, arguments) = setup.args.command.split_first().context("name a command to run")?;
    let (procs_file, inheritance, pacer) = (job.procs_file()?, setup.inheritance, std::process::id() as i32);
    let mut command = Command::new(program);
    command.args(arguments);
    // SAFETY: this process has no other thread yet.
    unsafe {
        match &setup.invocation_id {
            Some(id) => std::env::set_var("INVOCATION_ID", id),
            None => std::env::remove_var("INVOCATION_ID"),
        }
    }
    // SAFETY: between fork and exec the closure only makes system calls, on a descriptor that it owns.
    unsafe {
        command.pre_exec(move || {
            // From here it is in force before the command runs, and is not inherited by it.
            iofair_cgroup::wake_promptly(pacer);
            inheritance.restore();
            procs_file.as_ref().map_or(Ok(()), |mut procs_file| procs_file.write_all(b"0"))
        });
    }
    let child = command.spawn().map_err(|error| NotStarted(program.clone(), error))?;
    Ok(Pid::from_child(&child))
}

/// A child that `wait` would report, and whether it has ended. It is not reaped.
fn next_child() -> Option<(Pid, bool)> {
    // SAFETY: `info` is ours, valid when zeroed, and outlives the call that fills it.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(
            libc::P_ALL,
            0,
            &mut info,
            libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WNOTHREAD,
        );
        Some((Pid::from_raw(info.si_pid())?, info.si_code != libc::CLD_TRAPPED))
    }
}

impl Pacer {
    fn run(mut self) {
        let has_command = matches!(self.leader, Leader::Command(_));
        if let Leader::Command(pid) = self.leader {
            self.link.send(&News::Started(pid.as_raw_pid()));
        }
        close_inherited(libc::STDOUT_FILENO);
        // It must keep no mount busy.
        let _ = std::env::set_current_dir("/");
        iofair::os::descriptors::raise_limit();
        while !matches!(self.leader, Leader::Gone) && !self.link.is_closed && (has_command || !self.is_ending)
        {
            self.step();
        }
        self.is_ending |= !has_command || self.link.is_closed;
        let summary = self.drain();
        self.control = None;
        if has_command && !self.link.is_closed && self.job.has_processes() {
            log::info!("the command has left processes behind, which stay limited until they end");
            self.link.send(&News::Done(summary));
            return self.linger();
        }
        self.job.lift();
        self.link.send(&News::Done(summary));
        close_inherited(libc::STDERR_FILENO);
    }

    /// Waits until the caps have caught up with the command, and what can be sent is on the disk.
    fn drain(&mut self) -> Summary {
        let ended_at = Instant::now();
        self.job.work();
        while !self.is_ending && self.job.has_processes() && ended_at.elapsed() < DESCENDANT_PATIENCE {
            self.step();
        }
        if let (wait, dirty_bytes @ 1..) = self.job.end()
            && wait > NOTABLE_WAIT
            && !self.is_ending
        {
            log::info!(
                "the command has ended; waiting for {:.1} MB that is still dirty",
                dirty_bytes as f64 / 1e6
            );
        }
        while !self.is_ending && !self.link.is_closed && !self.job.has_drained() {
            self.step();
        }
        self.job.summary()
    }

    fn linger(mut self) {
        close_inherited(libc::STDERR_FILENO);
        let _ = rustix::process::setsid();
        while self.job.has_processes() {
            self.step();
        }
    }

    fn step(&mut self) {
        let due = Instant::now() + self.job.work();
        let had_leader = !matches!(self.leader, Leader::Gone);
        loop {
            let sources =
                [self.signals.as_fd()].into_iter().chain((!self.link.is_closed).then(|| self.link.as_fd()));
            let mut waits: Vec<_> =
                sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
            waits.extend(self.control.iter().flat_map(Control::interests));
            let timeout =
                Timespec::try_from(due.saturating_duration_since(Instant::now())).unwrap_or_default();
            let has_news = rustix::event::poll(&mut waits, Some(&timeout)) != Ok(0);
            let is_changed = has_news && self.listen();
            if self.may_have_ended_child {
                self.reap();
            }
            self.follow_leader();
            if !has_news
                || is_changed
                || had_leader && matches!(self.leader, Leader::Gone)
                || Instant::now() >= due
            {
                return;
            }
        }
    }

    /// Returns whether the job's limits may have to change.
    fn listen(&mut self) -> bool {
        self.may_have_ended_child |= self.signals.next().is_some();
        let mut is_changed = self.control.as_mut().is_some_and(|control| control.serve(&mut self.job));
        while let Some(Request::End(signal)) = self.link.receive() {
            self.job.note_end_signal(signal);
            self.is_ending |= !matches!(self.leader, Leader::Command(_));
            is_changed = true;
        }
        is_changed
    }

    /// Collects the children that have ended. The stops of those that are being held are their tracers' to take.
    fn reap(&mut self) {
        self.may_have_ended_child = false;
        while let Some((child, has_ended)) = next_child() {
            self.may_have_ended_child = !has_ended;
            let reaped = has_ended.then(|| rustix::process::waitpid(Some(child), WaitOptions::NOHANG));
            let Some(Ok(Some((_, status)))) = reaped else { return };
            self.job.note_child();
            if matches!(self.leader, Leader::Command(command) if command == child) {
                self.link.send(&News::Ended(status.as_raw()));
                self.is_ending = status.signaled() || self.job.has_been_told_to_end();
                self.leader = Leader::Gone;
            }
        }
    }

    fn follow_leader(&mut self) {
        match self.leader {
            Leader::Command(command) => {
                let look = |options| {
                    rustix::process::waitid(
                        WaitId::Pid(command),
                        WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | options,
                    )
                };
                let stop =
                    look(WaitIdOptions::NOWAIT).ok().flatten().and_then(|status| status.stopping_signal());
                if let Some(signal) = stop {
                    let _ = look(WaitIdOptions::empty());
                    self.link.send(&News::Stopped(signal));
                }
            }
            Leader::Adopted(pid, born)
                if ProcessStat::of(pid).is_none_or(|it| it.born_seconds != born || it.has_ended()) =>
            {
                self.leader = Leader::Gone;
            }
            _ => {}
        }
    }
}
