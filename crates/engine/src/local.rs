//! The data path on the calling thread, for measuring a disk under any scheduler.

use std::fs::File;
use std::sync::Arc;

use iofair_sched::{Instant, Op, Schedule};
use rustix::rand::{GetRandomFlags, getrandom};
use slab::Slab;

use crate::clock;
use crate::driver::{Driver, FileOp, Outcome, Token, blocking};
use crate::memory::{Buffer, Lease, PAGE, PATTERN_BYTES, Region, Rotation, Span};
use crate::path::FileDriver;
use crate::request::{Front, Kind, Request};
use crate::standalone::Standalone;
use crate::{Error, Failure, Layout};

/// A request past either limit is refused.
const MAX_REQUESTS: usize = 65_536;
const MAX_READ_BYTES: usize = 4 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub tag: u64,
    pub result: Result<(), Failure>,
}

struct LocalVolume {
    key: usize,
    size: u64,
    read_only: bool,
}

/// All its volumes count as one disk. Writes send noise, and what is read is dropped.
pub struct LocalDisk {
    io: Standalone,
    volumes: Vec<LocalVolume>,
    requests: Slab<(u64, Option<Buffer>)>,
    buffers: Rotation,
    noise: Span,
    is_blocking: bool,
}

impl LocalDisk {
    /// Reads go round `round_bytes` of memory. Runs that are to be compared need the same amount.
    pub fn new(scheduler: Box<dyn Schedule>, layout: Layout, round_bytes: usize) -> Result<Self, Error> {
        let io = Standalone::new(scheduler, &layout)?;
        let volumes = layout.volumes.iter().map(|volume| LocalVolume {
            key: io.path.volumes.keys[&volume.name],
            size: volume.image.size,
            read_only: volume.image.read_only,
        });
        Ok(Self {
            volumes: volumes.collect(),
            io,
            requests: Slab::new(),
            buffers: Rotation::new(MAX_READ_BYTES, round_bytes).map_err(Error::system("reserve memory"))?,
            noise: noise().map_err(Error::system("prepare data to write"))?,
            is_blocking: false,
        })
    }

    /// Makes it wait inside each system call, as a program does that has one request at a time.
    pub fn use_blocking_calls(&mut self) {
        self.is_blocking = true;
    }

    pub fn now(&self) -> Instant {
        clock::now()
    }

    /// Queues a request for the layout's volume of this index. It starts at the next [`wait`](Self::wait).
    pub fn submit(&mut self, volume: usize, op: Op, offset: u64, len: u64, tag: u64) -> Result<(), Error> {
        let kind = match op {
            Op::Read => Kind::Read,
            Op::Write => Kind::Write,
            Op::Trim => Kind::Trim,
            Op::Zero => Kind::Zero { keep_allocated: false, fast: false },
            _ => Kind::Flush,
        };
        let volume = self.volumes.get(volume).ok_or(Error::Request("there is no such volume"))?;
        if kind != Kind::Flush && (len == 0 || offset.checked_add(len).is_none_or(|end| end > volume.size)) {
            return Err(Error::Request("its range is empty or outside the volume"));
        }
        if kind.changes_data() && volume.read_only {
            return Err(Error::Request("the volume is read-only"));
        }
        if self.requests.len() == MAX_REQUESTS {
            return Err(Error::Request("65,536 requests are under way already; lower the depth"));
        }
        let (mut memory, mut buffer) = (Lease::Pattern(self.noise.clone()), None);
        if kind == Kind::Read {
            let skew = self.io.path.skew(volume.key, offset);
            let taken = self.buffers.take((skew + len as usize).div_ceil(PAGE));
            let taken =
                taken.ok_or(Error::Request("reads under way would pass 4 GiB; lower the depth or size"))?;
            (memory, buffer) = (Lease::Whole(taken.span.part(skew, len as usize)), Some(taken));
        }
        let (owner, arrived) = (self.requests.insert((tag, buffer)), clock::now());
        let range = offset..offset + len;
        self.io
            .path
            .submit(arrived, Request::new((Front::Local, owner), volume.key, kind, range, memory, arrived));
        Ok(())
    }

    /// Runs the disk until a request has finished or `until` has come. With neither to wait for, it returns.
    pub fn wait(&mut self, until: Option<Instant>, done: &mut Vec<Completion>) {
        let mut now = clock::now();
        while !self.io.path.has_finished() && (until.is_some() || !self.io.path.is_idle()) {
            match self.is_blocking {
                true => self.io.path.dispatch(now, &mut Blocking(&mut self.io.ended)),
                false => self.io.path.dispatch(now, &mut Singly(&mut self.io.driver)),
            };
            now = self.io.wait(now, until);
            if until.is_some_and(|until| now >= until) {
                break;
            }
        }
        while let Some(finished) = self.io.path.pop_finished(Front::Local) {
            let (tag, buffer) = self.requests.remove(finished.owner);
            if let Some(buffer) = buffer {
                self.buffers.give_back(buffer);
            }
            done.push(Completion { tag, result: finished.result.map(drop) });
        }
    }
}

impl Drop for LocalDisk {
    /// Waits for the disk, so that it is idle for whoever measures next.
    fn drop(&mut self) {
        self.io.path.cancel(clock::now(), |_| true);
        while !self.io.path.is_idle() {
            self.wait(None, &mut Vec::new());
        }
    }
}

/// Hands each command to the kernel by itself, as fio and most programs do. In a batch the kernel would merge them,
/// and the disk would see none until the last is prepared.
struct Singly<'a>(&'a mut Driver);

impl FileDriver for Singly<'_> {
    fn start_file(&mut self, token: Token, file: &Arc<File>, op: FileOp, memory: &[Span]) {
        self.0.start_file(token, file, op, memory);
        self.0.end_batch();
    }
}

struct Blocking<'a>(&'a mut Vec<(Token, Outcome)>);

impl FileDriver for Blocking<'_> {
    fn start_file(&mut self, token: Token, file: &Arc<File>, op: FileOp, memory: &[Span]) {
        self.0.push((token, blocking::run(file, op, memory)));
    }
}

/// Random bytes, so that a disk that compresses has real work to do.
fn noise() -> std::io::Result<Span> {
    let mut bytes = vec![0; PATTERN_BYTES];
    let mut unfilled = &mut bytes[..];
    while !unfilled.is_empty() {
        let count = rustix::io::retry_on_intr(|| getrandom(&mut *unfilled, GetRandomFlags::empty()))?;
        unfilled = &mut unfilled[count..];
    }
    Region::anonymous(PATTERN_BYTES).inspect(|noise| noise.write(0, &bytes))
}
