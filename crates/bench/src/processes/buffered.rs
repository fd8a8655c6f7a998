//! A process that writes through the page cache, with the blocking calls of an ordinary program.
//!
//! Left alone it would measure memory, and leave minutes of work behind on a slow disk. So it flushes whenever it
//! has written what the disk takes from it in about a second.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use iofair_disk::{Image, descriptor_path};
use iofair_sched::{Instant, Op};
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};

use super::files::{Data, Output};
use crate::Error;
use crate::job::{Job, Source, WRITE};
use crate::load::Disk;

const BATCH_TIME: Duration = Duration::from_secs(1);
/// A batch is at most this many times as large as the one before.
const BATCH_GROWTH: f64 = 8.0;
/// Random writes to one part in this many of a file meet the same page 3% of the time.
const RANDOM_BATCHES: u64 = 16;

pub struct BufferedDisk {
    output: File,
    /// What it reads, and where its region starts there.
    input: Option<(File, u64)>,
    largest_batch_bytes: u64,
    memory: Vec<u8>,
    queue: VecDeque<(Op, u64, u64, u64)>,
    born: std::time::Instant,
    batch: Batch,
}

/// The writes between two flushes.
struct Batch {
    began: Instant,
    written_bytes: u64,
    most_bytes: u64,
}

impl BufferedDisk {
    pub fn open(Output(output): &Output, data: &Data, job: &Job) -> io::Result<Self> {
        let reopen = |(image, start): &(Image, u64)| {
            let file = File::open(descriptor_path(&image.file))?;
            fadvise(&file, 0, None, Advice::Random)?;
            io::Result::Ok((file, *start))
        };
        let is_random = matches!(&job.source, Source::Pattern(pattern) if pattern.random_percent[WRITE] > 0);
        Ok(Self {
            output: File::options().write(true).open(output)?,
            input: data.scratch.as_ref().map(reopen).transpose()?,
            // Writing a page twice between flushes would cost the disk nothing.
            largest_batch_bytes: job.region.size / if is_random { RANDOM_BATCHES } else { 1 },
            memory: Vec::new(),
            queue: VecDeque::new(),
            born: std::time::Instant::now(),
            batch: Batch { began: Instant::default(), written_bytes: 0, most_bytes: 0 },
        })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.output.sync_data()?;
        let (now, batch) = (self.now(), &self.batch);
        let growth = BATCH_TIME.div_duration_f64(now.since(batch.began)).min(BATCH_GROWTH);
        let most_bytes = ((batch.written_bytes as f64 * growth) as u64).min(self.largest_batch_bytes);
        self.batch = Batch { began: now, written_bytes: 0, most_bytes };
        Ok(())
    }

    fn perform(&mut self, op: Op, offset: u64, len: u64) -> io::Result<()> {
        // Noise, so that a disk that compresses has real work to do.
        self.memory.resize_with(self.memory.len().max(len as usize), || fastrand::u8(..));
        match (op, &self.input) {
            (Op::Read, Some((file, start))) => {
                file.read_exact_at(&mut self.memory[..len as usize], start + offset)?;
                // The next read of these bytes must reach the disk too.
                Ok(fadvise(file, 0, None, Advice::DontNeed)?)
            }
            (Op::Write, _) => {
                if self.batch.written_bytes > self.batch.most_bytes {
                    self.flush()?;
                }
                self.batch.written_bytes += len;
                self.output.seek(SeekFrom::Start(offset))?;
                self.output.write_all(&self.memory[..len as usize])
            }
            (Op::Trim, _) => Ok(fallocate(
                &self.output,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                offset,
                len,
            )?),
            _ => self.flush(),
        }
    }
}

impl Disk for BufferedDisk {
    fn now(&self) -> Instant {
        Instant::default() + self.born.elapsed()
    }

    fn submit(&mut self, _: usize, op: Op, offset: u64, len: u64, tag: u64) -> Result<(), Error> {
        self.queue.push_back((op, offset, len, tag));
        Ok(())
    }

    fn wait(&mut self, until: Instant, done: &mut Vec<u64>) -> Result<(), Error> {
        match self.queue.pop_front() {
            Some((op, offset, len, tag)) => {
                self.perform(op, offset, len).map_err(Error::request_failed)?;
                done.push(tag);
            }
            None => std::thread::sleep(until.since(self.now())),
        }
        Ok(())
    }
}
