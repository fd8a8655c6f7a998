//! One process of a job. It gets a [`Brief`], answers when it is ready, runs on [`Order::Start`], and reports.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use iofair_link::Link;
use serde::{Deserialize, Serialize};

use super::buffered::BufferedDisk;
use super::files::{Data, Output};
use crate::Error;
use crate::engine_disk::EngineDisk;
use crate::job::{Job, Span};
use crate::load::{self, Disk, Limit};
use crate::record::Record;

#[derive(Serialize, Deserialize)]
pub struct Brief {
    pub job: Job,
    pub data: Data,
    /// Its reads go round this much memory.
    pub round_bytes: u64,
    pub seed: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Start(Limit),
    /// Another job has ended the stage.
    Stop,
    /// It has reported, or has no need to.
    Leave,
}

#[derive(Serialize, Deserialize)]
pub enum News {
    Ready,
    /// It is job 0 there, and its times are from its start.
    Ended(Record),
    Failed(String),
}

struct Parent {
    link: Arc<Link>,
    start: Receiver<Limit>,
    is_stopped: Arc<AtomicBool>,
}

/// Its link to `bench` is standard input. `clean_up` is called if `bench` is killed.
pub fn run_job(clean_up: fn()) -> io::Result<()> {
    let link = Arc::new(Link::to_parent()?);
    let brief: Brief = link.receive()?;
    let ((starter, start), is_stopped) = (sync_channel(1), Arc::new(AtomicBool::new(false)));
    let parent = Parent { link: Arc::clone(&link), start, is_stopped: Arc::clone(&is_stopped) };
    let output = brief.data.output.as_ref().map(|Output(path)| path.clone());
    std::thread::Builder::new().spawn(move || {
        let is_orphan = loop {
            match link.receive() {
                Ok(Order::Start(limit)) => drop(starter.try_send(limit)),
                Ok(Order::Stop) => is_stopped.store(true, Relaxed),
                Ok(Order::Leave) => break false,
                Err(_) => break true,
            }
        };
        is_stopped.store(true, Relaxed);
        output.into_iter().for_each(|path| _ = std::fs::remove_file(path));
        is_orphan.then(clean_up);
        std::process::exit(is_orphan.into());
    })?;
    if let Err(error) = parent.work(brief) {
        let _ = parent.link.send(&News::Failed(error.to_string()));
    }
    loop {
        std::thread::park();
    }
}

impl Parent {
    fn work(&self, Brief { job, data, round_bytes, seed }: Brief) -> Result<(), Error> {
        let mut job = Job { processes: 1, span: Span { waits_for: None, ..job.span }, ..job };
        if let Some(output) = &data.output {
            // It counts from its first write to the end of its last flush, so all that it counts reached the disk.
            (job.depth, job.span.ramp) = (1, Duration::ZERO);
            let disk =
                BufferedDisk::open(output, &data, &job).map_err(Error::system("open a scratch file"))?;
            let (mut record, mut disk) = self.run(disk, &job, 0, seed)?;
            let ended = disk.now();
            disk.flush().map_err(Error::request_failed)?;
            record.prolong(0, load::nanos(disk.now().since(ended)));
            self.tell(&News::Ended(record))
        } else {
            let (image, start) = data.scratch.ok_or_else(|| Error::Run("a job has no file".to_owned()))?;
            let mut disk = EngineDisk::plain(&image, round_bytes)?;
            if job.depth == 1 {
                disk.use_blocking_calls();
            }
            // Dropping the disk waits for its requests, which a limit may hold until everybody has reported.
            let (record, _disk) = self.run(disk, &job, start, seed)?;
            self.tell(&News::Ended(record))
        }
    }

    fn run<D: Disk>(&self, disk: D, job: &Job, position: u64, seed: u64) -> Result<(Record, D), Error> {
        self.tell(&News::Ready)?;
        let limit = self.start.recv().map_err(|_| Error::Interrupted)?;
        load::run_one(disk, (job, position), limit, seed, &self.is_stopped)
    }

    fn tell(&self, news: &News) -> Result<(), Error> {
        self.link.send(news).map_err(Error::system("report"))
    }
}
