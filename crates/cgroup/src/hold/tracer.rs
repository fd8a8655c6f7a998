//! The thread of ours that holds the threads of one process.
//!
//! Even `PTRACE_SEIZE` can wait for a tenant, so each process has its own. And when it ends, the kernel lets go
//! of whatever it still traces without waking it, which no request can do.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::alarm::Alarm;
use super::thread::Thread;
use super::tracee::Tracee;
use super::{Cause, Order, Refusal, Target, clock};
use crate::kernel::process::{children_of_thread, is_native, threads};
use crate::kernel::{SignalState, TRACER_NAME};

/// How often a held thread's signals are looked at.
const REVIEW: Duration = Duration::from_millis(100);
/// A thread that cannot be caught is tried again after this long, and then less and less often.
const RETRY: Duration = Duration::from_millis(2);
/// After a hold, a thread whose call a child's end could cut is given this long to finish it.
const FINISH_PATIENCE: Duration = Duration::from_secs(1);
const STACK_BYTES: usize = 256 << 10;

struct Inbox {
    targets: Vec<Target>,
    until: Duration,
    grant_bytes: Option<u64>,
    alarm: Option<Alarm>,
    is_closed: bool,
}

pub struct Tracer {
    inbox: Arc<Mutex<Inbox>>,
    thread: JoinHandle<()>,
}

impl Tracer {
    /// `earlier` is the process's last tracer, which is about to end.
    pub fn start(order: Order, earlier: Option<Tracer>, refusals: SyncSender<Refusal>) -> io::Result<Tracer> {
        let Order { process, targets, until, grant_bytes } = order;
        let inbox = Arc::new(Mutex::new(Inbox {
            targets,
            until,
            grant_bytes: Some(grant_bytes),
            alarm: None,
            is_closed: false,
        }));
        let mut hold = ProcessHold {
            process,
            inbox: inbox.clone(),
            threads: BTreeMap::new(),
            refusals,
            has_siblings: false,
        };
        let builder = std::thread::Builder::new().name(TRACER_NAME.into()).stack_size(STACK_BYTES);
        let thread = builder.spawn(move || {
            crate::wake_promptly(0);
            earlier.into_iter().for_each(Tracer::join);
            hold.run();
            let mut inbox = lock(&hold.inbox);
            (inbox.is_closed, inbox.alarm) = (true, None);
        })?;
        Ok(Tracer { inbox, thread })
    }

    /// Returns false if it is too late for this tracer.
    pub fn take(&self, order: &Order) -> bool {
        let mut inbox = lock(&self.inbox);
        let is_urgent = !order.targets.is_empty() || order.until < inbox.until || order.grant_bytes > 0;
        inbox.targets.retain(|old| order.targets.iter().all(|new| new.thread != old.thread));
        inbox.targets.extend(&order.targets);
        (inbox.until, inbox.grant_bytes) = (order.until, Some(order.grant_bytes));
        inbox.alarm.iter().filter(|_| is_urgent).for_each(|alarm| alarm.ring_in(Duration::ZERO));
        !inbox.is_closed
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn join(self) {
        let _ = self.thread.join();
    }
}

fn lock(inbox: &Mutex<Inbox>) -> MutexGuard<'_, Inbox> {
    inbox.lock().unwrap_or_else(PoisonError::into_inner)
}

struct ProcessHold {
    process: i32,
    inbox: Arc<Mutex<Inbox>>,
    threads: BTreeMap<i32, Thread>,
    refusals: SyncSender<Refusal>,
    /// Its other threads have been seized too.
    has_siblings: bool,
}

