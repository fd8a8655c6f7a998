//! The changes that wait for their turn. Each is made on another thread, which has the [`Daemon`] meanwhile.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use iofair::control::Reply;
use iofair_engine::Bell;
use iofair_link::Passed;

use super::attempt::LATE_PATIENCE;
use super::daemon::Daemon;
use super::restart::{self, Pending};
use super::service_manager::ServiceManager;
use super::task::{Job, Task};
use super::view::View;

const MOST_WAITING: usize = 256;
/// A stop cuts the change under way short, and waits this long for it. One that is stuck on a file is left behind.
const STOP_PATIENCE: Duration = Duration::from_secs(2);
/// Between two looks at whether another daemon still has an image.
const SHARED_IMAGE_PAUSE: Duration = Duration::from_secs(1);

type Outcome = anyhow::Result<Vec<String>>;

pub struct Changes {
    pub view: View,
    /// Away while the first job is being done.
    daemon: Option<Daemon>,
    returning: Option<Receiver<(Daemon, Outcome)>>,
    jobs: VecDeque<Job>,
    program: PathBuf,
    done: Bell,
    late_answer: Bell,
    next_review: Instant,
}

impl Changes {
    /// `program` is where a restart finds the next one.
    pub fn new(daemon: Daemon, program: PathBuf) -> io::Result<Self> {
        let (view, late_answer) = (daemon.view.clone(), daemon.late.bell.clone());
        Ok(Self {
            view,
            daemon: Some(daemon),
            returning: None,
            jobs: VecDeque::new(),
            program,
            done: Bell::new()?,
            late_answer,
            next_review: Instant::now(),
        })
    }

    pub fn after_restart((daemon, pending, has_failed): (Daemon, Pending, bool)) -> io::Result<Self> {
        let Pending { program, jobs, tls_connections } = pending;
        let mut changes = Self { jobs: jobs.into(), ..Self::new(daemon, program)? };
        let asker = changes.jobs.pop_front().and_then(|Job(_, stream)| stream);
        let arrive = Task::Arrive { tls_connections };
        if has_failed {
            changes.jobs.push_front(Job(changes.refusal(&anyhow!("see the daemon's log")), asker));
            changes.jobs.push_front(Job(arrive, None));
        } else {
            changes.jobs.push_front(Job(arrive, asker));
        }
        Ok(changes)
    }

    /// When one is readable, call [`advance`](Self::advance).
    pub fn sources(&self) -> [BorrowedFd<'_>; 2] {
        [self.done.as_fd(), self.late_answer.as_fd()]
    }

    /// After this long, call [`advance`](Self::advance) too.
    pub fn time_to_next_task(&self) -> Option<Duration> {
        let pause = self.next_review.saturating_duration_since(Instant::now());
        (!self.view.policy.transient.shared_images.is_empty()).then_some(pause)
    }

    pub fn add(&mut self, task: Task, stream: Option<&UnixStream>) -> anyhow::Result<()> {
        ensure!(self.jobs.len() < MOST_WAITING, "{MOST_WAITING} changes are waiting; try again later");
        if stream.is_some() || !self.jobs.iter().skip(1).any(|job| job.0 == task) {
            self.jobs.push_back(Job(task, stream.map(UnixStream::try_clone).transpose()?.map(Passed)));
        }
        Ok(())
    }

