//! Governs the cgroups that a policy names, on a thread of its own.
//!
//! `cgroup_tree` follows the machine's cgroups, `matching` applies the [`Rules`] to each, and `selection` picks those
//! to count and limit. `layout` keeps these, the disks and their plans in line. `control_loop` then reads the counters,
//! steps the plans and writes the limits. `limiter` holds processes for what no limit reaches.

mod branch;
mod cgroup_tree;
mod control_loop;
mod disks;
mod governed_cgroup;
mod governed_cgroups;
mod governed_disk;
mod groups;
mod health;
mod layout;
mod limiter;
mod lost_traffic;
mod matching;
mod new_cgroups;
mod pattern;
mod report;
pub(crate) mod rewrites;
mod rules;
mod ruling;
mod selection;
mod stalls;
mod test_reader;
mod tree_events;
pub(crate) mod verdict;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use iofair_names::Directory;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use self::cgroup_tree::CgroupTree;
use self::control_loop::{ControlLoop, STEP};
use self::governed_cgroups::GovernedCgroups;
pub use self::health::Health;
use self::layout::Layout;
use self::limiter::ProcessLimiter;
pub use self::matching::MatchSettings;
pub use self::pattern::Pattern;
pub use self::report::{Account, Details, DiskReport, GroupReport, Report};
pub use self::rules::{MatchTable, Rule, Rules};
pub use self::ruling::Match;
pub use self::selection::Selection;
pub use self::test_reader::open_for_test_reads;
pub use crate::kernel::Claims;
use crate::kernel::{Folder, Record};

/// The group under which cgroups that are in no rule are reported.
pub const OUTSIDERS: &str = "(other)";
/// Each kind of work that grows with the number of cgroups is followed by so many times its CPU time of rest.
const REST_PER_WORK: u32 = 150;
const MUCH_DIRTY_BYTES: u64 = 4 << 20;
/// A daemon that is ending lets go of its cgroups just after its record.
const CLAIM_PATIENCE: Duration = Duration::from_millis(200);
/// A change waits this long for names, so that it is in force when it returns unless a runtime is slow.
const NAME_PATIENCE: Duration = Duration::from_millis(150);

enum Request {
    Apply(Arc<Rules>, SyncSender<()>),
    Report(SyncSender<Report>),
    /// There are none before the first rules.
    Names(SyncSender<Option<Arc<Directory>>>),
    Stop,
}

/// Dropping it restores every setting and releases every task.
pub struct Governor {
    /// Each request waits for its answer, so there is never more than one.
    requests: SyncSender<Request>,
    /// Rung for each request.
    bell: OwnedFd,
    claims: Claims,
    match_settings: MatchSettings,
    thread: Option<JoinHandle<()>>,
}

impl Governor {
    /// Starts with nothing to govern. Old settings are recorded in the folder `records`. `holder` is started
    /// if tasks may have to be held, and must call [`hold::serve`](crate::hold::serve).
    pub fn start(
        records: &Path,
        claims: Claims,
        holder: Command,
        health: Arc<Health>,
        match_settings: MatchSettings,
    ) -> io::Result<Governor> {
        let cgroups = GovernedCgroups::new(Record::start_for_parent(records)?, claims.share()?);
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let ((requests, inbox), its_bell) = (mpsc::sync_channel(1), bell.try_clone()?);
        let thread = std::thread::Builder::new()
            .name("governor".into())
            .spawn(move || work(cgroups, holder, match_settings, &health, &inbox, &its_bell))?;
        Ok(Governor { requests, bell, claims, match_settings, thread: Some(thread) })
    }

    /// Takes the cgroups that these rules would govern, or says which of them another daemon has.
    pub fn claim(&self, rules: Rules) -> Result<(), String> {
        // The loop and its names begin with the first rules, which may be applied only once they are claimed.
        let known = self.ask(Request::Names).flatten();
        let patience = if rules.needs_names() && known.is_none() { NAME_PATIENCE } else { Duration::ZERO };
        let mut tree = CgroupTree::once(&rules, self.match_settings, patience);
        known.into_iter().for_each(|directory| tree.rename(directory));
        let governed = tree.branches.values().filter(|branch| branch.ruling.is_enforced);
        let governed = governed.map(|branch| &branch.folder).inspect(|_| health::note_progress());
        let is_taken = |folder: &&Folder| !self.claims.is_free(folder);
        let taken = governed.clone().filter(is_taken).find(|folder| {
            std::thread::sleep(CLAIM_PATIENCE);
            is_taken(folder)
        });
        match taken.or_else(|| governed.clone().find(|folder| self.claims.take(folder).is_err())) {
            Some(Folder { path, .. }) => Err(format!(
                "another iofair daemon governs the cgroup {path:?}; stop that daemon, or name other cgroups"
            )),
            None => Ok(()),
        }
    }

    /// Returns once the caps are in force.
    pub fn apply(&self, rules: Rules) {
        self.ask(|done| Request::Apply(Arc::new(rules), done));
    }

    pub fn report(&self) -> Report {
        self.ask(Request::Report).unwrap_or_default()
    }

    fn ask<T>(&self, request: impl FnOnce(SyncSender<T>) -> Request) -> Option<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        self.send(request(reply));
        answer.recv().ok()
    }

    fn send(&self, request: Request) {
        let _ = self.requests.send(request);
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }
}

impl Drop for Governor {
    fn drop(&mut self) {
        self.send(Request::Stop);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn work(
    cgroups: GovernedCgroups,
    holder: Command,
    match_settings: MatchSettings,
    health: &Arc<Health>,
    inbox: &Receiver<Request>,
    bell: &OwnedFd,
) {
    crate::wake_promptly(0);
    let (mut parts, mut running) = (Some((cgroups, ProcessLimiter::new(holder))), None::<ControlLoop>);
    loop {
        health::note_progress();
        let pause = running.as_mut().map_or(STEP, |it| it.work().saturating_duration_since(Instant::now()));
        let sources = [bell.as_fd()].into_iter().chain(running.as_ref().and_then(ControlLoop::source));
        let mut waits: Vec<_> =
            sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
        let _ = poll(&mut waits, Timespec::try_from(pause.min(STEP)).ok().as_ref());
        if !waits[0].revents().is_empty() {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
        match inbox.try_recv() {
            Ok(Request::Apply(rules, done)) => {
                if let Some((cgroups, limiter)) = parts.take() {
                    let layout = Layout::new(Arc::clone(&rules), cgroups, limiter, match_settings);
                    running = Some(ControlLoop::new(layout, Arc::clone(health)));
                }
                running.iter_mut().for_each(|it| it.apply(Arc::clone(&rules)));
                let _ = done.send(());
            }
            Ok(Request::Report(reply)) => {
                drop(reply.send(running.as_mut().map(ControlLoop::report).unwrap_or_default()))
            }
            Ok(Request::Names(reply)) => drop(reply.send(running.as_ref().map(ControlLoop::names))),
            // Restoring many cgroups takes time, which must not be mistaken for being stuck.
            Ok(Request::Stop) => return health.is_sharing.store(false, Relaxed),
            Err(_) => {}
        }
    }
}
