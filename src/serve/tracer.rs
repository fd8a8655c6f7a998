//! Hands the workers' records to each `iofair trace`. They record only while there is one.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::ensure;
use iofair::Usage;
use iofair::control::trace::{Filter, Loss, Record};
use iofair::control::{Reply, encode};
use iofair::policy::{Policy, lineage};
use iofair::snapshot::hold_name;
use iofair::text::{composed, suggest};
use iofair_engine::TraceRecord;
use iofair_sched::Op;
use rustix::event::{PollFd, PollFlags};

use super::view::View;

/// One more is refused.
const MOST_READERS: usize = 8;
/// A reader with this much unread loses further records, and is told how many.
const BACKLOG_BYTES: usize = 4 << 20;
const DRAIN_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Tracer {
    is_on: bool,
    readers: Vec<Reader>,
}

struct Reader {
    stream: UnixStream,
    filter: Filter,
    /// On the records' clock.
    joined: Duration,
    backlog: VecDeque<u8>,
    lost: u64,
    /// False once it wants no more than its backlog.
    is_listening: bool,
}

impl Tracer {
    /// Takes over a control connection, unless it refuses.
    pub fn add(&mut self, view: &View, stream: &UnixStream, mut filter: Filter) -> anyhow::Result<()> {
        resolve(&mut filter, &view.policy)?;
        ensure!(
            self.readers.len() < MOST_READERS,
            "{MOST_READERS} traces are running; end one of them first"
        );
        let governed = view.policy.names_cgroups();
        let warnings =
            governed.then(|| "only volumes are traced: the kernel carries the I/O of cgroups".to_owned());
        let backlog = encode(&Reply::Done { warnings: warnings.into_iter().collect() })?.into();
        let stream = stream.try_clone()?;
        // What came before is not the new reader's.
        let (records, lost) = view.workers.trace();
        self.pass_on(&records, lost);
        self.is_on = true;
        let joined = iofair_engine::since_boot();
        self.readers.push(Reader { stream, filter, joined, backlog, lost: 0, is_listening: true });
        Ok(())
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let behind = self.readers.iter().filter(|reader| !reader.backlog.is_empty());
        behind.map(|reader| PollFd::new(&reader.stream, PollFlags::OUT))
    }

    pub fn time_to_next_drain(&self) -> Option<Duration> {
        self.is_on.then_some(DRAIN_INTERVAL)
    }

    /// Never waits for a reader.
    pub fn serve(&mut self, view: &View) {
        // Found out before the drain, so that a reader gets all that was answered before it left.
        let leaving: Vec<_> = self.readers.iter().map(Reader::is_leaving).collect();
        if self.is_on {
            let (records, lost) = view.workers.trace();
            self.pass_on(&records, lost);
        }
        for (reader, _) in self.readers.iter_mut().zip(leaving).filter(|(_, leaving)| *leaving) {
            reader.is_listening = false;
            reader.own_up();
        }
        self.readers.retain_mut(|reader| match reader.send() {
            Ok(()) => reader.is_listening,
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
        if self.is_on && self.readers.iter().all(|reader| !reader.is_listening) {
            self.is_on = false;
            view.workers.end_trace();
        }
    }

    fn pass_on(&mut self, records: &[TraceRecord], lost: u64) {
        self.readers
            .iter_mut()
            .filter(|reader| reader.is_listening)
            .for_each(|reader| reader.take(records, lost));
    }
}

impl Reader {
    /// It has nothing to say but its end.
    fn is_leaving(&self) -> bool {
        !(&self.stream).read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    fn take(&mut self, records: &[TraceRecord], lost_by_engine: u64) {
        self.lost += lost_by_engine;
        if self.backlog.len() < BACKLOG_BYTES / 2 {
            self.own_up();
        }
        for record in records {
            let record = describe(record, self.joined);
            match self.filter.passes(&record) {
                true if self.lost == 0 && self.backlog.len() < BACKLOG_BYTES => self.push(&record),
                true => self.lost += 1,
                false => {}
            }
        }
    }

    fn own_up(&mut self) {
        if self.lost > 0 {
            let lost = std::mem::take(&mut self.lost);
            self.push(&Loss { lost });
        }
    }

    fn push(&mut self, line: &impl serde::Serialize) {
        // Memory takes every write, and the fields are plain.
        let _ = serde_json::to_writer(&mut self.backlog, line);
        self.backlog.push_back(b'\n');
    }

    fn send(&mut self) -> io::Result<()> {
        while !self.backlog.is_empty() {
            let sent = self.stream.write(self.backlog.as_slices().0)?;
            self.backlog.drain(..sent);
        }
        Ok(())
    }
}

fn describe(record: &TraceRecord, joined: Duration) -> Record<'_> {
    let seconds = |time: Duration| time.as_nanos() as f64 / 1e9;
    let op = match record.op {
        Op::Read => "read",
        Op::Flush => "flush",
        Op::Trim => "trim",
        Op::Zero => "zero",
        _ => "write",
    };
    Record {
        time_seconds: seconds(record.arrived.saturating_sub(joined)),
        disk: record.place.disk.as_str().into(),
        group: record.place.group.as_str().into(),
        volume: record.place.volume.as_str().into(),
        op: op.into(),
        offset_bytes: record.offset,
        size_bytes: record.len,
        wait_seconds: seconds(record.wait),
        disk_seconds: seconds(record.disk_time),
        held_by: hold_name(record.hold).map(Into::into),
        failed: record.failed,
    }
}

/// Spells each name as the policy does. A filter that nothing can pass would look like an idle disk.
fn resolve(filter: &mut Filter, policy: &Policy) -> Result<(), Usage> {
    let volumes: Vec<&str> = policy.volumes.iter().map(|volume| volume.image.name.as_str()).collect();
    let mut groups: Vec<&str> = policy.volumes.iter().flat_map(|volume| lineage(&volume.group)).collect();
    groups.sort_unstable();
    groups.dedup();
    for (kind, wanted, known) in
        [("volume", &mut filter.volumes, volumes), ("group with volumes", &mut filter.groups, groups)]
    {
        for name in wanted {
            let Some(found) = known.iter().find(|known| composed(known) == composed(name)) else {
                return Err(Usage(format!("no {kind} is named {name:?}; {}", suggest(name, &known))));
            };
            *name = (*found).to_owned();
        }
    }
    Ok(())
}
