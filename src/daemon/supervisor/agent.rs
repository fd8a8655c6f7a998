//! The cgroup agent as the supervisor sees it. It runs only while the policy names cgroups.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail};
use iofair::os::socket::SocketFile;
use iofair::os::{runtime, signals};
use iofair::status::Status;
use iofair_cgroup::govern::{Claims, Report, Rules};
use iofair_cgroup::{Restored, Version};
use iofair_link::Passed;

use super::lock;
use crate::daemon::agent::{News, Order, heartbeat};
use crate::daemon::process::{OWN_PROGRAM, Outbox, Process};

const REPORT_PATIENCE: Duration = Duration::from_millis(400);
/// To start, to put rules in force, and to restore the kernel's settings.
const CHANGE_PATIENCE: Duration = Duration::from_secs(4);
const START_PAUSE: Duration = Duration::from_secs(1);

/// The supervisor's end.
pub type Heartbeat = Arc<Passed<UnixStream>>;

#[derive(Default)]
struct State {
    running: Option<(Process, Outbox<Order>)>,
    heartbeat: Option<Heartbeat>,
    /// Kept here, so that each agent has those of the one before.
    claims: Option<Claims>,
    is_busy: bool,
    /// Orders that it has yet to answer.
    unanswered: usize,
    /// With the daemon's control socket.
    rules: Option<(Rules, Arc<SocketFile>)>,
    report: Report,
    failure: Option<String>,
    refusal: Option<String>,
}

#[derive(Default)]
pub struct Agent {
    state: Mutex<State>,
    answered: Condvar,
    /// Held while one is started or killed, so that there are never two.
    replacing: Mutex<()>,
}

/// Undoes what a killed iofair left.
pub fn restore() {
    log_restored(iofair_cgroup::restore(&runtime::records()));
}

/// Does not wait for its end, as a thread that is stuck in the kernel can put that off for good.
fn kill(pid: i32) {
    let _ = signals::send(pid, libc::SIGKILL);
    // The log may be what it was stuck on, so that comes last.
    let restored = iofair_cgroup::restore_killed(&runtime::records(), pid, std::process::id() as i32);
    log::error!("the cgroup agent is stopped or stuck, and has been killed");
    log_restored(restored);
}

fn log_restored(restored: std::io::Result<Restored>) {
    match restored {
        Ok(restored) if restored.undone == 0 => {}
        Ok(restored) => log::info!("restored {} cgroup settings left by a killed iofair", restored.undone),
        Err(error) => log::warn!("cannot restore settings from {:?}: {error}", runtime::records()),
    }
}

impl Agent {
    pub fn process(&self) -> Option<Process> {
        lock(&self.state).running.as_ref().map(|(process, _)| process.clone())
    }

    pub fn rules(&self) -> Option<Rules> {
        lock(&self.state).rules.as_ref().map(|(rules, _)| rules.clone())
    }

    pub fn heartbeat(&self) -> Option<Heartbeat> {
        lock(&self.state).heartbeat.clone()
    }

    /// Whether a cgroup of some group has lately done I/O.
    pub fn is_busy(&self) -> bool {
        lock(&self.state).is_busy
    }

    /// Takes a process that is running. One of an earlier release has no heartbeat.
    pub fn adopt(self: &Arc<Self>, process: Process, heartbeat: Option<Heartbeat>) -> std::io::Result<()> {
        let (mut state, agent, pid) = (lock(&self.state), Arc::clone(self), process.pid);
        process.listen(move |news| agent.hear(pid, news))?;
        (state.running, state.unanswered) = (Some((process.clone(), Outbox::new(&process.link)?)), 0);
        state.heartbeat.clone_from(&heartbeat);
        if let Some((heartbeat, agent)) = heartbeat.zip(Some(Arc::clone(self))) {
            std::thread::Builder::new()
                .name("iofair-watch".into())
                .spawn(move || agent.watch(pid, &heartbeat))?;
        }
        Ok(())
    }

    fn watch(self: &Arc<Self>, pid: i32, heartbeat: &Heartbeat) {
        if !heartbeat::falls_silent(&heartbeat.0, |is_busy| lock(&self.state).is_busy = is_busy) {
            return;
        }
        // First of all, since a start that waits for its answer holds `replacing`.
        if lock(&self.state).running.take_if(|(process, _)| process.pid == pid).is_some() {
            self.answered.notify_all();
            let replacing = lock(&self.replacing);
            kill(pid);
            drop(replacing);
            self.revive();
        }
    }