impl ProcessHold {
    fn run(&mut self) {
        match Alarm::for_tracer_of(self.process) {
            Ok(alarm) if is_native(self.process) => lock(&self.inbox).alarm.insert(alarm).ring_in(REVIEW),
            Ok(_) => return self.refuse(Cause::Architecture),
            Err(_) => return self.refuse(Cause::NoRoom),
        }
        let (mut due, mut retry, mut leave_at) = (Duration::ZERO, RETRY, Duration::ZERO);
        loop {
            let (targets, until, grant_bytes) = {
                let mut inbox = lock(&self.inbox);
                (std::mem::take(&mut inbox.targets), inbox.until, inbox.grant_bytes.take())
            };
            let now = clock();
            for target in &targets {
                self.threads.entry(target.thread).or_insert_with(|| Thread::new(target.thread)).want(target);
            }
            grant_bytes.into_iter().for_each(|bytes| self.grant(bytes));
            if now >= due || now >= until || !targets.is_empty() || grant_bytes > Some(0) {
                self.review(now < until);
                let is_chasing = self.threads.values().any(Thread::is_wanted);
                retry =
                    if is_chasing && targets.is_empty() { retry.mul_f64(1.25).min(REVIEW) } else { RETRY };
                due = now + if is_chasing { retry } else { REVIEW };
            }
            // Once the hold is over, a last short wait collects the stops that are on their way.
            if now < until {
                leave_at = until + FINISH_PATIENCE;
            }
            let is_done = now >= until && !self.is_needed(now < leave_at);
            let has_tracees = self.threads.values().any(Thread::is_traced);
            let wake_at = if now < until {
                due.min(until)
            } else if is_done {
                now + RETRY
            } else {
                due
            };
            self.set_alarm(wake_at, until);
            if (has_tracees || !is_done) && self.await_stop(wake_at) {
                continue;
            }
            let mut inbox = lock(&self.inbox);
            inbox.is_closed = is_done && inbox.until == until && inbox.targets.is_empty();
            if inbox.is_closed {
                return;
            }
        }
    }

    fn grant(&mut self, bytes: u64) {
        let takes = |it: &Thread| it.needs_us() || it.is_followed() || it.is_wanted();
        let each = bytes.div_ceil(self.threads.values().filter(|it| takes(it)).count().max(1) as u64);
        self.threads.values_mut().for_each(|it| it.grant_bytes = if takes(it) { each } else { 0 });
    }

    fn is_needed(&self, is_patient: bool) -> bool {
        let is_at_risk = |id, thread: &Thread| {
            thread.is_followed() && !children_of_thread(self.process, id).is_empty()
                || id == self.process
                    && self.has_siblings
                    && SignalState::of(id).is_some_and(|it| it.has_ignored())
        };
        self.threads.iter().any(|(&id, thread)| thread.needs_us() || is_patient && is_at_risk(id, thread))
    }

    fn set_alarm(&self, time: Duration, until: Duration) {
        let inbox = lock(&self.inbox);
        let has_news = !inbox.targets.is_empty() || inbox.until < until || inbox.grant_bytes > Some(0);
        let delay = if has_news { Duration::ZERO } else { time.saturating_sub(clock()) };
        inbox.alarm.iter().for_each(|alarm| alarm.ring_in(delay));
    }

    /// Returns whether a thread stopped.
    fn await_stop(&mut self, wake_at: Duration) -> bool {
        match Tracee::next_stop() {
            Ok((tracee, stop)) => {
                let is_holding = clock() < lock(&self.inbox).until;
                self.threads
                    .entry(tracee.0)
                    .or_insert_with(|| Thread::new(tracee.0))
                    .on_stop(stop, is_holding);
                true
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => false,
            // The process has died, and its parent hears of that only when we have gone.
            Err(_) if self.threads.values().any(Thread::is_traced) => {
                self.threads.clear();
                lock(&self.inbox).until = Duration::ZERO;
                false
            }
            Err(_) => {
                let _ = rustix::time::Timespec::try_from(wake_at.saturating_sub(clock()))
                    .map(|pause| rustix::thread::nanosleep(&pause));
                false
            }
        }
    }

    fn review(&mut self, is_holding: bool) {
        let mut is_exposed = false;
        let mut causes = Vec::new();
        for (&id, thread) in &mut self.threads {
            thread.review(is_holding);
            let was_wanted = thread.is_wanted();
            causes.extend(thread.catch().err());
            is_exposed |= was_wanted
                && thread.is_traced()
                && (id == self.process || !children_of_thread(self.process, id).is_empty());
        }
        causes.into_iter().for_each(|cause| self.refuse(cause));
        // The kernel does not discard an ignored signal, such as SIGCHLD, that is addressed to a traced thread.
        // If that thread is held, it wakes another, whose call then needs finishing.
        if is_exposed && !std::mem::replace(&mut self.has_siblings, true) {
            for id in threads(self.process) {
                self.threads.entry(id).or_insert_with(|| Thread::new(id)).guard();
            }
        }
    }

    fn refuse(&self, cause: Cause) {
        let _ = self.refusals.try_send(Refusal { process: self.process, cause });
    }
}
