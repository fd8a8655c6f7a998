//! Threads for file operations that would block the disk's thread.

use std::io;
use std::os::fd::RawFd;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use super::{FileOp, Outcome, Token, blocking};
use crate::mailbox::Bell;

/// Threads start as they are needed. With this many busy, further operations wait their turn.
const MAX_THREADS: usize = 64;
const STACK_BYTES: usize = 128 << 10;

struct Task(Token, RawFd, FileOp);

// SAFETY: the memory that a task names belongs to whichever thread holds the task, until it reports.
unsafe impl Send for Task {}

/// The channels are bounded by the data path, which has a fixed number of commands, and one query of
/// extents for each volume.
pub(super) struct Workers {
    tasks: Sender<Task>,
    queue: Arc<Mutex<Receiver<Task>>>,
    report: Sender<(Token, Outcome)>,
    reports: Receiver<(Token, Outcome)>,
    bell: Bell,
    threads: usize,
    unfinished: usize,
}

impl Workers {
    pub(super) fn new(bell: Bell) -> io::Result<Self> {
        let ((tasks, queue), (report, reports)) = (channel(), channel());
        let queue = Arc::new(Mutex::new(queue));
        let mut workers = Self { tasks, queue, report, reports, bell, threads: 0, unfinished: 0 };
        workers.add_thread()?;
        Ok(workers)
    }

    /// # Safety
    /// The descriptor and the memory belong to the workers until `collect` reports `token`.
    pub(super) unsafe fn start(&mut self, token: Token, file: RawFd, op: FileOp) {
        self.unfinished += 1;
        if self.threads < self.unfinished.min(MAX_THREADS) {
            // If the system has no more threads to give, those that run already do the work.
            let _ = self.add_thread();
        }
        self.tasks.send(Task(token, file, op)).expect("this value keeps the receiver");
    }

    pub(super) fn collect(&mut self, ended: &mut Vec<(Token, Outcome)>) {
        ended.extend(self.reports.try_iter().inspect(|_| self.unfinished -= 1));
    }

    fn add_thread(&mut self) -> io::Result<()> {
        let (queue, report, bell) = (Arc::clone(&self.queue), self.report.clone(), self.bell.clone());
        let next = move || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
        thread::Builder::new().name("iofair-worker".into()).stack_size(STACK_BYTES).spawn(move || {
            while let Ok(Task(token, file, op)) = next() {
                // SAFETY: the caller of `start` lends the descriptor and the memory until this is reported.
                let outcome = unsafe { blocking::run(file, op) };
                if report.send((token, outcome)).is_ok() {
                    bell.ring();
                }
            }
        })?;
        self.threads += 1;
        Ok(())
    }
}