    /// Starts it with nothing to govern, unless it runs.
    pub fn start(self: &Arc<Self>, control: &SocketFile) -> anyhow::Result<()> {
        let _replacing = lock(&self.replacing);
        if self.process().is_some() {
            return Ok(());
        }
        let claims = match &mut lock(&self.state).claims {
            Some(claims) => claims.share()?,
            none => {
                none.insert(Claims::open(&runtime::records()).context("cannot govern cgroups")?).share()?
            }
        };
        let (ours, theirs) = UnixStream::pair()?;
        let process = Process::start(OWN_PROGRAM, &["agent"]).context("cannot start the cgroup agent")?;
        self.adopt(process, Some(Arc::new(Passed(ours))))?;
        let control_socket = Passed(control.listener().as_fd().try_clone_to_owned()?);
        let order = Order::Start { control_socket, claims, heartbeat: Passed(theirs) };
        match self.ask(lock(&self.state), order, CHANGE_PATIENCE).failure.take() {
            Some(failure) => bail!("cannot govern cgroups: {failure}"),
            None => Ok(()),
        }
    }

    /// Fails if another daemon governs some of these cgroups.
    pub fn claim(&self, rules: &Rules) -> anyhow::Result<()> {
        let mut state = lock(&self.state);
        state.refusal = None;
        let refusal = self.ask(state, Order::Claim(rules.clone()), CHANGE_PATIENCE).refusal.take();
        refusal.map_or(Ok(()), |refusal| bail!(refusal))
    }

    /// Returns a warning if the rules may not be in force yet. With none, it is stopped.
    pub fn apply(&self, rules: Option<Rules>, control: &Arc<SocketFile>) -> Option<String> {
        let Some(rules) = rules else {
            self.stop();
            return None;
        };
        let mut state = lock(&self.state);
        state.rules = Some((rules.clone(), Arc::clone(control)));
        let state = self.ask(state, Order::Apply(rules), CHANGE_PATIENCE);
        (state.unanswered > 0 || state.running.is_none()).then(|| {
            "the cgroup agent does not answer; the change takes effect on cgroups when it does".to_owned()
        })
    }

    /// Stops it unless it has rules, as after a change that was refused.
    pub fn stop_if_unused(&self) {
        if lock(&self.state).rules.is_none() {
            self.stop();
        }
    }

    /// Returns when the kernel's settings are restored.
    pub fn stop(&self) {
        let mut state = lock(&self.state);
        (state.rules, state.report) = Default::default();
        let mut state = self.ask(state, Order::Stop, CHANGE_PATIENCE);
        let silent = state.running.take().filter(|_| state.unanswered > 0);
        let _claims = state.claims.take();
        drop(state);
        let _replacing = lock(&self.replacing);
        silent.into_iter().for_each(|(process, _)| kill(process.pid));
    }

    /// The names of the matches, with those that have just ended.
    pub fn matches(&self) -> Vec<String> {
        let state = self.ask(lock(&self.state), Order::Report, CHANGE_PATIENCE);
        let matches = state.report.details.iter().filter(|(_, details)| details.is_watched.is_some());
        matches.map(|(name, _)| name.clone()).collect()
    }

    pub fn add_to(&self, status: &mut Status) {
        let mut state = lock(&self.state);
        let Some(version) = state.rules.as_ref().map(|(rules, _)| rules.hierarchy.version) else { return };
        if state.unanswered == 0 {
            state = self.ask(state, Order::Report, REPORT_PATIENCE);
        }
        status.add_cgroups(
            state.report.clone(),
            if version == Version::V1 { "cgroup v1" } else { "cgroup v2" },
        );
    }

    fn ask<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        order: Order,
        patience: Duration,
    ) -> MutexGuard<'a, State> {
        let Some((_, outbox)) = &state.running else { return state };
        outbox.send(order);
        state.unanswered += 1;
        let waits = |state: &mut State| state.unanswered > 0 && state.running.is_some();
        self.answered.wait_timeout_while(state, patience, waits).unwrap_or_else(PoisonError::into_inner).0
    }

    fn hear(self: &Arc<Self>, pid: i32, news: Option<News>) {
        let mut state = lock(&self.state);
        self.answered.notify_all();
        if state.running.as_ref().is_none_or(|(process, _)| process.pid != pid) {
            return;
        }
        state.unanswered = state.unanswered.saturating_sub(1);
        match news {
            Some(News::Done) => {}
            Some(News::Failed(failure)) => (state.failure, state.running) = (Some(failure), None),
            Some(News::Refused(refusal)) => state.refusal = Some(refusal),
            Some(News::Report(report)) => state.report = report,
            None => {
                state.running = None;
                drop(state);
                restore();
                self.revive();
            }
        }
    }

    fn revive(self: &Arc<Self>) {
        let wanted = || lock(&self.state).rules.clone();
        while let Some((_, control)) = wanted() {
            log::error!("the cgroup agent has died, and is started again");
            match self.start(&control) {
                Ok(()) => return drop(self.apply(wanted().map(|(rules, _)| rules), &control)),
                Err(error) => log::error!("{error:#}"),
            }
            std::thread::sleep(START_PAUSE);
        }
    }
}
