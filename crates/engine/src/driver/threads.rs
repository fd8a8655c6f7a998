//! Threads for file operations that would block the disk's thread.

use std::fs::File;
use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use super::{FileOp, Outcome, blocking};
use crate::mailbox::Bell;
use crate::memory::Span;

/// Threads start as they are needed. With this many busy, further operations wait their turn.
const MAX_THREADS: usize = 64;
const STACK_BYTES: usize = 128 << 10;

struct Task(usize, Arc<File>, FileOp, Vec<Span>);

/// The channels are bounded by the data path, which has a fixed number of commands, and one query of
/// extents for each volume.
pub(super) struct Threads {
    tasks: Sender<Task>,
    queue: Arc<Mutex<Receiver<Task>>>,
    report: Sender<(usize, Outcome)>,
    reports: Receiver<(usize, Outcome)>,
    bell: Bell,
    threads: usize,
    unfinished: usize,
}

impl Threads {
    pub(super) fn new(bell: Bell) -> io::Result<Self> {
        let ((tasks, queue), (report, reports)) = (channel(), channel());
        let queue = Arc::new(Mutex::new(queue));
        let mut pool = Self { tasks, queue, report, reports, bell, threads: 0, unfinished: 0 };
        pool.add_thread()?;
        Ok(pool)
    }

    pub(super) fn start(&mut self, key: usize, file: Arc<File>, op: FileOp, memory: Vec<Span>) {
        self.unfinished += 1;
        if self.threads < self.unfinished.min(MAX_THREADS) {
            // If the system has no more threads to give, those that run already do the work.
            let _ = self.add_thread();
        }
        self.tasks.send(Task(key, file, op, memory)).expect("this value keeps the receiver");
    }

    pub(super) fn collect(&mut self, ended: &mut Vec<(usize, Outcome)>) {
        ended.extend(self.reports.try_iter().inspect(|_| self.unfinished -= 1));
    }

    fn add_thread(&mut self) -> io::Result<()> {
        let (queue, report, bell) = (Arc::clone(&self.queue), self.report.clone(), self.bell.clone());
        let next = move || queue.lock().unwrap_or_else(PoisonError::into_inner).recv();
        thread::Builder::new().name("iofair-io".into()).stack_size(STACK_BYTES).spawn(move || {
            while let Ok(Task(key, file, op, memory)) = next() {
                let outcome = blocking::run(&file, op, &memory);
                // The file must be closed once its volume is reported as gone.
                drop((file, memory));
                if report.send((key, outcome)).is_ok() {
                    bell.ring();
                }
            }
        })?;
        self.threads += 1;
        Ok(())
    }
}