    /// Starts the next job if it can. Returns the reply to one that has ended.
    pub fn advance(&mut self, manager: &ServiceManager) -> Option<(UnixStream, Reply)> {
        if self.late_answer.silence() {
            let _ = self.add(Task::Retry, None);
        }
        if self.time_to_next_task() == Some(Duration::ZERO) {
            self.next_review = Instant::now() + SHARED_IMAGE_PAUSE;
            if self.jobs.iter().all(|job| job.0 != Task::ReviewSharedImages) {
                let _ = self.add(Task::ReviewSharedImages, None);
            }
        }
        self.done.silence();
        let reply = self
            .returning
            .as_ref()
            .and_then(|it| it.try_recv().ok())
            .and_then(|ended| self.finish(ended, manager));
        if let Some(Job(task, _)) = self.jobs.front().filter(|job| job.0 != Task::Leave)
            && let Some(mut daemon) = self.daemon.take()
        {
            if matches!(task, Task::Reload) {
                manager.reloading();
            }
            let (task, program, done, (give_back, returning)) =
                (task.clone(), self.program.clone(), self.done.clone(), sync_channel(1));
            self.returning = Some(returning);
            std::thread::spawn(move || {
                let outcome = carry_out(&mut daemon, task, &program);
                let _ = give_back.send((daemon, outcome));
                done.ring();
            });
        }
        reply
    }

    /// Whether it is time to [`leave`](Self::leave).
    pub fn is_leaving(&self) -> bool {
        self.jobs.front().is_some_and(|job| job.0 == Task::Leave)
    }

    /// Becomes the new program, or returns with the refusal as the next job.
    pub fn leave(&mut self) {
        let Some(daemon) = &self.daemon else { return };
        let pending = Pending {
            program: self.program.clone(),
            jobs: self.jobs.drain(..).collect(),
            tls_connections: 0,
        };
        let (error, pending) = restart::become_program(daemon, pending);
        self.jobs = pending.jobs.into();
        self.jobs[0].0 = self.refusal(&error);
    }

    pub fn stop(self) -> anyhow::Result<()> {
        self.view.workers.lock().is_stopping = true;
        let returned = self.returning.and_then(|returning| returning.recv_timeout(STOP_PATIENCE).ok());
        returned.as_ref().map_or(&self.view, |(daemon, _)| &daemon.view).stop()
    }

    fn finish(
        &mut self,
        (daemon, outcome): (Daemon, Outcome),
        manager: &ServiceManager,
    ) -> Option<(UnixStream, Reply)> {
        (self.view, self.daemon, self.returning) = (daemon.view.clone(), Some(daemon), None);
        let Job(task, stream) = self.jobs.pop_front()?;
        if task == Task::Restart {
            let next = outcome.map_or_else(|error| self.refusal(&error), |_| Task::Leave);
            self.jobs.push_front(Job(next, stream));
            return None;
        }
        if !matches!(task, Task::Set { .. } | Task::ReviewSharedImages) {
            manager.ready(&self.view.summary());
        }
        let reply = |warnings| match &task {
            Task::Volume { name, .. } => {
                Reply::Volumes { listing: self.view.listing(Some(&self.view.spelled(name))), warnings }
            }
            _ => Reply::Done { warnings },
        };
        Some((stream?.0, outcome.map_or_else(Reply::from, reply)))
    }

    fn refusal(&self, error: &anyhow::Error) -> Task {
        Task::Refuse(format!("{:?} cannot take over, so the old program carries on: {error:#}", self.program))
    }
}

fn carry_out(daemon: &mut Daemon, task: Task, program: &std::path::Path) -> Outcome {
    match task {
        Task::Set { group, assignments, save } => daemon.set(&group, &assignments, save),
        Task::Volume { name, action } => daemon.provision(&name, &action),
        Task::ReviewSharedImages => {
            daemon.review_shared_images();
            Ok(Vec::new())
        }
        Task::Reload => daemon.reload(),
        Task::Retry => {
            let retried = daemon.retry(LATE_PATIENCE).context("cannot try the failed volumes again");
            retried.inspect_err(|error| log::error!("{error:#}")).map(|_| Vec::new())
        }
        Task::Restart | Task::Leave => restart::request_rehearsal(daemon, program).map(|()| Vec::new()),
        Task::Arrive { tls_connections } => restart::replace_children(daemon, tls_connections),
        Task::Refuse(reason) => {
            log::error!("{reason}");
            Err(anyhow::Error::msg(reason))
        }
    }
}
