//! Governs the cgroups that a policy names, on a thread of its own.

mod canary;
mod closeup;
mod pattern;
mod report;
mod site;
mod steward;
mod survey;
mod unit;
mod workers;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::JoinHandle;
use std::time::Instant;

use iofair_disk::Device;
use iofair_sched::GroupSettings;
use serde::{Deserialize, Serialize};

pub use self::canary::open_for_test_reads;
pub use self::pattern::Pattern;
pub use self::report::{Account, DiskReport, GroupReport, Report};
use self::steward::Steward;
pub use self::survey::{Match, Survey};
use crate::kernel::{Hierarchy, Record};

/// The group under which cgroups that are in no rule are reported.
pub const OUTSIDERS: &str = "(other)";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rules {
    pub hierarchy: Hierarchy,
    /// Every group of the policy, by its full name.
    pub groups: BTreeMap<String, GroupSettings>,
    pub rules: Vec<Rule>,
    /// The daemon serves volumes, so its own cgroup must not be limited.
    pub spares_own_cgroup: bool,
}

/// One group's cgroups.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    pub group: String,
    pub patterns: Vec<Pattern>,
    pub each: GroupSettings,
    /// Empty for every disk.
    pub disks: Vec<Device>,
}

enum Request {
    Apply(Rules, SyncSender<()>),
    Report(SyncSender<Report>),
}

/// Dropping it restores every setting and releases every task.
pub struct Governor {
    /// Each request waits for its answer, so there is never more than one.
    requests: Option<SyncSender<Request>>,
    thread: Option<JoinHandle<()>>,
}

impl Governor {
    /// Starts with nothing to govern. Old settings are recorded in the folder `records`. `holder` is started
    /// if tasks may have to be held, and must call [`hold::serve`](crate::hold::serve).
    pub fn start(records: &Path, holder: Command) -> io::Result<Governor> {
        let record = Record::start_for_parent(records)?;
        let (requests, inbox) = mpsc::sync_channel(1);
        let thread = std::thread::Builder::new()
            .name("governor".into())
            .spawn(move || work(record, holder, &inbox))?;
        Ok(Governor { requests: Some(requests), thread: Some(thread) })
    }

    /// Returns once the caps are in force.
    pub fn apply(&self, rules: Rules) {
        self.ask(|done| Request::Apply(rules, done));
    }

    pub fn report(&self) -> Report {
        self.ask(Request::Report).unwrap_or_default()
    }

    fn ask<T>(&self, request: impl FnOnce(SyncSender<T>) -> Request) -> Option<T> {
        let (reply, answer) = mpsc::sync_channel(1);
        self.requests.as_ref()?.send(request(reply)).ok()?;
        answer.recv().ok()
    }
}

impl Drop for Governor {
    fn drop(&mut self) {
        self.requests = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn work(record: Record, holder: Command, inbox: &Receiver<Request>) {
    crate::wake_promptly(0);
    let mut steward = Steward::new(record, holder);
    loop {
        let pause = steward.work().saturating_duration_since(Instant::now());
        match inbox.recv_timeout(pause) {
            Ok(Request::Apply(rules, done)) => {
                steward.apply(rules);
                let _ = done.send(());
            }
            Ok(Request::Report(reply)) => drop(reply.send(steward.report())),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
