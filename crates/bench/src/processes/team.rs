//! The processes of one stage, as `bench` sees them: when each starts and stops, and what it reports.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use iofair_link::Link;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempPath;

use super::child::{Brief, News, Order};
use crate::Error;
use crate::job::Job;
use crate::load::{Limit, nanos};
use crate::record::Record;

/// For a process to get ready, or to report after its time is up.
const PATIENCE: Duration = Duration::from_secs(60);
/// For the requests that the processes leave on the disk.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(5);
const INTERRUPT_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

#[derive(Clone, Copy, PartialEq)]
enum State {
    Preparing,
    Ready,
    /// Since this time of the stage.
    Running(Duration),
    Ended,
}

struct Member<'a> {
    index: usize,
    job: &'a Job,
    child: Child,
    link: Link,
    state: State,
    _output: Option<TempPath>,
}

/// Dropping it ends the processes and removes their files.
pub struct Team<'a> {
    members: Vec<Member<'a>>,
    signal: &'a AtomicUsize,
}

impl<'a> Team<'a> {
    pub fn new(signal: &'a AtomicUsize) -> Self {
        Self { members: Vec::new(), signal }
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Starts a process, which `enter` moves to its cgroup before it does anything.
    pub fn add(
        &mut self,
        mut command: Command,
        enter: impl FnOnce(u32) -> io::Result<()>,
        (index, job): (usize, &'a Job),
        brief: &Brief,
        output: Option<TempPath>,
    ) -> Result<(), Error> {
        let failed = Error::system("start a job's process");
        let (link, theirs) = Link::pair().map_err(&failed)?;
        link.set_patience(Some(PATIENCE)).map_err(&failed)?;
        // Ctrl-C is for `bench` alone, which then cleans up in order.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).process_group(0);
        let child = command.spawn().map_err(&failed)?;
        let briefed = enter(child.id()).and_then(|()| link.send(brief));
        self.members.push(Member { index, job, child, link, state: State::Preparing, _output: output });
        briefed.map_err(&failed)
    }

    /// Adds what they do to the end of `record`.
    pub fn run(&mut self, limit: Limit, record: &mut Record) -> Result<(), Error> {
        let deadline = Instant::now() + PATIENCE;
        while self.any(State::Preparing) {
            let (member, _) = self.hear(deadline)?;
            self.members[member].state = State::Ready;
        }
        let (began, earlier_ns) = (Instant::now(), record.length_ns);
        while self.members.iter().any(|member| member.state != State::Ended) {
            self.start_free(began.elapsed(), limit);
            let (member, news) = self.hear(began + limit.time + PATIENCE)?;
            let Member { index, job, state, .. } = &mut self.members[member];
            if let (News::Ended(its), State::Running(since)) = (news, std::mem::replace(state, State::Ended))
            {
                record.absorb(*index, &its, earlier_ns + nanos(since));
            }
            if job.span.ends_stage {
                self.tell_all(&Order::Stop);
            }
        }
        Ok(())
    }

    fn any(&self, state: State) -> bool {
        self.members.iter().any(|member| member.state == state)
    }

    /// Starts those that wait for no other job.
    fn start_free(&mut self, now: Duration, limit: Limit) {
        let unfinished = self.members.iter().filter(|member| member.state != State::Ended);
        let unfinished: Vec<usize> = unfinished.map(|member| member.index).collect();
        let is_free = |job: &Job| job.span.waits_for.is_none_or(|awaited| !unfinished.contains(&awaited));
        for member in self.members.iter_mut().filter(|it| it.state == State::Ready && is_free(it.job)) {
            member.state = State::Running(now);
            // One that has died is noticed when it is heard from.
            let _ = member.link.send(&Order::Start(Limit { time: limit.time.saturating_sub(now), ..limit }));
        }
    }

    fn tell_all(&self, order: &Order) {
        self.members.iter().for_each(|member| _ = member.link.send(order));
    }

    /// The next news that is no failure, and whose it is.
    fn hear(&self, deadline: Instant) -> Result<(usize, News), Error> {
        let awaited = self.members.iter().enumerate().filter(|(_, member)| member.state != State::Ended);
        let (places, members): (Vec<usize>, Vec<&Member>) = awaited.unzip();
        let mut links: Vec<_> =
            members.iter().map(|member| PollFd::new(&member.link, PollFlags::IN)).collect();
        let failed = |at: usize, cause: &str| Error::Run(format!("job {:?}: {cause}", members[at].job.name));
        while self.signal.load(Relaxed) == 0 {
            if Instant::now() > deadline {
                let late = members.iter().position(|member| member.state != State::Ready).unwrap_or(0);
                return Err(failed(
                    late,
                    &format!("its process is {PATIENCE:?} late; check the disk, or raise its cap"),
                ));
            }
            let _ = poll(&mut links, Some(&INTERRUPT_CHECK));
            let Some(at) = links.iter().position(|link| !link.revents().is_empty()) else { continue };
            return match members[at].link.receive() {
                Ok(News::Failed(cause)) => Err(failed(at, &cause)),
                Ok(news) => Ok((places[at], news)),
                Err(error) => Err(failed(at, &error.to_string())),
            };
        }
        Err(Error::Interrupted)
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        self.tell_all(&Order::Leave);
        let deadline = Instant::now() + EXIT_PATIENCE;
        for Member { child, .. } in &mut self.members {
            while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(PAUSE);
            }
            let _ = child.kill();
        }
    }
}
